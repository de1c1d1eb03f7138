"""Tells from a tile's integer sums whether they are as precise as TF32 would have made them.

Rounding to integers gives every sum about the same absolute error, which follows from the norms of the codes. TF32's
error is relative: a share of the terms that make up that sum. Gaussian data is twice as precise here. But where the
large terms of one operand meet small ones of the other, as with outliers, columns in different units or a filter bank,
the sums are small and the error is not. So the sums themselves are the test.

One sum may be small because its terms cancel, which costs TF32 as much. So most of the tests ask about several. But
neighbouring rows are often nearly equal, and then a column's sums cancel all at once. So a column that seems weak gets
a second opinion from the magnitudes of its terms, which cannot cancel.
"""

import functools
import math
from collections.abc import Callable, Sequence

from fusewright.cpu.gemm.inner_loops import lane_sums
from fusewright.cpu.int16.rounding import LARGEST_NORM
from fusewright.llvm.builder import Variable
from fusewright.llvm.ssa import F32, I32, U32, Value

# Root mean squares. Each code is off by up to a half, and each of TF32's operands keeps 11 bits.
_ERROR_OF_A_SUM = LARGEST_NORM * math.sqrt(2 / 12)
_RELATIVE_ERROR_OF_TF32 = 2.93e-4
# Sums of this size have the same error in both.
_PARITY = _ERROR_OF_A_SUM / _RELATIVE_ERROR_OF_TF32
# The least mean square of a row's sums, and of a column's six, over parity's. A whole tile must reach parity itself.
# These and the next leave room for chance, which they put down to structure in about one tile in a hundred.
_LEAST_IN_A_ROW = 0.5
_LEAST_IN_A_COLUMN = 0.06
_TINY = _PARITY / 64
_TINY_ONE_IN = 48
_TINY_BY_CHANCE = 4
_MOST_CREDIT = 4 * _PARITY**2


def _least_in_a_column(height: int) -> float:
    """The bound for fewer or more sums, which are about as likely to be under it by chance."""
    return float(_LEAST_IN_A_COLUMN ** (6 / height))


def _start_of_zero_row(height: int) -> int:
    """A multiple of 256, which a float holds exactly."""
    least = max(_PARITY * math.sqrt(_least_in_a_column(height)), _TINY)
    return (math.ceil(least / 256) + 1) * 256


def starting_sums(row_scales: Sequence[Value], column_scales: Sequence[Value]) -> list[list[Value]]:
    """What each sum starts from.

    A row or column of zeros has exact sums, which must not fail the tests. They start from a value that just passes,
    which their scale of 0 then removes.
    """
    builder = row_scales[0].builder

    def start(scale: Value, value: int) -> Value:
        return builder.select(scale.eq(0), builder.constant(I32, value), 0)

    rows = [start(each, _start_of_zero_row(len(row_scales))) for each in row_scales]
    columns = [start(each, math.ceil(1.01 * _PARITY)) for each in column_scales]
    return [[row.splat(column.type.lanes) + column for column in columns] for row in rows]


def with_credit(sums: Value, earlier: Value, groups: Value) -> Value:
    """Sums to test in place of a group's own, given those of `earlier` groups in the same unit.

    TF32's error in a result comes from all its terms. So each of the `groups` may spend an equal share of what the
    earlier ones allow. A limit keeps one large result from speaking for its whole row.
    """
    builder = sums.builder
    credit = earlier * earlier * (1 / groups.to(F32))
    # A scale of 0 gives no number, and its sums pass as they are.
    credit = builder.select(credit < math.inf, builder.min(credit, _MOST_CREDIT), 0)
    return builder.intrinsic("copysign", builder.intrinsic("sqrt", builder.fma(sums, sums, credit)), sums)


def _any(masks: Sequence[Value]) -> Value:
    return masks[0].builder.any(functools.reduce(Value.__or__, masks))


class WeakColumns:
    """Clears the columns of a tile whose sums were small only because their terms cancelled.

    TF32's error follows from the sum of the squares of the terms. Over any run of `n` terms, that is at least the
    square of the sum of their magnitudes, over `n`.
    """

    def __init__(self, are_weak: Sequence[Value], is_any_left: Variable) -> None:
        builder = are_weak[0].builder
        self.is_any_left = is_any_left
        least = builder.constant(F32.times(are_weak[0].type.lanes), _LEAST_IN_A_COLUMN * _PARITY**2)
        self._lacking = [builder.variable(builder.select(each, least, 0)) for each in are_weak]

    def add_run(self, magnitudes: Sequence[Value], terms: Value) -> None:
        """Takes each column's sum of the magnitudes of so many terms, all with one row."""
        share = 1 / terms.to(F32)
        for lacking, total in zip(self._lacking, magnitudes, strict=True):
            lacking.value -= total.to(F32) * total.to(F32) * share
        self.is_any_left.value = _any([each.value > 0 for each in self._lacking])


class PrecisionTest:
    """Is shown a tile's sums row by row, and then tells whether it may be used."""

    def __init__(self, height: int, column_scales: Sequence[Value]) -> None:
        self._builder = column_scales[0].builder
        self._height = height
        self._lanes = column_scales[0].type.lanes
        self._width = self._lanes * len(column_scales)
        # Sums of squares.
        self._of_rows: list[Value] = []
        self._of_columns = [each.like(0) for each in column_scales]
        self._least = column_scales[0].like(math.inf)
        self._tiny = self._builder.constant(I32.times(self._lanes), 0)
        self._signs = self._tiny

    def add_row(self, sums: Sequence[Value], scale: Value) -> None:
        builder = self._builder
        squares = [each * each for each in sums]
        # A row of zeros gets its parity here, in equal parts for the lanes.
        start = builder.select(scale.eq(0), scale.like(_PARITY**2 * len(sums)), 0)
        self._of_rows.append(sum(squares, start.splat(self._lanes)))
        self._of_columns = list(map(Value.__add__, self._of_columns, squares))
        least = functools.reduce(builder.min, squares)
        self._tiny += (least < _TINY**2).to(U32).to(I32)
        self._least = builder.min(least, self._least)
        self._signs = functools.reduce(Value.__or__, (each.bitcast(I32) for each in sums), self._signs)

    def passes(self, second_opinion: Callable[[WeakColumns], None] = lambda _: None) -> Value:
        """`second_opinion` is only asked if nothing but columns have failed."""
        builder = self._builder
        count = self._height * self._width
        (rows,) = lane_sums(self._of_rows)
        is_row = builder.first_lanes(self._height, self._lanes)
        has_weak_row = builder.any(is_row & (rows < _LEAST_IN_A_ROW * self._width * _PARITY**2))
        is_weak = builder.fold(builder.select(is_row, rows, 0), Value.__add__) < count * _PARITY**2
        least_in_a_column = _least_in_a_column(self._height) * self._height * _PARITY**2
        weak_columns = [each < least_in_a_column for each in self._of_columns]
        has_many_tiny = builder.fold(self._tiny, Value.__add__) > _TINY_BY_CHANCE + count // _TINY_ONE_IN
        has_failed = has_weak_row | is_weak | has_many_tiny | self._has_small_positive()
        has_weak_column = builder.variable(_any(weak_columns))
        with builder.when(has_weak_column.value & ~has_failed):
            second_opinion(WeakColumns(weak_columns, has_weak_column))
        return ~(has_failed | has_weak_column.value)

    def _has_small_positive(self) -> Value:
        """Whether no sum is negative, and one is under parity.

        Then nothing is likely to have cancelled, and TF32 has the digits of even the least, whose logarithm may follow.
        """
        builder = self._builder
        least = builder.fold(self._least, builder.min)
        of_zero_row = least.like(_start_of_zero_row(self._height))
        return ~builder.any(self._signs < 0) & (least < _PARITY**2) & least.ne(of_zero_row * of_zero_row)
