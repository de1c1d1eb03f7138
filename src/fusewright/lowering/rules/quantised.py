"""Decodes a quantised weight: all of it, or the rows that a lookup picks. Products read its codes instead."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, product
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr
from fusewright.ir.ops import Op
from fusewright.ir.routines.integer import INT8_FILTERS
from fusewright.ir.routines.quantised import GROUP, PANEL, STEPS, WEIGHT_FORMATS, QuantisedMatrix
from fusewright.lowering.rules.contractions import contract
from fusewright.lowering.table import Body, Lowering, Point, read, rule
from fusewright.quantisation.operator import dequantize, widen


@rule(widen)
def _widen(op: Lowering, weight: Strided, _dtype: torch.dtype) -> None:
    if weight.dtype == torch.bfloat16 and weight.strides == op.result.strides:
        op.products.widened[op.result] = weight
    op.define(op.result, lambda point: read(weight, point))


@rule(dequantize)
def _dequantize(
    op: Lowering,
    codes: Strided,
    scales: Strided,
    factors: Strided,
    format_name: str,
    _dtype: torch.dtype,
    _sizes: list[int],
    _strides: list[int],
    matrix_sizes: list[int],
    matrix_strides: list[int],
) -> None:
    view = Strided(op.result, tuple(matrix_sizes), tuple(matrix_strides), 0)
    if format_name == INT8_FILTERS.name:
        op.define_through(view, functools.partial(_filter_element, codes, scales, factors, view))
        return
    matrix = op.products.quantised[op.result] = QuantisedMatrix(
        view, WEIGHT_FORMATS[format_name], codes, scales, factors
    )
    op.define_through(view, decoded_rows(op, matrix, matrix_sizes[:1], lambda point: point[0]))


def _filter_element(codes: Strided, scales: Strided, factors: Strided, matrix: Strided, point: Point) -> Expr:
    group, number, channel, *tap = point
    row = group * matrix.sizes[1] + number
    scaled = read(codes, [row, channel, *tap], torch.float32) * read(scales, [row])
    return scaled * read(factors, [group * matrix.sizes[2] + channel])


def decoded_rows(
    op: Lowering, matrix: QuantisedMatrix, sizes: Sequence[Index], row_at: Callable[[Point], Index]
) -> Body:
    """Reads `[*sizes, *taps, depth]`, with the row of the matrix that `row_at` gives for each point of `sizes`."""
    numbers = matrix.format
    groups = matrix.scales.sizes[1]
    rank = len(sizes)

    def scaled_code(point: Point) -> Expr:
        row = row_at(point[:rank])
        group, byte, part, line = point[rank:]
        panel, column = arith.floor_div(row, PANEL), arith.mod(row, PANEL)
        stored = read(matrix.codes, [panel, group, line, column, byte], torch.int32)
        if numbers.bits < 8:
            shift = expr.of_index(part * numbers.bits).to(torch.int32)
            stored = expr.apply(Op.SHIFT_RIGHT, stored, shift) & (1 << numbers.bits) - 1
        return (stored - numbers.zero_point).to(torch.float32) * read(
            matrix.scales, [panel, group, column], torch.float32
        )

    within_group = GROUP // STEPS, STEPS // numbers.lines, numbers.lines
    rotated = op.define(op.temporary(torch.float32, (*sizes, groups, *within_group)), scaled_code)
    flat = 1, product([*sizes, groups]), GROUP
    values = op.temporary(torch.float32, flat).whole
    contract(op, values, Strided(rotated.buffer, flat, values.strides, 0), _hadamard(op))
    shape = *sizes, *matrix.view.sizes[1:-1], matrix.factors.numel
    in_rows = Strided(values.buffer, shape, arith.row_major_strides(shape), 0)
    return lambda point: read(in_rows, point) * read(matrix.factors, point[-1:])


def _hadamard(op: Lowering) -> Strided:
    def element(point: Point) -> Expr:
        shared = expr.of_index(point[1]) & expr.of_index(point[2])
        count = sum((expr.apply(Op.SHIFT_RIGHT, shared, bit) for bit in range(1, int(math.log2(GROUP)))), shared)
        return (1 - 2 * (count & 1)).to(torch.float32)

    return op.define(op.temporary(torch.float32, (1, GROUP, GROUP)), element)
