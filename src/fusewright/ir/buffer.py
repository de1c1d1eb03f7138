"""Storage, and strided views of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Lookup, hint, product

if TYPE_CHECKING:
    from fusewright.ir.formats import NumberFormat

CPU = torch.device("cpu")


def memory_order(sizes: Sequence[Index], strides: Sequence[Index]) -> list[int]:
    """The dimensions that have more than one element, outermost first."""
    dims = [dim for dim, size in enumerate(sizes) if size != 1]
    return sorted(dims, key=lambda dim: -hint(strides[dim]))


def dense_strides(sizes: Sequence[Index], order: Sequence[int]) -> tuple[Index, ...]:
    """Strides without gaps for the dimensions in `order`, outermost first."""
    by_dim = dict(zip(order, arith.row_major_strides([sizes[dim] for dim in order]), strict=True))
    return tuple(by_dim.get(dim, 1) for dim in range(len(sizes)))


def is_dense(sizes: Sequence[Index], strides: Sequence[Index]) -> bool:
    order = memory_order(sizes, strides)
    expected = dense_strides(sizes, order)
    return 0 in sizes or all(strides[dim] == expected[dim] for dim in order)


def may_overlap(sizes: Sequence[Index], strides: Sequence[Index]) -> bool:
    """Whether, at typical sizes, a dimension steps less far than those inside it reach."""
    reach = 0
    for dim in reversed(memory_order(sizes, strides)):
        if hint(strides[dim]) <= reach and (strides[dim] == 0 or hint(sizes[dim]) > 1):
            return 0 not in sizes
        reach += hint(strides[dim]) * max(hint(sizes[dim]) - 1, 0)
    return False


@dataclass(frozen=True, eq=False, slots=True)
class Opaque:
    """A run-time value that only ATen and Python handle."""

    name: str


@dataclass(frozen=True, eq=False, slots=True)
class Buffer:
    """A tensor's own storage. Loads and stores address it in elements from its first one.

    One with a `rounding` holds that format's records, and its elements are their words. A store takes all the terms of
    a row, and rounds them. Only a contraction reads it.
    """

    name: str
    dtype: torch.dtype
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    device: torch.device = CPU
    rounding: NumberFormat | None = None

    @property
    def numel(self) -> Index:
        return product(self.sizes)

    @property
    def is_dense(self) -> bool:
        return is_dense(self.sizes, self.strides)

    @property
    def span(self) -> Index:
        """How many elements its memory holds, gaps included."""
        if self.is_dense:
            return self.numel
        return arith.maximum(arith.dot([size - 1 for size in self.sizes], self.strides) + 1, 0)

    @property
    def nbytes(self) -> Index:
        return self.span * self.dtype.itemsize

    @property
    def whole(self) -> Strided:
        return Strided(self, self.sizes, self.strides, 0)


@dataclass(frozen=True, slots=True)
class Strided:
    """A tensor of the program: a view of a buffer, just as eager would have it."""

    buffer: Buffer
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def numel(self) -> Index:
        return product(self.sizes)

    def address(self, coordinates: Sequence[Index]) -> Index:
        """Where an element lies. Leading coordinates and those of size-1 dimensions broadcast."""
        # A size such as `n // 2` that was 1 when traced may be guarded to stay 1, and so broadcast.
        own = [
            arith.minimum(at, size - 1) if size != 1 and hint(size) == 1 else at
            for at, size in zip(coordinates[len(coordinates) - self.rank :], self.sizes, strict=True)
        ]
        # The only valid position in a dimension of size 1 is 0, but one that comes from data must still be checked.
        strides = [
            int(isinstance(at, Lookup) and at.bound == 1) if size == 1 else stride
            for at, size, stride in zip(own, self.sizes, self.strides, strict=True)
        ]
        return arith.dot(own, strides) + self.offset

    def permute(self, dims: Sequence[int]) -> Strided:
        sizes = tuple(self.sizes[dim] for dim in dims)
        strides = tuple(self.strides[dim] for dim in dims)
        return Strided(self.buffer, sizes, strides, self.offset)
