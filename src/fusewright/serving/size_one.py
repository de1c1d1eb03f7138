"""Checks a model that branches on whether a size is 0 or 1, since export records only the other branch."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusewright.serving import formulas
from fusewright.serving.model import Model
from fusewright.serving.signature import IntegerSlot, Symbols, TensorSlot
from fusewright.serving.trees import tree_of


def with_checked_corners(
    model: Model, source: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, is_exact: bool
) -> Model:
    """Allows such a size if the graph gives the source's answer there, on a part of the example.

    If the export `is_exact`, each such branch left a condition. Otherwise any symbol may have had one.
    """
    signature = model.signature
    leaves, dimensions, conditions = signature.flatten(args, kwargs), dict(signature.dimensions), []

    @functools.cache
    def agrees(*corner: tuple[str, int]) -> bool:
        return _agrees(model, source, _cut(model, leaves, signature.examples | dict(corner)), len(args))

    for condition in signature.conditions:
        names, allowed = sorted(formulas.names_in(condition)), [condition]
        corners = [*([(name, value)] for name in names for value in (1, 0)), [(name, 1) for name in names]]
        for corner in dict.fromkeys(map(tuple, corners)):
            if not _holds(condition, signature.examples | dict(corner)) and agrees(*corner):
                allowed.append(" and ".join(f"{name} == {value}" for name, value in corner))
                # Export narrows the range of a Dim.AUTO to match its conditions.
                for name, value in corner:
                    if dimensions[name].low == value + 1:
                        dimensions[name] = replace(dimensions[name], low=value)
        conditions.append(" or ".join(allowed))
    for name, dimension in {} if is_exact else signature.dimensions.items():
        wrong = next((value for value in range(1, dimension.low - 1, -1) if not agrees((name, value))), None)
        dimensions[name] = dimensions[name] if wrong is None else replace(dimension, low=wrong + 1)
    return replace(model, signature=replace(signature, dimensions=dimensions, conditions=conditions))


def _holds(condition: str, symbols: Symbols) -> bool:
    try:
        return bool(formulas.evaluate(condition, symbols))
    except ZeroDivisionError:
        return False


def _cut(model: Model, leaves: Sequence[Any], symbols: Symbols) -> list[Any]:
    parts = []
    for slot, leaf in zip(model.signature.slots, leaves, strict=True):
        if isinstance(slot, TensorSlot):
            leaf = leaf[tuple(slice(formulas.evaluate(size, symbols)) for size in slot.sizes)]
        parts.append(formulas.evaluate(slot.size, symbols) if isinstance(slot, IntegerSlot) else leaf)
    return parts


def _copies(values: Sequence[Any]) -> list[Any]:
    return [each.detach().clone() if isinstance(each, torch.Tensor) else each for each in values]


@contextlib.contextmanager
def _leaving_no_trace(source: Any) -> Iterator[None]:
    owner = getattr(source, "__self__", source)
    modules = list(owner.modules()) if isinstance(owner, torch.nn.Module) else []
    buffers = [(module, name, each) for module in modules for name, each in module.named_buffers(recurse=False)]
    try:
        for module, name, buffer in buffers:
            setattr(module, name, buffer.clone())
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)


def _agrees(model: Model, source: Callable[..., Any], leaves: Sequence[Any], by_position: int) -> bool:
    remaining, expected = iter(_copies(leaves)), list[Any]()
    arguments = [(name, tree.unflatten(remaining)) for name, tree in model.signature.parameters.items()]
    try:
        with _leaving_no_trace(source):
            tree_of(source(*(value for _, value in arguments[:by_position]), **dict(arguments[by_position:])), expected)
        with _leaving_no_trace(None):
            found = model.graph(*_copies([*leaves, *(model.weights[name] for name in model.inputs)]))
        torch.testing.assert_close(list(found), expected, equal_nan=True)
    except Exception:
        return False
    return True
