"""The integer micro-kernel, which a blocked product tries on each tile before its float one."""

import functools
from collections.abc import Callable
from dataclasses import replace

from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.inner_loops import Unrolling, outer_products, zeros
from fusewright.cpu.gemm.microkernels import tile_for
from fusewright.cpu.gemm.prepared_rows import RowRun
from fusewright.cpu.gemm.rhs_panels import MicroPanel, RhsBlock, TileCount
from fusewright.cpu.int16.choice import fewest_rows
from fusewright.cpu.int16.frozen import RoundedOnce
from fusewright.cpu.int16.operands import FrozenRhsCodes, LhsCodes, RhsCodes
from fusewright.cpu.int16.precision import PrecisionTest, WeakColumns, starting_sums
from fusewright.ir.algebra import arith
from fusewright.ir.formats import INT16
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import BOOL, F32, I16, I32, Value

# The first run of a second opinion mostly settles it.
_WORDS_IN_A_RUN = 24


class Int16Product:
    """Has a frame round its rows of A, and emits the rest of the integer path for `multiply_blocked`."""

    def __init__(self, gemm: GemmFrame) -> None:
        self._gemm = gemm
        self._builder = gemm.builder
        self._kernel = tile_for(gemm.builder.target, INT16, gemm.nr).kernel
        self._b = FrozenRhsCodes(gemm) if isinstance(gemm.contraction.rhs_format, RoundedOnce) else RhsCodes(gemm)
        self._a = LhsCodes(gemm)
        # A tile's sums wait here for its test, which needs their registers.
        self._unscaled = [[gemm.reserve(gemm.vector.lanes) for _ in range(gemm.tile.vectors)] for _ in range(gemm.mr)]
        # A call with symbolic sizes may have too few rows to pay for rounding B.
        self._is_worth_it = gemm.values.index(gemm.contraction.rows) >= fewest_rows(gemm.contraction)
        self._has_panel = gemm.builder.variable(gemm.builder.constant(BOOL, False))
        gemm.prepare_rows(gemm.reserve_bytes(self._a.nbytes), self._a.place_of, self._round_rows)

    def _round_rows(self, run: RowRun, room: Value) -> None:
        with self._builder.when(self._is_worth_it):
            self._a.round(run, room)

    def fetch_panel(self, block: RhsBlock, floats: Callable[[], MicroPanel]) -> None:
        self._b.fetch(block, floats, self._is_worth_it)
        with self._builder.when(self._is_worth_it):
            total = functools.reduce(Value.__add__, self._b.scales())
            self._has_panel.value = ~self._builder.any(total.ne(total))  # no scale is NaN

    def try_tile(self, block: RhsBlock, rows: Value, out: Value, count: TileCount) -> Value:
        """Adds one group's sums for a tile of so many rows to `out`, if they are precise. Gives whether it did."""
        gemm = self._gemm
        builder = self._builder
        is_done = builder.variable(builder.constant(BOOL, False))
        group = self._a.group_at(self._a.place_of(gemm.prepared_rows, count.number * gemm.mr), block)

        def try_rows(height: int, vectors: int) -> None:
            # Only with symbolic sizes may a tile be higher than its rows. The last is then repeated.
            is_exact = isinstance(gemm.contraction.rows, int)
            own = [builder.integer(at) if is_exact else builder.min(at, rows - 1) for at in range(height)]
            places = [self._a.place_of(group, each) for each in own]
            total = functools.reduce(Value.__add__, (builder.load(F32, each) for each in places))
            with builder.when(total.eq(total)):  # no scale is NaN
                is_precise = self._micro_kernel(block, places, vectors, count)
                is_done.value = is_precise
                with builder.when(is_precise):
                    self._add_scaled(block, places, vectors, out)

        with builder.when(self._has_panel.value):
            gemm.each_height(rows, gemm.mr, lambda height: gemm.each_width(block, functools.partial(try_rows, height)))
        return is_done.value

    def _micro_kernel(self, block: RhsBlock, places: list[Value], vectors: int, count: TileCount) -> Value:
        """Multiplies the rows whose groups lie at `places` by the micro-panel, and gives whether that was precise."""
        gemm = self._gemm
        builder = self._builder
        height = len(places)

        def scales() -> tuple[list[Value], list[Value]]:
            """Read anew at each use, since the loop leaves no register for them."""
            return [builder.load(F32, each) for each in places], self._b.scales()[:vectors]

        sums = [list(map(builder.variable, row)) for row in starting_sums(*scales())]
        steps = family_of(builder.target).unrolled_steps if height == gemm.mr else 1
        prefetch = self._b.prefetcher(block, count, steps)
        divides = all(arith.is_multiple(each, 2 * steps) for each in (gemm.contraction.depth, gemm.schedule.kc))
        words = (block.depth + 1) >> 1
        with builder.loop(0, block.taps) as tap:
            unrolling = Unrolling(steps, divides, functools.partial(prefetch, tap))
            starts = [self._a.words_at(each, tap) for each in places]
            line = self._b.lines(tap, vectors)
            outer_products(builder, self._kernel, sums, starts, self._a.word_step, words, line, unrolling)

        row_scales, column_scales = scales()
        test = PrecisionTest(height, column_scales)
        for totals, row_scale, rooms in zip(sums, row_scales, self._unscaled, strict=False):
            floats = [total.value.to(F32) for total in totals]
            test.add_row(floats, row_scale)
            for each, room in zip(floats, rooms, strict=False):
                builder.store(each, room)
        return test.passes(functools.partial(self._sum_magnitudes, block, places[0], vectors))

    def _sum_magnitudes(self, block: RhsBlock, place: Value, vectors: int, columns: WeakColumns) -> None:
        """Multiplies the magnitudes of one row's codes by the micro-panel's, until no column is weak."""
        builder = self._builder
        of_magnitudes = replace(self._kernel, multiply_add=self._multiply_magnitudes)
        words = (block.depth + 1) >> 1
        with (
            builder.loop(0, block.taps) as tap,
            builder.loop(0, words, _WORDS_IN_A_RUN) as first,
            builder.when(columns.is_any_left.value),
        ):
            count = builder.min(words - first, _WORDS_IN_A_RUN)
            sums = zeros(builder, I32.times(self._gemm.vector.lanes), 1, vectors)
            step = self._a.word_step
            start = self._a.words_at(place, tap).advance(I32, first * step)
            line = self._b.lines(tap, vectors)
            outer_products(builder, of_magnitudes, sums, [start], step, count, lambda word: line(first + word))
            columns.add_run([each.value for each in sums[0]], count * 2)

    def _multiply_magnitudes(self, builder: Builder, a: Value, b: Value, sums: Value) -> Value:
        def magnitudes(words: Value) -> Value:
            codes = words.bitcast(I16.times(2 * words.type.lanes))
            return builder.max(codes, -codes).bitcast(words.type)

        return self._kernel.multiply_add(builder, magnitudes(a), magnitudes(b), sums)

    def _add_scaled(self, block: RhsBlock, places: list[Value], vectors: int, out: Value) -> None:
        """Adds the tile that passed to the sums of earlier groups. `places` has the scale of each of its rows."""
        gemm = self._gemm
        builder = self._builder
        column_scales = self._b.scales()[:vectors]

        def store(is_first: bool) -> None:
            for row, (place, rooms) in enumerate(zip(places, self._unscaled, strict=False)):
                row_scale = builder.load(F32, place)
                for number, (room, column_scale) in enumerate(zip(rooms, column_scales, strict=False)):
                    into = out.advance(F32, row * gemm.nr + number * gemm.vector.lanes)
                    # One scale at a time, since their product may be subnormal where the result is not.
                    partly = builder.load(gemm.vector, room) * column_scale
                    earlier = -0.0 if is_first else builder.load(gemm.vector, into)
                    builder.store(builder.fma(partly, row_scale, earlier), into)

        is_first = (block.k + block.tap).eq(0)
        with builder.when(is_first):
            store(True)
        if gemm.splits_depth:
            with builder.when(~is_first):
                store(False)
