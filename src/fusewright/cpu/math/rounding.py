"""Rounding to whole numbers, and the float remainder."""

import math

from fusewright.cpu.math.floats import absolute, copysign, mantissa_bits
from fusewright.cpu.math.lanewise import libm, patched
from fusewright.llvm.ssa import Value


def _has_instruction(x: Value) -> bool:
    """Without one, LLVM would call libm for each lane."""
    return not x.builder.target.is_x86 or "sse4.1" in x.builder.target.features


def round_to_even(x: Value) -> Value:
    if _has_instruction(x):
        return x.builder.intrinsic("roundeven", x)
    magnitude, whole = absolute(x), 2.0 ** mantissa_bits(x)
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
    dividend, divisor = absolute(x), absolute(y)
    # While it fits the mantissa, the quotient is right or one too large, and the remainder is exact.
    quotient = trunc(dividend / divisor)
    remainder = builder.fma(-quotient, divisor, dividend)
    remainder = builder.select(remainder < 0, remainder + divisor, remainder)
    exact = (quotient < 2.0 ** mantissa_bits(x)) & (divisor < math.inf)
    return patched(copysign(remainder, x), ~exact, lambda: libm("fmod", x, y))
