"""`nms` and `batched_nms` keep torchvision's very boxes, in its order, with no ATen."""

import math

import pytest
import torch
from torch.export import Dim
from vision_ops import batched_nms, ops, random_boxes, torchvision

import fusewright
from fusewright.lowering.rules.vision import operators


def for_any_count(function, *example):
    count = Dim("count")
    program = fusewright.compile(function, example, dynamic_shapes=[{0: count}] * len(example))
    assert not program.report.fallbacks
    return program


def with_odd_values(x, share):
    odd = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, -3.0], dtype=x.dtype)
    return torch.where(torch.rand(x.shape) < share, odd[torch.randint(len(odd), x.shape)], x)


def boxes_of_each_kind(count, dtype=torch.float32):
    """Ordinary ones; whole numbers, whose overlaps and scores tie; and boxes that are empty, inverted or not finite."""
    boxes, scores = random_boxes(count, dtype=dtype), torch.rand(count, dtype=dtype)
    yield boxes, scores
    yield (boxes / 3).round(), (scores * 4).round()
    yield with_odd_values(boxes, 0.1), with_odd_values(scores, 0.3)


@pytest.mark.parametrize(("threshold", "dtype"), [(0.5, torch.float32), (0.0, torch.float32), (-0.1, torch.float64)])
def test_nms(threshold, dtype):
    def keep(boxes, scores):
        return ops.nms(boxes, scores, threshold)

    program = for_any_count(keep, *next(boxes_of_each_kind(9, dtype)))
    for count in (0, 1, 2, 7, 33, 150):
        for boxes, scores in boxes_of_each_kind(count, dtype):
            wanted = keep(boxes, scores).tolist()
            assert program(boxes, scores).tolist() == wanted
            assert operators.nms(boxes, scores, threshold).tolist() == wanted


@pytest.mark.parametrize(("width", "threshold", "kept"), [(3, 0.3, [0]), (5, 0.5, [0, 1]), (7, 0.7, [0, 1])])
def test_an_overlap_is_compared_with_the_threshold_in_float64(width, threshold, kept):
    args = torch.tensor([[0.0, 0, 10, 1], [0, 0, width, 1]]), torch.tensor([1.0, 0.5])
    program = fusewright.compile(lambda *args: ops.nms(*args, threshold), args)
    assert program(*args).tolist() == ops.nms(*args, threshold).tolist() == kept


def test_nms_under_torch_compile():
    def best(rows):
        return rows[ops.nms(rows[:, 1:], rows[:, 0], 0.4)]

    rows = torch.cat([torch.rand(40, 1), random_boxes(40)], 1)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert torch.equal(torch.compile(best, backend="fusewright", fullgraph=True)(rows), best(rows))
        assert not fusewright.explain(best, rows).fallbacks


def test_batched_nms_by_both_of_torchvisions_methods():
    def keep(boxes, scores, classes):
        return batched_nms(boxes, scores, idxs=classes, iou_threshold=0.25)

    code = batched_nms.__code__
    program = for_any_count(keep, *next(boxes_of_each_kind(9)), torch.randint(3, (9,)))
    assert batched_nms.__code__ is code
    for count, most_classes in ((0, 1), (1, 1), (60, 3), (1000, 2), (1001, 2), (1100, 50)):
        for boxes, scores in boxes_of_each_kind(count):
            # Boxes so far below 0 stay among those of another class when a few are moved apart.
            args = boxes - 15, scores, torch.randint(most_classes, (count,))
            assert program(*args).tolist() == keep(*args).tolist()


@pytest.mark.skipif(torchvision is None, reason="the stand-ins know nothing of autocast")
def test_batched_nms_under_autocast():
    def keep(boxes, scores, classes):
        is_likely = scores > 0.3
        return batched_nms(boxes[is_likely], scores[is_likely], classes[is_likely], 0.3)

    args = random_boxes(90).bfloat16(), torch.rand(90).bfloat16(), torch.randint(3, (90,))
    with torch.autocast("cpu"):
        assert torch.equal(fusewright.compile(keep, args)(*args), keep(*args))


def test_groups_op_by_op():
    def mask(boxes, groups):
        return operators.unsuppressed(boxes, groups, 0.2)

    args = random_boxes(80), torch.randint(4, (80,)).sort().values
    assert torch.equal(fusewright.compile(mask, args)(*args), mask(*args))
