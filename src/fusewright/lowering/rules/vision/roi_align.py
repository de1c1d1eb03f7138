"""`roi_align` cuts each region of an image into bins, and averages a grid of bilinear samples in each.

With a `sampling_ratio` all regions have the same grid, and one loop nest does them all. Without, each has about one
sample for each pixel, so the host walks the regions and loads the size of each one's grid.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbol, product
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.combine import Combine
from fusewright.ir.control import for_loop, load_integer
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import lookup
from fusewright.ir.safety.checks import SizeCheck, all_of
from fusewright.lowering.control import row_of
from fusewright.lowering.layout import channels_last
from fusewright.lowering.rules.scatter import Places
from fusewright.lowering.rules.vision import operators
from fusewright.lowering.table import RULES_BY_NAME, Lowering, Point, read, require, rule

_AXES = _ROWS, _COLUMNS = range(2)
_TYPICAL_SAMPLES = 2


@dataclass(frozen=True)
class _Regions:
    """Each row of `rois` is (image, x1, y1, x2, y2). `images` is the shape of the batch, and `bins` that of a crop."""

    rois: Strided
    images: Sequence[Index]
    bins: Sequence[Index]
    scale: float
    is_aligned: bool

    def number(self, index: Index) -> Expr:
        return expr.of_index(index).to(self.rois.dtype)

    def image(self, region: Index) -> Index:
        """The checked place of a region's image in the batch."""
        named = read(self.rois, [region, 0])
        is_in_batch = (named > -1) & (named < self.number(self.images[0]))
        return lookup(where(is_in_batch, named, -1).to(torch.int64), self.images[0])

    def start_and_step(self, region: Index, axis: int) -> tuple[Expr, Expr]:
        """Where the first bin starts along an axis, and how long each is, in pixels."""
        corners = (read(self.rois, [region, column - axis]) for column in (2, 4))
        start, end = (corner * self.scale - 0.5 * self.is_aligned for corner in corners)
        length = end - start if self.is_aligned else apply(Op.MAXIMUM, end - start, 1)
        return start, length / self.number(self.bins[axis])


class _Samples:
    """Tables of the two pixels along each axis between which each sample lies, which all channels share."""

    def __init__(self, op: Lowering, regions: _Regions, grid: Sequence[Index]) -> None:
        self.regions = regions
        self.grid = grid
        self.count = regions.number(arith.maximum(product(list(grid)), 1))
        self._pixels = []
        self._weights = []
        for axis in _AXES:
            sizes = [2, regions.rois.sizes[0], regions.bins[axis], grid[axis]]
            self._pixels.append(op.define(op.temporary(torch.int64, sizes), functools.partial(self._pixel, axis)))
            weights = op.temporary(regions.rois.dtype, sizes)
            self._weights.append(op.define(weights, functools.partial(self._weight, axis)))

    def _place(self, axis: int, region: Index, bin: Index, sample: Index) -> tuple[Expr, Expr]:
        """A sample's place, moved onto the image, and whether it was within a pixel of that. A NaN is not."""
        number = self.regions.number
        size = number(self.regions.images[2 + axis])
        start, step = self.regions.start_and_step(region, axis)
        place = start + number(bin) * step + (number(sample) + 0.5) * step / number(self.grid[axis])
        return apply(Op.MINIMUM, where(place > 0, place, 0), size - 1), (place >= -1) & (place <= size)

    def _pixel(self, axis: int, point: Point) -> Expr:
        side, *sample = point
        place, is_inside = self._place(axis, *sample)
        last = expr.of_index(self.regions.images[2 + axis] - 1)
        return where(is_inside, apply(Op.MINIMUM, place.to(torch.int64) + expr.of_index(side), last), -1)

    def _weight(self, axis: int, point: Point) -> Expr:
        side, *sample = point
        place, is_inside = self._place(axis, *sample)
        fraction = place - apply(Op.FLOOR, place)
        return where(is_inside, where(expr.nonnegative(side - 1), fraction, 1 - fraction), 0)

    def tap(self, output: Point, sample: Point, corner: Point) -> tuple[Point, Expr, Expr]:
        """For one corner of one sample of an output: the element of the images, its weight, and whether it counts.

        As in torchvision, a sample outside the image is its first pixel with a weight of 0.
        """
        region, channel, *bin = output
        entries = [[corner[axis], region, bin[axis], sample[axis]] for axis in _AXES]
        row, column = map(read, self._pixels, entries)
        row_weight, column_weight = map(read, self._weights, entries)
        is_inside = (row | column) >= 0
        pixel = map(lookup, (where(is_inside, row, 0), where(is_inside, column, 0)), self.regions.images[2:])
        return [self.regions.image(region), channel, *pixel], row_weight * column_weight, is_inside


# Adds the steps for some of the regions, given their samples and their rows of the pooled tensor.
_Work = Callable[[Lowering, _Samples, Strided], None]


def _for_all_regions(op: Lowering, regions: _Regions, sampling_ratio: int, pooled: Strided, work: _Work) -> None:
    if sampling_ratio > 0:
        work(op, _Samples(op, regions, [sampling_ratio] * 2), pooled)
        return
    require(op.device.type == "cpu", "the size of its grid comes from data")
    count = pooled.sizes[0]

    def samples_in_bin(axis: int, point: Point) -> Expr:
        """As a float64, which holds the limit exactly. A NaN gives 0."""
        wanted = apply(Op.CEIL, regions.start_and_step(point[0], axis)[1]).to(torch.float64)
        limited = apply(Op.MINIMUM, apply(Op.ABS, wanted), operators.MOST_SAMPLES)
        return where(wanted.eq(wanted), apply(Op.COPYSIGN, limited, wanted), 0)

    region = Symbol("region", 0, 0)
    grid = [Symbol(name, None, _TYPICAL_SAMPLES) for name in ("samples_down", "samples_across")]
    body = op.part("region")
    for axis in _AXES:
        wanted = op.define(op.temporary(torch.int64, [count]), functools.partial(samples_in_bin, axis))
        body.steps.append(load_integer(grid[axis], row_of(wanted, region), op.origin))

    def own_row(x: Strided) -> Strided:
        return Strided(x.buffer, (1, *x.sizes[1:]), x.strides, x.offset + region * x.strides[0])

    samples = _Samples(body, replace(regions, rois=own_row(regions.rois)), [arith.maximum(each, 0) for each in grid])
    work(body, samples, own_row(pooled))
    in_a_bin = grid[_ROWS] * grid[_COLUMNS]
    most = arith.floor_div(operators.MOST_SAMPLES, arith.maximum(product(list(regions.bins)), 1))
    check = SizeCheck(all_of([in_a_bin, most - in_a_bin]), operators.BAD_GRID, tuple(grid), op.origin)
    loop = for_loop(count, body.steps, op.origin, region)
    op.steps.append(replace(loop, bodies=(replace(loop.bodies[0], checks=(check,)),)))


def _with_channels_last(op: Lowering, dtype: torch.dtype, sizes: Sequence[Index]) -> Buffer:
    """A temporary whose vectors run along the channels, which is where all lanes have the same pixel."""
    return replace(op.temporary(dtype, sizes), strides=channels_last(sizes))


def _require_regions(x: Strided, rois: Strided) -> None:
    require(x.rank == 4 and rois.rank == 2 and rois.sizes[1] == 5, "eager refuses these sizes")
    require(x.dtype == rois.dtype and x.dtype in operators.BOX_TYPES, "its tensors are not all float32 or all float64")


@rule(operators.roi_align)
def _roi_align(op: Lowering, images: Strided, rois: Strided, scale: float, *settings: Any) -> None:
    *bins, sampling_ratio, is_aligned = settings
    _require_regions(images, rois)
    if 0 in op.result.sizes:
        return

    def average(op: Lowering, samples: _Samples, pooled: Strided) -> None:
        def interpolated(output: Point, sample: Point) -> Expr:
            taps = (samples.tap(output, sample, [down, across]) for down in range(2) for across in range(2))
            return functools.reduce(Expr.__add__, (weight * read(images, at) for at, weight, _ in taps))

        sums = _with_channels_last(op, pooled.dtype, pooled.sizes)
        op.reduce_window(sums, Combine.SUM, samples.grid, interpolated)
        write = op.define_through if sampling_ratio > 0 else op.update
        write(pooled, lambda at: read(sums.whole, at) / samples.count)

    if sampling_ratio <= 0:
        op.define(op.result, lambda _: expr.const(0, images.dtype))
    regions = _Regions(rois, images.sizes, bins, scale, is_aligned)
    _for_all_regions(op, regions, sampling_ratio, op.result.whole, average)


def _roi_align_backward(op: Lowering, grad: Strided, rois: Strided, scale: float, *settings: Any) -> None:
    sampling_ratio, is_aligned = settings[-2:]
    _require_regions(grad, rois)
    totals = _with_channels_last(op, grad.dtype, op.result.sizes)
    op.define(totals, lambda _: expr.const(0, grad.dtype))

    def spread(op: Lowering, samples: _Samples, own_grad: Strided) -> None:
        def tap(at: Point) -> tuple[Point, Expr, Expr]:
            return samples.tap(at[:4], at[4:6], at[6:])

        def share(at: Point) -> Expr:
            _, weight, is_inside = tap(at)
            return where(is_inside, read(own_grad, at[:4]) * weight / samples.count, 0)

        sizes = [*own_grad.sizes, *samples.grid, 2, 2]
        all_but_channels = [0, *range(2, len(sizes))]
        Places(sizes, all_but_channels, lambda at: tap(at)[0]).write(op, totals, share, Combine.SUM)

    if 0 not in grad.sizes:
        regions = _Regions(rois, op.result.sizes, grad.sizes[2:], scale, is_aligned)
        _for_all_regions(op, regions, sampling_ratio, grad, spread)
    op.define(op.result, functools.partial(read, totals.whole))


RULES_BY_NAME[operators.TORCHVISION_ROI_ALIGN] = _roi_align
RULES_BY_NAME[operators.TORCHVISION_ROI_ALIGN_BACKWARD] = _roi_align_backward
