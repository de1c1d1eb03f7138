"""The boundary with sympy: PyTorch's symbolic sizes become indices here."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, Symbol, product
from fusewright.support import torch_private

_HINT_WHEN_UNKNOWN = 1024
_FOLDS: dict[str, Callable[[Index, Index], Index]] = {
    "Add": lambda left, right: left + right,
    "Mul": lambda left, right: left * right,
    "Min": arith.minimum,
    "Max": arith.maximum,
}
_DIVISIONS: dict[str, Callable[[Index, Index], Index]] = {
    "FloorDiv": arith.floor_div,
    "CleanDiv": arith.floor_div,
    "Mod": arith.mod,
    "PythonMod": arith.mod,
}


class Sizes:
    """The symbols whose values the program has learnt so far."""

    def __init__(self) -> None:
        self._known: dict[Any, Index] = {}

    def find(self, size: int | torch.SymInt) -> Index | None:
        """`size` in terms of known symbols, or None if it must be learnt at run time."""
        if isinstance(size, int):
            return size
        return self._convert(torch_private.symbolic_parts(size)[0])

    def learn(self, size: torch.SymInt, *, is_extent: bool) -> Symbol:
        """A new symbol for the whole of `size`, whatever its form."""
        expression, shape_env, example = torch_private.symbolic_parts(size)
        lower = shape_env.bound_sympy(expression).lower
        low = int(lower) if type(lower).__name__ in ("Integer", "Zero", "One") else None
        if is_extent:
            low = max(low or 0, 0)
        name = str(expression) if expression.is_Symbol else f"size{len(self._known)}"
        symbol = Symbol(name, low, _HINT_WHEN_UNKNOWN if example is None else int(example))
        self._known[expression] = symbol
        return symbol

    def _convert(self, expression: Any) -> Index | None:
        if expression.is_Integer:
            return int(expression)
        if expression in self._known:
            return self._known[expression]
        parts = [part for part in map(self._convert, expression.args) if part is not None]
        if len(parts) < len(expression.args):
            return None
        kind = type(expression).__name__
        if kind in _FOLDS:
            found = functools.reduce(_FOLDS[kind], parts)
        elif kind in _DIVISIONS and less_equal(1, parts[1]):
            found = _DIVISIONS[kind](*parts)
        elif kind in ("Pow", "PowByNatural") and isinstance(parts[1], int) and parts[1] >= 0:
            found = product([parts[0]] * parts[1])
        else:
            return None
        self._known[expression] = found
        return found
