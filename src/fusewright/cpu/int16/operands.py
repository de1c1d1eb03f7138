"""Where the codes and scales of A and B lie in scratch, and the loops that put them there.

    A with its terms adjacent:   [row] [group] [scale | tap | word]      a row is read as one run
    A with its rows adjacent:    [group] [scale | tap | word] [row]      it is rounded with rows in the lanes
    B:                           [scale | tap | word] [NR columns]

A word is the codes of two terms, and is as wide as a scale.
"""

from collections.abc import Callable
from dataclasses import replace

from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.prepared_rows import RowRun
from fusewright.cpu.gemm.rhs_panels import BYTES_AHEAD_IN_CACHE, MicroPanel, RhsBlock, RhsPanels, TileCount
from fusewright.cpu.int16.choice import has_adjacent_terms, rows_at_once
from fusewright.cpu.int16.frozen import product_of_words
from fusewright.cpu.int16.groups import TERMS_AT_ONCE, Group, groups_in
from fusewright.cpu.int16.rounding import Measuring, Norms, codes_of, round_across_lanes, scaling_of
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import hint
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import F32, I16, I32, Type, Value

_WORDS_IN_A_LINE = CACHE_LINE // 4


def _group_of(gemm: GemmFrame) -> Group:
    return groups_in(gemm.contraction, gemm.schedule.kc, gemm.schedule.tc)


def _number_of_group(gemm: GemmFrame, block: RhsBlock) -> Value:
    schedule = gemm.schedule
    number = block.k // schedule.kc
    if schedule.tc is not None:
        per_tap = gemm.values.index(arith.ceil_div(gemm.contraction.depth, schedule.kc))
        number += gemm.builder.integer(block.tap) // schedule.tc * per_tap
    return number


class RhsCodes:
    """One micro-panel of B, which is rounded into scratch."""

    def __init__(self, gemm: GemmFrame) -> None:
        self._gemm = gemm
        self._group = _group_of(gemm)
        self._scales = gemm.reserve(gemm.nr)
        self._words = gemm.reserve(self._group.words * gemm.nr)

    def _line_address(self, tap: Value, word: Value) -> Value:
        return self._words.advance(I32, (tap * self._group.words_per_tap + word) * self._gemm.nr)

    def fetch(self, block: RhsBlock, floats: Callable[[], MicroPanel], is_needed: Value) -> None:
        """Makes this block's codes and scales the ones that the other methods read."""
        with self._gemm.builder.when(is_needed):
            self._round(block, floats())

    def _round(self, block: RhsBlock, panel: MicroPanel) -> None:
        gemm = self._gemm
        builder = gemm.builder
        is_full = arith.is_multiple(gemm.contraction.columns, gemm.nr)
        is_present = builder.first_lanes(block.width, gemm.nr)

        def terms(tap: Value, k: Value) -> Value:
            line = builder.concatenate(gemm.b.line(panel, tap, k))
            # Columns beyond the end may hold anything.
            return line if is_full else builder.select(is_present, line, 0)

        scales = round_across_lanes(
            builder,
            F32.times(gemm.nr),
            block.taps,
            block.depth,
            lambda tap: lambda k: terms(tap, k),
            lambda tap, word, codes: builder.store(codes, self._line_address(tap, word)),
        )
        builder.store(scales, self._scales)

    def scales(self) -> list[Value]:
        return self._vectors(F32, self._scales)

    def lines(self, tap: Value, vectors: int) -> Callable[[Value], list[Value]]:
        """A function from a number of words to the first vectors of that line of the tap."""
        return lambda word: self._vectors(I32, self._line_address(tap, word))[:vectors]

    def prefetcher(self, block: RhsBlock, count: TileCount, steps: int) -> Callable[[Value, Value], None]:
        """A function from a tap and a word to asking for some of the next micro-panel, once in `steps` words."""
        stream = self._gemm.b.prefetch_stream(block, count, 2 * steps)
        return lambda tap, word: stream.prefetch(tap * block.depth + word * 2)

    def _vectors(self, element: Type, start: Value) -> list[Value]:
        gemm = self._gemm
        vector = element.times(gemm.vector.lanes)
        return [gemm.builder.load(vector, start.advance(element, at)) for at in range(0, gemm.nr, vector.lanes)]


class FrozenRhsCodes:
    """One micro-panel of a B that was rounded once, read in place. It has the methods of `RhsCodes`."""

    def __init__(self, gemm: GemmFrame) -> None:
        self._gemm = gemm
        self._group = _group_of(gemm)
        self._lines = 1 + self._group.words
        schedule = replace(gemm.schedule, kc=self._lines, tc=None)
        # It is stored as kernels read it, so nothing is ever written to the scratch that this is given.
        self._panels = RhsPanels(gemm.values, product_of_words(gemm.contraction), schedule, gemm.sums)

    def _of_words(self, block: RhsBlock) -> RhsBlock:
        first = _number_of_group(self._gemm, block) * self._lines
        return replace(block, k=first, depth=self._gemm.builder.integer(self._lines), tap=0, taps=1)

    def fetch(self, block: RhsBlock, floats: Callable[[], MicroPanel], is_needed: Value) -> None:
        self._block = self._of_words(block)
        self._panel = self._panels.widened(self._block)

    def scales(self) -> list[Value]:
        zero = self._gemm.builder.integer(0)
        return self._panels.line(self._panel, zero, zero)

    def lines(self, tap: Value, vectors: int) -> Callable[[Value], list[Value]]:
        zero = self._gemm.builder.integer(0)
        first = tap * self._group.words_per_tap + 1

        def line(word: Value) -> list[Value]:
            if self._panels.outgrows_l1:
                self._panels.prefetch_line(self._panel, zero, first + word, BYTES_AHEAD_IN_CACHE)
            return [each.bitcast(I32) for each in self._panels.line(self._panel, zero, first + word)[:vectors]]

        return line

    def prefetcher(self, block: RhsBlock, count: TileCount, steps: int) -> Callable[[Value, Value], None]:
        stream = self._panels.prefetch_stream(self._block, count, steps)
        return lambda tap, word: stream.prefetch(tap * self._group.words_per_tap + word)


class LhsCodes:
    """MC rows of A, rounded. Each method takes the `room` of some rows, as `place_of` gives it for the first."""

    def __init__(self, gemm: GemmFrame) -> None:
        self._gemm = gemm
        self._builder = gemm.builder
        self._group = _group_of(gemm)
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
        return room.advance(I32, _number_of_group(self._gemm, block) * self._group_step)

    def words_at(self, group: Value, tap: Value) -> Value:
        return group.advance(I32, (tap * self._group.words_per_tap + self._header) * self.word_step)

    def round(self, run: RowRun, room: Value) -> None:
        round_group = self._round_rows if self._has_adjacent_terms else self._round_strips
        with self._gemm.each_depth_block(self._gemm.whole_depth(run.batch)) as block:
            round_group(block, run, self.group_at(room, block))

    def _round_rows(self, block: RhsBlock, run: RowRun, group: Value) -> None:
        """Measures a few rows, finds their scales side by side, and rounds them while they are in the L1 cache."""
        builder = self._builder
        terms = F32.times(TERMS_AT_ONCE)
        few = F32.times(8)
        multipliers, scales, *norms = (builder.stack(F32, few.lanes) for _ in range(2 + len(Norms._fields)))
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
            builder.store(scaling.multiplier, multipliers)
            builder.store(scaling.scale, scales)
            with builder.loop(0, count) as at:
                place = self.place_of(group, first - run.first + at)
                builder.store(builder.load(F32, scales.advance(F32, at)), place)
                multiplier = builder.load(F32, multipliers.advance(F32, at)).splat(terms.lanes)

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
