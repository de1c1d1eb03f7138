"""Rewrites random ops into the few that have rules.

PyTorch's partitioner knows those few to be random. It would merge two equal calls of the others.
"""

from typing import Any

import torch

from fusewright.lowering.table import aten, math_type

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _like(op: Any) -> Any:
    def decomposition(x: torch.Tensor, *limits: int, **options: Any) -> Any:
        like = aten.empty_like(x, **options)
        return aten.copy(like, op(*limits, like.shape, dtype=like.dtype, device=like.device))

    return decomposition


def _draws(x: torch.Tensor, generator: object) -> bool:
    return generator is None and x.dtype in _FLOATS


def _uniform(x: torch.Tensor, low: float = 0.0, high: float = 1.0, *, generator: object = None) -> Any:
    if not _draws(x, generator) or not max(abs(low), abs(high), high - low) <= torch.finfo(x.dtype).max or low > high:
        return NotImplemented
    drawn = (torch.rand_like(x, dtype=math_type(x.dtype)) * (high - low) + low).to(x.dtype)
    # Rounding may reach the upper limit, which is excluded.
    return aten.copy(x, torch.where(drawn >= high, low, drawn))


def _normal(x: torch.Tensor, mean: float = 0.0, std: float = 1.0, *, generator: object = None) -> Any:
    if not _draws(x, generator):
        return NotImplemented
    return aten.copy(x, aten.normal.float_float(mean, std, x.shape, dtype=x.dtype, device=x.device))


def _exponential(x: torch.Tensor, lambd: float = 1.0, *, generator: object = None) -> Any:
    if not _draws(x, generator) or not lambd > 0:
        return NotImplemented
    wide = math_type(x.dtype)
    # Samplers divide by these, so none may be 0.
    unit = torch.rand_like(x, dtype=wide).clamp_min(torch.finfo(wide).eps / 4)
    return aten.copy(x, torch.log1p(-unit) / -lambd)


RANDOM_DECOMPOSITIONS = {
    aten.randn_like.default: _like(aten.randn.default),
    aten.randint_like.default: _like(aten.randint.default),
    aten.randint_like.low_dtype: _like(aten.randint.low),
    aten.uniform.default: _uniform,
    aten.normal_functional.default: _normal,
    aten.exponential.default: _exponential,
}
