"""The parts of a float, and polynomials."""

from collections.abc import Sequence

from fusewright.llvm.ssa import Type, Value, ValueOrNumber


def is_single(x: Value) -> bool:
    return x.type.bits == 32


def mantissa_bits(x: Value) -> int:
    return 23 if is_single(x) else 52


def exponent_bias(x: Value) -> int:
    return 127 if is_single(x) else 1023


def bits_of(x: Value) -> Value:
    return x.bitcast(Type("int", x.type.bits))


def from_bits(bits: Value) -> Value:
    return bits.bitcast(Type("float", bits.type.bits))


def absolute(x: Value) -> Value:
    return x.builder.intrinsic("fabs", x)


def copysign(magnitude: ValueOrNumber, sign: Value) -> Value:
    return sign.builder.intrinsic("copysign", magnitude, sign)


def polynomial(x: Value, coefficients: Sequence[ValueOrNumber]) -> Value:
    """Horner's rule; the constant term comes first."""
    total = x.builder.unify(x, coefficients[-1])[1]
    for coefficient in reversed(coefficients[:-1]):
        total = x.builder.fma(total, x, coefficient)
    return total


def normal_square(x: Value) -> Value:
    """x^2, plus a trifle that keeps it from being subnormal. Intel CPUs take a hundred cycles to make one."""
    return x.builder.fma(x, x, 2.0 ** (-3 * mantissa_bits(x)))


def odd_polynomial(x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    """x + x^3 P(x^2), with no x^3 by itself that could be subnormal."""
    return x.builder.fma(x, square * polynomial(square, coefficients), x)


def clamp(x: Value, low: float, high: float) -> Value:
    """Limits x to [low, high]. A NaN stays NaN."""
    return at_most(at_least(x, low), high)


def at_least(x: Value, low: float) -> Value:
    """The larger of x and `low`. A NaN stays NaN."""
    return x.builder.max(low, x) if x.builder.target.is_x86 else x.builder.intrinsic("maximum", x, low)


def at_most(x: Value, high: float) -> Value:
    """The smaller of x and `high`. A NaN stays NaN."""
    return x.builder.min(high, x) if x.builder.target.is_x86 else x.builder.intrinsic("minimum", x, high)


def nearest_multiple(x: Value, factor: float, step: float = 1, offset: int = 0) -> tuple[Value, Value]:
    """x * factor rounded to a multiple of the power of two `step`, by adding a number whose ULP that is.

    Also gives an integer whose low bits count the steps, plus `offset`.
    """
    shifter = (1.5 * 2.0 ** mantissa_bits(x) + offset) * step
    shifted = x + shifter if factor == 1 else x.builder.fma(x, factor, shifter)
    return shifted - shifter, bits_of(shifted)


def power_of_two(biased_exponent: Value) -> Value:
    """The float whose exponent field is the low bits of this integer. The other bits are ignored."""
    return from_bits(biased_exponent << (23 if biased_exponent.type.bits == 32 else 52))


def flip_sign(x: Value, bits: Value) -> Value:
    """Negates the lanes in which the top bit of `bits` is set."""
    return from_bits(bits_of(x) ^ (bits & 1 << (x.type.bits - 1)))
