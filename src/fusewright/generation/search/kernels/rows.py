"""Loops over a row of floats, a vector at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fusewright.llvm.ssa import F32, F64, I32, I64, U64, Value

LANES = 16  # on every CPU, so that sums are added in one order
VECTOR = F32.times(LANES)


@dataclass(frozen=True)
class Chunk:
    """The place of one vector in a row. Only the last has a `mask`."""

    at: Value
    mask: Value | None


@dataclass(frozen=True)
class Row:
    pointer: Value
    count: Value

    def __getitem__(self, at: Value | Chunk) -> Value:
        """An element, or a vector whose lanes beyond the end are minus infinity."""
        builder = self.pointer.builder
        if isinstance(at, Value):
            return builder.load(F32, self.pointer.advance(F32, at))
        vector = builder.load(VECTOR, self.pointer.advance(F32, at.at), at.mask)
        return vector if at.mask is None else builder.select(at.mask, vector, -math.inf)

    def __setitem__(self, at: Value | Chunk, new: Value | float) -> None:
        builder = self.pointer.builder
        new = new if isinstance(new, Value) else builder.constant(F32, new)
        if isinstance(at, Value):
            builder.store(new, self.pointer.advance(F32, at))
        else:
            builder.store(new.splat(LANES), self.pointer.advance(F32, at.at), at.mask)

    def has(self, at: Value) -> Value:
        return at.to(U64) < self.count.to(U64)

    def chunks(self) -> Iterator[Chunk]:
        """Emits the body of a `for` twice: as a loop over the whole vectors, and for the rest."""
        builder = self.pointer.builder
        whole = self.count & -LANES
        with builder.loop(0, whole, LANES) as at:
            yield Chunk(at, None)
        with builder.when(whole < self.count):
            yield Chunk(whole, builder.first_lanes(self.count - whole, LANES))

    def highest(self) -> Value:
        """The highest element that is a number."""
        builder = self.pointer.builder
        highest = builder.variable(builder.constant(VECTOR, -math.inf))
        for chunk in self.chunks():
            highest.value = builder.max(self[chunk], highest.value)
        return builder.fold(highest.value, builder.max)

    def count_from(self, least: Value) -> Value:
        """How many elements are at least `least`, which is above minus infinity."""
        builder = self.pointer.builder
        counts = builder.variable(builder.constant(I32.times(LANES), 0))
        for chunk in self.chunks():
            counts.value = counts.value + (self[chunk] >= least).to(I32)
        return builder.fold(counts.value, Value.__add__).to(I64)

    def total(self, term: Callable[[Chunk], Value]) -> Value:
        """The sum of a vector for each chunk, as a double."""
        builder = self.pointer.builder
        sums = builder.variable(builder.constant(F64.times(LANES), 0))
        for chunk in self.chunks():
            sums.value = sums.value + term(chunk).to(F64)
        return builder.fold(sums.value, Value.__add__)
