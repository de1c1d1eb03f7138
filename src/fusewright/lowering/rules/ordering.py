"""Sorts rows, takes their first few elements, and searches sorted ones."""

import functools
from typing import Any

import torch

from fusewright.ir import expr
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import lookup
from fusewright.ir.routines.selection import Selection
from fusewright.lowering.rules.pointwise import common_type, is_nan, promoted
from fusewright.lowering.table import (
    Lowering,
    Point,
    aten,
    math_type,
    read,
    replaced,
    require,
    require_elements,
    rule,
    wrap_dim,
)

# Comparing every element with every other needs no branch, but its work is quadratic.
_MOST_COMPARED = 64
# Eager sorts a vector of so many integers by radix, which is stable.
_RADIX_FROM = 1 << 15


@rule(aten.sort.stable, aten.sort.default)
def _sort(op: Lowering, x: Strided, dim: int, descending: bool, stable: bool | None = None) -> None:
    dim = wrap_dim(dim, x.rank)
    require(x.rank, "a tensor has no dimensions")
    if stable and less_equal(x.sizes[dim], _MOST_COMPARED):
        _sort_by_ranks(op, x, dim, descending)
    else:
        may_take_radix = x.rank == 1 and not (descending or x.dtype.is_floating_point or x.dtype == torch.bool)
        radix_from = _RADIX_FROM if may_take_radix else None
        _select(op, x, dim, descending=descending, stable_from=0 if stable else radix_from)


@rule(aten.topk.default)
def _topk(op: Lowering, x: Strided, k: Index, dim: int, largest: bool, is_sorted: bool) -> None:
    require(x.rank and x.dtype != torch.bool, "a tensor has no dimensions, or holds bools")
    _select(op, x, wrap_dim(dim, x.rank), descending=largest, is_topk=True, is_sorted=is_sorted)


def _select(op: Lowering, x: Strided, dim: int, **order: Any) -> None:
    positions = op.nth_result(1).whole
    dim_last = [*(each for each in range(x.rank) if each != dim), dim]
    require_elements(*x.sizes, *positions.sizes)
    op.steps.append(Selection(positions.permute(dim_last), x.permute(dim_last), (op.origin,), **order))
    op.define(op.result, lambda at: read(x, replaced(at, dim, lookup(read(positions, at), x.sizes[dim]))))


def _sort_by_ranks(op: Lowering, x: Strided, dim: int, descending: bool) -> None:
    """A stable sort of short rows without branches. An element's rank is the number of those that come before it."""
    length = x.sizes[dim]
    require_elements(length)

    def comes_before(point: Point, other: Point) -> Expr:
        theirs, own = (read(x, at, math_type(x.dtype)) for at in (replaced(point, dim, other[0]), point))
        low, high = (own, theirs) if descending else (theirs, own)
        is_not_after = (low <= high) | is_nan(high)
        is_before = (low < high) | (is_nan(high) & ~is_nan(low))
        return where(expr.nonnegative(point[dim] - 1 - other[0]), is_not_after, is_before)

    ranks = op.reduce_window(op.temporary(torch.int32, x.sizes, x), Combine.SUM, [length], comes_before)

    def position_if_ranked(point: Point, other: Point) -> Expr:
        rank, position = (expr.of_index(at).to(torch.int32) for at in (point[dim], other[0]))
        return where(read(ranks, replaced(point, dim, other[0])).eq(rank), position, 0)

    positions = op.reduce_window(op.temporary(torch.int32, x.sizes, x), Combine.MAX, [length], position_if_ranked)
    op.define(op.result, lambda at: read(x, replaced(at, dim, lookup(read(positions, at, torch.int64), length))))
    op.define(op.nth_result(1), functools.partial(read, positions))


@rule(aten.searchsorted.Tensor)
def _search(
    op: Lowering, rows: Strided, keys: Strided, right: bool, side: str | None = None, sorter: object = None, **_: bool
) -> None:
    """Searches sorted rows by eager's own bisection, so that rows with NaN or out of order give its answers too."""
    require(sorter is None and rows.rank, "the rows are sorted indirectly")
    require(side in (None, "right") or (side == "left" and not right), "eager refuses the side")
    length = rows.sizes[-1]
    dtype = common_type(rows, keys)
    require(isinstance(length, int) and length and dtype != torch.bool, "the rows have no fixed length, or are bools")
    assert isinstance(length, int)

    def halved(start: Strided, end: Strided, which: int, point: Point) -> Expr:
        low, high = read(start, point), read(end, point)
        middle = apply(Op.SHIFT_RIGHT, low + high, 1)
        probe = promoted(rows, [*point[:-1], lookup(apply(Op.MINIMUM, middle, length - 1), length)], dtype)
        key = promoted(keys, point, dtype)
        is_below = ~(probe > key if right or side == "right" else probe >= key) & (low < high)
        return where(is_below, high, middle) if which else where(is_below, middle + 1, low)

    start = op.compute(torch.int64, keys, lambda _: expr.of_index(0))
    end = op.compute(torch.int64, keys, lambda _: expr.of_index(length))
    for _step in range(length.bit_length()):
        start, end = [op.compute(torch.int64, keys, functools.partial(halved, start, end, which)) for which in range(2)]
    op.define(op.result, functools.partial(read, start))


@rule(aten.bucketize.Tensor)
def _bucketize(op: Lowering, keys: Strided, boundaries: Strided, right: bool, **_: bool) -> None:
    require(boundaries.rank == 1, "eager refuses the boundaries")
    _search(op, boundaries, keys, right)
