"""erf. Every form reaches exactly 1, so that GELU of a very negative number is zero."""

from fusewright.cpu.math import avx512, coefficients
from fusewright.cpu.math.exponential import moderate_expm1
from fusewright.cpu.math.floats import (
    absolute,
    at_most,
    clamp,
    copysign,
    is_single,
    nearest_multiple,
    normal_square,
    polynomial,
)
from fusewright.llvm.ssa import Value

_PIECE_BITS = 3


def _erf_by_pieces(x: Value) -> Value:
    step = 2.0**-_PIECE_BITS
    magnitude = at_most(absolute(x), (len(coefficients.ERF_PIECES[0]) - 1) * step)
    _, index = nearest_multiple(magnitude, 1, step)
    piece = [avx512.look_up(row, index) for row in coefficients.ERF_PIECES]
    return copysign(polynomial(avx512.past_nearest(magnitude, _PIECE_BITS), piece), x)


def _erf_as_sine(x: Value) -> Value:
    """The sine of an angle whose tangent is a polynomial, which need be accurate only while it is small."""
    x = clamp(x, -5, 5)
    tangent = x.builder.fma(x, polynomial(normal_square(x), coefficients.ERF_TANGENT[32]), x)
    return tangent / x.builder.intrinsic("sqrt", x.builder.fma(tangent, tangent, 1))


def _erf_by_expm1(x: Value) -> Value:
    magnitude = at_most(absolute(x), 6)
    decay = x.builder.fma(magnitude, polynomial(magnitude, coefficients.ERF_EXPONENT[64]), magnitude)
    return copysign(moderate_expm1(-decay), x)


def erf(x: Value) -> Value:
    if avx512.applies(x):
        return _erf_by_pieces(x)
    return _erf_as_sine(x) if is_single(x) else _erf_by_expm1(x)
