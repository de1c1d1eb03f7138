"""Arithmetic, comparisons and other functions of one element of each operand.

Like eager, each op widens half types, computes, and rounds its result.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fusewright.ir.algebra.index import Symbolic
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import HALF_TYPES, Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.lowering.table import (
    RULES_BY_NAME,
    Lowering,
    Operand,
    Point,
    Scalar,
    aten,
    math_type,
    read,
    read_checked,
    require,
    rule,
)

_Function = TypeVar("_Function", bound=Callable[..., Expr])
_LONGEST_UNROLLED_POWER = 16


def promoted(operand: Operand, point: Point, dtype: torch.dtype) -> Expr:
    """An operand converted to the op's common dtype, then widened for arithmetic."""
    return read(operand, point, dtype).to(math_type(dtype))


def unrounded(operand: Operand, point: Point, dtype: torch.dtype) -> Expr:
    """As `promoted`, but a scalar or a tensor of one repeated element keeps the precision of the arithmetic."""
    if isinstance(operand, Strided) and any(
        size != 1 and stride != 0 for size, stride in zip(operand.sizes, operand.strides, strict=True)
    ):
        return promoted(operand, point, dtype)
    return read(operand, point, math_type(dtype))


def common_type(*operands: Operand) -> torch.dtype:
    """The dtype that eager promotes the first and last operands to."""

    def stand_in(operand: Operand) -> Any:
        if isinstance(operand, Strided):
            return torch.empty((1,) * min(operand.rank, 1), dtype=operand.dtype)
        return 1 if isinstance(operand, Symbolic) else operand

    return torch.result_type(*map(stand_in, (operands[0], operands[-1])))


def formula(*ops: Any, scalars: Callable[..., Expr] = promoted) -> Callable[[_Function], _Function]:
    """Registers a formula whose arguments are all operands, promoted to the result's dtype."""

    def register(function: _Function) -> _Function:
        @rule(*ops)
        def lower(op: Lowering, first: Operand, *others: Operand, **named: Scalar) -> None:
            dtype = op.result.dtype
            for factor in named.values():
                read_checked(factor, math_type(dtype))

            def body(point: Point) -> Expr:
                rest = (
                    (promoted if isinstance(other, Strided) and other.rank else scalars)(other, point, dtype)
                    for other in (*others, *named.values())
                )
                return function(promoted(first, point, dtype), *rest)

            op.define(op.result, body)

        return function

    return register


def predicate(function: Callable[..., Expr], *ops: Any) -> None:
    """Registers a formula that gives a bool from operands promoted among themselves."""

    @rule(*ops)
    def lower(op: Lowering, *operands: Operand) -> None:
        dtype = common_type(*operands)
        op.define(op.result, lambda point: function(*(promoted(each, point, dtype) for each in operands)))


def logical(function: Callable[..., Expr], packet: Any) -> None:
    @rule(packet)
    def lower(op: Lowering, *operands: Strided) -> None:
        op.define(op.result, lambda point: function(*(read(each, point, torch.bool) for each in operands)))


def is_nan(x: Expr) -> Expr:
    return x.ne(x) if x.dtype.is_floating_point else x.like(0).to(torch.bool)


def is_infinite(x: Expr) -> Expr:
    return apply(Op.ABS, x).eq(math.inf) if x.dtype.is_floating_point else x.like(0).to(torch.bool)


def plus(a: Expr, b: Expr) -> Expr:
    return a | b if a.dtype == torch.bool else a + b


def times(a: Expr, b: Expr) -> Expr:
    return a & b if a.dtype == torch.bool else a * b


def rsqrt(x: Expr) -> Expr:
    return 1 / apply(Op.SQRT, x)


def _rounding(op: Op, x: Expr) -> Expr:
    return apply(op, x) if x.dtype.is_floating_point else x


for _op in (
    *(Op.ABS, Op.NEG, Op.SQRT, Op.MAXIMUM, Op.MINIMUM, Op.COPYSIGN, Op.SIGMOID, Op.TANH, Op.ERF),
    *(Op.EXP, Op.EXP2, Op.EXPM1, Op.LOG, Op.LOG2, Op.LOG10, Op.LOG1P, Op.SIN, Op.COS, Op.TAN),
    *(Op.ASIN, Op.ACOS, Op.ATAN, Op.ATAN2, Op.SINH, Op.COSH, Op.ASINH, Op.ACOSH, Op.ATANH),
):
    formula(getattr(aten, _op.value))(functools.partial(apply, _op))
for _op in (Op.FLOOR, Op.CEIL, Op.TRUNC, Op.ROUND):
    formula(getattr(aten, _op.value).default)(functools.partial(_rounding, _op))

formula(aten.rsqrt)(rsqrt)
formula(aten.reciprocal)(lambda x: 1 / x)
formula(aten.frac)(lambda x: x - apply(Op.TRUNC, x))
formula(aten.sign, aten.sgn)(lambda x: x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
formula(aten.fmax)(lambda a, b: where(is_nan(a), b, where(is_nan(b), a, apply(Op.MAXIMUM, a, b))))
formula(aten.fmin)(lambda a, b: where(is_nan(a), b, where(is_nan(b), a, apply(Op.MINIMUM, a, b))))
formula(aten.clamp_min)(functools.partial(apply, Op.MAXIMUM))
formula(aten.clamp_max)(functools.partial(apply, Op.MINIMUM))
formula(aten.bitwise_and)(operator.and_)
formula(aten.bitwise_or)(operator.or_)
formula(aten.bitwise_xor)(operator.xor)
formula(aten.bitwise_not)(operator.invert)
formula(aten.bitwise_left_shift, aten.__lshift__)(functools.partial(apply, Op.SHIFT_LEFT))
formula(aten.bitwise_right_shift, aten.__rshift__)(functools.partial(apply, Op.SHIFT_RIGHT))
formula(aten.addcmul, scalars=unrounded)(lambda x, a, b, value: x + value * a * b)
formula(aten.addcdiv, scalars=unrounded)(lambda x, a, b, value: x + value * a / b)
formula(aten.deg2rad)(lambda x: x * (math.pi / 180))
formula(aten.rad2deg)(lambda x: x * (180 / math.pi))

predicate(Expr.eq, aten.eq)
predicate(Expr.ne, aten.ne)
predicate(operator.lt, aten.lt)
predicate(operator.le, aten.le)
predicate(operator.gt, aten.gt)
predicate(operator.ge, aten.ge)
predicate(is_nan, aten.isnan)
predicate(is_infinite, aten.isinf)
predicate(lambda x: is_infinite(x) & (x > 0), aten.isposinf)
predicate(lambda x: is_infinite(x) & (x < 0), aten.isneginf)
predicate(lambda x: (apply(Op.COPYSIGN, 1, x) if x.dtype.is_floating_point else x) < 0, aten.signbit)

logical(operator.and_, aten.logical_and)
logical(operator.or_, aten.logical_or)
logical(operator.xor, aten.logical_xor)
logical(operator.invert, aten.logical_not)


@rule(aten.mul)
def _mul(op: Lowering, a: Operand, b: Operand) -> None:
    dtype = op.result.dtype
    op.define(op.result, lambda point: times(promoted(a, point, dtype), unrounded(b, point, dtype)))


def _scaled_sum(a: Expr, b: Expr, alpha: Expr) -> Expr:
    if alpha.op is Op.CONST and alpha.number == 1:
        return plus(a, b)
    return apply(Op.FMA, b, alpha, a) if a.dtype.is_floating_point else plus(a, times(b, alpha))


formula(aten.add)(_scaled_sum)


@formula(aten.sub)
def _sub(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return a - b if alpha.op is Op.CONST and alpha.number == 1 else _scaled_sum(a, b, -alpha)


formula(aten.rsub)(lambda a, b, alpha: _sub(b, a, alpha))


@formula(aten.lerp, scalars=unrounded)
def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    near_start = apply(Op.ABS, weight) < 0.5
    return apply(Op.FMA, where(near_start, weight, weight - 1), end - start, where(near_start, start, end))


def _divisor(b: Expr) -> Expr:
    return b if b.dtype.is_floating_point else apply(Op.NONZERO_DIVISOR, b)


@formula(aten.fmod)
def _fmod(a: Expr, b: Expr) -> Expr:
    return apply(Op.FMOD, a, _divisor(b))


def _signs_differ(rest: Expr, b: Expr) -> Expr:
    return rest.ne(0) & (rest < 0).ne(b < 0)


@formula(aten.remainder)
def _remainder(a: Expr, b: Expr) -> Expr:
    rest = _fmod(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def _trunc_divide(a: Expr, b: Expr) -> Expr:
    return apply(Op.TRUNC, a / b) if a.dtype.is_floating_point else apply(Op.TRUNC_DIV, a, _divisor(b))


def _floor_divide(a: Expr, b: Expr) -> Expr:
    if not a.dtype.is_floating_point:
        quotient = _trunc_divide(a, b)
        return quotient - _signs_differ(a - quotient * b, b).to(a.dtype)
    # Going through the remainder keeps a == (a // b) * b + a % b where a / b rounds up to a whole number.
    rest = _fmod(a, b)
    nearly = (a - rest) / b - _signs_differ(rest, b).to(a.dtype)
    floor = apply(Op.FLOOR, nearly)
    whole = where(nearly - floor > 0.5, floor + 1, floor)
    return where(b.eq(0), a / b, where(nearly.eq(0), apply(Op.COPYSIGN, 0, a / b), whole))


@rule(aten.div, aten.true_divide)
def _div(op: Lowering, a: Operand, b: Operand, rounding_mode: str | None = None) -> None:
    dtype = op.result.dtype
    # Eager rounds the steps of these differently in its vector and scalar loops.
    require(rounding_mode is None or dtype not in HALF_TYPES, "rounding division of half types")
    divide = {None: operator.truediv, "trunc": _trunc_divide, "floor": _floor_divide}[rounding_mode]
    op.define(op.result, lambda point: divide(promoted(a, point, dtype), unrounded(b, point, dtype)))


rule(aten.floor_divide)(functools.partial(_div, rounding_mode="floor"))


def _whole_power(x: Expr, exponent: int) -> Expr:
    if exponent == 1:
        return x
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def constant_power(x: Expr, exponent: float) -> Expr:
    """`x` to a known power, by multiplications or a square root where a few will do."""
    if exponent == 0:
        return x.like(1)
    if x.dtype.is_floating_point:
        if exponent in (0.5, -0.5):
            return apply(Op.SQRT, x) if exponent > 0 else rsqrt(x)
        if exponent in (-1, -2):
            return 1 / _whole_power(x, -int(exponent))
    longest = 4 if x.dtype.is_floating_point else _LONGEST_UNROLLED_POWER
    if exponent in range(1, longest + 1):
        return _whole_power(x, int(exponent))
    return apply(Op.POW, x, exponent)


@rule(aten.pow)
def _pow(op: Lowering, base: Operand, exponent: Operand) -> None:
    dtype = op.result.dtype
    require(dtype != torch.bool, "a power of bools")
    if isinstance(exponent, int | float):
        require(dtype.is_floating_point or 0 <= exponent <= torch.iinfo(dtype).max, "eager refuses the exponent")
        op.define(op.result, lambda point: constant_power(promoted(base, point, dtype), exponent))
    else:
        require(dtype.is_floating_point or isinstance(exponent, Strided), "eager may refuse the exponent")
        op.define(op.result, lambda at: apply(Op.POW, promoted(base, at, dtype), promoted(exponent, at, dtype)))


@rule(aten.clamp, aten.hardtanh)
def _clamp(op: Lowering, x: Strided, low: Operand | None, high: Operand | None) -> None:
    dtype = op.result.dtype

    def body(point: Point) -> Expr:
        value = promoted(x, point, dtype)
        for limit, pick in ((low, Op.MAXIMUM), (high, Op.MINIMUM)):
            if isinstance(limit, Strided):
                value = apply(pick, value, promoted(limit, point, dtype))
            elif limit is not None:
                value = apply(pick, value, read_checked(limit, dtype).to(value.dtype))
        return value

    op.define(op.result, body)


@rule(aten.where.self)
def _where(op: Lowering, condition: Strided, a: Strided, b: Strided) -> None:
    dtype = op.result.dtype
    op.define(op.result, lambda at: where(read(condition, at, torch.bool), read(a, at, dtype), read(b, at, dtype)))


@rule(aten.masked_fill)
def _masked_fill(op: Lowering, x: Strided, mask: Strided, value: Operand) -> None:
    fill = read(value, [], x.dtype) if isinstance(value, Strided) else read_checked(value, x.dtype)
    op.define(op.result, lambda point: where(read(mask, point, torch.bool), fill, read(x, point)))


@rule(aten.nan_to_num)
def _nan_to_num(op: Lowering, x: Strided, nan: Scalar | None, high: Scalar | None, low: Scalar | None) -> None:
    def body(point: Point) -> Expr:
        value = promoted(x, point, x.dtype)
        if not x.dtype.is_floating_point:
            return value
        limits = torch.finfo(x.dtype)
        cases = (
            (is_nan(value), nan, 0),
            (value.eq(math.inf), high, limits.max),
            (value.eq(-math.inf), low, limits.min),
        )
        for found, given, default in cases:
            value = where(found, read(default if given is None else given, [], value.dtype), value)
        return value

    op.define(op.result, body)


def _fma(op: Lowering, *operands: Operand) -> None:
    """A fused multiply-add. Dynamo puts it in the place of the user's op, as it does for an optimizer's `addcmul_`."""
    dtype = op.result.dtype
    require(dtype.is_floating_point, "an integer multiply-add")
    op.define(op.result, lambda point: apply(Op.FMA, *(unrounded(each, point, dtype) for each in operands)))


RULES_BY_NAME["prims.fma.default"] = _fma
