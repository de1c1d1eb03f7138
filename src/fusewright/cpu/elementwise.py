"""Emits each scalar operation of the loop IR, at any lane count."""

import math
import operator
import re
import struct
from collections.abc import Callable
from functools import partial

from fusewright.cpu.math import (
    error_function,
    exponential,
    floats,
    hyperbolic,
    integers,
    logarithm,
    philox,
    rounding,
    trigonometric,
)
from fusewright.ir.ops import Op
from fusewright.llvm.ssa import F32, U32, Value

_Emission = Callable[..., Value]


def _is_number_constant(x: Value) -> bool:
    """Whether a float is known now not to be NaN."""
    literals = re.findall(r"0x([0-9A-F]{16})", x.name)
    numbers = [struct.unpack(">d", bytes.fromhex(literal))[0] for literal in literals]
    return bool(numbers) and not any(map(math.isnan, numbers))


def _float_extremum(x: Value, y: Value, *, largest: bool) -> Value:
    builder = x.builder
    if not builder.target.is_x86:
        return builder.intrinsic("maximum" if largest else "minimum", x, y)
    pick = builder.max if largest else builder.min  # keeps a NaN in its second operand
    if _is_number_constant(y):
        return pick(y, x)
    if _is_number_constant(x):
        return pick(x, y)
    return builder.select(x.eq(x), pick(x, y), x)


_COMMON_RULES: dict[Op, _Emission] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.EQ: Value.eq,
    Op.NE: Value.ne,
    Op.LT: operator.lt,
    Op.LE: operator.le,
}

_INTEGER_RULES: dict[Op, _Emission] = _COMMON_RULES | {
    Op.ABS: integers.absolute,
    Op.MAXIMUM: lambda x, y: x.builder.max(x, y),
    Op.MINIMUM: lambda x, y: x.builder.min(x, y),
    Op.FMOD: integers.remainder,
    Op.POW: integers.power,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.NOT: operator.invert,
    Op.TRUNC_DIV: integers.divide,
    Op.SHIFT_LEFT: integers.shift_left,
    Op.SHIFT_RIGHT: integers.shift_right,
    Op.RANDOM_BITS: philox.random_bits,
}

_FLOAT_RULES: dict[Op, _Emission] = _COMMON_RULES | {
    Op.ABS: floats.absolute,
    Op.MAXIMUM: partial(_float_extremum, largest=True),
    Op.MINIMUM: partial(_float_extremum, largest=False),
    Op.FMOD: rounding.fmod,
    Op.DIV: operator.truediv,
    Op.FMA: lambda x, y, z: x.builder.fma(x, y, z),
    Op.SQRT: lambda x: x.builder.intrinsic("sqrt", x),
    Op.FLOOR: rounding.floor,
    Op.CEIL: rounding.ceil,
    Op.TRUNC: rounding.trunc,
    Op.ROUND: rounding.round_to_even,
    Op.COPYSIGN: floats.copysign,
    Op.PAIR_BFLOAT16: lambda low, high: (low.bitcast(U32) >> 16 | high.bitcast(U32)).bitcast(F32),
    Op.POW: logarithm.power,
    Op.EXP: exponential.exp,
    Op.EXP2: exponential.exp2,
    Op.EXPM1: exponential.expm1,
    Op.SIGMOID: exponential.sigmoid,
    Op.LOG: logarithm.log,
    Op.LOG2: logarithm.log2,
    Op.LOG10: logarithm.log10,
    Op.LOG1P: logarithm.log1p,
    Op.ERF: error_function.erf,
    Op.SIN: trigonometric.sin,
    Op.COS: trigonometric.cos,
    Op.TAN: trigonometric.tan,
    Op.ASIN: trigonometric.asin,
    Op.ACOS: trigonometric.acos,
    Op.ATAN: trigonometric.atan,
    Op.ATAN2: trigonometric.atan2,
    Op.SINH: hyperbolic.sinh,
    Op.COSH: hyperbolic.cosh,
    Op.TANH: hyperbolic.tanh,
    Op.ASINH: hyperbolic.asinh,
    Op.ACOSH: hyperbolic.acosh,
    Op.ATANH: hyperbolic.atanh,
}


def apply(op: Op, operands: list[Value]) -> Value:
    """The operation on register values, scalars and vectors mixed. It may open loops and branches."""
    builder = operands[0].builder
    if op is Op.WHERE:
        return builder.select(*operands)
    rules = _FLOAT_RULES if operands[0].type.is_float else _INTEGER_RULES
    return rules[op](*builder.unify(*operands))
