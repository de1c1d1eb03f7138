"""Corrects what tracing says of an op's results: the layout of some, and which dtypes their `out` may have.

Each correction takes a function that traces an op, and the call. It gives the results, or NotImplemented.
So does that function: a tensor subclass handles the op first, and the op comes back with plain tensors.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fusewright.ir.program import leaves
from fusewright.lowering.dtypes import with_stand_ins
from fusewright.lowering.table import aten, overloads
from fusewright.support import torch_private

Dispatch = Callable[[Any, Any, Any], Any]

_PADS = {*overloads(aten.reflection_pad2d, aten.reflection_pad3d, aten.replication_pad2d, aten.replication_pad3d)}


def pad_keeping_channels_last(dispatch: Dispatch, op: Any, args: Any, kwargs: Any) -> Any:
    """Keeps a padded channels-last image channels-last.

    Tracing makes these contiguous in three dimensions, and on PyTorch 2.11 in two as well.
    """
    if op not in _PADS or args[0].device.type != "cpu":
        return NotImplemented
    result = dispatch(op, args, kwargs)
    if result is NotImplemented:
        return result
    layout = torch_private.suggest_memory_format(args[0])
    if layout == torch.contiguous_format:
        return result
    return dispatch(aten.clone.default, (result,), {"memory_format": layout})


def floor_division_in_order_of_operands(dispatch: Dispatch, op: Any, args: Any, kwargs: Any) -> Any:
    """Lays out a floor division like any other quotient, as eager does. Tracing goes by the last step that it takes."""
    is_floor = op is aten.floor_divide.default or (op is aten.div.Tensor_mode and kwargs["rounding_mode"] == "floor")
    if not is_floor:
        return NotImplemented
    result = dispatch(op, args, kwargs)
    if torch_private.storage_of(result) is None:
        return result
    quotient = dispatch(aten.div.Tensor, args, {})
    if [*map(torch_private.example_of, result.stride())] == [*map(torch_private.example_of, quotient.stride())]:
        return result
    laid_out = dispatch(aten.empty_like.default, (quotient,), {"dtype": result.dtype})
    return dispatch(aten.copy.default, (laid_out, result), {})


def refuse_out_of_another_dtype(_: Dispatch, op: Any, args: Any, kwargs: Any) -> Any:
    """Raises eager's error for an `out` of the wrong dtype.

    Tracing converts every result to the dtype of its `out`. Eager does for some ops, so it is asked.
    """
    if op.namespace != "aten" or (functional := _without_out(op)) is None:
        return NotImplemented
    outs = {each.name: kwargs[each.name] for each in torch_private.schema(op).arguments if each.is_out}
    inputs = args, {name: value for name, value in kwargs.items() if name not in outs}
    # A trial of a random op must leave the user's stream where it is.
    with torch_private.disable_current_modes(), torch.random.fork_rng(devices=[]):
        if _result_dtypes(functional, inputs, "meta") in (None, [each.dtype for each in leaves(outs)]):  # type: ignore[attr-defined]
            return NotImplemented
        # If the op refuses the stand-ins by themselves, as it may a singular matrix, there is no verdict.
        if _result_dtypes(functional, inputs, "cpu") is not None:
            positional, named = with_stand_ins((args, kwargs), torch.ones, "cpu")
            op(*positional, **named)
    return NotImplemented


@functools.cache
def _without_out(op: Any) -> Any:
    """The overload that takes the same arguments but returns new tensors, if `op` has an `out`."""

    def inputs(each: Any) -> list[tuple[str, str]]:
        return [(given.name, str(given.type)) for given in torch_private.schema(each).arguments if not given.is_out]

    if not any(each.is_out for each in torch_private.schema(op).arguments):
        return None
    return next((each for each in overloads(op.overloadpacket) if inputs(each) == inputs(op)), None)


def _result_dtypes(op: Any, inputs: Any, device: str) -> list[torch.dtype] | None:
    """The dtypes that an op gives for ones of the example's sizes, or None if it refuses them."""
    try:
        positional, named = with_stand_ins(inputs, torch.ones, device)
        return [each.dtype for each in leaves(op(*positional, **named)) if isinstance(each, torch.Tensor)]
    except (RuntimeError, IndexError, ValueError):
        return None
