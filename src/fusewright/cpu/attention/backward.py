"""Emits the gradients of attention as FlashAttention does, recomputing P a tile at a time from the log-sum-exp.

    P  = exp(Q @ K.T * scale + bias - log_sum_exp)        dV += P.T @ dO
    dP = dO @ V.T                                         dK += dS.T @ Q
    dS = P * (dP - mean_grad) * scale                     dQ += dS @ K

A task takes a head and every n-th block of its keys, in order, and no other task writes what it does. Lanes hold keys,
so Q, dO and masks are read in place, and only a block of K and V is transposed.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fusewright.cpu.attention.heads import Span, TileEmitter
from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.inner_loops import Unrolling, outer_products, zeros
from fusewright.cpu.gemm.microkernels import tile_for
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.transpose import WIDEST_BLOCK
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, product
from fusewright.ir.buffer import Strided
from fusewright.ir.formats import FLOAT32
from fusewright.ir.routines.attention import AttentionBackward
from fusewright.llvm.builder import CACHE_LINE, Function
from fusewright.llvm.ssa import BOOL, F32, I32, I64, Value
from fusewright.llvm.target import Target

_KEYS_PER_BLOCK = 64
_QUERIES_PER_BLOCK = 72
_LOWEST_PRECISE_LOG = -256.0
_ROWS_THAT_COST_AS_MUCH_AS_A_TASK = 8  # as loading and storing its operands


def emit_attention_backward(name: str, attention: AttentionBackward, target: Target) -> tuple[Function, Index]:
    """Gives the kernel, and the bytes of scratch that each of its threads needs."""
    emitter = _BackwardEmitter(KernelFrame(name, attention, target), attention)
    return emitter.run(), emitter.scratch_bytes


class _BackwardEmitter(TileEmitter[AttentionBackward]):
    _LOWEST_EXPONENT = -70  # leaves room for the gradients that it multiplies, which are often tiny themselves

    def __init__(self, frame: KernelFrame, attention: AttentionBackward) -> None:
        super().__init__(frame, attention)
        target = frame.builder.target
        depth = attention.key.sizes[-1]
        self._choose_tiles(attention.longest[1])
        self._depth_tile = tile_for(target, FLOAT32, depth)
        # Each of these holds one tile for every `width` keys of the block, with a line for each step of the depth.
        self._lines = arith.maximum(depth, attention.value.sizes[-1]) + WIDEST_BLOCK
        self._key_tiles, self._value_tiles, self._dk, self._dv = (
            self._reserve(self._lines * _KEYS_PER_BLOCK) for _ in range(4)
        )
        self._pitch = arith.round_up(self._lines, max(self._depth_tile.nr, WIDEST_BLOCK))
        self._key_rows = self._reserve(self._pitch * (_KEYS_PER_BLOCK + WIDEST_BLOCK))
        scores = (_QUERIES_PER_BLOCK + WIDEST_BLOCK) * _KEYS_PER_BLOCK
        # The first two start as Q @ K.T and dP, for one tile of keys. The last holds dS for the whole block.
        self._p, self._ds, self._ds_rows = (self._reserve(scores) for _ in range(3))
        # With dropout too, ATen writes attention out with a softmax.
        is_softmax = not attention.zeroes_masked_rows or attention.formulas is not None
        # For `_each_round`: what each row's weights are multiplied by.
        self._factors = self._reserve(attention.longest[0]) if is_softmax and self._masks else None
        self._is_coarse = self._only_adds_up = frame.builder.constant(BOOL, False)

    def run(self) -> Function:
        builder = self._builder
        values = self._values
        attention = self._attention
        parts = values.index(attention.grad_query.sizes[0])
        cost = product(each.sizes[-2] + _ROWS_THAT_COST_AS_MUCH_AS_A_TASK for each in (attention.query, attention.key))
        with self._each_run_of_tasks(attention.grad_query.sizes[0], cost) as (start, stop):
            self._pattern = self._pattern_of(start // parts)
            with builder.loop(start, stop) as task, values.at({self._head: task // parts}):
                view = attention.grad_query
                own = self._at(Strided(view.buffer, view.sizes[1:], view.strides[1:], view.offset))
                grad_query = own.advance(F32, task % parts * values.index(view.strides[0]))
                with self._each_round():
                    self._run_task(grad_query, task % parts, parts)
        return self._frame.finish()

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

    def _run_task(self, grad_query: Value, part: Value, parts: Value) -> None:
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
            with builder.loop(self._if_causal(key, 0), queries, _QUERIES_PER_BLOCK) as first:
                rows = first, builder.min(queries - first, _QUERIES_PER_BLOCK)
                with builder.when(self._is_visible(rows, block) | self._is_coarse):
                    self._each_tile(block, lambda tile, at: self._tile_gradients(rows, tile, at, tile[0] - key))
                    self._add_to_dq(grad_query, rows, block[1])
            with builder.when(~self._only_adds_up):
                self._each_tile(block, self._store_tile)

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
        self._multiply_rows(attention.query, queries, self._key_tiles.advance(F32, start), self._p)
        self._multiply_rows(attention.grad, queries, self._value_tiles.advance(F32, start), self._ds)
        with builder.loop(0, count) as row:
            p_line, ds_line = (self._line(tile, row) for tile in (self._p, self._ds))
            products, dp = (builder.load(self._wide, line) for line in (p_line, ds_line))
            masks = self._mask_lines(queries[0] + row, keys)
            p = self._probabilities(self._masked(products, masks), queries[0] + row, keys)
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
            builder.store(ds, self._ds_rows.advance(F32, (row + blind) * _KEYS_PER_BLOCK + column))
        self._add_columns(attention.grad, queries, self._p, self._dv.advance(F32, start))
        self._add_columns(attention.query, queries, self._ds, self._dk.advance(F32, start))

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

    def _multiply_rows(self, view: Strided, queries: Span, tile: Value, into: Value) -> None:
        """`into = view[queries] @ tile`."""
        builder = self._builder
        first, count = queries
        height = self._tile.mr
        with builder.loop(0, count, height) as number:
            rows = [self._at(view, first + builder.min(number + at, count - 1)) for at in range(height)]
            following = self._at(view, first + number + height)
            prefetch = self._prefetcher(following, view, height, lambda k: k)
            for at, products in enumerate(self._products(rows, 1, self._values.extent(view.sizes[-1]), tile, prefetch)):
                builder.store(products, self._line(into, number + at))

    def _add_columns(self, view: Strided, queries: Span, tile: Value, sums: Value) -> None:
        """`sums += view[queries].T @ tile`."""
        builder = self._builder
        first, count = queries

        def add(number: Value, columns: list[Value]) -> None:
            rows = [self._at(view, first, each) for each in columns]
            for at, part in enumerate(self._products(rows, self._values.extent(view.strides[-2]), count, tile)):
                place = self._line(sums, number + at)
                builder.store(builder.load(self._wide, place) + part, place)

        self._each_strip(view.sizes[-1], add)

    def _add_to_dq(self, grad_query: Value, queries: Span, keys: Value) -> None:
        builder = self._builder
        index = self._values.index
        tile = self._depth_tile
        first, count = queries
        view = self._attention.grad_query
        wide = F32.times(tile.nr)
        depth = index(view.sizes[-1])
        is_even = arith.is_multiple(view.sizes[-1], tile.nr)
        with builder.loop(0, depth, tile.nr) as column, builder.loop(0, count, tile.mr) as number:
            numbers = [builder.min(number + at, count - 1) for at in range(tile.mr)]
            rows = [self._ds_rows.advance(F32, each * _KEYS_PER_BLOCK) for each in numbers]
            sums = zeros(builder, wide, tile.mr, 1)
            start = self._key_rows.advance(F32, column)
            pitch = index(self._pitch)
            earlier = grad_query.advance(F32, (first + number) * index(view.strides[-2]) + column)
            prefetch = self._prefetcher(earlier, view, tile.mr, lambda k: k * tile.nr // _KEYS_PER_BLOCK)
            outer_products(
                builder,
                self._tile.kernel,
                sums,
                rows,
                1,
                keys,
                lambda k: [builder.load(wide, start.advance(F32, k * pitch))],
                Unrolling(family_of(builder.target).unrolled_steps, prefetch=prefetch),
            )
            mask = None if is_even else builder.first_lanes(depth - column, tile.nr)
            for at, (total,) in enumerate(sums):
                with builder.when(number + at < count):
                    place = grad_query.advance(F32, (first + number + at) * index(view.strides[-2]) + column)
                    builder.store(builder.load(wide, place, mask) + total.value, place, mask)

    def _store_tile(self, keys: Span, start: Value) -> None:
        builder = self._builder
        for view, sums in ((self._attention.grad_key, self._dk), (self._attention.grad_value, self._dv)):
            # Stores that go to each row in turn would wait for one line after another.
            row_bytes = self._values.extent(view.sizes[-1] * 4)
            with builder.loop(0, keys[1]) as row, builder.loop(0, row_bytes, CACHE_LINE) as offset:
                builder.prefetch(self._at(view, keys[0] + row), offset, level=2)
            self._lanes_to_rows(sums.advance(F32, start), view, keys)
