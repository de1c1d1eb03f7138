"""A kernel that rounds a weight in one pass, where `quantisation/weights.py`, which defines the result, takes dozens.

Each lane is a row of the matrix, so every sum over a group is a plain sum of vectors, and the words of the codes come
out side by side, as a panel holds them. A *strip* is the rows of one vector. Its group in hand lies on the stack.
"""

from collections.abc import Callable
from enum import IntEnum

import torch

from fusewright.ir.routines.quantised import GROUP, NORM_BEFORE_ROUNDING, PANEL, STEPS, WORD_BYTES, WeightFormat
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import F32, I32, I64, PTR, U16, U32, Value
from fusewright.llvm.target import Target
from fusewright.quantisation.weights import ROUNDED_UP, SMALLEST_SCALE, STRETCHES

NAME = "round_weight"
DTYPES = (torch.float32, torch.bfloat16)
LANES = 16
_VECTOR = F32.times(LANES)
_RADIX = 8
# Adding it leaves a float32 no bits for a fraction, and so rounds to the nearest integer, with ties to even.
_INTEGER_SHIFT = 1.5 * 2**23


class Argument(IntEnum):
    """The kernel's arguments. Strides count elements."""

    MATRIX = 0
    ROWS = 1
    GROUPS = 2
    ROW_STRIDE = 3
    DEPTH_STRIDE = 4
    FACTORS = 5
    CODES = 6
    SCALES = 7
    # Null, or floats: first the unit of the others, then for each strip two vectors of zeros. These get each row's
    # sums of squares, of its errors and of its elements.
    SUMS = 8


def emit_weight_rounding(target: Target, numbers: WeightFormat, dtype: torch.dtype) -> Function:
    """A kernel for matrices of that dtype whose rows are whole groups."""
    return _Emitter(target, numbers, dtype).emit()


class _Emitter:
    def __init__(self, target: Target, numbers: WeightFormat, dtype: torch.dtype) -> None:
        self._builder = Builder(target, NAME, [PTR, PTR, I64, I64], I32)
        self._numbers = numbers
        self._element = F32 if dtype == torch.float32 else U16
        self._exact = self._builder.stack(_VECTOR, GROUP)
        self._group = self._builder.stack(_VECTOR, GROUP)
        self._in_units = self._builder.stack(_VECTOR, GROUP)

    def emit(self) -> Function:
        builder = self._builder
        _, _, thread, threads = builder.parameters
        panels = (self._argument(Argument.ROWS) + (PANEL - 1)) // PANEL
        first, last = (panels * share // threads * (PANEL // LANES) for share in (thread, thread + 1))
        with builder.loop(first, last) as strip, builder.loop(0, self._argument(Argument.GROUPS)) as group:
            self._round_group(strip, group)
        return builder.finish(builder.constant(I32, 0))

    def _argument(self, which: Argument, *, is_pointer: bool = False) -> Value:
        place = self._builder.parameters[0].advance(I64, int(which))
        return self._builder.load(PTR if is_pointer else I64, place)

    def _get(self, vectors: Value, at: Value | int) -> Value:
        return self._builder.load(_VECTOR, vectors.advance(F32, at * LANES))

    def _put(self, vectors: Value, at: Value | int, value: Value) -> None:
        self._builder.store(value, vectors.advance(F32, at * LANES))

    def _sum(self, term: Callable[[Value], Value], count: int = GROUP) -> Value:
        total = self._builder.variable(self._builder.constant(_VECTOR, 0))
        with self._builder.loop(0, count, 4) as at:
            total.value = total.value + ((term(at) + term(at + 1)) + (term(at + 2) + term(at + 3)))
        return total.value

    def _round_group(self, strip: Value, group: Value) -> None:
        builder = self._builder
        rows = (strip * LANES).splat(LANES) + builder.vector(I64, range(LANES))
        is_real = rows < self._argument(Argument.ROWS)
        factors = self._argument(Argument.FACTORS, is_pointer=True).advance(F32, group * GROUP)
        self._load(strip, group, is_real, factors)
        self._rotate()
        scales = self._best_scales()
        with builder.loop(0, GROUP) as k:
            self._put(self._group, k, self._code(self._get(self._group, k) / scales))
        self._store(strip, group, builder.select(is_real, scales, 0))
        sums = self._argument(Argument.SUMS, is_pointer=True)
        with builder.when(sums.ne(0)):
            self._measure(sums, strip, scales, factors)

    def _load(self, strip: Value, group: Value, is_real: Value, factors: Value) -> None:
        """Fills `exact`, and `group` with that over the factors. Rows past the last are zeros."""
        builder = self._builder
        matrix = self._argument(Argument.MATRIX, is_pointer=True)
        last = self._argument(Argument.ROWS) - 1
        row_stride = self._argument(Argument.ROW_STRIDE)
        depth_stride = self._argument(Argument.DEPTH_STRIDE)
        with builder.loop(0, LANES) as lane:
            row = matrix.advance(self._element, builder.min(strip * LANES + lane, last) * row_stride)
            with builder.loop(0, GROUP, _RADIX) as first:
                for k in (first + each for each in range(_RADIX)):
                    element = builder.load(
                        self._element, row.advance(self._element, (group * GROUP + k) * depth_stride)
                    )
                    wide = element if self._element == F32 else element.to(U32) << 16
                    builder.store(wide, self._exact.advance(F32, k * LANES + lane))
        with builder.loop(0, GROUP) as k:
            exact = builder.select(is_real, self._get(self._exact, k), 0)
            self._put(self._exact, k, exact)
            self._put(self._group, k, exact / (builder.load(F32, factors.advance(F32, k)) * GROUP))

    def _rotate(self) -> None:
        """Multiplies `group` by the Hadamard matrix, in two passes of three butterflies each."""
        for outer, inner in ((_RADIX, 1), (1, _RADIX)):
            with self._builder.loop(0, _RADIX) as run:
                places = [run * outer + each * inner for each in range(_RADIX)]
                x = [self._get(self._group, each) for each in places]
                for bit in (1, 2, 4):
                    x = [x[at ^ bit] - x[at] if at & bit else x[at] + x[at ^ bit] for at in range(_RADIX)]
                for place, value in zip(places, x, strict=True):
                    self._put(self._group, place, value)

    def _code(self, steps: Value) -> Value:
        zero_point = self._numbers.zero_point
        clamped = self._builder.min(self._builder.max(steps, -zero_point), zero_point - 1)
        return (clamped + _INTEGER_SHIFT) - _INTEGER_SHIFT

    def _best_scales(self) -> Value:
        builder = self._builder
        zero_point = self._numbers.zero_point
        low, high = (builder.variable(self._get(self._group, 0)) for _ in range(2))
        with builder.loop(0, GROUP, 2) as k:
            pair = self._get(self._group, k), self._get(self._group, k + 1)
            low.value = builder.min(low.value, builder.min(*pair))
            high.value = builder.max(high.value, builder.max(*pair))
        largest = builder.max(builder.max(-low.value, high.value), SMALLEST_SCALE)
        with builder.loop(0, GROUP) as k:
            self._put(self._in_units, k, self._get(self._group, k) / largest)
        if self._numbers.bits == 8:
            shares = builder.max(self._largest_norm() / NORM_BEFORE_ROUNDING, 1 / (zero_point - 1)) * ROUNDED_UP
        else:
            plain = builder.constant(_VECTOR, 1 / zero_point)
            shares = self._searched(builder.select(high.value > -low.value, -plain, plain))
        scales = shares * largest
        bits = builder.select(builder.intrinsic("fabs", scales) < SMALLEST_SCALE, SMALLEST_SCALE, scales).bitcast(U32)
        nearest_bfloat16 = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) << 16
        return nearest_bfloat16.bitcast(F32)

    def _largest_norm(self) -> Value:
        """The largest norm of a quarter of `in_units`."""
        largest = self._builder.constant(_VECTOR, 0)
        for first in (0, STEPS // 2, 2 * STEPS, 2 * STEPS + STEPS // 2):

            def pair_of_squares(at: Value, first: int = first) -> Value:
                one, other = (self._get(self._in_units, at + first + each) for each in (0, STEPS))
                return one * one + other * other

            largest = self._builder.max(largest, self._sum(pair_of_squares, STEPS // 2))
        return self._builder.intrinsic("sqrt", largest)

    def _searched(self, plain: Value) -> Value:
        builder = self._builder
        zero = builder.constant(_VECTOR, 0)
        best = zero
        best_fit = zero
        steps_in_a_unit = 1 / plain
        for stretch in STRETCHES:
            along = builder.variable(zero)
            squares = builder.variable(zero)
            with builder.loop(0, GROUP, 2) as k:
                steps = [self._get(self._in_units, k + each) * steps_in_a_unit for each in range(2)]
                codes = [self._code(each * stretch) for each in steps]
                along.value = along.value + builder.fma(codes[0], steps[0], codes[1] * steps[1])
                squares.value = squares.value + builder.fma(codes[0], codes[0], codes[1] * codes[1])
            scale = along.value / builder.max(squares.value, 1)
            fit = scale * along.value
            best = builder.select(fit > best_fit, scale, best)
            best_fit = builder.max(fit, best_fit)
        return best * plain

    def _store(self, strip: Value, group: Value, scales: Value) -> None:
        """Writes the codes in `group`, and their scales, into the strip's part of its panel."""
        builder = self._builder
        numbers = self._numbers
        strips = PANEL // LANES
        cell = strip // strips * self._argument(Argument.GROUPS) + group
        first_row = strip % strips * LANES
        place = self._argument(Argument.SCALES, is_pointer=True).advance(U16, cell * PANEL + first_row)
        builder.store((scales.bitcast(U32) >> 16).to(U16), place)
        words = self._argument(Argument.CODES, is_pointer=True)
        with builder.loop(0, numbers.lines) as line:
            word = builder.constant(I32.times(LANES), 0)
            for byte in range(WORD_BYTES):
                for nibble in range(STEPS // numbers.lines):
                    code = self._get(self._group, line + (byte * STEPS + nibble * numbers.lines))
                    word |= (code.to(I32) + numbers.zero_point) << (8 * byte + numbers.bits * nibble)
            builder.store(word, words.advance(I32, (cell * numbers.lines + line) * PANEL + first_row))

    def _measure(self, sums: Value, strip: Value, scales: Value, factors: Value) -> None:
        """Decodes the codes in `group`, and adds to the strip's sums of squares."""
        builder = self._builder
        unit = builder.load(F32, sums)
        with builder.loop(0, GROUP) as k:
            self._put(self._group, k, self._get(self._group, k) * scales)
        self._rotate()

        def error(at: Value) -> Value:
            decoded = self._get(self._group, at) * builder.load(F32, factors.advance(F32, at))
            return decoded - self._get(self._exact, at)

        for number, term in enumerate((error, lambda at: self._get(self._exact, at))):
            total = self._sum(lambda at, term=term: _square(term(at) / unit))  # type: ignore[misc]
            own = sums.advance(F32, 1)
            self._put(own, strip * 2 + number, self._get(own, strip * 2 + number) + total)


def _square(value: Value) -> Value:
    return value * value
