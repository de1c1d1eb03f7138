"""Reads an image between its pixels."""

import functools

import torch

from fusewright.ir import expr
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import HALF_TYPES, Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import lookup
from fusewright.lowering.table import Lowering, Point, aten, read, require, require_elements, rule

_BILINEAR, _NEAREST = 0, 1
_ZEROS, _REFLECTION = 0, 2
_SHARPNESS = -0.75


def _cubic_weight(distance: Expr) -> Expr:
    near = ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * _SHARPNESS
    return where(distance <= 1, near, far)


def _tap(place: Expr, tap: Index, size: Index, mode: int, padding: int, align_corners: bool) -> tuple[Expr, Expr]:
    """One of the pixels along an axis that make up a place in [-1, 1]: its position, or -1, and its weight."""
    last = expr.of_index(size - 1).to(place.dtype)
    edge, span = (0.0, last) if align_corners else (-0.5, last + 1)

    def padded(at: Expr) -> Expr:
        if padding == _REFLECTION:
            distance, period = apply(Op.ABS, at - edge), span * 2
            within_period = distance - apply(Op.TRUNC, distance / period) * period
            at = apply(Op.MINIMUM, within_period, period - within_period) + edge
        # As in eager, a NaN lands on the first pixel.
        return at if padding == _ZEROS else where(at > 0, apply(Op.MINIMUM, at, last), 0)

    is_linear, centre = mode == _BILINEAR, (place + 1) * (span * 0.5) + edge
    centre = padded(centre) if is_linear else centre
    low, step = apply(Op.FLOOR, centre), expr.of_index(tap if is_linear else tap - 1).to(place.dtype)
    distance = apply(Op.ABS, centre - low - step)
    at, weight = (low + step, 1 - distance) if is_linear else (padded(low + step), _cubic_weight(distance))
    return where((at >= 0) & (at <= last), at, -1), weight


@rule(aten.grid_sampler_2d.default)
def _grid_sample(op: Lowering, image: Strided, grid: Strided, mode: int, padding: int, align_corners: bool) -> None:
    require(mode != _NEAREST, "halfway between two pixels, eager's rounding picks the nearest")
    require(image.dtype == grid.dtype and image.dtype not in HALF_TYPES, "its arithmetic is in a half type")
    require_elements(*image.sizes[2:])
    taps = 2 if mode == _BILINEAR else 4

    def entry(axis: int, part: int, point: Point) -> Expr:
        place = read(grid, [*point[1:], 1 - axis])
        return _tap(place, point[0], image.sizes[2 + axis], mode, padding, align_corners)[part]

    # Every channel shares these.
    positions, weights = (
        [
            op.define(op.temporary(dtype, [taps, *grid.sizes[:3]]), functools.partial(entry, axis, part))
            for axis in (0, 1)
        ]
        for part, dtype in enumerate((torch.int64, image.dtype))
    )

    def term(point: Point, window: Point) -> Expr:
        batch, channel, *place = point
        row, column, row_weight, column_weight = (
            read(table, [tap, batch, *place]) for table, tap in zip(positions + weights, window * 2, strict=True)
        )
        at = map(lookup, (apply(Op.MAXIMUM, row, 0), apply(Op.MAXIMUM, column, 0)), image.sizes[2:])
        return where((row >= 0) & (column >= 0), read(image, [batch, channel, *at]), 0) * (row_weight * column_weight)

    summed = op.reduce_window(op.temporary(image.dtype, op.result.sizes), Combine.SUM, [taps, taps], term)
    op.define(op.result, functools.partial(read, summed))
