"""Fusewright's own `nms` and `roi_align`, in plain PyTorch.

A Program holds these in the place of torchvision's, and so loads without torchvision. They run only op by op.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx

from fusewright.lowering.nodes import example_of
from fusewright.support import torch_private

TORCHVISION_NMS = "torchvision.nms.default"
TORCHVISION_ROI_ALIGN = "torchvision.roi_align.default"
TORCHVISION_ROI_ALIGN_BACKWARD = "torchvision._roi_align_backward.default"
# torchvision also has a `roi_align` that rounds to float16 after each step, which is left to it.
BOX_TYPES = (torch.float32, torch.float64)
# It counts the samples of one region in an int32.
MOST_SAMPLES = 2**31 - 1
BAD_GRID = "a region is inverted or too large: it would have {} by {} samples in each bin"

_library = torch.library.Library("fusewright", "FRAGMENT")
_library.define("unsuppressed(Tensor boxes, Tensor? groups, float iou_threshold) -> Tensor")
_library.define("nms(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor")
_library.define(
    "roi_align(Tensor images, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, "
    "int sampling_ratio, bool aligned) -> Tensor"
)
unsuppressed: Any = torch.ops.fusewright.unsuppressed.default
nms: Any = torch.ops.fusewright.nms.default
roi_align: Any = torch.ops.fusewright.roi_align.default


def are_covered(*tensors: Tensor) -> bool:
    """Whether the operators here take these tensors. torchvision's also take half types, and other devices."""
    kinds = {(each.device.type, each.dtype) for each in tensors}
    return any(kinds == {("cpu", dtype)} for dtype in BOX_TYPES)


def own_operator(node: fx.Node) -> Any:
    """The operator here that can stand for a traced call of torchvision's, or None."""
    own = {TORCHVISION_NMS: nms, TORCHVISION_ROI_ALIGN: roi_align}.get(str(node.target))
    return own if own is not None and are_covered(*map(example_of, node.all_input_nodes[:2])) else None


def check_boxes(boxes: Tensor, *for_each_box: Tensor | None) -> None:
    torch_private.check(boxes.dim() == 2 and boxes.shape[1] == 4, lambda: "boxes must have shape [N, 4]")
    for each in (each for each in for_each_box if each is not None):
        message = "scores and classes must have shape [N], for N boxes"
        torch_private.check(each.dim() == 1 and each.shape[0] == boxes.shape[0], lambda message=message: message)


def _unsuppressed_shape(boxes: Tensor, groups: Tensor | None, _: float) -> Tensor:
    check_boxes(boxes, groups)
    return boxes.new_empty(boxes.shape[0], dtype=torch.bool)


def _unsuppressed(boxes: Tensor, groups: Tensor | None, threshold: float) -> Tensor:
    """Which boxes are kept, if each kept one suppresses the later ones that it overlaps. A group is a run of equals."""
    kept = _unsuppressed_shape(boxes, groups, threshold).fill_(True)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    lengths = [len(boxes)] if groups is None else groups.unique_consecutive(return_counts=True)[1].tolist()
    for run, run_areas, run_kept in zip(boxes.split(lengths), areas.split(lengths), kept.split(lengths), strict=True):
        for at in (at for at in range(len(run)) if run_kept[at]):
            box, later = run[at], run[at + 1 :]
            sides = torch.minimum(box[2:], later[:, 2:]) - torch.maximum(box[:2], later[:, :2])
            shared = torch.where(sides > 0, sides, 0).prod(1)
            overlaps = shared / (run_areas[at] + run_areas[at + 1 :] - shared)
            run_kept[at + 1 :] &= ~(overlaps.double() > threshold)
    return kept


def _nms_shape(boxes: Tensor, scores: Tensor, _: float) -> Tensor:
    check_boxes(boxes, scores)
    is_empty = torch_private.statically_known_true(boxes.shape[0] == 0)
    return boxes.new_empty(0 if is_empty else torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    check_boxes(boxes, scores)
    order = scores.argsort(stable=True, descending=True)
    return order[_unsuppressed(boxes[order], None, threshold)]


def _roi_align_shape(images: Tensor, rois: Tensor, _: float, height: int, width: int, *__: object) -> Tensor:
    torch_private.check(images.dim() == 4, lambda: "images must have shape [N, C, H, W]")
    torch_private.check(rois.dim() == 2 and rois.shape[1] == 5, lambda: "rois must have shape [K, 5]")
    return images.new_empty(rois.shape[0], images.shape[1], height, width)


def _taps(start: Tensor, step: Tensor, bins: int, samples: int, size: int) -> tuple[Tensor, Tensor]:
    """For one axis of a region, the pixels that add to each bin, and their weights."""
    within_bin = (torch.arange(samples, dtype=start.dtype) + 0.5) * step / samples
    places = (start + torch.arange(bins, dtype=start.dtype) * step)[:, None] + within_bin
    is_inside = (places >= -1) & (places <= size)
    places = torch.where(is_inside, places, 0).clamp(0, size - 1)
    pixels = torch.cat([places, places.floor() + 1], 1).clamp(max=size - 1).long()
    return pixels, torch.cat([1 - places.frac(), places.frac()], 1) * is_inside.repeat(1, 2)


def _roi_align(images: Tensor, rois: Tensor, scale: float, *settings: Any) -> Tensor:
    *bins, sampling_ratio, is_aligned = settings
    result = _roi_align_shape(images, rois, scale, *settings).zero_()
    for pooled, roi in zip(result, rois, strict=True) if result.numel() else ():
        if not -1 < roi[0] < len(images):
            raise IndexError(f"a region names image {roi[0]:g} of a batch of {len(images)}")
        starts, ends = (roi[1:] * scale - 0.5 * is_aligned).view(2, 2).flip(1)
        steps = (ends - starts if is_aligned else (ends - starts).clamp(min=1)) / torch.tensor(bins)
        grid = [sampling_ratio if sampling_ratio > 0 else int(step.ceil().nan_to_num()) for step in steps]
        if not 0 <= math.prod(grid) * math.prod(bins) <= MOST_SAMPLES:
            raise ValueError(BAD_GRID.format(*grid))
        if min(grid) > 0:
            (rows, row_weights), (columns, column_weights) = map(_taps, starts, steps, bins, grid, images.shape[2:])
            bands = (images[int(roi[0])][:, rows] * row_weights[..., None]).sum(2)
            pooled.copy_((bands[..., columns] * column_weights).sum(3) / math.prod(grid))
    return result


for _name, _kernel, _shape in (
    ("unsuppressed", _unsuppressed, _unsuppressed_shape),
    ("nms", _nms, _nms_shape),
    ("roi_align", _roi_align, _roi_align_shape),
):
    _library.impl(_name, _kernel, "CPU")
    torch.library.register_fake(f"fusewright::{_name}", _shape, lib=_library)
