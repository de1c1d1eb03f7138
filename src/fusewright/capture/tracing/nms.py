"""Lets export trace torchvision's `nms` and `batched_nms` for any number of boxes.

By itself `nms` tells tracing that it keeps at least two. `batched_nms` branches on the number of boxes, and loops over
the classes in its data.
"""

import contextlib
import functools
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusewright.ir.expr import HALF_TYPES
from fusewright.lowering.rules.vision import operators
from fusewright.support import torch_private

# Up to so many boxes, torchvision moves the classes apart and suppresses them all at once. That rounds the boxes.
_MOST_MOVED_APART = 1000


def _as_nms_takes(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALF_TYPES and torch.is_autocast_enabled(x.device.type) else x


def _without_branches(
    original: Callable[..., Tensor], boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float
) -> Tensor:
    """Both of torchvision's methods in one, since their answers differ by rounding and in the order of ties."""
    is_covered = operators.are_covered(_as_nms_takes(boxes), _as_nms_takes(scores))
    if not is_covered or torch_private.statically_known_true(boxes.numel() == 0):
        return original(boxes, scores, classes, threshold)
    operators.check_boxes(boxes, scores, classes)
    are_few = torch.scalar_tensor(boxes.shape[0], dtype=torch.int64, device="cpu") <= _MOST_MOVED_APART
    largest = torch.cat([boxes.amax(1), boxes.new_full((1,), -math.inf)]).max()
    moved = torch.where(are_few, boxes + (classes.to(boxes.dtype) * (largest + 1))[:, None], boxes)
    groups = classes.masked_fill(are_few, 0)

    by_score = scores.argsort(stable=True, descending=True)
    order = by_score[groups[by_score].argsort(stable=True)]
    is_kept = operators.unsuppressed(_as_nms_takes(moved[order]), groups[order], threshold)
    kept = torch.zeros_like(is_kept).scatter(0, order, is_kept).nonzero()[:, 0]

    kept_scores = scores[kept]
    ties_in_order = kept_scores.argsort(stable=True, descending=True)
    return kept[torch.where(are_few, ties_in_order, kept_scores.argsort(descending=True))]


def _redirected(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, *, to: Any) -> Any:
    """Has torchvision's parameters and uses no global, so it can be the code of torchvision's function."""
    return to(boxes, scores, idxs, iou_threshold)


@contextlib.contextmanager
def nms_for_any_count() -> Iterator[None]:
    with torch_private.replacing("new_size_of_fake", _new_size), _replacing_batched_nms():
        yield


def _new_size(context: Any, **limits: Any) -> Any:
    is_nms = str(torch_private.operator_of_fake(context)) == operators.TORCHVISION_NMS
    return torch_private.new_size_of_fake(context, **({} if is_nms else limits))


@contextlib.contextmanager
def _replacing_batched_nms() -> Iterator[None]:
    """Models hold the function under names of their own, so it is its code that is replaced."""
    function = getattr(sys.modules.get("torchvision.ops.boxes"), "batched_nms", None)
    if not isinstance(function, types.FunctionType) or function.__closure__ or function.__kwdefaults__:
        yield
        return
    original = types.FunctionType(function.__code__, function.__globals__)
    function.__kwdefaults__ = {"to": functools.partial(_without_branches, original)}
    function.__code__ = _redirected.__code__
    try:
        yield
    finally:
        function.__code__ = original.__code__
        function.__kwdefaults__ = None
