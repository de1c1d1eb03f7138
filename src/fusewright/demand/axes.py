"""Where rows lie in a tensor, in terms that survive a reshape."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fusewright.ir.algebra.arith import exact_quotient, row_major_strides
from fusewright.ir.algebra.index import Index, product

Shape = tuple[Index, ...]
# Each layer of a model asks the same questions.
_remembered = functools.lru_cache(maxsize=256)


class Axis(NamedTuple):
    """A factor of a dimension. An element's coordinate along it is `index[dim] // step % size`."""

    dim: int
    step: Index
    size: Index

    @property
    def end(self) -> Index:
        return self.step * self.size


# Coordinates along these, flattened in this order, number the rows.
Axes = tuple[Axis, ...]


def divides(divisor: Index, dividend: Index) -> bool:
    return exact_quotient(dividend, divisor) is not None


def quotient(dividend: Index, divisor: Index) -> Index:
    found = exact_quotient(dividend, divisor)
    assert found is not None
    return found


def sizes_of(axes: Iterable[Axis]) -> Shape:
    return tuple(axis.size for axis in axes)


def dims_of(axes: Iterable[Axis]) -> set[int]:
    return {axis.dim for axis in axes}


def merged(axes: Iterable[Axis]) -> Axes:
    """The fewest axes that number the rows in the same way. Only these can be compared."""
    found: list[Axis] = []
    for axis in axes:
        if found and (found[-1].dim, found[-1].step) == (axis.dim, axis.end):
            found[-1] = Axis(axis.dim, axis.step, found[-1].size * axis.size)
        elif axis.size != 1:
            found.append(axis)
    return tuple(found)


def whole(shape: Shape, dims: Iterable[int] | None = None) -> Axes:
    return merged(Axis(dim, 1, shape[dim]) for dim in (range(len(shape)) if dims is None else dims))


def moved(axes: Axes, dims: Mapping[int, int]) -> Axes | None:
    """The axes with their dimensions renumbered, or None if one has no new number."""
    return tuple(axis._replace(dim=dims[axis.dim]) for axis in axes) if dims_of(axes) <= dims.keys() else None


@_remembered
def refined(axes: Axes, by: Axes) -> Axes | None:
    """The axes, cut wherever one of `by` starts or ends. None if a cut does not divide its axis."""
    found: list[Axis] = []
    for axis in axes:
        cuts = {axis.step, axis.end}
        for cut in (cut for other in by if other.dim == axis.dim for cut in (other.step, other.end)):
            if divides(axis.step, cut) and divides(cut, axis.end):
                cuts.add(cut)
            elif not divides(cut, axis.step) and not divides(axis.end, cut):
                return None
        outermost_first = sorted(cuts, key=lambda cut: sum(divides(cut, other) for other in cuts))
        for high, low in itertools.pairwise(outermost_first):
            if (size := exact_quotient(high, low)) is None:
                return None
            found.append(Axis(axis.dim, low, size))
    return tuple(found)


@_remembered
def factors(shape: Shape, axes: Axes) -> Axes:
    """Every dimension in order, cut into these axes and what lies between them."""
    found = refined(whole(shape), axes)
    assert found is not None
    return found


@_remembered
def without(shape: Shape, axes: Axes) -> Shape:
    """The shape of one row: each dimension with these axes divided out."""
    return tuple(
        quotient(size, product([axis.size for axis in axes if axis.dim == dim])) for dim, size in enumerate(shape)
    )


@_remembered
def reshaped(axes: Axes, old: Shape, new: Shape) -> Axes | None:
    """The same rows after a reshape, or None if the new dimensions do not divide them."""
    old_strides = row_major_strides(old)
    flat = merged(Axis(0, axis.step * old_strides[axis.dim], axis.size) for axis in axes)
    new_dims = tuple(Axis(0, stride, size) for stride, size in zip(row_major_strides(new), new, strict=True))
    if (pieces := refined(flat, new_dims)) is None:
        return None
    return merged(
        Axis(dim, quotient(piece.step, each.step), piece.size)
        for piece in pieces
        for dim, each in enumerate(new_dims)
        if divides(each.step, piece.step) and divides(piece.end, each.end)
    )


def grouped(axes: Axes, counts: Shape) -> list[Axes] | None:
    """The axes in consecutive groups that number so many rows each, or None if they do not divide so."""
    groups = []
    for number in range(len(counts)):
        if (own := reshaped(whole(counts, [number]), counts, sizes_of(axes))) is None:
            return None
        groups.append(merged(Axis(axes[each.dim].dim, axes[each.dim].step * each.step, each.size) for each in own))
    return groups
