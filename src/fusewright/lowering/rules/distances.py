"""Distances between rows, without storing their differences."""

import functools
import math
from collections.abc import Callable

import torch

from fusewright.ir import expr
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import HALF_TYPES, Expr, apply
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import lookup
from fusewright.lowering.rules.reductions import Norm
from fusewright.lowering.table import Lowering, Point, aten, read, require, require_elements, rule


def _distances(op: Lowering, order: float, width: Index, difference: Callable[[Point, Index], Expr]) -> None:
    require(0 < order < math.inf, "eager's treatment of NaN in this norm depends on the loop that it takes")
    require(op.result.dtype.is_floating_point and op.result.dtype not in HALF_TYPES, "eager refuses the dtype")
    norm = Norm(order)
    sums = op.temporary(op.result.dtype, op.result.sizes)
    found = op.reduce_window(sums, norm.combine, [width], lambda at, taps: norm.term(difference(at, taps[0])))
    op.define(op.result, lambda point: norm.root(read(found, point)))


@rule(aten._cdist_forward.default)
def _cdist(op: Lowering, a: Strided, b: Strided, order: float, _: int | None) -> None:
    require(a.dtype == b.dtype, "eager refuses the dtypes")
    _distances(op, order, a.sizes[-1], lambda at, k: read(a, [*at[:-1], k]) - read(b, [*at[:-2], at[-1], k]))


@rule(aten._pdist_forward.default)
def _pdist(op: Lowering, x: Strided, order: float) -> None:
    rows = x.sizes[0]
    require_elements(rows)

    def row_of(which: int, point: Point) -> Expr:
        # Counted from the end, the pairs of each first row start at a triangular number.
        from_end = expr.of_index(op.result.sizes[0] - 1 - point[0]).to(torch.float64)
        later = apply(Op.FLOOR, (apply(Op.SQRT, from_end * 8 + 1) - 1) * 0.5)
        from_last = from_end - later * (later + 1) * 0.5 if which else later + 1
        return expr.of_index(rows - 1) - from_last.to(torch.int64)

    first, second = (op.compute(torch.int64, op.result.whole, functools.partial(row_of, which)) for which in range(2))

    def difference(point: Point, column: Index) -> Expr:
        a, b = (read(x, [lookup(read(row, point), rows), column]) for row in (first, second))
        return a - b

    _distances(op, order, x.sizes[1], difference)
