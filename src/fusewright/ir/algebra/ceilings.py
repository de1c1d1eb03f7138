"""The most that an index can be, whatever its sizes from data turn out to be. Memory is planned at that."""

import functools
from collections.abc import Callable, Set
from typing import NamedTuple

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import nonnegative
from fusewright.ir.algebra.index import Atom, Compound, Index, IndexOp, Monomial, Symbol, product, symbols, terms


class _Range(NamedTuple):
    """Inclusive ends. One is None if nothing limits the value on that side."""

    low: Index | None
    high: Index | None


def ceiling(index: Index, known: Set[Symbol]) -> Index | None:
    """An upper bound on a size, made of `known` symbols alone, or None if there is none."""
    return index if symbols(index) <= known else _Ranges(known).of(index).high


def _both(function: Callable[[Index, Index], Index], one: Index | None, other: Index | None) -> Index | None:
    return None if one is None or other is None else function(one, other)


def _either(function: Callable[[Index, Index], Index], one: Index | None, other: Index | None) -> Index | None:
    return other if one is None else one if other is None else function(one, other)


def _is_nonnegative(end: Index | None) -> bool:
    return end is not None and nonnegative(end)


def _times(one: _Range, other: _Range) -> _Range:
    if one.low is not None and one.low == one.high and nonnegative(-one.low):
        negated = _times(_Range(-one.low, -one.low), other)
        return _Range(*(None if end is None else -end for end in reversed(negated)))
    if _is_nonnegative(one.low) and (one.low == one.high or _is_nonnegative(other.low)):
        return _Range(*(_both(lambda left, right: left * right, *ends) for ends in zip(one, other, strict=True)))
    corners = [left * right for left in one for right in other if left is not None and right is not None]
    if len(corners) < 4:
        return _Range(None, None)
    return _Range(functools.reduce(arith.minimum, corners), functools.reduce(arith.maximum, corners))


class _Ranges:
    def __init__(self, known: Set[Symbol]) -> None:
        self._known = known
        self._of_atom = functools.cache(self._work_out)

    def of(self, index: Index) -> _Range:
        weights: dict[Monomial, Index] = {}
        for monomial, factor in terms(index).items():
            unknown = tuple(atom for atom in monomial if not symbols(atom) <= self._known)
            weight = factor * product([atom for atom in monomial if atom not in unknown])
            weights[unknown] = weights.get(unknown, 0) + weight
        total = _Range(0, 0)
        for unknown, weight in weights.items():
            unit = functools.reduce(_times, map(self._of_atom, unknown), _Range(1, 1))
            term = _times(_Range(weight, weight), unit)
            total = _Range(*(_both(lambda left, right: left + right, *ends) for ends in zip(total, term, strict=True)))
        return total

    def _work_out(self, atom: Atom) -> _Range:
        if isinstance(atom, Symbol):
            return _Range(atom.low, None if atom.high is None else self.of(atom.high).high)
        assert isinstance(atom, Compound)
        left, right = self.of(atom.left), self.of(atom.right)
        if atom.function is IndexOp.MIN:
            return _Range(_both(arith.minimum, left.low, right.low), _either(arith.minimum, left.high, right.high))
        if atom.function is IndexOp.MAX:
            return _Range(_either(arith.maximum, left.low, right.low), _both(arith.maximum, left.high, right.high))
        if atom.function is IndexOp.MOD:
            return _Range(0, None if right.high is None else right.high - 1)
        least_divisor = _either(arith.maximum, right.low, 1)
        if right.low is not None and right.low == right.high:
            return _Range(*(_both(arith.floor_div, end, least_divisor) for end in left))
        high = _both(arith.floor_div, _both(arith.maximum, left.high, 0), least_divisor)
        return _Range(_both(arith.minimum, left.low, 0), high)
