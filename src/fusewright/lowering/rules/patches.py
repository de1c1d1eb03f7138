"""Cuts an image into overlapping patches, and adds patches up into an image."""

import functools

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, product
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, where
from fusewright.lowering.rules.movement import read_or
from fusewright.lowering.table import Lowering, Point, aten, math_type, read, require, require_elements, rule


class _Patches:
    def __init__(self, image: tuple[Index, ...], window: list[Index], *geometry: list[Index]) -> None:
        self.window = window
        self.axes = list(zip(*geometry, strict=True))  # each axis's dilation, padding and stride
        self.counts = [
            arith.floor_div(size + 2 * padding - dilation * (length - 1) - 1, stride) + 1
            for size, length, (dilation, padding, stride) in zip(image, window, self.axes, strict=True)
        ]
        require_elements(*image)


@rule(aten.im2col.default)
def _im2col(op: Lowering, image: Strided, window: list[Index], *geometry: list[Index]) -> None:
    patches = _Patches(image.sizes[-2:], window, *geometry)

    def body(point: Point) -> Expr:
        channel, *taps = arith.unflatten(point[-2], [image.sizes[-3], *window])
        steps = zip(arith.unflatten(point[-1], patches.counts), taps, patches.axes, strict=True)
        at = [patch * stride + tap * dilation - padding for patch, tap, (dilation, padding, stride) in steps]
        return read_or(image, [*point[:-2], channel, *at], expr.const(0, image.dtype))

    op.define(op.result, body)


@rule(aten.col2im.default)
def _col2im(op: Lowering, columns: Strided, _: list[Index], window: list[Index], *geometry: list[Index]) -> None:
    """Each pixel gathers from the patches that cover it, so nothing is scattered."""
    require(columns.dtype.is_floating_point, "its patches are not floats")
    patches, dtype = _Patches(op.result.sizes[-2:], window, *geometry), math_type(columns.dtype)
    require_elements(columns.sizes[-1])

    def term(point: Point, taps: Point) -> Expr:
        patch, covers = [], []
        for at, tap, count, (dilation, padding, stride) in zip(
            point[-2:], taps, patches.counts, patches.axes, strict=True
        ):
            start = at + padding - tap * dilation
            covers.append(expr.inside(start, count * stride) & expr.nonnegative(-arith.mod(start, stride)))
            patch.append(arith.clamp(arith.floor_div(start, stride), count))
        row = point[-3] * product(window) + arith.flatten(taps, window)
        value = read(columns, [*point[:-3], row, arith.flatten(patch, patches.counts)], dtype)
        return where(covers[0] & covers[1], value, 0)

    summed = op.reduce_window(op.temporary(dtype, op.result.sizes, op.result.whole), Combine.SUM, window, term)
    op.define(op.result, functools.partial(read, summed))
