"""Tensors made from nothing, and copies."""

import functools

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbolic
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.lowering.table import (
    Lowering,
    Operand,
    Point,
    Scalar,
    aten,
    math_type,
    prims,
    read,
    read_checked,
    require,
    rule,
)


def _fill(value: Operand, op: Lowering, *_: object, **__: object) -> None:
    dtype = op.result.dtype
    fill = read(value, [], dtype) if isinstance(value, Strided) else read_checked(value, dtype)
    op.define(op.result, lambda _: fill)


rule(aten.ones.default, aten.ones_like, aten.new_ones)(functools.partial(_fill, 1))
rule(aten.zeros.default, aten.zeros_like, aten.new_zeros, aten.zero)(functools.partial(_fill, 0))
# Uninitialised memory would show what an earlier call left in the arena.
rule(aten.empty.memory_format, aten.empty_like, aten.new_empty, aten.empty_permuted)(functools.partial(_fill, 0))
rule(aten.scalar_tensor)(lambda op, value, **_: _fill(value, op))
rule(aten.full.default, aten.full_like, aten.fill)(lambda op, _, value, **__: _fill(value, op))
rule(aten.new_full)(lambda op, _, __, value, **___: _fill(value, op))


@rule(aten.empty_strided.default, aten.new_empty_strided.default)
def _empty_strided(op: Lowering, *_: object, **__: object) -> None:
    require(op.result.is_dense, "its elements overlap or leave gaps")
    _fill(0, op)


@rule(aten.arange)
def _arange(op: Lowering, *limits: Scalar, **_: object) -> None:
    start = limits[0] if len(limits) > 1 else 0
    step = limits[2] if len(limits) > 2 else 1
    if isinstance(start, int | Symbolic) and isinstance(step, int | Symbolic):
        op.define(op.result, lambda point: expr.of_index(point[0] * step + start))
        return
    require(op.result.dtype.is_floating_point, "an integer range with fractional limits")
    first = read(start, [], torch.float64)
    stride = read(step, [], torch.float64)
    dtype = math_type(op.result.dtype)
    op.define(op.result, lambda point: (first + expr.of_index(point[0]).to(torch.float64) * stride).to(dtype))


@rule(aten.linspace.default)
def _linspace(op: Lowering, start: Scalar, end: Scalar, steps: Index, **_: object) -> None:
    """Evenly spaced values. Each half counts from its own end, so that both ends are exact."""
    dtype = op.result.dtype
    require(dtype in (torch.float32, torch.float64), "eager rounds its steps in this dtype")
    first, last = read_checked(start, dtype), read_checked(end, dtype)
    step = (last - first) / expr.of_index(arith.maximum(steps - 1, 1)).to(dtype)

    def body(point: Point) -> Expr:
        is_late = expr.nonnegative(point[0] - arith.maximum(arith.floor_div(steps, 2), 1))
        taken = where(is_late, expr.of_index(point[0] - steps + 1), expr.of_index(point[0])).to(dtype)
        return apply(Op.FMA, step, taken, where(is_late, last, first))

    op.define(op.result, body)


@rule(aten.eye)
def _eye(op: Lowering, *_: object, **__: object) -> None:
    op.define(op.result, lambda point: expr.of_index(point[0] - point[1]).eq(0))


@rule(aten.clone, aten._to_copy, aten.lift_fresh_copy, aten.alias_copy, prims.convert_element_type)
def _copy(op: Lowering, source: Strided, *_: object, **__: object) -> None:
    op.define(op.result, lambda point: read(source, point))


rule(aten.copy.default)(lambda op, _, source, __: _copy(op, source))


@rule(aten.copy_.default)
def _write_back(op: Lowering, target: Strided, source: Strided, _: bool) -> None:
    """Writes the new value of a mutated input into it, which is how a functional graph ends."""
    overlaps = any(stride == 0 and size != 1 for size, stride in zip(target.sizes, target.strides, strict=True))
    require(not overlaps and isinstance(source, Strided), "elements of its target overlap")
    if source.buffer is target.buffer:
        source = op.compute(source.dtype, source, functools.partial(read, source))
    op.update(target, lambda point: read(source, point))
