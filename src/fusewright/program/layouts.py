"""Finds the arguments whose strides a model can tell from those of the copy that compiled code would be given."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx

from fusewright.program.aliasing import PRODUCTS, Aliases, aten, packet_of

# Whether these copy or return a view depends on strides, and but for `contiguous`, so do the strides of the result.
RESHAPES = frozenset({aten.reshape, aten.reshape_as, aten.flatten, aten.ravel, aten.contiguous})
# The strides of their results do not follow from those of their operands.
_IGNORE_STRIDES = frozenset(
    {*PRODUCTS, aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.contiguous, aten.layer_norm, aten.sym_size}
    | {aten.embedding}
)
_READ_STRIDES = frozenset(
    {aten.as_strided, aten.as_strided_, aten.as_strided_copy, aten.as_strided_scatter}
    | {aten.sym_stride, aten.sym_storage_offset}
)
# The questions that a model's Python may ask, each of which has a traced answer.
QUERIES = ("is_contiguous", "stride", "dim_order", "storage_offset")
IN_GRAPH = "the graph"


@dataclass(frozen=True)
class LayoutRead:
    """The model asks one of `QUERIES` at `place`, about a tensor whose strides may follow from those of a leaf.

    If `query` is `IN_GRAPH`, an op reads them. The graph is then right for any strides, but its code is not.
    """

    leaf: int
    query: str
    place: str = ""

    def has_traced_answer(self, tensor: torch.Tensor, traced: tuple[int, ...]) -> bool:
        """Whether the read gives for this tensor what it did for one with the `traced` strides."""
        if self.query in ("storage_offset", IN_GRAPH) and tensor.storage_offset():
            return False
        # The stride of a size of 1 leads nowhere, and shows only to whoever asks for it.
        least = 0 if self.query in ("stride", "dim_order") else 2
        found = zip(tensor.shape, tensor.stride(), traced, strict=True)
        return not tensor.numel() or all(size < least or stride == wanted for size, stride, wanted in found)


def strides_come_from(graph: fx.Graph, values: Iterable[fx.Node]) -> set[fx.Node]:
    """These values, and all whose strides may be handed on to them."""
    found = set(values)
    for node in reversed(graph.nodes):
        if node in found and packet_of(node) not in _IGNORE_STRIDES:
            found.update(node.all_input_nodes)
    return found


def with_strides_read(module: fx.GraphModule) -> list[fx.Node]:
    """The values whose strides an op reads. A subgraph that has one may have it from any operand."""
    found = []
    for node in module.graph.nodes:
        held = (getattr(module, str(each.target), None) for each in node.all_input_nodes if each.op == "get_attr")
        if packet_of(node) in _READ_STRIDES:
            found += node.all_input_nodes[:1]
        elif any(with_strides_read(each) for each in held if isinstance(each, fx.GraphModule)):
            found += node.all_input_nodes
    return found


def reads_in_graph(module: fx.GraphModule, leaves: int) -> list[LayoutRead]:
    """One for each of the graph's first inputs whose strides decide what an op reads, or where it writes."""
    graph = module.graph
    aliases = Aliases(module)
    written = (node for node in graph.nodes if packet_of(node) in RESHAPES and aliases.may_be_written(node))
    sources = strides_come_from(graph, [*with_strides_read(module), *(node.all_input_nodes[0] for node in written)])
    inputs = graph.find_nodes(op="placeholder")[:leaves]
    return [LayoutRead(leaf, IN_GRAPH) for leaf, node in enumerate(inputs) if node in sources]
