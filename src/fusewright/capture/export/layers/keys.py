"""Hashable descriptions of calls and values. Tracing cannot tell apart two things that have equal ones."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from fusewright.support import torch_private

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COMPARED_BY_VALUE = (int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


def call_key(node: fx.Node, operand_key: Callable[[fx.Node], Hashable]) -> Hashable:
    """Describes a node's op, its arguments and the user's line."""

    def argument_key(argument: Any) -> Hashable:
        if isinstance(argument, fx.Node):
            return operand_key(argument)
        if isinstance(argument, list | tuple):
            return isinstance(argument, list), *map(argument_key, argument)
        if isinstance(argument, dict):
            return dict, *map(argument_key, argument.items())
        if isinstance(argument, slice):
            return slice, argument_key((argument.start, argument.stop, argument.step))
        return value_key(argument)

    return node.target, argument_key(node.args), argument_key(node.kwargs), node.meta.get("stack_trace")


def value_key(value: Any) -> tuple[Any, ...]:
    """Describes a number, or all of a fake tensor but which memory it is in. Anything else equals only itself."""
    if isinstance(value, _COMPARED_BY_VALUE):
        return type(value), value
    if isinstance(value, float | complex):
        return type(value), repr(value)  # which tells 0.0 from -0.0
    if isinstance(value, SYMBOLIC):
        return type(value), expression_of(value)
    if not is_plain_fake(value):
        return object, id(value)
    numbers = (*value.shape, *value.stride(), value.storage_offset())
    memory = expression_of(value.untyped_storage().nbytes())
    if not isinstance(memory, int):
        memory = memory.expand()  # its form depends on whether tracing found the op in its cache
    flags = value.is_conj(), value.is_neg(), value.requires_grad
    return value.dtype, value.device, flags, *map(expression_of, numbers), memory


def expression_of(number: Any) -> Any:
    """A symbolic number's formula, or any other itself. Comparing these adds no guard."""
    return torch_private.symbolic_parts(number)[0] if isinstance(number, SYMBOLIC) else number


def is_plain_fake(value: object) -> bool:
    """Whether it is a strided fake tensor of which tracing knows the layout and not the elements."""
    return isinstance(value, torch_private.FakeTensor) and torch_private.is_plain(value) and value.constant is None
