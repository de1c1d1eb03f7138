"""Reads at positions that come from data. Each position is checked when the kernel runs."""

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, where
from fusewright.ir.rewrite import lookup
from fusewright.lowering.rules.quantised import decoded_rows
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

_NO_REDUCTION = 0
_MEAN = 1


def position(indices: Strided, point: Point, size: Index, *, wraps: bool = False) -> Index:
    """The checked index that `indices` holds at a point. With `wraps`, a negative one counts from the end."""
    value = read(indices, point, torch.int64)
    return lookup(where(value < 0, value + expr.of_index(size), value) if wraps else value, size)


def require_positions(indices: list[Strided], *sizes: Index) -> None:
    require(all(each.dtype in (torch.int32, torch.int64) for each in indices), "an index is a mask")
    require_elements(*sizes)


def _require_indexable(op: Lowering, indices: list[Strided], *sizes: Index) -> None:
    require_positions(indices, *sizes)
    unread = 0 in op.result.sizes and not any(0 in each.sizes for each in indices)
    require(not unread, "eager checks indices even though the result is empty")


@rule(aten.embedding)
def _embedding(op: Lowering, table: Strided, indices: Strided, *_: object) -> None:
    _require_indexable(op, [indices], table.sizes[0])

    def row_at(point: Point) -> Index:
        return position(indices, point, table.sizes[0])

    if (matrix := op.products.quantised.get(table.buffer)) is not None and matrix.view == table:
        op.define(op.result, decoded_rows(op, matrix, indices.sizes, row_at))
    else:
        op.define(op.result, lambda at: read(table, [row_at(at[:-1]), at[-1]]))


@rule(aten.gather.default)
def _gather(op: Lowering, x: Strided, dim: int, indices: Strided, sparse_grad: bool) -> None:
    require(x.rank == indices.rank > 0, "a tensor has no dimensions")
    dim = wrap_dim(dim, x.rank)
    _require_indexable(op, [indices], x.sizes[dim])
    op.define(op.result, lambda at: read(x, replaced(at, dim, position(indices, at, x.sizes[dim]))))


@rule(aten.index_select.default)
def _index_select(op: Lowering, x: Strided, dim: int, indices: Strided) -> None:
    require(x.rank, "a tensor has no dimensions")
    require(indices.rank <= 1, "eager refuses an index that is not a vector")
    dim = wrap_dim(dim, x.rank)
    _require_indexable(op, [indices], x.sizes[dim])
    op.define(op.result, lambda at: read(x, replaced(at, dim, position(indices, [at[dim]], x.sizes[dim]))))


@rule(aten.take)
def _take(op: Lowering, x: Strided, indices: Strided) -> None:
    _require_indexable(op, [indices], *x.sizes)
    op.define(op.result, lambda at: read(x, arith.unflatten(position(indices, at, x.numel, wraps=True), x.sizes)))


class Indexing:
    """The shape of `x[indices]`: its `sizes`, and the `dims` among them that the indices' common shape takes."""

    def __init__(self, x: Strided, indices: list[Strided | None]) -> None:
        self._x = x
        self._by_dim = {dim: each for dim, each in enumerate(indices) if each is not None}
        dims = list(self._by_dim)
        given = list(self._by_dim.values())
        require(given, "there is no index")
        require_positions(given, *(x.sizes[dim] for dim in dims))
        rank = max(each.rank for each in given)
        common: list[Index] = []
        for sizes in zip(*((*[1] * (rank - each.rank), *each.sizes) for each in given), strict=True):
            # A symbolic size that was traced as 1 broadcasts.
            lengths = {size for size in sizes if hint(size) != 1} or {max(sizes, key=lambda size: size != 1)}
            require(len(lengths) == 1, "the indices may differ in shape")
            common.append(lengths.pop())
        # The common shape replaces the indexed dimensions if those are adjacent, and otherwise leads.
        start = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
        others = [size for dim, size in enumerate(x.sizes) if dim not in dims]
        self.dims = range(start, start + rank)
        self.sizes = (*others[:start], *common, *others[start:])

    def coordinates(self, point: Point) -> Point:
        """The element of `x` at a point of the indexed shape."""
        start, stop = self.dims.start, self.dims.stop
        others = iter(point[:start] + point[stop:])
        return [
            position(self._by_dim[dim], point[start:stop], size, wraps=True) if dim in self._by_dim else next(others)
            for dim, size in enumerate(self._x.sizes)
        ]


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(op: Lowering, x: Strided, indices: list[Strided | None]) -> None:
    indexing = Indexing(x, indices)
    _require_indexable(op, [each for each in indices if each is not None])
    op.define(op.result, lambda point: read(x, indexing.coordinates(point)))


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_loss(
    op: Lowering, scores: Strided, target: Strided, weight: Strided | None, reduction: int, ignored: Index
) -> None:
    class_dim = min(scores.rank - 1, 1)
    dtype = math_type(scores.dtype)
    require(target.rank == scores.rank - 1 > 0, "an unbatched loss")
    require_elements(product(scores.sizes))

    def weighted(point: Point, *, with_score: bool) -> Expr:
        label = read(target, point, torch.int64)
        counts = label.ne(expr.of_index(ignored))
        chosen = lookup(where(counts, label, 0), scores.sizes[class_dim])
        value = expr.const(1, dtype) if weight is None else read(weight, [chosen], dtype)
        if with_score:
            value = -read(scores, [point[0], chosen, *point[1:]], dtype) * value
        return where(counts, value, 0)

    if reduction == _NO_REDUCTION:
        op.define(op.result, lambda point: weighted(point, with_score=True))
        op.define(op.nth_result(1), lambda _: expr.const(0, dtype))
        return
    dims = range(target.rank)
    origin = [0] * target.rank
    losses = op.compute(dtype, target, lambda point: weighted(point, with_score=True))
    total = read(op.reduce(Combine.SUM, dtype, target, dims, lambda point: read(losses, point)), origin)
    count = read(op.reduce(Combine.SUM, dtype, target, dims, lambda at: weighted(at, with_score=False)), origin)
    op.define(op.result, lambda _: total / count if reduction == _MEAN else total)
    op.define(op.nth_result(1), lambda _: count)
