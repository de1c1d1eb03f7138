"""Matrix products. Bias and scaling are ordinary definitions, which fuse as epilogues."""

import functools
from dataclasses import replace
from typing import NamedTuple

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbolic, hint, product, typical
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.control import for_loop
from fusewright.ir.expr import BYTE_TYPES, Expr
from fusewright.ir.formats import BFLOAT16, FLOAT32, FORMATS, NumberFormat
from fusewright.ir.ops import Op
from fusewright.ir.routines.contraction import Contraction, PaddedAxis
from fusewright.ir.safety.checks import equal
from fusewright.lowering.pixels import recoded
from fusewright.lowering.quantised_products import contract_quantised
from fusewright.lowering.rules.movement import read_or
from fusewright.lowering.table import (
    Lowering,
    Point,
    Scalar,
    assuming_elements,
    aten,
    math_type,
    may_be_empty,
    read,
    replaced,
    require,
    require_elements,
    rule,
)

_MOST_WIDENED_ROWS = 8
_LONGEST_TINY_SIDE = 4
_FEWEST_COLUMNS_IN_LANES = 64
_LONGEST_SMALL_SIDE = 64
_SHORTEST_CUT_DEPTH = 8192
_MOST_PARTS = 64
# A part holds whole groups of a weight that is stored as codes and scales, or it could not be decoded in the kernel.
_UNIT_OF_A_PART = 512


@functools.cache
def _bfloat16_instructions() -> list[str]:
    """This machine's instructions for bfloat16, which ATen uses."""
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return [name for name, present in features.items() if present and name.endswith("bf16")]


def require_faster_than_aten(op: Lowering, weight: Strided, rows: Index) -> None:
    if (
        op.products.has_aten
        and weight.dtype == torch.bfloat16
        and hint(rows) > _MOST_WIDENED_ROWS
        and weight.buffer not in op.products.quantised
    ):
        unused = [name for name in _bfloat16_instructions() if "amx" in name or not op.products.multiplies_bfloat16]
        require(not unused, "ATen is faster here, because it uses this CPU's bfloat16 instructions")


def _in_bfloat16(op: Lowering, result: Strided, rhs: Strided) -> Strided | None:
    """The right operand as bfloat16, if the target is to multiply that as it is. A few rows only wait for memory."""
    rows = product(result.sizes[1:-1])
    if not op.products.multiplies_bfloat16 or result.dtype != torch.float32 or typical(rows) <= _MOST_WIDENED_ROWS:
        return None
    if (narrow := op.products.widened.get(rhs.buffer)) is not None:
        return replace(rhs, buffer=narrow.buffer, offset=rhs.offset + narrow.offset)
    return rhs if rhs.dtype == torch.bfloat16 else None


class Unpadded(NamedTuple):
    """A convolution's left operand as windows on its input itself, in place of a padded copy."""

    lhs: Strided
    border: tuple[PaddedAxis, ...]


def contract(op: Lowering, result: Strided, lhs: Strided, rhs: Strided, unpadded: Unpadded | None = None) -> None:
    """Adds a contraction, in the format that suits its operands.

    An operand that is rounded or packed into words is copied anyway, and gets its padding then.
    """
    if 0 in lhs.sizes or 0 in rhs.sizes:
        op.define(result.buffer, lambda _: expr.const(0, result.dtype))
        return
    require_elements(*lhs.sizes, *rhs.sizes)
    if contract_quantised(op, result, lhs, rhs):
        return
    numbers = FORMATS[lhs.dtype]
    if (narrow := _in_bfloat16(op, result, rhs)) is not None:
        numbers = BFLOAT16
        rhs = narrow
    if numbers.k_step > 1:
        in_words = functools.partial(_in_words, op, numbers=numbers)
        lhs, rhs = recoded(lhs, in_words, has_windows=result.rank > 3 or rhs.rank > 3), in_words(rhs)
    may_round = numbers == FLOAT32 and op.may_round
    lhs, border = unpadded if unpadded is not None and numbers.k_step == 1 else (lhs, ())
    op.steps.append(Contraction(result, lhs, rhs, (op.origin,), numbers, border=border, may_round=may_round))


def _in_words(op: Lowering, x: Strided, numbers: NumberFormat) -> Strided:
    """A copy of `x` with every `k_step` terms along its last dimension in one word. Zeros fill up the last."""

    def word(point: Point) -> Expr:
        first = point[-1] * numbers.k_step
        zero = expr.const(0, x.dtype)
        return numbers.pack([read_or(x, [*point[:-1], first + at], zero) for at in range(numbers.k_step)])

    sizes = *x.sizes[:-1], arith.ceil_div(x.sizes[-1], numbers.k_step)
    return op.define(op.temporary(numbers.accumulator, sizes), word)


def _as_batch(matrix: Strided) -> Strided:
    return (
        matrix if matrix.rank == 3 else Strided(matrix.buffer, (1, *matrix.sizes), (0, *matrix.strides), matrix.offset)
    )


def matrix_product(op: Lowering, a: Strided, b: Strided) -> Strided:
    require(a.dtype.is_floating_point, "an integer product")
    require(a.dtype == b.dtype, "the operands' dtypes differ")
    if a.sizes[-1] == b.sizes[-2] == 1 and a.sizes[:-2] == b.sizes[:-2]:
        # Nothing is summed, so it is an ordinary broadcast product.
        products = op.temporary(math_type(a.dtype), (*a.sizes[:-1], b.sizes[-1]))
        return op.define(products, lambda at: read(a, at, products.dtype) * read(b, at, products.dtype))
    if a.rank == 3 and a.sizes[0] == b.sizes[0] != 1 and b.strides[0] == 0:
        return _with_shared_right(op, a, Strided(b.buffer, b.sizes[1:], b.strides[1:], b.offset))
    is_weight_first = a.buffer in op.products.quantised and b.buffer not in op.products.quantised
    if a.sizes[-2] != 1 and (b.sizes[-1] == 1 or is_weight_first):
        # One column would leave the lanes empty, and only a right operand can be read as codes.
        swapped = [*range(a.rank - 2), a.rank - 1, a.rank - 2]
        return matrix_product(op, b.permute(swapped), a.permute(swapped)).permute(swapped)
    require_faster_than_aten(op, b, a.sizes[-2])
    dtype = math_type(a.dtype)
    if a.dtype != dtype:
        a = op.define(op.temporary(dtype, a.sizes), functools.partial(read, a))
    sums = op.temporary(FORMATS[dtype].accumulator, (*a.sizes[:-1], b.sizes[-1])).whole
    if b.buffer not in op.products.quantised and a.rank == 2:
        if _is_tiny_beside_its_columns(a, b):
            return op.define(sums.buffer, functools.partial(_chain_of_products, a, b))
        if _has_few_results_of_long_sums(a, b):
            return _in_parts(op, sums, a, b)
    if isinstance(a.sizes[-1], Symbolic) and may_be_empty(a.sizes[-1]):
        return _with_any_depth(op, sums, a, b)
    contract(op, _as_batch(sums), _as_batch(a), _as_batch(b).permute([0, 2, 1]))
    return sums


def _with_any_depth(op: Lowering, sums: Strided, a: Strided, b: Strided) -> Strided:
    """A product whose sums may have no terms: zeros, which are replaced if there are any."""
    depth = a.sizes[-1]
    sides = depth, b.sizes[-2]
    op.demand(equal(*sides), "matrices of {} columns and {} rows cannot be multiplied", sides)
    op.define(sums.buffer, lambda _: expr.const(0, sums.dtype))
    body = op.part(f"terms{len(op.steps)}")
    at_least_one = arith.maximum(depth, 1)
    a, b = (replace(x, sizes=tuple(replaced(x.sizes, x.rank + dim, at_least_one))) for x, dim in ((a, -1), (b, -2)))
    with assuming_elements(lambda size: size in sums.sizes):
        body.update(sums, functools.partial(read, matrix_product(body, a, b)))
    op.steps.append(for_loop(arith.minimum(depth, 1), body.steps, op.origin))
    return sums


def _are_fixed_and_at_most(longest: int, *sizes: Index) -> bool:
    return all(isinstance(size, int) and 0 < size <= longest for size in sizes)


def _is_tiny_beside_its_columns(a: Strided, b: Strided) -> bool:
    """Whether it is like `rotation @ points.T`, where a vector along the depth would be nearly empty."""
    is_tiny = _are_fixed_and_at_most(_LONGEST_TINY_SIDE, *a.sizes)
    return is_tiny and b.strides[0] == 1 and typical(b.sizes[1]) >= _FEWEST_COLUMNS_IN_LANES


def _chain_of_products(a: Strided, b: Strided, point: Point) -> Expr:
    row, column = point
    total = expr.const(0, a.dtype)
    for k in range(hint(a.sizes[1])):
        total = expr.apply(Op.FMA, read(a, [row, k]), read(b, [k, column], a.dtype), total)
    return total


def _has_few_results_of_long_sums(a: Strided, b: Strided) -> bool:
    """Whether a deep product has too few tiles for the threads."""
    rows, depth = a.sizes
    columns = b.sizes[1]
    is_small = _are_fixed_and_at_most(_LONGEST_SMALL_SIDE, rows, columns)
    return is_small and isinstance(depth, int) and depth >= _SHORTEST_CUT_DEPTH


def _in_parts(op: Lowering, sums: Strided, a: Strided, b: Strided) -> Strided:
    """Split-K: equal parts of the depth are a batch of products, and what is left over is one more.

    The cut depends on sizes alone, and so do the answers.
    """
    depth = hint(a.sizes[1])
    length = hint(arith.round_up(depth // _MOST_PARTS, _UNIT_OF_A_PART))
    parts, rest = divmod(depth, length)

    def total(count: int, length: int, start: int) -> Strided:
        def cut(x: Strided) -> Strided:
            sizes = (count, x.sizes[0], length)
            strides = (length * x.strides[1], *x.strides)
            return Strided(x.buffer, sizes, strides, x.address([0, start]))

        partial = op.temporary(sums.dtype, (count, *sums.sizes)).whole
        contract(op, partial, cut(a), cut(b.permute([1, 0])))
        return op.reduce(Combine.SUM, sums.dtype, partial, [0], functools.partial(read, partial))

    totals = [total(parts, length, 0), *([total(1, rest, parts * length)] if rest else [])]
    return op.define(sums.buffer, lambda at: functools.reduce(Expr.__add__, (read(each, [0, *at]) for each in totals)))


def _with_shared_right(op: Lowering, a: Strided, b: Strided) -> Strided:
    """Multiplies a batch by one matrix, as more rows. `matmul` leaves it a batch where joining would take a copy."""
    batch, rows, depth = a.sizes
    if rows != 1 and a.strides[0] != rows * a.strides[1]:
        a = op.define(op.temporary(a.dtype, a.sizes), functools.partial(read, a))
    row_stride = a.strides[0 if rows == 1 else 1]
    sums = matrix_product(op, Strided(a.buffer, (batch * rows, depth), (row_stride, a.strides[2]), a.offset), b)
    return Strided(sums.buffer, (batch, rows, b.sizes[1]), (rows * sums.strides[0], *sums.strides), sums.offset)


@rule(aten.mm.default, aten.bmm.default)
def _mm(op: Lowering, a: Strided, b: Strided) -> None:
    op.define(op.result, functools.partial(read, matrix_product(op, a, b)))


@rule(aten.addmm.default, aten.baddbmm.default)
def _addmm(op: Lowering, bias: Strided, a: Strided, b: Strided, beta: Scalar, alpha: Scalar) -> None:
    require(alpha != 0, "BLAS libraries disagree on NaN times an alpha of 0")
    require(bias.dtype == a.dtype, "the operands' dtypes differ")
    sums = matrix_product(op, a, b)

    def body(point: Point) -> Expr:
        value = read(sums, point) * read(alpha, [], sums.dtype)
        # A beta of 0 ignores the bias, NaN included.
        return value if beta == 0 else value + read(bias, point, sums.dtype) * read(beta, [], sums.dtype)

    op.define(op.result, body)


@rule(aten._int_mm.default)
def _int_mm(op: Lowering, a: Strided, b: Strided) -> None:
    require(a.dtype in BYTE_TYPES and b.dtype == torch.int8, "eager refuses these dtypes")
    sums = op.temporary(torch.int32, op.result.sizes).whole
    offset = FORMATS[a.dtype].rhs_offset
    contract(op, _as_batch(sums), _as_batch(a), _as_batch(b).permute([0, 2, 1]))
    totals = op.reduce(Combine.SUM, torch.int32, a, [1], functools.partial(read, a, dtype=torch.int32))
    op.define(op.result, lambda at: read(sums, at) - read(totals, at) * offset if offset else read(sums, at))


def _column(vector: Strided) -> Strided:
    return Strided(vector.buffer, (*vector.sizes, 1), (*vector.strides, 1), vector.offset)


@rule(aten.dot.default)
def _dot(op: Lowering, a: Strided, b: Strided) -> None:
    require(a.dtype == b.dtype and a.dtype.is_floating_point, "the operands are not floats of one dtype")
    require(a.rank == 1 and a.sizes == b.sizes, "the vectors may differ in length")
    dtype = math_type(a.dtype)
    total = op.reduce(Combine.SUM, dtype, a, [0], lambda at: read(a, at, dtype) * read(b, at, dtype))
    op.define(op.result, lambda _: read(total, [0]))


@rule(aten.mv.default)
def _mv(op: Lowering, matrix: Strided, vector: Strided) -> None:
    sums = matrix_product(op, matrix, _column(vector))
    op.define(op.result, lambda point: read(sums, [*point, 0]))
