"""Emits attention with an online softmax, which never stores more than one tile of scores.

Lanes hold queries. The softmax then needs no work across lanes, and keys and values are read in
place, one broadcast element at a time. A single query has no lanes to fill, and has a kernel of its own.
"""

import math

from fusewright.cpu.attention.heads import ForwardEmitter, Span, TileEmitter
from fusewright.cpu.attention.single_query import SingleQuery
from fusewright.cpu.gemm.microkernels import tile_for
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.transpose import WIDEST_BLOCK
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index
from fusewright.ir.expr import Expr
from fusewright.ir.formats import FLOAT32
from fusewright.ir.routines.attention import Attention
from fusewright.llvm.builder import Function
from fusewright.llvm.ssa import BOOL, F32, I32, Value
from fusewright.llvm.target import Target

_KEYS_PER_BLOCK = 96


def emit_attention(name: str, attention: Attention, target: Target) -> tuple[Function, Index]:
    """The function, and the scratch that each of its threads needs."""
    kind = SingleQuery if attention.query.sizes[-2] == 1 and attention.formulas is None else _QueryTiles
    emitter = kind(KernelFrame(name, attention, target), attention)
    return emitter.run(), emitter.scratch_bytes


class _QueryTiles(ForwardEmitter, TileEmitter[Attention]):
    def __init__(self, frame: KernelFrame, attention: Attention) -> None:
        super().__init__(frame, attention)
        queries, target = attention.query.sizes[-2], frame.builder.target
        self._tile = tile = tile_for(target, FLOAT32, queries)
        # The last queries may fill few of the lanes, and then get a narrower tile.
        left = queries % tile.nr if isinstance(queries, int) else 1
        self._last_tile = tile_for(target, FLOAT32, left) if left else tile
        self._padded_depth = arith.round_up(attention.value.sizes[-1], WIDEST_BLOCK)
        self._queries = self._reserve((attention.query.sizes[-1] + WIDEST_BLOCK) * tile.nr)
        self._scores = self._reserve((_KEYS_PER_BLOCK + WIDEST_BLOCK) * tile.nr)
        self._sums = self._reserve((self._padded_depth + WIDEST_BLOCK) * tile.nr)
        self._rows = self._reserve(self._padded_depth * max(tile.nr, WIDEST_BLOCK))
        self._value_rows = self._reserve(_KEYS_PER_BLOCK * self._padded_depth)
        per_query = [name for name, view in self._masks.items() if view.strides[-2] != 0]
        self._mask_tiles = {name: self._reserve(_KEYS_PER_BLOCK * tile.nr) for name in per_query}

    def run(self) -> Function:
        builder, values, attention, width = self._builder, self._values, self._attention, self._tile.nr
        queries = attention.query.sizes[-2]
        blocks = values.index(arith.ceil_div(queries, width))
        tasks = values.index(self._head.extent) * blocks
        with builder.loop(*self._frame.share(tasks)) as task, values.at({self._head: task // blocks}):
            block = task % blocks
            if attention.is_causal:
                # Later blocks are longer, so they come first, last, second, and so on, and each pair is equal work.
                block = builder.select((block & 1).eq(0), block >> 1, blocks - 1 - (block >> 1))
            first = block * width
            count = builder.min(values.index(queries) - first, width)
            fewest = 0
            for tile in dict.fromkeys([self._last_tile, self._tile]):
                self._tile = tile
                with builder.when((count > fewest) & (count <= tile.nr)):
                    self._block(first, count)
                fewest = tile.nr
        return self._frame.finish()

    def _block(self, first: Value, count: Value) -> None:
        builder, index, attention = self._builder, self._values.index, self._attention
        query, pitch, zero = attention.query, builder.integer(self._tile.nr), builder.constant(self._wide, 0)
        with builder.when(count < pitch), builder.loop(0, index(query.sizes[-1])) as number:
            builder.store(zero, self._line(self._queries, number))  # stale subnormals would be slow
        self._transpose(
            self._at(query, first), index(query.strides[-2]), (index(query.sizes[-1]), count), self._queries, pitch
        )
        with builder.loop(0, index(self._padded_depth + WIDEST_BLOCK)) as number:
            builder.store(zero, self._line(self._sums, number))
        largest, total = builder.variable(builder.constant(self._wide, -math.inf)), builder.variable(zero)
        keys = index(attention.key.sizes[-2])
        keys = builder.min(keys, first + count) if attention.is_causal else keys
        with builder.loop(0, keys, _KEYS_PER_BLOCK) as key:
            length = builder.min(keys - key, _KEYS_PER_BLOCK)
            with builder.when(self._matters((first, count), (key, length))):
                self._multiply_keys(key, length)
                previous = largest.value
                largest.value = self._mask_scores((first, count), (key, length), previous)
                shift, part = self._shift(largest.value), builder.variable(zero)
                with builder.loop(0, length) as number:
                    place = self._line(self._scores, number)
                    weights = self._weights(builder.load(self._wide, place) - shift)
                    part.value = part.value + weights
                    if attention.formulas is not None and (factor := attention.formulas.factor) is not None:
                        weights *= self._evaluate(factor, first, key + number, self._lanes(-2, count))
                    builder.store(weights, place)
                decay = self._weights(previous - shift)
                total.value = builder.fma(total.value, decay, part.value)
                self._multiply_values(key, length, decay)
        self._store(first, count, *self._finish(largest.value, total.value))

    def _matters(self, queries: Span, keys: Span) -> Value:
        """A masked block can only spread a NaN or infinity: its own, or a query's, which the first block does too."""
        builder, attention, vector = self._builder, self._attention, self._tile.vector
        if attention.formulas is not None and attention.formulas.matters is not None:
            return self._holds_anywhere(attention.formulas.matters, queries, keys)
        if attention.bias is None or attention.hidden is not None:
            return builder.constant(BOOL, True)
        matters = builder.variable(self._is_visible(queries, keys) | keys[0].eq(0))
        with builder.when(~matters.value):
            spoilt = builder.variable(builder.constant(BOOL.times(vector.lanes), False))
            for view in (attention.key, attention.value):
                depth = self._values.index(view.sizes[-1])
                with builder.loop(0, keys[1]) as row, builder.loop(0, depth, vector.lanes) as at:
                    is_even = arith.is_multiple(view.sizes[-1], vector.lanes)
                    mask = None if is_even else builder.first_lanes(depth - at, vector.lanes)
                    spoilt.value = spoilt.value | (
                        builder.load(vector, self._at(view, keys[0] + row, at), mask) * 0
                    ).ne(0)
            matters.value = builder.any(spoilt.value)
        return matters.value

    def _holds_anywhere(self, formula: Expr, queries: Span, keys: Span) -> Value:
        builder, lanes = self._builder, self._lanes(-2, queries[1])
        found = builder.variable(builder.constant(I32.times(lanes.count), 0))
        with builder.loop(keys[0], keys[0] + keys[1]) as key:
            found.value = builder.select(self._evaluate(formula, queries[0], key, lanes), -1, found.value)
        return builder.any(found.value.ne(0) & builder.first_lanes(queries[1], lanes.count))

    def _multiply_keys(self, key: Value, length: Value) -> None:
        builder, keys, height = self._builder, self._attention.key, self._tile.mr
        with builder.loop(0, length, height) as number:
            rows = [self._at(keys, key + builder.min(number + at, length - 1)) for at in range(height)]
            for at, products in enumerate(self._products(rows, 1, self._values.extent(keys.sizes[-1]), self._queries)):
                builder.store(products, self._line(self._scores, number + at))

    def _mask_scores(self, queries: Span, keys: Span, previous: Value) -> Value:
        """Turns products into scores, and returns the largest so far. A NaN is left for `exp` to spread."""
        builder, (first, count), (key, length) = self._builder, queries, keys
        for name, tile in self._mask_tiles.items():
            view, pitch = self._masks[name], builder.integer(self._tile.nr)
            self._transpose(
                self._at(view, first, key), self._values.index(view.strides[-2]), (length, count), tile, pitch
            )
        largest = builder.variable(previous)
        with builder.loop(0, length) as number:
            masks = {
                name: builder.load(self._wide, self._line(self._mask_tiles[name], number))
                if name in self._mask_tiles
                else builder.load(F32, self._at(view, 0, key + number))
                for name, view in self._masks.items()
            }
            place = self._line(self._scores, number)
            scores = self._masked(builder.load(self._wide, place), masks)
            if (formulas := self._attention.formulas) is not None and formulas.modified is not None:
                scores = self._evaluate(formulas.modified, first, key + number, self._lanes(-2, count), scores)
            if self._attention.is_causal:
                ahead = builder.max(key + number - first, 0).to(I32)
                scores = builder.select(builder.vector(I32, range(self._tile.nr)) < ahead, -math.inf, scores)
            builder.store(scores, place)
            largest.value = builder.max(scores, largest.value)
        return largest.value

    def _multiply_values(self, key: Value, length: Value, decay: Value) -> None:
        builder, value, decays = self._builder, self._attention.value, self._builder.stack(self._wide, 1)
        builder.store(decay, decays)
        start, step = self._at(value, key), self._values.extent(value.strides[-2])
        if value.strides[-2] != value.sizes[-1]:
            # The rows of one head of a projection lie so far apart that they evict each other from the L1 cache.
            start, step = self._value_rows, self._values.extent(self._padded_depth)
            with builder.loop(0, length) as row:
                self._copy_row(self._at(value, key + row), start.advance(F32, row * step), value.sizes[-1])

        def add(number: Value, columns: list[Value]) -> None:
            rows = [start.advance(F32, each) for each in columns]
            for at, part in enumerate(self._products(rows, step, length, self._scores)):
                place = self._line(self._sums, number + at)
                earlier = builder.load(self._wide, place)
                builder.store(builder.fma(earlier, builder.load(self._wide, decays), part), place)

        self._each_strip(value.sizes[-1], add)

    def _store(self, first: Value, count: Value, factor: Value, log_sum_exp: Value) -> None:
        builder, index, attention, vector = self._builder, self._values.index, self._attention, self._tile.vector
        depth, pitch = index(attention.value.sizes[-1]), index(self._padded_depth)
        with builder.loop(0, depth) as number:
            place = self._line(self._sums, number)
            builder.store(builder.load(self._wide, place) * factor, place)
        self._transpose(self._sums, builder.integer(self._tile.nr), (count, depth), self._rows, pitch)
        is_even = arith.is_multiple(attention.value.sizes[-1], vector.lanes)
        with builder.loop(0, count) as row, builder.loop(0, depth, vector.lanes) as at:
            mask = None if is_even else builder.first_lanes(depth - at, vector.lanes)
            part = builder.load(vector, self._rows.advance(F32, row * pitch + at))
            builder.store(part, self._at(attention.result, first + row, at), mask)
        if attention.log_sum_exp is not None:
            builder.store(log_sum_exp, self._rows)
            with builder.loop(0, count) as row:
                builder.store(
                    builder.load(F32, self._rows.advance(F32, row)), self._at(attention.log_sum_exp, first + row)
                )
