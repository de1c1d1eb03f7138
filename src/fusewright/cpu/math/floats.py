"""The parts of a float, and polynomials."""

from collections.abc import Sequence

from fusewright.cpu.values import Operand, Type, Value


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


def copysign(magnitude: Operand, sign: Value) -> Value:
    return sign.builder.intrinsic("copysign", magnitude, sign)


def polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """Horner's rule; the constant term comes first."""
    total = x.builder.unify(x, coefficients[-1])[1]
    for coefficient in reversed(coefficients[:-1]):
        total = x.builder.fma(total, x, coefficient)
    return total
