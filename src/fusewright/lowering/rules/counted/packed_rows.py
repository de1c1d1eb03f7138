"""`take_rows`, with which `demand/` packs rows and puts them back."""

from typing import Any

import torch
from torch import Tensor

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import product
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr
from fusewright.ir.rewrite import lookup
from fusewright.lowering.table import Lowering, Point, read, rule

_library = torch.library.Library("fusewright", "FRAGMENT")
# The first `row_dims` dimensions of `x`, flattened, number its rows.
_library.define("take_rows(Tensor x, Tensor positions, int row_dims) -> Tensor")
take_rows: Any = torch.ops.fusewright.take_rows.default


@rule(take_rows)
def _take_rows(op: Lowering, x: Strided, positions: Strided, row_dims: int) -> None:
    rows = x.sizes[:row_dims]

    def element(at: Point) -> Expr:
        row = lookup(read(positions, at[: positions.rank]), product(rows), is_own=True)
        return read(x, [*arith.unflatten(row, rows), *at[positions.rank :]])

    op.define(op.result, element)


def _in_eager(x: Tensor, positions: Tensor, row_dims: int) -> Tensor:
    return x.reshape(x.shape[:row_dims].numel(), *x.shape[row_dims:])[positions].contiguous()


_library.impl("take_rows", _in_eager, "CPU")
_library.impl("take_rows", lambda x, positions, dims: x.new_empty(*positions.shape, *x.shape[dims:]), "Meta")
