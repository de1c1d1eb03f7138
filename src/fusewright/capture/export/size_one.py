"""Checks a model that branches on whether a size is 0 or 1, since export records only the other branch."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusewright.capture.export.comparison import agreement
from fusewright.program import formulas
from fusewright.program.model import Model
from fusewright.program.signature import Dimension, IntegerSlot, Symbols, TensorSlot

_AGAINST_ZERO_OR_ONE = re.compile(r"(\w+) (!=|>) ([01])")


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
        return agreement(model, source, [_cut(model, leaves, signature.examples | dict(corner))], len(args)) == [True]

    for condition in signature.conditions:
        names, allowed = sorted(formulas.names_in(condition)), [condition]
        corners = [*([(name, value)] for name in names for value in (1, 0)), [(name, 1) for name in names]]
        for corner in dict.fromkeys(map(tuple, corners)):
            if not formulas.evaluate(condition, signature.examples | dict(corner)) and agrees(*corner):
                allowed.append(" and ".join(f"{name} == {value}" for name, value in corner))
                # Export narrows the range of a Dim.AUTO to match its conditions.
                for name, value in corner:
                    if dimensions[name].low == value + 1:
                        dimensions[name] = replace(dimensions[name], low=value)
        # One that now always holds would keep calls from the native entry, which checks only ranges.
        if not _excludes_only(condition, allowed[1:], dimensions):
            conditions.append(" or ".join(allowed))
    for name, dimension in {} if is_exact else signature.dimensions.items():
        wrong = next((value for value in range(1, dimension.low - 1, -1) if not agrees((name, value))), None)
        dimensions[name] = dimensions[name] if wrong is None else replace(dimension, low=wrong + 1)
    return replace(model, signature=replace(signature, dimensions=dimensions, conditions=conditions))


def _excludes_only(condition: str, corners: Sequence[str], dimensions: Mapping[str, Dimension]) -> bool:
    """Whether a condition such as `n != 1` or `n > 1` rules out nothing but these corners, which read as `n == 1`."""
    if (found := _AGAINST_ZERO_OR_ONE.fullmatch(condition)) is None:
        return False
    name, relation, bound = found.groups()
    excluded = [bound] if relation == "!=" else range(dimensions[name].low, int(bound) + 1)
    return all(f"{name} == {value}" in corners for value in excluded)


def _cut(model: Model, leaves: Sequence[Any], symbols: Symbols) -> list[Any]:
    parts = []
    for slot, leaf in zip(model.signature.slots, leaves, strict=True):
        if isinstance(slot, TensorSlot):
            leaf = leaf[tuple(slice(formulas.evaluate(size, symbols)) for size in slot.sizes)]
        parts.append(formulas.evaluate(slot.size, symbols) if isinstance(slot, IntegerSlot) else leaf)
    return parts
