"""Walks the sequences of packed attention, so that the kernels see one at a time, as they would a dense batch.

Every thread reads all the offsets. That takes a few instructions for each sequence, and needs no plan to be shared.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbol, Var, product
from fusewright.ir.buffer import Strided
from fusewright.ir.routines.attention import MASKS, ROWS_OF_KEYS, ROWS_OF_QUERIES, Attention, AttentionBackward
from fusewright.llvm.ssa import BOOL, F32, I64, Value

Pass = TypeVar("Pass", Attention, AttentionBackward)

# Tiles and prefetches are chosen for this length, since the bound says little about the sequences that come.
_TYPICAL_LENGTH = 64


class _Side(NamedTuple):
    """The queries or the keys. `first` and `length` stand for the rows of the current sequence."""

    names: tuple[str, ...]
    offsets: Strided
    rows: Index
    most: Index
    first: Symbol
    length: Symbol


class Sequences(Generic[Pass]):
    _whole: Pass
    current: Pass  # the pass, with views of the rows of the current sequence

    def __init__(self, frame: KernelFrame, attention: Pass) -> None:
        assert attention.query_offsets is not None
        assert attention.key_offsets is not None
        self._frame = frame
        self._builder = frame.builder
        self._values = frame.values
        self._whole = attention
        self._count = attention.query.sizes[0]
        most_queries, most_keys = attention.longest
        self._sides = (
            _side(ROWS_OF_QUERIES, attention.query_offsets, attention.query, most_queries),
            _side(ROWS_OF_KEYS, attention.key_offsets, attention.key, most_keys),
        )
        self.first_rows = tuple(side.first for side in self._sides)
        own = {name: self._own_part(name, view) for name, view in attention.views.items()}
        self.current = replace(attention, **own)  # type: ignore[arg-type]

    def _own_part(self, name: str, view: Strided) -> Strided:
        if name in MASKS:
            return replace(view, sizes=(*view.sizes[:-2], *(side.length for side in self._sides)))
        for side in self._sides:
            if name in side.names:
                sizes = (*view.sizes[:-2], side.length, view.sizes[-1])
                return replace(view, sizes=sizes, offset=view.offset + side.first * view.strides[-2])
        return view

    @contextmanager
    def each_share(self, tasks: Index, cost: Index) -> Iterator[tuple[Value, Value, Value]]:
        """Loops over the sequences that this thread has a part in. It gives the sequence's number, and a run of tasks.

        A sequence has so many `tasks`, which each `cost` so much. Both are in terms of the sizes of `current`.
        """
        builder = self._builder
        index = self._values.index
        self._leave_overlaps_to_one_thread()
        for side in self._sides:
            self._zero_unowned_rows(side)
        total = builder.variable(builder.integer(0))
        with self._each_sequence():
            total.value = total.value + index(tasks * cost)
        low, high = self._frame.share(total.value)
        spent = builder.variable(builder.integer(0))
        with self._each_sequence() as number:
            before = spent.value
            spent.value = before + index(tasks * cost)
            with builder.when((before < high) & (spent.value > low)):
                # A task belongs to the thread in whose share it begins.
                starts = ((bound - before + index(cost - 1)) // index(cost) for bound in (low, high))
                start, stop = (builder.min(builder.max(each, 0), index(tasks)) for each in starts)
                with builder.when(start < stop):
                    yield number, start, stop

    @contextmanager
    def _each_sequence(self) -> Iterator[Value]:
        builder = self._builder
        values = self._values
        with builder.loop(0, values.index(self._count)) as number, values.scope():
            for side in self._sides:
                first, stop = (self._offset(side, number + at) for at in (0, 1))
                values.known[side.first] = first
                values.known[side.length] = builder.max(builder.min(stop - first, values.index(side.most)), 0)
            yield number

    def _offset(self, side: _Side, number: Value) -> Value:
        """Offsets are data, so each is brought into the range of the rows."""
        builder = self._builder
        index = self._values.index
        start = self._values.address(side.offsets.buffer, side.offsets.offset)
        offset = builder.load(I64, start.advance(I64, number * index(side.offsets.strides[0])))
        return builder.min(builder.max(offset, 0), index(side.rows))

    def _leave_overlaps_to_one_thread(self) -> None:
        """Offsets that go down may give a row to two sequences. Taken in order, the last wins, as in eager."""
        builder = self._builder
        frame = self._frame
        goes_down = builder.variable(builder.constant(BOOL, False))
        with builder.loop(0, self._values.index(self._count)) as number:
            for side in self._sides:
                goes_down.value = goes_down.value | (self._offset(side, number + 1) < self._offset(side, number))
        with builder.when(goes_down.value & frame.thread.ne(0), rarely=True):
            builder.leave(self._values.status.value)
        frame.threads = builder.select(goes_down.value, 1, frame.threads)

    def _zero_unowned_rows(self, side: _Side) -> None:
        builder = self._builder
        index = self._values.index
        written = [view for name, view in self._whole.written_views.items() if name in side.names]
        if not written:
            return
        covered = builder.variable(builder.integer(0))

        def zero_up_to(stop: Value) -> None:
            with builder.when(covered.value < stop), builder.loop(*self._frame.share(stop - covered.value)) as row:
                for view in written:
                    self._zero_row(view, covered.value + row)

        with self._each_sequence():
            zero_up_to(index(side.first))
            covered.value = builder.max(covered.value, index(side.first + side.length))
        zero_up_to(index(side.rows))

    def _zero_row(self, view: Strided, row: Value) -> None:
        """In every head."""
        builder = self._builder
        values = self._values
        sizes: tuple[Index, ...] = view.sizes[:-2]
        head: Var = Var(product(sizes))
        width = view.sizes[-1]
        vector = F32.times(1 if width == 1 else builder.target.lanes(F32.bits))
        with builder.loop(0, values.extent(head.extent)) as number, values.at({head: number}):
            start = values.address(view.buffer, view.address([*arith.unflatten(head, sizes), 0, 0]))
            start = start.advance(F32, row * values.index(view.strides[-2]))
            with builder.loop(0, values.extent(width), vector.lanes) as at:
                is_even = arith.is_multiple(width, vector.lanes)
                mask = None if is_even else builder.first_lanes(values.index(width) - at, vector.lanes)
                builder.store(builder.constant(vector, 0), start.advance(F32, at), mask)


def _side(names: tuple[str, ...], offsets: Strided, packed: Strided, most: Index) -> _Side:
    first = Symbol(f"first_{names[0]}", 0, 0)
    length = Symbol(f"{names[0]}_length", 0, _TYPICAL_LENGTH)
    return _Side(names, offsets, packed.sizes[-2], most, first, length)
