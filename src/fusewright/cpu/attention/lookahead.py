"""Fetches what attention will touch next while it multiplies.

A head's rows are short pieces of a projection's, which the hardware's prefetcher does not follow, and a short sequence
uses each too few times to make up for the wait. So their cache lines are queued, and the inner loops ask for a few at
each iteration. A prefetch may ask for any address, so nothing here minds a bound.
"""

from fusewright.cpu.families import family_of
from fusewright.llvm.builder import CACHE_LINE, Builder
from fusewright.llvm.ssa import I64, PTR, Value

_ADDRESSES_AT_ONCE = 8
_CAPACITY = 2048
_STEPS_FOR_A_LINE = 2  # of a product's loop over k
FLOATS_OF_QUEUE = 2 * (_CAPACITY + _ADDRESSES_AT_ONCE)


class Lookahead:
    def __init__(self, builder: Builder, queue: Value) -> None:
        self._builder = builder
        self._queue = queue
        self._lines_at_once = max(family_of(builder.target).unrolled_steps // _STEPS_FOR_A_LINE, 1)
        self._next = builder.variable(builder.integer(0))
        self._end = builder.variable(builder.integer(0))

    def clear(self) -> None:
        builder = self._builder
        # An empty queue still has addresses to ask for, which cost nothing.
        builder.store(self._queue.to(I64).splat(_ADDRESSES_AT_ONCE), self._queue)
        self._next.value = builder.integer(0)
        self._end.value = builder.integer(_ADDRESSES_AT_ONCE)

    def add(self, start: Value, pitch: Value, rows: Value, row_bytes: Value) -> None:
        """Queues some rows that lie `pitch` bytes apart, as far as there is room."""
        builder = self._builder
        steps = builder.vector(I64, range(_ADDRESSES_AT_ONCE)) * pitch
        with builder.loop(0, rows, _ADDRESSES_AT_ONCE) as row, builder.loop(0, row_bytes, CACHE_LINE) as offset:
            end = self._end.value
            builder.store(steps + (start.to(I64) + row * pitch + offset), self._queue.advance(I64, end))
            self._end.value = builder.min(end + _ADDRESSES_AT_ONCE, _CAPACITY)

    def prefetch(self, _: Value) -> None:
        """Asks for the next lines, or for the last again. It is for each iteration of a product's unrolled loop."""
        builder = self._builder
        first = self._next.value
        for at in range(self._lines_at_once):
            builder.prefetch(builder.load(I64, self._queue.advance(I64, first + at)).to(PTR), level=2)
        self._next.value = builder.min(first + self._lines_at_once, self._end.value - self._lines_at_once)
