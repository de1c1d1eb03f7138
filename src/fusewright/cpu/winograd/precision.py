"""Finds the squares of 4 x 4 whose results would be less precise than a direct sum's.

Each result of such a square has an error that scales with the largest pixel under the whole square, and not only with
those in its own window.
"""

from collections.abc import Callable, Sequence

from fusewright.cpu.math.rounding import round_to_even
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import I32, U32, Type, Value

# No pixel may be more times than this the largest under any result's window. A ResNet's stay within 7.
_WIDEST_RANGE_OF_PIXELS = 8
# A result this many times smaller than the largest of its square has about TF32's error. Chance makes one in 150 so.
_WIDEST_RANGE_OF_RESULTS = 256
SMALL_ONE_IN = 10
# Where pixels are not tested, one of a square's 16 results must be enough, since its window may hold only zeros.
SMALL_ONE_IN_UNTESTED = 20
# The first row or column of each quarter of the results. Its 2 x 2 pixels lie in the windows of all its results.
QUARTERS = ((0, 0), (0, 2), (2, 0), (2, 2))


class PixelPeaks:
    """Keeps the largest magnitude in any channel, of each quarter of a square's pixels and of the ring round them."""

    def __init__(self, builder: Builder, vector: Type) -> None:
        self._builder = builder
        self._quarters = [builder.variable(builder.constant(vector, 0)) for _ in QUARTERS]
        self._ring = builder.variable(builder.constant(vector, 0))

    def add(self, across: int, column: Sequence[Value]) -> None:
        """Takes in some channels of a column of pixels, which is counted from the left of the ring."""
        for down, channels in enumerate(column):
            quarter = (down - 1) // 2 * 2, (across - 1) // 2 * 2
            peak = self._quarters[QUARTERS.index(quarter)] if quarter in QUARTERS else self._ring
            peak.value = self._builder.max(self._builder.intrinsic("fabs", channels), peak.value)

    def are_far_apart(self, are_kept: Sequence[Value]) -> Value:
        """Whether some quarter is dwarfed by another pixel. Only those that have a result in the image count."""
        builder = self._builder
        quarters = [each.value for each in self._quarters]
        least = builder.fold(builder.max(in_pairs(builder.max, quarters), self._ring.value), builder.max)
        least *= 1 / _WIDEST_RANGE_OF_PIXELS
        are_small = [~builder.any(each >= least) & is_kept for each, is_kept in zip(quarters, are_kept, strict=True)]
        return in_pairs(Value.__or__, are_small)

    def are_whole(self) -> Value:
        """Whether they are whole numbers, not all 0. Eager's sums of those are exact, and programs compare them."""
        peaks = [each.value for each in (*self._quarters, self._ring)]
        has_fraction = self._builder.any(in_pairs(Value.__or__, [each.ne(round_to_even(each)) for each in peaks]))
        return ~has_fraction & self._builder.any(in_pairs(self._builder.max, peaks) > 0)


def count_of_small(results: Sequence[Value], beside: Sequence[Value], are_kept: Sequence[Value] = ()) -> Value:
    """In each lane, how many results are too far below the largest value `beside` them to have their digits.

    With `are_kept`, only those that are count.
    """
    builder = results[0].builder
    least = in_pairs(builder.max, [builder.intrinsic("fabs", each) for each in beside]) * (1 / _WIDEST_RANGE_OF_RESULTS)
    limits = [builder.select(each, least, 0) for each in are_kept] or [least] * len(results)
    are_small = (builder.intrinsic("fabs", each) < limit for each, limit in zip(results, limits, strict=True))
    return in_pairs(Value.__add__, [each.to(U32).to(I32) for each in are_small])


def in_pairs(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Combines values as a tree, so that few steps wait for each other."""
    while len(values) > 1:
        values = [*map(combine, values[::2], values[1::2]), *values[len(values) // 2 * 2 :]]
    return values[0]
