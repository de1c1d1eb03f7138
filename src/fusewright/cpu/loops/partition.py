"""Cuts a loop where a condition, clamp or wrap-around changes, so that each piece is free of it."""

from collections.abc import Iterator, Sequence

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal, within
from fusewright.ir.algebra.index import (
    Compound,
    Index,
    IndexOp,
    Var,
    atoms,
    coefficient,
    factors,
    hint,
    terms,
    variables,
)
from fusewright.ir.kernel import Stage
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter


def _either_way(index: Index) -> Iterator[Index]:
    """An index, and its value on each side of a `max` in it. Clamps and reflections are a `min` round a `max`."""
    yield index
    for atom in factors(index):
        if isinstance(atom, Compound) and atom.function is IndexOp.MAX and (factor := terms(index).get((atom,))):
            yield from (index + (side - atom) * factor for side in (atom.left, atom.right))


def _thresholds(stages: Sequence[Stage]) -> Iterator[Index]:
    """Indices whose sign decides something."""
    for stage in stages:
        yield from (node.index for node in expr.walk(stage.values) if node.op is Op.NONNEGATIVE)
        for atom in {atom for index in stage.indices for atom in atoms(index)}:
            if not isinstance(atom, Compound):
                continue
            if atom.function is IndexOp.MIN:
                yield from _either_way(atom.right - atom.left)
            elif atom.function is IndexOp.MAX or within(atom.left, 2 * atom.right):
                yield atom.left - atom.right
            elif within(atom.left + atom.right, 2 * atom.right):
                yield atom.left


def cuts(axis: Var, stages: Sequence[Stage], most: int) -> list[Index]:
    """Where to cut an axis: places strictly inside it, in provable order. None if that makes over `most` pieces."""
    places = set()
    for threshold in _thresholds(stages):
        # A place that comes from data may differ between lanes, or not be computed yet.
        if expr.lookup_values(threshold):
            continue
        slope = coefficient(threshold, axis)
        if not isinstance(slope, int) or slope == 0:
            continue
        rest = threshold - slope * axis
        if not variables(rest):
            places.add(arith.ceil_div(-rest, slope) if slope > 0 else arith.floor_div(rest, -slope) + 1)
    kept: list[Index] = [0]
    for place in sorted(places, key=hint):
        if place not in (kept[-1], axis.extent) and less_equal(kept[-1], place) and less_equal(place, axis.extent):
            kept.append(place)
    return kept[1:] if len(kept) <= most else []


def pieces(axis: Var, places: Sequence[Index]) -> Iterator[tuple[tuple[Var, ...], Rewriter]]:
    """For each piece its own axis, unless it is a single point, and the rewriter that leads there."""
    for start, stop in zip([0, *places], [*places, axis.extent], strict=True):
        own = () if stop - start == 1 else (Var(stop - start),)
        yield own, Rewriter({axis: start + sum(own)})
