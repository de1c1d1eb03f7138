"""The least and greatest value that an index takes in a loop nest, in terms of sizes alone."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import least_to_run, nonnegative, only_grows
from fusewright.ir.algebra.index import (
    Atom,
    Compound,
    Index,
    IndexOp,
    Lookup,
    Symbol,
    Var,
    from_terms,
    terms,
    variables,
)


class Interval(NamedTuple):
    low: Index
    high: Index


def moves(index: Index) -> bool:
    """Whether an index depends on a loop or on data, so that the host cannot compute it."""
    return any(_atom_moves(atom) for monomial in terms(index) for atom in monomial)


def _atom_moves(atom: Atom) -> bool:
    if isinstance(atom, Compound):
        return bool(variables(atom)) or moves(atom.left) or moves(atom.right)
    return not isinstance(atom, Symbol)


class Nest:
    """Proves things about indices within loops that are taken to run, so that each extent is at least 1."""

    def __init__(self, extents: Iterable[Index]) -> None:
        self._extents = [extent for extent in extents if not isinstance(extent, int)]
        self._lows: dict[Atom, int | None] = {}
        self._intervals: dict[Atom, Interval] = {}
        self._proofs: dict[Index, bool] = {}
        for extent in self._extents:
            for atom, least in least_to_run(extent).items():
                known = self._low(atom)
                self._lows[atom] = least if known is None else max(least, known)

    def _low(self, atom: Atom) -> int | None:
        if atom not in self._lows:
            proven = (least for least in (1, 0) if nonnegative(atom - least))
            self._lows[atom] = atom.low if isinstance(atom, Symbol) else next(proven, None)
        return self._lows[atom]

    def proves(self, margin: Index) -> bool:
        """Whether `margin >= 0`, where it is made of sizes alone. A failed proof says nothing."""
        if isinstance(margin, int):
            return margin >= 0
        if margin not in self._proofs:
            beyond_extents = (margin - (extent - 1) for extent in self._extents)
            grows = only_grows(margin, self._low) or any(only_grows(each, self._low) for each in beyond_extents)
            self._proofs[margin] = grows or nonnegative(margin)
        return self._proofs[margin]

    def interval(self, index: Index) -> Interval:
        """The least and greatest value of an index.

        Both ends are reached if no loop variable occurs twice, and every remainder and datum can occur.
        """
        low: Index = 0
        high: Index = 0
        for moving, weight in _weights(index):
            term = Interval(weight, weight)
            for atom in moving:
                term = self._times(term, self._atom_interval(atom))
            low += term.low
            high += term.high
        return Interval(low, high)

    def _times(self, first: Interval, second: Interval) -> Interval:
        if first.low == first.high:
            ends = first.low * second.low, first.low * second.high
            if self.proves(first.low):
                return Interval(*ends)
            if self.proves(-first.low):
                return Interval(*reversed(ends))
            return Interval(arith.minimum(*ends), arith.maximum(*ends))
        one, other = (self._times(Interval(end, end), second) for end in first)
        return Interval(arith.minimum(one.low, other.low), arith.maximum(one.high, other.high))

    def _atom_interval(self, atom: Atom) -> Interval:
        if atom not in self._intervals:
            if isinstance(atom, Compound):
                self._intervals[atom] = self._compound_interval(atom)
            else:
                assert isinstance(atom, Var | Lookup)
                count = atom.extent if isinstance(atom, Var) else atom.bound
                self._intervals[atom] = Interval(0, self.interval(count).high - 1)
        return self._intervals[atom]

    def _compound_interval(self, atom: Compound) -> Interval:
        left, right = self.interval(atom.left), self.interval(atom.right)
        if atom.function is IndexOp.MOD:
            return Interval(0, right.high - 1)
        if atom.function is IndexOp.FLOOR_DIV:
            divisors = dict.fromkeys((self._larger(right.low, 1) if moves(atom.right) else right.low, right.high))
            lows, highs = ([arith.floor_div(end, divisor) for divisor in divisors] for end in left)
            return Interval(self._smaller(lows[0], lows[-1]), self._larger(highs[0], highs[-1]))
        # The smaller side is at most the mean of the two, and the larger at least. That bounds `max(i, -i)`.
        both = atom.left + atom.right
        if atom.function is IndexOp.MIN:
            high = self._smaller(left.high, right.high)
            high = high if moves(both) else self._smaller(high, arith.floor_div(both, 2))
            return Interval(self._smaller(left.low, right.low), high)
        low = self._larger(left.low, right.low)
        low = low if moves(both) else self._larger(low, arith.ceil_div(both, 2))
        return Interval(low, self._larger(left.high, right.high))

    def _smaller(self, one: Index, other: Index) -> Index:
        return one if self.proves(other - one) else other if self.proves(one - other) else arith.minimum(one, other)

    def _larger(self, one: Index, other: Index) -> Index:
        return one if self.proves(one - other) else other if self.proves(other - one) else arith.maximum(one, other)


def _weights(index: Index) -> Iterator[tuple[tuple[Atom, ...], Index]]:
    """`index` as a sum of products of moving atoms, each times a size."""
    grouped: dict[tuple[Atom, ...], dict[tuple[Atom, ...], int]] = {}
    for monomial, factor in terms(index).items():
        moving = tuple(filter(_atom_moves, monomial))
        grouped.setdefault(moving, {})[tuple(atom for atom in monomial if atom not in moving)] = factor
    return ((moving, from_terms(weight)) for moving, weight in grouped.items())
