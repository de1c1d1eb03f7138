"""Multiply-adds of words that hold several terms: four bytes, exactly for all values, two int16 or two bfloat16."""

from fusewright.ir.formats import NumberFormat
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import BF16, F32, I8, I16, I32, U16, U32, Value

_MULTIPLY_SHORTS = {512: "llvm.x86.avx512.pmaddw.d.512", 256: "llvm.x86.avx2.pmadd.wd"}


def _unsigned_and_signed(numbers: NumberFormat, a: Value, b: Value) -> tuple[Value, Value]:
    return (b ^ 0x80808080, a) if numbers.rhs_offset else (a, b)


def by_vnni(numbers: NumberFormat, builder: Builder, a: Value, b: Value, sums: Value) -> Value:
    return vpdpbusd(sums, *_unsigned_and_signed(numbers, a, b))


def vpdpbusd(sums: Value, unsigned: Value, signed: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{sums.builder.target.vector_bits}"
    return sums.builder.call(name, sums.type, sums, unsigned.bitcast(I8), signed.bitcast(I8))


def by_usdot(numbers: NumberFormat, builder: Builder, a: Value, b: Value, sums: Value) -> Value:
    operands = (each.bitcast(I8) for each in _unsigned_and_signed(numbers, a, b))
    return builder.call("llvm.aarch64.neon.usdot.v4i32.v16i8", sums.type, sums, *operands)


def pmaddwd(first: Value, second: Value) -> Value:
    name = _MULTIPLY_SHORTS[first.builder.target.vector_bits]
    return first.builder.call(name, I32.times(first.type.lanes // 2), first, second)


def as_shorts(unsigned: Value, signed: Value) -> list[tuple[Value, Value]]:
    """The even bytes of both, and the odd ones."""
    first, second = unsigned.bitcast(U16), signed.bitcast(I16)
    return [((first & 0xFF).to(I16), second << 8 >> 8), ((first >> 8).to(I16), second >> 8)]


def add_halves(shorts: Value) -> Value:
    """The sum of the two int16 in each word."""
    words = shorts.bitcast(I32)
    return (words << 16 >> 16) + (words >> 16)


def by_shorts(numbers: NumberFormat, builder: Builder, a: Value, b: Value, sums: Value) -> Value:
    """Multiplies bytes as int16, since `vpmaddubsw` would saturate."""
    return sum((pmaddwd(*each) for each in as_shorts(*_unsigned_and_signed(numbers, a, b))), sums)


def one_by_one(numbers: NumberFormat, builder: Builder, a: Value, b: Value, sums: Value) -> Value:
    return sum((add_halves(first * second) for first, second in as_shorts(*_unsigned_and_signed(numbers, a, b))), sums)


def by_vpdpwssd(builder: Builder, a: Value, b: Value, sums: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpwssd.{builder.target.vector_bits}"
    return builder.call(name, sums.type, sums, b.bitcast(I16), a.bitcast(I16))


def by_pmaddwd(builder: Builder, a: Value, b: Value, sums: Value) -> Value:
    return sums + pmaddwd(b.bitcast(I16), a.bitcast(I16))


def by_two_multiplies(builder: Builder, a: Value, b: Value, sums: Value) -> Value:
    return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


def by_vdpbf16ps(builder: Builder, a: Value, b: Value, sums: Value) -> Value:
    return builder.call("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, b.bitcast(BF16), a.bitcast(BF16))


def by_bfdot(builder: Builder, a: Value, b: Value, sums: Value) -> Value:
    return builder.call("llvm.aarch64.neon.bfdot.v4f32.v8bf16", sums.type, sums, b.bitcast(BF16), a.bitcast(BF16))


def by_two_fmas(builder: Builder, a: Value, b: Value, sums: Value) -> Value:
    a_low, b_low = ((each.bitcast(U32) << 16).bitcast(F32) for each in (a, b))
    a_high, b_high = ((each.bitcast(U32) & 0xFFFF0000).bitcast(F32) for each in (a, b))
    return builder.fma(a_low, b_low, builder.fma(a_high, b_high, sums))
