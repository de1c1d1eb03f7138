"""Convolutions of bytes by int8 filters, in which a result is one exact int32 sum of `(code - zero_point) * weight`.

They are contractions with these operands. A *word* is four weights that one lane multiplies at once:

| Convolution | A word has four            | Words lie as                                |
|-------------|----------------------------|---------------------------------------------|
| Dense       | channels of one tap        | `[group, panel, tap, word, column of 16]`   |
| Depthwise   | lines of a tap's column    | `[words of a column, tap along x, channel]` |
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.routines.contraction import ContractionKernel
from fusewright.ir.routines.operands import OperandFormat
from fusewright.ir.routines.quantised import WEIGHT_FORMATS, WORD_BYTES, WeightFormat
from fusewright.ir.routines.views import Shapes, ViewChange

PANEL_COLUMNS = 16
# A longer sum might not fit an int32.
MOST_TERMS = 1 << 15
# x86 without VNNI sums the products of each half of a word in 16 bits. That is exact if their positive weights add up
# to no more than this, and so do the negative ones. Where that holds over two words, it saves a quarter of the work.
LARGEST_SHORT_SUM = 128


@dataclass(frozen=True)
class FilterFormat:
    """How `quantize` stores the filters of a convolution whose activations have calibrated ranges.

    A weight is `code * its filter's scale * its channel's factor`. The last factor is the activations' zero point.
    """

    name: str

    def parts(self, matrix_sizes: Sequence[int]) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        """The dtype and sizes of the codes, the scales and the factors of `[groups, filters, channels, *taps]`."""
        groups, filters, channels, *taps = matrix_sizes
        return [
            (torch.int8, (groups * filters, channels, *taps)),
            (torch.float32, (groups * filters,)),
            (torch.float32, (groups * channels + 1,)),
        ]


INT8_FILTERS = FilterFormat("int8-filters")
INTEGER_FORMATS: dict[str, WeightFormat | FilterFormat] = {**WEIGHT_FORMATS, INT8_FILTERS.name: INT8_FILTERS}


def short_words(channels: int) -> int:
    """Over how many words that format keeps to `LARGEST_SHORT_SUM`, for filters with so many channels."""
    return 2 if channels % (2 * WORD_BYTES) == 0 else int(channels > 1)


@dataclass(frozen=True)
class Filters(OperandFormat):
    """The packed words of int8 filters. The view gives only the shape, whose depth counts as the image's does."""

    comes_packed = True
    schedule_kind = "filters"

    words: Strided
    sums: Strided  # [group, column]: of each filter's weights, with zeros up to a whole panel
    zero_points: Strided  # [image], as floats
    short_words: int  # how many consecutive words keep to `LARGEST_SHORT_SUM` together, or 0
    # Laid out as `sums`, the zero point of each filter, if the graph has those. They are seldom anything but 0.
    offsets: Strided | None = None

    @property
    def views(self) -> list[Strided]:
        return [self.words, self.sums, self.zero_points, *([] if self.offsets is None else [self.offsets])]

    @property
    def parameters(self) -> list[Buffer]:
        return [each.buffer for each in self.views[1:]]

    def memory(self, view: Strided) -> Buffer:
        return self.words.buffer

    def shapes(self, view: Strided, shape: tuple[Index, ...]) -> Shapes:
        return [(each, each.sizes) for each in self.views]

    def nbytes(self, view: Strided) -> Index:
        return math.prod(self.words.sizes, start=self.words.dtype.itemsize)

    def with_views(self, change: ViewChange) -> Filters:
        words, sums, zero_points, *offsets = map(change, self.views)
        return Filters(words, sums, zero_points, self.short_words, *offsets)


@dataclass(frozen=True, eq=False)
class IntegerConvolution(ContractionKernel):
    """Such a contraction with its epilogue, which may round an image.

    `rounded` are then its codes, gains and zero points, whose statements hold the calibrated scaling.
    """

    rounded: tuple[Buffer, ...] = ()

    def may_overwrite(self, source: Buffer, output: Buffer) -> bool:
        """Never, since it may compute a result twice."""
        return False
