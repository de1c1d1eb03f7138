"""What the lowering of a graph shares with that of its bodies, and which values it can generate code for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusewright.ir.program import Step, Value
from fusewright.lowering.seeds import Seeds
from fusewright.lowering.table import Products

DTYPES = frozenset(
    {
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    }
)

# Raises Unsupported unless a back end generates these steps of this op. It is asked first with no steps.
Coverage = Callable[[Any, Sequence[Step]], None]


@dataclass
class WholeGraph:
    checks: Mapping[str, Coverage]
    products: Products
    constants: dict[Value, object] = field(default_factory=dict)
    seeds: Seeds = field(default_factory=Seeds)


def obstacle_in(example: object, checks: Mapping[str, Coverage]) -> str | None:
    """Why generated code cannot touch such a value, if it cannot."""
    if not isinstance(example, torch.Tensor):
        return "takes or gives a value that only Python can compute"
    if example.device.type not in checks:
        return f"a tensor is on {example.device.type}"
    if example.layout != torch.strided or example.is_nested:
        return f"a tensor has layout {example.layout}"
    if example.dtype not in DTYPES:
        return f"a tensor is {example.dtype}"
    return "a tensor is lazily negated" if example.is_neg() else None
