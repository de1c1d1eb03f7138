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
from fusewright.llvm.ssa import I32, I64, Value

_HEADER = 2


class Step(NamedTuple):
    """One run of a kernel. All but `lane` and `awaited` are positions among the captures."""

    kernel: int
    name: int
    shares: int  # the most that it may have
    pitch: int  # of scratch
    lane: int
    arguments: Sequence[int]
    awaited: Sequence[int]  # the numbers of earlier steps


class Field(IntEnum):
    KERNEL = 0
    NAME = 1
    SHARES = 2
    PITCH = 3
    LANE = 4
    ARGUMENTS = 5
    AWAITED = 6


def table_bytes(steps: Sequence[Step]) -> bytes:
    awaited = {number for each in steps for number in each.awaited}
    end = Step(0, 0, 0, 0, 0, (), [number for number in range(len(steps)) if number not in awaited])
    rows = [*steps, end, end._replace(awaited=())]
    table = array("i", [len(steps), max(len(each.arguments) for each in rows)])
    lists = array("i")
    for row in rows:
        start = _HEADER + len(rows) * len(Field) + len(lists)
        table.extend([row.kernel, row.name, row.shares, row.pitch, row.lane, start, start + len(row.arguments)])
        lists.extend([*row.arguments, *row.awaited])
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

    @property
    def most_arguments(self) -> Value:
        return self._entry(1)

    def field(self, step: Value, field: Field) -> Value:
        return self._entry(step * len(Field) + (_HEADER + field))

    def captured(self, step: Value, field: Field) -> Value:
        return self._captures[self.field(step, field)]

    def gather_arguments(self, step: Value, into: Record) -> None:
        start = self.field(step, Field.ARGUMENTS)
        with self._builder.loop(start, self.field(step, Field.AWAITED)) as at:
            into[at - start] = self._captures[self._entry(at)]

    @contextmanager
    def each_awaited(self, step: Value) -> Iterator[Value]:
        with self._builder.loop(self.field(step, Field.AWAITED), self.field(step + 1, Field.ARGUMENTS)) as at:
            yield self._entry(at)
