"""Maximum, average and adaptive pooling in two and three dimensions; one dimension arrives as two."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, where
from fusewright.lowering.rules.indexing import position
from fusewright.lowering.rules.movement import read_or
from fusewright.lowering.rules.pointwise import is_nan
from fusewright.lowering.rules.scatter import Places
from fusewright.lowering.table import (
    LARGEST_UNROLLED_WINDOW,
    Lowering,
    Point,
    Tap,
    aten,
    math_type,
    read,
    require,
    require_elements,
    rule,
)

# From an output's coordinates and an offset in its window: the input's, and whether that tap counts.
Locate = Callable[[Point, Point], tuple[Point, Expr]]


@dataclass(frozen=True)
class _Window:
    sizes: list[Index]
    strides: list[Index]
    padding: list[Index]
    dilation: list[Index]

    @classmethod
    def of(cls, rank: int, sizes: list[Index], strides: list[Index], *others: list[Index] | int) -> "_Window":
        lists: list[list[Index]] = [
            [each] if isinstance(each, int) else each for each in (sizes, strides or sizes, *others)
        ]
        return cls(*(each * rank if len(each) == 1 else each for each in lists))

    def source(self, point: Point, offsets: Sequence[Index]) -> Point:
        """The input coordinates, perhaps in the padding, of one tap of an output's window."""
        batch = len(point) - len(self.sizes)
        steps = zip(point[batch:], offsets, self.strides, self.padding, self.dilation, strict=True)
        return point[:batch] + [at * stride + offset * gap - pad for at, offset, stride, pad, gap in steps]

    def reader(self, op: Lowering, x: Strided, outside: Expr) -> Tap:
        """Reads a tap of an output's window. Where loops cannot be cut round the padding, a padded copy is made."""
        rank = len(self.sizes)
        if hint(product(self.sizes)) <= LARGEST_UNROLLED_WINDOW or not any(self.padding):
            return lambda point, offsets: read_or(x, self.source(point, offsets), outside)
        margins, bare = [*[0] * (x.rank - rank), *self.padding], replace(self, padding=[0] * rank)
        corner = bare.source([size - 1 for size in op.result.sizes], [size - 1 for size in self.sizes])
        padded = op.define(
            op.temporary(outside.dtype, [at + 1 for at in corner], x),
            lambda point: read_or(x, [at - margin for at, margin in zip(point, margins, strict=True)], outside),
        )
        return lambda point, offsets: read(padded, bare.source(point, offsets))

    def elements(self, x: Strided, point: Point, counts_padding: bool) -> Expr:
        """What an output's average divides by."""
        rank, elements = len(self.sizes), expr.const(1, math_type(x.dtype))
        starts = self.source(point, [0] * rank)[-rank:]
        for start, length, size, pad in zip(starts, self.sizes, x.sizes[-rank:], self.padding, strict=True):
            margin = pad if counts_padding else 0
            covered = arith.minimum(start + length, size + margin) - arith.maximum(start, -margin)
            elements = expr.of_index(covered).to(elements.dtype) * elements
        return elements


def _largest_and_position(op: Lowering, x: Strided, window: Sequence[Index], locate: Locate, element: Tap) -> None:
    """`element` reads a tap, which is the lowest value if it does not count."""
    rank, dtype = len(window), math_type(x.dtype)
    largest = op.pool(Combine.MAX, dtype, op.result, window, element)
    op.define(op.result, largest)

    def candidate(wanted: Callable[[Point, Expr], Expr], combine: Combine, point: Point, offsets: Point) -> Expr:
        at, counts = locate(point, offsets)
        found = counts & wanted(point, element(point, offsets))
        return where(found, expr.of_index(arith.flatten(at[-rank:], x.sizes[-rank:])), combine.identity(torch.int64))

    # Eager reports the first of equal maxima, but the last NaN.
    first, last_nan = (
        op.pool(combine, torch.int64, op.result, window, functools.partial(candidate, wanted, combine))
        for combine, wanted in (
            (Combine.MIN, lambda point, value: value.eq(largest(point))),
            (Combine.MAX, lambda _, value: is_nan(value)),
        )
    )
    op.define(op.nth_result(1), lambda point: where(is_nan(largest(point)), last_nan(point), first(point)))


def _all_inside(coordinates: Sequence[Index], sizes: Sequence[Index]) -> Expr:
    return functools.reduce(Expr.__and__, map(expr.inside, coordinates, sizes))


def _max_pool(rank: int, op: Lowering, x: Strided, *geometry: list[Index]) -> None:
    window = _Window.of(rank, *geometry[:4])
    require_elements(*x.sizes[-rank:])
    require(all(gap == 1 for gap in window.dilation) or not any(window.padding), "a window may be all padding")

    def locate(point: Point, offsets: Point) -> tuple[Point, Expr]:
        at = window.source(point, offsets)
        return at, _all_inside(at, x.sizes)

    _largest_and_position(op, x, window.sizes, locate, window.reader(op, x, Combine.MAX.identity(math_type(x.dtype))))


def _average_pool(
    rank: int,
    op: Lowering,
    x: Strided,
    sizes: list[Index],
    strides: list[Index],
    padding: list[Index],
    _ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> None:
    window, dtype = _Window.of(rank, sizes, strides, padding, 1), math_type(x.dtype)
    require_elements(*x.sizes[-rank:])
    require(dtype.is_floating_point, "an integer average")
    summed = op.pool(Combine.SUM, dtype, op.result, window.sizes, window.reader(op, x, expr.const(0, dtype)))
    op.define(op.result, lambda at: summed(at) / (divisor or window.elements(x, at, counts_padding)))


def _average_pool_backward(rank: int, op: Lowering, grad: Strided, x: Strided, *geometry: Any) -> None:
    """Each input gathers from the windows that cover it."""
    sizes, strides, padding, _ceil_mode, counts_padding, divisor = geometry
    window, dtype = _Window.of(rank, sizes, strides, padding, 1), math_type(x.dtype)
    require_elements(*grad.sizes[-rank:])
    require(dtype.is_floating_point, "an integer average")
    shares = op.compute(
        dtype, grad, lambda at: read(grad, at, dtype) / (divisor or window.elements(x, at, counts_padding))
    )

    def tap(point: Point, back: Point) -> Expr:
        padded = [at + pad for at, pad in zip(point[-rank:], window.padding, strict=True)]
        steps = list(zip(padded, window.strides, back, strict=True))
        output = [arith.floor_div(at, stride) - count for at, stride, count in steps]
        covers = _all_inside([arith.mod(at, stride) + count * stride for at, stride, count in steps], window.sizes)
        return where(covers, read_or(shares, point[:-rank] + output, expr.const(0, dtype)), 0)

    overlaps = list(map(arith.ceil_div, window.sizes, window.strides))
    op.define(op.result, op.pool(Combine.SUM, dtype, op.result, overlaps, tap))


class _Cells:
    """The windows of adaptive pooling, whose lengths may differ by one or two."""

    def __init__(self, x: Strided, shape: list[Index]) -> None:
        self._sizes, self._shape = x.sizes[-len(shape) :], shape
        require_elements(*self._sizes, *shape)
        self.longest = [
            arith.exact_quotient(size, cells) or arith.minimum(arith.ceil_div(size, cells) + 1, size)
            for size, cells in zip(self._sizes, shape, strict=True)
        ]

    def starts_and_lengths(self, point: Point) -> tuple[list[Index], list[Index]]:
        spans = list(zip(point[-len(self._shape) :], self._sizes, self._shape, strict=True))
        starts = [arith.floor_div(at * size, cells) for at, size, cells in spans]
        ends = [arith.ceil_div((at + 1) * size, cells) for at, size, cells in spans]
        return starts, [end - start for start, end in zip(starts, ends, strict=True)]

    def locate(self, point: Point, offsets: Point) -> tuple[Point, Expr]:
        starts, lengths = self.starts_and_lengths(point)
        # The last windows are moved back inside the input. Clamping each tap instead would make their loads gathers.
        taps = zip(starts, offsets, self._sizes, self.longest, strict=True)
        at = [arith.minimum(start, size - longest) + offset for start, offset, size, longest in taps]
        in_cell = [each - start for each, start in zip(at, starts, strict=True)]
        return point[: -len(at)] + at, _all_inside(in_cell, lengths)

    def reader(self, x: Strided, outside: Expr) -> Tap:
        def tap(point: Point, offsets: Point) -> Expr:
            at, counts = self.locate(point, offsets)
            return where(counts, read(x, at, outside.dtype), outside)

        return tap


@rule(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def _adaptive_average_pool(op: Lowering, x: Strided, shape: list[Index]) -> None:
    cells, dtype = _Cells(x, shape), math_type(x.dtype)
    summed = op.pool(Combine.SUM, dtype, op.result, cells.longest, cells.reader(x, expr.const(0, dtype)))
    op.define(op.result, lambda at: summed(at) / expr.of_index(product(cells.starts_and_lengths(at)[1])).to(dtype))


@rule(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def _adaptive_max_pool(op: Lowering, x: Strided, shape: list[Index]) -> None:
    cells = _Cells(x, shape)
    _largest_and_position(op, x, cells.longest, cells.locate, cells.reader(x, Combine.MAX.identity(math_type(x.dtype))))


def _adaptive_average_pool_backward(rank: int, op: Lowering, grad: Strided, x: Strided) -> None:
    cells, dtype = _Cells(x, list(grad.sizes[-rank:])), math_type(x.dtype)

    def share(point: Point) -> Expr:
        output, offsets = point[:-rank], point[-rank:]
        elements = expr.of_index(product(cells.starts_and_lengths(output)[1])).to(dtype)
        return where(cells.locate(output, offsets)[1], read(grad, output, dtype) / elements, 0)

    op.define(op.result, lambda _: expr.const(0, dtype))
    colliding = range(x.rank - rank, x.rank + rank)
    places = Places((*grad.sizes, *cells.longest), colliding, lambda at: cells.locate(at[:-rank], at[-rank:])[0])
    places.write(op, op.result, share, Combine.SUM)


def _max_pool_backward(rank: int, op: Lowering, grad: Strided, x: Strided, *others: Any) -> None:
    indices, plane = others[-1], x.sizes[-rank:]
    require_elements(*plane)

    def source(point: Point) -> Point:
        return point[:-rank] + arith.unflatten(position(indices, point, product(plane)), plane)

    op.define(op.result, lambda _: expr.const(0, x.dtype))
    places = Places(grad.sizes, range(x.rank - rank, x.rank), source)
    places.write(op, op.result, functools.partial(read, grad), Combine.SUM)


def _windowed_max_pool_backward(rank: int, op: Lowering, grad: Strided, x: Strided, *geometry: Any) -> None:
    """On a GPU each input gathers from the few windows that cover it, which needs no atomics and fuses."""
    window = _Window.of(rank, *geometry[:4])
    indices = geometry[-1]
    spans = [(size - 1) * gap + 1 for size, gap in zip(window.sizes, window.dilation, strict=True)]
    overlaps = list(map(arith.ceil_div, spans, window.strides))
    if op.products.is_for_cpu or hint(product(overlaps)) > LARGEST_UNROLLED_WINDOW:
        _max_pool_backward(rank, op, grad, x, indices)
        return
    require_elements(*grad.sizes[-rank:])
    dtype = math_type(x.dtype)

    def tap(point: Point, back: Point) -> Expr:
        steps = zip(point[-rank:], window.padding, window.strides, back, strict=True)
        output = point[:-rank] + [arith.floor_div(at + pad, stride) - count for at, pad, stride, count in steps]
        chosen = read_or(indices, output, expr.const(-1, indices.dtype))
        is_chosen = chosen.eq(expr.of_index(arith.flatten(point[-rank:], x.sizes[-rank:])))
        return where(is_chosen, read_or(grad, output, expr.const(0, dtype)), 0)

    op.define(op.result, op.pool(Combine.SUM, dtype, op.result, overlaps, tap))


rule(aten.max_pool2d_with_indices_backward)(functools.partial(_windowed_max_pool_backward, 2))
rule(aten.max_pool3d_with_indices_backward)(functools.partial(_windowed_max_pool_backward, 3))
rule(aten.adaptive_max_pool2d_backward)(functools.partial(_max_pool_backward, 2))
rule(aten.adaptive_max_pool3d_backward)(functools.partial(_max_pool_backward, 3))
rule(aten.avg_pool2d_backward)(functools.partial(_average_pool_backward, 2))
rule(aten.avg_pool3d_backward)(functools.partial(_average_pool_backward, 3))
rule(aten._adaptive_avg_pool2d_backward)(functools.partial(_adaptive_average_pool_backward, 2))
rule(aten._adaptive_avg_pool3d_backward)(functools.partial(_adaptive_average_pool_backward, 3))
rule(aten.max_pool2d_with_indices)(functools.partial(_max_pool, 2))
rule(aten.max_pool3d_with_indices)(functools.partial(_max_pool, 3))
rule(aten.avg_pool2d)(functools.partial(_average_pool, 2))
rule(aten.avg_pool3d)(functools.partial(_average_pool, 3))
