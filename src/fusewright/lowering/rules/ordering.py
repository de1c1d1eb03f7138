"""Sorts rows, takes their first few elements, and searches sorted ones."""

import functools
from typing import Any

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.control import for_loop
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import lookup
from fusewright.ir.routines.selection import Selection
from fusewright.lowering.preconditions import same_shape
from fusewright.lowering.rules.pointwise import common_type, is_nan, promoted
from fusewright.lowering.table import (
    Lowering,
    Operand,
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
STABLE_FROM = 1 << 15
# A search of rows whose length is symbolic is a loop, each pass of which halves the ranges so often.
_HALVINGS_PER_PASS = 4


@rule(aten.sort.stable, aten.sort.default)
def _sort(op: Lowering, x: Strided, dim: int, descending: bool, stable: bool | None = None) -> None:
    dim = wrap_dim(dim, x.rank)
    require(x.rank, "a tensor has no dimensions")
    if stable and less_equal(x.sizes[dim], _MOST_COMPARED):
        _sort_by_ranks(op, x, dim, descending)
    else:
        may_take_radix = x.rank == 1 and not (descending or x.dtype.is_floating_point or x.dtype == torch.bool)
        radix_from = STABLE_FROM if may_take_radix else None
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


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _search(
    op: Lowering,
    rows: Strided,
    keys: Operand,
    right: bool,
    side: str | None = None,
    sorter: Strided | None = None,
    **_: bool,
) -> None:
    """Searches sorted rows by eager's own bisection, so that rows with NaN or out of order give its answers too."""
    require(rows.rank == 1 or (rows.rank and isinstance(keys, Strided)), "eager refuses these ranks")
    require(side in (None, "right") or (side == "left" and not right), "eager refuses the side")
    length = rows.sizes[-1]
    dtype = common_type(rows, keys)
    require(dtype != torch.bool, "eager refuses bools")
    if sorter is not None:
        rows = _in_order_of(op, rows, sorter)
    found = op.result.whole

    def halved(ends: list[Strided], which: int, point: Point) -> Expr:
        low, high = (read(end, point) for end in ends)
        middle = apply(Op.SHIFT_RIGHT, low + high, 1)
        probed = lookup(apply(Op.MINIMUM, middle, expr.of_index(length - 1)), length)
        probe = promoted(rows, [*point[:-1], probed], dtype)
        key = promoted(keys, point, dtype)
        is_below = ~(probe > key if right or side == "right" else probe >= key) & (low < high)
        return where(is_below, high, middle) if which else where(is_below, middle + 1, low)

    def narrowed(steps: Lowering, ends: list[Strided], halvings: int) -> list[Strided]:
        for _halving in range(halvings):
            ends = [steps.compute(torch.int64, found, functools.partial(halved, ends, which)) for which in range(2)]
        return ends

    ends = [op.compute(torch.int64, found, functools.partial(read, end, dtype=torch.int64)) for end in (0, length)]
    if isinstance(length, int):
        ends = narrowed(op, ends, length.bit_length())
    else:
        body = op.part("halvings")
        for end, narrower in zip(ends, narrowed(body, ends, _HALVINGS_PER_PASS), strict=True):
            body.update(end, functools.partial(read, narrower))
        passes = sum(arith.minimum(arith.floor_div(length, 1 << bit), 1) for bit in range(0, 62, _HALVINGS_PER_PASS))
        op.steps.append(for_loop(passes, body.steps, op.origin))
    op.define(op.result, functools.partial(read, ends[0]))


def _in_order_of(op: Lowering, rows: Strided, sorter: Strided) -> Strided:
    require(sorter.dtype == torch.int64, "eager refuses the sorter's dtype")
    op.demand(*same_shape("the sorter", sorter.sizes, rows.sizes))
    return op.compute(rows.dtype, rows, lambda at: read(rows, [*at[:-1], lookup(read(sorter, at), rows.sizes[-1])]))


@rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(op: Lowering, keys: Operand, boundaries: Strided, right: bool, **_: bool) -> None:
    require(boundaries.rank == 1, "eager refuses the boundaries")
    _search(op, boundaries, keys, right)
