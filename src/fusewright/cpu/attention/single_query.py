"""Emits attention for one query, as in decoding, where the time goes on reading the keys and values from memory.

Heads that share their keys and values go through them together, so that those are read once. Where that
would leave half of the threads idle, each head is a task of its own. Its result has the same bits either way.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from fusewright.cpu import dtypes
from fusewright.cpu.attention.heads import ForwardEmitter, Span
from fusewright.cpu.gemm.inner_loops import VectorSource, dot_products, outer_products, zeros
from fusewright.cpu.gemm.microkernels import tile_for
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import hint
from fusewright.ir.buffer import Strided
from fusewright.ir.formats import FLOAT32
from fusewright.ir.routines.attention import Attention
from fusewright.llvm.builder import CACHE_LINE, Function
from fusewright.llvm.ssa import F32, Type, Value

_MOST_HEADS_TOGETHER = 4
# Values are summed in blocks that stay in the L1 cache from one part of their columns to the next.
_KEYS_PER_BLOCK = 32
_BYTES_AHEAD = 2048
_KEYS_THAT_COST_AS_MUCH_AS_A_TASK = 8  # as starting and storing it
_ENOUGH_TASKS = 32
_MOST_VECTORS_OF_VALUES = 4


class SingleQuery(ForwardEmitter):
    def __init__(self, frame: KernelFrame, attention: Attention) -> None:
        super().__init__(frame, attention)
        key = attention.key
        value = attention.value
        tile = tile_for(frame.builder.target, FLOAT32, value.sizes[-1])
        self._kernel = tile.kernel
        self._vector = tile.vector
        is_shared = key.rank > 2 and key.strides[-3] == value.strides[-3] == 0
        group = key.sizes[-3] if is_shared and isinstance(key.sizes[-3], int) else 1
        together = max(each for each in range(1, _MOST_HEADS_TOGETHER + 1) if group % each == 0)
        lanes = self._vector.lanes
        self._rooms = [
            (
                self._reserve(attention.longest[1] + lanes),
                self._reserve(value.sizes[-1] + _MOST_VECTORS_OF_VALUES * lanes),
            )
            for _ in range(together)
        ]

    def run(self) -> Function:
        builder = self._builder
        together = len(self._rooms)
        tasks = arith.floor_div(self._head.extent, together)
        if together == 1 or hint(tasks) >= _ENOUGH_TASKS or self._attention.is_packed:
            self._run_tasks(together)
            return self._frame.finish()
        are_too_few = self._frame.threads >= self._values.index(2 * tasks)
        with builder.when(are_too_few):
            self._run_tasks(1)
        with builder.when(~are_too_few):
            self._run_tasks(together)
        return self._frame.finish()

    def _run_tasks(self, together: int) -> None:
        """Emits the tasks of so many heads each."""
        builder = self._builder
        attention = self._attention
        self._together = together
        self._scores = [scores for scores, _ in self._rooms[:together]]
        self._sums = [sums for _, sums in self._rooms[:together]]
        # So many vectors of sums for each head leave a quarter of the registers free.
        self._vectors = min(1 << (builder.target.registers * 3 // 4 // together).bit_length() - 1, self._vector.lanes)
        self._wide = F32.times(min(self._vectors, _MOST_VECTORS_OF_VALUES) * self._vector.lanes)
        queries = attention.query.sizes[-2]  # a packed sequence may have none
        cost = attention.key.sizes[-2] + _KEYS_THAT_COST_AS_MUCH_AS_A_TASK
        with self._each_run_of_tasks(queries, cost, together=self._together) as run, builder.loop(*run) as task:
            self._first_head = task * self._together
            with self._member(0):
                keys = self._own_keys()
            self._multiply_keys(keys)
            factors = []
            for member, scores in enumerate(self._scores):
                with self._member(member):
                    factor, log_sum_exp = self._softmax(scores, keys)
                    if attention.log_sum_exp is not None:
                        builder.store(log_sum_exp, self._at(attention.log_sum_exp))
                    factors.append(factor)
            self._weigh_values(keys)
            for member, factor in enumerate(factors):
                with self._member(member), self._each_part_of_a_row() as (at, mask):
                    total = builder.load(self._wide, self._sums[member].advance(F32, at))
                    builder.store(total * factor, self._at(attention.result, 0, at), mask)

    @contextmanager
    def _member(self, number: int) -> Iterator[None]:
        with self._values.at({self._head: self._first_head + number}):
            yield

    @contextmanager
    def _each_part_of_a_row(self) -> Iterator[tuple[Value, Value | None]]:
        builder = self._builder
        depth = self._attention.value.sizes[-1]
        lanes = self._wide.lanes
        with builder.loop(0, self._values.extent(depth), lanes) as at:
            is_even = arith.is_multiple(depth, lanes)
            yield at, None if is_even else builder.first_lanes(self._values.index(depth) - at, lanes)

    def _own_keys(self) -> Span:
        builder = self._builder
        attention = self._attention
        keys = self._values.index(attention.key.sizes[-2])
        if not attention.splits_keys:
            return builder.integer(0), builder.min(keys, 1) if attention.is_causal else keys
        leading = attention.query.sizes[:-2]
        run = self._values.index(arith.unflatten(self._head, leading)[-2])
        runs = hint(leading[-2])
        first = keys * run // runs
        return first, keys * (run + 1) // runs - first

    def _load(self, view: Strided, start: Value, offset: Value, vector: Type, mask: Value | None) -> Value:
        stored = dtypes.memory_type(view.dtype)
        raw = self._builder.load(stored.times(vector.lanes), start.advance(stored, offset), mask)
        return dtypes.widened(raw, view.dtype, F32)

    def _multiply_keys(self, keys: Span) -> None:
        builder = self._builder
        attention = self._attention
        first, count = keys

        def reader(view: Strided, start: Value) -> VectorSource:
            return lambda k, mask: self._load(view, start, k, self._vector, mask)

        queries = []
        for member in range(self._together):
            with self._member(member):
                queries.append(reader(attention.query, self._at(attention.query)))
        depth = attention.key.sizes[-1]
        row_bytes = hint(attention.key.sizes[-1]) * attention.key.dtype.itemsize
        with self._member(0), builder.loop(0, count, self._vectors) as key:
            starts = [self._at(attention.key, first + builder.min(key + at, count - 1)) for at in range(self._vectors)]
            for start in starts:
                for line in range(0, row_bytes, CACHE_LINE):
                    builder.prefetch(start, _BYTES_AHEAD + line)
            rows = [reader(attention.key, start) for start in starts]
            products = dot_products(builder, self._kernel, self._vector, queries, rows, self._values.extent(depth))
            for scores, each in zip(self._scores, products, strict=True):
                builder.store(each, scores.advance(F32, key))

    def _softmax(self, scores: Value, keys: Span) -> tuple[Value, Value]:
        """Turns products into weights that are not yet normalised."""
        builder = self._builder
        vector = self._vector
        first, count = keys
        largest = builder.variable(builder.constant(vector, -math.inf))
        with builder.loop(0, count, vector.lanes) as key:
            place = scores.advance(F32, key)
            present = builder.first_lanes(count - key, vector.lanes)
            masks = {
                name: builder.load(vector, self._at(view, 0, first + key), present)
                for name, view in self._masks.items()
            }
            masked = builder.select(present, self._masked(builder.load(vector, place, present), masks), -math.inf)
            builder.store(masked, place)
            largest.value = builder.max(masked, largest.value)
        top = builder.fold(largest.value, builder.max)
        total = builder.variable(builder.constant(vector, 0))
        with builder.loop(0, count, vector.lanes) as key:
            place = scores.advance(F32, key)
            weights = self._weights(builder.load(vector, place) - self._shift(top))
            builder.store(weights, place)
            total.value = total.value + weights
        return self._finish(top, builder.fold(total.value, Value.__add__))

    def _weigh_values(self, keys: Span) -> None:
        builder = self._builder
        value = self._attention.value
        first, count = keys
        with self._each_part_of_a_row() as (at, _):
            for sums in self._sums:
                builder.store(builder.constant(self._wide, 0), sums.advance(F32, at))
        stride = self._values.index(value.strides[-2])
        stored = dtypes.memory_type(value.dtype)
        with self._member(0), builder.loop(0, count, _KEYS_PER_BLOCK) as key, self._each_part_of_a_row() as (at, mask):
            start = self._at(value, first + key, at)

            def line(k: Value) -> list[Value]:
                for offset in range(0, self._wide.lanes * value.dtype.itemsize, CACHE_LINE):
                    builder.prefetch(start.advance(stored, (k + _KEYS_PER_BLOCK) * stride), offset)
                return [self._load(value, start, k * stride, self._wide, mask)]

            parts = zeros(builder, self._wide, self._together, 1)
            weights = [x.advance(F32, key) for x in self._scores]
            outer_products(builder, self._kernel, parts, weights, 1, builder.min(count - key, _KEYS_PER_BLOCK), line)
            for sums, (part,) in zip(self._sums, parts, strict=True):
                place = sums.advance(F32, at)
                builder.store(builder.load(self._wide, place) + part.value, place)
