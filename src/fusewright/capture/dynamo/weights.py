"""Which inputs of a graph are weights, and what the user calls them."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.support import torch_private


def weights_of(
    module: fx.GraphModule, inputs: Sequence[Any], graph: fx.GraphModule, mutated: Collection[int]
) -> dict[int, str]:
    """The names of an ATen graph's inputs that are parameters or a module's buffers, by position.

    `module` is Dynamo's graph, which takes `inputs` and writes into those at `mutated`.
    """
    nodes = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    names = {at: torch_private.dotted_name(node) for at, (node, each) in enumerate(nodes) if _is_weight(node, each)}
    sources = map(torch_private.source_position, graph.graph.find_nodes(op="placeholder"))
    return {at: names[source] for at, source in enumerate(sources) if source in names and source not in mutated}


def _is_weight(node: fx.Node, example: object) -> bool:
    """Of subclasses, only those that hold a quantised weight count, since PyTorch does not count changes inside one."""
    if type(example) is torch.nn.Parameter or not isinstance(example, torch.Tensor):
        return type(example) is torch.nn.Parameter
    is_quantised = any(not each.is_floating_point() for each in torch_private.inner_tensors(example).values())
    if is_quantised and isinstance(example, torch.nn.Parameter):
        return True
    return (is_quantised or type(example) is torch.Tensor) and torch_private.is_module_buffer(node)
