"""AVX-512 instructions on float32, at any lane count."""

import functools
from collections.abc import Callable, Sequence

from fusewright.llvm.ssa import F32, I16, I32, Value

_LANES = 16
_CURRENT_ROUNDING = 4


def applies(x: Value) -> bool:
    return x.builder.target.has_avx512 and x.type.bits == 32


def by_register(function: Callable[..., Value], *operands: Value) -> Value:
    """Applies a function of whole registers to values of any lane count.

    Narrow vectors and scalars fill a register too, so that every lane count gives the same answers.
    """
    builder = operands[0].builder
    lanes = operands[0].type.lanes
    if lanes == _LANES:
        return function(*operands)
    if lanes == 1:
        return function(*(operand.splat(_LANES) for operand in operands)).lane(0)
    if lanes < _LANES:
        repeated = [lane % lanes for lane in range(_LANES)]
        return function(*(operand.shuffle(repeated) for operand in operands)).shuffle(range(lanes))
    registers = [range(start, start + _LANES) for start in range(0, lanes, _LANES)]
    return builder.concatenate([function(*(x.shuffle(part) for x in operands)) for part in registers])


def _instruction(name: str, *operands: Value, control: int | None = None, mask: Value | None = None) -> Value:
    """Lanes outside the mask are zero."""
    builder = operands[0].builder
    type = F32.times(_LANES)
    controls = [] if control is None else [builder.constant(I32, control)]
    zeros = builder.constant(type, 0)
    rounding = builder.constant(I32, _CURRENT_ROUNDING)

    def call(own_mask: Value, *registers: Value) -> Value:
        callee = f"llvm.x86.avx512.mask.{name}.ps.512"
        return builder.call(callee, type, *registers, *controls, zeros, own_mask, rounding)

    if mask is None:
        return by_register(functools.partial(call, builder.constant(I16, -1)), *operands)
    return by_register(lambda lanes, *registers: call(lanes.bitcast(I16), *registers), mask, *operands)


def scale(x: Value, exponent: Value, mask: Value | None = None) -> Value:
    """x * 2^floor(exponent), with overflow and gradual underflow. Outside the mask it is 0, and takes no time."""
    return _instruction("scalef", x, exponent, mask=mask)


def exponent(x: Value) -> Value:
    """floor(log2(|x|)), subnormals included; infinite for zero and infinity."""
    return _instruction("getexp", x)


def mantissa(x: Value) -> Value:
    """The mantissa of x, in [1, 2). It is 1 for zero and infinity, and NaN for a negative number."""
    return _instruction("getmant", x, control=0b1100)


def limit_magnitude(x: Value, limit: float) -> Value:
    """Clamps to [-limit, limit]. A quiet NaN becomes one of the two."""
    return _instruction("range", x, x.like(limit), control=0b0010)


def past_nearest(x: Value, fraction_bits: int) -> Value:
    """x minus the nearest multiple of 2^-fraction_bits."""
    return _instruction("reduce", x, control=fraction_bits << 4 | 0b1000)


def look_up(table: Sequence[float], index: Value) -> Value:
    """Picks from 16 or 32 constants by the index's low bits."""
    builder = index.builder
    type = F32.times(_LANES)
    low = builder.vector(F32, table[:_LANES])
    if len(table) == _LANES:
        return by_register(lambda i: builder.call("llvm.x86.avx512.permvar.sf.512", type, low, i), index)
    high = builder.vector(F32, table[_LANES:])
    return by_register(lambda i: builder.call("llvm.x86.avx512.vpermi2var.ps.512", type, low, i, high), index)
