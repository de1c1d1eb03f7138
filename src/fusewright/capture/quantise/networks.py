"""Chooses the convolutions that read images of bytes: given calibration, all that gain by it.

Noise cannot stand in for calibration. One step serves a whole image, and only real ones show where that is too coarse.
"""

import math
from collections.abc import Collection, Mapping

from torch import fx

from fusewright.capture.quantise.uses import Matrix
from fusewright.ir.routines.integer import PANEL_COLUMNS
from fusewright.llvm.target import Target
from fusewright.lowering.integer.calibrated import is_elementwise
from fusewright.lowering.integer.nodes import settings_of
from fusewright.lowering.quantised_products import suits_winograd
from fusewright.lowering.table import aten

_FEWEST_CHANNELS = 48
_FEWEST_FILTERS = 8
_TYPICAL_SIDE = 64  # of an image whose size is symbolic
_LINKS = (aten.constant_pad_nd, aten.max_pool2d_with_indices, aten.avg_pool2d, aten.mean, aten.cat, aten.convolution)


def reading_bytes(graph: fx.Graph, filters: Mapping[fx.Node, Matrix], target: Target) -> set[fx.Node]:
    """Those of these convolutions, each with its `[groups, filters, channels, *taps]`, that are to read bytes."""
    linked = _linked(graph, filters)
    # Alone, a depthwise layer has too little arithmetic to pay for the rounding.
    chosen = {node for node, matrix in filters.items() if matrix.sizes[2] > 1 or node in linked}
    if target.is_x86 and target.features.isdisjoint({"avx512vnni", "avxvnni"}):
        chosen = {node for node in chosen if not _suits_winograd(node, filters[node])}
    return {node for node in chosen if _fills_vectors(filters[node])}


def _suits_winograd(node: fx.Node, matrix: Matrix) -> bool:
    groups, filters, channels, *taps = matrix.sizes
    settings = settings_of(node)
    if settings is None or {*settings.strides, *settings.dilation, groups} != {1}:
        return False
    pixels = math.prod(size if type(size) is int else _TYPICAL_SIDE for size in node.meta["val"].shape[2:])
    return min(filters, channels) >= _FEWEST_CHANNELS and suits_winograd(taps, channels, pixels)


def _fills_vectors(matrix: Matrix) -> bool:
    """Whether it has enough filters to put in the lanes, where floats would have pixels."""
    groups, filters, channels, *_ = matrix.sizes
    return groups * filters >= (PANEL_COLUMNS if channels == 1 < groups else _FEWEST_FILTERS)


def _linked(graph: fx.Graph, layers: Collection[fx.Node]) -> set[fx.Node]:
    """The layers that feed another or are fed by one."""
    sources: dict[fx.Node, set[fx.Node]] = {}
    linked: set[fx.Node] = set()
    for node in graph.nodes:
        if not is_elementwise(node) and getattr(node.target, "overloadpacket", None) not in _LINKS:
            continue
        earlier = set[fx.Node]().union(*(sources.get(each, ()) for each in node.all_input_nodes))
        sources[node] = {node} if node in layers else earlier
        if node in layers and earlier:
            linked |= {node, *earlier}
    return linked
