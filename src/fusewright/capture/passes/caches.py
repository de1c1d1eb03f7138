"""Tells tracing which sizes are equal in the key and value caches of text generation."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fusewright.support import torch_private

# So many inputs of one shape are no coincidence.
_FEWEST_IN_A_FAMILY = 8


def tie_equal_sizes(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Guards that the tensors of a cache keep growing together.

    Dynamo gives each its own symbol for the length, so no two layers could share a kernel or a place in the arena.
    """
    families = defaultdict(list)
    for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False):
        example = node.meta.get("example_value")
        if isinstance(example, torch.Tensor) and example.layout == torch.strided and not example.is_nested:
            sizes = [(isinstance(size, int), torch_private.example_of(size)) for size in example.shape]
            if all(size for _, size in sizes):
                families[example.dtype, torch_private.declared_ranges(given), *sizes].append(example.shape)
    for first, *others in families.values():
        for shape in others if len(others) + 1 >= _FEWEST_IN_A_FAMILY else ():
            for size, model in zip(shape, first, strict=True):
                torch_private.check(size == model)


def attention_with_checked_sizes(query: Any, key: Any, value: Any, *_: Any, attn_mask: Any = None, **__: Any) -> Any:
    """Tells tracing what the op itself checks only when it runs."""
    torch_private.check(key.shape[-2] == value.shape[-2])
    if attn_mask is not None and isinstance(attn_mask.shape[-1], torch.SymInt) and attn_mask.shape[-1] != 1:
        torch_private.check(attn_mask.shape[-1] == key.shape[-2])
    return NotImplemented
