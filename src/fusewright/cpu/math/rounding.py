"""Rounding to whole numbers, and the float remainder."""

import math

from fusewright.cpu.math.floats import absolute, bits_of, copysign, exponent_bias, from_bits, mantissa_bits
from fusewright.cpu.math.lanewise import libm, patched
from fusewright.llvm.ssa import Value


def _has_instruction(x: Value) -> bool:
    """Whether the target rounds in one instruction. Without one, LLVM would call libm for each lane."""
    return not x.builder.target.is_x86 or "sse4.1" in x.builder.target.features


def round_to_even(x: Value) -> Value:
    if _has_instruction(x):
        return x.builder.intrinsic("roundeven", x)
    magnitude = absolute(x)
    whole = 2.0 ** mantissa_bits(x)
    return x.builder.select(magnitude < whole, copysign((magnitude + whole) - whole, x), x)


def floor(x: Value) -> Value:
    if _has_instruction(x):
        return x.builder.intrinsic("floor", x)
    nearest = round_to_even(x)
    return x.builder.select(nearest > x, nearest - 1, nearest)


def ceil(x: Value) -> Value:
    return x.builder.intrinsic("ceil", x) if _has_instruction(x) else -floor(-x)


def trunc(x: Value) -> Value:
    return x.builder.intrinsic("trunc", x) if _has_instruction(x) else copysign(floor(absolute(x)), x)


def fmod(x: Value, y: Value) -> Value:
    builder = x.builder
    if not builder.target.has_fma:
        return libm("fmod", x, y)
    dividend = absolute(x)
    divisor = absolute(y)
    quotient = trunc(dividend / divisor)
    is_short = (quotient < 2.0 ** mantissa_bits(x)) & (divisor < math.inf)
    remainder = patched(_remainder(dividend, divisor, quotient), ~is_short, lambda: _long_division(dividend, divisor))
    return copysign(remainder, x)


def _remainder(dividend: Value, divisor: Value, quotient: Value) -> Value:
    """What is left of the dividend, given the truncated float quotient.

    While it fits the mantissa, a rounded quotient is right or one too large, and the remainder is exact.
    """
    remainder = dividend.builder.fma(-quotient, divisor, dividend)
    return dividend.builder.select(remainder < 0, remainder + divisor, remainder)


def _long_division(dividend: Value, divisor: Value) -> Value:
    """Takes off the divisor times ever smaller powers of two, so that each quotient fits the mantissa."""
    builder = dividend.builder
    width = mantissa_bits(dividend)
    is_plain = (dividend < math.inf) & (divisor < math.inf) & (divisor >= 2.0 ** (1 - exponent_bias(divisor)))
    unit = bits_of(builder.select(is_plain, divisor, 1))
    left = builder.variable(builder.select(is_plain, dividend, 0))
    step = builder.variable(unit)
    with builder.repeat(lambda: builder.any(step.value > unit)):
        # The bits of positive floats are in the same order as their values.
        exponent = (bits_of(left.value) >> width) - (width - 2)
        step.value = builder.max((exponent << width) | (unit & (1 << width) - 1), unit)
        multiple = from_bits(step.value)
        left.value = _remainder(left.value, multiple, trunc(left.value / multiple))
    return patched(left.value, ~is_plain, lambda: libm("fmod", dividend, divisor))
