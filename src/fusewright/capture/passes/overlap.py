"""Inputs that share memory.

A functional graph reads every input before it writes any, so it is wrong for a call in which a
mutated input overlaps another. Graphs are traced as if inputs were apart, and such calls run unfused.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.ir.program import leaves
from fusewright.support import torch_private
from fusewright.support.torch_private import is_plain


def traced_apart(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """The example inputs, with a stand-in of its own for each that shares its storage with another."""
    storages = [torch_private.storage_id(each.untyped_storage()) if is_plain(each) else None for each in inputs]
    users = Counter(storages)
    apart = list(inputs)
    # Only `as_strided` needs the offset.
    keeps_offsets = any("as_strided" in str(node.target) for node in module.graph.nodes)
    fakes = leaves([node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")])
    for number, fake in enumerate(fakes):
        if storages[number] is not None and users[storages[number]] > 1 and isinstance(fake, torch_private.FakeTensor):
            with fake.fake_mode, torch.enable_grad():
                apart[number] = _stand_in(fake, fake.storage_offset() if keeps_offsets else 0)
    return apart


def _last_offset(tensor: torch.Tensor) -> int:
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _stand_in(fake: torch.Tensor, offset: int) -> torch.Tensor:
    last = offset + _last_offset(fake)
    memory = torch.empty(
        torch.sym_max(last + 1, 0), dtype=fake.dtype, device=fake.device, requires_grad=not fake.is_leaf
    )
    stand_in = memory.clone().as_strided(fake.shape, fake.stride(), offset)
    stand_in = stand_in.conj() if fake.is_conj() else stand_in
    stand_in = torch_private.negated_view(stand_in) if fake.is_neg() else stand_in
    return stand_in.detach().requires_grad_(fake.requires_grad) if fake.is_leaf else stand_in


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    return start, start + (_last_offset(tensor) + 1) * tensor.itemsize


def written_inputs(graph: fx.GraphModule, writes: Sequence[bool] | None, count: int) -> set[int]:
    """Which of a traced function's `count` inputs may be written, going by the `writes` of its ATen graph, if known.

    The ATen graph takes the plain tensors inside a subclass, and effect tokens, which `writes` leaves out.
    """
    sources = [
        at for at in map(torch_private.source_position, graph.graph.find_nodes(op="placeholder")) if at is not None
    ]
    if writes is None or (any(writes) and len(sources) != len(writes)):
        return set(range(count))
    return {source for source, is_written in zip(sources, writes, strict=False) if is_written}


def mutation_overlaps(inputs: Sequence[Any], mutated: Collection[int]) -> bool:
    """Whether an input at one of the positions `mutated` shares memory with another, or with a tensor inside one."""
    spans = sorted(
        (*_span(tensor), number in mutated)
        for number, each in enumerate(inputs)
        for tensor in torch_private.plain_tensors_in(each)
        if tensor.numel()
    )
    any_end = 0
    mutated_end = 0
    for start, end, is_mutated in spans:
        if start < (any_end if is_mutated else mutated_end):
            return True
        any_end = max(any_end, end)
        mutated_end = max(mutated_end, end) if is_mutated else mutated_end
    return False
