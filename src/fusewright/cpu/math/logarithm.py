"""Logarithms, all from x = 2^e m with m near 1, and the power function."""

import math
from collections.abc import Sequence

from fusewright.cpu.math import avx512, coefficients
from fusewright.cpu.math.exponential import LN2, exp
from fusewright.cpu.math.floats import (
    absolute,
    bits_of,
    copysign,
    exponent_bias,
    from_bits,
    is_single,
    mantissa_bits,
    nearest_multiple,
    polynomial,
)
from fusewright.cpu.math.lanewise import libm
from fusewright.cpu.math.rounding import round_to_even
from fusewright.llvm.ssa import F32, F64, I32, Value


def _split(x: Value) -> tuple[Value, Value, Value]:
    """e, f and a small tail with log(x) = e ln(2) + f + tail, for a positive finite x."""
    builder = x.builder
    width = mantissa_bits(x)
    subnormal = x < 2.0 ** (1 - exponent_bias(x))
    bits = bits_of(builder.select(subnormal, x * 2.0**width, x))
    exponent = (bits - bits_of(x.like(math.sqrt(0.5)))) >> width
    f = from_bits(bits - (exponent << width)) - 1
    e = exponent.to(I32).to(x.type) - builder.select(subnormal, x.like(width), 0)
    if is_single(x):
        return e, f, f * f * polynomial(f, coefficients.LOG[32])
    # log1p(f) = 2 atanh(s), and 2 s = f - s f.
    s = f / (f + 2)
    return e, f, s * builder.fma(s * s, polynomial(s * s, [2 * c for c in coefficients.ATANH[64]]), -f)


def _with_special_values(x: Value, result: Value) -> Value:
    builder = x.builder
    not_positive = builder.select(x.eq(0), x.like(-math.inf), math.nan)
    return builder.select(x > 0, builder.select(x < math.inf, result, x), not_positive)


def _log_by_table(x: Value) -> Value:
    """The logarithm by AVX-512's table look-ups.

    Special values need no care: they come out of the exponent and mantissa instructions.
    """
    builder = x.builder
    mantissa = avx512.mantissa(x)
    steps = len(coefficients.LOG_TABLE) - 1
    _, index = nearest_multiple(mantissa, steps, offset=-steps)
    r = builder.fma(mantissa, avx512.look_up(coefficients.LOG_RECIPROCALS, index), -1)
    coarse = builder.fma(avx512.exponent(x), LN2, avx512.look_up(coefficients.LOG_TABLE, index))
    return builder.fma(r, polynomial(r, coefficients.LOG_STEP[32]), coarse)


def log(x: Value) -> Value:
    if avx512.applies(x):
        return _log_by_table(x)
    e, f, tail = _split(x)
    high, low = coefficients.LN2[x.type.bits]
    return _with_special_values(x, x.builder.fma(e, high, f + x.builder.fma(e, low, tail)))


def _log_in_base(x: Value, of_two: Sequence[float], of_e: Sequence[float]) -> Value:
    """The logarithm in another base, given those of 2 and of e in it.

    The constants come as a high and a low term, so that powers of the base give whole numbers.
    """
    fma = x.builder.fma
    e, f, tail = _split(x)
    small = fma(tail, of_e[0], f * of_e[1])
    if of_two[1]:
        small = fma(e, of_two[1], small)
    return _with_special_values(x, fma(e, of_two[0], fma(f, of_e[0], small)))


def log2(x: Value) -> Value:
    return _log_in_base(x, (1, 0), coefficients.LOG2_E[x.type.bits])


def log10(x: Value) -> Value:
    return _log_in_base(x, coefficients.LOG10_2[x.type.bits], coefficients.LOG10_E[x.type.bits])


def log1p(x: Value) -> Value:
    builder = x.builder
    total = x + 1
    rough = log(total)
    corrected = rough + (x - (total - 1)) / total  # by what the sum rounded away
    return builder.select(total.eq(1), x, builder.select(absolute(rough) < math.inf, corrected, rough))


def power(x: Value, y: Value) -> Value:
    if not is_single(x):
        return libm("pow", x, y)
    builder = x.builder
    base = absolute(x)
    # The exponential magnifies the logarithm's error, so both are taken in float64.
    result = exp(y.to(F64) * log(base.to(F64))).to(F32)
    result = builder.select(y.eq(0) | x.eq(1) | (base.eq(1) & y.eq(y)), 1, result)
    whole = round_to_even(y).eq(y)
    even = round_to_even(y * 0.5).eq(y * 0.5)
    result = builder.select(whole & ~even, copysign(result, x), result)
    return builder.select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
