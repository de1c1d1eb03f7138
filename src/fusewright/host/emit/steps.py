"""The table that describes a parallel region to its threads, for the code that writes it and the code that reads it.

It is constant data, of int32. What varies between calls lies in a record of *captures*, to which it refers by position.

    count of steps | most arguments | a row for each step | a row for the region's end | a closing row | lists

A row says where its lists start, and the next row where they end. The region's end is a step with no shares.
"""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from fusewright.host.emit.records import Record
from fusewright.llvm.ssa import I32, I64, PTR, Value

_HEADER = 2


class Step(NamedTuple):
    """One run of a kernel. Its addresses and sizes are positions among the captures."""

    kernel: int
    name: int
    shares: int  # the most that it may have
    pitch: int  # of scratch
    lane: int
    arguments: Sequence[int]
    awaited: Sequence[int]  # the numbers of earlier steps
    lists_spans: bool = False
    spans: Sequence[int] = ()  # otherwise, the address and the size in turn of each that all its shares read


class Field(IntEnum):
    KERNEL = 0
    NAME = 1
    SHARES = 2
    PITCH = 3
    LANE = 4
    LISTS_SPANS = 5
    ARGUMENTS = 6
    SPANS = 7
    AWAITED = 8


def table_bytes(steps: Sequence[Step]) -> bytes:
    awaited = {number for each in steps for number in each.awaited}
    end = Step(0, 0, 0, 0, 0, (), [number for number in range(len(steps)) if number not in awaited])
    rows = [*steps, end, end._replace(awaited=())]
    table = array("i", [len(steps), max(len(each.arguments) for each in rows)])
    lists = array("i")
    for row in rows:
        table.extend([row.kernel, row.name, row.shares, row.pitch, row.lane, row.lists_spans])
        for entries in (row.arguments, row.spans, row.awaited):
            table.append(_HEADER + len(rows) * len(Field) + len(lists))
            lists.extend(entries)
    return (table + lists).tobytes()


class StepTable:
    """Emits the reading of a table."""

    def __init__(self, pointer: Value, captures: Record) -> None:
        self._builder = pointer.builder
        self._pointer = pointer
        self._captures = captures

    def _entry(self, at: Value | int) -> Value:
        return self._builder.load(I32, self._pointer.advance(I32, at)).to(I64)

    @property
    def count(self) -> Value:
        return self._entry(0)

    def room_for_arguments(self) -> Value:
        """Enough for any step, on the stack."""
        return self._builder.instruction(PTR, f"alloca i64, {self._entry(1)}, align 8")

    def field(self, step: Value, field: Field) -> Value:
        return self._entry(step * len(Field) + (_HEADER + field))

    def captured(self, step: Value, field: Field) -> Value:
        return self._captures[self.field(step, field)]

    def call_kernel(self, step: Value, room: Value, scratch: Value, share: Value, shares: Value) -> Value:
        start = self.field(step, Field.ARGUMENTS)
        with self._builder.loop(start, self.field(step, Field.SPANS)) as at:
            Record(room)[at - start] = self._captures[self._entry(at)]
        return self._builder.call(self.captured(step, Field.KERNEL).to(PTR), I32, room, scratch, share, shares)

    def gather_spans(self, step: Value, into: Record) -> Value:
        """Writes where each starts and stops, and gives their count."""
        start = self.field(step, Field.SPANS)
        stop = self.field(step, Field.AWAITED)
        with self._builder.loop(start, stop, 2) as at:
            address = self._captures[self._entry(at)]
            into[at - start] = address
            into[at - start + 1] = address + self._captures[self._entry(at + 1)]
        return (stop - start) >> 1

    @contextmanager
    def each_awaited(self, step: Value) -> Iterator[Value]:
        with self._builder.loop(self.field(step, Field.AWAITED), self.field(step + 1, Field.ARGUMENTS)) as at:
            yield self._entry(at)
