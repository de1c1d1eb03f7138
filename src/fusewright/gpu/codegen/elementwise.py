"""Each scalar operation of the loop IR as Triton source. Operands are names, so they may be repeated."""

import math
import struct
from collections.abc import Sequence

import torch

from fusewright.ir.expr import HALF_TYPES, Number
from fusewright.ir.ops import TRANSCENDENTALS, Op
from fusewright.ir.printer import dtype_name

_LIBRARY_OPS = (TRANSCENDENTALS - {Op.SIGMOID}) | {Op.FMOD, Op.TRUNC, Op.COPYSIGN}

_COMMON = {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.ABS: "tl.abs({0})",
    Op.MAXIMUM: "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    Op.MINIMUM: "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    Op.EQ: "{0} == {1}",
    Op.NE: "{0} != {1}",
    Op.LT: "{0} < {1}",
    Op.LE: "{0} <= {1}",
    Op.WHERE: "tl.where({0}, {1}, {2})",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.NOT: "~{0}",
}
_BOOL = _COMMON | {Op.MAXIMUM: "{0} | {1}", Op.MINIMUM: "{0} & {1}", Op.LT: "~{0} & {1}", Op.LE: "~{0} | {1}"}
_SIGNED = _COMMON | {
    Op.NEG: "-{0}",
    Op.TRUNC_DIV: "signed_quotient({0}, {1})",
    Op.FMOD: "{0} - signed_quotient({0}, {1}) * {1}",
    Op.POW: "integer_power({0}, {1}, {bits})",
    Op.SHIFT_LEFT: "tl.where(({1} >= 0) & ({1} < {bits}), {0} << ({1} & {last_bit}), 0)",
    Op.SHIFT_RIGHT: "{0} >> tl.where(({1} >= 0) & ({1} < {bits}), {1}, {last_bit})",
    Op.RANDOM_BITS: "random_bits({0}, {1})",
}
_UNSIGNED = _SIGNED | {
    Op.NOT: "{0} ^ 255",  # Triton's interpreter has no ~ for this type
    Op.TRUNC_DIV: "{0} // tl.where({1} == 0, 1, {1})",
    Op.FMOD: "{0} % tl.where({1} == 0, 1, {1})",
    Op.SHIFT_RIGHT: "tl.where({1} < {bits}, {0} >> ({1} & {last_bit}), 0)",
}
_FLOAT64 = _COMMON | {
    Op.NEG: "{0} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of one
    Op.DIV: "{0} / {1}",
    Op.FMA: "tl.fma({0}, {1}, {2})",
    Op.SQRT: "tl.sqrt({0})",
    Op.FLOOR: "tl.floor({0})",
    Op.CEIL: "tl.ceil({0})",
    Op.ROUND: "libdevice.nearbyint({0})",
    Op.SIGMOID: "1.0 / (1.0 + libdevice.exp({0} * -1.0))",
}
# Triton's own float32 division and square root are approximate.
_FLOAT32 = _FLOAT64 | {Op.DIV: "tl.div_rn({0}, {1})", Op.SQRT: "tl.sqrt_rn({0})"}
_RULES = {torch.bool: _BOOL, torch.uint8: _UNSIGNED, torch.float32: _FLOAT32, torch.float64: _FLOAT64}

# Functions that a kernel's source includes if it names them. Each comes before those that call it.
HELPERS = {
    **{
        f"combine_{op}": f"def combine_{op}(a, b):\n    return {_COMMON[op].format('a', 'b')}\n"
        for op in (Op.ADD, Op.MUL, Op.MAXIMUM, Op.MINIMUM)
    },
    # Keeps a lane's sum of exp(x - largest) right while its largest x grows. Equal infinities must not give NaN.
    "add_exponential": """\
def add_exponential(total, largest, x):
    ratio = libdevice.exp(tl.where(x == largest, 0.0, tl.abs(x - largest)) * -1.0)
    return tl.where(x > largest, total * ratio + 1.0, total + ratio)
""",
    # Triton takes it that consecutive dividends share a quotient as positive ones do, and would compute it only once.
    # This identity hides that they are consecutive.
    "opaque": "def opaque(a):\n    return tl.where(a < 0, a, tl.abs(a))\n",
    "signed_quotient": """\
def signed_quotient(a, b):
    return tl.where(b == -1, -a, opaque(a) // tl.where((b == 0) | (b == -1), 1, b))
""",
    "integer_power": """\
def integer_power(base, exponent, BITS: tl.constexpr):
    square, remaining = tl.broadcast(base, tl.where(exponent < 0, exponent & 1, exponent))
    result = square * 0 + 1
    for _ in range(BITS):
        result = tl.where((remaining & 1) != 0, result * square, result)
        square = square * square
        remaining = remaining >> 1
    return tl.where((exponent < 0) & (tl.abs(base) != 1), 0, result)
""",
    # Philox 2x32-10, bit for bit as on the CPU.
    "random_bits": """\
def random_bits(seed, counter):
    multiplier = tl.full([], 0xD256D193, tl.uint32)
    key = seed.to(tl.uint32)
    first = counter.to(tl.uint32)
    second = (counter >> 32).to(tl.uint32) + (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        first, second = tl.umulhi(first, multiplier) ^ key ^ second, first * multiplier
        key = key + tl.full([], 0x9E3779B9, tl.uint32)
    return first.to(tl.int64) | (second.to(tl.int64) << 32)
""",
}


def memory_type(dtype: torch.dtype) -> str:
    return "tl.uint8" if dtype == torch.bool else f"tl.{dtype_name(dtype)}"


def register_type(dtype: torch.dtype) -> str:
    """The Triton type that a kernel computes in. float16 and bfloat16 are held as the float32 of the same value."""
    if dtype == torch.bool:
        return "tl.int1"
    return "tl.float32" if dtype in HALF_TYPES else memory_type(dtype)


def from_memory(value: str, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"{value} != 0"
    return f"{value}.to(tl.float32)" if dtype in HALF_TYPES else value


def to_memory(value: str, dtype: torch.dtype) -> str:
    return value if memory_type(dtype) == register_type(dtype) else f"{value}.to({memory_type(dtype)})"


def constant(number: Number, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point or (math.isfinite(number) and repr(number) != "-0.0"):
        return f"tl.full([], {number!r}, {register_type(dtype)})"
    # Triton takes -0.0 for 0.0, and Python has no literal for the others.
    code, bits = ("d", 64) if dtype == torch.float64 else ("f", 32)
    pattern = struct.pack(f">{code}", number).hex()
    return f"tl.full([], 0x{pattern}, tl.uint{bits}).to(tl.float{bits}, bitcast=True)"


def cast(value: str, source: torch.dtype, result: torch.dtype) -> str:
    if result == torch.bool:
        return f"{value} != 0"
    if result in HALF_TYPES:
        widened = value if register_type(source) == "tl.float32" else f"{value}.to(tl.float32)"
        return f"{widened}.to({memory_type(result)}).to(tl.float32)"
    if source.is_floating_point and not result.is_floating_point and result.itemsize < 4:
        # Narrow integers are reached through a wider one, so that they wrap as in eager.
        value += ".to(tl.int64)" if result == torch.uint8 else ".to(tl.int32)"
    return f"{value}.to({register_type(result)})"


def apply(op: Op, dtype: torch.dtype, operands: Sequence[str]) -> str:
    """The Triton source of one scalar operation. `dtype` is that of the last operand."""
    if dtype.is_floating_point and op in _LIBRARY_OPS:
        return f"libdevice.{op}({', '.join(operands)})"
    bits = 8 * dtype.itemsize
    return _RULES.get(dtype, _SIGNED)[op].format(*operands, bits=bits, last_bit=bits - 1)
