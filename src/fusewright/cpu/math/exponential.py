"""exp and its close relatives, all from x = n ln(2) + r with r small."""

import math
from collections.abc import Mapping, Sequence

from fusewright.cpu.math import avx512, coefficients
from fusewright.cpu.math.floats import (
    absolute,
    at_least,
    clamp,
    exponent_bias,
    is_single,
    mantissa_bits,
    nearest_multiple,
    polynomial,
    power_of_two,
)
from fusewright.llvm.ssa import Value

LN2 = math.log(2)
_TABLE_STEP = 1 / len(coefficients.EXP_TABLE)


def _remainder(x: Value, n: Value, *, exact: bool = True) -> Value:
    """x - n ln(2). The inexact form saves an instruction and costs up to n / 30 ULP in float32."""
    if not exact and x.builder.target.has_fma:
        return x.builder.fma(n, -LN2, x)
    high, low = coefficients.LN2[x.type.bits]
    return x.builder.fma(n, -low, x.builder.fma(n, -high, x))


def _exp_near_zero(r: Value, slope: Mapping[int, Sequence[float]]) -> Value:
    return polynomial(r, (1, *slope[r.type.bits]))


def _expm1_near_zero(r: Value) -> Value:
    return r.builder.fma(r, r * polynomial(r, coefficients.EXPM1[r.type.bits]), r)


def _exponent_range(x: Value) -> tuple[int, int]:
    """Powers of two that are safely zero and infinity, even when halved."""
    return -exponent_bias(x) - mantissa_bits(x) - 2, exponent_bias(x) + 3


def _scaled_exp_near_zero(r: Value, slope: Mapping[int, Sequence[float]], exponent: int) -> Value:
    """exp(r) 2^exponent, for no more instructions than exp(r)."""
    return polynomial(r, [math.ldexp(each, exponent) for each in (1, *slope[r.type.bits])])


def _exp_in_two_steps(r: Value, above_lowest: Value, exponent: int = 0) -> Value:
    """exp(r) 2^(n + exponent), where n is so far above the lowest of `_exponent_range`.

    The whole power of two may not be a normal float, but its halves are. At the lowest they read as zero, so exp(-inf),
    which every masked softmax takes, needs no underflow. That is three times slower.
    """
    half = above_lowest >> 1
    lowest = _exponent_range(r)[0]
    scaled = _scaled_exp_near_zero(r, coefficients.EXP, lowest + 2 * exponent_bias(r) + exponent)
    return scaled * power_of_two(above_lowest - half) * power_of_two(half)


def _split_by_table(x: Value, *, is_moderate: bool = False) -> tuple[Value, Value, Value]:
    """n, t and r with exp(x) = 2^floor(n) t exp(r). If x `is_moderate`, r is inexact, and is anything for a huge x."""
    n, index = nearest_multiple(x, 1 / LN2, _TABLE_STEP)
    r = _remainder(x, n, exact=not is_moderate)
    if not is_moderate:
        # Where x is huge or NaN, n alone decides the result, provided that r stays small.
        r = avx512.limit_magnitude(r, _TABLE_STEP)
    return n, avx512.look_up(coefficients.EXP_TABLE, index), r


def _exp_by_table(x: Value, lowest: int | None = None) -> Value:
    """With `lowest`, it is `exp_nonpositive`."""
    n, entry, r = _split_by_table(x, is_moderate=lowest is not None)
    fraction = x.builder.fma(entry * r, polynomial(r, coefficients.EXP_STEP[32]), entry)
    return avx512.scale(fraction, n, None if lowest is None else ~(x < lowest * LN2))


def scaled_exp(x: Value, exponent: int) -> Value:
    """exp(x) 2^exponent for an exponent of 0 or -1, with no early overflow."""
    low, high = _exponent_range(x)
    x = clamp(x, low * LN2, high * LN2)
    n, above_lowest = nearest_multiple(x, 1 / LN2, offset=-low)
    return _exp_in_two_steps(_remainder(x, n), above_lowest, exponent)


def exp(x: Value) -> Value:
    return _exp_by_table(x) if avx512.applies(x) else scaled_exp(x, 0)


def exp_nonpositive(x: Value, lowest: int) -> Value:
    """A cheaper exp for x <= 0 or NaN, as in softmax, which is zero where it would be well below 2^lowest.

    Its relative error grows slowly as the result vanishes. It is as good for x a few units above 0.
    """
    if avx512.applies(x):
        return avx512.by_register(lambda register: _exp_by_table(register, lowest), x)
    # With this bias, any lower power of two reads as zero. The coefficients make up for the rest of the true one.
    bias = 1 - lowest
    x = at_least(x, -bias * LN2)
    n, biased = nearest_multiple(x, 1 / LN2, offset=bias)
    r = _remainder(x, n, exact=not is_single(x))
    return _scaled_exp_near_zero(r, coefficients.EXP_SHORT, exponent_bias(x) - bias) * power_of_two(biased)


def exp2(x: Value) -> Value:
    low, high = _exponent_range(x)
    x = clamp(x, low, high)
    n, above_lowest = nearest_multiple(x, 1, offset=-low)
    return _exp_in_two_steps((x - n) * LN2, above_lowest)


def moderate_expm1(x: Value) -> Value:
    """A cheaper expm1 for |x| <= 80, for functions that saturate: its error grows with x."""
    n, biased = nearest_multiple(x, 1 / LN2, offset=exponent_bias(x))
    scale = power_of_two(biased)
    return x.builder.fma(scale, _expm1_near_zero(_remainder(x, n, exact=not is_single(x))), scale - 1)


def expm1(x: Value) -> Value:
    builder = x.builder
    bounded = clamp(x, -40, (exponent_bias(x) + 1.25) * LN2)
    # Work at half scale, because the largest results have a power of two that overflows.
    n, biased = nearest_multiple(bounded, 1 / LN2, offset=exponent_bias(x) - 1)
    scale = power_of_two(biased)
    half = builder.fma(scale, _expm1_near_zero(_remainder(bounded, n)), scale - 0.5)
    return builder.select(absolute(x) < 2.0**-60, x, half + half)


def sigmoid(x: Value) -> Value:
    """1 / (1 + exp(-x)), which as in eager is zero once the exponential overflows."""
    if avx512.applies(x):
        n, entry, r = _split_by_table(-x)
        return 1 / x.builder.fma(avx512.scale(entry, n), _exp_near_zero(r, coefficients.EXP_STEP), 1)
    x = clamp(-x, -40, (exponent_bias(x) + 1) * LN2)  # up to where the power of two reads as infinity
    n, biased = nearest_multiple(x, 1 / LN2, offset=exponent_bias(x))
    return 1 / x.builder.fma(power_of_two(biased), _exp_near_zero(_remainder(x, n), coefficients.EXP), 1)
