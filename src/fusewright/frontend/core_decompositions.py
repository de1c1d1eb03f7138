"""Core and common ATen ops that are rewritten into ops with rules."""

import functools
from typing import Any

from fusewright import torch_private
from fusewright.lowering.rules import aten

_DECOMPOSED = "hardshrink softshrink"


@functools.cache
def core_decompositions() -> dict[Any, Any]:
    return dict(torch_private.get_decompositions([getattr(aten, name) for name in _DECOMPOSED.split()]))
