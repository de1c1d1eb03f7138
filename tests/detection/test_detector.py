"""A detector runs from its image to its kept boxes with no ATen work: as a Program, from an archive, and built."""

import secrets

import pytest
import torch
from built import assert_close, built
from helpers import run_python
from torch import nn
from vision_ops import batched_nms, ops

import fusewright

STRIDE, CLASSES = 4, 3


class Detector(nn.Module):
    """A box for each cell, as in YOLO, and a second stage that describes each box that is kept."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 8, STRIDE, STRIDE), nn.SiLU())
        self.head = nn.Conv2d(8, 4 + CLASSES, 3, padding=1)
        self.describe = nn.Sequential(nn.Conv2d(8, 4, 2), nn.ReLU(), nn.Flatten(), nn.Linear(16, 5))

    def forward(self, image, least_score):
        features = self.backbone(image[None])
        cells = self.head(features)[0].flatten(1).T
        rows, columns = torch.meshgrid(*map(torch.arange, features.shape[2:]), indexing="ij")
        centres = (torch.stack([columns, rows], -1).view(-1, 2) + cells[:, :2].sigmoid()) * STRIDE
        halves = cells[:, 2:4].exp() * STRIDE
        scores, labels = cells[:, 4:].sigmoid().max(1)

        is_likely = scores > least_score
        boxes = torch.cat([centres - halves, centres + halves], 1)[is_likely]
        if len(boxes) == 0:
            return {"boxes": boxes, "scores": scores[:0], "labels": labels[:0], "vectors": boxes.new_zeros(0, 5)}
        scores, best = scores[is_likely].topk(min(40, len(boxes)))
        boxes, labels = boxes[best], labels[is_likely][best]
        kept = batched_nms(boxes, scores, labels, 0.3)
        kept = kept[ops.nms(boxes[kept], scores[kept], 0.4)][:12]

        rois = torch.cat([torch.zeros_like(boxes[kept, :1]), boxes[kept]], 1)
        vectors = self.describe(ops.roi_align(features, rois, 1 / STRIDE, 3, 3, -1, True))
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept], "vectors": vectors}


@pytest.fixture(scope="module")
def served():
    """The program, and calls with eager's answers that keep no box, one, a few, and as many as are allowed."""
    torch.manual_seed(0)
    model = Detector().eval().requires_grad_(False)
    image = torch.randn(3, 32, 40)
    best = model(image, torch.tensor(0.0))["scores"]
    calls = [(image, least) for least in (best[0] + 0.01, best[0] - 1e-4, best[4] - 1e-4, torch.tensor(0.0))]
    answers = [model(*call) for call in calls]
    assert [len(each["boxes"]) for each in answers] == [0, 1, 5, 12]
    return fusewright.compile(model, calls[-1]), calls, answers


def test_a_program(served):
    program, calls, answers = served
    assert not program.report.fallbacks
    torch.testing.assert_close([program(*call) for call in calls], answers)


@pytest.mark.slow
def test_a_built_library(served, tmp_path):
    program, calls, answers = served
    library = built(program, tmp_path).load()
    assert_close([library(*(each.numpy() for each in call)) for call in calls], answers)


@pytest.mark.slow
def test_an_archive_needs_no_torchvision(served, tmp_path):
    program, calls, answers = served
    program.save(tmp_path / "detector.fw")
    torch.save((calls, answers), tmp_path / "calls.pt")
    source = f"""
import sys, torch, fusewright
calls, answers = torch.load({str(tmp_path / "calls.pt")!r})
for trust in (False, True):
    program = fusewright.load({str(tmp_path / "detector.fw")!r}, trust=trust)
    torch.testing.assert_close([program(*call) for call in calls], answers)
assert "torchvision" not in sys.modules and not hasattr(torch.ops.torchvision, "nms")
"""
    run_python(source, FUSEWRIGHT_SEAL_KEY=secrets.token_hex())
