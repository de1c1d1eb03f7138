"""Makes a product read the codes of a quantised weight, with its other operand rounded to match."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, hint, product, typical
from fusewright.ir.buffer import Strided
from fusewright.ir.formats import ROUNDED_INT8
from fusewright.ir.program import Definition
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import Quantised
from fusewright.ir.routines.quantised import GROUP, PANEL, RECORD_WORDS, QuantisedMatrix
from fusewright.lowering.pixels import recoded
from fusewright.lowering.rules.movement import read_or
from fusewright.lowering.table import Lowering, loops_over, read

_LONGEST_LINE = 256
_MOST_WINOGRAD_CHANNELS = 128
_FEWEST_WINOGRAD_PIXELS = 28 * 28


def contract_quantised(op: Lowering, result: Strided, lhs: Strided, rhs: Strided) -> bool:
    """Adds the product if `rhs` is some whole rows of a quantised matrix, and it gains. Says whether it did."""
    matrix = op.products.quantised.get(rhs.buffer)
    if matrix is None or result.dtype != torch.float32 or (first := _first_panel(matrix, rhs)) is None:
        return False
    has_unit_stride = lhs.rank == 7 and lhs.strides[2:4] == lhs.strides[4:6]
    if has_unit_stride and suits_winograd(rhs.sizes[2:-1], hint(rhs.sizes[-1]), typical(product(lhs.sizes[2:4]))):
        return False
    round_rows = functools.partial(_round_lines if rhs.rank > 3 else _round_rows, op, matrix.factors)
    records = recoded(lhs, round_rows, has_windows=result.rank > 3)
    if rhs.sizes[0] != 1:  # all batches share the weight, so they are only more rows
        result, records = (Strided(x.buffer, (1, *x.sizes), (0, *x.strides), x.offset) for x in (result, records))
    codes, scales = (
        replace(x, sizes=(arith.ceil_div(rhs.sizes[1], PANEL), *x.sizes[1:]), offset=x.offset + first * x.strides[0])
        for x in (matrix.codes, matrix.scales)
    )
    shape = Strided(codes.buffer, (1, *rhs.sizes[1:-1], records.sizes[-1]), (0,) * rhs.rank, 0)
    stored = Quantised(matrix.format, codes, scales)
    op.steps.append(Contraction(result, records, shape, (op.origin,), ROUNDED_INT8, stored))
    return True


def suits_winograd(taps: Sequence[Index], channels: int, pixels: int) -> bool:
    """Whether at stride 1, Winograd's method in floats is sooner than any integers but those of one VNNI sum."""
    return tuple(taps) == (3, 3) and channels <= _MOST_WINOGRAD_CHANNELS and pixels >= _FEWEST_WINOGRAD_PIXELS


def _summed(view: Strided, start: int) -> list[tuple[Index, Index]]:
    """The size and stride of each tap that moves, and of the depth."""
    pairs = list(zip(view.sizes[start:], view.strides[start:], strict=True))
    return [each for each in pairs[:-1] if each[0] != 1] + pairs[-1:]


def _first_panel(matrix: QuantisedMatrix, rhs: Strided) -> Index | None:
    """The panel of the matrix at which `rhs` starts, or None if it is not whole rows from the start of one.

    It may be known only at run time, as an expert's is. The bounds pass then checks it.
    """
    whole = matrix.view
    columns = rhs.sizes[1]
    offset = rhs.offset
    is_shared = rhs.sizes[0] == 1 or rhs.strides[0] == 0
    if not is_shared or rhs.strides[1] != whole.strides[0] or _summed(rhs, 2) != _summed(whole, 1):
        return None
    if not isinstance(columns, int) or (first := arith.exact_quotient(offset, whole.strides[0] * PANEL)) is None:
        return None
    return first if not isinstance(first, int) or 0 <= first * PANEL <= hint(whole.sizes[0]) - columns else None


def _round_lines(op: Lowering, factors: Strided, x: Strided) -> Strided:
    """As `_round_rows`. Pixels of few channels are rounded a line of the image at a time, which is quicker."""
    width = x.buffer.sizes[-1]
    depth = x.sizes[-1]
    is_short = isinstance(width, int) and depth in (GROUP, 2 * GROUP) and width <= _LONGEST_LINE
    if not (is_short and x.strides == (depth, 1)) or (lines := arith.exact_quotient(x.sizes[0], width)) is None:
        return _round_rows(op, factors, x)
    in_lines = Strided(x.buffer, (lines, width * depth), (width * depth, 1), x.offset)
    records = _round_rows(op, factors, in_lines)
    groups = arith.floor_div(depth, GROUP)
    return Strided(records.buffer, (x.sizes[0], groups), (groups * RECORD_WORDS, RECORD_WORDS), 0)


def _round_rows(op: Lowering, factors: Strided, x: Strided) -> Strided:
    """Rounds `x` into a new buffer, and gives a view like `x` whose last dimension counts records."""
    sizes = (*x.sizes[:-1], arith.ceil_div(x.sizes[-1], GROUP), RECORD_WORDS)
    records = replace(op.temporary(torch.float32, sizes), rounding=ROUNDED_INT8)
    # Dimensions in their logical order make equal rows give equal definitions, which are then computed once.
    axes, point = loops_over(Strided(records, records.sizes[:-2], records.strides[:-2], 0))
    k = Var(records.sizes[-2] * GROUP)
    value = read_or(x, [*point, k], expr.const(0, torch.float32)) * read(factors, [arith.mod(k, factors.numel)])
    index = records.whole.address([*point, 0, 0])
    op.steps.append(Definition(records, axes, index, value, (op.origin,), reduced=(k,)))
    return Strided(records, records.sizes[:-1], records.strides[:-1], 0)
