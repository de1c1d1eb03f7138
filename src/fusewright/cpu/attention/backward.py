"""Emits the gradients of attention as FlashAttention does, recomputing P a tile at a time from the log-sum-exp.

    P  = exp(Q @ K.T * scale + bias - log_sum_exp)        dV += P.T @ dO
    dP = dO @ V.T                                         dK += dS.T @ Q
    dS = P * (dP - mean_grad) * scale                     dQ += dS @ K

A task takes a head and every n-th block of its keys, in order, and no other task writes what it does. Lanes hold keys,
so Q, dO and masks are read in place, and only a block of K and V is transposed.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fusewright.cpu.attention.heads import Span
from fusewright.cpu.attention.products import Factor, ProductEmitter
from fusewright.cpu.attention.rounded import BlockRounder, RowRounder, admits_int16
from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.microkernels import tile_for
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.transpose import WIDEST_BLOCK
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, product
from fusewright.ir.buffer import Strided
from fusewright.ir.formats import FLOAT32
from fusewright.ir.routines.attention import AttentionBackward
from fusewright.llvm.builder import Function
from fusewright.llvm.ssa import BOOL, F32, I32, I64, Value
from fusewright.llvm.target import Target

_KEYS_PER_BLOCK = 64
_QUERIES_PER_BLOCK = 72
_BYTES_OF_CACHE_FOR_A_TERM = 32  # of a query: Q, dO and dQ of two heads, and some to spare
_LOWEST_PRECISE_LOG = -256.0
_ROWS_THAT_COST_AS_MUCH_AS_A_TASK = 8  # as loading and storing its operands

# Takes some rows of dS, the first of some columns of K, and a prefetcher. Gives each row's products with the columns.
_StripOfDq = Callable[[list[Value], Value, Callable[[Value], None]], list[Value]]


def emit_attention_backward(name: str, attention: AttentionBackward, target: Target) -> tuple[Function, Index]:
    """Gives the kernel, and the bytes of scratch that each of its threads needs."""
    emitter = _BackwardEmitter(KernelFrame(name, attention, target), attention)
    return emitter.run(), emitter.scratch_bytes


class _Codes(NamedTuple):
    """What a task holds in int16: all of its head's Q and dO, a block of K, and the rows of dS for that block."""

    query: BlockRounder
    grad: BlockRounder
    key: BlockRounder
    ds: RowRounder
    ds_words: Value


class _BackwardEmitter(ProductEmitter[AttentionBackward]):
    _LOWEST_EXPONENT = -70  # leaves room for the gradients that it multiplies, which are often tiny themselves

    def __init__(self, frame: KernelFrame, attention: AttentionBackward) -> None:
        super().__init__(frame, attention)
        target = frame.builder.target
        depth = attention.key.sizes[-1]
        self._choose_tiles(attention.longest[1])
        # The widest that leaves less than a vector of its lanes idle.
        padded = arith.round_up(depth, target.lanes(F32.bits))
        self._depth_tile = tile_for(target, FLOAT32, padded & -padded if isinstance(padded, int) else depth)
        # Each of these holds one tile for every `width` keys of the block, with a line for each step of the depth.
        self._lines = arith.maximum(depth, attention.value.sizes[-1]) + WIDEST_BLOCK
        self._key_tiles, self._value_tiles, self._dk, self._dv = (
            self._reserve(self._lines * _KEYS_PER_BLOCK) for _ in range(4)
        )
        self._pitch = arith.round_up(self._lines, max(self._depth_tile.nr, WIDEST_BLOCK))
        self._key_rows = self._reserve(self._pitch * (_KEYS_PER_BLOCK + WIDEST_BLOCK))
        scores = (_QUERIES_PER_BLOCK + WIDEST_BLOCK) * _KEYS_PER_BLOCK
        # The first two start as scores and dP, for one tile of keys. The last holds dS for the whole block.
        self._p, self._ds, self._ds_rows = (self._reserve(scores) for _ in range(3))
        # With dropout too, ATen writes attention out with a softmax.
        is_softmax = not attention.zeroes_masked_rows or attention.formulas is not None
        # For `_each_round`: what each row's weights are multiplied by.
        self._factors = self._reserve(attention.longest[0]) if is_softmax and self._masks else None
        self._is_coarse = self._only_adds_up = frame.builder.constant(BOOL, False)
        self._codes = self._room_for_codes() if admits_int16(attention, target) else None

    def _room_for_codes(self) -> _Codes:
        attention = self._attention
        self._prepare_to_round(_QUERIES_PER_BLOCK)
        rounder = functools.partial(BlockRounder, self._builder, self._reserve, transposed=True)
        blocks = arith.ceil_div(attention.longest[0], _QUERIES_PER_BLOCK)
        return _Codes(
            rounder(attention.query, _QUERIES_PER_BLOCK, blocks, plain=True),
            rounder(attention.grad, _QUERIES_PER_BLOCK, blocks, plain=True),
            rounder(attention.key, _KEYS_PER_BLOCK),
            RowRounder(self._builder, self._reserve, _QUERIES_PER_BLOCK),
            self._reserve(_QUERIES_PER_BLOCK * _KEYS_PER_BLOCK // 2),
        )

    def run(self) -> Function:
        builder = self._builder
        values = self._values
        attention = self._attention
        parts = values.index(attention.grad_query.sizes[0])
        cost = product(each.sizes[-2] + _ROWS_THAT_COST_AS_MUCH_AS_A_TASK for each in (attention.query, attention.key))
        with self._each_run_of_tasks(attention.grad_query.sizes[0], cost) as (start, stop):
            self._pattern = self._pattern_of(start // parts)
            with builder.loop(start, stop) as task, values.at({self._head: task // parts}):
                part_step = values.index(attention.grad_query.strides[0])
                grad_query = self._at(self._first_part).advance(F32, task % parts * part_step)
                self._round_head()
                with self._each_round():
                    self._run_task(grad_query, task // parts, task % parts, parts)
        return self._frame.finish()

    def _round_head(self) -> None:
        if self._codes is None:
            return
        builder = self._builder
        attention = self._attention
        queries = self._values.index(attention.query.sizes[-2])
        for view, codes in ((attention.query, self._codes.query), (attention.grad, self._codes.grad)):
            with builder.loop(0, queries, _QUERIES_PER_BLOCK) as first:
                count = builder.min(queries - first, _QUERIES_PER_BLOCK)
                pitch = self._values.extent(view.strides[-2])
                codes.round(self._at(view, first), pitch, count, self._is_worth_rounding, first // _QUERIES_PER_BLOCK)

    @contextmanager
    def _each_round(self) -> Iterator[None]:
        """Runs a task once, or twice if a log-sum-exp does not give its row's weights.

        That of a row which is all masked by a large number has rounded away how many keys there are. ATen's fused
        backward has that fault, but a softmax's has not. So for a softmax, a first round only adds up the weights.
        """
        builder = self._builder
        if self._factors is None:
            yield
            return
        queries = self._values.index(self._attention.query.sizes[-2])
        is_coarse = builder.variable(builder.constant(BOOL, False))
        with builder.loop(0, queries) as row:
            log_sum_exp = builder.load(F32, self._at(self._attention.log_sum_exp, row))
            is_coarse.value = is_coarse.value | (log_sum_exp < _LOWEST_PRECISE_LOG)
        self._is_coarse = is_coarse.value
        with builder.loop(0, queries) as row:
            builder.store((~self._is_coarse).to(F32), self._factors.advance(F32, row))
        with builder.loop((~self._is_coarse).to(I64), 2) as number:
            self._only_adds_up = number.eq(0)
            yield
            with builder.when(self._only_adds_up), builder.loop(0, queries) as row:
                place = self._factors.advance(F32, row)
                builder.store(1 / self._divisor(builder.load(F32, place)), place)

    def _run_task(self, grad_query: Value, head: Value, part: Value, parts: Value) -> None:
        builder = self._builder
        index = self._values.index
        view = self._attention.grad_query
        queries = index(view.sizes[-2])
        keys = index(self._attention.key.sizes[-2])
        with builder.loop(0, queries) as row:
            self._copy_row(None, grad_query.advance(F32, row * index(view.strides[-2])), view.sizes[-1])
        start = builder.select(self._only_adds_up, 0, part) * _KEYS_PER_BLOCK
        step = builder.select(self._only_adds_up, 1, parts) * _KEYS_PER_BLOCK
        with builder.loop(start, keys, step) as key:
            block = key, builder.min(keys - key, _KEYS_PER_BLOCK)
            self._load_block(block)
            self._look_ahead(head, block, key + step)
            seeing = builder.min(self._if_causal(key, 0), queries)
            with builder.loop(seeing - seeing % _QUERIES_PER_BLOCK, queries, _QUERIES_PER_BLOCK) as block_start:
                first = builder.max(block_start, seeing)
                rows = first, builder.min(queries, block_start + _QUERIES_PER_BLOCK) - first
                with builder.when(rows[1] > 0), builder.when(self._is_visible(rows, block) | self._is_coarse):
                    self._each_tile(block, lambda tile, at: self._tile_gradients(rows, tile, at, tile[0] - key))
                    self._add_to_dq(grad_query, rows, block[1])
            with builder.when(~self._only_adds_up):
                self._each_tile(block, self._store_tile)

    def _look_ahead(self, head: Value, block: Span, next_key: Value) -> None:
        """Queues what follows the products of a block of keys. Of a short head, that includes a share of the next."""
        builder = self._builder
        index = self._values.index
        attention = self._attention
        queries, keys = (index(each.sizes[-2]) for each in (attention.query, attention.key))
        self._lookahead.clear()
        for view in (attention.grad_key, attention.grad_value):
            self._queue(view, block)
        is_last = next_key >= keys
        with self._values.at({self._head: builder.select(is_last, head + 1, head)}):
            first = builder.select(is_last, 0, next_key)
            for view in (attention.key, attention.value):
                self._queue(view, (first, builder.min(keys - first, _KEYS_PER_BLOCK)))
        is_short = queries * index(attention.query.sizes[-1]) * _BYTES_OF_CACHE_FOR_A_TERM <= builder.target.l2_bytes
        with builder.when(is_short), self._values.at({self._head: head + 1}):
            share = block[0] * queries // keys, block[1] * queries // keys
            for view in (attention.query, attention.grad, self._first_part):
                self._queue(view, share)

    @property
    def _first_part(self) -> Strided:
        """Of dQ."""
        view = self._attention.grad_query
        return Strided(view.buffer, view.sizes[1:], view.strides[1:], view.offset)

    def _each_tile(self, block: Span, emit: Callable[[Span, Value], None]) -> None:
        """Emits `emit(a tile's keys, where that tile starts in each array of them)`."""
        first, count = block
        width = self._full_tile.nr
        with self._builder.loop(0, count, width) as at:
            keys = (first + at, self._builder.min(count - at, width))
            start = at * self._values.index(self._lines)
            self._each_width(keys[1], functools.partial(emit, keys, start))

    def _load_block(self, block: Span) -> None:
        builder = self._builder
        index = self._values.index
        attention = self._attention

        def load_tile(keys: Span, start: Value) -> None:
            for view, tiles, sums in (
                (attention.key, self._key_tiles, self._dk),
                (attention.value, self._value_tiles, self._dv),
            ):
                self._rows_to_lanes(view, keys, tiles.advance(F32, start))
                lines = arith.round_up(view.sizes[-1], WIDEST_BLOCK)
                self._copy_row(None, sums.advance(F32, start), lines * self._tile.nr)

        self._each_tile(block, load_tile)
        depth = attention.key.sizes[-1]
        width = self._depth_tile.nr
        with builder.loop(0, block[1]) as row:
            place = self._key_rows.advance(F32, row * index(self._pitch))
            if not arith.is_multiple(depth, width):
                self._copy_row(None, place, arith.round_up(depth, width))
            self._copy_row(self._at(attention.key, block[0] + row), place, depth)
        if self._codes is not None:
            self._codes.key.round(self._key_rows, index(self._pitch), block[1], self._is_worth_rounding)

    def _tile_gradients(self, queries: Span, keys: Span, start: Value, column: Value) -> None:
        builder = self._builder
        attention = self._attention
        # Queries that come before the tile's first key see none of it.
        blind = self._if_causal(builder.min(builder.max(keys[0] - queries[0], 0), queries[1]), 0)
        with builder.loop(0, blind) as row:
            builder.store(builder.constant(self._wide, 0), self._ds_rows.advance(F32, row * _KEYS_PER_BLOCK + column))
        first = queries[0] + blind
        count = queries[1] - blind
        queries = first, count
        with builder.when(count > 0):
            of_query, of_grad = (None, None) if self._codes is None else (self._codes.query, self._codes.grad)
            query_rows = self._rows(attention.query, queries, of_query)
            query_rows = query_rows._replace(scale=attention.scale, tolerance=self._tolerance_of_products)
            self._store_product(query_rows, count, self._key_tiles.advance(F32, start), self._p)
            grad_rows = self._rows(attention.grad, queries, of_grad)
            self._store_product(grad_rows, count, self._value_tiles.advance(F32, start), self._ds)
            self._gradients_of_scores(queries, keys, self._ds_rows.advance(F32, blind * _KEYS_PER_BLOCK + column))
            self._add_columns(attention.grad, queries, of_grad, self._p, self._dv.advance(F32, start))
            self._add_columns(attention.query, queries, of_query, self._ds, self._dk.advance(F32, start))

    def _gradients_of_scores(self, queries: Span, keys: Span, ds_rows: Value) -> None:
        """Turns the tiles of scores and dP into P and dS, and copies dS into rows as long as a block of keys."""
        builder = self._builder
        attention = self._attention
        with builder.loop(0, queries[1]) as row:
            p_line, ds_line = (self._line(tile, row) for tile in (self._p, self._ds))
            scores, dp = (builder.load(self._wide, line) for line in (p_line, ds_line))
            masks = self._mask_lines(queries[0] + row, keys)
            p = self._probabilities(self._with_masks(scores, masks), queries[0] + row, keys)
            mean = builder.load(F32, self._at(attention.mean_grad, queries[0] + row))
            kept = p
            if attention.formulas is not None and attention.formulas.factor is not None:
                factor = self._evaluate(attention.formulas.factor, queries[0] + row, keys[0], self._lanes(-1, keys[1]))
                kept, dp = p * factor, dp * factor
            ds = p * (dp - mean) * attention.scale
            if "hidden" in masks:
                ds = builder.select(masks["hidden"].ne(0), 0, ds)
            builder.store(kept, p_line)
            builder.store(ds, ds_line)
            builder.store(ds, ds_rows.advance(F32, row * _KEYS_PER_BLOCK))

    def _is_visible(self, queries: Span, keys: Span) -> Value:
        """Whether the mask leaves any of these scores. Models often pass a causal mask instead of the flag."""
        builder = self._builder
        bias = self._attention.bias
        vector = self._tile.vector
        if bias is None or self._attention.hidden is not None:
            return builder.constant(BOOL, True)
        seen = builder.variable(builder.constant(BOOL.times(vector.lanes), False))
        with (
            builder.loop(0, 1 if bias.strides[-2] == 0 else queries[1]) as row,
            builder.when(~builder.any(seen.value)),
            builder.loop(0, keys[1], vector.lanes) as at,
        ):
            present = builder.first_lanes(keys[1] - at, vector.lanes)
            terms = builder.load(vector, self._at(bias, queries[0] + row, keys[0] + at), present)
            seen.value = seen.value | (terms.ne(-math.inf) & present)
        return builder.any(seen.value)

    def _mask_lines(self, query: Value, keys: Span) -> dict[str, Value]:
        builder = self._builder
        width = self._tile.nr
        is_even = arith.is_multiple(self._attention.key.sizes[-2], width)
        present = None if is_even or not self._masks else builder.first_lanes(keys[1], width)
        return {
            name: builder.load(self._wide, self._at(view, query, keys[0]), present)
            for name, view in self._masks.items()
        }

    def _probabilities(self, scores: Value, query: Value, keys: Span) -> Value:
        builder = self._builder
        attention = self._attention
        width = self._tile.nr
        seen = self._if_causal(builder.min(keys[1], query + 1 - keys[0]), keys[1])
        shift = self._shift(builder.load(F32, self._at(attention.log_sum_exp, query)))
        is_seen = builder.vector(I32, range(width)) < seen.to(I32)
        weights = builder.select(is_seen, self._weights(scores - shift), 0)
        if self._factors is None:
            return weights
        place = self._factors.advance(F32, query)
        with builder.when(self._only_adds_up, rarely=True):
            builder.store(builder.load(F32, place) + builder.fold(weights, Value.__add__), place)
        return weights * builder.load(F32, place)

    def _prefetcher(
        self, start: Value, view: Strided, height: int, column: Callable[[Value], Value]
    ) -> Callable[[Value], None]:
        """For each `k` of a product, asks for one `column(k)` of some rows of a view, which have left the L1 cache."""

        def prefetch(k: Value) -> None:
            for row in range(height if family_of(self._builder.target).prefetches_backward_rows else 0):
                self._builder.prefetch(start.advance(F32, self._values.index(view.strides[-2] * row) + column(k)))

        return prefetch

    def _rows(self, view: Strided, queries: Span, rounder: BlockRounder | None) -> Factor:
        """`view[queries]`."""
        extent = self._values.extent
        first = queries[0]
        height = self._tile.mr

        def prefetcher(strip: Value) -> Callable[[Value], None]:
            return self._prefetcher(self._at(view, first + strip + height), view, height, lambda k: k)

        room, row = first // _QUERIES_PER_BLOCK, first % _QUERIES_PER_BLOCK
        codes = None if rounder is None else rounder.plain(room).from_row(row)
        start = self._at(view, first)
        return Factor(start, extent(view.strides[-2]), 1, extent(view.sizes[-1]), prefetcher, codes=codes)

    def _store_product(self, left: Factor, rows: Value, tile: Value, into: Value) -> None:
        def store(first: Value, lines: list[Value]) -> None:
            for at, line in enumerate(lines):
                self._builder.store(line, self._line(into, first + at))

        self._multiply(left, tile, self._strips_of(rows), store)

    def _add_columns(
        self, view: Strided, queries: Span, rounder: BlockRounder | None, tile: Value, sums: Value
    ) -> None:
        """`sums += view[queries].T @ tile`."""
        builder = self._builder
        first, count = queries
        room, row = first // _QUERIES_PER_BLOCK, first % _QUERIES_PER_BLOCK
        # A causal diagonal cuts a block at a multiple of a tile's width, which is even.
        codes = None if rounder is None else rounder.transposed(room).from_term(row)
        left = Factor(self._at(view, first), 1, self._values.extent(view.strides[-2]), count, codes=codes)

        def add(column: Value, lines: list[Value]) -> None:
            for at, part in enumerate(lines):
                place = self._line(sums, column + at)
                builder.store(builder.load(self._wide, place) + part, place)

        self._multiply(left, tile, functools.partial(self._each_strip, view.sizes[-1]), add)

    def _add_to_dq(self, grad_query: Value, queries: Span, keys: Value) -> None:
        """Here lanes hold the depth. So K is on the right, and dS is rounded row by row."""
        builder = self._builder
        tile = self._depth_tile
        pitch = self._values.extent(self._pitch)

        def in_floats(rows: list[Value], column: Value, prefetch: Callable[[Value], None]) -> list[Value]:
            starts = [self._ds_rows.advance(F32, each * _KEYS_PER_BLOCK) for each in rows]
            return self._products(tile, starts, 1, keys, self._key_rows.advance(F32, column), prefetch, pitch)

        is_done = (
            builder.constant(BOOL, False) if self._codes is None else self._try_dq_in_int16(grad_query, queries, keys)
        )
        with builder.when(~is_done):
            self._add_strips_to_dq(grad_query, queries, in_floats)

    def _try_dq_in_int16(self, grad_query: Value, queries: Span, keys: Value) -> Value:
        builder = self._builder
        assert self._codes is not None
        tile = self._in_int16(self._depth_tile)
        of_keys = self._codes.key.transposed()
        ds, ds_words = self._codes.ds, self._codes.ds_words
        row_step = _KEYS_PER_BLOCK // 2

        def in_integers(rows: list[Value], column: Value, prefetch: Callable[[Value], None]) -> list[Value]:
            starts = [ds_words.advance(I32, each * row_step) for each in rows]
            right = of_keys.words.advance(I32, column)
            sums = self._products(tile, starts, 1, (keys + 1) >> 1, right, prefetch, of_keys.word_step)
            of_lanes = builder.load(F32.times(tile.nr), of_keys.scales.advance(F32, column))
            of_rows = [builder.load(F32, ds.scales.advance(F32, each)) for each in rows]
            return [each.to(F32) * of_lanes * own for each, own in zip(sums, of_rows, strict=True)]

        is_done = builder.variable(builder.constant(BOOL, False))
        with builder.when(of_keys.is_usable):
            columns = range(0, _KEYS_PER_BLOCK, ds.vector.lanes)
            masks = [builder.first_lanes(keys - each, ds.vector.lanes) for each in columns]

            def load(start: Value) -> list[Value]:
                pairs = zip(columns, masks, strict=True)
                return [builder.load(ds.vector, start.advance(F32, column), mask) for column, mask in pairs]

            weights = load(of_keys.weights)

            def weighted(row: Value) -> list[Value]:
                return list(map(Value.__mul__, load(self._ds_rows.advance(F32, row * _KEYS_PER_BLOCK)), weights))

            is_done.value = ds.measure(queries[1], weighted)
            with builder.when(is_done.value):
                ds.store(queries[1], weighted, ds_words, row_step)
                self._add_strips_to_dq(grad_query, queries, in_integers)
        return is_done.value

    def _add_strips_to_dq(self, grad_query: Value, queries: Span, multiply: _StripOfDq) -> None:
        builder = self._builder
        index = self._values.index
        tile = self._depth_tile
        first, count = queries
        view = self._attention.grad_query
        depth = index(view.sizes[-1])
        is_even = arith.is_multiple(view.sizes[-1], tile.nr)
        with builder.loop(0, depth, tile.nr) as column, builder.loop(0, count, tile.mr) as number:
            earlier = grad_query.advance(F32, (first + number) * index(view.strides[-2]) + column)
            prefetch = self._prefetcher(earlier, view, tile.mr, lambda k: k * tile.nr // _KEYS_PER_BLOCK)
            lines = multiply([builder.min(number + at, count - 1) for at in range(tile.mr)], column, prefetch)
            mask = None if is_even else builder.first_lanes(depth - column, tile.nr)
            for at, line in enumerate(lines):
                with builder.when(number + at < count):
                    place = earlier.advance(F32, index(view.strides[-2] * at))
                    builder.store(builder.load(line.type, place, mask) + line, place, mask)

    def _store_tile(self, keys: Span, start: Value) -> None:
        for view, sums in ((self._attention.grad_key, self._dk), (self._attention.grad_value, self._dv)):
            self._lanes_to_rows(sums.advance(F32, start), view, keys)
