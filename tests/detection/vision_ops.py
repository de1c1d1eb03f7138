"""torchvision's ops, or stand-ins under their names where it is missing or does not import beside this PyTorch.

The stand-ins work on one number at a time, and share nothing with the code that they check.
"""

import itertools
import math
import sys
import types

import numpy as np
import torch

ops = torch.ops.torchvision


def _nms(boxes, scores, threshold):
    boxes, kept = boxes.numpy(), []

    def overlap(best, other):
        width = max(0, min(best[2], other[2]) - max(best[0], other[0]))
        height = max(0, min(best[3], other[3]) - max(best[1], other[1]))
        areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (best, other)]
        return float(width * height / (areas[0] + areas[1] - width * height))

    with np.errstate(all="ignore"):
        for at in scores.argsort(stable=True, descending=True).tolist():
            if not any(overlap(boxes[best], boxes[at]) > threshold for best in kept):
                kept.append(at)
    return torch.tensor(kept, dtype=torch.int64)


def _neighbours(place, size):
    place = min(max(place, 0), size - 1)
    return (int(place), 1 - place % 1), (min(int(place) + 1, size - 1), place % 1)


def _taps(rois, scale, bins, sizes, sampling_ratio, aligned):
    """Each output, with each pixel that adds to it and its weight, for all channels."""
    every_channel = slice(None)
    for region, (image, *corners) in enumerate(rois.numpy()):
        x1, y1, x2, y2 = (each * scale - 0.5 * aligned for each in corners)
        lengths = (y2 - y1, x2 - x1) if aligned else (max(y2 - y1, 1), max(x2 - x1, 1))
        steps = [length / count for length, count in zip(lengths, bins, strict=True)]
        grid = [sampling_ratio if sampling_ratio > 0 else math.ceil(step) for step in steps]
        if math.prod(grid) < 0:
            raise ValueError("cannot create std::vector larger than max_size()")
        for down, across, row, column in itertools.product(*map(range, (*bins, *grid))):
            y = y1 + down * steps[0] + (row + 0.5) * steps[0] / grid[0]
            x = x1 + across * steps[1] + (column + 0.5) * steps[1] / grid[1]
            if -1 <= y <= sizes[0] and -1 <= x <= sizes[1]:
                for (at_y, of_y), (at_x, of_x) in itertools.product(_neighbours(y, sizes[0]), _neighbours(x, sizes[1])):
                    pixel = int(image), every_channel, at_y, at_x
                    yield (region, every_channel, down, across), pixel, of_y * of_x / math.prod(grid)


def _pooled_like(images, rois, _, height, width, *__):
    return images.new_zeros(rois.shape[0], images.shape[1], height, width)


def _roi_align(images, rois, scale, height, width, *settings):
    pooled, pixels = _pooled_like(images, rois, scale, height, width).numpy(), images.detach().numpy()
    for output, pixel, weight in _taps(rois, scale, (height, width), images.shape[2:], *settings):
        pooled[output] += weight * pixels[pixel]
    return torch.from_numpy(pooled)


def _roi_align_backward(grad, rois, scale, height, width, *settings):
    totals, given = grad.new_zeros(settings[:4]).numpy(), grad.detach().numpy()
    for output, pixel, weight in _taps(rois, scale, (height, width), settings[2:4], *settings[4:]):
        totals[pixel] += weight * given[output]
    return torch.from_numpy(totals)


def _remember(ctx, inputs, output):
    ctx.save_for_backward(inputs[1])
    ctx.settings = *inputs[2:5], *inputs[0].shape, *inputs[5:]


def _gradients(ctx, grad):
    return ops._roi_align_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 6


def _kept_like(boxes, *_):
    """Like torchvision's, it wrongly says that two boxes are always kept."""
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(min=2), dtype=torch.int64)


def _batched_nms(boxes, scores, idxs, iou_threshold):
    """Like torchvision's, it cannot be traced: it moves a few boxes apart by class, and loops over those of many."""
    if boxes.numel() == 0:
        return torch.empty(0, dtype=torch.int64)
    if len(boxes) <= 1000:
        return ops.nms(boxes + (idxs.to(boxes.dtype) * (boxes.max() + 1))[:, None], scores, iou_threshold)
    members = [(idxs == each).nonzero()[:, 0] for each in idxs.unique()]
    kept = torch.cat([own[ops.nms(boxes[own], scores[own], iou_threshold)] for own in members]).sort().values
    return kept[scores[kept].argsort(descending=True)]


def _define_stand_ins():
    library = torch.library.Library("torchvision", "FRAGMENT")
    bins = "Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width"
    shape = "SymInt batch_size, SymInt channels, SymInt height, SymInt width"
    sampling = "int sampling_ratio, bool aligned"
    for schema, kernel, fake in (
        ("nms(Tensor dets, Tensor scores, float iou_threshold)", _nms, _kept_like),
        (f"roi_align(Tensor input, {bins}, {sampling})", _roi_align, _pooled_like),
        (
            f"_roi_align_backward(Tensor grad, {bins}, {shape}, {sampling})",
            _roi_align_backward,
            lambda grad, *rest: grad.new_empty(rest[4:8]),
        ),
    ):
        name = library.define(f"{schema} -> Tensor")
        library.impl(name, kernel, "CPU")
        torch.library.register_fake(f"torchvision::{name}", fake, lib=library)
    torch.library.register_autograd("torchvision::roi_align", _gradients, setup_context=_remember, lib=library)
    boxes = sys.modules["torchvision.ops.boxes"] = types.ModuleType("torchvision.ops.boxes")
    boxes.batched_nms = _batched_nms
    return library


try:
    import torchvision
    from torchvision.ops import batched_nms
except (ImportError, RuntimeError):
    torchvision, batched_nms, _library = None, _batched_nms, _define_stand_ins()


def random_boxes(count, side=20.0, dtype=torch.float32):
    corners = torch.rand(count, 2, dtype=dtype) * side
    return torch.cat([corners, corners + torch.rand(count, 2, dtype=dtype) * side / 2], 1)
