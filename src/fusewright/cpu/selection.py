"""Emits `topk` and `sort`. Each thread takes whole rows, and orders pairs of a key and a position in its scratch.

PyTorch leaves the order of equal elements open, and all of the order if `sorted` is off, but models route tokens by
it. So these are the very algorithms that eager gets from GNU's C++ library, which give its very answers:

    topk of few (64 k <= n)   keep the best k in a heap, and then sort the heap
    any other topk            introselect puts the kth in its place, and introsort orders those before it
    sort                      introsort, which is stable if it breaks ties by position

Every stable sort gives the same order, so a long one is by radix instead.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from fusewright.cpu import dtypes
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.radix import PAIR, sort_by_radix
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, Var, product
from fusewright.ir.routines.selection import Selection
from fusewright.llvm.builder import CACHE_LINE, Builder, Function
from fusewright.llvm.ssa import BOOL, F64, I64, Value
from fusewright.llvm.target import Target

_PAIR_BYTES = 16
_FEW_OF_MANY = 64
# Shorter ranges are left to insertion.
_LONGEST_UNSELECTED = 3
_LONGEST_UNSORTED = 16
# Each pending range has used up one more level, and there are at most twice as many of those as a length has bits.
_MOST_PENDING = 130
_SHORTEST_BY_RADIX = 1024
_LARGEST = 2**63 - 1


def emit_selection(name: str, selection: Selection, target: Target) -> tuple[Function, Index]:
    """Gives the kernel, and the bytes of scratch that each of its threads needs."""
    frame = KernelFrame(name, selection, target)
    source = selection.source
    positions = selection.positions
    builder = frame.builder
    values = frame.values
    length = source.sizes[-1]
    wanted = positions.sizes[-1]
    is_stable = None if selection.stable_from is None else values.index(length) >= selection.stable_from
    pairs = _Pairs(builder, frame.scratch, is_stable)
    radix_from = max(selection.stable_from or 0, _SHORTEST_BY_RADIX)
    may_take_radix = selection.stable_from is not None and not less_equal(length + 1, radix_from)
    row = Var(product(source.sizes[:-1]))
    column = Var(length)
    point = [*arith.unflatten(row, source.sizes[:-1]), column]
    with builder.loop(*frame.share(values.index(row.extent))) as number, values.at({row: number}):
        zero = builder.integer(0)
        n = values.index(length)
        k = values.index(wanted)
        with builder.loop(0, n) as at, values.at({column: at}):
            key = _key(values.value(expr.load(source.buffer, source.address(point))), source.dtype)
            pairs[at] = (~key if selection.descending else key).splat(2).with_lane(1, at)
        is_few = builder.constant(BOOL, False)
        if selection.is_topk and not less_equal(length + 1, wanted * _FEW_OF_MANY):
            is_few = k * _FEW_OF_MANY <= n
            with builder.when(is_few):
                pairs.keep_best_in_heap(zero, k, n)
                pairs.sort_heap(zero, k)
        ordered = builder.variable(frame.scratch)
        is_by_radix = builder.constant(BOOL, False)
        if may_take_radix:
            is_by_radix = n >= radix_from
            with builder.when(is_by_radix):
                ordered.value = sort_by_radix(builder, frame.scratch, frame.scratch.advance(I64, n * 2), n)
        with builder.when(~is_few & ~is_by_radix):
            if selection.is_topk:
                pairs.select(k - 1, n)
            if selection.is_sorted:
                pairs.sort(k - 1 if selection.is_topk else n)
        with builder.loop(0, k) as at, values.at({column: at}):
            values.store(positions.buffer, positions.address(point), _Pairs(builder, ordered.value, None)[at].lane(1))
    return frame.finish(), arith.round_up(length * _PAIR_BYTES * (2 if may_take_radix else 1), CACHE_LINE)


def _key(value: Value, dtype: torch.dtype) -> Value:
    """An int64 that orders as the value does. NaN is above all else, and both zeros are equal."""
    if not dtype.is_floating_point:
        return dtypes.cast(value, dtype, torch.int64)
    wide = dtypes.cast(value, dtype, torch.float64)
    builder = value.builder
    size = wide.bitcast(I64) & _LARGEST
    return builder.select(wide.ne(wide), _LARGEST, builder.select(wide < builder.constant(F64, 0), -size, size))


class _Pairs:
    """An array of pairs of a key and a position. A range is given by its first place and the one after its last."""

    def __init__(self, builder: Builder, memory: Value, is_stable: Value | None) -> None:
        self._builder = builder
        self._memory = memory
        self._is_stable = is_stable

    def __getitem__(self, at: Value) -> Value:
        return self._builder.load(PAIR, self._memory.advance(I64, at * 2))

    def __setitem__(self, at: Value, pair: Value) -> None:
        self._builder.store(pair, self._memory.advance(I64, at * 2))

    def _precedes(self, first: Value, second: Value) -> Value:
        is_less = first.lane(0) < second.lane(0)
        if self._is_stable is None:
            return is_less
        return is_less | (self._is_stable & first.lane(0).eq(second.lane(0)) & (first.lane(1) < second.lane(1)))

    def _swap(self, one: Value, other: Value) -> None:
        self[one], self[other] = self[other], self[one]

    @contextmanager
    def _while(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self._builder.when(condition()), self._builder.repeat(condition):
            yield

    def _levels(self, length: Value) -> Value:
        """How often a range may be partitioned before a heap takes over, which bounds the time on any input."""
        builder = self._builder
        return (63 - builder.call("llvm.ctlz.i64", I64, length | 1, builder.constant(BOOL, False))) * 2

    def _sift(self, first: Value, start: Value, length: Value, pair: Value) -> None:
        """Fills the hole at `start` of a heap: it sinks to a leaf by the later children, and `pair` rises."""
        builder = self._builder
        hole = self._builder.variable(start)
        with self._while(lambda: hole.value * 2 + 1 < length):
            left = hole.value * 2 + 1
            right = builder.min(left + 1, length - 1)
            child = builder.select(self._precedes(self[first + right], self[first + left]), left, right)
            self[first + hole.value] = self[first + child]
            hole.value = child

        def parent() -> Value:
            return builder.max(hole.value - 1, 0) >> 1

        with self._while(lambda: (hole.value > start) & self._precedes(self[first + parent()], pair)):
            sunk = self[first + parent()]
            above = parent()
            self[first + hole.value] = sunk
            hole.value = above
        self[first + hole.value] = pair

    def _replace_top(self, first: Value, length: Value, at: Value) -> None:
        pair, self[at] = self[at], self[first]
        self._sift(first, self._builder.integer(0), length, pair)

    def keep_best_in_heap(self, first: Value, middle: Value, stop: Value) -> None:
        builder = self._builder
        length = middle - first
        with builder.loop(0, length >> 1) as number:
            parent = (length >> 1) - 1 - number
            self._sift(first, parent, length, self[first + parent])
        with builder.loop(middle, stop) as at, builder.when(self._precedes(self[at], self[first]), rarely=True):
            self._replace_top(first, length, at)

    def sort_heap(self, first: Value, stop: Value) -> None:
        with self._builder.loop(first + 1, stop) as number:
            last = stop + first - number
            self._replace_top(first, last - first, last)

    def _partition(self, first: Value, stop: Value) -> Value:
        """Partitions a range, and gives the place of the cut. The pivot, a median of three, keeps scans inside."""
        builder = self._builder
        a, b, c = (first + 1, first + ((stop - first) >> 1), stop - 1)
        a_b, a_c, b_c = (self._precedes(self[one], self[other]) for one, other in ((a, b), (a, c), (b, c)))
        if_rising = builder.select(b_c, b, builder.select(a_c, c, a))
        self._swap(first, builder.select(a_b, if_rising, builder.select(a_c, a, builder.select(b_c, c, b))))
        pivot = self[first]
        low = builder.variable(first)
        high = builder.variable(stop)
        with builder.repeat(lambda: low.value < high.value):
            with builder.repeat(lambda: self._precedes(self[low.value], pivot)):
                low.value = low.value + 1
            with builder.repeat(lambda: self._precedes(pivot, self[high.value])):
                high.value = high.value - 1
            with builder.when(low.value < high.value):
                self._swap(low.value, high.value)
        return low.value

    def _insert_each(self, first: Value, stop: Value) -> None:
        builder = self._builder
        with builder.loop(first + 1, stop) as at:
            pair = self[at]
            hole = builder.variable(at)

            def is_out_of_place() -> Value:
                return (hole.value > first) & self._precedes(pair, self[builder.max(hole.value - 1, first)])

            with self._while(is_out_of_place):
                moved = self[hole.value - 1]
                before = hole.value - 1
                self[hole.value] = moved
                hole.value = before
            self[hole.value] = pair

    def select(self, nth: Value, length: Value) -> None:
        """Puts the nth pair in its place, with none before it that belongs after it."""
        builder = self._builder
        first, stop, levels = map(builder.variable, (builder.integer(0), length, self._levels(length)))
        with self._while(lambda: (stop.value - first.value > _LONGEST_UNSELECTED) & (levels.value > 0)):
            levels_left = levels.value - 1
            cut = self._partition(first.value, stop.value)
            levels.value = levels_left
            first.value = builder.select(cut <= nth, cut, first.value)
            stop.value = builder.select(cut <= nth, stop.value, cut)
        is_long = stop.value - first.value > _LONGEST_UNSELECTED
        with builder.when(is_long, rarely=True):
            self.keep_best_in_heap(first.value, nth + 1, stop.value)
            self._swap(first.value, nth)
        with builder.when(~is_long):
            self._insert_each(first.value, stop.value)

    def sort(self, length: Value) -> None:
        builder = self._builder
        stack = builder.stack(I64, 3 * _MOST_PENDING)
        pending = builder.variable(builder.integer(0))

        def push(*entry: Value) -> None:
            with builder.when(entry[1] - entry[0] > _LONGEST_UNSORTED):
                for field, value in enumerate(entry):
                    builder.store(value, stack.advance(I64, pending.value * 3 + field))
                pending.value = pending.value + 1

        push(builder.integer(0), length, self._levels(length))
        with self._while(lambda: pending.value > 0):
            pending.value = pending.value - 1
            first, stop, levels = (builder.load(I64, stack.advance(I64, pending.value * 3 + at)) for at in range(3))
            with builder.when(levels.eq(0), rarely=True):
                self.keep_best_in_heap(first, stop, stop)
                self.sort_heap(first, stop)
            with builder.when(levels > 0):
                cut = self._partition(first, stop)
                push(first, cut, levels - 1)
                push(cut, stop, levels - 1)
        self._insert_each(builder.integer(0), length)
