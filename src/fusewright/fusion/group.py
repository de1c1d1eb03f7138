"""Definitions that share a kernel, and the test of whether another may join them.

A group has a number of rows. Each member names the axes that count through them; its other axes
run within a row. A member reads only what its own row has produced, so rows are independent.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusewright.fusion.split import ENOUGH_ROWS, TOO_TALL_FOR_STRIPS, WORTH_SHARING, in_memory_order
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, hint, variables
from fusewright.ir.axes import counted_axes, find_split, from_position, with_split
from fusewright.ir.buffer import Buffer
from fusewright.ir.origin import Origin, merge_origins
from fusewright.ir.program import Definition
from fusewright.ir.rewrite import Rewriter

# LLVM's time is more than linear in the size of a loop body.
_MOST_NODES = 1024
_MOST_BUFFERS = 48


class Refusal(Exception):
    """Why a definition may not, or should not, join a group."""


@dataclass(frozen=True)
class Member:
    definition: Definition
    outer: tuple[Var, ...]

    @property
    def inner(self) -> tuple[Var, ...]:
        if self.definition.combine is not None:
            return in_memory_order(self.definition)
        return tuple(axis for axis in self.definition.axes if axis not in self.outer)

    def position_among(self, axes: tuple[Var, ...], element: Index) -> Index:
        """Where some of the member's axes stand when it produces `element`."""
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
        definition, row = replace(definition.rewritten(rewriter), axes=axes, reduced=reduced), rewriter.index(row)
    return definition, row


def _member(definition: Definition, row: Index, rows: Index) -> Member:
    definition, row = _linearise(definition, row)
    outer = counted_axes(row, rows)
    if outer is None:
        raise Refusal("it does not read each of the kernel's rows from one row of its own")
    return Member(definition, outer)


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
        return not any(member.inner for member in self.members.values())

    @property
    def _updates(self) -> bool:
        return any(member.definition.is_update for member in self.members.values())

    @property
    def origins(self) -> tuple[Origin, ...]:
        return merge_origins(*(member.definition.origins for member in self.members.values()))

    def check(self, member: Member) -> None:
        """Lets a special kind of group refuse more."""

    def join(self, definition: Definition) -> None:
        """Adds the definition, or raises Refusal and changes nothing."""
        if self._nodes > _MOST_NODES or len(self._buffers) > _MOST_BUFFERS:
            raise Refusal("the kernel is large enough")
        if definition.buffer in self.members:
            raise Refusal("the kernel already writes its buffer")
        rows = {self._row_of(buffer, index) for buffer, index in definition.loads if buffer in self.members}
        if len(rows) > 1:
            raise Refusal("it reads several of the kernel's rows at once")
        member = _member(definition, rows.pop(), self.rows) if rows else self._sibling(definition)
        self.check(member)
        if member.definition.combine is not None and {*member.outer} != {*member.definition.axes}:
            self._coarsen(member)
            return
        self._check_loop_order(member)
        if definition.is_update:
            self._check_update(member)
        self._add(member)

    def _row_of(self, buffer: Buffer, element: Index) -> Index:
        producer = self.members[buffer]
        if producer.definition.is_update or not buffer.is_dense:
            raise Refusal(f"{buffer.name} is written in place or with gaps")
        return producer.position_among(producer.outer, element)

    def _sibling(self, definition: Definition) -> Member:
        if arith.points(definition.axes) != self.rows:
            raise Refusal("it shares an input but has another number of rows")
        member, row, inner = Member(definition, definition.axes), Var(self.rows), Var(1 << 62)
        own = {load for load in _loads_by_row(member, row, inner) if variables(load[1]) or self.rows == 1}
        if all(own.isdisjoint(_loads_by_row(other, row, inner)) for other in self.members.values()):
            raise Refusal("it shares an input but reads it in another order")
        return member

    def _check_loop_order(self, member: Member) -> None:
        axes = member.definition.axes
        if not member.inner:
            if self._is_pointwise and member.outer[-1:] != axes[-1:]:
                raise Refusal("its result has another innermost dimension")
            return
        if self._updates:
            raise Refusal("the kernel updates a buffer in place")
        if member.definition.combine is None:
            _check_parallelism(self.rows, arith.points(axes))
            is_large = hint(arith.points(axes)) >= TOO_TALL_FOR_STRIPS
            if (self._is_pointwise or is_large) and member.outer != axes[: len(member.outer)]:
                raise Refusal("it broadcasts the kernel's result along an outer dimension")

    def _check_update(self, member: Member) -> None:
        if member.inner or not self._is_pointwise:
            raise Refusal("only a pointwise kernel updates in place")
        row = Var(self.rows)
        written = Rewriter(from_position(member.outer, row)).index(member.definition.index)
        for other in (*self.members.values(), member):
            for buffer, index in _loads_by_row(other, row, row):
                if buffer is member.definition.buffer and index != written:
                    raise Refusal("the kernel reads other elements of the buffer that it updates")

    def _coarsen(self, reduction: Member) -> None:
        """Regroups pointwise members into the rows of a reduction that reads them."""
        definition = reduction.definition
        if not self._is_pointwise or self._updates:
            raise Refusal("it reduces across the kernel's rows")
        if {*reduction.outer} != {*definition.axes, *definition.reduced}:
            raise Refusal("it reads each of the kernel's results many times")
        rows = arith.points(definition.axes)
        _check_parallelism(rows, self.rows)
        regrouped = {}
        for buffer, old in self.members.items():
            to_reduction = Rewriter(from_position(reduction.outer, arith.position(old.outer)))
            regrouped[buffer] = _member(old.definition, to_reduction.index(arith.position(definition.axes)), rows)
        self.rows, self.members = rows, regrouped
        self._add(Member(definition, definition.axes))


def _check_parallelism(rows: Index, elements: Index) -> None:
    if hint(rows) < ENOUGH_ROWS and hint(elements) >= WORTH_SHARING:
        raise Refusal("too few rows would be left for threads to share")


def _loads_by_row(member: Member, row: Var, inner: Var) -> set[tuple[Buffer, Index]]:
    """A member's loads in terms that can be compared with another's."""
    by_row = Rewriter(from_position(member.outer, row))
    within = Rewriter(from_position(tuple(map(by_row.var, member.inner)), inner))
    return {(buffer, within.index(by_row.index(index))) for buffer, index in member.definition.loads}
