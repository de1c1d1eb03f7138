"""Circular functions and their inverses."""

import math

from fusewright.cpu.math import coefficients
from fusewright.cpu.math.floats import (
    absolute,
    bits_of,
    copysign,
    flip_sign,
    is_single,
    nearest_multiple,
    normal_square,
    odd_polynomial,
    polynomial,
)
from fusewright.cpu.math.lanewise import libm, patched
from fusewright.llvm.ssa import F64, Type, Value


def _reduce(x: Value) -> tuple[Value, Value, Value]:
    """sin(r), cos(r) and the low bits of q, for |x| = q pi / 2 + r."""
    r = absolute(x)
    terms = coefficients.HALF_PI[x.type.bits]
    if not x.builder.target.has_fma:
        # Every product must be exact.
        r = r.to(F64)
        terms = coefficients.HALF_PI_SHORT
    multiple, quadrant = nearest_multiple(r, 2 / math.pi)
    for term in terms:
        r = x.builder.fma(multiple, -term, r)
    r = r.to(x.type)
    square = normal_square(r)
    sine = odd_polynomial(r, square, coefficients.SIN[x.type.bits])
    cosine = polynomial(square, (1, *coefficients.COS[x.type.bits]))
    return sine, cosine, quadrant.to(Type("int", x.type.bits))


def _or_libm_if_huge(name: str, x: Value, result: Value) -> Value:
    limit = 2.0**40 if x.builder.target.has_fma and not is_single(x) else 2.0**20
    return patched(result, absolute(x) > limit, lambda: libm(name, x))


def _is_odd(quadrant: Value) -> Value:
    return (quadrant & 1).ne(0)


def sin(x: Value) -> Value:
    sine, cosine, quadrant = _reduce(x)
    sign = (quadrant << (x.type.bits - 2)) ^ bits_of(x)
    return _or_libm_if_huge("sin", x, flip_sign(x.builder.select(_is_odd(quadrant), cosine, sine), sign))


def cos(x: Value) -> Value:
    sine, cosine, quadrant = _reduce(x)
    sign = (quadrant + 1) << (x.type.bits - 2)
    return _or_libm_if_huge("cos", x, flip_sign(x.builder.select(_is_odd(quadrant), sine, cosine), sign))


def tan(x: Value) -> Value:
    sine, cosine, quadrant = _reduce(x)
    select = x.builder.select
    odd = _is_odd(quadrant)
    sign = (quadrant << (x.type.bits - 1)) ^ bits_of(x)
    return _or_libm_if_huge("tan", x, flip_sign(select(odd, cosine, sine) / select(odd, sine, cosine), sign))


def _right_angles_minus(count: int, angle: Value) -> Value:
    high, low, _ = coefficients.HALF_PI[angle.type.bits]
    return count * high - (angle - count * low)


def _small_arcsine(x: Value) -> tuple[Value, Value]:
    """Whether |x| > 1/2, and then acos(|x|), else asin(|x|)."""
    builder = x.builder
    magnitude = absolute(x)
    steep = magnitude > 0.5
    square = builder.select(steep, builder.fma(magnitude, -0.5, 0.5), normal_square(x))
    sine = builder.select(steep, builder.intrinsic("sqrt", square), magnitude)
    angle = odd_polynomial(sine, square, coefficients.ASIN[x.type.bits])
    return steep, builder.select(steep, angle + angle, angle)


def asin(x: Value) -> Value:
    steep, angle = _small_arcsine(x)
    return copysign(x.builder.select(steep, _right_angles_minus(1, angle), angle), x)


def acos(x: Value) -> Value:
    steep, angle = _small_arcsine(x)
    near_ends = x.builder.select(x < 0, _right_angles_minus(2, angle), angle)
    return x.builder.select(steep, near_ends, _right_angles_minus(1, copysign(angle, x)))


def _first_quadrant_angle(slope: Value, steep: Value) -> Value:
    """atan(slope) for a slope in [0, 1], measured from the vertical where `steep`."""
    angle = odd_polynomial(slope, normal_square(slope), coefficients.ATAN[slope.type.bits])
    return slope.builder.select(steep, _right_angles_minus(1, angle), angle)


def atan(x: Value) -> Value:
    magnitude = absolute(x)
    steep = magnitude > 1
    return copysign(_first_quadrant_angle(x.builder.select(steep, 1 / magnitude, magnitude), steep), x)


def atan2(y: Value, x: Value) -> Value:
    select = x.builder.select
    rise = absolute(y)
    run = absolute(x)
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    slope = select(rise.eq(run), select(rise.eq(0), rise, 1), slope)  # two zeros or two infinities
    angle = _first_quadrant_angle(slope, steep)
    return copysign(select(bits_of(x) < 0, _right_angles_minus(2, angle), angle), y)
