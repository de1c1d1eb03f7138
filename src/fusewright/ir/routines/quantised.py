"""The layout of quantised weights, and of the activations that are rounded to 8 bits to be multiplied by them.

Both operands are cut along the sum into *groups* of 64 terms, and each group is a scale and 64 integer *codes*. Before
it is rounded, a group is multiplied by a Hadamard matrix, which spreads any outlier over all of it and cancels in the
product. `quantisation/reference.py` is the definition.

A kernel takes a group in 16 *steps* of one 4-byte word. Byte `b` of step `s` is code `16 * b + s`:

                  steps 0 to 7       steps 8 to 15
    bytes 0, 1    0..7    16..23     8..15   24..31       Each cell is a *quarter* of the group. Two codes 16 apart in a
    bytes 2, 3    32..39  48..55     40..47  56..63       quarter are a *pair*.

x86 without VNNI multiplies bytes a pair at a time into 16 bits, and saturates. Two limits make that exact for any
input, and let a whole quarter be summed in 16 bits, which saves a third of the instructions:

    a pair of activations has absolute values that add up to at most 128        255 * 128 < 2^15
    a quarter of either operand has a Euclidean norm of at most 181             181 * 181 < 2^15, by Cauchy-Schwarz
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusewright.ir.buffer import Strided

GROUP = 64
STEPS = 16
WORD_BYTES = 4
# The two limits above.
LARGEST_PAIR = 128
LARGEST_NORM = 181
# Rounding adds up to a half to each code, and float32 arithmetic a little more.
PAIR_BEFORE_ROUNDING = LARGEST_PAIR - 1.01
NORM_BEFORE_ROUNDING = LARGEST_NORM - 2.01
# Below this, the reciprocal of a group's largest pair would overflow.
SMALLEST_PAIR = 2.0**-120

# A group of rounded activations is a *record* of 32-bit words: its steps, and then these. The sums are of its codes,
# negated: one int16 for each quarter, as the bytes of a step lie, and an int32 for all.
QUARTER_SUMS_WORD = 16
SUM_WORD = 18
SCALE_WORD = 19
RECORD_WORDS = 20
# So many rows of a weight lie side by side in a *panel*.
PANEL = 32


@dataclass(frozen=True)
class WeightFormat:
    """How a weight is quantised. A stored code is unsigned, and stands for `(code - zero_point) * scale`."""

    name: str
    bits: int
    zero_point: int
    group: int = GROUP
    scale: torch.dtype = torch.bfloat16

    @property
    def lines(self) -> int:
        """How many words a group takes. With 4 bits, step `s + 8` lies in the high nibbles of step `s`."""
        return STEPS * self.bits // 8

    def code_sizes(self, rows: int, groups: int) -> tuple[int, ...]:
        """The sizes of the codes of so many rows, each of so many groups."""
        return -(-rows // PANEL), groups, self.lines, PANEL, WORD_BYTES

    def scale_sizes(self, rows: int, groups: int) -> tuple[int, ...]:
        return -(-rows // PANEL), groups, PANEL

    def parts(self, matrix_sizes: Sequence[int]) -> list[tuple[torch.dtype, tuple[int, ...]]]:
        """The dtype and sizes of the codes, the scales and the factors of a matrix `[rows, *taps, depth]`."""
        rows, *taps, depth = matrix_sizes
        groups = -(-depth // GROUP)
        return [
            (torch.uint8, self.code_sizes(rows, math.prod(taps) * groups)),
            (self.scale, self.scale_sizes(rows, math.prod(taps) * groups)),
            (torch.float32, (groups * GROUP,)),
        ]


INT8 = WeightFormat("int8", 8, 128)
INT4 = WeightFormat("int4", 4, 8)
WEIGHT_FORMATS = {each.name: each for each in (INT8, INT4)}


@dataclass(frozen=True)
class QuantisedMatrix:
    """A float weight's `view` as `[rows, *taps, depth]`, and the dense tensors that it is decoded from."""

    view: Strided
    format: WeightFormat
    codes: Strided
    scales: Strided
    factors: Strided  # multiply the activations, one for each k
