"""Writes at positions that come from data.

Each op copies its base and then updates the copy. `fusion/in_place.py` removes the copy where the base can be
overwritten.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, Var
from fusewright.ir.buffer import Buffer, Strided, memory_order
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.ir.ordered import Scatter
from fusewright.ir.rewrite import lookup
from fusewright.ir.safety.checks import any_of, equal
from fusewright.lowering.preconditions import same_shape
from fusewright.lowering.rules.indexing import Indexing, is_mask, position, require_positions
from fusewright.lowering.rules.pointwise import plus, times
from fusewright.lowering.table import (
    Body,
    Lowering,
    Operand,
    Point,
    Scalar,
    aten,
    math_type,
    read,
    read_checked,
    replaced,
    require,
    rule,
    wrap_dim,
)

_COMBINES = {"sum": Combine.SUM, "mean": Combine.SUM, "prod": Combine.PROD, "amax": Combine.MAX, "amin": Combine.MIN}
_LEGACY_COMBINES = {None: None, "add": Combine.SUM, "multiply": Combine.PROD}
_ON_BOOLS = {Combine.SUM: Combine.MAX, Combine.PROD: Combine.MIN}


@dataclass(frozen=True)
class Places:
    """Where each point of a shape is written. Only points that differ along `colliding` can meet."""

    sizes: Sequence[Index]
    colliding: Sequence[int]
    coordinates: Callable[[Point], Point]

    def write(self, op: Lowering, target: Buffer, body: Body, combine: Combine | None = None) -> None:
        if 0 in self.sizes:
            return
        by_dim = {dim: Var(size) for dim, size in enumerate(self.sizes) if size != 1}
        point: Point = [by_dim.get(dim, 0) for dim in range(len(self.sizes))]
        at = self.coordinates(point)
        reduced = tuple(axis for dim, axis in by_dim.items() if dim in self.colliding)
        in_memory_order = (at[dim] for dim in memory_order(target.sizes, target.strides))
        direct = [axis for axis in in_memory_order if isinstance(axis, Var) and axis not in reduced]
        axes = (*(axis for axis in by_dim.values() if axis not in (*direct, *reduced)), *direct)
        index = _with_a_dimension(target.whole).address(at)
        if combine is not None and target.dtype == torch.bool:
            combine = _ON_BOOLS.get(combine, combine)
        value = body(point).to(target.dtype if combine is None else math_type(target.dtype))
        op.steps.append(Scatter(target, axes, index, value, (op.origin,), combine, reduced))


def _with_a_dimension(x: Strided) -> Strided:
    return x if x.rank else Strided(x.buffer, (1,), (1,), x.offset)


def _source(source: Operand, dtype: torch.dtype) -> Body:
    if isinstance(source, Strided):
        require(source.dtype == dtype, "the source has another dtype")
        return functools.partial(read, source)
    value = read_checked(source, dtype)
    return lambda _: value


def _total_type(x: Strided) -> torch.dtype:
    """The dtype that eager's `scatter` keeps its totals in. Its other ops round a half type after each term."""
    return math_type(x.dtype) if x.buffer.device.type == "cpu" else x.dtype


def _overwrite(
    op: Lowering,
    x: Strided,
    places: Places,
    body: Body,
    combine: Combine | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Defines the result as `x` with `body` written at `places`. `dtype` is that of the totals, if not the result's."""
    totals = op.result if dtype in (None, x.dtype) else op.temporary(dtype or x.dtype, x.sizes, op.result.whole)
    op.define(totals, functools.partial(read, x))
    places.write(op, totals, body, combine)
    if totals is not op.result:
        op.define(op.result, functools.partial(read, totals.whole))


def _reduce_into(
    op: Lowering, x: Strided, places: Places, body: Body, reduce: str, include_self: bool, total_type: torch.dtype
) -> None:
    require(reduce in _COMBINES and (reduce != "mean" or x.dtype != torch.bool), "eager refuses the reduction")
    combine = _COMBINES[reduce]
    dtype = math_type(x.dtype)
    is_direct = reduce != "mean" and total_type == x.dtype
    found = op.result if is_direct else op.temporary(total_type, x.sizes, op.result.whole)
    op.define(found, functools.partial(read, x))
    if not include_self:
        places.write(op, found, lambda _: combine.identity(total_type))
    places.write(op, found, body, combine)
    if reduce != "mean":
        if not is_direct:
            op.define(op.result, functools.partial(read, found.whole))
        return
    counts = op.compute(total_type, found.whole, lambda _: expr.const(include_self, total_type))
    places.write(op, counts.buffer, lambda _: expr.const(1, total_type), Combine.SUM)

    def mean(point: Point) -> Expr:
        total, count = (read(each, point, x.dtype).to(dtype) for each in (found.whole, counts))
        count = where(count.eq(0), 1, count)
        if dtype.is_floating_point:
            return total / count
        quotient = apply(Op.TRUNC_DIV, total, count)
        return quotient - (quotient * count > total).to(dtype)

    op.define(op.result, mean)


def _by_element(x: Strided, dim: int, indices: Strided, source: Operand) -> Places:
    """The places that `scatter` writes: each element of `indices` gives one coordinate of its own place."""
    x = _with_a_dimension(x)
    indices = _with_a_dimension(indices)
    dim = wrap_dim(dim, x.rank)
    room = _with_a_dimension(source).sizes if isinstance(source, Strided) else indices.sizes
    if 0 not in indices.sizes:
        require(indices.rank == x.rank == len(room), "the ranks differ")
        limits = zip(indices.sizes * 2, (*room, *replaced(x.sizes, dim, indices.sizes[dim])), strict=True)
        require(all(less_equal(size, limit) for size, limit in limits), "the index may be larger than an operand")
        require_positions([indices], x.sizes[dim])
    return Places(indices.sizes, [dim], lambda at: replaced(at, dim, position(indices, at, x.sizes[dim])))


@rule(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(op: Lowering, x: Strided, dim: int, indices: Strided, source: Operand, reduce: str | None = None) -> None:
    require(reduce in _LEGACY_COMBINES, "eager refuses the reduction")
    places = _by_element(x, dim, indices, source)
    dtype = None if reduce is None else _total_type(x)
    _overwrite(op, x, places, _source(source, x.dtype), _LEGACY_COMBINES[reduce], dtype)


rule(aten.scatter_add.default)(functools.partial(_scatter, reduce="add"))


@rule(aten.scatter_reduce.two)
def _scatter_reduce(
    op: Lowering, x: Strided, dim: int, indices: Strided, source: Strided, reduce: str, include_self: bool
) -> None:
    _reduce_into(
        op, x, _by_element(x, dim, indices, source), _source(source, x.dtype), reduce, include_self, _total_type(x)
    )


def _by_slice(x: Strided, dim: int, indices: Strided, source: Strided | None, *, wraps: bool = False) -> Places:
    """The places that `index_add` writes: each element of `indices` places one slice."""
    x = _with_a_dimension(x)
    indices = _with_a_dimension(indices)
    dim = wrap_dim(dim, x.rank)
    sizes = tuple(replaced(x.sizes, dim, indices.sizes[0]))
    require(indices.rank == 1 and (source is None or _with_a_dimension(source).sizes == sizes), "the shapes differ")
    require(0 in indices.sizes or 0 not in sizes, "eager checks indices even though nothing is written")
    require_positions([indices], x.sizes[dim])
    return Places(sizes, [dim], lambda at: replaced(at, dim, position(indices, [at[dim]], x.sizes[dim], wraps=wraps)))


@rule(aten.index_add.default)
def _index_add(op: Lowering, x: Strided, dim: int, indices: Strided, source: Strided, alpha: Scalar) -> None:
    term = _source(source, x.dtype)
    dtype = math_type(x.dtype)
    factor = read_checked(alpha, x.dtype).to(dtype)
    # Eager hands these cases to `scatter`.
    is_scatter = x.rank > 1 and wrap_dim(dim, x.rank) in (0, x.rank - 1) and alpha == 1 and indices.dtype == torch.int64
    places = _by_slice(x, dim, indices, source)
    total_type = _total_type(x) if is_scatter else None
    _overwrite(op, x, places, lambda at: times(term(at).to(dtype), factor), Combine.SUM, total_type)


@rule(aten.index_reduce.default)
def _index_reduce(
    op: Lowering, x: Strided, dim: int, indices: Strided, source: Strided, reduce: str, include_self: bool
) -> None:
    require(reduce != "sum", "eager refuses the reduction")
    _reduce_into(op, x, _by_slice(x, dim, indices, source), _source(source, x.dtype), reduce, include_self, x.dtype)


@rule(aten.index_copy.default)
def _index_copy(op: Lowering, x: Strided, dim: int, indices: Strided, source: Strided) -> None:
    require(indices.dtype == torch.int64, "eager refuses the index")
    _overwrite(op, x, _by_slice(x, dim, indices, source), _source(source, x.dtype))


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(op: Lowering, x: Strided, dim: int, indices: Strided, value: Operand) -> None:
    require(indices.dtype == torch.int64 and not getattr(value, "rank", 0), "eager refuses the index or the value")
    fill = read(value, [], x.dtype) if isinstance(value, Strided) else read_checked(value, x.dtype)
    _overwrite(op, x, _by_slice(x, dim, indices, None, wraps=True), lambda _: fill)


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(op: Lowering, x: Strided, indices: list[Strided | None], values: Strided, accumulate: bool) -> None:
    given = {dim: each for dim, each in enumerate(indices) if each is not None}
    source = _source(values, x.dtype)
    if len(given) == 1 and values.numel == 1 and values.rank <= 1 and is_mask(given[min(given)]):
        _put_where(op, x, *given.popitem(), values, accumulate)
        return
    indexing = Indexing(op, x, indices, lambda chosen, _: chosen.learn_count())
    sizes = indexing.sizes
    require(values.rank <= len(sizes), "the values have more dimensions than their places")
    fitted = list(zip(values.sizes, sizes[len(sizes) - values.rank :], strict=True))
    for own, size in fitted:
        op.demand(any_of([equal(own, size), equal(own, 1)]), "{} values cannot be broadcast to {} places", (own, size))

    def body(point: Point) -> Expr:
        """Whether a size is 1, and so broadcasts, may be known only in the call."""
        places = zip(point[len(sizes) - values.rank :], fitted, strict=True)
        return source([at if own in (1, size) else arith.minimum(at, own - 1) for at, (own, size) in places])

    require(0 not in sizes or any(0 in each.sizes for each in given.values()), "eager checks unused indices")
    # One mask chooses no place twice, so threads can share its places.
    colliding = () if [*map(is_mask, given.values())] == [True] else indexing.dims
    _overwrite(op, x, Places(sizes, colliding, indexing.coordinates), body, Combine.SUM if accumulate else None)


def _put_where(op: Lowering, x: Strided, dim: int, mask: Strided, value: Strided, accumulate: bool) -> None:
    """Lowers `x[mask] = number` as a selection. It has as many places as data says, but needs no list of them."""
    op.demand(*same_shape("the mask", mask.sizes, x.sizes[dim : dim + mask.rank]))

    def body(point: Point) -> Expr:
        old = read(x, point, math_type(x.dtype))
        new = read(value, [0], math_type(x.dtype))
        return where(read(mask, point[dim : dim + mask.rank], torch.bool), plus(old, new) if accumulate else new, old)

    op.define(op.result, body)


@rule(aten.histc.default)
def _histc(op: Lowering, x: Strided, bins: int, low: Scalar, high: Scalar) -> None:
    is_given = isinstance(low, int | float) and isinstance(high, int | float) and -math.inf < low < high < math.inf
    require(is_given and x.dtype in (torch.float32, torch.float64), "its range comes from data, or its dtype is narrow")
    require(op.device.type == "cpu", "a GPU rounds at the edges of bins in another way")
    first, last = read(low, [], x.dtype), read(high, [], x.dtype)

    def is_inside(at: Point) -> Expr:
        return (first <= read(x, at)) & (read(x, at) <= last)

    def place(at: Point) -> Point:
        scaled = where(is_inside(at), (read(x, at) - first) * bins / (last - first), 0)
        return [lookup(apply(Op.MAXIMUM, apply(Op.MINIMUM, scaled.to(torch.int64), bins - 1), 0), bins)]

    counts = op.define(op.temporary(torch.int64, [bins]), lambda _: expr.of_index(0))
    Places(x.sizes, range(x.rank), place).write(op, counts.buffer, is_inside, Combine.SUM)
    op.define(op.result, functools.partial(read, counts))


@rule(aten.embedding_dense_backward)
def _embedding_backward(
    op: Lowering, grad: Strided, indices: Strided, rows: Index, padding: Index, scales_by_frequency: bool
) -> None:
    require_positions([indices], rows)
    dtype = math_type(grad.dtype)
    by_token = range(indices.rank)

    def row(point: Point) -> Index:
        return position(indices, point[: indices.rank], rows)

    counts = op.define(op.temporary(dtype, [rows]), lambda _: expr.const(0, dtype))
    tokens = Places(indices.sizes, by_token, lambda at: [row(at)])
    tokens.write(op, counts.buffer, lambda _: expr.const(1, dtype), Combine.SUM)

    def term(point: Point) -> Expr:
        value = read(grad, point, dtype)
        if scales_by_frequency:
            value = value / read(counts, [row(point)])
        is_padding = read(indices, point[:-1], torch.int64).eq(expr.of_index(padding))
        return value if padding == -1 else where(is_padding, 0, value)

    op.define(op.result, lambda _: expr.const(0, dtype))
    Places(grad.sizes, by_token, lambda at: [row(at), at[-1]]).write(op, op.result, term, Combine.SUM)
