"""`roi_align` and its backward give torchvision's answers, with no ATen."""

import math

import pytest
import torch
from helpers import compilation_of
from torch.export import Dim
from torch.testing import assert_close
from vision_ops import ops, random_boxes

import fusewright
from fusewright import loader
from fusewright.lowering.rules.vision import operators


def generated(function, *args):
    compilation = compilation_of(function, *args)
    assert not compilation.fallbacks
    runner = loader.load(compilation, trusts_layouts=False)
    return lambda *given: runner(list(given))


def regions(images, dtype=torch.float32):
    """Random ones, and those that are a point, turned over, on an edge, and partly or wholly outside."""
    odd = [
        [3, 3, 3, 3],
        [9, 8, 2, 1],
        [0, 0, 22, 18],
        [-2, -2, 0, 0],
        [-9, -7, 30, 9],
        [40, 40, 50, 44],
        [2, 2, 2.1, 9],
    ]
    boxes = torch.cat([random_boxes(5, 16, dtype), torch.tensor(odd, dtype=dtype)])
    return torch.cat([torch.randint(images, (len(boxes), 1)), boxes], 1)


@pytest.mark.parametrize(
    ("sampling_ratio", "aligned", "channels", "dtype"),
    [
        (2, False, 19, torch.float32),
        (1, True, 1, torch.float32),
        (3, True, 4, torch.float64),
        (-1, False, 3, torch.float64),
        (0, True, 37, torch.float32),
    ],
)
def test_forward_and_backward(sampling_ratio, aligned, channels, dtype):
    def both(images, rois, grad):
        backward = ops._roi_align_backward(grad, rois, 0.5, 2, 3, *images.shape, sampling_ratio, aligned)
        return ops.roi_align(images, rois, 0.5, 2, 3, sampling_ratio, aligned), backward

    images, rois = torch.randn(2, channels, 9, 11, dtype=dtype), regions(2, dtype)
    grad = torch.randn(len(rois), channels, 2, 3, dtype=dtype)
    wanted = both(images, rois, grad)
    assert_close(tuple(generated(both, images, rois, grad)(images, rois, grad)), wanted)
    assert_close(operators.roi_align(images, rois, 0.5, 2, 3, sampling_ratio, aligned), wanted[0])


@pytest.mark.parametrize("sampling_ratio", [2, -1])
def test_any_sizes(sampling_ratio):
    def pool(images, rois):
        return ops.roi_align(images, rois, 0.25, 3, 3, sampling_ratio, True)

    sizes = ({2: Dim("height", min=1), 3: Dim("width", min=2)}, {0: Dim("regions")})
    program = fusewright.compile(pool, (torch.randn(2, 5, 7, 6), regions(2)), dynamic_shapes=sizes)
    assert not program.report.fallbacks
    for height, width, count in ((7, 6, 12), (1, 9, 3), (4, 2, 1), (5, 5, 0)):
        images, rois = torch.randn(2, 5, height, width), regions(2)[:count]
        assert_close(program(images, rois), pool(images, rois))


@pytest.mark.parametrize("sampling_ratio", [2, -1])
def test_training_under_torch_compile(sampling_ratio):
    def loss(images, weight, rois):
        features = torch.nn.functional.conv2d(images, weight, padding=1)
        return ops.roi_align(features, rois, 0.5, 2, 2, sampling_ratio, False).square().mean()

    args = torch.randn(2, 3, 8, 8), torch.randn(8, 3, 3, 3, requires_grad=True), regions(2)
    compiled = torch.compile(loss, backend="fusewright", fullgraph=True)
    assert_close(*(torch.autograd.grad(each(*args), args[1]) for each in (compiled, loss)))
    assert not fusewright.explain(loss, *args).fallbacks


@pytest.mark.parametrize("sampling_ratio", [2, -1])
def test_regions_on_which_torchvision_reads_outside_its_memory(sampling_ratio):
    def both(images, rois):
        pooled = ops.roi_align(images, rois, 1.0, 2, 2, sampling_ratio, True)
        return pooled, ops._roi_align_backward(pooled + 1, rois, 1.0, 2, 2, *images.shape, sampling_ratio, True)

    def op_by_op(images, rois):
        return [operators.roi_align(images, rois, 1.0, 2, 2, sampling_ratio, True)]

    images = torch.randn(2, 3, 6, 6)
    for run in (generated(both, images, torch.zeros(1, 5)), op_by_op):
        for image in (2, -1, 1e30, math.nan):
            with pytest.raises(IndexError):
                run(images, torch.tensor([[image, 1, 1, 4, 4.0]]))
        assert not any(each.any() for each in run(images, torch.tensor([[0, math.nan, 1, 4, 4]])))


@pytest.mark.parametrize("corners", [[5, 1, 1, 4], [0, 0, 1e9, 1e9], [0, 0, math.inf, 4]])
def test_a_region_with_no_grid_is_refused(corners):
    images, rois = torch.randn(1, 3, 6, 6), torch.tensor([[0.0, *corners]])
    for run in (generated(lambda *args: [ops.roi_align(*args, 1.0, 2, 2, -1, True)], images, rois), None):
        with pytest.raises(ValueError, match="inverted or too large"):
            run(images, rois) if run else operators.roi_align(images, rois, 1.0, 2, 2, -1, True)
