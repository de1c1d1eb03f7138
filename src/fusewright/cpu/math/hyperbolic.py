"""Hyperbolic functions and their inverses."""

import math

from fusewright.cpu.math import avx512, coefficients
from fusewright.cpu.math.exponential import LN2, moderate_expm1, scaled_exp
from fusewright.cpu.math.floats import (
    absolute,
    at_most,
    copysign,
    nearest_multiple,
    normal_square,
    odd_polynomial,
    polynomial,
)
from fusewright.cpu.math.logarithm import log1p
from fusewright.llvm.ssa import Value

_TANH_STEP = 19 / 64  # the table's last entry rounds to 1
_TANH_SATURATED = 20.0
_DWARFS_ONE = 2.0**60


def _tanh_by_table(magnitude: Value) -> Value:
    """The addition formula, with tanh(d) written as d / g so that there is one division."""
    fma = magnitude.builder.fma
    magnitude = at_most(magnitude, (len(coefficients.TANH_TABLE) - 1) * _TANH_STEP)
    steps, index = nearest_multiple(magnitude, 1 / _TANH_STEP)
    entry = avx512.look_up(coefficients.TANH_TABLE, index)
    d = fma(steps, -_TANH_STEP, magnitude)
    g = polynomial(normal_square(d), (1, *coefficients.TANH_STEP[32]))
    return fma(entry, g, d) / fma(entry, d, g)


def tanh(x: Value) -> Value:
    if avx512.applies(x):
        return copysign(_tanh_by_table(absolute(x)), x)
    growth = moderate_expm1(at_most(absolute(x), _TANH_SATURATED) * 2)
    return copysign(growth / (growth + 2), x)


def sinh(x: Value) -> Value:
    magnitude = absolute(x)
    half = scaled_exp(magnitude, -1)
    near_zero = odd_polynomial(magnitude, normal_square(x), coefficients.SINH[x.type.bits])
    return copysign(x.builder.select(magnitude < 1, near_zero, half - 0.25 / half), x)


def cosh(x: Value) -> Value:
    half = scaled_exp(absolute(x), -1)
    return half + 0.25 / half


def _log1p_or_log_twice(argument: Value, x: Value) -> Value:
    """log1p(argument), but log(2 x) where x is so large that the argument may have overflowed."""
    select = x.builder.select
    large = x > _DWARFS_ONE
    return log1p(select(large, x, argument)) + select(large, x.like(LN2), 0)


def asinh(x: Value) -> Value:
    magnitude = absolute(x)
    root = x.builder.intrinsic("sqrt", x.builder.fma(x, x, 1))
    argument = x.builder.fma(magnitude, magnitude / (root + 1), magnitude)
    return copysign(_log1p_or_log_twice(argument, magnitude), x)


def acosh(x: Value) -> Value:
    excess = x - 1
    argument = excess + x.builder.intrinsic("sqrt", x.builder.fma(excess, excess, excess + excess))
    return x.builder.select(x < 1, math.nan, _log1p_or_log_twice(argument, x))


def atanh(x: Value) -> Value:
    magnitude = absolute(x)
    return copysign(log1p((magnitude + magnitude) / (1 - magnitude)) * 0.5, x)
