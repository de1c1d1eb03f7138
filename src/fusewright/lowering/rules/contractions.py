"""Matrix products and convolution. Bias and scaling are ordinary definitions, which fuse as epilogues."""

import functools
from collections.abc import Sequence

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.combine import Combine
from fusewright.ir.contraction import Contraction
from fusewright.ir.expr import Expr
from fusewright.ir.formats import FORMATS, NumberFormat
from fusewright.lowering.layout import channels_last
from fusewright.lowering.rules.movement import read_or
from fusewright.lowering.table import Lowering, Point, Scalar, aten, math_type, read, require, require_elements, rule

_MOST_WIDENED_ROWS = 8


@functools.cache
def _multiplies_bfloat16() -> bool:
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(present for name, present in features.items() if name.endswith("bf16"))


def _require_faster_than_aten(dtype: torch.dtype, rows: Index) -> None:
    native = dtype == torch.bfloat16 and hint(rows) > _MOST_WIDENED_ROWS and _multiplies_bfloat16()
    require(not native, "ATen is faster here, because it uses this CPU's bfloat16 instructions")


def _contract(op: Lowering, result: Strided, lhs: Strided, rhs: Strided) -> None:
    if 0 in lhs.sizes or 0 in rhs.sizes:
        op.define(result.buffer, lambda _: expr.const(0, result.dtype))
        return
    require_elements(*lhs.sizes, *rhs.sizes)
    numbers = FORMATS[lhs.dtype]
    op.steps.append(
        Contraction(result, _in_words(op, lhs, numbers), _in_words(op, rhs, numbers), (op.origin,), numbers)
    )


def _in_words(op: Lowering, x: Strided, numbers: NumberFormat) -> Strided:
    """With every `k_step` terms along the last dimension packed into one word. Zeros fill up the last."""
    if numbers.k_step == 1:
        return x

    def word(point: Point) -> Expr:
        first, zero = point[-1] * numbers.k_step, expr.const(0, x.dtype)
        return numbers.pack([read_or(x, [*point[:-1], first + at], zero) for at in range(numbers.k_step)])

    sizes = *x.sizes[:-1], arith.ceil_div(x.sizes[-1], numbers.k_step)
    return op.define(op.temporary(numbers.accumulator, sizes), word)


def _as_batch(matrix: Strided) -> Strided:
    return (
        matrix if matrix.rank == 3 else Strided(matrix.buffer, (1, *matrix.sizes), (0, *matrix.strides), matrix.offset)
    )


def _product(op: Lowering, a: Strided, b: Strided) -> Strided:
    require(math_type(a.dtype) in FORMATS, "an integer product")
    require(a.dtype == b.dtype, "the operands' dtypes differ")
    if b.sizes[-1] == 1 != a.sizes[-2]:
        # One column would leave the lanes empty, and its transpose is laid out alike.
        swapped = [*range(a.rank - 2), a.rank - 1, a.rank - 2]
        return _product(op, b.permute(swapped), a.permute(swapped)).permute(swapped)
    _require_faster_than_aten(a.dtype, a.sizes[-2])
    dtype = math_type(a.dtype)
    if a.dtype != dtype:
        a = op.define(op.temporary(dtype, a.sizes), functools.partial(read, a))
    sums = op.temporary(FORMATS[dtype].accumulator, (*a.sizes[:-1], b.sizes[-1])).whole
    _contract(op, _as_batch(sums), _as_batch(a), _as_batch(b).permute([0, 2, 1]))
    return sums


@rule(aten.mm.default, aten.bmm.default)
def _mm(op: Lowering, a: Strided, b: Strided) -> None:
    op.define(op.result, functools.partial(read, _product(op, a, b)))


@rule(aten.addmm.default, aten.baddbmm.default)
def _addmm(op: Lowering, bias: Strided, a: Strided, b: Strided, beta: Scalar, alpha: Scalar) -> None:
    require(alpha != 0, "BLAS libraries disagree on NaN times an alpha of 0")
    require(bias.dtype == a.dtype, "the operands' dtypes differ")
    sums = _product(op, a, b)

    def body(point: Point) -> Expr:
        value = read(sums, point) * read(alpha, [], sums.dtype)
        # A beta of 0 ignores the bias, NaN included.
        return value if beta == 0 else value + read(bias, point, sums.dtype) * read(beta, [], sums.dtype)

    op.define(op.result, body)


def _column(vector: Strided) -> Strided:
    return Strided(vector.buffer, (*vector.sizes, 1), (*vector.strides, 1), vector.offset)


@rule(aten.mv.default)
def _mv(op: Lowering, matrix: Strided, vector: Strided) -> None:
    sums = _product(op, matrix, _column(vector))
    op.define(op.result, lambda point: read(sums, [*point, 0]))


def _channels_last_temporary(op: Lowering, dtype: torch.dtype, sizes: Sequence[Index]) -> Buffer:
    model = Strided(op.result, tuple(sizes), channels_last(sizes), 0)
    return op.temporary(dtype, sizes, model)


def _padded(op: Lowering, x: Strided, padding: Sequence[Index]) -> Strided:
    """The input with its zero border, channels adjacent, in the dtype of the sums."""
    dtype, margins = math_type(x.dtype), [0, 0, *padding]
    if not any(padding) and x.dtype == dtype and (x.strides[1] == 1 or x.sizes[1] == 1):
        return x
    sizes = [size + 2 * margin for size, margin in zip(x.sizes, margins, strict=True)]
    return op.define(
        _channels_last_temporary(op, dtype, sizes),
        lambda point: read_or(
            x, [at - margin for at, margin in zip(point, margins, strict=True)], expr.const(0, dtype)
        ),
    )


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
    _output_padding: list[Index],
    groups: Index,
) -> None:
    require(not transposed, "a transposed convolution")
    require(x.dtype.is_floating_point and x.dtype == weight.dtype, "an integer or mixed convolution")
    require(x.rank == weight.rank and isinstance(groups, int), "an unbatched input or a symbolic group count")
    require(all(isinstance(size, int) for size in weight.sizes), "the weight's shape is symbolic")
    require_elements(*x.sizes, *weight.sizes)
    strides, padding, dilation = (
        each * (x.rank - 2) if len(each) == 1 else each for each in (strides, padding, dilation)
    )
    source = _padded(op, x, padding)
    steps, gaps = ([a * b for a, b in zip(source.strides[2:], each, strict=True)] for each in (strides, dilation))
    sums = _channels_last_temporary(op, source.dtype, op.result.sizes)
    batch, _, *spatial = sums.sizes
    filters, depth, *window = weight.sizes
    per_group = arith.floor_div(filters, groups)
    if depth == 1 and groups != 1:
        _depthwise(op, sums, source, weight, per_group, (steps, gaps))
    else:
        _require_faster_than_aten(x.dtype, batch * product(spatial))
        pixels = (sums.strides[0], *sums.strides[2:])
        result = Strided(sums, (groups, batch, *spatial, per_group), (per_group, *pixels, 1), 0)
        lhs_strides = (source.strides[1] * depth, source.strides[0], *steps, *gaps, source.strides[1])
        lhs = Strided(source.buffer, (groups, batch, *spatial, *window, depth), lhs_strides, source.offset)
        rhs_strides = (weight.strides[0] * per_group, weight.strides[0], *weight.strides[2:], weight.strides[1])
        _contract(
            op, result, lhs, Strided(weight.buffer, (groups, per_group, *window, depth), rhs_strides, weight.offset)
        )

    def body(point: Point) -> Expr:
        value = read(sums.whole, point)
        return value if bias is None else value + read(bias, point[1:2], value.dtype)

    op.define(op.result, body)


def _depthwise(
    op: Lowering,
    sums: Buffer,
    source: Strided,
    weight: Strided,
    per_group: Index,
    moves: tuple[list[Index], list[Index]],
) -> None:
    """Nothing is summed over channels, so they fill the lanes and a plain reduction covers the window."""
    filters, _, *window = weight.sizes
    by_tap = op.define(
        op.temporary(sums.dtype, (*window, filters)), lambda point: read(weight, [point[-1], 0, *point[:-1]])
    )

    def tap(point: Point, offsets: Point) -> Expr:
        start = source.address([point[0], arith.floor_div(point[1], per_group), *[0] * len(window)])
        index = start + arith.dot(point[2:], moves[0]) + arith.dot(offsets, moves[1])
        return expr.load(source.buffer, index) * read(by_tap, [*offsets, point[1]])

    op.reduce_window(sums, Combine.SUM, window, tap)
