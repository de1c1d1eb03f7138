"""Writes to a slice of a mutated input, as a copy and an update of it, which `fusion/in_place.py` can do in place.

Elsewhere these ops select between their operands at each element, which fuses better.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import fx

from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Strided
from fusewright.lowering.rules.movement import write_part
from fusewright.lowering.table import RULES, Lowering, aten, from_start, read, replaced, slice_start, wrap_dim


def copies_of_mutated_inputs(graph: fx.Graph) -> set[fx.Node]:
    """The nodes on the way from a mutated input to the value that is written back to it, and to parts of that."""
    pending: list[Any] = [node.args[1] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)]
    found = set()
    while pending:
        node = pending.pop()
        if isinstance(node, fx.Node) and node not in found:
            found.add(node)
            pending += node.args[: 2 if node.target in REGION_RULES else 1]
    return found


def _overwrite(op: Lowering, base: Strided, source: Strided, dim: int, first: Index, step: Index) -> None:
    # The source may be a view of the base, and must then be read before any of it is written.
    values = op.compute(base.dtype, source, functools.partial(read, source))
    op.define(op.result, functools.partial(read, base))
    write_part(op, values, dim, first, step)


def _slice_scatter(
    op: Lowering, base: Strided, source: Strided, dim: int, start: Index | None, end: Index | None, step: Index
) -> None:
    dim = wrap_dim(dim, base.rank)
    if source.rank != base.rank or source.sizes != tuple(replaced(base.sizes, dim, source.sizes[dim])):
        RULES[aten.slice_scatter.default](op, base, source, dim, start, end, step)
    else:
        _overwrite(op, base, source, dim, slice_start(start, base.sizes[dim]), step)


def _select_scatter(op: Lowering, base: Strided, source: Strided, dim: int, index: Index) -> None:
    dim = wrap_dim(dim, base.rank)
    if source.sizes != base.sizes[:dim] + base.sizes[dim + 1 :]:
        RULES[aten.select_scatter.default](op, base, source, dim, index)
        return
    strides = (*source.strides[:dim], 0, *source.strides[dim:])
    source = Strided(source.buffer, tuple(replaced(base.sizes, dim, 1)), strides, source.offset)
    _overwrite(op, base, source, dim, from_start(index, base.sizes[dim]), 1)


REGION_RULES: dict[Any, Callable[..., None]] = {
    aten.slice_scatter.default: _slice_scatter,
    aten.select_scatter.default: _select_scatter,
}
