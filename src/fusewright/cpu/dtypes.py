"""How each dtype is held in memory and in registers, and conversions between dtypes."""

import math

import torch

from fusewright.llvm.ssa import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Type, Value

_NATURAL = {
    torch.uint8: U8,
    torch.uint16: U16,
    torch.uint32: U32,
    torch.uint64: U64,
    torch.int8: I8,
    torch.int16: I16,
    torch.int32: I32,
    torch.int64: I64,
    torch.float32: F32,
    torch.float64: F64,
}
_MEMORY = _NATURAL | {torch.bool: U8, torch.float16: U16, torch.bfloat16: U16}
_REGISTER = _NATURAL | {torch.bool: BOOL, torch.float16: F32, torch.bfloat16: F32}

_FLOAT32_EXPONENT = 0x7F800000
_FLOAT16_EXPONENT = 0x7C00
_FLOAT16_SMALLEST_NORMAL = 2.0**-14
_FLOAT16_SMALLEST_SUBNORMAL = 2.0**-24
_FLOAT16_OVERFLOW = 65520.0
_FLOAT16_DROPPED_BITS = 13
_FLOAT16_REBIAS = (127 - 15) << 23


def memory_type(dtype: torch.dtype) -> Type:
    return _MEMORY[dtype]


def register_type(dtype: torch.dtype) -> Type:
    """The type that holds a dtype in registers. float16 and bfloat16 are held as the float32 of the same value."""
    return _REGISTER[dtype]


def from_memory(value: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.bool:
        return value.ne(0)
    if dtype == torch.bfloat16:
        return (value.to(U32) << 16).bitcast(F32)
    if dtype == torch.float16:
        return value.bitcast(F16).to(F32) if value.builder.target.converts_float16 else _decode_float16(value)
    return value


def widened(value: Value, dtype: torch.dtype, element: Type) -> Value:
    """Memory's value as a product's sums take it, which is exact."""
    return from_memory(value, dtype).to(element)


def to_memory(value: Value, dtype: torch.dtype) -> Value:
    """A register value as memory holds it. It must already be rounded to `dtype`."""
    if dtype == torch.bool:
        return value.to(U8)
    if dtype == torch.bfloat16:
        return (value.bitcast(U32) >> 16).to(U16)
    if dtype == torch.float16:
        return value.to(F16).bitcast(U16) if value.builder.target.converts_float16 else _encode_float16(value)
    return value


def cast(value: Value, source: torch.dtype, result: torch.dtype) -> Value:
    """`Tensor.to` on a register value."""
    if source == result:
        return value
    if result == torch.bool:
        return value.ne(0)
    if source.is_floating_point and not result.is_floating_point:
        return _truncate(value, register_type(result))
    # This rounds twice, through float32. Where eager does not, `Expr.to` has made both steps exact.
    value = value.to(register_type(result))
    if result == torch.bfloat16:
        return _round_to_bfloat16(value)
    if result == torch.float16:
        return _round_to_float16(value)
    return value


def _truncate(value: Value, result: Type) -> Value:
    """Converts a float to an integer. A narrow one is reached through a wider one, so that it wraps as in eager."""
    if result == U8 and value.type.bits == 32:
        # Few targets convert vectors to int64, and every float32 beyond int32 is a multiple of 256.
        fits = value.builder.intrinsic("fabs", value) < 2.0**31
        return value.builder.select(fits, value, 0).to(I32).to(U8)
    through = {U8: I64, I8: I32, I16: I32, U16: I32, U32: I64}.get(result, result)
    return value.to(through).to(result)


def _round_to_bfloat16(value: Value) -> Value:
    # x86's own instruction is of no use: it flushes subnormals.
    bits = value.bitcast(U32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
    return value.builder.select(value.eq(value), rounded, 0x7FC00000).bitcast(F32)


def _round_to_float16(value: Value) -> Value:
    builder = value.builder
    if builder.target.converts_float16:
        # Without the fence, LLVM moves the work before it into float16, for which it may call a library that is absent.
        return builder.intrinsic("arithmetic.fence", value).to(F16).to(F32)
    magnitude = builder.intrinsic("fabs", value)
    binade = (value.bitcast(U32) & _FLOAT32_EXPONENT).bitcast(F32)
    # Adding this pushes out exactly the bits that float16 lacks.
    shifter = builder.max(binade, _FLOAT16_SMALLEST_NORMAL) * 2.0**_FLOAT16_DROPPED_BITS
    rounded = builder.select(magnitude >= _FLOAT16_OVERFLOW, math.inf, (magnitude + shifter) - shifter)
    return builder.intrinsic("copysign", rounded, value)


def _decode_float16(stored: Value) -> Value:
    builder = stored.builder
    bits = stored.to(I32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << _FLOAT16_DROPPED_BITS) + _FLOAT16_REBIAS
    normal = builder.select(magnitude >= _FLOAT16_EXPONENT, normal | _FLOAT32_EXPONENT, normal)
    subnormal = (magnitude.to(F32) * _FLOAT16_SMALLEST_SUBNORMAL).bitcast(I32)
    unsigned = builder.select((bits & _FLOAT16_EXPONENT).eq(0), subnormal, normal)
    return (unsigned | ((bits & 0x8000) << 16)).bitcast(F32)


def _encode_float16(value: Value) -> Value:
    builder = value.builder
    magnitude = builder.intrinsic("fabs", value)
    normal = (magnitude.bitcast(I32) - _FLOAT16_REBIAS) >> _FLOAT16_DROPPED_BITS
    subnormal = (magnitude / _FLOAT16_SMALLEST_SUBNORMAL).to(I32)
    unsigned = builder.select(magnitude < _FLOAT16_SMALLEST_NORMAL, subnormal, normal)
    unsigned = builder.select(value.eq(value), builder.min(unsigned, _FLOAT16_EXPONENT), 0x7E00)
    return (unsigned | ((value.bitcast(I32) >> 16) & 0x8000)).to(U16)
