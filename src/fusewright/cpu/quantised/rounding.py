"""Rounds groups of 64 floats to records, as `round_activations` in `quantisation/reference.py` does.

A group is four vectors, one for each byte of its 16 words. Finding its scale is a long chain of instructions that wait
for each other, so several groups go through that side by side.
"""

import operator
from collections.abc import Callable, Sequence

from fusewright.ir.routines.quantised import (
    GROUP,
    NORM_BEFORE_ROUNDING,
    PAIR_BEFORE_ROUNDING,
    QUARTER_SUMS_WORD,
    RECORD_WORDS,
    SCALE_WORD,
    SMALLEST_PAIR,
    STEPS,
    SUM_WORD,
    WORD_BYTES,
)
from fusewright.llvm.ssa import F32, I16, I32, I64, U32, Value
from fusewright.llvm.target import Target

# Adding this to a small float rounds it, and leaves the integer in its low 16 bits.
_ROUNDER = 1.5 * 2**23
_HALF = STEPS // 2


def groups_at_once(target: Target) -> int:
    return 6 if target.registers * target.vector_bits >= 8 * GROUP * F32.bits else 3


def round_row(source: Value, records: Value, length: int) -> None:
    builder = source.builder
    groups = length // GROUP

    def round_from(first: Value, count: int) -> None:
        numbers = [first + at for at in range(count)]
        round_groups([(source.advance(F32, at * GROUP), records.advance(F32, at * RECORD_WORDS)) for at in numbers])

    iterations = -(-groups // groups_at_once(builder.target))
    count = -(-groups // iterations)
    with builder.loop(0, iterations) as iteration:
        # The last iteration may repeat a few groups.
        round_from(builder.min(iteration * count, groups - count), count)


def round_groups(places: Sequence[tuple[Value, Value]]) -> None:
    """Rounds several groups side by side. Each place is the address of 64 floats, and that of their record."""
    builder = places[0][0].builder
    groups = [
        _rotate([builder.load(F32.times(STEPS), source.advance(F32, byte * STEPS)) for byte in range(WORD_BYTES)])
        for source, _ in places
    ]
    largest = _reduce_runs(_side_by_side(list(map(_pair_sizes, groups))), STEPS, builder.max).bitcast(F32)
    divisor = builder.max(SMALLEST_PAIR, largest)
    reciprocal = 1 / divisor
    units = [[each * reciprocal.lane(at) for each in group] for at, group in enumerate(groups)]
    squares = [builder.fma(a, a, b * b) for unit in units for a, b in (unit[:2], unit[2:])]
    by_quarter = _reduce_runs(_side_by_side(squares), _HALF, operator.add)
    norm = builder.intrinsic("sqrt", _reduce_runs(by_quarter, 4, builder.max))
    stretch = builder.min(PAIR_BEFORE_ROUNDING, NORM_BEFORE_ROUNDING / norm)
    scale = builder.select(largest.eq(0), largest, divisor / stretch)

    pair_sums = []
    for at, (unit, (_, record)) in enumerate(zip(units, places, strict=True)):
        codes = [builder.fma(each, stretch.lane(at), _ROUNDER).bitcast(I32) for each in unit]
        builder.store((codes[0] & 0xFF) | (codes[1] & 0xFF) << 8 | (codes[2] & 0xFF) << 16 | codes[3] << 24, record)
        pair_sums.append(((codes[0] + codes[1]) & 0xFFFF) | (codes[2] + codes[3]) << 16)
    quarters = (-_reduce_runs(_side_by_side(pair_sums), _HALF, _add_halves).bitcast(I16)).bitcast(I32)
    total = _reduce_runs((quarters << 16 >> 16) + (quarters >> 16), 2, operator.add)
    for at, (_, record) in enumerate(places):
        builder.store(quarters.bitcast(I64).lane(at), record.advance(I32, QUARTER_SUMS_WORD))
        builder.store(total.lane(at), record.advance(I32, SUM_WORD))
        builder.store(scale.lane(at), record.advance(I32, SCALE_WORD))


def _pair_sizes(group: list[Value]) -> Value:
    """The size of the larger pair in each word. As integers, a NaN is above all else, so the scale cannot lose it."""
    builder = group[0].builder
    sizes = [builder.intrinsic("fabs", each) for each in group]
    return builder.max((sizes[0] + sizes[1]).bitcast(U32), (sizes[2] + sizes[3]).bitcast(U32))


def _rotate(x: list[Value]) -> list[Value]:
    """The fast Hadamard transform: sums and differences between the vectors, and then between their lanes."""
    builder = x[0].builder
    x = [x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]]
    x = [x[0] + x[2], x[1] + x[3], x[0] - x[2], x[1] - x[3]]
    for distance in (1, 2, 4, 8):
        signs = builder.vector(F32, [-1 if lane & distance else 1 for lane in range(STEPS)])
        x = [builder.fma(each, signs, each.shuffle([lane ^ distance for lane in range(STEPS)])) for each in x]
    return x


def _side_by_side(vectors: list[Value]) -> Value:
    """Concatenates vectors, and repeats the last until their count is a power of two."""
    spare = (1 << (len(vectors) - 1).bit_length()) - len(vectors)
    return vectors[0].builder.concatenate(vectors + vectors[-1:] * spare)


def _add_halves(first: Value, second: Value) -> Value:
    return (first.bitcast(I16) + second.bitcast(I16)).bitcast(I32)


def _reduce_runs(vector: Value, run: int, combine: Callable[[Value, Value], Value]) -> Value:
    """One lane for each `run` neighbouring ones."""
    while run > 1:
        run //= 2
        halves = ([at for at in range(vector.type.lanes) if at // run % 2 == half] for half in (0, 1))
        vector = combine(*map(vector.shuffle, halves))
    return vector
