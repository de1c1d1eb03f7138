"""Fetches what attention will touch next while it multiplies.

A head's rows are short pieces of a projection's, which the hardware's prefetcher does not follow, and a short sequence
uses each too few times to make up for the wait. So their cache lines are queued, and the inner loops ask for a few at
each iteration. A prefetch may ask for any address, so nothing here minds a bound.
"""

from collections.abc import Callable

from fusewright.llvm.builder import CACHE_LINE, Builder
from fusewright.llvm.ssa import I64, PTR, Value

_ADDRESSES_AT_ONCE = 8
_CAPACITY = 1024
_LONGEST_PRODUCT = 256  # whose every iteration asks for something
FLOATS_OF_QUEUE = 2 * (_CAPACITY + _LONGEST_PRODUCT)


class Lookahead:
    def __init__(self, builder: Builder, queue: Value) -> None:
        self._builder = builder
        self._queue = queue
        self._taken, self._end = (builder.variable(builder.integer(0)) for _ in range(2))

    def clear(self) -> None:
        self._taken.value = self._end.value = self._builder.integer(0)

    def add(self, start: Value, pitch: Value, rows: Value, row_bytes: Value) -> None:
        """Queues some rows that lie `pitch` bytes apart, as far as there is room."""
        builder = self._builder
        steps = builder.vector(I64, range(_ADDRESSES_AT_ONCE)) * pitch
        with builder.loop(0, rows, _ADDRESSES_AT_ONCE) as row, builder.loop(0, row_bytes, CACHE_LINE) as offset:
            end = self._end.value
            builder.store(steps + (start.to(I64) + row * pitch + offset), self._queue.advance(I64, end))
            self._end.value = builder.min(end + _ADDRESSES_AT_ONCE, _CAPACITY)

    def during(self, count: Value | int, steps: int, lines: int) -> Callable[[Value], None]:
        """A prefetcher for a product of `count` steps, which is called after so many `steps` and asks for `lines`."""
        builder = self._builder
        taken = self._taken.value
        wanted = builder.integer(count) * lines // steps
        is_on = (taken < self._end.value) & (wanted <= _LONGEST_PRODUCT)
        self._taken.value = taken + wanted
        place = builder.variable(self._queue.advance(I64, builder.select(is_on, taken, 0)))
        step = builder.select(is_on, builder.integer(lines), 0)

        def prefetch(_: Value) -> None:
            for at in range(lines):
                builder.prefetch(builder.load(I64, place.value.advance(I64, at)).to(PTR), level=2)
            place.value = place.value.advance(I64, step)

        return prefetch
