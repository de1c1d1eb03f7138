"""Finds how much of a tile of scores its masks leave alone, and how much they hide.

Most tiles of a model's mask are all zeros or all `-inf`, and reading one is far cheaper than applying it.
"""

import math
from collections.abc import Callable, Iterable

from fusewright.cpu.attention.heads import Span
from fusewright.cpu.expressions import ExpressionEmitter
from fusewright.ir.buffer import Strided
from fusewright.llvm.ssa import BOOL, F32, I32, Value

# The address of a row and column of a view, in the current head.
Locate = Callable[[Strided, Value, Value], Value]


def keys_without_masks(
    values: ExpressionEmitter, masks: Iterable[Strided], at: Locate, queries: Span, keys: Span
) -> Value:
    """A number of first keys for which every entry of the masks is 0."""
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


def keys_until_hidden(values: ExpressionEmitter, bias: Strided, at: Locate, queries: Span, keys: Span) -> Value:
    """A number of first keys after which every entry of the bias is `-inf`. There must be a key."""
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
