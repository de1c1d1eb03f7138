"""Splits a training graph into forward and backward, which decides what is saved and what is recomputed."""

from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusewright.capture.passes.saved_images import save_channels_last
from fusewright.ir.program import leaves
from fusewright.lowering.nodes import add_call
from fusewright.lowering.table import aten
from fusewright.support import torch_private
from fusewright.support.torch_private import storage_of


def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Min-cut, which here also recomputes cheap values that backward must store, such as a matmul's operand.

    They then pass through the arena one layer at a time, and a transformer saves a third less.
    """
    _widen_log_sums(joint.graph)
    _save_reads_of_changing_inputs(joint.graph)
    with torch_private.aot_config.patch(ban_recompute_materialized_backward=False):
        forward, backward = torch_private.min_cut_partition(joint, *args, **kwargs)
    save_channels_last(forward, backward, kwargs["num_fwd_outputs"])
    return forward, backward


def _widen_log_sums(graph: fx.Graph) -> None:
    """PyTorch 2.11 traces the log-sum-exp that float64 attention saves as float32."""
    for node in graph.find_nodes(op="call_function", target=aten._scaled_dot_product_flash_attention_for_cpu.default):
        result, logs = node.meta["val"]
        if result.itemsize > logs.itemsize:
            with logs.fake_mode:
                logs = logs.to(result.dtype)
            node.meta["val"] = result, logs
            for part in node.users:
                part.meta["val"] = node.meta["val"][part.args[1]]


def _storages(*nodes: Any) -> set[int | None]:
    return {storage_of(each) for node in nodes for each in leaves(node.meta.get("val"))} - {None}


def _save_reads_of_changing_inputs(graph: fx.Graph) -> None:
    """Backward must not recompute from an input that may hold other values by then."""
    placeholders = graph.find_nodes(op="placeholder")
    inputs = _storages(*placeholders)
    trained = _storages(*(node for node in placeholders if getattr(node.meta.get("tensor_meta"), "requires_grad", 0)))
    overwritten = _storages(*(node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)))
    for node in list(graph.nodes):
        sources = _storages(*node.all_input_nodes)
        if not sources & inputs or _storages(node) <= sources:  # a view or a size holds no values of its own
            continue
        if "recompute" in node.meta:  # in a checkpoint
            for source in node.all_input_nodes:
                if _storages(source) & overwritten:
                    _read_saved_copy(node, source)
        elif sources & overwritten or sources <= inputs - trained or _is_snapshot(node):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _read_saved_copy(node: fx.Node, source: fx.Node) -> None:
    copy = add_call(aten.clone.default, (source,), {}, before=node, meta={"recompute": CheckpointPolicy.MUST_SAVE})
    node.replace_input_with(source, copy)


def _is_snapshot(node: fx.Node) -> bool:
    """A clone, or autocast's copy of a weight. Eager saves these, so a program may update the original."""
    if node.target is aten._to_copy.default:
        return bool(node.meta["val"].itemsize < node.all_input_nodes[0].meta["val"].itemsize)
    return node.target is aten.clone.default
