"""The two products of paged attention in integers, for pools of int16 keys and int8 values.

x86 multiplies and adds a pair of int16 as fast as one float. So each query is rounded to int16 codes, and so are a
row's weights in each chunk. Either is then followed by its float32 scale. Sums of codes are exact.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from fusewright.cpu.attention.paged_tiles import CHUNK, Chunk, PagedTiles, Queries
from fusewright.cpu.gemm.inner_loops import outer_products, zeros
from fusewright.cpu.gemm.words import pmaddwd
from fusewright.cpu.math.floats import absolute
from fusewright.ir.routines.paged import BLOCK, PageLayout
from fusewright.llvm.builder import Builder, Variable
from fusewright.llvm.ssa import F32, I8, I16, I32, U32, Value
from fusewright.llvm.target import AVX2, Target

_LARGEST_CODE = 32767
# The magnitudes of a query's codes add up to less than 2^16, so that no key can overflow an int32.
# Rounding adds up to a half to each.
_LARGEST_TOTAL = 65000
_WIDEST_KEY = 1024
_SMALLEST_SIZE = 2.0**-100  # of a row, so that its scale is not subnormal
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_LINE = F32.times(BLOCK)


def multiplies_codes(layout: PageLayout, target: Target) -> bool:
    has_codes = (layout.key_type, layout.value_type) == (torch.int16, torch.int8)
    has_whole_vectors = layout.key_width % BLOCK == 0 and layout.value_width % BLOCK == 0
    has_instruction = target.features >= AVX2 and target.vector_bits >= 256
    return has_codes and has_whole_vectors and layout.key_width <= _WIDEST_KEY and has_instruction


def _codes(floats: Value, factor: Value) -> Value:
    return floats.builder.fma(floats, factor, _ROUNDER).bitcast(I32).to(I16)


def _add_pairs(_: Builder, word: Value, pairs: Value, total: Value) -> Value:
    return total + pmaddwd(word.bitcast(I16), pairs.bitcast(I16))


def _in_pairs(first: Value, second: Value, lanes: int) -> list[Value]:
    """Interleaves two rows of int16, into vectors of so many pairs."""
    width = first.type.lanes
    order = [at + row * width for at in range(width) for row in (0, 1)]
    return [first.shuffle(order[at : at + 2 * lanes], second).bitcast(I32) for at in range(0, 2 * width, 2 * lanes)]


class CodedTiles(PagedTiles):
    """As `PagedTiles`, but it leaves codes in place of the weights."""

    def prepare_queries(self, rows: Value, query: Queries, room: Value) -> Queries:
        builder = self._builder
        width = self._keys.width

        def rounded(row: Value) -> Value:
            return room.advance(F32, row * width)

        with builder.loop(0, rows) as row:
            self._round_query(query(row), rounded(row))
        return rounded

    def _round_query(self, query: Value, into: Value) -> None:
        builder = self._builder
        width = self._keys.width
        total = builder.variable(builder.constant(_LINE, 0))
        largest = builder.variable(builder.constant(_LINE, _SMALLEST_SIZE))
        with builder.loop(0, width, BLOCK) as at:
            magnitudes = absolute(builder.load(_LINE, query.advance(F32, at)))
            total.value = total.value + magnitudes
            largest.value = builder.max(magnitudes, largest.value)
        size = builder.max(builder.fold(largest.value, builder.max) * 2, builder.fold(total.value, Value.__add__))
        factor = _LARGEST_TOTAL / size
        with builder.loop(0, width, BLOCK) as at:
            builder.store(_codes(builder.load(_LINE, query.advance(F32, at)), factor), into.advance(I16, at))
        # An infinite size gives NaN.
        builder.store(size * (1 / _LARGEST_TOTAL) + size * 0, into.advance(I16, width))

    def _multiply(
        self,
        sums: list[list[Variable]],
        rows: list[Value],
        pairs: int,
        line: Callable[[Value], list[Value]],
        prefetch: Callable[[Value], None],
    ) -> None:
        kernel = replace(self._kernel, multiply_add=_add_pairs)
        with self._builder.loop(0, pairs) as k:
            prefetch(k)
            words = [each.advance(I32, k) for each in rows]
            outer_products(self._builder, kernel, sums, words, 1, 1, lambda _: line(k))

    def _key_products(self, queries: list[Value], pages: list[Value], key: Value, width: int) -> list[list[Value]]:
        builder = self._builder
        keys = self._keys
        pairs = keys.width // 2
        starts = [page.advance(I8, keys.elements).advance(I16, key) for page in pages]
        first = range(min(width, BLOCK))
        second = range(BLOCK, BLOCK + len(first))

        def line(k: Value) -> list[Value]:
            vectors = []
            for start in starts:
                both = builder.load(I16.times(second.stop), start.advance(I16, k * (2 * BLOCK)))
                vectors += _in_pairs(both.shuffle(first), both.shuffle(second), self._lanes)
            return vectors

        sums = zeros(builder, I32.times(self._lanes), len(queries), width // self._lanes)
        self._multiply(sums, queries, pairs, line, self._prefetcher(pages, self._values, pairs, 1))
        scales = [builder.load(F32, each.advance(I16, keys.width)) for each in queries]
        return [[total.value.to(F32) * scale for total in row] for row, scale in zip(sums, scales, strict=True)]

    def multiply_values(self, chunk: Chunk, rows: Value) -> None:
        with self._builder.loop(0, rows) as row:
            self._round_weights(self._scores.advance(F32, row * CHUNK))
        super().multiply_values(chunk, rows)

    def _round_weights(self, line: Value) -> None:
        builder = self._builder
        weights = builder.load(F32.times(CHUNK), line)
        # As integers the bits of weights are in order, with NaN last.
        largest = builder.fold(weights.bitcast(U32), builder.max).bitcast(F32)
        size = builder.max(_SMALLEST_SIZE, largest)
        builder.store(_codes(weights, _LARGEST_CODE / size), line)
        builder.store(size * (1 / _LARGEST_CODE), line.advance(I16, CHUNK))

    def _value_tile(self, chunk: Chunk, row: Value, height: int, column: Value, width: int) -> None:
        builder = self._builder
        values = self._values
        lanes = self._lanes
        pairs = BLOCK // 2
        piece = I8.times(min(width, 2 * lanes))
        weights = [self._scores.advance(F32, (row + down) * CHUNK) for down in range(height)]
        sums = zeros(builder, I32.times(lanes), height, width // lanes)
        with builder.loop(chunk.first, chunk.stop) as block:
            start = chunk.page(block).advance(I8, column + values.elements)

            def line(k: Value) -> list[Value]:
                vectors = []
                for across in range(0, width, piece.lanes):
                    places = (start.advance(I8, (k * 2 + at) * values.width + across) for at in (0, 1))
                    first, second = (builder.load(piece, each).to(I16) for each in places)
                    vectors += _in_pairs(first, second, lanes)
                return vectors

            prefetch = self._prefetcher([chunk.next_page(block)], self._keys, pairs, 1)
            self._multiply(sums, [each.advance(I16, block * BLOCK) for each in weights], pairs, line, prefetch)
        for down, totals in enumerate(sums):
            scale = builder.load(F32, weights[down].advance(I16, CHUNK))
            for across, total in enumerate(totals):
                place = self._sums.advance(F32, (row + down) * values.width + column + across * lanes)
                builder.store(builder.fma(total.value.to(F32), scale, builder.load(F32.times(lanes), place)), place)
