"""Convolution, its transpose, and the gradients of both. Three sums serve them all:

                 result                   gradient of the input     gradient of the weight
convolution      convolve(x)              convolve_transposed(dy)   correlate(x, dy)
transposed       convolve_transposed(x)   convolve(dy)              correlate(dy, x)
"""

import functools

from fusewright.ir.algebra.index import Index, product
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr
from fusewright.lowering.rules.contractions import require_faster_than_aten
from fusewright.lowering.rules.convolution.correlation import correlate
from fusewright.lowering.rules.convolution.direct import convolve
from fusewright.lowering.rules.convolution.operands import Geometry
from fusewright.lowering.rules.convolution.transposed import convolve_transposed
from fusewright.lowering.table import Lowering, Point, aten, math_type, read, require, require_elements, rule


def _geometry(op: Lowering, x: Strided, weight: Strided, y: Strided, *settings: list[Index], groups: Index) -> Geometry:
    """`y` is the result or its gradient."""
    require(x.dtype.is_floating_point and x.dtype == weight.dtype == y.dtype, "an integer or mixed convolution")
    require(isinstance(groups, int), "a symbolic group count")
    require(all(isinstance(size, int) for size in weight.sizes), "the weight's shape is symbolic")
    require_elements(*x.sizes, *weight.sizes)
    require(0 not in y.sizes, "its result is empty")
    if weight.sizes[1] != 1 or groups == 1:
        require_faster_than_aten(op, weight, y.sizes[0] * product(y.sizes[2:]))
    strides, padding, dilation = (each * (x.rank - 2) if len(each) == 1 else each for each in settings)
    return Geometry(strides, padding, dilation, groups)


def _require_small_output_padding(output_padding: list[Index], geometry: Geometry) -> None:
    """Eager's libraries differ in what more they accept."""
    extras = output_padding * len(geometry.strides) if len(output_padding) == 1 else output_padding
    for extra, *limits in zip(extras, geometry.strides, geometry.dilation, strict=True):
        fits = extra == 0 or any(isinstance(extra, int) and isinstance(each, int) and extra < each for each in limits)
        require(fits, "the output padding may be too large")


@rule(aten.convolution.default)
def _convolution(
    op: Lowering,
    x: Strided,
    weight: Strided,
    bias: Strided | None,
    strides: list[Index],
    padding: list[Index],
    dilation: list[Index],
    transposed: bool,
    output_padding: list[Index],
    groups: Index,
) -> None:
    geometry = _geometry(op, x, weight, op.result.whole, strides, padding, dilation, groups=groups)
    if transposed:
        _require_small_output_padding(output_padding, geometry)
    sums = (convolve_transposed if transposed else convolve)(op, x, weight, geometry, op.result.whole)

    def body(point: Point) -> Expr:
        value = sums(point)
        return value if bias is None else value + read(bias, point[1:2], value.dtype)

    op.define(op.result, body)


@rule(aten.convolution_backward.default)
def _convolution_backward(
    op: Lowering,
    grad: Strided,
    x: Strided,
    weight: Strided,
    _bias_sizes: list[Index] | None,
    strides: list[Index],
    padding: list[Index],
    dilation: list[Index],
    transposed: bool,
    output_padding: list[Index],
    groups: Index,
    _wanted: list[bool],
) -> None:
    geometry = _geometry(op, x, weight, grad, strides, padding, dilation, groups=groups)
    if transposed:
        _require_small_output_padding(output_padding, geometry)
    grad_x, grad_weight, grad_bias = op.results
    if grad_bias is not None:
        require(grad_bias.sizes == grad.sizes[1:2], "the bias has another shape")
        dtype, pixels = math_type(grad.dtype), [0, *range(2, grad.rank)]
        totals = op.reduce(Combine.SUM, dtype, grad, pixels, functools.partial(read, grad, dtype=dtype))
        op.define(grad_bias, lambda point: read(totals, [0, *point, *[0] * (grad.rank - 2)]))
    if grad_weight is not None:
        image, outputs = (grad, x) if transposed else (x, grad)
        op.define(grad_weight, correlate(op, image, outputs, geometry, weight.sizes))
    # This comes last, so that the ops that follow can be its epilogue and no operand outlives it.
    if grad_x is not None:
        op.define(grad_x, (convolve if transposed else convolve_transposed)(op, grad, weight, geometry, grad_x.whole))
