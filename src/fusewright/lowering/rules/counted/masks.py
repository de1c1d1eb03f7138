"""Finds, reads and writes the elements that a mask chooses."""

import functools
from dataclasses import replace

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr, where
from fusewright.ir.rewrite import lookup
from fusewright.lowering.learning import Learning, learns_size
from fusewright.lowering.preconditions import expands_to
from fusewright.lowering.rules.counted.chosen import Chosen
from fusewright.lowering.rules.scatter import Places
from fusewright.lowering.table import Lowering, Point, aten, read, require, rule


def _nonzero_in(op: Lowering, x: Strided) -> Chosen:
    return Chosen(op, x.sizes, lambda at: read(x, at, torch.bool))


def _coordinate(positions: Strided, sizes: tuple[Index, ...], point: Point) -> Expr:
    """Of the element whose position is listed at `point[0]`, its coordinate in dimension `point[1]`."""
    position = read(positions, point[:1])
    if len(sizes) == 1:
        return position
    # Positions are known to be in range, but as indices they divide faster.
    extents = [arith.maximum(size, 1) for size in sizes]
    coordinates = arith.unflatten(lookup(position, product(extents), is_own=True), extents)
    found = expr.of_index(0)
    for dim, coordinate in enumerate(coordinates):
        found = where(expr.nonnegative(point[1] - dim), expr.of_index(coordinate), found)
    return found


@rule(aten.nonzero.default)
@learns_size
def _nonzero(op: Learning, x: Strided) -> None:
    chosen = _nonzero_in(op, x)
    count = chosen.size_results(op)
    if x.rank == 1:
        chosen.write_positions(op.result)
    else:
        positions = chosen.positions(count)
        op.define(op.result, lambda at: _coordinate(positions, x.sizes, at))


@rule(aten.nonzero_static.default)
def _nonzero_static(op: Lowering, x: Strided, size: Index, fill_value: Index) -> None:
    chosen = _nonzero_in(op, x)
    positions = chosen.positions(size)

    def body(point: Point) -> Expr:
        is_found = expr.of_index(point[0]) < read(chosen.count, [])
        return where(is_found, _coordinate(positions, x.sizes, point), expr.of_index(fill_value))

    op.define(op.result, body)


def _chosen_by(op: Lowering, x: Strided, mask: Strided) -> Chosen:
    """The points at which a mask is true, in the shape that it and `x` broadcast to."""
    require(mask.dtype == torch.bool, "eager refuses a mask that is not of bools")
    rank = max(x.rank, mask.rank)
    pairs = zip(*((*[1] * (rank - each.rank), *each.sizes) for each in (x, mask)), strict=True)
    sizes = [other if own == 1 or (hint(own) == 1 and other != 1) else own for own, other in pairs]
    for each in (x, mask):
        op.demand(*expands_to(each.sizes, sizes))
    return Chosen(op, sizes, functools.partial(read, mask))


@rule(aten.masked_select.default)
@learns_size
def _masked_select(op: Learning, x: Strided, mask: Strided) -> None:
    chosen = _chosen_by(op, x, mask)
    point_of = chosen.points(chosen.size_results(op))
    op.define(op.result, lambda at: read(x, point_of(at[0])))


@rule(aten.masked_scatter.default)
def _masked_scatter(op: Lowering, x: Strided, mask: Strided, source: Strided) -> None:
    require(source.dtype == x.dtype, "the source has another dtype")
    chosen = _chosen_by(op, x, mask)
    require(chosen.flags.sizes == op.result.sizes, "it was traced without broadcasting its input")
    count = chosen.learn_count()
    op.demand(source.numel - count, "the mask chooses {} elements, but the source has {}", (count, source.numel))
    op.define(op.result, functools.partial(read, x))
    if 0 not in (chosen.most, source.numel):
        point_of = chosen.points(count)
        places = Places([count], (), lambda at: point_of(at[0]) or [0])
        places.write(op, op.result, lambda at: read(source, arith.unflatten(at[0], source.sizes)))


@rule(aten.masked_scatter_backward.default)
def _masked_scatter_backward(op: Lowering, grad: Strided, mask: Strided, _: list[Index]) -> None:
    """The chosen elements of the gradient, and then zeros."""
    chosen = _chosen_by(op, grad, mask)
    flat = op.define(op.temporary(grad.dtype, [op.result.numel]), lambda _: expr.const(0, grad.dtype))
    count = arith.minimum(chosen.learn_count(), flat.numel)
    point_of = chosen.points(count)
    op.update(replace(flat, sizes=(count,)), lambda at: read(grad, point_of(at[0])))
    op.define(op.result, lambda at: read(flat, [arith.flatten(at, op.result.sizes)]))
