"""Where the codes and scales of A lie in scratch, and the loops that put them there.

    A with its terms adjacent:   [group] [row] [scale | tap | word]      a row is read as one run
    A with its rows adjacent:    [group] [scale | tap | word] [row]      it is rounded with rows in the lanes

A word is the codes of two terms, and is as wide as a scale.
"""

from collections.abc import Callable

from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.prepared_rows import RowRun
from fusewright.cpu.gemm.rhs_panels import RhsBlock
from fusewright.cpu.int16.choice import has_adjacent_terms, rows_at_once
from fusewright.cpu.int16.groups import TERMS_AT_ONCE, Group, groups_in
from fusewright.cpu.int16.rounding import Measuring, Norms, Scaling, codes_of, round_across_lanes, scaling_of
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import hint
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import F32, I16, I32, Value

_WORDS_IN_A_LINE = CACHE_LINE // 4
# What else the line that starts with a row's scale holds.
_SCALE_IF_MINOR = 1
_SQUARES = 2
# Of the sum of a row's squares.
_MINOR_SHARE = 0.5


def group_in(gemm: GemmFrame) -> Group:
    return groups_in(gemm.contraction, gemm.schedule.kc, gemm.schedule.tc)


def number_of_group(gemm: GemmFrame, block: RhsBlock) -> Value:
    schedule = gemm.schedule
    number = block.k // schedule.kc
    if schedule.tc is not None:
        per_tap = gemm.values.index(arith.ceil_div(gemm.contraction.depth, schedule.kc))
        number += gemm.builder.integer(block.tap) // schedule.tc * per_tap
    return number


class LhsCodes:
    """MC rows of A, rounded. Each method takes the `room` of some rows, as `place_of` gives it for the first."""

    def __init__(self, gemm: GemmFrame) -> None:
        self._gemm = gemm
        self._builder = gemm.builder
        self._group = group_in(gemm)
        self._has_adjacent_terms = has_adjacent_terms(gemm.contraction)
        rows = hint(arith.round_up(gemm.schedule.mc, gemm.mr))
        # A whole line for the scale keeps the words aligned, and the rows out of each other's sets in the cache.
        self._header = _WORDS_IN_A_LINE if self._has_adjacent_terms else 1
        per_group = self._header + self._group.words
        if self._has_adjacent_terms:
            self.word_step = 1
            self._row_step = per_group
            self._group_step = rows * per_group
        else:
            self.word_step = (-(-rows // _WORDS_IN_A_LINE) | 1) * _WORDS_IN_A_LINE
            self._row_step = 1
            self._group_step = per_group * self.word_step
        self.nbytes = self._group.in_depth * self._group_step * 4

    def place_of(self, room: Value, row: Value) -> Value:
        return room.advance(I32, row * self._row_step)

    def group_at(self, room: Value, block: RhsBlock) -> Value:
        """The room of the same rows for this block of the depth. A row's scale lies there."""
        return room.advance(I32, number_of_group(self._gemm, block) * self._group_step)

    def words_at(self, group: Value, tap: Value) -> Value:
        return group.advance(I32, (tap * self._group.words_per_tap + self._header) * self.word_step)

    def round(self, run: RowRun, room: Value) -> None:
        round_group = self._round_rows if self._has_adjacent_terms else self._round_strips
        with self._gemm.each_depth_block(self._gemm.whole_depth(run.batch)) as block:
            round_group(block, run, self.group_at(room, block))
        if self._has_adjacent_terms and self._gemm.splits_depth:
            self._admit_minor_groups(run, room)

    def _admit_minor_groups(self, run: RowRun, room: Value) -> None:
        """Gives a scale to each uneven group that is a small part of its row, as is common after a ReLU."""
        builder = self._builder
        groups = self._gemm.values.index(self._group.in_depth)
        with builder.loop(0, run.stop - run.first) as row:
            first = self.place_of(room, row)
            whole = builder.variable(builder.constant(F32, 0))
            with builder.loop(0, groups) as number:
                whole.value += builder.load(F32, first.advance(F32, number * self._group_step + _SQUARES))
            with builder.loop(0, groups) as number:
                header = first.advance(F32, number * self._group_step)
                is_minor = builder.load(F32, header.advance(F32, _SQUARES)) <= whole.value * _MINOR_SHARE
                chosen = builder.select(is_minor, header.advance(F32, _SCALE_IF_MINOR), header)
                builder.store(builder.load(F32, chosen), header)

    def _round_rows(self, block: RhsBlock, run: RowRun, group: Value) -> None:
        """Measures a few rows, finds their scales side by side, and rounds them while they are in the L1 cache."""
        builder = self._builder
        terms = F32.times(TERMS_AT_ONCE)
        few = F32.times(8)
        norms = Norms(*(builder.stack(F32, few.lanes) for _ in Norms._fields))
        scalings = Scaling(*(builder.stack(F32, few.lanes) for _ in Scaling._fields))
        with builder.loop(run.first, run.stop, few.lanes) as first:
            count = builder.min(run.stop - first, few.lanes)
            for place in norms:
                builder.store(builder.constant(few, 0), place)
            with builder.loop(0, count) as at:
                measuring = Measuring(builder, terms)
                self._each_vector(block, first + at, lambda tap, k, floats: measuring.add(floats))
                for norm, place in zip(measuring.of_all_lanes(), norms, strict=True):
                    builder.store(norm, place.advance(F32, at))
            scaling = scaling_of(Norms(*(builder.load(few, each) for each in norms)), block.depth * block.taps)
            for each, place in zip(scaling, scalings, strict=True):
                builder.store(each, place)
            with builder.loop(0, count) as at:
                place = self.place_of(group, first - run.first + at)
                header = {0: scalings.scale, _SCALE_IF_MINOR: scalings.scale_if_minor, _SQUARES: norms.squares}
                for offset, source in header.items():
                    builder.store(builder.load(F32, source.advance(F32, at)), place.advance(F32, offset))
                multiplier = builder.load(F32, scalings.multiplier.advance(F32, at)).splat(terms.lanes)

                def store(tap: Value, k: Value, floats: Value) -> None:
                    builder.store(codes_of(floats, multiplier).to(I16), self.words_at(place, tap).advance(I16, k))

                self._each_vector(block, first + at, store)

    def _each_vector(self, block: RhsBlock, row: Value, use: Callable[[Value, Value, Value], None]) -> None:
        """Gives `use` each tap, each k and the terms from there, of one row's group. Those beyond its end are 0."""
        builder = self._builder
        rows_at = self._gemm.rows_of_a(block, [row])
        is_whole = arith.is_multiple(self._gemm.contraction.depth, TERMS_AT_ONCE)
        with builder.loop(0, block.taps) as tap:
            (start,) = rows_at(tap + block.tap)
            with builder.loop(0, block.depth, TERMS_AT_ONCE) as k:
                mask = None if is_whole else builder.first_lanes(block.depth - k, TERMS_AT_ONCE)
                use(tap, k, builder.load(F32.times(TERMS_AT_ONCE), start.advance(F32, k), mask))

    def _round_strips(self, block: RhsBlock, run: RowRun, group: Value) -> None:
        """Rounds strips of adjacent rows. They start at multiples of their width, so none spans two runs of memory."""
        builder = self._builder
        width = rows_at_once(self._gemm.contraction, self._gemm.nr)
        assert width is not None
        with builder.loop(run.first & -width, run.stop, width) as first:
            place = self.place_of(group, first - run.first)
            is_whole = (first >= run.first) & (first + width <= run.stop)
            with builder.when(is_whole):
                self._round_strip(block, first, width, place, None)
            with builder.when(~is_whole):
                mask = builder.first_lanes(run.stop - first, width) & ~builder.first_lanes(run.first - first, width)
                self._round_strip(block, first, width, place, mask)

    def _round_strip(self, block: RhsBlock, first: Value, width: int, place: Value, mask: Value | None) -> None:
        builder = self._builder
        vector = F32.times(width)
        rows_at = self._gemm.rows_of_a(block, [first])
        step = self._gemm.values.extent(self._gemm.contraction.lhs.strides[-1])

        def floats_at(tap: Value) -> Callable[[Value], Value]:
            (start,) = rows_at(tap + block.tap)
            return lambda k: builder.load(vector, start.advance(F32, k * step), mask)

        def store(tap: Value, word: Value, codes: Value) -> None:
            builder.store(codes, self.words_at(place, tap).advance(I32, word * self.word_step), mask)

        builder.store(round_across_lanes(builder, vector, block.taps, block.depth, floats_at, store), place, mask)
