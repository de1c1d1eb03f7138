"""`rows_of(mask)` lists the rows that a mask keeps, so that the ops after it can run on those alone.

If it keeps none, the list is `[0]`. No op on the rows then needs a case for having none.
"""

from typing import Any

import torch
from torch import Tensor

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import hint
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import apply
from fusewright.ir.ops import Op
from fusewright.lowering.learning import Learning, learns_size
from fusewright.lowering.rules.counted.chosen import Chosen
from fusewright.lowering.table import read, require, rule
from fusewright.support import torch_private

_library = torch.library.Library("fusewright", "FRAGMENT")
_library.define("rows_of(Tensor mask) -> Tensor", tags=(torch.Tag.dynamic_output_shape,))
rows_of: Any = torch.ops.fusewright.rows_of.default


def _in_eager(mask: Tensor) -> Tensor:
    rows = mask.nonzero()[:, 0].contiguous()
    return rows if len(rows) else rows.new_zeros(1)


def _in_tracing(mask: Tensor) -> Tensor:
    count = torch_private.size_from_data(mask, least=1, most=mask.shape[0])
    return mask.new_empty(count, dtype=torch.int64)


_library.impl("rows_of", _in_eager, "CompositeExplicitAutograd")
torch.library.register_fake("fusewright::rows_of", _in_tracing, lib=_library)


@rule(rows_of)
@learns_size
def _rows_of(op: Learning, mask: Strided) -> None:
    require(mask.rank == 1, "the mask is not a vector")
    kept = Chosen(op, mask.sizes, lambda at: read(mask, at, torch.bool))
    count = op.define(op.temporary(torch.int64, ()), lambda _: apply(Op.MAXIMUM, read(kept.count, []), 1))
    op.size_results(count, least=1, most=arith.maximum(kept.most, 1), hint=hint(kept.most))
    kept.write_positions(op.result)
