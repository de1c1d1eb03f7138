"""Reads at positions that come from data. Each position is checked when the kernel runs."""

from collections.abc import Callable

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, where
from fusewright.ir.rewrite import lookup
from fusewright.ir.safety.checks import equal
from fusewright.lowering.learning import Learning, learns_size
from fusewright.lowering.preconditions import same_shape
from fusewright.lowering.rules.counted.chosen import Chosen
from fusewright.lowering.rules.quantised import decoded_rows
from fusewright.lowering.table import (
    Lowering,
    Point,
    aten,
    math_type,
    may_be_empty,
    read,
    replaced,
    require,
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
    # The host refuses an index into a dimension that turns out to be empty.
    is_refused = 0 in sizes and not any(may_be_empty(*each.sizes) for each in indices)
    require(not is_refused, "eager refuses an index into an empty dimension")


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
    """The shape of `x[indices]`: its `sizes`, and the `dims` among them that the indices' common shape takes.

    A mask stands for the list of its true positions. `count` is given it and the common shape's last dimension, and
    makes the length of that list a size.
    """

    def __init__(
        self, op: Lowering, x: Strided, indices: list[Strided | None], count: Callable[[Chosen, int], Index]
    ) -> None:
        self._x = x
        # Each index under the dimensions that it picks from.
        self._by_dims: dict[range, Strided] = {}
        dim = 0
        for each in indices:
            spanned = range(dim, dim + (each.rank if each is not None and is_mask(each) else 1))
            self._by_dims |= {} if each is None else {spanned: each}
            dim = spanned.stop
        dims = [dim for spanned in self._by_dims for dim in spanned]
        require(dims, "there is no index")
        require(all(self._by_dims) and dim <= x.rank, "a mask has no dimensions, or too many")
        rank = max(1 if is_mask(each) else each.rank for each in self._by_dims.values())
        # The common shape replaces the indexed dimensions if those are adjacent, and otherwise leads.
        start = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
        self.dims = range(start, start + rank)
        self._listed = {spanned for spanned, each in self._by_dims.items() if is_mask(each)}
        for spanned, each in self._by_dims.items():
            if spanned in self._listed:
                self._by_dims[spanned] = self._positions(op, each, spanned, count)
            else:
                require_positions([each], x.sizes[spanned.start])
        common: list[Index] = []
        given = self._by_dims.values()
        for sizes in zip(*((*[1] * (rank - each.rank), *each.sizes) for each in given), strict=True):
            # A symbolic size that was traced as 1 broadcasts.
            lengths = {size for size in sizes if hint(size) != 1} or {max(sizes, key=lambda size: size != 1)}
            require(len(lengths) == 1, "the indices may differ in shape")
            common.append(lengths.pop())
        others = [size for dim, size in enumerate(x.sizes) if dim not in dims]
        self.sizes = (*others[:start], *common, *others[start:])

    def _positions(self, op: Lowering, mask: Strided, spanned: range, count: Callable[[Chosen, int], Index]) -> Strided:
        op.demand(*same_shape("the mask", mask.sizes, self._x.sizes[spanned.start : spanned.stop]))
        chosen = Chosen(op, mask.sizes, lambda at: read(mask, at, torch.bool))
        length = count(chosen, self.dims[-1])
        others = (each for dims, each in self._by_dims.items() if not is_mask(each) and each.rank)
        common = next((each.sizes[-1] for each in others if hint(each.sizes[-1]) != 1), length)
        op.demand(equal(length, common), "a mask chooses {} elements, but another index has {}", (length, common))
        return chosen.positions(common)

    def coordinates(self, point: Point) -> Point:
        """The element of `x` at a point of the indexed shape."""
        start, stop = self.dims.start, self.dims.stop
        picked: dict[int, Index] = {}
        for spanned, each in self._by_dims.items():
            sizes = self._x.sizes[spanned.start : spanned.stop]
            if spanned in self._listed:
                found = lookup(read(each, point[start:stop]), product(sizes), is_own=True)
                picked.update(zip(spanned, arith.unflatten(found, sizes), strict=True))
            else:
                picked[spanned.start] = position(each, point[start:stop], sizes[0], wraps=True)
        others = iter(point[:start] + point[stop:])
        return [picked[dim] if dim in picked else next(others) for dim in range(self._x.rank)]


def is_mask(index: Strided) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
@learns_size
def _index(op: Learning, x: Strided, indices: list[Strided | None]) -> None:
    indexing = Indexing(op, x, indices, lambda chosen, dim: chosen.size_results(op, dim))
    if not op.results:
        op.make_results()
    if positions := [each for each in indices if each is not None and not is_mask(each)]:
        _require_indexable(op, positions)
    op.define(op.result, lambda point: read(x, indexing.coordinates(point)))


@rule(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_loss(
    op: Lowering, scores: Strided, target: Strided, weight: Strided | None, reduction: int, ignored: Index
) -> None:
    class_dim = min(scores.rank - 1, 1)
    dtype = math_type(scores.dtype)
    require(target.rank == scores.rank - 1 > 0, "an unbatched loss")
    require(0 not in scores.sizes, "a dimension that it reads is empty")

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
