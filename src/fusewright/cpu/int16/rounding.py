"""Rounds groups of floats to int16, with scales under which no sum of their products can leave an int32."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from fusewright.cpu.math.rounding import round_to_even
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import F32, I16, I32, Type, Value

# A dot product is at most the product of the norms, and 46,340 squared fits an int32. Rounding adds at most half the
# root of the number of terms to a norm, which leaves room for groups of thousands.
LARGEST_NORM = 46_300
_LARGEST_CODE = 32_767
# Beyond these, a sum of squares could overflow or vanish.
_LEAST_MAGNITUDE = 2.0**-50
_MOST_MAGNITUDE = 2.0**50
# Gaussian terms have an evenness of 0.8. Under this, a few outliers leave the rest less than a sixth of the norm.
_LEAST_EVENNESS = 0.19
_LARGEST_WHOLE_IN_TF32 = 2048
_MANTISSA = 0x7F_FFFF
_NEAREST = 4  # the rounding mode that is in force, which nothing here changes


class Scaling(NamedTuple):
    """For a group in each lane, what its floats are multiplied by, and what one unit of its codes is worth.

    The scale of a group of zeros is 0. It is NaN if the range is too wide to round, or a term is not finite.
    """

    multiplier: Value
    scale: Value
    scale_if_minor: Value  # which holds even if a few terms have nearly all of the norm


class Norms(NamedTuple):
    """Three measures of the magnitudes in a group: their sum, the sum of their squares, and the largest."""

    total: Value
    squares: Value
    largest: Value


class Measuring:
    """Finds the norms of what each lane is shown."""

    def __init__(self, builder: Builder, vector: Type) -> None:
        self._builder = builder
        self._total, self._squares, self._largest = (builder.variable(builder.constant(vector, 0)) for _ in range(3))

    def add(self, floats: Value) -> None:
        builder = self._builder
        magnitudes = builder.intrinsic("fabs", floats)
        self._total.value += magnitudes
        self._squares.value = builder.fma(floats, floats, self._squares.value)
        self._largest.value = builder.max(magnitudes, self._largest.value)

    def of_each_lane(self) -> Norms:
        return Norms(self._total.value, self._squares.value, self._largest.value)

    def of_all_lanes(self) -> Norms:
        builder = self._builder
        combining = Value.__add__, Value.__add__, builder.max
        return Norms(*map(builder.fold, self.of_each_lane(), combining))


def scaling_of(norms: Norms, terms: Value) -> Scaling:
    """The scaling of groups of so many terms."""
    builder = terms.builder
    length = builder.intrinsic("sqrt", norms.squares)
    scale = builder.max(norms.largest * (1 / _LARGEST_CODE), length * (1 / LARGEST_NORM))
    # TF32 multiplies whole numbers exactly, and programs compare such counts. So do codes, if scaled by a power of two.
    is_whole = norms.total.eq(round_to_even(norms.total)) & norms.largest.eq(round_to_even(norms.largest))
    is_whole &= norms.largest <= _LARGEST_WHOLE_IN_TF32
    scale = builder.select(is_whole, ((scale.bitcast(I32) + _MANTISSA) & ~_MANTISSA).bitcast(F32), scale)
    # The mean magnitude over the root mean square.
    is_narrow = norms.total >= length * (builder.intrinsic("sqrt", terms.to(F32)) * _LEAST_EVENNESS)
    fits = (norms.largest >= _LEAST_MAGNITUDE) & (norms.largest <= _MOST_MAGNITUDE) & norms.total.eq(norms.total)
    scale_if_minor = builder.select(fits | norms.total.eq(0), scale, math.nan)
    return Scaling(
        builder.select(fits, 1 / scale, 0), builder.select(is_narrow, scale_if_minor, math.nan), scale_if_minor
    )


def round_last_dimension(groups: torch.Tensor, terms: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and codes of groups of so many terms, by the rule of `scaling_of`, for weights outside any kernel."""
    magnitudes = groups.abs()
    total = magnitudes.sum(-1, keepdim=True)
    largest = magnitudes.amax(-1, keepdim=True)
    length = torch.linalg.vector_norm(groups, dim=-1, keepdim=True)
    scale = torch.maximum(largest / _LARGEST_CODE, length / LARGEST_NORM)
    is_whole = (total == total.round()) & (largest == largest.round()) & (largest <= _LARGEST_WHOLE_IN_TF32)
    scale = torch.where(is_whole, ((scale.view(torch.int32) + _MANTISSA) & ~_MANTISSA).view(torch.float32), scale)
    is_narrow = total >= length * terms.sqrt() * _LEAST_EVENNESS
    is_usable = is_narrow & (largest >= _LEAST_MAGNITUDE) & (largest <= _MOST_MAGNITUDE)
    codes = (groups * torch.where(is_usable, 1 / scale, 0)).nan_to_num_().round_().short()
    return torch.where(is_usable | (total == 0), scale, torch.nan), codes


def codes_of(floats: Value, multiplier: Value) -> Value:
    """The nearest integers to the scaled floats, as int32."""
    return nearest_integers(floats * multiplier)


def word_of(low: Value, high: Value) -> Value:
    """Two codes side by side."""
    return (low & 0xFFFF) | (high << 16)


def nearest_integers(scaled: Value) -> Value:
    """Converts floats to int32. LLVM's own ways to say so take two instructions."""
    builder = scaled.builder
    lanes = builder.target.vector_bits // F32.bits
    integers = I32.times(lanes)

    def converted(part: Value) -> Value:
        if builder.target.vector_bits == 256:
            return builder.call("llvm.x86.avx.cvt.ps2dq.256", integers, part)
        others = builder.constant(integers, 0), builder.constant(I16, -1), builder.constant(I32, _NEAREST)
        return builder.call("llvm.x86.avx512.mask.cvtps2dq.512", integers, part, *others)

    starts = range(0, scaled.type.lanes, lanes)
    return builder.concatenate([converted(scaled.shuffle(range(at, at + lanes))) for at in starts])


def round_across_lanes(
    builder: Builder,
    vector: Type,
    taps: Value | int,
    depth: Value,
    floats_at: Callable[[Value], Callable[[Value], Value]],
    store_word: Callable[[Value, Value, Value], None],
) -> Value:
    """Rounds a group in each lane, and gives their scales.

    `floats_at(tap)(k)` reads a term of each. `store_word` gets a tap, a number of words, and two terms in each lane.
    """
    measuring = Measuring(builder, vector)
    with builder.loop(0, taps) as tap:
        floats = floats_at(tap)
        with builder.loop(0, depth) as k:
            measuring.add(floats(k))
    multiplier, scale, _ = scaling_of(measuring.of_each_lane(), depth * taps)
    with builder.loop(0, taps) as tap:
        floats = floats_at(tap)
        with builder.loop(0, depth >> 1) as word:
            low, high = (codes_of(floats(word * 2 + at), multiplier) for at in (0, 1))
            store_word(tap, word, word_of(low, high))
        with builder.when((depth & 1).ne(0)):
            store_word(tap, depth >> 1, codes_of(floats(depth - 1), multiplier) & 0xFFFF)
    return scale
