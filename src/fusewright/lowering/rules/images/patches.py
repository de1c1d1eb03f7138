"""Cuts an image into overlapping patches, and adds patches up into an image."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, where
from fusewright.lowering.rules.movement import read_or
from fusewright.lowering.table import Lowering, Point, aten, math_type, read, require, require_elements, rule


class SlidingAxis(NamedTuple):
    """So many `windows` of `length` taps. Tap `t` of window `w` lies at `w * stride + t * dilation - padding`."""

    length: Index
    dilation: Index
    padding: Index
    stride: Index
    windows: Index

    @property
    def period(self) -> Index:
        """The taps that can lie on one pixel are so far apart."""
        if isinstance(self.stride, int) and isinstance(self.dilation, int):
            return self.stride // math.gcd(self.stride, self.dilation)
        return self.stride if self.dilation == 1 else 1

    @property
    def most_covering(self) -> Index:
        return arith.ceil_div(self.length, self.period)

    def covering(self, pixel: Index, turn: Index) -> tuple[Index, Index, Expr]:
        """The `turn`-th tap that may lie on a pixel, its window, and whether it does. Both are clamped into range."""
        at = pixel + self.padding
        if self.dilation == 1:
            tap, window = arith.mod(at, self.stride) + turn * self.stride, arith.floor_div(at, self.stride) - turn
            is_on_a_tap = expr.const(True, torch.bool)
        else:
            tap = self._first_tap(at) + turn * self.period
            start = at - tap * self.dilation
            window, is_on_a_tap = arith.floor_div(start, self.stride), expr.nonnegative(-arith.mod(start, self.stride))
        covers = is_on_a_tap & expr.inside(tap, self.length) & expr.inside(window, self.windows)
        return arith.clamp(tap, self.length), arith.clamp(window, self.windows), covers

    def _first_tap(self, at: Index) -> Index:
        """Solves `tap * dilation == at` modulo the stride, if that can be done."""
        if not isinstance(self.stride, int) or not isinstance(self.dilation, int):
            return 0
        common, period = math.gcd(self.stride, self.dilation), hint(self.period)
        return arith.mod(
            arith.mod(arith.floor_div(at, common), period) * pow(self.dilation // common, -1, period), period
        )


def covering(axes: Sequence[SlidingAxis], pixel: Point, turns: Point) -> tuple[Point, Point, Expr]:
    """As `SlidingAxis.covering`, along every axis."""
    taps, windows, covers = zip(*map(SlidingAxis.covering, axes, pixel, turns), strict=True)
    return list(taps), list(windows), functools.reduce(Expr.__and__, covers)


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

    dilation, padding, strides = geometry
    axes = list(map(SlidingAxis, window, dilation, padding, strides, patches.counts))

    def term(point: Point, turns: Point) -> Expr:
        taps, patch, covers = covering(axes, point[-2:], turns)
        row = point[-3] * product(window) + arith.flatten(taps, window)
        return where(covers, read(columns, [*point[:-3], row, arith.flatten(patch, patches.counts)], dtype), 0)

    op.define(op.result, op.pool(Combine.SUM, dtype, op.result, [axis.most_covering for axis in axes], term))
