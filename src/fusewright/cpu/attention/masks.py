"""Finds how much of a tile of scores its masks leave alone, and how much they hide.

Most tiles of a model's mask are all zeros or all `-inf`, and reading one is far cheaper than applying it. Heads that
share their masks also share what was found.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fusewright.cpu.attention.heads import Span
from fusewright.cpu.expressions import ExpressionEmitter
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Strided
from fusewright.ir.routines.attention import Attention
from fusewright.llvm.ssa import BOOL, F32, I32, I64, Value

# The address of a row and column of a view, in the current head.
Locate = Callable[[Strided, Value, Value], Value]

_MOST_TILES_REMEMBERED = 512
_WORDS_IN_AN_ENTRY = 3


class Survey(NamedTuple):
    """Two numbers of a tile's first keys."""

    plain: Value  # for these, every entry of the masks is 0
    visible: Value  # after these, every entry of the bias is `-inf`


class Surveyor:
    """Surveys the masks of each head, which are cut into so many `tiles`."""

    def __init__(
        self,
        values: ExpressionEmitter,
        attention: Attention,
        at: Locate,
        reserve: Callable[[Index], Value],
        tiles: Index,
    ) -> None:
        self._values = values
        self._attention = attention
        self._at = at
        self._tiles = tiles
        self._heads_alike = _heads_alike(attention)
        self._table = None
        if self._heads_alike != 1:
            builder = values.builder
            # Each entry says whose survey it holds, and then holds it.
            entries = arith.minimum(tiles, _MOST_TILES_REMEMBERED)
            self._table = reserve(entries * _WORDS_IN_AN_ENTRY * 2)
            with builder.loop(0, values.extent(entries)) as entry:
                builder.store(builder.integer(-1), self._table.advance(I64, entry * _WORDS_IN_AN_ENTRY))

    def survey(self, head: Value, tile: Value, queries: Span, keys: Span) -> Survey:
        """`tile` numbers these queries and keys within a head. There must be a key."""
        if self._table is None:
            return self._read(queries, keys)
        builder = self._values.builder
        index = self._values.index
        entry = self._table.advance(I64, tile % _MOST_TILES_REMEMBERED * _WORDS_IN_AN_ENTRY)
        places = [entry.advance(I64, 1 + at) for at in range(len(Survey._fields))]
        tag = head // index(self._heads_alike) * index(self._tiles) + tile
        with builder.when(builder.load(I64, entry).ne(tag)):
            builder.store(tag, entry)
            for count, place in zip(self._read(queries, keys), places, strict=True):
                builder.store(count, place)
        return Survey(*(builder.load(I64, place) for place in places))

    def _read(self, queries: Span, keys: Span) -> Survey:
        attention = self._attention
        visible = keys[1]
        if attention.bias is not None and attention.hidden is None:
            visible = _keys_until_hidden(self._values, attention.bias, self._at, queries, keys)
        plain = _keys_without_masks(self._values, attention.masks.values(), self._at, queries, (keys[0], visible))
        return Survey(plain, visible)


def _heads_alike(attention: Attention) -> Index:
    """How many consecutive heads have the same masks. Packed sequences have `patterns.py` instead."""
    count: Index = 1
    for dim in () if attention.is_packed else reversed(range(attention.query.rank - 2)):
        size = attention.query.sizes[dim]
        if size != 1 and any(mask.strides[dim] != 0 for mask in attention.masks.values()):
            break
        count *= size
    return count


def _keys_without_masks(
    values: ExpressionEmitter, masks: Iterable[Strided], at: Locate, queries: Span, keys: Span
) -> Value:
    builder = values.builder
    lanes = builder.target.lanes(F32.bits)
    count = builder.variable(builder.integer(0))
    is_changed = builder.variable(builder.constant(BOOL, False))
    with builder.repeat(lambda: ~is_changed.value & (count.value < keys[1])):
        strip = keys[0] + count.value, keys[1] - count.value
        for mask in masks:
            # Without its sign, since a mask that is made by a multiplication has zeros of both.
            is_changed.value |= builder.any((_differences(values, mask, at, queries, strip, 0) << 1).ne(0))
        count.value += builder.select(is_changed.value, builder.integer(0), lanes)
    return builder.min(count.value, keys[1])


def _keys_until_hidden(values: ExpressionEmitter, bias: Strided, at: Locate, queries: Span, keys: Span) -> Value:
    builder = values.builder
    lanes = builder.target.lanes(F32.bits)
    count = builder.variable(keys[1])
    is_seen = builder.variable(builder.constant(BOOL, False))
    with builder.repeat(lambda: ~is_seen.value & (count.value > 0)):
        before = (count.value - 1) & -lanes
        strip = keys[0] + before, count.value - before
        is_seen.value = builder.any(_differences(values, bias, at, queries, strip, -math.inf).ne(0))
        count.value = builder.select(is_seen.value, count.value, before)
    return count.value


def _differences(
    values: ExpressionEmitter, mask: Strided, at: Locate, queries: Span, keys: Span, usual: float
) -> Value:
    """For the first vector of keys, the bits in which any query's entry differs from the usual one."""
    builder = values.builder
    vector = F32.times(builder.target.lanes(F32.bits))
    present = builder.first_lanes(keys[1], vector.lanes)
    bits = builder.variable(builder.constant(I32.times(vector.lanes), 0))
    with builder.loop(0, 1 if mask.strides[-2] == 0 else queries[1]) as row:
        entries = builder.load(vector, at(mask, queries[0] + row, keys[0]), present)
        bits.value |= entries.bitcast(I32) ^ entries.like(usual).bitcast(I32)
    return builder.select(present, bits.value, 0)
