"""Finds the convolutions that keep their images in bytes although there is no calibration.

Rounding groups of 64 terms costs more than it saves in a narrow layer, and does not apply to a depthwise one. So a
network of such layers would gain nothing from the format that needs no ranges.
"""

from collections.abc import Mapping

from torch import fx

from fusewright.capture.quantise.uses import Matrix
from fusewright.lowering.integer.calibrated import is_elementwise
from fusewright.lowering.table import aten

_FEWEST_CHANNELS = 48
_FEWEST_LAYERS = 3
_LINKS = (aten.constant_pad_nd, aten.max_pool2d_with_indices, aten.avg_pool2d, aten.mean, aten.cat, aten.convolution)


def narrow_networks(graph: fx.Graph, filters: Mapping[fx.Node, Matrix]) -> set[fx.Node]:
    """Those of these convolutions that feed one another, where one besides the first is narrow or grouped."""
    # A call that starts again must not have written anything. In one dimension, a row must not depend on the others.
    if graph.find_nodes(op="call_function", target=aten.copy_.default):
        return set()
    images = {node for node, matrix in filters.items() if len(matrix.sizes) > 4}
    sources: dict[fx.Node, set[fx.Node]] = {}
    networks = {node: {node} for node in images}
    narrow = set()
    for node in graph.nodes:
        if not is_elementwise(node) and getattr(node.target, "overloadpacket", None) not in _LINKS:
            continue
        earlier = set[fx.Node]().union(*(sources.get(each, ()) for each in node.all_input_nodes))
        sources[node] = {node} if node in images else earlier
        if node in images and earlier:
            network = {node}.union(*map(networks.__getitem__, earlier))
            networks |= dict.fromkeys(network, network)
            groups, *widths = filters[node].sizes[:3]
            if groups > 1 or min(widths) < _FEWEST_CHANNELS:
                narrow.add(node)
    return set[fx.Node]().union(*(networks[each] for each in narrow if len(networks[each]) >= _FEWEST_LAYERS))
