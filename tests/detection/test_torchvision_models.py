"""torchvision's own detectors, with random weights. `make test-newest` installs it."""

import pytest
import torch
from built import assert_close, built
from vision_ops import torchvision

import fusewright

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torchvision is None, reason="torchvision does not import")]


def small_backbone():
    layers = torch.nn.Conv2d(3, 32, 4, 4), torch.nn.ReLU(), torch.nn.Conv2d(32, 32, 3, 2, 1)
    backbone = torch.nn.Sequential(*layers)
    backbone.out_channels = 32
    return backbone


def detector(name):
    models = torchvision.models.detection
    anchors = models.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    settings = {"num_classes": 3, "min_size": 48, "max_size": 64}
    if name == "faster_rcnn":
        settings |= {"rpn_score_thresh": 0.6, "box_score_thresh": 0.2, "rpn_anchor_generator": anchors}
        model = models.FasterRCNN(small_backbone(), **settings)
    else:
        kind = {"retinanet": models.RetinaNet, "fcos": models.FCOS}[name]
        model = kind(small_backbone(), anchor_generator=anchors, score_thresh=0.55, **settings)
    # As they come, the heads give all boxes nearly one score, and rounding would decide their order.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            torch.nn.init.zeros_(layer.bias)
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("name", ["retinanet", "fcos", "faster_rcnn"])
def test_from_images_to_kept_boxes(name, tmp_path):
    model = detector(name)
    grey = torch.tensor(model.transform.image_mean).view(3, 1, 1).expand(3, 40, 50).contiguous()
    calls = [[torch.rand(3, 40, 50), torch.rand(3, 40, 50)], [grey, torch.rand(3, 40, 50)], [grey, grey]]
    answers = [model(images) for images in calls]
    assert len(answers[0][0]["boxes"]) > 2
    program = fusewright.compile(model, (calls[0],))
    assert not program.report.fallbacks
    tolerances = {"atol": 1e-3, "rtol": 1e-4}
    torch.testing.assert_close([program(images) for images in calls], answers, **tolerances)
    library = built(program, tmp_path).load()
    assert_close([library([each.numpy() for each in images]) for images in calls], answers, **tolerances)
