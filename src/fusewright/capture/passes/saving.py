"""Splits a training graph into forward and backward, which decides what is saved and what is recomputed."""

from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fusewright.capture.passes.saved_images import save_channels_last
from fusewright.demand import NOTES, skip_unread_rows
from fusewright.ir.program import leaves
from fusewright.lowering.nodes import add_call
from fusewright.lowering.table import aten
from fusewright.support import torch_private
from fusewright.support.errors import CompileError
from fusewright.support.torch_private import storage_of


def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Splits a joint graph by min-cut, and also recomputes cheap values that backward stores, as a matmul's operand.

    They then pass through the arena one layer at a time, and a transformer saves a third less.
    """
    _widen_log_sums(joint.graph)
    try:
        joint, notes = skip_unread_rows(joint)
    except Exception as error:
        # It runs inside AOTAutograd, where a fault of ours would pass for something that PyTorch cannot trace.
        raise CompileError(f"cannot find the rows that training may skip: {error!r}") from error
    may_change = _inputs_that_may_change(joint.graph)
    _save_reads_of_changing_inputs(joint.graph, may_change)
    with (
        torch_private.aot_config.patch(ban_recompute_materialized_backward=False),
        torch_private.replacing("choose_saved_values", _choose_saved_values),
    ):
        forward, backward = torch_private.min_cut_partition(joint, *args, **kwargs)
    _save_copies_of_inputs(forward, kwargs["num_fwd_outputs"], may_change - _offsets_of_gradients(backward.graph))
    save_channels_last(forward, backward, kwargs["num_fwd_outputs"])
    forward.meta[NOTES] = notes
    backward.meta[NOTES] = ()
    return forward, backward


def _choose_saved_values(joint: fx.Graph, node_info: Any, *args: Any, **kwargs: Any) -> list[fx.Node]:
    """PyTorch's choice of values to save, and every result that may differ if it is computed again.

    Under a small memory budget PyTorch would draw random numbers again. What backward does not read is dropped.
    """
    saved = dict.fromkeys(torch_private.choose_saved_values(joint, node_info, *args, **kwargs))
    for node in filter(_may_not_repeat, node_info.required_fw_nodes):
        results = node.users if isinstance(node.meta.get("val"), list | tuple) else [node]
        saved |= {each: None for each in results if isinstance(each.meta.get("val"), torch.Tensor)}
    return list(saved)


def _may_not_repeat(node: fx.Node) -> bool:
    """Whether running it again may give other values. A checkpoint replays the generator's state."""
    if not isinstance(node.target, torch_private.OpOverload) or _is_in_checkpoint(node):
        return False
    is_custom = node.target.namespace not in ("aten", "prims", "_c10d_functional")
    # This attention counts as random, though it has no dropout.
    is_attention = node.target is aten._scaled_dot_product_flash_attention_for_cpu.default
    return is_custom or (torch.Tag.nondeterministic_seeded in node.target.tags and not is_attention)


def _is_in_checkpoint(node: fx.Node) -> bool:
    return node.meta.get("recompute") in (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


def _widen_log_sums(graph: fx.Graph) -> None:
    """Corrects the dtype of the log-sum-exp that float64 attention saves, which PyTorch 2.11 traces as float32."""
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


def _overwritten(graph: fx.Graph) -> set[int | None]:
    return _storages(*(node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)))


def _inputs_that_may_change(graph: fx.Graph) -> set[int | None]:
    """The storages that may hold other values by the time of backward, in a program that is right in eager.

    Those are the inputs that forward overwrites, and any that eager's backward does not read.
    """
    readers = (node for node in graph.nodes if torch_private.is_of_backward(node) or "recompute" in node.meta)
    read_by_eager = _storages(*(source for node in readers if node.op != "output" for source in node.all_input_nodes))
    return (_storages(*graph.find_nodes(op="placeholder")) - read_by_eager) | _overwritten(graph)


def _offsets_of_gradients(backward: fx.Graph) -> set[int | None]:
    """The storages of the integers that backward returns, which are the offsets and lengths of jagged gradients.

    PyTorch tells ragged sizes apart by the identity of those tensors, so a copy would not do.
    """
    returned = ((node, node.meta.get("val")) for node in backward.output_node().all_input_nodes)
    return _storages(*(node for node, value in returned if getattr(value, "dtype", None) in (torch.int32, torch.int64)))


def _save_copies_of_inputs(forward: fx.GraphModule, results: int, may_change: set[int | None]) -> None:
    """Gives backward a copy of each saved input that may change, or view of one, whatever the partitioner chose."""
    output = forward.graph.output_node()
    outputs: list[Any] = list(leaves(output.args[0]))
    first_op = next(node for node in forward.graph.nodes if node.op != "placeholder")
    for at, node in enumerate(outputs[results:], results):
        if _storages(node) & may_change:
            after_node = first_op if node.op == "placeholder" else node.next
            outputs[at] = add_call(aten.clone.default, (node,), {}, before=after_node, meta={})
    output.args = (tuple(outputs),)
    forward.recompile()


def _save_reads_of_changing_inputs(graph: fx.Graph, may_change: set[int | None]) -> None:
    """Saves what is computed from an input that may change, where a copy of that input is likely to cost more."""
    placeholders = graph.find_nodes(op="placeholder")
    inputs = _storages(*placeholders)
    trained = _storages(*(node for node in placeholders if getattr(node.meta.get("tensor_meta"), "requires_grad", 0)))
    overwritten = _overwritten(graph)
    for node in list(graph.nodes):
        sources = _storages(*node.all_input_nodes)
        if not sources & inputs or _storages(node) <= sources:  # a view or a size holds no values of its own
            continue
        if "recompute" in node.meta:  # in a checkpoint
            for source in node.all_input_nodes:
                if _storages(source) & overwritten:
                    _read_saved_copy(node, source)
        elif sources & overwritten or sources <= inputs - trained or _is_snapshot(node) or _shrinks(node, may_change):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _shrinks(node: fx.Node, storages: set[int | None]) -> bool:
    """Whether it is smaller than one of these that it reads, as some rows of a table are."""
    return any(_storages(each) & storages and _bytes(each) > _bytes(node) for each in node.all_input_nodes)


def _bytes(node: fx.Node) -> int:
    tensors = (each for each in leaves(node.meta.get("val")) if isinstance(each, torch.Tensor))
    return sum(torch_private.example_of(each.numel()) * each.itemsize for each in tensors)


def _read_saved_copy(node: fx.Node, source: fx.Node) -> None:
    copy = add_call(aten.clone.default, (source,), {}, before=node, meta={"recompute": CheckpointPolicy.MUST_SAVE})
    node.replace_input_with(source, copy)


def _is_snapshot(node: fx.Node) -> bool:
    """Whether a node is a clone, or autocast's copy of a weight.

    Eager saves these, so a program may update the original.
    """
    if node.target is aten._to_copy.default:
        return bool(node.meta["val"].itemsize < node.all_input_nodes[0].meta["val"].itemsize)
    return node.target is aten.clone.default
