"""Attention on a cache in blocks, and the steps that write and read that cache.

A *pool* is bytes `[block, head, page]`. A *page* holds one head's part of a block of 16 tokens:

    | 16 scales | keys [width, 16] | 16 scales | values [16, width] |

Keys are transposed, so that lanes hold keys and a score needs no sum across lanes. Integers stand for
`code * scale`, with a float32 scale for each token. Floats have no scales. A *slot* is `block * 16 + place in block`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.origin import Origin
from fusewright.ir.routines.views import OnViews, Shapes, ViewChange

BLOCK = 16
# A mask has so many columns beyond its last place, so that the flags of any block can be loaded at once.
MASK_PADDING = BLOCK - 1
CODE_TYPES = (torch.int8, torch.int16)
# Each element of a key lies in a cache line of its own.
_WORK_PER_MOVED_ELEMENT = 96
_WORK_PER_TERM = 4


class Section(NamedTuple):
    """The keys or the values of a page, with their scales. Offsets are in bytes from the start of the page."""

    start: int
    width: int
    dtype: torch.dtype
    is_transposed: bool

    @property
    def has_scales(self) -> bool:
        return self.dtype in CODE_TYPES

    @property
    def elements(self) -> int:
        """Where they start."""
        return self.start + self.has_scales * BLOCK * torch.float32.itemsize

    @property
    def stop(self) -> int:
        return self.elements + BLOCK * self.width * self.dtype.itemsize


class PageLayout(NamedTuple):
    """What a page holds. These are the last arguments of each operator on a pool."""

    key_width: int
    value_width: int
    key_type: torch.dtype
    value_type: torch.dtype

    @property
    def keys(self) -> Section:
        return Section(0, self.key_width, self.key_type, is_transposed=True)

    @property
    def values(self) -> Section:
        return Section(self.keys.stop, self.value_width, self.value_type, is_transposed=False)

    @property
    def nbytes(self) -> int:
        return self.values.stop


@dataclass(frozen=True, eq=False)
class Paged(OnViews):
    """A step on a pool. Each of its views is adjacent along its last dimension, but for `slots` and `texts`."""

    pool: Strided
    layout: PageLayout
    origins: tuple[Origin, ...]

    @property
    def settings(self) -> str:
        """All that its code depends on besides its views."""
        return ", ".join(map(str, self.layout))

    @property
    def work(self) -> Index:
        raise NotImplementedError

    @property
    def tasks(self) -> Index:
        """The most threads that could have something to do."""
        raise NotImplementedError

    @property
    def shapes(self) -> Shapes:
        return [(self.pool, (*self.pool.sizes[:2], self.layout.nbytes))]


@dataclass(frozen=True, eq=False)
class _Transfer(Paged):
    """Moves `keys` and `values`, each `[token, head, width]`, to or from `slots[token]`."""

    slots: Strided
    keys: Strided
    values: Strided

    @property
    def work(self) -> Index:
        return (self.keys.numel + self.values.numel) * _WORK_PER_MOVED_ELEMENT

    @property
    def tasks(self) -> Index:
        return self.slots.sizes[0] * self.pool.sizes[1]

    @property
    def shapes(self) -> Shapes:
        rows = self.slots.sizes[0], self.pool.sizes[1]
        return [
            *super().shapes,
            (self.slots, rows[:1]),
            (self.keys, (*rows, self.layout.key_width)),
            (self.values, (*rows, self.layout.value_width)),
        ]

    @property
    def may_be_empty(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class PagedStore(_Transfer):
    """Updates the pool in place. Of tokens with one slot the last wins, and one outside the pool is not stored."""

    READ = ("slots", "keys", "values")
    WRITTEN = ("pool",)
    is_update = True

    @property
    def reads(self) -> list[Buffer | Opaque]:
        return [*self.inputs, self.pool.buffer]

    def with_views(self, change: ViewChange) -> Self:
        return replace(super().with_views(change), pool=change(self.pool))


@dataclass(frozen=True, eq=False)
class PagedGather(_Transfer):
    """Copies keys and values out of the pool. A slot outside it stands for the nearest one."""

    READ = ("pool", "slots")
    WRITTEN = ("keys", "values")

    @property
    def may_be_empty(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class PagedAttention(Paged):
    """Each `query[token, head]` attends to the places that `mask[token]` shows, in the blocks `tables[texts[token]]`.

    Those places lie from `starts[token]` to before `stops[token]`. Any index from data is clamped.

    `result` is `[token, head, part, width]`. With several parts, block `b` of a text belongs to part `b % parts`, and
    each part is attended to by itself. With `statistics`, which are `[token, head, part, 2]`, a result is not yet
    divided by the total of its weights: they hold the score that was taken off all others, and that total.
    """

    READ = ("query", "pool", "texts", "tables", "mask", "starts", "stops", "bias")
    WRITTEN = ("result", "statistics")

    result: Strided
    statistics: Strided | None
    query: Strided
    texts: Strided
    tables: Strided
    mask: Strided
    starts: Strided
    stops: Strided
    bias: Strided | None
    scale: float
    softcap: float | None

    @property
    def length(self) -> Index:
        return self.mask.sizes[1] - MASK_PADDING

    @property
    def settings(self) -> str:
        return f"{super().settings}, scale={self.scale!r}, softcap={self.softcap!r}"

    @property
    def work(self) -> Index:
        return self.query.numel * self.length * _WORK_PER_TERM

    @property
    def tasks(self) -> Index:
        tokens, heads, parts, _ = self.result.sizes
        return (heads if self.is_one_token else tokens * self.pool.sizes[1]) * parts

    @property
    def is_one_token(self) -> bool:
        return self.query.sizes[0] == 1

    @property
    def shapes(self) -> Shapes:
        tokens, heads, parts, _ = self.result.sizes
        expected = {
            "result": (tokens, heads, parts, self.layout.value_width),
            "statistics": (tokens, heads, parts, 2),
            "query": (tokens, heads, self.layout.key_width),
            "tables": self.tables.sizes,
            "mask": (tokens, self.mask.sizes[1]),
            "bias": (heads, tokens, self.length),
            **dict.fromkeys(("texts", "starts", "stops"), (tokens,)),
        }
        return [*super().shapes, *((view, expected[name]) for name, view in self.views.items() if name != "pool")]
