"""Which inputs of a graph are weights, and what the user calls them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.support import torch_private


class Weight(NamedTuple):
    name: str
    is_parameter: bool


def weights_of(
    module: fx.GraphModule, inputs: Sequence[Any], graph: fx.GraphModule, writes: Sequence[bool]
) -> dict[int, Weight]:
    """An ATen graph's inputs that are parameters or a module's buffers, by position.

    `module` is Dynamo's graph, which takes `inputs`. `writes` says which of its own the ATen graph changes.
    """
    nodes = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    found = {
        at: Weight(torch_private.dotted_name(node), isinstance(each, torch.nn.Parameter))
        for at, (node, each) in enumerate(nodes)
        if is_weight(node, each)
    }
    sources = map(torch_private.source_position, graph.graph.find_nodes(op="placeholder"))
    return {at: found[source] for at, source in enumerate(sources) if source in found and not writes[at]}


def is_weight(node: fx.Node, example: object) -> bool:
    """Of subclasses, only those that hold a quantised weight count, since PyTorch does not count changes inside one."""
    is_plain = type(example) in (torch.Tensor, torch.nn.Parameter)
    is_held = isinstance(example, torch.nn.Parameter) or torch_private.is_module_buffer(node)
    return is_held and (is_plain or torch_private.is_quantised_subclass(example))
