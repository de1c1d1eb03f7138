"""Indices that repeat a short pattern along an axis, as `i // 2` and `i % 2` do where an image is enlarged.

Every `period`-th lane of such an index is an even run, so a vector is a few plain loads woven together, and no gather.
"""

from typing import NamedTuple

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Atom, Compound, Index, IndexOp, Var, coefficient, terms

# They must divide the lanes of every vector.
PERIODS = (2, 4)


class Period(NamedTuple):
    """The index grows by `step` whenever the axis grows by `length`."""

    length: int
    step: int


def period_of(index: Index, axis: Var) -> Period | None:
    if expr.lookup_values(index):
        return None
    steps = ((length, _growth(index, axis, length)) for length in PERIODS)
    return next((Period(length, step) for length, step in steps if step is not None), None)


def is_one_run(index: Index, axis: Var, count: int) -> bool:
    """Whether `count` lanes that start at a multiple of that have adjacent elements, as `i % 64` gives 16."""
    lane = Var(count)
    aligned = arith.substitute(index, {axis: Var(arith.ceil_div(axis.extent, count)) * count + lane})
    return not expr.lookup_values(index) and coefficient(aligned, lane) == 1


def _growth(index: Index, axis: Var, length: int) -> int | None:
    total = 0
    for monomial, factor in terms(index).items():
        growths = [_atom_growth(atom, axis, length) for atom in monomial]
        if None in growths or (any(growths) and len(monomial) > 1):
            return None
        total += factor * sum(filter(None, growths))
    return total


def _atom_growth(atom: Atom, axis: Var, length: int) -> int | None:
    if not isinstance(atom, Compound) or axis not in atom.variables:
        return length if atom is axis else 0
    left, right = _growth(atom.left, axis, length), _growth(atom.right, axis, length)
    if left is None or atom.function in (IndexOp.MIN, IndexOp.MAX):
        return left if left == right else None
    if not isinstance(atom.right, int) or left % atom.right:
        return 0 if left == right == 0 else None
    return left // atom.right if atom.function is IndexOp.FLOOR_DIV else 0
