"""Reductions over any dimensions, and softmax."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import product
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.lowering.rules.pointwise import constant_power, is_nan
from fusewright.lowering.table import (
    Body,
    Lowering,
    Point,
    Scalar,
    aten,
    math_type,
    may_be_empty,
    read,
    require,
    rule,
    wrap_dim,
)

Dims = int | Sequence[int] | None


def reduced_dims(x: Strided, dims: Dims) -> list[int]:
    """The dimensions that an op reduces, in order and counted from the front. To name none is to name all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    wrapped = sorted({wrap_dim(dim, x.rank) for dim in listed})
    return wrapped if x.rank else []


def count(x: Strided, dims: Sequence[int], dtype: torch.dtype) -> Expr:
    return expr.of_index(product([x.sizes[dim] for dim in dims])).to(dtype)


def _finish(op: Lowering, result: Buffer, x: Strided, dims: Sequence[int], body: Body) -> None:
    """Defines a result that may have dropped the reduced dimensions from a body that keeps them."""

    def with_all_dims(point: Point) -> Expr:
        kept = iter(point)
        return body(point if len(point) == x.rank else [0 if dim in dims else next(kept) for dim in range(x.rank)])

    op.define(result, with_all_dims)


def total(op: Lowering, x: Strided, dims: Sequence[int], dtype: torch.dtype, body: Body) -> Body:
    return functools.partial(read, op.reduce(Combine.SUM, dtype, x, dims, body))


def _demand_elements(op: Lowering, x: Strided, dims: Sequence[int]) -> None:
    """For a reduction that has no identity."""
    for dim in dims:
        op.demand(x.sizes[dim] - 1, f"expected reduction dim {dim} to have non-zero size")


def _extreme(op: Lowering, combine: Combine, x: Strided, dims: Sequence[int]) -> Body:
    _demand_elements(op, x, dims)
    return functools.partial(read, op.reduce(combine, math_type(x.dtype), x, dims, functools.partial(read, x)))


def _accumulate(combine: Combine, op: Lowering, x: Strided, dims: Dims = None, *_: bool, **__: object) -> None:
    dims = reduced_dims(x, dims)
    dtype = op.result.dtype
    if dtype == torch.bool:
        combine = Combine.MAX if combine is Combine.SUM else Combine.MIN
    found = op.reduce(combine, math_type(dtype), x, dims, lambda point: read(x, point, dtype))
    _finish(op, op.result, x, dims, functools.partial(read, found))


rule(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_accumulate, Combine.SUM))
rule(aten.prod.default, aten.prod.dim_int)(functools.partial(_accumulate, Combine.PROD))


@rule(aten.mean.default, aten.mean.dim)
def _mean(op: Lowering, x: Strided, dims: Dims = None, *_: bool, **__: object) -> None:
    dims = reduced_dims(x, dims)
    dtype = math_type(op.result.dtype)
    summed = total(op, x, dims, dtype, functools.partial(read, x))
    _finish(op, op.result, x, dims, lambda point: summed(point) / count(x, dims, dtype))


def _truth(combine: Combine, op: Lowering, x: Strided, dims: Dims = None, *_: bool) -> None:
    dims = [] if dims == [] else reduced_dims(x, dims)
    _finish(
        op, op.result, x, dims, functools.partial(read, op.reduce(combine, torch.bool, x, dims, lambda at: read(x, at)))
    )


rule(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_truth, Combine.MAX))
rule(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_truth, Combine.MIN))


def _first_position(op: Lowering, x: Strided, dims: Sequence[int], extreme: Body) -> Body:
    """The position of an extreme: a second pass finds the first element that equals it, or the first NaN."""
    sizes = [x.sizes[dim] for dim in dims]
    length = product(sizes)
    dtype = torch.int32 if isinstance(length, int) and length < 2**31 else torch.int64

    def position_if_extreme(point: Point) -> Expr:
        value = read(x, point, math_type(x.dtype))
        position = expr.of_index(arith.flatten([point[dim] for dim in dims], sizes)).to(dtype)
        return where(value.eq(extreme(point)) | is_nan(value), position, Combine.MIN.identity(dtype))

    return functools.partial(read, op.reduce(Combine.MIN, dtype, x, dims, position_if_extreme))


def _extremes(combine: Combine, op: Lowering, x: Strided, dims: Dims = None, *_: bool) -> None:
    dims = reduced_dims(x, dims)
    extreme = _extreme(op, combine, x, dims)
    _finish(op, op.result, x, dims, extreme)
    if len(op.results) > 1:
        _finish(op, op.nth_result(1), x, dims, _first_position(op, x, dims, extreme))


def _arg_extreme(combine: Combine, op: Lowering, x: Strided, dims: Dims, _: bool) -> None:
    dims = reduced_dims(x, dims)
    _finish(op, op.result, x, dims, _first_position(op, x, dims, _extreme(op, combine, x, dims)))


rule(aten.amax, aten.max.default, aten.max.dim)(functools.partial(_extremes, Combine.MAX))
rule(aten.amin, aten.min.default, aten.min.dim)(functools.partial(_extremes, Combine.MIN))
rule(aten.argmax)(functools.partial(_arg_extreme, Combine.MAX))
rule(aten.argmin)(functools.partial(_arg_extreme, Combine.MIN))


@rule(aten.aminmax)
def _aminmax(op: Lowering, x: Strided, dim: Dims, keepdim: bool) -> None:
    dims = reduced_dims(x, dim)
    for number, combine in enumerate((Combine.MIN, Combine.MAX)):
        _finish(op, op.nth_result(number), x, dims, _extreme(op, combine, x, dims))


def moments(op: Lowering, x: Strided, dims: Sequence[int]) -> tuple[Body, Body]:
    """The mean and the sum of squared deviations from it, in float64.

    Sums of deviations from a pivot near the data do not cancel. float64 has digits to spare for
    narrower data, so any element will do and one pass is enough; float64 data pivots on its mean, and so does data
    that may have no element.
    """
    wide = torch.float64
    pivots_on_mean = x.dtype == wide or may_be_empty(*(x.sizes[dim] for dim in dims))
    elements = count(x, dims, wide)
    summed = total(op, x, dims, wide, functools.partial(read, x))

    def mean(point: Point) -> Expr:
        return summed(point) / elements

    def deviation(point: Point) -> Expr:
        first = [0 if dim in dims else at for dim, at in enumerate(point)]
        return read(x, point, wide) - (mean(point) if pivots_on_mean else read(x, first, wide))

    linear = total(op, x, dims, wide, deviation)
    square = total(op, x, dims, wide, lambda point: deviation(point) * deviation(point))
    return mean, lambda at: apply(Op.MAXIMUM, square(at) - linear(at) * linear(at) / elements, 0)


def _spread(
    root: Callable[[Expr], Expr], op: Lowering, x: Strided, dims: Dims, correction: Scalar | None, keepdim: bool
) -> None:
    dims = reduced_dims(x, dims)
    mean, squares = moments(op, x, dims)
    lost = read(1 if correction is None else correction, [], torch.float64)
    freedom = apply(Op.MAXIMUM, count(x, dims, torch.float64) - lost, 0)
    _finish(op, op.result, x, dims, lambda point: root(squares(point) / freedom))
    if len(op.results) > 1:
        _finish(op, op.nth_result(1), x, dims, mean)


rule(aten.var.correction, aten.var_mean.correction)(functools.partial(_spread, lambda variance: variance))
rule(aten.std.correction, aten.std_mean.correction)(functools.partial(_spread, functools.partial(apply, Op.SQRT)))


@dataclass(frozen=True)
class Norm:
    """A vector norm in three parts: it is the `root` of the `combine` of a `term` of each element."""

    order: float

    @property
    def combine(self) -> Combine:
        return {math.inf: Combine.MAX, -math.inf: Combine.MIN}.get(self.order, Combine.SUM)

    def term(self, x: Expr) -> Expr:
        if self.order == 0:
            return x.ne(0).to(x.dtype)
        magnitude = x if self.order == 2 else apply(Op.ABS, x)
        return magnitude if math.isinf(self.order) else constant_power(magnitude, self.order)

    def root(self, combined: Expr) -> Expr:
        return combined if self.order == 0 or math.isinf(self.order) else constant_power(combined, 1 / self.order)


@rule(aten.linalg_vector_norm)
def _vector_norm(op: Lowering, x: Strided, order: float, dims: Dims, _: bool, dtype: object) -> None:
    require(isinstance(order, int | float), "the order is not a constant")
    dims = reduced_dims(x, dims)
    wide = math_type(op.result.dtype)
    if order < 0 or order == math.inf:
        _demand_elements(op, x, dims)
    # The norm of one element is its magnitude, even where its power would overflow.
    norm = Norm(order if order == 0 or any(x.sizes[dim] != 1 for dim in dims) else 1)
    found = op.reduce(norm.combine, wide, x, dims, lambda point: norm.term(read(x, point, wide)))
    _finish(op, op.result, x, dims, lambda point: norm.root(read(found, point)))


@rule(aten.logsumexp.default)
def _logsumexp(op: Lowering, x: Strided, dims: Dims, keepdim: bool) -> None:
    require(x.dtype.is_floating_point, "an integer input")
    dims = reduced_dims(x, dims)
    dtype = math_type(x.dtype)
    _, largest = _shifted(op, x, dims)

    def shift(point: Point) -> Expr:
        return where(apply(Op.ABS, largest(point)).eq(math.inf), 0, largest(point))

    summed = total(op, x, dims, dtype, lambda at: apply(Op.EXP, read(x, at, dtype) - shift(at)))
    _finish(op, op.result, x, dims, lambda point: apply(Op.LOG, summed(point)) + shift(point))


def _shifted(op: Lowering, x: Strided, dims: Sequence[int]) -> tuple[Body, Body]:
    """Each element less the largest of its row, and that largest."""
    dtype = math_type(op.result.dtype)
    largest = op.reduce(Combine.MAX, dtype, x, dims, functools.partial(read, x))
    return lambda at: read(x, at, dtype) - read(largest, at), functools.partial(read, largest)


def _softmax(zero_masked_rows: bool, op: Lowering, x: Strided, dim: int, _: object) -> None:
    dims = reduced_dims(x, dim)
    dtype = math_type(op.result.dtype)
    require(x.dtype == op.result.dtype or x.buffer.device.type != "cpu", "eager converts the input only on a GPU")
    shifted, largest = _shifted(op, x, dims)
    weights = op.compute(dtype, x, lambda point: apply(Op.EXP, shifted(point)))
    summed = op.reduce(Combine.SUM, dtype, x, dims, functools.partial(read, weights))
    scale = op.compute(dtype, summed, lambda point: 1 / read(summed, point))

    def body(point: Point) -> Expr:
        share = read(weights, point) * read(scale, point)
        return where(largest(point).eq(-math.inf), 0, share) if zero_masked_rows else share

    op.define(op.result, body)


rule(aten._softmax)(functools.partial(_softmax, False))
rule(aten._safe_softmax)(functools.partial(_softmax, True))


@rule(aten._log_softmax)
def _log_softmax(op: Lowering, x: Strided, dim: int, _: bool) -> None:
    dims = reduced_dims(x, dim)
    dtype = math_type(op.result.dtype)
    shifted, _largest = _shifted(op, x, dims)
    summed = op.reduce(Combine.SUM, dtype, x, dims, lambda point: apply(Op.EXP, shifted(point)))
    log_sum = op.compute(dtype, summed, lambda point: apply(Op.LOG, read(summed, point)))
    op.define(op.result, lambda point: shifted(point) - read(log_sum, point))
