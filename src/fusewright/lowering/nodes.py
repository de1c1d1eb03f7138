"""Adds ops to an ATen graph that has already been traced."""

from collections.abc import Mapping
from typing import Any

from torch import fx

from fusewright.ir.program import leaves


def add_call(
    op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, before: fx.Node, meta: Mapping[str, Any]
) -> fx.Node:
    """A new node with this metadata and an example value of its own. Its first argument is a node."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, dict(kwargs))
    examples, named = fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    source: Any = next(iter(leaves(args[0].meta["val"])))
    with source.fake_mode:
        node.meta = {**meta, "val": op(*examples, **named)}
    return node
