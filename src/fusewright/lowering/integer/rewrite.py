"""Puts integer convolutions into a graph: where `quantize` has made filters of int8, and where PT2E has."""

from collections.abc import Collection

from torch import fx

from fusewright.lowering.integer import rules  # noqa: F401
from fusewright.lowering.integer.calibrated import has_int8_filters, multiply_calibrated
from fusewright.lowering.integer.decoded import as_integers, multiply_decoded
from fusewright.support import torch_private


def with_integer_products(module: fx.GraphModule, frozen: Collection[int]) -> fx.GraphModule:
    """The graph itself if it has none, and otherwise a copy. `frozen` are the positions of the inputs that stay."""

    def weights_of(graph: fx.Graph) -> set[fx.Node]:
        inputs = graph.find_nodes(op="placeholder")
        return {inputs[at] for at in frozen}

    weights = weights_of(module.graph)
    if not weights or not any(has_int8_filters(node) or as_integers(node, weights) for node in module.graph.nodes):
        return module
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    multiply_decoded(graph, weights_of(graph))
    multiply_calibrated(graph)
    return torch_private.with_graph(module, graph)  # type: ignore[no-any-return]
