"""Rewrites each `_foreach` op, which optimizers are made of, into one plain op per tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fusewright.lowering.table import aten
from fusewright.support import torch_private

_NAMED_ALIKE = (
    "abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp log log10 log1p "
    "log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"
)


def _with_factor(op: Any) -> Callable[..., Any]:
    return lambda x, a, b, value=1: op(x, a, b, value=value)


def _norm(x: torch.Tensor, ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    return torch.linalg.vector_norm(x, ord, dtype=dtype)


_PER_TENSOR: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _NAMED_ALIKE.split()},
    "addcdiv": _with_factor(torch.addcdiv),
    "addcmul": _with_factor(torch.addcmul),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": _norm,
    "copy": aten.copy.default,
    "zero": torch.zeros_like,
}


def _each(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    count = next(len(each) for each in args if isinstance(each, list | tuple))
    columns = (each if isinstance(each, list | tuple) else [each] * count for each in args)
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def foreach_decompositions() -> dict[Any, Any]:
    table = {}
    for name, function in _PER_TENSOR.items():
        packet = getattr(aten, f"_foreach_{name}")
        # A tensor of factors would have to be read on the host.
        for overload in set(packet.overloads()) - ({"Tensor"} if name.startswith("addc") else set()):
            op = getattr(packet, overload)
            if not torch_private.schema(op).is_mutable:
                table[op] = functools.partial(_each, function)
    return table
