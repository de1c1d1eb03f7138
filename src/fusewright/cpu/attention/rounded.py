"""Rounds the factors of attention's products to int16, which `torch.set_float32_matmul_precision("high")` allows.

Each product is of a *block*, some rows of one head's Q, K, V or dO that serve many times, and a *tile*. Integers lose
the small terms beside large ones, so the block is balanced first, and the tile takes up the difference:

    block[r, d] = size of row r * size of column d * codes[r, d]        the codes are of one size throughout

    block   @ tile = size of row    * (codes   @ (size of column * tile))
    block.T @ tile = size of column * (codes.T @ (size of row    * tile))

The tile is rounded after it is so weighted. Whichever of its terms are large then meet codes that are large too, so the
error is a share of the terms that make up the sum, as TF32's is. That holds for any tile, however peaked or masked, and
so only the block needs a test: whether it could be balanced.
"""

import functools
import itertools
import math
import struct
from collections.abc import Callable
from typing import NamedTuple

from fusewright.cpu.gemm.inner_loops import lane_sums
from fusewright.cpu.int16.choice import time_of_a_word
from fusewright.cpu.int16.rounding import codes_of, nearest_integers, round_across_lanes, word_of
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, hint
from fusewright.ir.buffer import Strided
from fusewright.ir.routines.attention import Attention, AttentionBackward
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import BOOL, F32, I16, I32, U16, U32, Type, Value
from fusewright.llvm.target import Target

# With fewer queries or keys, or narrower heads, rounding takes as long as it saves.
_FEWEST_ROWS = 64
_FEWEST_ROWS_WITHOUT_VNNI = 128
_NARROWEST_HEAD = 16
_NARROWEST_HEAD_WITHOUT_VNNI = 32
_WIDEST_HEAD = 256  # the error grows as the root of the width
_PADDING = 16  # rows and columns have room up to a multiple of this

# The norm of a row's or a lane's codes. No code leaves an int16 then, nor any sum of products an int32.
_NORM = 32_760
_ERROR_OF_A_SUM = _NORM * math.sqrt(2 / 12)  # its root mean square, in units of both scales
# Weighted terms are this much larger than they should be, so that the squares of tiny ones do not vanish.
_GAIN = 2.0**40
_LEAST_SQUARES = 2.0**-110
_LEAST_NORMAL = 2.0**-126
# A term under this share of the usual size is small, by so many octaves. Those of a column may add up to one octave
# for every few rows, and some more. Gaussian terms come to one for every 14 rows.
_SMALL = 1 / 16
_MOST_OCTAVES_OF_A_TERM = 10
_ROWS_FOR_AN_OCTAVE = 4
_OCTAVES_BY_CHANCE = 8
_OCTAVE = 128  # in the upper half of a float's bits, which is nearly its logarithm
# Added before rounding, line by line. Without it, the many small weights beside a peak would all be rounded down.
_DITHER = [(int(f"{line:04b}"[::-1], 2) + 0.5) / 16 - 0.5 for line in range(16)]

Reserve = Callable[[Index], Value]  # gives scratch for so many floats
RowReader = Callable[[Value], list[Value]]  # gives a row's floats, a register at a time
_Reader = Callable[[Type, Value, Value | int], Value]  # gives some floats of a row, from a column on


def fewest_rows(attention: Attention | AttentionBackward, target: Target) -> int:
    """The fewest queries and keys that are worth rounding. A causal pass uses each half as often."""
    fewest = _FEWEST_ROWS if time_of_a_word(target) == 1 else _FEWEST_ROWS_WITHOUT_VNNI
    return fewest * 3 // 2 if attention.is_causal else fewest


def admits_int16(attention: Attention | AttentionBackward, target: Target) -> bool:
    if not attention.may_round or time_of_a_word(target) is None:
        return False
    if any(less_equal(each + 1, fewest_rows(attention, target)) for each in attention.longest):
        return False
    narrowest = _NARROWEST_HEAD if time_of_a_word(target) == 1 else _NARROWEST_HEAD_WITHOUT_VNNI
    widths = attention.key.sizes[-1], attention.value.sizes[-1]
    return all(isinstance(each, int) and narrowest <= each <= _WIDEST_HEAD for each in widths)


class Codes(NamedTuple):
    """A block or its transpose, rounded, as the left factor of a product. A word holds two terms of one row."""

    is_usable: Value
    words: Value
    row_step: int
    word_step: int
    scales: Value  # the address of one for each row
    weights: Value  # the address of one for each term, which the tile is to be multiplied by
    largest_scale: Value
    dithers: bool  # the tile, which holds the weights of a softmax or their gradients

    def from_row(self, row: Value) -> "Codes":
        return self._replace(words=self.words.advance(I32, row * self.row_step), scales=self.scales.advance(F32, row))

    def from_term(self, term: Value) -> "Codes":
        """The term must be even."""
        words = self.words.advance(I32, (term >> 1) * self.word_step)
        return self._replace(words=words, weights=self.weights.advance(F32, term))

    def largest_error(self, tile_scales: Value) -> Value:
        """The root mean square error of the sums in each lane, in the row where that is largest."""
        return tile_scales * (self.largest_scale * _ERROR_OF_A_SUM)


class _Squares:
    """Adds up the squares of what each lane is shown. The sum is 0 only if every term is."""

    def __init__(self, builder: Builder, vector: Type) -> None:
        self._builder = builder
        self._sum = builder.variable(builder.constant(vector, 0))
        self._bits = builder.variable(builder.constant(I32.times(vector.lanes), 0))

    def add(self, terms: list[Value]) -> None:
        for each in terms:
            self._sum.value = self._builder.fma(each, each, self._sum.value)
        self._bits.value = functools.reduce(Value.__or__, (each.bitcast(I32) for each in terms), self._bits.value)

    @property
    def total(self) -> Value:
        builder = self._builder
        return builder.select((self._bits.value << 1).ne(0), builder.max(_LEAST_NORMAL, self._sum.value), 0)


class _Norms(NamedTuple):
    norms: Value
    inverses: Value  # 0 for a norm of 0
    are_usable: Value  # whether all are finite, and either 0 or far from it


def _norms_of(squares: Value) -> _Norms:
    builder = squares.builder
    norms = builder.intrinsic("sqrt", squares)
    fits = (squares >= _LEAST_SQUARES) & (squares < math.inf)
    return _Norms(norms, builder.select(fits, 1 / norms, 0), ~builder.any(~(fits | squares.eq(0))))


def round_tile(tile: Value, line: Type, count: Value, left: Codes, words: Value) -> tuple[Value, Value]:
    """Rounds `count` lines, times the weights of the left factor. The tile must have room for one more.

    Gives each lane's scale, and whether all lanes could be rounded.
    """
    builder = tile.builder
    builder.store(builder.constant(line, 0), tile.advance(F32, count * line.lanes))

    def weighted(number: Value) -> Value:
        return builder.load(line, tile.advance(F32, number * line.lanes)) * builder.load(
            F32, left.weights.advance(F32, number)
        )

    # Even lines and odd ones have their own sums, which hides their latency.
    halves = [_Squares(builder, line) for _ in range(2)]
    with builder.loop(0, count, 2) as first:
        for at, half in enumerate(halves):
            half.add([weighted(first + at)])
    norms, inverses, are_usable = _norms_of(halves[0].total + halves[1].total)
    multipliers = inverses * _NORM
    dither = builder.data(b"".join(struct.pack("<f", each) for each in _DITHER))

    def codes(number: Value) -> Value:
        if not left.dithers:
            return codes_of(weighted(number), multipliers)
        offset = builder.load(F32, dither.advance(F32, number & (len(_DITHER) - 1)))
        return nearest_integers(builder.fma(weighted(number), multipliers, offset))

    with builder.loop(0, count, 2) as first:
        builder.store(word_of(codes(first), codes(first + 1)), words.advance(I32, (first >> 1) * line.lanes))
    return norms * (1 / _NORM), are_usable


class RowRounder:
    """Rounds up to so many rows, each by its own norm."""

    def __init__(self, builder: Builder, reserve: Reserve, most_rows: int) -> None:
        self._builder = builder
        self.vector = F32.times(builder.target.lanes(F32.bits))
        self._squares = reserve(self.vector.lanes**2)
        self.scales, self.multipliers = (reserve(_padded(most_rows)) for _ in range(2))

    def measure(self, count: Value, read: RowReader) -> Value:
        """Finds `scales` and `multipliers`, which are 0 beyond the rows. Gives whether all rows can be rounded."""
        builder = self._builder
        lanes = self.vector.lanes
        is_usable = builder.variable(builder.constant(BOOL, True))
        with builder.loop(0, count, lanes) as first:
            with builder.loop(0, builder.min(count - first, lanes)) as at:
                squares = _Squares(builder, self.vector)
                squares.add(read(first + at))
                builder.store(squares.total, self._squares.advance(F32, at * lanes))
            (totals,) = lane_sums(
                [builder.load(self.vector, self._squares.advance(F32, at * lanes)) for at in range(lanes)]
            )
            norms, inverses, are_usable = _norms_of(
                builder.select(builder.first_lanes(count - first, lanes), totals, 0)
            )
            builder.store(norms * (1 / _NORM), self.scales.advance(F32, first))
            builder.store(inverses * _NORM, self.multipliers.advance(F32, first))
            is_usable.value &= are_usable
        return is_usable.value

    def store(self, count: Value, read: RowReader, words: Value, row_step: int) -> None:
        builder = self._builder
        with builder.loop(0, count) as row:
            multiplier = builder.load(F32, self.multipliers.advance(F32, row))
            place = words.advance(I32, row * row_step)
            for number, floats in enumerate(read(row)):
                builder.store(codes_of(floats, multiplier).to(I16), place.advance(I16, number * self.vector.lanes))


def _padded(count: int) -> int:
    """Room for so many numbers, and one more."""
    return (count // _PADDING + 1) * _PADDING


class _Room(NamedTuple):
    """What scratch holds of a rounded block."""

    header: Value  # whether it is usable, and the largest of its rows' scales
    row_scales: Value
    column_weights: Value
    row_words: Value
    column_scales: Value
    row_weights: Value
    column_words: Value


class BlockRounder:
    """Rounds blocks of a view's rows, and keeps so many of them in numbered rooms."""

    def __init__(
        self,
        builder: Builder,
        reserve: Reserve,
        view: Strided,
        most_rows: int,
        rooms: Index = 1,
        *,
        plain: bool = False,
        transposed: bool = False,
    ) -> None:
        """The flags say which forms of a block are wanted."""
        self._builder = builder
        self._width = width = hint(view.sizes[-1])
        self._columns = -(-width // _PADDING) * _PADDING
        self._is_plain = plain
        self._is_transposed = transposed
        self._rows = RowRounder(builder, reserve, most_rows)
        self._norms, self._inverses = (reserve(self._columns) for _ in range(2))
        # Passes down the columns take so many at once.
        self._strip = F32.times(math.gcd(self._columns, builder.target.registers // 8 * self._rows.vector.lanes))
        rows = _padded(most_rows)
        words = rows * self._columns // 2
        self._sizes = _PADDING, rows, _padded(width), words * plain, self._columns, rows, words * transposed
        self._rooms = reserve(rooms * sum(self._sizes))

    def _parts(self, room: Value | int) -> _Room:
        start = self._rooms.advance(F32, room * sum(self._sizes))
        return _Room(*(start.advance(F32, each) for each in itertools.accumulate(self._sizes[:-1], initial=0)))

    def _header(self, parts: _Room) -> tuple[Value, Value]:
        is_usable, largest = (self._builder.load(F32, parts.header.advance(F32, at)) for at in range(2))
        return is_usable.ne(0), largest

    def plain(self, room: Value | int = 0) -> Codes:
        parts = self._parts(room)
        is_usable, largest = self._header(parts)
        return Codes(
            is_usable, parts.row_words, self._columns // 2, 1, parts.row_scales, parts.column_weights, largest, False
        )

    def transposed(self, room: Value | int = 0) -> Codes:
        parts = self._parts(room)
        is_usable, largest = self._header(parts)
        return Codes(
            is_usable, parts.column_words, 1, self._columns, parts.column_scales, parts.row_weights, largest, True
        )

    def round(self, start: Value, pitch: Value | int, count: Value, is_wanted: Value, room: Value | int = 0) -> None:
        """Rounds `count` rows that lie `pitch` floats apart, or else marks the room as not usable."""
        builder = self._builder
        parts = self._parts(room)
        builder.store(builder.constant(F32, 0), parts.header)
        with builder.when(is_wanted):
            builder.store(self._round(parts, start, pitch, count).to(F32), parts.header)

    def _round(self, parts: _Room, start: Value, pitch: Value | int, count: Value) -> Value:
        builder = self._builder
        vector = self._rows.vector

        def floats(kind: Type, row: Value, column: Value | int) -> Value:
            is_whole = self._width % kind.lanes == 0 and self._width == self._columns
            mask = None if is_whole else builder.first_lanes(self._width - column, kind.lanes)
            return builder.load(kind, start.advance(F32, row * pitch + column), mask)

        is_usable = builder.variable(self._measure_columns(count, floats))
        columns = range(0, self._columns, vector.lanes)
        inverses = [builder.load(vector, self._inverses.advance(F32, each)) for each in columns]

        def even_row(row: Value) -> list[Value]:
            return [floats(vector, row, column) * each for column, each in zip(columns, inverses, strict=True)]

        is_usable.value &= self._rows.measure(count, even_row)
        is_usable.value &= self._is_balanced(count, floats)
        with builder.when(is_usable.value):
            if self._is_plain:
                self._rows.store(count, even_row, parts.row_words, self._columns // 2)
                is_usable.value &= self._scale_rows(parts, count)
            if self._is_transposed:
                is_usable.value &= self._round_columns(parts, count, floats)
        return is_usable.value

    def _measure_columns(self, count: Value, floats: _Reader) -> Value:
        builder = self._builder
        is_usable = builder.variable(builder.constant(BOOL, True))
        with builder.loop(0, self._columns, self._strip.lanes) as column:
            squares = _Squares(builder, self._strip)
            with builder.loop(0, count) as row:
                squares.add([floats(self._strip, row, column)])
            norms, inverses, are_usable = _norms_of(squares.total)
            builder.store(norms, self._norms.advance(F32, column))
            builder.store(inverses * _GAIN, self._inverses.advance(F32, column))
            is_usable.value &= are_usable
        return is_usable.value

    def _is_balanced(self, count: Value, floats: _Reader) -> Value:
        """Whether no column has many small terms, or a few tiny ones. Rows and columns of zeros are exact."""
        builder = self._builder
        is_balanced = builder.variable(builder.constant(BOOL, True))
        allowed = (self._rows_with_terms(count) // _ROWS_FOR_AN_OCTAVE + _OCTAVES_BY_CHANCE).to(U32) * _OCTAVE
        with builder.loop(0, self._columns, self._strip.lanes) as column:
            least = builder.load(self._strip, self._norms.advance(F32, column))
            least *= _SMALL * _NORM / math.sqrt(self._width) / _GAIN
            # Only the upper half of each lane counts.
            octaves = builder.variable(builder.constant(U16.times(2 * self._strip.lanes), 0))
            with builder.loop(0, count) as row:
                bound = least * builder.load(F32, self._rows.scales.advance(F32, row))
                magnitudes = builder.intrinsic("fabs", floats(self._strip, row, column))
                below = builder.intrinsic("usub.sat", bound.bitcast(U16), magnitudes.bitcast(U16))
                below = builder.min(below, _MOST_OCTAVES_OF_A_TERM * _OCTAVE)
                octaves.value = builder.intrinsic("uadd.sat", octaves.value, below)
            is_balanced.value &= ~builder.any(octaves.value.bitcast(U32) >> 16 > allowed)
        return is_balanced.value

    def _rows_with_terms(self, count: Value) -> Value:
        builder = self._builder
        vector = self._rows.vector
        found = builder.variable(builder.constant(I32.times(vector.lanes), 0))
        with builder.loop(0, count, vector.lanes) as row:
            found.value += builder.load(vector, self._rows.scales.advance(F32, row)).ne(0).to(U32).to(I32)
        return builder.fold(found.value, Value.__add__)

    def _store_weights(self, sizes: Value, count: Value | int, weights: Value) -> Value:
        """Scales sizes so that the largest is the gain, and adds a 0. Gives what it divided them by."""
        builder = self._builder
        vector = self._rows.vector
        largest = builder.variable(builder.constant(vector, 0))
        with builder.loop(0, count, vector.lanes) as at:
            largest.value = builder.max(builder.load(vector, sizes.advance(F32, at)), largest.value)
        divisor = builder.fold(largest.value, builder.max) * (1 / _GAIN)
        factor = builder.select(divisor.eq(0), 0, 1 / divisor)
        with builder.loop(0, count, vector.lanes) as at:
            builder.store(builder.load(vector, sizes.advance(F32, at)) * factor, weights.advance(F32, at))
        builder.store(builder.constant(F32, 0), weights.advance(F32, count))
        return divisor

    def _scale_rows(self, parts: _Room, count: Value) -> Value:
        """Finds the scales and weights of the plain form, and gives whether no scale has vanished."""
        builder = self._builder
        vector = self._rows.vector
        divisor = self._store_weights(self._norms, self._width, parts.column_weights)
        largest = builder.variable(builder.constant(vector, 0))
        has_vanished = builder.variable(builder.constant(BOOL, False))
        with builder.loop(0, count, vector.lanes) as row:
            own = builder.load(vector, self._rows.scales.advance(F32, row))
            scales = own * (1 / _GAIN) * divisor
            builder.store(scales, parts.row_scales.advance(F32, row))
            largest.value = builder.max(scales, largest.value)
            has_vanished.value |= builder.any(own.ne(0) & (scales < _LEAST_NORMAL))
        builder.store(builder.fold(largest.value, builder.max), parts.header.advance(F32, 1))
        return ~has_vanished.value

    def _round_columns(self, parts: _Room, count: Value, floats: _Reader) -> Value:
        """Makes the transposed form, and gives whether every column could be rounded."""
        builder = self._builder
        divisor = self._store_weights(self._rows.scales, count, parts.row_weights)
        is_usable = builder.variable(builder.constant(BOOL, True))
        with builder.loop(0, self._columns, self._strip.lanes) as column:
            inverses = builder.load(self._strip, self._inverses.advance(F32, column))

            def balanced(row: Value) -> Value:
                multiplier = builder.load(F32, self._rows.multipliers.advance(F32, row))
                return floats(self._strip, row, column) * inverses * multiplier

            def store(_: Value, word: Value, codes: Value) -> None:
                builder.store(codes, parts.column_words.advance(I32, word * self._columns + column))

            scales = round_across_lanes(builder, self._strip, 1, count, lambda _: balanced, store)
            norms = builder.load(self._strip, self._norms.advance(F32, column))
            builder.store(scales * divisor * (norms * (1 / _GAIN)), parts.column_scales.advance(F32, column))
            is_usable.value &= ~builder.any(scales.ne(scales))
        return is_usable.value
