"""The integer micro-kernel, which a blocked product tries on each tile before its float one."""

import functools
from collections.abc import Callable

from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.inner_loops import Unrolling, outer_products
from fusewright.cpu.gemm.microkernels import tile_for
from fusewright.cpu.gemm.prepared_rows import RowRun
from fusewright.cpu.gemm.rhs_panels import MicroPanel, RhsBlock, TileCount
from fusewright.cpu.int16.choice import fewest_rows
from fusewright.cpu.int16.judge import Judge, place_in_tile
from fusewright.cpu.int16.lhs_codes import LhsCodes
from fusewright.cpu.int16.precision import starting_sums
from fusewright.cpu.int16.rhs_codes import FrozenRhsCodes, RhsCodes
from fusewright.ir.algebra import arith
from fusewright.ir.formats import INT16
from fusewright.ir.routines.operands import RoundedOnce
from fusewright.llvm.ssa import BOOL, F32, Value


class Int16Product:
    """Has a frame round its rows of A, and emits the rest of the integer path for `multiply_blocked`."""

    def __init__(self, gemm: GemmFrame) -> None:
        self._gemm = gemm
        self._builder = gemm.builder
        self._kernel = tile_for(gemm.builder.target, INT16, gemm.nr).kernel
        self._b = FrozenRhsCodes(gemm) if isinstance(gemm.contraction.rhs_format, RoundedOnce) else RhsCodes(gemm)
        self._a = LhsCodes(gemm)
        # A tile's sums wait here for its test, which needs their registers.
        self._unscaled = gemm.reserve(gemm.mr * gemm.nr)
        self._judge = Judge(gemm, self._kernel, self._a, self._b)
        # A call with symbolic sizes may have too few rows to pay for rounding B.
        self._is_worth_it = gemm.values.index(gemm.contraction.rows) >= fewest_rows(gemm.contraction)
        self._has_panel = gemm.builder.variable(gemm.builder.constant(BOOL, False))
        gemm.prepare_rows(gemm.reserve_bytes(self._a.nbytes), self._a.place_of, self._round_rows)

    def _round_rows(self, run: RowRun, room: Value) -> None:
        with self._builder.when(self._is_worth_it):
            self._a.round(run, room)

    def fetch_panel(self, block: RhsBlock) -> Callable[[], MicroPanel]:
        """Finds the block's codes. Gives a function that finds its floats, for a tile that needs those."""
        floats = self._b.fetch(block, self._is_worth_it)
        with self._builder.when(self._is_worth_it):
            total = functools.reduce(Value.__add__, self._b.scales())
            self._has_panel.value = ~self._builder.any(total.ne(total))  # no scale is NaN
        return floats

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
                self._micro_kernel(block, places, vectors, count)
                is_precise = self._judge.is_precise(block, places, vectors, self._unscaled, out)
                is_done.value = is_precise
                with builder.when(is_precise):
                    self._add_scaled(block, places, vectors, out)

        self._b.prefetch_floats(block, count)
        with builder.when(self._has_panel.value):
            gemm.each_height(rows, gemm.mr, lambda height: gemm.each_width(block, functools.partial(try_rows, height)))
        return is_done.value

    def _micro_kernel(self, block: RhsBlock, places: list[Value], vectors: int, count: TileCount) -> None:
        """Multiplies the rows whose groups lie at `places` by the micro-panel."""
        gemm = self._gemm
        builder = self._builder
        height = len(places)
        row_scales = [builder.load(F32, each) for each in places]
        sums = [list(map(builder.variable, row)) for row in starting_sums(row_scales, self._b.scales()[:vectors])]
        steps = family_of(builder.target).unrolled_steps if height == gemm.mr else 1
        prefetch = self._b.prefetcher(block, count, steps)
        divides = all(arith.is_multiple(each, 2 * steps) for each in (gemm.contraction.depth, gemm.schedule.kc))
        words = (block.depth + 1) >> 1
        with builder.loop(0, block.taps) as tap:
            unrolling = Unrolling(steps, divides, functools.partial(prefetch, tap))
            starts = [self._a.words_at(each, tap) for each in places]
            line = self._b.lines(tap, vectors)
            outer_products(builder, self._kernel, sums, starts, self._a.word_step, words, line, unrolling)

        for row, totals in enumerate(sums):
            for number, total in enumerate(totals):
                builder.store(total.value.to(F32), place_in_tile(gemm, self._unscaled, row, number))

    def _add_scaled(self, block: RhsBlock, places: list[Value], vectors: int, out: Value) -> None:
        """Adds the tile that passed to the sums of earlier groups. `places` has the scale of each of its rows."""
        gemm = self._gemm
        builder = self._builder
        column_scales = self._b.scales()[:vectors]

        def store(is_first: bool) -> None:
            for row, place in enumerate(places):
                row_scale = builder.load(F32, place)
                for number, column_scale in enumerate(column_scales):
                    room = place_in_tile(gemm, self._unscaled, row, number)
                    into = place_in_tile(gemm, out, row, number)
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
