"""The sizes of a program's arguments and the conditions on them, as the IR's indices over the signature's symbols."""

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from fusewright.ir.algebra import index
from fusewright.ir.algebra.index import Compound, Index, IndexOp, Symbol
from fusewright.ir.printer import Printer

Symbols = dict[str, int]
DimNames = Mapping[str, str]  # for a symbol, the name of the user's `Dim`
# A float that is rounded to an index stops here, which leaves room to add to it.
SATURATED = 1 << 62

_named: WeakValueDictionary[str, Symbol] = WeakValueDictionary()


def symbol(name: str) -> Symbol:
    """The signature's symbol of this name. Nothing is assumed of its value, since it is what is being checked."""
    return _named.setdefault(name, Symbol(name, None, 0))


class Computed(Symbol):
    """A step of arithmetic that an index cannot express, such as the scale and rounding in `int(0.3 * width)`.

    It is a symbol to the IR, whose value the host computes. Its name is the formula for it.
    """

    __slots__ = ("function", "operands")

    def __init__(self, name: str, function: str, operands: Sequence["Index | float"]) -> None:
        super().__init__(name, None, 0)
        self.function = function
        self.operands = operands

    @property
    def is_float(self) -> bool:
        return self.function in TO_FLOAT


def computed(function: str, *operands: Index | float) -> Symbol:
    """The symbol for one of the functions below, applied to these operands."""
    texts = [repr(each) if isinstance(each, float) else spelt(each) for each in operands]
    is_call = function[0].isalpha()
    name = f"{function}({', '.join(texts)})" if is_call else f"(({texts[0]}) {function} ({texts[1]}))"
    return _named.setdefault(name, Computed(name, function, operands))


def _rounding(function: Callable[[Any], int]) -> Callable[[Any], int]:
    def rounded(number: Any) -> int:
        if not isinstance(number, float):  # it is being traced
            return function(number)
        return 0 if math.isnan(number) else function(min(max(number, -SATURATED), SATURATED))

    return rounded


TO_FLOAT: dict[str, Callable[..., Any]] = {
    "float": lambda number: number * 1.0,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": operator.mod,
    "//": operator.floordiv,
    "min": min,
    "max": max,
    "abs": abs,
    "math.sqrt": math.sqrt,
    "math.log2": math.log2,
    "math.pow": math.pow,
    "round_to_digits": round,
}
TO_INTEGER: dict[str, Callable[..., Any]] = {
    "math.floor": _rounding(math.floor),
    "math.ceil": _rounding(math.ceil),
    "math.trunc": _rounding(math.trunc),
    "round": _rounding(round),
    "math.isfinite": lambda number: int(math.isfinite(number)),
    "&": operator.and_,
    "|": operator.or_,
}
_FUNCTIONS = TO_FLOAT | TO_INTEGER


class _Values(dict[Symbol, Any]):
    """The values of symbols as the IR asks for them, from those that are given by name."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given

    def __missing__(self, key: Symbol) -> Any:
        if not isinstance(key, Computed):
            return self._given[key.name]
        operands = [each if isinstance(each, float) else self.of(each) for each in key.operands]
        try:
            self[key] = _FUNCTIONS[key.function](*operands)
        except (ArithmeticError, ValueError):  # a condition asks whether the value is finite
            self[key] = math.nan
        return self[key]

    def of(self, size: Index) -> Any:
        return self[size] if isinstance(size, Symbol) else index.evaluate(size, self)


def evaluate(size: Index, symbols: Mapping[str, Any]) -> Any:
    """The value of a size. The symbols' values are integers, or while tracing, PyTorch's symbolic ones."""
    return size if isinstance(size, int) else _Values(symbols).of(size)


@functools.lru_cache(maxsize=4096)
def symbols_in(size: Index) -> tuple[Symbol, ...]:
    """Every symbol that a size rests on, each after those that it is computed from."""
    found: dict[Symbol, None] = {}
    for atom in index.atoms(size):
        for operand in atom.operands if isinstance(atom, Computed) else ():
            found |= dict.fromkeys(() if isinstance(operand, float) else symbols_in(operand))
        if isinstance(atom, Symbol):
            found[atom] = None
    return tuple(found)


def names_in(size: Index) -> frozenset[str]:
    """The names of the signature's symbols that a size rests on."""
    return frozenset(each.name for each in symbols_in(size) if not isinstance(each, Computed))


def spelt(size: Index, dim_names: DimNames | None = None) -> str:
    """A size as a formula. With `dim_names` it is for people to read, since those may be words that Python reserves."""
    return renamed(Printer().index(size), dim_names or {})


def renamed(text: str, names: Mapping[str, str]) -> str:
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text) if names else text


def compound(function: IndexOp, left: Index, right: Index) -> Index:
    """Unlike `ir/algebra/arith.py` this tries no proof, which a formula from a file could make take for ever."""
    if isinstance(left, int) and isinstance(right, int):
        return function.of(left, right)
    return Compound.of(function, left, right)


def _fold(function: IndexOp, margins: Sequence[Index]) -> Index:
    """Joins margins as a balanced tree, so that a long list does not nest deeply."""
    if len(margins) == 1:
        return margins[0]
    half = len(margins) // 2
    return compound(function, _fold(function, margins[:half]), _fold(function, margins[half:]))


def all_of(margins: Iterable[Index]) -> Index:
    """A margin that is not negative if none of these is."""
    left = [each for each in dict.fromkeys(margins) if not isinstance(each, int) or each < 0]
    return -1 if any(isinstance(each, int) for each in left) else _fold(IndexOp.MIN, left or [0])


def any_of(margins: Iterable[Index]) -> Index:
    left = [each for each in dict.fromkeys(margins) if not isinstance(each, int) or each >= 0]
    return 0 if any(isinstance(each, int) for each in left) else _fold(IndexOp.MAX, left or [-1])


def equal(left: Index, right: Index) -> Index:
    return all_of([left - right, right - left])


def within(size: Index, low: int, high: int | None) -> Index:
    return all_of([size - low, 0 if high is None else high - size])


@dataclass(frozen=True)
class Condition:
    """Holds if `margin` is not negative, as a `SizeCheck` does. `text` is how archives and errors spell it.

    `reason` ends the error, where the model's own code does not spell the condition out.
    """

    text: str
    margin: Index = field(compare=False)
    reason: str = field(default="", compare=False)

    def holds(self, symbols: Symbols) -> bool:
        return bool(evaluate(self.margin, symbols) >= 0)

    @property
    def always_holds(self) -> bool:
        return isinstance(self.margin, int) and self.margin >= 0

    @property
    def names(self) -> frozenset[str]:
        return names_in(self.margin)


def all_hold(conditions: Iterable[Condition], symbols: Symbols) -> bool:
    return all(each.holds(symbols) for each in conditions)
