"""Decides whether a tile's integer sums are kept. One that fails the tests of `precision.py` has two appeals.

Both cost far less than multiplying the tile again, and real activations need them often.
"""

import functools
from dataclasses import replace

from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.inner_loops import outer_products, zeros
from fusewright.cpu.gemm.microkernels import MicroKernel
from fusewright.cpu.gemm.rhs_panels import RhsBlock
from fusewright.cpu.int16.lhs_codes import LhsCodes, group_in
from fusewright.cpu.int16.precision import PrecisionTest, WeakColumns, with_credit
from fusewright.cpu.int16.rhs_codes import FrozenRhsCodes, RhsCodes
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import BOOL, F32, I16, I32, I64, Value

# The first run of magnitudes mostly settles it.
_WORDS_IN_A_RUN = 24


def place_in_tile(gemm: GemmFrame, tile: Value, row: Value | int, vector: int) -> Value:
    return tile.advance(F32, row * gemm.nr + vector * gemm.vector.lanes)


class Judge:
    def __init__(self, gemm: GemmFrame, kernel: MicroKernel, a: LhsCodes, b: RhsCodes | FrozenRhsCodes) -> None:
        self._gemm = gemm
        self._builder = gemm.builder
        self._kernel = kernel
        self._a = a
        self._b = b
        self._credited = gemm.reserve(gemm.mr * gemm.nr)

    def is_precise(self, block: RhsBlock, places: list[Value], vectors: int, sums: Value, earlier: Value) -> Value:
        """Judges the unscaled `sums` of the rows whose groups lie at `places`. `earlier` has those of other groups."""
        if not self._gemm.splits_depth:
            return self._test(block, places, vectors, sums)
        builder = self._builder
        tested = builder.variable(sums)
        has_passed = builder.variable(builder.constant(BOOL, False))
        has_credit = builder.variable((block.k + block.tap).ne(0))
        is_appealing = builder.variable(builder.constant(BOOL, False))
        with builder.repeat(lambda: is_appealing.value):
            has_passed.value = self._test(block, places, vectors, tested.value)
            is_appealing.value = has_credit.value & ~has_passed.value
            with builder.when(is_appealing.value, rarely=True):
                self._give_credit(places, vectors, sums, earlier)
                tested.value = self._credited
                has_credit.value = builder.constant(BOOL, False)
        return has_passed.value

    def _test(self, block: RhsBlock, places: list[Value], vectors: int, sums: Value) -> Value:
        gemm = self._gemm
        builder = self._builder
        test = PrecisionTest(len(places), self._b.scales()[:vectors])
        for row, place in enumerate(places):
            floats = [builder.load(gemm.vector, place_in_tile(gemm, sums, row, at)) for at in range(vectors)]
            test.add_row(floats, builder.load(F32, place))
        return test.passes(functools.partial(self._sum_magnitudes, block, places[0], vectors))

    def _give_credit(self, places: list[Value], vectors: int, sums: Value, earlier: Value) -> None:
        gemm = self._gemm
        builder = self._builder
        groups = gemm.values.index(group_in(gemm).in_depth)
        column_scales = self._b.scales()[:vectors]
        with builder.loop(0, len(places)) as row:
            place = self._a.place_of(places[0], row)
            row_scale = builder.load(F32, builder.select(place.to(I64) < places[-1].to(I64), place, places[-1]))
            for at, column_scale in enumerate(column_scales):
                own, other = (builder.load(gemm.vector, place_in_tile(gemm, each, row, at)) for each in (sums, earlier))
                credited = with_credit(own, other / column_scale / row_scale, groups)
                builder.store(credited, place_in_tile(gemm, self._credited, row, at))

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
