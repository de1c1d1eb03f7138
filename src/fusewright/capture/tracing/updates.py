"""Corrects what functionalisation makes of updates in place, and of results that are their own input."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.ir.program import leaves
from fusewright.lowering.table import aten
from fusewright.runtime.custom_ops import OFFSET, auto_functionalized_at_offsets
from fusewright.support import torch_dispatcher, torch_private


def foreach_in_order(dispatch: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Updates one tensor after another, as eager does, where one may read what an earlier one wrote.

    Gives NotImplemented for any other call. `dispatch` takes the operator and its arguments.
    """
    name = getattr(op, "__name__", "").partition(".")[0]
    if not (name.startswith("_foreach_") and name.endswith("_")):
        return NotImplemented
    places = defaultdict(set)
    for argument in args:
        items = enumerate(argument) if isinstance(argument, list | tuple) else [(None, argument)]
        for place, each in items:
            places[torch_private.storage_of(each)].add(place)
    if len(args[0]) < 2 or all(len(places[torch_private.storage_of(each)]) == 1 for each in args[0]):
        return NotImplemented
    # Some overloads take their factors as one tensor, with an element for each place.
    names = [each.name for each in torch_private.schema(op).arguments]
    is_by_place = [isinstance(each, list | tuple) or name == "scalars" for each, name in zip(args, names, strict=False)]
    for place in range(len(args[0])):
        part = slice(place, place + 1)
        dispatch(op, [each[part] if is_cut else each for each, is_cut in zip(args, is_by_place, strict=True)], kwargs)
    return None


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Dropout that returns its input if it drops nothing, as in eager, so a later update of either changes both."""
    return aten.native_dropout(x, p, train)[0] if train and p != 0 else x


@contextlib.contextmanager
def updates_as_eager() -> Iterator[None]:
    """Has tracing keep eager's aliasing for dropout, and describe the views that custom ops update from their bases."""
    keys = torch_private.DispatchKey
    kernels = {keys.Autograd: _dropout, keys.CompositeImplicitAutograd: _dropout}
    with (
        torch_dispatcher.python_kernels(aten.dropout.default, kernels),
        torch_private.replacing_item(torch_private.decomposition_table, aten.dropout.default, _dropout),
        torch_private.replacing("view_as_slice", lambda base, view: None),
        torch_private.replacing("describe_updated_views", _describe_from_bases),
    ):
        yield


def _describe_from_bases(names: Sequence[str], types: Any, arguments: dict[str, Any], *rest: Any) -> None:
    """Describes the views that a custom op updates by their distance from their bases.

    PyTorch counts from the start of the storage, where a base need not start, and need not at each call. It also takes
    a slice by that count, so here each view is described by its strides.
    """
    views = {}
    for name in names:
        views[f"_{name}"] = arguments[name]
        views |= {f"_{name}_{at}": each for at, each in enumerate(leaves(arguments[name]))}
    torch_private.describe_updated_views(names, types, arguments, *rest)
    for prefix, view in views.items():
        if prefix + OFFSET in arguments:
            arguments[prefix + OFFSET] -= torch_private.base_of(view).storage_offset()


def place_updated_views(module: fx.GraphModule) -> None:
    """Has each call of such an op add the offsets that its bases then have."""
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.find_nodes(op="call_function", target=torch_private.functional_custom_op):
                if any(name.startswith("_") and name.endswith(OFFSET) for name in node.kwargs):
                    node.target = auto_functionalized_at_offsets
                    each.recompile()
