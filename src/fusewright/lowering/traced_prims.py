"""Ops that Dynamo puts in a graph in the place of the user's, as it does for an optimizer's `addcmul_`."""

from fusewright.ir.expr import apply
from fusewright.ir.ops import Op
from fusewright.lowering.pointwise import unrounded
from fusewright.lowering.rules import RULES_BY_NAME, Lowering, Operand, require


def _fma(op: Lowering, *operands: Operand) -> None:
    dtype = op.result.dtype
    require(dtype.is_floating_point, "an integer multiply-add")
    op.define(op.result, lambda point: apply(Op.FMA, *(unrounded(each, point, dtype) for each in operands)))


RULES_BY_NAME["prims.fma.default"] = _fma
