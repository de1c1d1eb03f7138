"""A grouped product, by which a mixture of experts multiplies each run of rows by a weight of its own.

for each expert:                     the host loads where its rows begin and end
    if it has any:                   so the weights of the others are never read
        result[rows] = x[rows] @ weights[expert]
"""

import functools
import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Symbol, hint
from fusewright.ir.buffer import Strided
from fusewright.ir.control import for_loop, load_integer
from fusewright.ir.safety.checks import SizeCheck, all_of
from fusewright.lowering.control import row_of
from fusewright.lowering.rules.contractions import matrix_product
from fusewright.lowering.rules.movement import read_or
from fusewright.lowering.table import RULES_BY_NAME, Lowering, aten, read, require, require_elements, rule

# ATen's operator can be traced only for bfloat16, so transformers has this one for the other dtypes. A Program holds
# Fusewright's in its place, and so loads without transformers.
TRANSFORMERS_GROUPED_MM = "transformers.grouped_mm_fallback.default"
_library = torch.library.Library("fusewright", "FRAGMENT")
_library.define("grouped_mm(Tensor input, Tensor weight, Tensor offs) -> Tensor")
grouped_mm: Any = torch.ops.fusewright.grouped_mm.default
GROUPED_PRODUCTS = (str(grouped_mm), str(aten._grouped_mm.default), TRANSFORMERS_GROUPED_MM)


def _in_eager(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    result = x.new_zeros(x.shape[0], weights.shape[2])
    for weight, (start, end) in zip(weights, itertools.pairwise([0, *ends.tolist()]), strict=False):
        result[start:end] = x[start:end] @ weight
    return result


_library.impl("grouped_mm", _in_eager, "CompositeExplicitAutograd")
_library.impl("grouped_mm", lambda x, weights, _: x.new_empty(x.shape[0], weights.shape[2]), "Meta")


@rule(grouped_mm, aten._grouped_mm.default)
def _grouped_mm(op: Lowering, x: Strided, weights: Strided, ends: Strided | None, bias: Any = None, *_: object) -> None:
    require(ends is not None and bias is None and (x.rank, weights.rank) == (2, 3), "it groups something but rows")
    assert ends is not None
    require(ends.sizes == weights.sizes[:1] and not ends.dtype.is_floating_point, "the offsets do not fit the weights")
    require_elements(*x.sizes, *weights.sizes)
    rows = x.sizes[0]
    experts = weights.sizes[0]
    zero = expr.const(0, torch.int64)
    limits = op.define(op.temporary(torch.int64, [experts + 1]), lambda at: read_or(ends, [at[0] - 1], zero))
    op.define(op.result, lambda _: expr.const(0, op.result.dtype))

    expert = Symbol("expert", 0, 0)
    start = Symbol("first_row", 0, 0)
    end = Symbol("end_row", 0, -(-hint(rows) // hint(experts)))
    # The limit tells the planner how much room the sums may need.
    count = arith.minimum(arith.maximum(end - start, 1), rows)
    chosen = op.part("expert")

    def own_rows(matrix: Strided) -> Strided:
        return replace(matrix, sizes=(count, matrix.sizes[1]), offset=matrix.offset + start * matrix.strides[0])

    sums = matrix_product(chosen, own_rows(x), row_of(weights, expert))
    chosen.update(own_rows(op.result.whole), functools.partial(read, sums))
    body = [
        load_integer(start, row_of(limits, expert), op.origin),
        load_integer(end, row_of(limits, expert + 1), op.origin),
        for_loop(arith.minimum(end - start, 1), chosen.steps, op.origin),
    ]
    message = "the offsets must rise within the {} rows, but go from {} to {}"
    check = SizeCheck(all_of([end - start, rows - end]), message, (rows, start, end), op.origin)
    loop = for_loop(experts, body, op.origin, expert)
    op.steps.append(replace(loop, bodies=(replace(loop.bodies[0], checks=(check,)),)))


RULES_BY_NAME[TRANSFORMERS_GROUPED_MM] = _grouped_mm
