"""Sets of rows, as formulas over a graph's masks and indices. `marks.py` computes them.

A set is a flat vector of truth values. Equal formulas are equal objects, so each is computed once for the whole graph.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import NamedTuple

from torch import fx

from fusewright.demand.axes import Axes, Shape, sizes_of
from fusewright.ir.algebra.index import Index, product, typical

# Nothing tells how much a mask will keep. It is taken to keep more than a slice or an index does.
_SHARE_OF_A_MASK = 0.5
# A product would have to come near the largest float32 to make up for a penalty that is this much below another.
HIDING_PENALTY = 1e38
# A score that is this much below another gets a weight of exactly 0, even in float64.
UNDERFLOW = 750


class Window(NamedTuple):
    """Positions `start + step * range(length)` of a dimension that has `size`."""

    start: Index
    length: Index
    step: int
    size: Index


@dataclass(frozen=True)
class Rows:
    """`cause` is the op that leaves the other rows unread."""

    cause: fx.Node = field(compare=False)

    @property
    def total(self) -> Index:
        """How many rows there are to choose from."""
        raise NotImplementedError

    @property
    def sources(self) -> tuple[Rows, ...]:
        return ()

    @property
    def share(self) -> float:
        """A guess at the part of the rows that it holds."""
        return _SHARE_OF_A_MASK

    @property
    def length(self) -> int:
        """How long its formula is."""
        return 1 + sum(each.length for each in self.sources)

    @property
    def is_masked(self) -> bool:
        """Whether a mask decides it, and not only slices and indices."""
        return any(each.is_masked for each in self.sources)

    @property
    def is_from_gradients(self) -> bool:
        """Whether it is known only in backward."""
        return any(each.is_from_gradients for each in self.sources)

    @property
    def has_empty_sequences(self) -> bool:
        """Whether it holds the sequences that are all padding, in which eager may have NaN."""
        return isinstance(self, WithEmpty | Visible) or any(each.has_empty_sequences for each in self.sources)

    def contains(self, other: Rows) -> bool:
        """Whether it holds all of the other's rows, whatever the data is."""
        return self == other or (isinstance(other, Either) and all(map(self.contains, other.parts)))


@dataclass(frozen=True)
class Where(Rows):
    """Where a mask, read along these axes of its own, equals `value` or else differs from it."""

    mask: fx.Node
    axes: Axes
    value: float
    equals: bool

    @property
    def total(self) -> Index:
        return product(sizes_of(self.axes))

    @property
    def is_masked(self) -> bool:
        return True


@dataclass(frozen=True)
class WithEmpty(Rows):
    """The rows of a mask, and all those of each sequence that has none.

    Sequences may lie along any of its axes but the first, since a mask may differ between heads or features too.
    Zero times the NaN of a sequence that is all padding is NaN in eager, so a product with a mask must compute it.
    """

    rows: Where

    @property
    def total(self) -> Index:
        return self.rows.total

    @property
    def sources(self) -> tuple[Rows, ...]:
        return (self.rows,)

    def contains(self, other: Rows) -> bool:
        return super().contains(other) or self.rows.contains(other)


@dataclass(frozen=True)
class Graded(Rows):
    """The tokens at which any of the gradients that backward is given is not zero. Each comes with its axes."""

    gradients: tuple[tuple[fx.Node, Axes], ...]

    @property
    def total(self) -> Index:
        return product(sizes_of(self.gradients[0][1]))

    @property
    def is_masked(self) -> bool:
        return True

    @property
    def is_from_gradients(self) -> bool:
        return True


@dataclass(frozen=True)
class Strip(Rows):
    """The positions that a slice takes."""

    window: Window

    @property
    def total(self) -> Index:
        return self.window.size

    @property
    def share(self) -> float:
        return typical(self.window.length) / typical(self.window.size)


@dataclass(frozen=True)
class Indexed(Rows):
    """The elements of a tensor of `shape` that `count` indices pick.

    They are one for each dimension, as for `x[indices]`, or with `dim` they are the one index of a `gather`.
    """

    indices: tuple[fx.Node, ...]
    shape: Shape
    count: Index
    dim: int | None = None

    @property
    def total(self) -> Index:
        return product(self.shape)

    @property
    def share(self) -> float:
        return typical(self.count) / typical(self.total)


@dataclass(frozen=True)
class Recast(Rows):
    """Rows that lie along axes of `sizes`, along other axes.

    Each of `places` is a new axis: its size, and which old one it is, or None if the rows are alike all along it.
    """

    rows: Rows
    sizes: Shape
    places: tuple[tuple[Index, int | None], ...]

    @property
    def total(self) -> Index:
        return product([size for size, _ in self.places])

    @property
    def sources(self) -> tuple[Rows, ...]:
        return (self.rows,)

    @property
    def share(self) -> float:
        return self.rows.share


@dataclass(frozen=True)
class Shifted(Rows):
    """Rows of a slice as rows of the whole, or with `into_slice` the reverse.

    They lie along three axes, of which the window is on the middle one.
    """

    rows: Rows
    outer: Index
    window: Window
    inner: Index
    into_slice: bool

    @property
    def total(self) -> Index:
        return self.outer * (self.window.length if self.into_slice else self.window.size) * self.inner

    @property
    def sources(self) -> tuple[Rows, ...]:
        return (self.rows,)

    @property
    def share(self) -> float:
        return self.rows.share


@dataclass(frozen=True)
class Either(Rows):
    parts: tuple[Rows, ...]

    @property
    def total(self) -> Index:
        return self.parts[0].total

    @property
    def sources(self) -> tuple[Rows, ...]:
        return self.parts

    @property
    def share(self) -> float:
        # Masks mostly overlap, while slices mostly do not.
        shares = [each.share for each in self.parts]
        return max(shares) if self.is_masked else sum(shares)

    def contains(self, other: Rows) -> bool:
        return super().contains(other) or any(each.contains(other) for each in self.parts)


class Masking(NamedTuple):
    """A step on scores of `shape`. It adds `mask`, or puts `fill` wherever that equals `hides_where`.

    `varies` says whether it differs between sequences, heads, queries and keys. Later steps multiply it by `factor`.
    """

    mask: fx.Node
    shape: Shape
    fill: float | None = None
    hides_where: bool = True
    varies: tuple[bool, ...] = ()
    factor: float = 1


@dataclass(frozen=True)
class Visible(Rows):
    """The triples of a sequence, a query and a key to which a softmax may give weight, in any head.

    `sizes` counts sequences, heads, queries and keys. `stream` is set in self-attention, and is the same for all layers
    of a stack. With `is_moderate`, the scores are products, which a huge finite penalty hides as infinity does.
    With `is_bounded`, `peaks.py` has a bound on them, so that a smaller penalty may do.
    """

    steps: tuple[Masking, ...]
    sizes: Shape
    stream: fx.Node | None
    _: KW_ONLY
    is_causal: bool
    zeroes_masked_rows: bool
    is_moderate: bool
    is_bounded: bool

    @property
    def hides_keys(self) -> bool:
        return self.is_causal or any(step.varies[3] for step in self.steps)

    @property
    def total(self) -> Index:
        return self.sizes[0] * self.sizes[2] * self.sizes[3]

    @property
    def is_masked(self) -> bool:
        return True


@dataclass(frozen=True)
class Keys(Rows):
    """The keys that some of these queries see. None stands for all queries."""

    visible: Visible
    queries: Rows | None

    @property
    def total(self) -> Index:
        return self.visible.sizes[0] * self.visible.sizes[3]

    @property
    def sources(self) -> tuple[Rows, ...]:
        return () if self.queries is None else (self.queries,)

    @property
    def is_masked(self) -> bool:
        return True


@dataclass(frozen=True)
class Closure(Rows):
    """Tokens that include `queries`, and that see no others in any layer of a stack. So all layers can share them."""

    layers: tuple[Visible, ...]
    queries: Rows

    @property
    def total(self) -> Index:
        return self.queries.total

    @property
    def sources(self) -> tuple[Rows, ...]:
        return (self.queries,)

    @property
    def is_masked(self) -> bool:
        return True

    def contains(self, other: Rows) -> bool:
        return super().contains(other) or self.queries.contains(other)


def are_pairs(rows: Rows) -> bool:
    """Whether they are pairs of a query and a key. Those are never packed."""
    return isinstance(rows, Visible) and rows.sizes[2] != 1


def either(first: Rows, second: Rows) -> Rows | None:
    """The union, or None if it has no formula."""
    if first.contains(second):
        return first
    if second.contains(first):
        return second
    if are_pairs(first) or are_pairs(second):
        return None
    parts = [part for each in (first, second) for part in (each.parts if isinstance(each, Either) else [each])]
    return Either(first.cause, tuple(dict.fromkeys(parts)))
