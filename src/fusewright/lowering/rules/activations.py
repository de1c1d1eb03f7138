"""Activation functions and their gradients."""

import math

from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.lowering.rules.pointwise import formula, promoted, unrounded
from fusewright.lowering.table import Lowering, aten, rule

_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _relu6(x: Expr) -> Expr:
    return apply(Op.MINIMUM, apply(Op.MAXIMUM, x, 0), 6)


def _softplus(x: Expr) -> Expr:
    return apply(Op.LOG1P, apply(Op.EXP, x))


def _normal_cdf(x: Expr) -> Expr:
    return apply(Op.FMA, apply(Op.ERF, x * math.sqrt(0.5)), 0.5, 0.5)


def _gelu_tanh(x: Expr) -> Expr:
    return apply(Op.TANH, x * apply(Op.FMA, x * x, _GELU_SLOPE * _GELU_CUBIC, _GELU_SLOPE))


formula(aten.relu)(lambda x: apply(Op.MAXIMUM, x, 0))
formula(aten.silu)(lambda x: x * apply(Op.SIGMOID, x))
formula(aten.mish)(lambda x: x * apply(Op.TANH, _softplus(x)))
formula(aten.hardsigmoid)(lambda x: _relu6(x + 3) / 6)
formula(aten.hardswish)(lambda x: x * _relu6(x + 3) / 6)
formula(aten.leaky_relu, scalars=unrounded)(lambda x, slope: where(x > 0, x, x * slope))
formula(aten._prelu_kernel)(lambda x, slope: where(x > 0, x, x * slope))
formula(aten.threshold, scalars=unrounded)(lambda x, limit, value: where(x <= limit, value, x))
formula(aten.softplus, scalars=unrounded)(lambda x, beta, limit: where(x * beta > limit, x, _softplus(x * beta) / beta))
formula(aten.elu, scalars=unrounded)(
    lambda x, alpha, scale, slope: where(x > 0, x * scale, apply(Op.EXPM1, x * slope) * (alpha * scale))
)
formula(aten.threshold_backward, scalars=unrounded)(lambda grad, x, limit: where(x <= limit, 0, grad))
formula(aten.tanh_backward)(lambda grad, y: grad * (1 - y * y))
formula(aten.sigmoid_backward)(lambda grad, y: grad * (1 - y) * y)


@formula(aten.silu_backward)
def _silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = apply(Op.SIGMOID, x)
    return grad * gate * (1 + x * (1 - gate))


@rule(aten.gelu)
def _gelu(op: Lowering, x: Strided, approximate: str) -> None:
    def gelu(value: Expr) -> Expr:
        if approximate == "tanh":
            return value * apply(Op.FMA, _gelu_tanh(value), 0.5, 0.5)
        return value * _normal_cdf(value)

    op.define(op.result, lambda point: gelu(promoted(x, point, x.dtype)))


@rule(aten.gelu_backward)
def _gelu_backward(op: Lowering, grad: Strided, x: Strided, approximate: str) -> None:
    def slope(value: Expr) -> Expr:
        if approximate == "tanh":
            tanh = _gelu_tanh(value)
            inner_slope = _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * (value * value))
            return 0.5 * (1 + tanh) + 0.5 * value * (1 - tanh * tanh) * inner_slope
        return _normal_cdf(value) + value * apply(Op.EXP, value * value * -0.5) * math.sqrt(0.5 / math.pi)

    dtype = op.result.dtype
    op.define(op.result, lambda point: promoted(grad, point, dtype) * slope(promoted(x, point, dtype)))
