"""`embedding_bag`: each index is given its bag, and the rows that they pick are scattered into those, in order."""

import math

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import lookup
from fusewright.lowering.rules.indexing import position, require_positions
from fusewright.lowering.rules.movement import read_or
from fusewright.lowering.rules.pointwise import is_nan
from fusewright.lowering.rules.scatter import Places
from fusewright.lowering.table import RULES, Body, Lowering, Point, aten, math_type, read, require, rule

_SUM, _MEAN, _MAX = range(3)


@rule(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(
    op: Lowering,
    table: Strided,
    indices: Strided,
    offsets: Strided,
    _scales_gradient: bool,
    mode: int,
    _is_sparse: bool,
    factors: Strided | None,
    has_last_offset: bool,
    padding: int,
) -> None:
    bags, width = op.result.sizes
    dtype = math_type(table.dtype)
    require(op.device.type == "cpu" and indices.rank == offsets.rank == 1, "it is not on the CPU, or not flat")
    require(mode == _SUM or (mode in (_MEAN, _MAX) and factors is None), "eager refuses the mode")
    require(table.dtype.is_floating_point and (factors or table).dtype == table.dtype, "eager refuses these dtypes")
    require_positions([indices, offsets], *table.sizes, *indices.sizes, bags)
    (count,) = indices.sizes
    bag_of = _bag_of_each_index(op, indices, offsets)

    def counts(at: Point) -> Expr:
        """Whether an index adds to a bag. Padding does not, and an index past the last offset lies in no bag."""
        is_used = read(indices, at[:1], torch.int64).ne(padding) if padding >= 0 else expr.const(True, torch.bool)
        return is_used & (read(bag_of, at[:1]) < expr.of_index(bags)) if has_last_offset else is_used

    def place(at: Point) -> Point:
        return [lookup(apply(Op.MINIMUM, read(bag_of, at[:1]), expr.of_index(bags - 1)), bags), *at[1:]]

    def by_bag(combine: Combine, dtype: torch.dtype, term: Body, *inner: Index) -> Strided:
        totals = op.define(op.temporary(dtype, [bags, *inner]), lambda _: combine.identity(dtype))
        places = Places([count, *inner], [0], place)
        places.write(op, totals.buffer, lambda at: where(counts(at), term(at), combine.identity(dtype)), combine)
        return totals

    def element(at: Point) -> Expr:
        value = read(table, [position(indices, at[:1], table.sizes[0]), at[1]], dtype)
        return value if factors is None else value * read(factors, at[:1], dtype)

    sizes = by_bag(Combine.SUM, torch.int64, lambda _: expr.of_index(1))
    op.define(op.nth_result(1), lambda at: read(bag_of, at))
    op.define(op.nth_result(2), lambda at: read_or(sizes, at, expr.of_index(0)))
    if mode != _MAX:
        sums = by_bag(Combine.SUM, dtype, element, width)
        divisors = op.compute(dtype, sizes, lambda at: apply(Op.MAXIMUM, read(sizes, at), 1))
        op.define(op.result, lambda at: read(sums, at) / (read(divisors, at[:1]) if mode == _MEAN else 1))
        op.define(op.nth_result(3), lambda _: expr.of_index(0))
        return

    # Eager keeps a bag's first element until another is greater, so a NaN counts only there.
    first = by_bag(Combine.MIN, torch.int64, lambda at: expr.of_index(at[0]))

    def candidate(at: Point) -> Expr:
        return where(is_nan(element(at)) & read(first, place(at)[:1]).ne(expr.of_index(at[0])), -math.inf, element(at))

    def position_if_largest(at: Point) -> Expr:
        is_largest = candidate(at).eq(read(largest, place(at))) | is_nan(candidate(at))
        return where(is_largest, expr.of_index(at[0]), expr.of_index(count - 1))

    def winner(at: Point) -> Expr:
        chosen = apply(Op.MINIMUM, read(winners, at), expr.of_index(count - 1))
        return where(read(sizes, at[:1]) > 0, read(indices, [lookup(chosen, count)]), 0)

    largest = by_bag(Combine.MAX, dtype, candidate, width)
    winners = by_bag(Combine.MIN, torch.int64, position_if_largest, width)
    op.define(op.result, lambda at: where(read(sizes, at[:1]) > 0, read(largest, at), 0))
    op.define(op.nth_result(3), winner)


def _bag_of_each_index(op: Lowering, indices: Strided, offsets: Strided) -> Strided:
    """The bag that each index lies in: how many offsets, but for the first, are at or before it."""
    (count,) = indices.sizes
    zero = expr.of_index(0)

    def offset(at: Point) -> Point:
        """Where a bag starts. An offset that is out of order, or a first that is not 0, is reported as out of range."""
        own = read(offsets, at, torch.int64)
        before = read(offsets, [arith.maximum(at[0] - 1, 0)], torch.int64)
        is_in_order = where(expr.nonnegative(at[0] - 1), before <= own, own.eq(0))
        return [lookup(where(is_in_order, own, -1), count + 1)]

    starts = op.define(op.temporary(torch.int64, [count + 1]), lambda _: zero)
    Places(offsets.sizes, [0], offset).write(op, starts.buffer, lambda _: expr.of_index(1), Combine.SUM)
    running = op.part("bags", op.temporary(torch.int64, [count + 1]))
    RULES[aten.cumsum.default](running, starts, 0, dtype=None)
    op.steps += running.steps
    return op.compute(torch.int64, indices, lambda at: read(running.result.whole, at) - 1)
