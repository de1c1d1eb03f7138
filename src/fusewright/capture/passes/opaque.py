"""Values that tracing describes wrongly. With their examples hidden, they only pass between calls of ATen."""

import torch
from torch import fx

from fusewright.ir.program import leaves, map_leaves
from fusewright.lowering.table import aten
from fusewright.support import torch_private

_QUANTISED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
_POOLS = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
}
_HIDDEN = "a value that only ATen can read"


def hide_ragged_sizes(graph: fx.Graph) -> None:
    """Hides the example of each ragged size.

    A jagged tensor reaches a graph as plain tensors and a size, which only looks like an integer.
    """
    for node in graph.nodes:
        if torch_private.is_nested_int(node.meta.get("val")):
            node.meta["val"] = _HIDDEN


def makes_quantised(node: fx.Node) -> bool:
    return any(isinstance(each, torch.dtype) and each in _QUANTISED for each in leaves((node.args, dict(node.kwargs))))


def hide_quantised_tensors(graph: fx.Graph) -> None:
    """Hides the example of each quantised tensor, which tracing takes for float32."""
    hidden: set[fx.Node] = set()
    for node in graph.nodes:
        dequantises = getattr(node.target, "overloadpacket", None) is aten.dequantize
        if makes_quantised(node) or not (dequantises or hidden.isdisjoint(node.all_input_nodes)):
            if any(map(_is_float32, leaves(node.meta.get("val")))):
                node.meta["val"] = map_leaves(lambda each: _HIDDEN if _is_float32(each) else each, node.meta["val"])
                hidden.add(node)
    for node in hidden:
        if node.target in _POOLS and all(part.args[1] == 0 for part in node.users if part.users):
            _pool_without_indices(node)


def _pool_without_indices(node: fx.Node) -> None:
    """Drops the indices of a pooling.

    Tracing asks for them, as it would of floats, but the quantised kernel has none.
    """
    node.target = _POOLS[node.target]
    node.meta["val"] = _HIDDEN
    for part in list(node.users):
        part.replace_all_uses_with(node)
        node.graph.erase_node(part)


def _is_float32(example: object) -> bool:
    return isinstance(example, torch.Tensor) and example.dtype == torch.float32
