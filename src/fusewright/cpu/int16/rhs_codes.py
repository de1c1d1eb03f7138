"""The codes and scales of one micro-panel of B, as `[scale | tap | word] [NR columns]`."""

from collections.abc import Callable
from dataclasses import replace

from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.rhs_panels import BYTES_AHEAD_IN_CACHE, MicroPanel, RhsBlock, RhsPanels, TileCount
from fusewright.cpu.int16.frozen import product_of_words
from fusewright.cpu.int16.lhs_codes import group_in, number_of_group
from fusewright.cpu.int16.rounding import round_across_lanes
from fusewright.ir.algebra import arith
from fusewright.llvm.ssa import BOOL, F32, I32, Type, Value

_TERMS_FOR_EACH_PREFETCH = 8


class RhsCodes:
    """One micro-panel of B, which is rounded into scratch."""

    def __init__(self, gemm: GemmFrame) -> None:
        self._gemm = gemm
        self._group = group_in(gemm)
        self._scales = gemm.reserve(gemm.nr)
        self._words = gemm.reserve(self._group.words * gemm.nr)

    def _line_address(self, tap: Value, word: Value) -> Value:
        return self._words.advance(I32, (tap * self._group.words_per_tap + word) * self._gemm.nr)

    def fetch(self, block: RhsBlock, is_needed: Value) -> Callable[[], MicroPanel]:
        """Makes this block's codes and scales the ones that the other methods read, and finds its floats."""
        panel = self._gemm.b.widened(block)
        with self._gemm.builder.when(is_needed):
            self._round(block, panel)
        return lambda: panel

    def prefetch_floats(self, block: RhsBlock, count: TileCount) -> None:
        """Does nothing, since the micro-kernel asks for them."""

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
        self._group = group_in(gemm)
        self._lines = 1 + self._group.words
        schedule = replace(gemm.schedule, kc=self._lines, tc=None)
        # It is stored as kernels read it, so nothing is ever written to the scratch that this is given.
        self._panels = RhsPanels(gemm.values, product_of_words(gemm.contraction), schedule, gemm.sums)
        self._failing_groups = gemm.builder.variable(gemm.builder.integer(0))  # a bit for each

    def _of_words(self, block: RhsBlock) -> RhsBlock:
        first = number_of_group(self._gemm, block) * self._lines
        return replace(block, k=first, depth=self._gemm.builder.integer(self._lines), tap=0, taps=1)

    def fetch(self, block: RhsBlock, is_needed: Value) -> Callable[[], MicroPanel]:
        """The floats are seldom needed, so they are only fetched by the first tile that asks."""
        gemm = self._gemm
        builder = gemm.builder
        self._block = self._of_words(block)
        self._panel = self._panels.widened(self._block)
        number = number_of_group(gemm, block)
        following = (number + 1) % gemm.values.index(self._group.in_depth)
        self._wants_next_floats = (self._failing_groups.value >> (following & 63) & 1).ne(0)
        own_bit = builder.integer(1) << (number & 63)
        self._failing_groups.value &= ~own_bit
        is_there = builder.variable(builder.constant(BOOL, False))

        def floats() -> MicroPanel:
            panel = gemm.b.widened(block, is_there.value)
            is_there.value = builder.constant(BOOL, True)
            self._failing_groups.value |= own_bit
            return panel

        return floats

    def prefetch_floats(self, block: RhsBlock, count: TileCount) -> None:
        """Asks for a tile's share of the next group's floats, if the last columns needed theirs.

        What fails is mostly a row of A, and so it fails again for the next columns.
        """
        builder = self._gemm.builder
        with builder.when(self._wants_next_floats, rarely=True):
            stream = self._gemm.b.prefetch_stream(block, count, _TERMS_FOR_EACH_PREFETCH)
            with builder.loop(0, block.depth * block.taps, _TERMS_FOR_EACH_PREFETCH) as k:
                stream.prefetch(k)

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
