"""The boundary with sympy: PyTorch's symbolic sizes become indices here."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, Symbol, product
from fusewright.ir.buffer import Buffer
from fusewright.ir.safety.accesses import LARGEST_SIZE
from fusewright.ir.safety.checks import all_of, any_of, equal
from fusewright.lowering.table import require
from fusewright.support import torch_private

HINT_WHEN_UNKNOWN = 1024
# A hint of 0 would hide the order of strides, and one of 1 marks a size that broadcasts.
LEAST_HINT_FROM_DATA = 2
# Any higher bound is that of a dtype or a precaution, and says nothing of the usual size.
_HIGHEST_TELLING_BOUND = 1 << 24
_INT64 = torch.iinfo(torch.int64)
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


def _at_most(left: Index, right: Index) -> Index:
    """The margin of `left <= right`. Tracing asserts bounds near the ends of int64 and beyond, which would overflow."""
    if isinstance(right, int) and right > LARGEST_SIZE:
        return 0 if right >= _INT64.max else right - arith.maximum(left, 0)
    if isinstance(left, int) and left < -LARGEST_SIZE:
        return 0 if left <= _INT64.min else arith.minimum(right, 0) - left
    return right - left


# Each gives a margin, as for a `SizeCheck`.
_RELATIONS: dict[str, Callable[..., Index]] = {
    "Equality": equal,
    "Unequality": lambda left, right: -1 - equal(left, right),
    "LessThan": _at_most,
    "StrictLessThan": lambda left, right: -1 - _at_most(right, left),
    "GreaterThan": lambda left, right: _at_most(right, left),
    "StrictGreaterThan": lambda left, right: -1 - _at_most(left, right),
}
_CONNECTIVES: dict[str, Any] = {
    "And": lambda *margins: all_of(margins),
    "Or": lambda *margins: any_of(margins),
    "Not": lambda margin: -1 - margin,
    "BooleanTrue": lambda: 0,
    "BooleanFalse": lambda: -1,
}


def _hint(size: torch.SymInt) -> int:
    expression, shape_env, example = torch_private.symbolic_parts(size)
    if example is not None:
        return int(example)
    expected = torch_private.expected_value(size)
    if expected is None:
        upper = shape_env.bound_sympy(expression).upper
        expected = int(upper) if upper <= _HIGHEST_TELLING_BOUND else HINT_WHEN_UNKNOWN
    return max(expected, LEAST_HINT_FROM_DATA)


class Sizes:
    """The symbols whose values the program has learnt so far."""

    def __init__(self) -> None:
        self._known: dict[Any, Index] = {}
        self._numbers = itertools.count()
        self.from_data: set[Symbol] = set()

    def nested(self) -> "Sizes":
        """A copy for a body, since what is learnt there is not known after it."""
        inner = Sizes()
        inner._known = dict(self._known)
        inner._numbers = self._numbers
        inner.from_data = self.from_data
        return inner

    def adopt(self, nested: "Sizes") -> None:
        self._known.update(nested._known)

    def assume(self, size: torch.SymInt, index: Index) -> None:
        self._known[torch_private.symbolic_parts(size)[0]] = index

    def margin(self, condition: torch.SymBool) -> Index | None:
        """An index that is not negative exactly if the condition holds, or None if there is none."""
        return self._margin(torch_private.symbolic_parts(condition)[0])

    def _margin(self, condition: Any) -> Index | None:
        kind = type(condition).__name__
        if kind not in _RELATIONS and kind not in _CONNECTIVES:
            return None
        found = map(self._convert if kind in _RELATIONS else self._margin, condition.args)
        parts = [part for part in found if part is not None]
        return (_RELATIONS | _CONNECTIVES)[kind](*parts) if len(parts) == len(condition.args) else None

    def find(self, size: int | torch.SymInt) -> Index | None:
        """`size` in terms of known symbols, or None if it must be learnt at run time."""
        if isinstance(size, int):
            return size
        return self._convert(torch_private.symbolic_parts(size)[0])

    def find_all(self, sizes: Sequence[Any]) -> tuple[Index, ...]:
        found = tuple(index for index in map(self.find, sizes) if index is not None)
        require(len(found) == len(sizes), "a size is known only once the op has run")
        return found

    def buffer_for(self, name: str, example: torch.Tensor) -> Buffer:
        return Buffer(
            name, example.dtype, self.find_all(example.shape), self.find_all(example.stride()), example.device
        )

    @staticmethod
    def least(size: torch.SymInt) -> int | None:
        """The least value that tracing has taken a size to have."""
        expression, shape_env, _ = torch_private.symbolic_parts(size)
        lower = shape_env.bound_sympy(expression).lower
        return int(lower) if type(lower).__name__ in ("Integer", "Zero", "One") else None

    def learn(self, size: torch.SymInt, *, is_extent: bool) -> Symbol:
        """A new symbol for the whole of `size`, whatever its form."""
        expression, _, example = torch_private.symbolic_parts(size)
        low = self.least(size)
        if is_extent:
            low = max(low or 0, 0)
        name = str(expression) if expression.is_Symbol else f"size{next(self._numbers)}"
        symbol = Symbol(name, low, _hint(size))
        self._known[expression] = symbol
        if example is None:
            self.from_data.add(symbol)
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
