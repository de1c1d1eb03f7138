"""Turns values into counts, and counts into runs of values."""

import functools

import torch

from fusewright.ir import expr
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import lookup
from fusewright.ir.routines.compaction import Expansion
from fusewright.lowering.learning import Learning, demand_of_data, learns_size
from fusewright.lowering.preconditions import same_shape
from fusewright.lowering.rules.counted.chosen import running_sum
from fusewright.lowering.rules.scatter import Places
from fusewright.lowering.table import Lowering, Point, aten, read, require, rule


def _over_all(op: Lowering, combine: Combine, vector: Strided) -> Expr:
    """A reduction of integers, in int64. With none, it is the identity."""
    return read(op.reduce(combine, torch.int64, vector, [0], functools.partial(read, vector)), [0])


@rule(aten.bincount.default)
@learns_size
def _bincount(op: Learning, x: Strided, weights: Strided | None, minlength: Index) -> None:
    is_integer = not x.dtype.is_floating_point and x.dtype != torch.bool
    require(x.rank == 1 and is_integer, "eager refuses anything but a vector of integers")
    require(weights is None or 0 not in x.sizes, "eager ignores the dtype of the weights if there are none")
    op.demand(minlength, "minlength should be >= 0")
    if weights is not None:
        op.demand(*same_shape("the weights", weights.sizes, x.sizes))
    # With the largest int64 the length would wrap, and no memory could hold it anyway.
    largest = apply(Op.MINIMUM, _over_all(op, Combine.MAX, x), torch.iinfo(torch.int64).max - 1)
    is_valid = _over_all(op, Combine.MIN, x) >= 0
    length = op.define(
        op.temporary(torch.int64, ()), lambda _: apply(Op.MAXIMUM, largest + 1, expr.of_index(minlength))
    )
    demand_of_data(op, is_valid, "bincount only supports 1-d non-negative integral inputs")
    bins = op.size_results(length)
    dtype = op.result.dtype
    op.define(op.result, lambda _: expr.const(0, dtype))
    places = Places(x.sizes, [0], lambda at: [lookup(read(x, at, torch.int64), bins)])
    places.write(op, op.result, lambda at: read(1 if weights is None else weights, at, dtype), Combine.SUM)


@rule(aten.repeat_interleave.Tensor)
@learns_size
def _repeat_interleave(op: Learning, repeats: Strided, output_size: Index | None) -> None:
    """Gives each position as often as it is repeated."""
    require(repeats.rank == 1 and repeats.dtype in (torch.int32, torch.int64), "eager refuses the repeats")
    total = op.define(op.temporary(torch.int64, ()), functools.partial(_total_of, op, repeats))
    demand_of_data(op, _over_all(op, Combine.MIN, repeats) >= 0, "repeats can not be negative")
    op.size_results(total)
    if 0 not in (*repeats.sizes, *op.result.sizes):
        ends = running_sum(op, repeats.sizes[0], functools.partial(read, repeats))
        op.steps.append(Expansion(op.result.whole, ends, (op.origin,)))
    else:
        op.define(op.result, lambda _: expr.of_index(0))


def _total_of(op: Lowering, repeats: Strided, _: Point) -> Expr:
    """The sum of the repeats, or the largest int64 if it would wrap."""
    limit = torch.iinfo(torch.int64).max
    roughly = op.reduce(Combine.SUM, torch.float64, repeats, [0], functools.partial(read, repeats))
    return where(read(roughly, [0]) < limit / 2, _over_all(op, Combine.SUM, repeats), limit)
