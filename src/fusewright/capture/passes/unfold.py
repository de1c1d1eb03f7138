"""Finds writes through `unfold`, which PyTorch's functionalisation gets wrong: it zeroes what the view leaves out."""

import operator

from torch import fx

from fusewright.support import torch_private

_IN_PLACE_OPERATORS = {
    "setitem",
    *(name for name in operator.__all__ if name[0] == "i" and name[1:] in operator.__all__),
}
_IN_PLACE_OPERATORS |= {"iand", "ior"}


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).split(".")[0]


def _storage(node: fx.Node) -> int | None:
    example = node.meta.get("example_value", node.meta.get("val"))
    return torch_private.storage_of(example[0] if isinstance(example, list | tuple) and example else example)


def writes_through_unfold(module: fx.GraphModule) -> bool:
    return any(
        is_written(node) for node in module.graph.nodes if node.op != "placeholder" and name_of(node) == "unfold"
    )


def is_written(node: fx.Node) -> bool:
    """Whether a graph that is not yet functional writes into a value, or into a view of it."""
    views = [node]
    while views:
        view = views.pop()
        for user in view.users:
            name = name_of(user)
            in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
            updates_view = (in_place or user.kwargs.get("inplace")) and user.args[:1] == (view,)
            if updates_view or user.kwargs.get("out") is view:
                return True
            if _storage(user) is not None and _storage(user) == _storage(view):
                views.append(user)
    return False
