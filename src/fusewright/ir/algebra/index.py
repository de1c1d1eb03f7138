"""Sizes and indices: integer polynomials over symbols, loop variables and a few compound atoms.

A constant is a plain `int` and a lone atom is the atom itself, so static shapes cost nothing.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from enum import StrEnum, auto
from typing import TYPE_CHECKING, ClassVar, TypeAlias
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from fusewright.ir.expr import Expr

Monomial: TypeAlias = tuple["Atom", ...]
Terms: TypeAlias = dict[Monomial, int]

NO_VARIABLES: frozenset[Var] = frozenset()
_ranks = itertools.count()
_MODERATE_SIZE = 64
by_rank = operator.attrgetter("rank")


class Symbolic:
    __slots__ = ("__weakref__",)

    @property
    def terms(self) -> Terms:
        raise NotImplementedError

    @property
    def variables(self) -> frozenset[Var]:
        """The loop variables that the value depends on."""
        raise NotImplementedError

    def __add__(self, other: Index) -> Index:
        return self._plus(other, 1)

    def __sub__(self, other: Index) -> Index:
        return self._plus(other, -1)

    def _plus(self, other: Index, sign: int) -> Index:
        if not (added := terms(other)):
            return self
        total = dict(self.terms)
        for monomial, coefficient in added.items():
            total[monomial] = total.get(monomial, 0) + sign * coefficient
        return from_terms(total)

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):
            if other == 1:
                return self
            return from_terms({monomial: factor * other for monomial, factor in self.terms.items()})
        total: Terms = {}
        for (left, factor), (right, other_factor) in itertools.product(self.terms.items(), other.terms.items()):
            monomial = tuple(sorted(left + right, key=by_rank))
            total[monomial] = total.get(monomial, 0) + factor * other_factor
        return from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __rsub__(self, other: Index) -> Index:
        return -self + other


Index: TypeAlias = int | Symbolic


class Polynomial(Symbolic):
    """A sum of terms. Most only live within a longer calculation, so the hash and the variables wait until asked."""

    __slots__ = ("_hash", "_terms", "_variables")

    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._hash: int | None = None
        self._variables: frozenset[Var] | None = None

    @property
    def terms(self) -> Terms:
        return self._terms

    @property
    def variables(self) -> frozenset[Var]:
        if self._variables is None:
            self._variables = NO_VARIABLES.union(*[atom.variables for monomial in self._terms for atom in monomial])
        return self._variables

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self._terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self._terms == other._terms


class Atom(Symbolic):
    """A factor of a monomial. Equal atoms are identical, and `rank` orders them. `length` is as `written_length`."""

    __slots__ = ("_variables", "hint", "length", "rank")

    def __init__(self, variables: frozenset[Var], hint: int = 0, length: int = 1) -> None:
        self.rank = next(_ranks)
        self.hint = hint
        self.length = length
        self._variables = variables

    @property
    def terms(self) -> Terms:
        return {(self,): 1}

    @property
    def variables(self) -> frozenset[Var]:
        return self._variables


class Symbol(Atom):
    """An integer known only at run time: at least `low` if that is given, and likely near `hint`.

    One from data may be at most `high`. Only the planning of memory relies on that, and no proof.
    """

    __slots__ = ("high", "low", "name")

    def __init__(self, name: str, low: int | None, hint: int, high: Index | None = None) -> None:
        super().__init__(NO_VARIABLES, hint)
        self.name = name
        self.low = low
        self.high = high


class Var(Atom):
    """A loop variable in `range(extent)`. The extent may depend on enclosing loops."""

    __slots__ = ("extent",)

    def __init__(self, extent: Index) -> None:
        super().__init__(variables(extent))
        self.extent = extent

    @property
    def variables(self) -> frozenset[Var]:
        return self._variables | {self}


class IndexOp(StrEnum):
    FLOOR_DIV = auto()
    MOD = auto()
    MIN = auto()
    MAX = auto()

    def of(self, left: int, right: int) -> int:
        match self:
            case IndexOp.FLOOR_DIV:
                return left // max(right, 1)
            case IndexOp.MOD:
                return left % max(right, 1)
            case IndexOp.MIN:
                return min(left, right)
            case IndexOp.MAX:
                return max(left, right)


class Compound(Atom):
    """A function of two indices. Divisors are positive wherever the result is used."""

    __slots__ = ("function", "left", "right")
    _interned: ClassVar[WeakValueDictionary[tuple[IndexOp, Index, Index], Compound]] = WeakValueDictionary()

    def __init__(self, function: IndexOp, left: Index, right: Index) -> None:
        typical = function.of(hint(left), hint(right))
        length = 1 + written_length(left) + written_length(right)
        super().__init__(variables(left) | variables(right), typical, length)
        self.function = function
        self.left = left
        self.right = right

    @classmethod
    def of(cls, function: IndexOp, left: Index, right: Index) -> Compound:
        key = (function, left, right)
        return cls._interned.get(key) or cls._interned.setdefault(key, cls(*key))


class Lookup(Atom):
    """An index computed from data. One outside `range(bound)` is reported and replaced by 0.

    With `is_own`, the compiler made the value and not the user, so there is no error to look for where none is read.
    """

    __slots__ = ("bound", "is_own", "value")
    _interned: ClassVar[WeakValueDictionary[tuple[Expr, Index, bool], Lookup]] = WeakValueDictionary()

    def __init__(self, value: Expr, bound: Index, is_own: bool) -> None:
        super().__init__(value.variables, length=1 + value.length)
        self.value = value
        self.bound = bound
        self.is_own = is_own

    @classmethod
    def of(cls, value: Expr, bound: Index, is_own: bool) -> Lookup:
        key = (value, bound, is_own)
        return cls._interned.get(key) or cls._interned.setdefault(key, cls(*key))


def terms(index: Index) -> Terms:
    if isinstance(index, int):
        return {(): index} if index else {}
    return index.terms


def from_terms(raw: Terms) -> Index:
    """The simplest index with these terms. It may keep the dict, which must not change afterwards."""
    kept = raw if all(raw.values()) else {monomial: factor for monomial, factor in raw.items() if factor}
    if len(kept) > 1:
        return Polynomial(kept)
    for monomial, coefficient in kept.items():
        if not monomial:
            return coefficient
        return monomial[0] if len(monomial) == 1 and coefficient == 1 else Polynomial(kept)
    return 0


def variables(index: Index) -> frozenset[Var]:
    return NO_VARIABLES if isinstance(index, int) else index.variables


def factors(index: Index) -> list[Atom]:
    """The atoms at the top level of `index`, in a stable order."""
    return sorted({atom for monomial in terms(index) for atom in monomial}, key=by_rank)


def atoms(index: Index) -> list[Atom]:
    """Every atom in `index` once, operands before what is made of them. Does not enter a Lookup's value."""
    if isinstance(index, int):
        return []
    found: dict[Atom, None] = {}
    _collect_atoms(index, found)
    return list(found)


def _collect_atoms(index: Index, found: dict[Atom, None]) -> None:
    for atom in factors(index):
        if atom not in found:
            if isinstance(atom, Compound):
                _collect_atoms(atom.left, found)
                _collect_atoms(atom.right, found)
            elif isinstance(atom, Lookup):
                _collect_atoms(atom.bound, found)
            found[atom] = None


def written_length(index: Index) -> int:
    """How many atoms it takes to write an index out, with nothing shared. Nesting can double that at each level."""
    return 0 if isinstance(index, int) else sum(atom.length for monomial in index.terms for atom in monomial)


def symbols(index: Index) -> set[Symbol]:
    return {atom for atom in atoms(index) if isinstance(atom, Symbol)}


def product(indices: tuple[Index, ...] | list[Index] | Iterator[Index]) -> Index:
    total: Index = 1
    for index in indices:
        total = total * index
    return total


def coefficient(index: Index, var: Var) -> Index | None:
    """How far `index` moves per step of `var`, or None if it is not linear in it."""
    step: Terms = {}
    for monomial, factor in terms(index).items():
        dependent = [atom for atom in monomial if var in atom.variables]
        if dependent == [var]:
            step[tuple(atom for atom in monomial if atom is not var)] = factor
        elif dependent:
            return None
    return from_terms(step)


def evaluate(index: Index, values: dict[Symbol, int] | None = None) -> int:
    """The value for the given symbols; without them a typical one, with loops at their start."""
    return index if isinstance(index, int) else _evaluate(index, values, {})


def _evaluate(index: Index, values: dict[Symbol, int] | None, done: dict[Atom, int]) -> int:
    total = 0
    for monomial, term in terms(index).items():
        for atom in monomial:
            term *= atom.hint if values is None else _evaluate_atom(atom, values, done)
        total += term
    return total


def _evaluate_atom(atom: Atom, values: dict[Symbol, int], done: dict[Atom, int]) -> int:
    if not isinstance(atom, Compound):
        return values[atom] if isinstance(atom, Symbol) else 0
    if atom not in done:  # there may be exponentially many paths to it
        done[atom] = atom.function.of(_evaluate(atom.left, values, done), _evaluate(atom.right, values, done))
    return done[atom]


def hint(index: Index) -> int:
    """A typical value. It may steer a heuristic, never a result."""
    return evaluate(index)


def typical(index: Index) -> int:
    """As `hint`, but with no symbol below a moderate size. An example is often far smaller than the calls."""
    return evaluate(index, {symbol: max(symbol.hint, _MODERATE_SIZE) for symbol in symbols(index)})
