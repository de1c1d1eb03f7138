"""Which values of a captured graph may share memory, at any size. It errs on the side of sharing."""

from typing import Any

import torch
from torch import fx

from fusewright.support import torch_dispatcher, torch_private

aten = torch.ops.aten

CONVOLUTIONS = frozenset(
    {
        *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution),
        *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
    }
)
PRODUCTS = frozenset({aten.matmul, aten.linear, aten.bilinear, aten.gru, aten.lstm, aten.rnn_relu, aten.rnn_tanh})
# An op that is written in terms of others may return its argument and not say so, as `dropout` does. These never do.
_MAKE_NEW_TENSORS = frozenset(
    {
        *CONVOLUTIONS,
        *PRODUCTS,
        *(aten.scaled_dot_product_attention, aten.softmax, aten.sym_size),
        *(aten.batch_norm, aten.group_norm, aten.layer_norm, aten.rms_norm),
    }
)


def packet_of(node: fx.Node) -> Any:
    """The op that a node calls, whatever the overload."""
    return getattr(node.target, "overloadpacket", None)


def _sources(node: fx.Node) -> list[fx.Node]:
    """The arguments that its result may share memory with."""
    if (schema := torch_private.schema(node.target)) is None:
        return node.all_input_nodes if node.users else []
    if any(each.alias_info is not None for each in schema.returns):
        return _arguments(node, lambda _: True)
    hides_aliases = torch_dispatcher.is_composite(node.target) and packet_of(node) not in _MAKE_NEW_TENSORS
    return node.all_input_nodes if hides_aliases or "unsafe" in schema.name else []


def _arguments(node: fx.Node, accepts: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    for number, argument in enumerate(torch_private.schema(node.target).arguments):
        if argument.alias_info is not None and accepts(argument.alias_info):
            fx.map_arg(node.args[number] if number < len(node.args) else node.kwargs.get(argument.name), found.append)
    return found


def written_by(node: fx.Node, module: fx.GraphModule) -> list[fx.Node]:
    """The arguments that a call may write into."""
    if torch_private.schema(node.target) is not None:
        return _arguments(node, lambda alias: alias.is_write)
    held = (getattr(module, str(each.target), None) for each in node.all_input_nodes if each.op == "get_attr")
    writes = any(Aliases(each).written for each in held if isinstance(each, fx.GraphModule))
    return node.all_input_nodes if writes else []


class Aliases:
    """Sorts values into groups, each of which is known by one of its members."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._links: dict[fx.Node, fx.Node] = {}
        calls = [node for node in module.graph.nodes if node.op == "call_function"]
        for node in calls:
            for group in {self.group(source) for source in _sources(node)}:
                self._links[group] = node
        self.written = {self.group(each) for node in calls for each in written_by(node, module)}

    def group(self, node: fx.Node) -> fx.Node:
        path = []
        while node in self._links:
            path.append(node)
            node = self._links[node]
        self._links.update(dict.fromkeys(path, node))
        return node

    def may_be_written(self, node: fx.Node) -> bool:
        return self.group(node) in self.written
