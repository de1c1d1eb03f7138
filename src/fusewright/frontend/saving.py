"""Splits a training graph into forward and backward, which decides what is saved and what is recomputed."""

from collections.abc import Iterator
from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusewright import torch_private
from fusewright.ir.program import leaves
from fusewright.lowering.rules import aten
from fusewright.torch_private import storage_of


def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Min-cut, which here also recomputes cheap values that backward must store, such as a matmul's operand.

    They then pass through the arena one layer at a time, and a transformer saves a third less.
    """
    for node in _readers_of_changing_inputs(joint.graph):
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    with torch_private.aot_config.patch(ban_recompute_materialized_backward=False):
        return torch_private.min_cut_partition(joint, *args, **kwargs)


def _storages(*nodes: Any) -> set[int | None]:
    return {storage_of(each) for node in nodes for each in leaves(node.meta.get("val"))} - {None}


def _readers_of_changing_inputs(graph: fx.Graph) -> Iterator[fx.Node]:
    """What backward must not recompute, because the input may hold other values by then."""
    placeholders = graph.find_nodes(op="placeholder")
    inputs = _storages(*placeholders)
    trained = _storages(*(node for node in placeholders if getattr(node.meta.get("tensor_meta"), "requires_grad", 0)))
    overwritten = _storages(*(node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)))
    for node in graph.nodes:
        read = inputs & _storages(*node.all_input_nodes)
        if not read or _storages(node) <= read:  # a view or a size holds no values of its own
            continue
        # Programs clone a tensor, or cast a buffer, and so may update it before backward.
        is_snapshot = node.target is aten.clone.default or (node.target is aten._to_copy.default and not read & trained)
        is_checkpointed = "recompute" in node.meta
        if read & overwritten or (is_snapshot and not is_checkpointed):
            yield node
