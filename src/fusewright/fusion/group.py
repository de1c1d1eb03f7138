"""Definitions that share a kernel, and the test of whether another may join them.

A group is one loop over independent *rows*. Each member has *row axes*, which count through the group's rows, and
*inner axes*, which run within one. For a softmax over the columns of `x[64, 100]`:

    member                            row axes   inner axes
    top[i]    = max_j x[i, j]         i          j
    sum[i]    = sum_j exp(...)        i          j
    out[i, j] = exp(...) / sum[i]     i          j

A definition may join in one of four ways:

    as a consumer   each of its rows reads only what that same row of the group has produced
    as a sibling    it reads no member, but walks an input of the group in the same order
    as a cousin     it and a member are reductions that walk results of one kernel in the same order
    by coarsening   it reduces pointwise members, whose points are then regrouped into its fewer, longer rows
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from fusewright.fusion.split import ENOUGH_ROWS, WORTH_SHARING, in_memory_order, suits_bands
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, coefficient, hint, variables
from fusewright.ir.axes import counted_axes, find_split, from_position, with_split
from fusewright.ir.buffer import Buffer
from fusewright.ir.origin import Origin, merge_origins
from fusewright.ir.program import Definition
from fusewright.ir.rewrite import Rewriter

# LLVM's time is more than linear in the size of a loop body.
_MOST_NODES = 1024
_MOST_BUFFERS = 48
_ANY_LENGTH = 1 << 62
# Beyond this many elements, rows that lie in strips leave the cache between passes.
_TOO_LARGE_FOR_STRIPS = 1 << 22
# A row that lies in strips of so few adjacent elements is read no better than a column.
_WIDEST_NARROW_STRIP = 64
# A load with this stride takes one float from each cache line. An axis of this length fills a line.
_FLOATS_IN_A_LINE = 16


class Refusal(Exception):
    """Why a definition may not, or should not, join a group."""


@dataclass(frozen=True)
class Member:
    definition: Definition
    row_axes: tuple[Var, ...]

    @property
    def inner_axes(self) -> tuple[Var, ...]:
        definition = self.definition
        if definition.is_elementwise:
            return tuple(axis for axis in definition.axes if axis not in self.row_axes)
        # Only a reduction may take its terms in any order.
        return definition.reduced if definition.combine is None else in_memory_order(definition)

    def position_among(self, axes: tuple[Var, ...], element: Index) -> Index:
        """The flattened position of some of the member's axes when it produces `element` of its buffer."""
        coordinates = from_position(self.definition.axes, element)
        return arith.flatten([coordinates[axis] for axis in axes], arith.extents(axes))


def _linearise(definition: Definition, row: Index) -> tuple[Definition, Index]:
    """Splits axes until `row` divides none of them."""
    while (split := find_split(definition.axes + definition.reduced, [row])) is not None:
        axis, high, low = split
        rewriter = Rewriter({axis: high * low.extent + low})
        axes, reduced = (
            tuple(map(rewriter.var, with_split(group, axis, high, low)))
            for group in (definition.axes, definition.reduced)
        )
        definition = replace(definition.rewritten(rewriter), axes=axes, reduced=reduced)
        row = rewriter.index(row)
    return definition, row


def _as_member(definition: Definition, row: Index, rows: Index) -> Member:
    """A definition as a member, given the `row` that its current point reads, which must count through all `rows`."""
    definition, row = _linearise(definition, row)
    row_axes = counted_axes(row, rows)
    if row_axes is None:
        raise Refusal("it does not read each of the kernel's rows from one row of its own")
    return Member(definition, row_axes)


class Group:
    def __init__(self, first: Definition) -> None:
        self.rows: Index = arith.points(first.axes)
        self.members: dict[Buffer, Member] = {}
        self._nodes = 0
        self._buffers: set[object] = set()
        self._add(Member(first, first.axes))

    def _add(self, member: Member) -> None:
        definition = member.definition
        self.members[definition.buffer] = member
        self._nodes += sum(1 for _ in expr.walk([definition.value]))
        self._buffers.update(buffer for buffer in definition.reads if buffer not in self.members)

    @property
    def _is_pointwise(self) -> bool:
        return not any(member.inner_axes for member in self.members.values())

    @property
    def _updates(self) -> bool:
        return any(member.definition.is_update for member in self.members.values())

    @property
    def origins(self) -> tuple[Origin, ...]:
        return merge_origins(*(member.definition.origins for member in self.members.values()))

    def check(self, member: Member) -> None:
        """Lets a special kind of group refuse more."""

    def join(self, definition: Definition, *, is_cousin: bool = False) -> None:
        """Adds the definition, or raises Refusal and changes nothing."""
        if self._nodes > _MOST_NODES or len(self._buffers) > _MOST_BUFFERS:
            raise Refusal("the kernel is large enough")
        if definition.buffer in self.members:
            raise Refusal("the kernel already writes its buffer")
        rows_read = {self._row_producing(buffer, index) for buffer, index in definition.loads if buffer in self.members}
        if len(rows_read) > 1:
            raise Refusal("it reads several of the kernel's rows at once")
        if rows_read:
            member = _as_member(definition, rows_read.pop(), self.rows)
        else:
            member = self._as_cousin(definition) if is_cousin else self._as_sibling(definition)
        self.check(member)
        if not definition.is_elementwise and {*member.row_axes} != {*member.definition.axes}:
            self._coarsen(member)
            return
        self._check_loop_order(member)
        if definition.is_update:
            self._check_update(member)
        self._add(member)

    def _row_producing(self, buffer: Buffer, element: Index) -> Index:
        producer = self.members[buffer]
        if producer.definition.is_update or not buffer.is_dense:
            raise Refusal(f"{buffer.name} is written in place or with gaps")
        return producer.position_among(producer.row_axes, element)

    def _as_sibling(self, definition: Definition) -> Member:
        if arith.points(definition.axes) != self.rows:
            raise Refusal("it shares an input but has another number of rows")
        member = Member(definition, definition.axes)
        row = Var(self.rows)
        inner = Var(_ANY_LENGTH)
        # That two members read one scalar says nothing of their order.
        own = {load for load in _loads_by_row(member, row, inner) if variables(load[1]) or self.rows == 1}
        if all(own.isdisjoint(_loads_by_row(other, row, inner)) for other in self.members.values()):
            raise Refusal("it shares an input but reads it in another order")
        return member

    def _as_cousin(self, definition: Definition) -> Member:
        def walk(member: Member) -> tuple[Index, set[Index]]:
            return arith.points(member.inner_axes), {index for _, index in _loads_by_row(member, row, inner)}

        member = Member(definition, definition.axes)
        row = Var(self.rows)
        inner = Var(_ANY_LENGTH)
        reductions = (each for each in self.members.values() if each.definition.reduced)
        if arith.points(definition.axes) != self.rows or walk(member) not in map(walk, reductions):
            raise Refusal("it reads results of the same kernel, but in another order")
        return member

    def _check_loop_order(self, member: Member) -> None:
        """Refuses what would be right but slow: strided stores, or too few rows for the threads."""
        axes = member.definition.axes
        if not member.inner_axes:
            is_worth_tiles = self._is_pointwise or hint(self.rows) >= WORTH_SHARING
            if is_worth_tiles and member.row_axes[-1:] != axes[-1:]:
                raise Refusal("its result has another innermost dimension")
            return
        if self._updates:
            raise Refusal("the kernel updates a buffer in place")
        if member.definition.is_elementwise:
            _check_parallelism(self.rows, arith.points(axes))
            is_large = hint(arith.points(axes)) >= _TOO_LARGE_FOR_STRIPS
            strip = hint(arith.points(tuple(itertools.takewhile(lambda axis: axis not in member.row_axes, axes[::-1]))))
            if 0 < strip <= _WIDEST_NARROW_STRIP:
                is_large |= suits_bands(hint(self.rows) * strip, hint(arith.points(member.inner_axes)) // strip)
            if (self._is_pointwise or is_large) and member.row_axes != axes[: len(member.row_axes)]:
                raise Refusal("it broadcasts the kernel's result along an outer dimension")

    def _check_update(self, member: Member) -> None:
        """Refuses a write in place unless each row reads no other element of that buffer than the one it writes."""
        if member.inner_axes or not self._is_pointwise:
            raise Refusal("only a pointwise kernel updates in place")
        row = Var(self.rows)
        written = Rewriter(from_position(member.row_axes, row)).index(member.definition.index)
        for other in (*self.members.values(), member):
            for buffer, index in _loads_by_row(other, row, row):
                if buffer is member.definition.buffer and index != written:
                    raise Refusal("the kernel reads other elements of the buffer that it updates")

    def _coarsen(self, reduction: Member) -> None:
        """Regroups pointwise members into the rows of a reduction that reads them."""
        definition = reduction.definition
        if not self._is_pointwise or self._updates:
            raise Refusal("it reduces across the kernel's rows")
        if {*reduction.row_axes} != {*definition.axes, *definition.reduced}:
            raise Refusal("it reads each of the kernel's results many times")
        if any(_transposes(member.definition) for member in self.members.values()):
            raise Refusal("the kernel transposes, which only a pointwise one does in tiles")
        rows = arith.points(definition.axes)
        _check_parallelism(rows, self.rows)
        regrouped = {}
        for buffer, old in self.members.items():
            to_reduction = Rewriter(from_position(reduction.row_axes, arith.position(old.row_axes)))
            regrouped[buffer] = _as_member(old.definition, to_reduction.index(arith.position(definition.axes)), rows)
        self.rows = rows
        self.members = regrouped
        self._add(Member(definition, definition.axes))


def _transposes(definition: Definition) -> bool:
    """Whether it reads a large matrix across the order of its stores."""
    long_axes = [axis for axis in definition.axes if hint(axis.extent) >= _FLOATS_IN_A_LINE]
    if hint(arith.points(definition.axes)) < WORTH_SHARING or definition.axes[-1] not in long_axes:
        return False
    return any(
        hint(coefficient(index, long_axes[-1]) or 0) >= _FLOATS_IN_A_LINE
        and any(coefficient(index, axis) == 1 for axis in long_axes)
        for _, index in definition.loads
    )


def _check_parallelism(rows: Index, elements: Index) -> None:
    if hint(rows) < ENOUGH_ROWS and hint(elements) >= WORTH_SHARING:
        raise Refusal("too few rows would be left for threads to share")


def _loads_by_row(member: Member, row: Var, inner: Var) -> set[tuple[Buffer, Index]]:
    """A member's loads, with its own axes replaced by one variable for the row and one for the place within it."""
    by_row = Rewriter(from_position(member.row_axes, row))
    within = Rewriter(from_position(tuple(map(by_row.var, member.inner_axes)), inner))
    return {(buffer, within.index(by_row.index(index))) for buffer, index in member.definition.loads}
