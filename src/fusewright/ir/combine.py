"""The ways in which a reduction combines its terms."""

from enum import StrEnum, auto

import torch

from fusewright.ir import expr
from fusewright.ir.expr import Expr
from fusewright.ir.ops import Op


class Combine(StrEnum):
    SUM = auto()
    PROD = auto()
    MAX = auto()
    MIN = auto()

    @property
    def op(self) -> Op:
        return {"sum": Op.ADD, "prod": Op.MUL, "max": Op.MAXIMUM, "min": Op.MINIMUM}[self]

    def identity(self, dtype: torch.dtype) -> Expr:
        if self in (Combine.SUM, Combine.PROD):
            return expr.const(self is Combine.PROD, dtype)
        if dtype == torch.bool:
            return expr.const(self is Combine.MIN, dtype)
        if dtype.is_floating_point:
            return expr.const(float("inf" if self is Combine.MIN else "-inf"), dtype)
        limits = torch.iinfo(dtype)
        return expr.const(limits.max if self is Combine.MIN else limits.min, dtype)
