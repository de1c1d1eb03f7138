"""Parts of a tensor: those that are read, and those outside which it is zero."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import fx

from fusewright.demand.axes import Axes, Axis, dims_of, merged, refined, sizes_of
from fusewright.demand.rows import Recast, Rows, Shifted, Strip, Window, are_pairs, either
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import product

# The elements that lie in every one of these sets of rows. So the empty region is the whole tensor, and it is always
# right to leave an entry out.
Region = dict[Axes, Rows]

# To keep more than this would not repay packing.
_LARGEST_SHARE = 0.75
# Formulas may double at each layer, as where every token reads its neighbour.
_LONGEST_FORMULA = 24


class Part(NamedTuple):
    """One entry of a region."""

    axes: Axes
    rows: Rows


def region_of(parts: Iterable[tuple[Axes | None, Rows | None]]) -> Region:
    """The region of those parts that exist and that leave enough out."""
    return {
        axes: rows
        for axes, rows in parts
        if axes and rows is not None and rows.share <= _LARGEST_SHARE and rows.length <= _LONGEST_FORMULA
    }


def mapped(region: Region, move: Callable[[Axes], Axes | None]) -> Region:
    return {found: rows for axes, rows in region.items() if (found := move(axes))}


def smallest(parts: Iterable[Part]) -> Part | None:
    return min(parts, key=lambda part: part.rows.share, default=None)


def has_pairs(region: Region) -> bool:
    return any(map(are_pairs, region.values()))


def recast(rows: Rows, axes: Axes, onto: Axes) -> Rows | None:
    """The same elements as rows along other axes, or None unless those include the present ones."""
    if axes == onto:
        return rows
    old, new = refined(axes, onto), refined(onto, axes)
    if old is None or new is None or not set(old) <= set(new) or are_pairs(rows):
        return None
    places = tuple((axis.size, old.index(axis) if axis in old else None) for axis in new)
    return Recast(rows.cause, rows, sizes_of(old), places)


def union(first: Region, second: Region) -> Region:
    if first == second:
        return first
    alike = [(axes, either(rows, second[axes])) for axes, rows in first.items() if axes in second]
    others = (
        [Part(axes, rows) for axes, rows in own.items() if axes not in other]
        for own, other in ((first, second), (second, first))
    )
    return region_of([*itertools.starmap(_union, itertools.product(*others)), *alike])


def _union(one: Part, other: Part) -> tuple[Axes | None, Rows | None]:
    found = []
    for kept, changed in ((one, other), (other, one)):
        if (alike := recast(changed.rows, changed.axes, kept.axes)) is not None:
            if kept.rows.contains(alike):
                return kept
            found.append((kept.axes, either(kept.rows, alike)))
    return found[0] if found else (None, None)


def intersection(first: Region, second: Region) -> Region:
    """Of two sets along the same axes it keeps the first, unless the second lies within that."""
    return first | {axes: rows for axes, rows in second.items() if axes not in first or first[axes].contains(rows)}


def out_of_slice(region: Region, dim: int, window: Window, cause: fx.Node, *, is_last: bool) -> Region:
    """A region of a slice along `dim`, as one of the whole tensor."""
    found = region_of(_shifted(Part(*each), dim, window, into_slice=False) for each in region.items())
    # Slices of the last dimension take features, as rotary embeddings do, and not rows.
    if not is_last and less_equal(1, window.length) and not any(dim in dims_of(axes) for axes in found):
        found |= region_of([((Axis(dim, 1, window.size),), Strip(cause, window))])
    return found


def into_slice(region: Region, dim: int, window: Window) -> Region:
    """A region of a tensor, as one of its slice along `dim`."""
    return region_of(_shifted(Part(*each), dim, window, into_slice=True) for each in region.items())


def _shifted(part: Part, dim: int, window: Window, *, into_slice: bool) -> tuple[Axes | None, Rows | None]:
    axes, rows = part
    if dim not in dims_of(axes):
        return part
    before, after = (window.size, window.length) if into_slice else (window.length, window.size)
    if Axis(dim, 1, before) not in axes or are_pairs(rows):
        return None, None
    at = axes.index(Axis(dim, 1, before))
    new_axes = merged([*axes[:at], Axis(dim, 1, after), *axes[at + 1 :]])
    place = product(sizes_of(axes[:at])), window, product(sizes_of(axes[at + 1 :]))
    if (
        into_slice
        and isinstance(rows, Shifted)
        and (rows.outer, rows.window, rows.inner, rows.into_slice) == (*place, False)
    ):
        return new_axes, rows.rows
    if isinstance(rows, Strip) and len(axes) == 1:
        if into_slice:
            return None, None
        inner = rows.window
        both = Window(window.start + window.step * inner.start, inner.length, window.step * inner.step, window.size)
        return new_axes, Strip(rows.cause, both)
    return new_axes, Shifted(rows.cause, rows, *place, into_slice)
