"""Integer operations that LLVM leaves undefined, or scalar, for some operands."""

from fusewright.cpu.math.lanewise import each_lane, patched
from fusewright.llvm.ssa import F32, F64, I32, Type, Value


def _is_signed(x: Value) -> bool:
    return x.type.kind == "int"


def _unsigned(x: Value) -> Value:
    return x.to(Type("uint", x.type.bits))


def absolute(x: Value) -> Value:
    return x.builder.max(x, -x) if _is_signed(x) else x


def shift_left(x: Value, count: Value) -> Value:
    return x.builder.select(_unsigned(count) < x.type.bits, x << (count & (x.type.bits - 1)), 0)


def shift_right(x: Value, count: Value) -> Value:
    if _is_signed(x):
        return x >> x.builder.min(_unsigned(count), x.type.bits - 1)
    return x.builder.select(count < x.type.bits, x >> (count & (x.type.bits - 1)), 0)


def _safe_quotient(x: Value, y: Value) -> Value:
    """Division by neither 0 nor -1. A float quotient truncates right if the dividend fits its mantissa."""
    element = x.type.element
    if x.type.lanes == 1:
        return x // y
    if element.bits <= 16:
        return (x.to(F32) / y.to(F32)).to(I32).to(element)
    if element.bits == 64 and x.builder.target.is_x86 and not x.builder.target.has_avx512:
        return each_lane(Value.__floordiv__, x, y)
    quotient = (x.to(F64) / y.to(F64)).to(element)
    if element.bits == 32:
        return quotient
    return patched(quotient, _unsigned(absolute(x)) >= 2**52, lambda: each_lane(Value.__floordiv__, x, y))


def divide(x: Value, y: Value) -> Value:
    """The quotient, truncated. A zero divisor counts as one, and the most negative number over -1 wraps."""
    builder = x.builder
    if not y.name.startswith("%") and y.name not in (y.like(0).name, y.like(-1).name) and y.name[0] != "<":
        return x // y  # LLVM multiplies instead
    if not _is_signed(x):
        return _safe_quotient(x, builder.max(y, 1))
    negates = y.eq(-1)
    return _safe_quotient(builder.select(negates, -x, x), builder.select(negates | y.eq(0), 1, y))


def remainder(x: Value, y: Value) -> Value:
    return x - divide(x, y) * y


def power(base: Value, exponent: Value) -> Value:
    """Raises integers to a power, by repeated squaring.

    A negative exponent gives the true result truncated, which is zero unless the base is 1 or -1.
    """
    builder = base.builder
    result = builder.variable(base.like(1))
    square = builder.variable(base)
    remaining = builder.variable(_unsigned(builder.select(exponent < 0, exponent & 1, exponent)))
    with builder.repeat(lambda: builder.any(remaining.value.ne(0))):
        result.value = builder.select((remaining.value & 1).ne(0), result.value * square.value, result.value)
        square.value = square.value * square.value
        remaining.value = remaining.value >> 1
    return builder.select((exponent < 0) & absolute(base).ne(1), 0, result.value)
