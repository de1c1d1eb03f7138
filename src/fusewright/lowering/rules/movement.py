"""Ops that move elements about.

A read that only some points need is clamped into range and then selected, so no load is ever out
of bounds. Schedules cut loops where such conditions change, and the clamps fold away. An operand that may be empty has
no element to clamp to, so it is copied into its place instead.
"""

import functools
from collections.abc import Callable, Sequence

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr, where
from fusewright.lowering.table import (
    Body,
    Lowering,
    Point,
    Scalar,
    aten,
    from_start,
    is_small,
    may_be_empty,
    read,
    read_checked,
    replaced,
    require,
    require_elements,
    reshaped,
    rule,
    slice_start,
    wrap_dim,
)

# Joining in batches keeps compile time linear in the number of parts.
_MOST_PARTS_AT_ONCE = 16


def _select_part(op: Lowering, parts: Sequence[Strided], dim: int, point: Point) -> Expr:
    end = sum(part.sizes[dim] for part in parts)
    value = None
    for part in reversed(parts):
        start = end - part.sizes[dim]
        own = read(part, replaced(point, dim, arith.clamp(point[dim] - start, part.sizes[dim])), op.result.dtype)
        value = own if value is None else where(expr.nonnegative(point[dim] - end), value, own)
        end = start
    assert value is not None
    return value


def write_part(op: Lowering, source: Strided, dim: int, first: Index, step: Index = 1) -> None:
    """Overwrites a slice of the result. Unlike a selection, this reads nothing of a source that is empty."""
    whole = op.result.whole
    strides = tuple(replaced(whole.strides, dim, whole.strides[dim] * step))
    op.update(Strided(op.result, source.sizes, strides, first * whole.strides[dim]), functools.partial(read, source))


def _join(op: Lowering, parts: Sequence[Strided], dim: int) -> Strided:
    sizes = replaced(op.result.sizes, dim, sum(part.sizes[dim] for part in parts))
    joined = op.temporary(op.result.dtype, sizes, op.result.whole)
    return op.define(joined, functools.partial(_select_part, op, parts, dim))


@rule(aten.cat.default)
def _cat(op: Lowering, tensors: list[Strided], dim: int) -> None:
    dim = wrap_dim(dim, len(op.result.sizes))
    parts = [tensor for tensor in tensors if 0 not in tensor.sizes]
    if may_be_empty(*(part.sizes[dim] for part in parts)):
        op.define(op.result, lambda _: expr.const(0, op.result.dtype))
        for number, part in enumerate(parts):
            write_part(op, part, dim, sum(each.sizes[dim] for each in parts[:number]))
        return
    while len(parts) > _MOST_PARTS_AT_ONCE:
        starts = range(0, len(parts), _MOST_PARTS_AT_ONCE)
        parts = [_join(op, parts[start : start + _MOST_PARTS_AT_ONCE], dim) for start in starts]
    op.define(op.result, functools.partial(_select_part, op, parts, dim))


@rule(aten.stack.default)
def _stack(op: Lowering, tensors: list[Strided], dim: int) -> None:
    dim = wrap_dim(dim, len(op.result.sizes))
    parts = [
        Strided(x.buffer, (*x.sizes[:dim], 1, *x.sizes[dim:]), (*x.strides[:dim], 0, *x.strides[dim:]), x.offset)
        for x in tensors
    ]
    _cat(op, parts, dim)


def _unpadded(point: Point, padding: Sequence[Index]) -> Point:
    """Coordinates relative to the tensor inside the padding, which is listed from the last dimension."""
    before = [*padding[::2], *[0] * len(point)]
    return [at - before[len(point) - 1 - dim] for dim, at in enumerate(point)]


def read_or(x: Strided, point: Point, outside: Expr) -> Expr:
    """An element of `x`, or `outside` beyond its edges."""
    value = read(x, list(map(arith.clamp, point, x.sizes)), outside.dtype)
    return where(functools.reduce(Expr.__and__, map(expr.inside, point, x.sizes)), value, outside)


@rule(aten.constant_pad_nd)
def _constant_pad(op: Lowering, x: Strided, padding: list[Index], value: Scalar) -> None:
    fill = read_checked(value, x.dtype)
    if 0 in x.sizes or not x.rank:
        op.define(op.result, lambda point: fill if x.rank else read(x, point))
        return
    if not may_be_empty(*x.sizes[x.rank - len(padding) // 2 :]):
        op.define(op.result, lambda point: read_or(x, _unpadded(point, padding), fill))
        return
    whole = op.define(op.result, lambda _: fill)
    # A negative width cuts elements off, so only part of `x` may be kept.
    shifts = _unpadded([0] * x.rank, padding)
    skipped = [arith.maximum(shift, 0) for shift in shifts]
    ends = [arith.minimum(size, room + shift) for size, room, shift in zip(x.sizes, whole.sizes, shifts, strict=True)]
    kept = tuple(arith.maximum(end - first, 0) for first, end in zip(skipped, ends, strict=True))
    source = Strided(x.buffer, kept, x.strides, x.offset + arith.dot(skipped, x.strides))
    start = arith.dot([arith.maximum(-shift, 0) for shift in shifts], whole.strides)
    op.update(Strided(op.result, kept, whole.strides, start), functools.partial(read, source))


def _reflect(at: Index, size: Index) -> Index:
    forward = arith.maximum(at, -at)
    return arith.minimum(forward, 2 * (size - 1) - forward)


def _edge_pad(fold: Callable[[Index, Index], Index], op: Lowering, x: Strided, padding: list[Index]) -> None:
    for size in x.sizes[x.rank - len(padding) // 2 :]:
        op.demand(size - 1, "an empty dimension has no edge to pad with")
    op.define(op.result, lambda point: read(x, list(map(fold, _unpadded(point, padding), x.sizes))))


rule(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(functools.partial(_edge_pad, _reflect))
rule(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(functools.partial(_edge_pad, arith.clamp))


@rule(aten.flip)
def _flip(op: Lowering, x: Strided, dims: list[int]) -> None:
    flipped = {wrap_dim(dim, x.rank) for dim in dims}
    op.define(
        op.result,
        lambda point: read(x, [x.sizes[dim] - 1 - at if dim in flipped else at for dim, at in enumerate(point)]),
    )


def _rolled(at: Index, shift: Index, size: Index) -> Index:
    return arith.mod(at - (shift if is_small(shift) else arith.mod(shift, size)), size)


@rule(aten.roll)
def _roll(op: Lowering, x: Strided, shifts: list[Index], dims: list[int]) -> None:
    def body(point: Point) -> Expr:
        if not dims:
            position = _rolled(arith.flatten(point, x.sizes), shifts[0], x.numel)
            return read(x, arith.unflatten(position, x.sizes))
        for shift, dim in zip(shifts, dims, strict=True):
            if x.rank:
                point = replaced(point, wrap_dim(dim, x.rank), _rolled(point[dim], shift, x.sizes[dim]))
        return read(x, point)

    op.define(op.result, body)


@rule(aten.repeat)
def _repeat(op: Lowering, x: Strided, _: list[Index]) -> None:
    op.define(op.result, lambda point: read(x, list(map(arith.mod, point[len(point) - x.rank :], x.sizes))))


@rule(aten.view_copy.default)
def _view_copy(op: Lowering, x: Strided, _: list[Index]) -> None:
    op.define(op.result, lambda point: read(x, reshaped(point, op.result.sizes, x.sizes)))


def _near_diagonal(x: Strided, diagonal: Index) -> Index:
    return diagonal if is_small(diagonal) else arith.minimum(arith.maximum(diagonal, -x.sizes[-2]), x.sizes[-1])


@rule(aten.tril)
def _tril(op: Lowering, x: Strided, diagonal: Index) -> None:
    diagonal = _near_diagonal(x, diagonal)
    op.define(op.result, lambda at: where(expr.nonnegative(at[-2] + diagonal - at[-1]), read(x, at), 0))


@rule(aten.triu)
def _triu(op: Lowering, x: Strided, diagonal: Index) -> None:
    diagonal = _near_diagonal(x, diagonal)
    op.define(op.result, lambda at: where(expr.nonnegative(at[-1] - diagonal - at[-2]), read(x, at), 0))


@rule(aten.slice_scatter)
def _slice_scatter(
    op: Lowering, base: Strided, source: Strided, dim: int, start: Index | None, _: Index | None, step: Index
) -> None:
    dim = wrap_dim(dim, base.rank)
    if 0 in source.sizes:
        op.define(op.result, lambda point: read(base, point))
        return
    require(source.rank == base.rank, "the source is broadcast")
    first = slice_start(start, base.sizes[dim])
    step = step if is_small(step) else arith.minimum(step, base.sizes[dim])
    if may_be_empty(source.sizes[dim]):
        op.define(op.result, functools.partial(read, base))
        write_part(op, source, dim, first, step)
        return

    def body(point: Point) -> Expr:
        along = point[dim] - first
        chosen = expr.inside(along, source.sizes[dim] * step) & expr.nonnegative(-arith.mod(along, step))
        at = replaced(point, dim, arith.clamp(arith.floor_div(along, step), source.sizes[dim]))
        return where(chosen, read(source, at, base.dtype), read(base, point))

    op.define(op.result, body)


@rule(aten.select_scatter)
def _select_scatter(op: Lowering, base: Strided, source: Strided, dim: int, index: Index) -> None:
    dim = wrap_dim(dim, base.rank)
    chosen = from_start(index, base.sizes[dim])

    def body(point: Point) -> Expr:
        value = read(source, point[:dim] + point[dim + 1 :], base.dtype)
        return where(expr.inside(point[dim] - chosen, 1), value, read(base, point))

    op.define(op.result, body)


def _on_diagonal(op: Lowering, source: Strided, offset: Index, dims: Sequence[int], elsewhere: Body) -> None:
    require(isinstance(offset, int), "the offset is not a constant")
    if 0 in source.sizes:
        op.define(op.result, elsewhere)
        return
    require_elements(source.sizes[-1])
    row, column = (wrap_dim(dim, len(op.result.sizes)) for dim in dims)

    def body(point: Point) -> Expr:
        others = [at for dim, at in enumerate(point) if dim not in (row, column)]
        along = arith.clamp(point[row if hint(offset) >= 0 else column], source.sizes[-1])
        value = read(source, [*others, along], op.result.dtype)
        return where(expr.inside(point[column] - point[row] - offset, 1), value, elsewhere(point))

    op.define(op.result, body)


@rule(aten.diagonal_scatter.default)
def _diagonal_scatter(op: Lowering, base: Strided, source: Strided, offset: Index, *dims: int) -> None:
    _on_diagonal(op, source, offset, dims, functools.partial(read, base))


@rule(aten.diag_embed.default)
def _diag_embed(op: Lowering, source: Strided, offset: Index, *dims: int) -> None:
    _on_diagonal(op, source, offset, dims, lambda _: expr.const(0, source.dtype))
