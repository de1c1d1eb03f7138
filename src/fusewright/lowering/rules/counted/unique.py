"""Finds distinct elements or rows.

Once they are sorted, equal ones form runs, and the first of each run is chosen. Integers that lie close together need
no sort: they are counted in a table, whose entries other than 0 are chosen.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, Symbol, product
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.control import branch, filling, for_loop
from fusewright.ir.expr import Expr, where
from fusewright.ir.rewrite import lookup
from fusewright.ir.routines.selection import Selection
from fusewright.lowering.learning import Learning, learn, learns_size
from fusewright.lowering.rules.counted.chosen import Chosen
from fusewright.lowering.rules.ordering import STABLE_FROM
from fusewright.lowering.rules.scatter import Places
from fusewright.lowering.table import Body, Lowering, Point, aten, math_type, read, require, rule

# Fewer elements sort so quickly that a second method is not worth its code.
_FEWEST_COUNTED = 1024


class _Distinct(NamedTuple):
    """What a method has found. Each item is a row of a matrix, and `inverse` gives its number among the distinct."""

    size: Index
    values: Body
    inverse: Body
    occurrences: Body


def _own(value: Expr, bound: Index) -> Index:
    return lookup(value, bound, is_own=True)


def _stable_order(op: Lowering, length: Index, key: Body, stable_from: int = 0) -> Strided:
    keys = op.define(op.temporary(key([0]).dtype, [length]), key)
    order = op.temporary(torch.int64, [length]).whole
    op.steps.append(Selection(order, keys, (op.origin,), descending=False, stable_from=stable_from))
    return order


def _sorted_order(op: Lowering, items: Strided) -> Strided:
    """The items' positions in ascending order. They are sorted by each column in turn, the last first."""
    length, width = items.sizes
    if width == 1:
        # Which of several NaNs or zeros comes first is then as in eager, unless the vector is long.
        stable_from = STABLE_FROM if items.dtype.is_floating_point else 0
        return _stable_order(op, length, lambda at: read(items, [*at, 0]), stable_from)
    order = op.define(op.temporary(torch.int64, [length]), lambda at: expr.of_index(at[0]))
    done = Symbol("columns_sorted", 0, 0)
    column = arith.clamp(width - 1 - done, width)
    body = op.part("column", order.buffer)
    moves = _stable_order(body, length, lambda at: read(items, [_own(read(order, at), length), column]))
    moved = body.compute(torch.int64, order, lambda at: read(order, [_own(read(moves, at), length)]))
    body.update(order, functools.partial(read, moved))
    op.steps.append(for_loop(width, body.steps, op.origin, done))
    return order


def _runs(op: Lowering, items: Strided, count_of: Callable[[Chosen], Index]) -> _Distinct:
    """Finds the runs of equal items. `count_of` makes their number a size."""
    length, width = items.sizes

    def differs(point: Point, column: Point) -> Expr:
        pair = point[0], arith.maximum(point[0] - 1, 0)
        own, before = (read(items, [at, *column], math_type(items.dtype)) for at in pair)
        return own.ne(before)

    changes = op.reduce_window(op.temporary(torch.bool, [length]), Combine.MAX, [width], differs)
    firsts = Chosen(op, [length], lambda at: expr.nonnegative(-at[0]) | read(changes, at))
    count = count_of(firsts)
    starts = firsts.positions(count)

    def run_length(point: Point) -> Expr:
        following = read(starts, [arith.minimum(point[0] + 1, count - 1)])
        return where(expr.nonnegative(count - 2 - point[0]), following, expr.of_index(length)) - read(starts, point)

    def value(point: Point) -> Expr:
        return read(items, [_own(read(starts, point[:1]), length), point[1]])

    return _Distinct(count, value, lambda at: firsts.running_count(at) - 1, run_length)


def _by_sorting(op: Lowering, items: Strided, count_of: Callable[[Chosen], Index]) -> _Distinct:
    length = items.sizes[0]
    order = _sorted_order(op, items)

    def origin_of(point: Point) -> Point:
        return [_own(read(order, point[:1]), length), *point[1:]]

    runs = _runs(op, op.compute(items.dtype, items, lambda at: read(items, origin_of(at))), count_of)
    inverse = op.compute(torch.int64, order, lambda _: expr.of_index(0))
    Places([length], (), origin_of).write(op, inverse.buffer, runs.inverse)
    return runs._replace(inverse=functools.partial(read, inverse))


def _by_counting(op: Lowering, items: Strided, least: Expr, greatest: Expr) -> _Distinct:
    length = items.sizes[0]
    entries = learn(op, op.define(op.temporary(torch.int64, ()), lambda _: greatest - least + 1), most=length)

    def entry_of(point: Point) -> Point:
        return [_own(read(items, [*point, 0], torch.int64) - least, entries)]

    table = op.define(op.temporary(torch.int64, [entries]), lambda _: expr.of_index(0))
    Places([length], [0], entry_of).write(op, table.buffer, lambda _: expr.of_index(1), Combine.SUM)
    present = Chosen(op, [entries], lambda at: read(table, at) > 0)
    count = present.learn_count()
    positions = present.positions(count)
    return _Distinct(
        count,
        lambda at: read(positions, at[:1]) + least,
        lambda at: present.running_count(entry_of(at)) - 1,
        lambda at: read(table, [_own(read(positions, at), entries)]),
    )


def _by_counting_or_sorting(op: Learning, items: Strided, *, has_inverse: bool) -> _Distinct:
    """Counts integers if the table is no longer than they are. Either body leaves its findings in the same buffers."""
    length = items.sizes[0]
    element = functools.partial(read, items)
    least, greatest = (
        read(op.reduce(combine, torch.int64, items, [0], element), [0, 0]) for combine in (Combine.MIN, Combine.MAX)
    )
    spread = greatest - least  # negative if it has wrapped
    is_close = op.define(op.temporary(torch.bool, ()), lambda _: (spread >= 0) & (spread < expr.of_index(length)))

    count = op.temporary(torch.int64, ()).whole
    values = op.temporary(items.dtype, items.sizes).whole
    inverse = op.temporary(torch.int64, [length if has_inverse else 0]).whole
    occurrences = op.temporary(torch.int64, [length]).whole

    def hand_over(body: Lowering, found: _Distinct) -> None:
        body.update(count, lambda _: expr.of_index(found.size))
        body.update(replace(values, sizes=(found.size, 1)), found.values)
        body.update(inverse, found.inverse)
        body.update(replace(occurrences, sizes=(found.size,)), found.occurrences)

    counting, sorting = (op.part(name, count.buffer) for name in ("counting", "sorting"))
    hand_over(counting, _by_counting(counting, items, least, greatest))
    hand_over(sorting, _by_sorting(sorting, items, Chosen.learn_count))
    filled = [each.buffer for each in (count, values, inverse, occurrences) if 0 not in each.sizes]
    op.steps.append(filling(branch(is_close.buffer, counting.steps, sorting.steps, op.origin), filled))
    readers = (functools.partial(read, each) for each in (values, inverse, occurrences))
    return _Distinct(op.size_results(count, most=length), *readers)


def _define_distinct(op: Learning, x: Strided, dim: int | None, *, sorts: bool, has_inverse: bool = True) -> None:
    """Defines the distinct items, the inverse and the counts. A result that was not asked for is empty."""
    require(op.device.type == "cpu", "a size from data is learnt only on the CPU")
    require(dim is None or (dim == 0 and x.rank and 0 not in x.sizes), "it has no rows to compare")
    length, width = (x.numel, 1) if dim is None else (x.sizes[0], product(x.sizes[1:]))
    op.demand(width - 1, "there are 0 sized dimensions, and they aren't selected, so unique cannot be applied")
    if length == 0:
        op.size_results(0)
        return
    dense = op.define(op.temporary(x.dtype, x.sizes), functools.partial(read, x))
    items = Strided(dense.buffer, (length, width), (width, 1), 0)
    if not sorts or length == 1:
        found = _runs(op, items, lambda firsts: firsts.size_results(op))
    elif width != 1 or x.dtype.is_floating_point or less_equal(length, _FEWEST_COUNTED):
        found = _by_sorting(op, items, lambda firsts: firsts.size_results(op))
    else:
        found = _by_counting_or_sorting(op, items, has_inverse=has_inverse)
    op.define(op.result, lambda at: found.values([at[0], arith.flatten(at[1:], op.result.sizes[1:])]))
    inverse = op.nth_result(1)
    op.define(inverse, lambda at: found.inverse([arith.flatten(at, inverse.sizes)]))
    if len(op.results) > 2:
        op.define(op.nth_result(2), found.occurrences)


@rule(aten._unique.default, aten._unique2.default)
@learns_size
def _unique(op: Learning, x: Strided, _sorted: bool, return_inverse: bool, *_: bool) -> None:
    _define_distinct(op, x, None, sorts=True, has_inverse=return_inverse)


@rule(aten.unique_dim.default)
@learns_size
def _unique_dim(op: Learning, x: Strided, dim: int, *_: bool) -> None:
    _define_distinct(op, x, dim, sorts=True)


@rule(aten.unique_consecutive.default)
@learns_size
def _unique_consecutive(op: Learning, x: Strided, _inverse: bool, _counts: bool, dim: int | None) -> None:
    _define_distinct(op, x, dim, sorts=False)
