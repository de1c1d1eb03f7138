"""Emits a stable sort of pairs of a key and a position, by one digit of the keys at a time, the lowest first.

Keys are counted from the least, and bits that all share are skipped. So small integers take one or two passes.
"""

from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import BOOL, I64, U64, Value

PAIR = I64.times(2)
# The places that one pass writes to must all stay in cache.
_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS


def sort_by_radix(builder: Builder, pairs: Value, spare: Value, length: Value) -> Value:
    """Sorts at least one pair, using as much `spare` memory. Gives whichever of the two holds the result."""

    def key(memory: Value, at: Value | int) -> Value:
        return builder.load(I64, memory.advance(I64, at * 2))

    first = key(pairs, 0)
    least, greatest, differing = map(builder.variable, (first, first, builder.integer(0)))
    with builder.loop(0, length) as at:
        least.value = builder.min(least.value, key(pairs, at))
        greatest.value = builder.max(greatest.value, key(pairs, at))
        differing.value = differing.value | (key(pairs, at) ^ first)
    zero_is_allowed = builder.constant(BOOL, False)
    lowest_bit = builder.call("llvm.cttz.i64", I64, differing.value, zero_is_allowed)
    bits = 64 - builder.call("llvm.ctlz.i64", I64, greatest.value - least.value, zero_is_allowed)

    source, target = builder.variable(pairs), builder.variable(spare)
    places = builder.stack(I64, _DIGITS)
    with builder.loop(lowest_bit, bits, _DIGIT_BITS) as shift:

        def take_place(key: Value) -> Value:
            """Counts a key under its digit, and gives the count before."""
            digit = ((key - least.value).to(U64) >> shift.to(U64)).to(I64) & (_DIGITS - 1)
            counter = places.advance(I64, digit)
            place = builder.load(I64, counter)
            builder.store(place + 1, counter)
            return place

        with builder.loop(0, _DIGITS) as digit:
            builder.store(builder.integer(0), places.advance(I64, digit))
        with builder.loop(0, length) as at:
            take_place(key(source.value, at))
        total = builder.variable(builder.integer(0))
        with builder.loop(0, _DIGITS) as digit:
            count = builder.load(I64, places.advance(I64, digit))
            builder.store(total.value, places.advance(I64, digit))
            total.value = total.value + count
        with builder.loop(0, length) as at:
            pair = builder.load(PAIR, source.value.advance(I64, at * 2))
            builder.store(pair, target.value.advance(I64, take_place(key(source.value, at)) * 2))
        source.value, target.value = target.value, source.value
    return source.value
