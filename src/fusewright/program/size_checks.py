"""What the sizes of a call must satisfy, as the IR's checks. Python evaluates them, and C gets their code."""

import functools
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, IndexOp, Symbol
from fusewright.ir.origin import Origin
from fusewright.ir.safety.checks import SizeCheck, escaped
from fusewright.program import sizes
from fusewright.program.sizes import Condition, DimNames, Symbols, evaluate, names_in
from fusewright.support.errors import ArgumentError

_ARGUMENTS = Origin("the arguments")
_REMEMBERED_SHAPES = 256
_LONGEST_SHOWN = 200


@dataclass(frozen=True)
class Dimension:
    """The values that a symbol may have. `high` is None if there is no limit."""

    low: int
    high: int | None
    example: int

    def __str__(self) -> str:
        return f"at least {self.low}" if self.high is None else f"from {self.low} to {self.high}"

    def __contains__(self, value: int) -> bool:
        return self.low <= value and (self.high is None or value <= self.high)


class Given(NamedTuple):
    """One size that a call brings: a dimension of a leaf, or if `dim` is None, an integer. It must equal `size`."""

    leaf: int
    dim: int | None
    size: Index
    place: str

    @property
    def symbol(self) -> Symbol:
        """Stands for what came. No symbol of a signature has such a name."""
        return sizes.symbol(f"{self.leaf}.{self.dim}")


class Source(NamedTuple):
    """Where a symbol is learnt. Its `value` rests on that given size, and on the symbols that are learnt before it."""

    position: int
    value: Index


class SizeChecks:
    """Raises ValueError if some symbol cannot be learnt from the `given` sizes."""

    def __init__(
        self,
        given: Sequence[Given],
        dimensions: Mapping[str, Dimension],
        conditions: Sequence[Condition],
        dim_names: DimNames,
    ) -> None:
        self.given = given
        self._dimensions = dimensions
        self._conditions = conditions
        self._dim_names = dim_names
        # A symbol is best learnt where it stands alone.
        self._order = sorted(range(len(given)), key=lambda at: not isinstance(given[at].size, int | Symbol))
        self.sources: dict[str, Source] = {}
        for at in self._order:
            if unknown := names_in(given[at].size) - self.sources.keys():
                self.sources[min(unknown)] = Source(at, _solved(given[at], unknown))
        if unused := dimensions.keys() - self.sources.keys():
            raise ValueError(f"no argument has the symbol {min(unused)}")
        self._admitted = functools.lru_cache(_REMEMBERED_SHAPES)(self._admit)

    def learn(self, found: Sequence[int]) -> Symbols:
        """The values of the symbols in a call that brings these sizes. Raises the error of a check that fails."""
        symbols, expected = self._admitted(*(found[source.position] for source in self.sources.values()))
        if found != expected:
            self._enforce(
                self.checks, symbols | {each.symbol.name: size for each, size in zip(self.given, found, strict=True)}
            )
        return dict(symbols)

    def _admit(self, *found: int) -> tuple[Symbols, list[int] | None]:
        """The symbols that these sizes teach, and unless they are refused, all the sizes that go with them."""
        symbols: Symbols = {}
        for (name, source), size in zip(self.sources.items(), found, strict=True):
            symbols[name] = evaluate(source.value, symbols | {self.given[source.position].symbol.name: size})
        if evaluate(self.margin, symbols) < 0:
            return symbols, None
        values = {size: evaluate(size, symbols) for size in {each.size for each in self.given}}
        return symbols, [values[each.size] for each in self.given]

    def check_conditions(self, symbols: Symbols) -> None:
        self._enforce(self._condition_checks, symbols)

    def _enforce(self, checks: Sequence[SizeCheck], known: Symbols) -> None:
        for check in checks:
            if evaluate(check.margin, known) < 0:
                raise ArgumentError(check.message.format(*(evaluate(each, known) for each in check.values)))

    @functools.cached_property
    def margin(self) -> Index:
        """Passes if the symbols are within their ranges and meet the conditions."""
        return sizes.all_of([*map(self._range, self._dimensions), *(each.margin for each in self._conditions)])

    def _range(self, name: str) -> Index:
        dimension = self._dimensions[name]
        return sizes.within(sizes.symbol(name), dimension.low, dimension.high)

    @functools.cached_property
    def checks(self) -> list[SizeCheck]:
        """All of them, over the given sizes and the symbols, in the order in which their errors are preferred."""
        learns = {source.position: name for name, source in self.sources.items()}
        shapes: dict[int, list[Index]] = {}
        for each in self.given:
            shapes.setdefault(each.leaf, []).append(each.symbol)
        of_sizes = [self._size_check(self.given[at], learns.get(at), shapes[self.given[at].leaf]) for at in self._order]
        return [*of_sizes, *self._condition_checks]

    def _size_check(self, given: Given, learns: str | None, shape: Sequence[Index]) -> SizeCheck:
        names = names_in(given.size)
        margin = sizes.equal(given.symbol, given.size)
        values: list[Index] = [given.symbol]
        if isinstance(given.size, int):
            expected = f"{given.size} (dynamic_shapes lets a size vary)"
        elif learns is None:
            expected = "{}, to go with " + escaped(" and ".join(map(self.place_of, sorted(names))))
            values.insert(0, given.size)
        else:
            margin = sizes.all_of([margin, self._range(learns)])
            expected = str(self._dimensions[learns])
            if given.size != sizes.symbol(learns):
                expected = f"{self._spelt(given.size)} for some {self._spelt(sizes.symbol(learns))} that is {expected}"
        message = f"{escaped(given.place)} must be {expected}, but got {{}}"
        if given.dim is not None:
            message += f", with shape [{', '.join(['{}'] * len(shape))}]"
            values += shape
        if not names.isdisjoint(self._dim_names):
            message += f"; it was declared as {self._spelt(given.size)}"
        return SizeCheck(margin, message, tuple(values), _ARGUMENTS)

    @functools.cached_property
    def _condition_checks(self) -> list[SizeCheck]:
        return list(map(self._condition_check, self._conditions))

    def _condition_check(self, condition: Condition) -> SizeCheck:
        text = textwrap.shorten(sizes.renamed(condition.text, self._dim_names), _LONGEST_SHOWN, placeholder=" ...")
        ending = f". {condition.reason}" if condition.reason else ""
        start = f"the model was captured for sizes with {text}, but got "
        return self.naming_symbols(condition.margin, start, sorted(condition.names), ending)

    def naming_symbols(self, margin: Index, start: str, names: Sequence[str], ending: str = "") -> SizeCheck:
        """A check whose message gives the values of some symbols, and where each came from."""
        symbols = tuple(map(sizes.symbol, names))
        values = (f"{self._spelt(each)} = {{}} ({escaped(self.place_of(each.name))})" for each in symbols)
        return SizeCheck(margin, escaped(start) + ", ".join(values) + escaped(ending), symbols, _ARGUMENTS)

    def place_of(self, name: str) -> str:
        """The size that a symbol is learnt from, as an error names it."""
        return self.given[self.sources[name].position].place

    def _spelt(self, size: Index) -> str:
        return sizes.spelt(size, self._dim_names)


def _solved(given: Given, unknown: frozenset[str]) -> Index:
    """The one unknown symbol of a size that is linear in it. If the size is not, its own check fails."""
    if given.size == (symbol := sizes.symbol(min(unknown))) and len(unknown) == 1:
        return given.symbol
    start, second = (arith.substitute(given.size, {symbol: value}) for value in (0, 1))
    step = second - start
    if len(unknown) > 1 or step == 0 or symbol.name in names_in(start):
        raise ValueError(f"{', '.join(sorted(unknown))} cannot be learnt from the size {sizes.spelt(given.size)}")
    sign = -1 if isinstance(step, int) and step < 0 else 1
    return sizes.compound(IndexOp.FLOOR_DIV, (given.symbol - start) * sign, step * sign)
