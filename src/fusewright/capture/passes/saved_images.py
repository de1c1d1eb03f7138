"""Saves images for backward in the channels-last layout that convolutions give them, instead of in eager's.

    forward:    y -> clone(channels-last) -> clone(contiguous) -> the users of y
                            | saved
    backward:          placeholder        -> clone(contiguous) -> the users of y

Both graphs stay valid as they stand. Lowering then keeps each contiguous clone channels-last, so none of them copies.
"""

import operator

import torch
from torch import fx

from fusewright.ir.program import leaves
from fusewright.lowering.layout import CHANNELS_LAST_FORMATS, STAYS_CHANNELS_LAST
from fusewright.lowering.nodes import add_call
from fusewright.lowering.table import RULES, aten

# Fewer channels would leave the lanes empty.
_FEWEST_CHANNELS = 16
# By type of device. ATen takes a CPU's bfloat16 convolution, or a GPU's float64 one, in eager's layout.
_DTYPES = {
    "cpu": (torch.float32, torch.float64, torch.float16, torch.bool, torch.int64),
    "cuda": (torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.int64),
}


def save_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """Edits both graphs so that the images that gain by it are saved channels-last.

    The first `results` of forward's outputs are the caller's, and the others are saved.
    """
    (output,) = forward.graph.find_nodes(op="output")
    images = _downstream_of_convolutions(forward.graph) - {*output.args[0][:results]}
    if not images:
        return
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for node in output.args[0][results:]:
        if node in images and node.name in placeholders and _gains(node.meta["val"]):
            users = list(node.users)
            layout = CHANNELS_LAST_FORMATS[node.meta["val"].dim()]
            saved = add_call(aten.clone.default, (node,), {"memory_format": layout}, before=node.next, meta=node.meta)
            output.replace_input_with(node, saved)
            _restore_for(users, node, saved, before=saved.next)
            received = placeholders[node.name]
            received.meta = {**received.meta, "val": saved.meta["val"]}
            first_op = next(each for each in backward.graph.nodes if each.op != "placeholder")
            _restore_for(list(received.users), received, received, before=first_op)
    forward.recompile()
    backward.recompile()


def _restore_for(users: list[fx.Node], old: fx.Node, saved: fx.Node, *, before: fx.Node) -> None:
    meta = {**old.meta, STAYS_CHANNELS_LAST: True}
    layout = {"memory_format": torch.contiguous_format}
    restored = add_call(aten.clone.default, (saved,), layout, before=before, meta=meta)
    for user in users:
        user.replace_input_with(old, restored)


def _gains(example: object) -> bool:
    if not isinstance(example, torch.Tensor) or example.dim() not in CHANNELS_LAST_FORMATS:
        return False
    if example.dtype not in _DTYPES.get(example.device.type, ()):
        return False
    channels = example.shape[1]
    has_pixels = any(not isinstance(side, int) or side > 1 for side in example.shape[2:])
    is_wide = isinstance(channels, int) and channels >= _FEWEST_CHANNELS
    return is_wide and has_pixels and example.is_contiguous()


def _ranks(node: fx.Node) -> set[int]:
    return {each.dim() for each in leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)}


def _downstream_of_convolutions(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that `lowering/layout.py` will make channels-last."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        carries = node.target in RULES or node.target in (operator.getitem, aten.alias.default)
        if node.target is aten.convolution.default or (
            carries and any(source in found and _ranks(source) & _ranks(node) for source in node.all_input_nodes)
        ):
            found.add(node)
    return found
