"""Finds keys and values that a model has copied once for each head of a group."""

from typing import Any

from torch import fx

from fusewright.lowering.nodes import add_call
from fusewright.lowering.table import aten


def share_repeated_heads(graph: fx.Graph) -> None:
    """Gives attention the grouped heads themselves, which saves copying a whole cache for each token."""
    for node in graph.find_nodes(op="call_function", target=aten._scaled_dot_product_flash_attention_for_cpu.default):
        key, value = map(_repeated, node.args[1:3])
        if key is not None and value is not None and key.meta["val"].shape[2] == value.meta["val"].shape[2]:
            for position, repeated in ((1, key), (2, value)):
                distinct = add_call(aten.select.int, (repeated, 2, 0), {}, before=node, meta=repeated.meta)
                node.update_arg(position, distinct)


def _repeated(heads: Any) -> fx.Node | None:
    """The `[batch, groups, repeats, length, width]` view that `heads` is a flattened copy of."""
    if (
        heads.target not in (aten.view.default, aten._unsafe_view.default)
        or heads.args[0].target is not aten.clone.default
    ):
        return None
    source: fx.Node = heads.args[0].args[0]
    wide = source.meta["val"]
    flat = heads.meta["val"]
    if wide.dim() != 5 or not all(isinstance(each, int) for each in (*wide.shape[1:3], wide.stride(2), wide.stride(4))):
        return None
    merged = [wide.shape[0], wide.shape[1] * wide.shape[2], *wide.shape[3:]]
    is_merged = list(map(str, merged)) == list(map(str, flat.shape))  # comparing symbols would add guards
    return source if is_merged and (wide.stride(2), wide.stride(4)) == (0, 1) else None
