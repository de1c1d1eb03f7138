"""Running sums and products."""

import functools

import torch

from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.ordered import Scan
from fusewright.lowering.table import Lowering, aten, loops_over, math_type, read, require, rule, wrap_dim


def _scan(combine: Combine, op: Lowering, x: Strided, dim: int, **_: object) -> None:
    result = op.result
    require(result.dtype != torch.bool, "eager refuses a scan of bools")
    if not x.rank or x.sizes[dim] == 1 or 0 in x.sizes:
        op.define(result, functools.partial(read, x))
        return
    loops, point = loops_over(result.whole)
    along = tuple(axis for axis in loops if axis is point[wrap_dim(dim, x.rank)])
    # Eager's running value is this wide too.
    wide = torch.float64 if result.dtype == torch.float32 else math_type(result.dtype)
    axes = tuple(axis for axis in loops if axis not in along)
    value = read(x, point, result.dtype).to(wide)
    op.steps.append(Scan(result, axes, result.whole.address(point), value, (op.origin,), combine, along))


rule(aten.cumsum.default)(functools.partial(_scan, Combine.SUM))
rule(aten.cumprod.default)(functools.partial(_scan, Combine.PROD))
