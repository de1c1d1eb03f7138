"""A 3 x 3 convolution by squares of results, such as 4 x 4 from 36 products in place of 144.

    V = B' d B    of the pixels d under a square
    U = G g G'    of the 3 x 3 weights g
    M = V @ U     over the channels, at each position
    Y = A' M A    the results

V and M live in a thread's scratch. U comes packed if the weights are frozen and many squares use them. Otherwise it is
made as it is used: in scratch, or for a very few squares in registers.

The differences would turn an infinity into NaN. A square with a result that is not finite is therefore summed again
directly, which gives eager's special values. So is a square that fails a test of `precision.py`.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.inner_loops import Unrolling, outer_products, zeros
from fusewright.cpu.gemm.prepared_rows import RowRun
from fusewright.cpu.gemm.rhs_panels import BYTES_AHEAD_IN_CACHE, MicroPanel, RhsBlock, RhsPanels, TileCount
from fusewright.cpu.gemm.schedule import algorithm_of
from fusewright.cpu.winograd.frozen import is_transformed_for, product_of_positions
from fusewright.cpu.winograd.precision import (
    QUARTERS,
    SMALL_ONE_IN,
    SMALL_ONE_IN_UNTESTED,
    PixelPeaks,
    count_of_small,
    in_pairs,
)
from fusewright.cpu.winograd.transforms import both_ways, combination, transformed
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, hint, product, typical
from fusewright.llvm.builder import CACHE_LINE, Variable
from fusewright.llvm.ssa import BOOL, I8, I32, Value

_TAPS = 9
# The direct sum takes a square's pixels as tiles of this many rows.
_PIXELS_AT_ONCE = 4

# Takes a tile's count and how many values of k an iteration takes, and gives what that iteration is to call.
_Prefetcher = Callable[[TileCount, int], Callable[[Value], None]]


class Winograd:
    """Emits the tasks of such a convolution.

    Scratch holds `V[KC block][position][square][k]`, `U[position][k][NR]` and `M[position][square][NR]`. One further
    position of V says which squares have pixels that are unfit. Y takes the place of M's first positions.
    """

    def __init__(self, gemm: GemmFrame) -> None:
        self._gemm = gemm
        self._builder = gemm.builder
        self._tile = gemm.tile
        self._element = gemm.element
        self._algorithm = algorithm_of(gemm.contraction, gemm.schedule)
        self._side = self._algorithm.side
        self._positions = self._algorithm.positions
        self._tests_pixels = not self._algorithm.is_local
        self._is_frozen = is_transformed_for(gemm.contraction, self._side) and not gemm.schedule.transforms_in_registers
        images, *sides = gemm.contraction.row_sizes
        self._grid = (images, *(arith.ceil_div(side, self._side) for side in sides))
        self.squares = product(self._grid)
        most = hint(arith.round_up(gemm.schedule.mc, gemm.tile.mr))
        kc = gemm.schedule.kc
        nr = gemm.tile.nr
        self._square_pitch = hint(arith.round_up(kc, gemm.tile.vector.lanes))
        # A spare cache line keeps the positions out of each other's sets.
        spare = CACHE_LINE * 8 // gemm.element.bits
        self._v_pitch = most * self._square_pitch + spare
        self._u_pitch = kc * nr + spare
        self._m_pitch = most * nr + spare
        self._v_positions = -(-hint(gemm.contraction.depth) // kc) * self._positions
        v = gemm.reserve((self._v_positions + self._tests_pixels) * self._v_pitch)
        stores_u = not self._is_frozen and not gemm.schedule.transforms_in_registers
        self._u = gemm.reserve(stores_u * self._algorithm.weight_positions * self._u_pitch)
        self._m = gemm.reserve(self._positions * self._m_pitch)
        self._needs_direct_sum = gemm.reserve(most)  # a byte for each square
        # V is larger than the pixels, and making it takes less time than fetching it from another core.
        gemm.prepare_rows(
            v,
            lambda room, square: room.advance(gemm.element, square * self._square_pitch),
            self._prepare,
            may_share=False,
        )

    def multiply(self, whole: RhsBlock, first: Value, stop: Value) -> None:
        """One task: the squares from `first` to `stop`, for one micro-panel's columns."""
        builder = self._builder
        gemm = self._gemm
        if self._is_frozen:
            self._multiply_frozen(whole, stop - first)
        else:
            method = self._multiply_in_registers if gemm.schedule.transforms_in_registers else self._multiply_in_scratch
            with gemm.each_depth_block(whole) as block:
                method(block, gemm.b.widened(block), stop - first)
        any_unfit = builder.variable(builder.constant(BOOL, False))
        with builder.loop(0, stop - first) as number:
            is_unfit = self._transform_products(first + number, number, whole.width)
            if self._tests_pixels:
                is_unfit |= builder.load(I8, self._verdict_at(gemm.prepared_rows, number)).ne(0)
            builder.store(is_unfit.to(I8), self._needs_direct_sum.advance(I8, number))
            any_unfit.value = any_unfit.value | is_unfit
        with builder.when(any_unfit.value, rarely=True), gemm.each_depth_block(whole) as block:
            panel = gemm.b.widened(block)
            with (
                builder.loop(0, stop - first) as number,
                builder.when(builder.load(I8, self._needs_direct_sum.advance(I8, number)).ne(0)),
            ):
                self._sum_directly(block, panel, first + number, number)
        with builder.loop(first, stop) as square:
            self._finish(whole, square, square - first)

    def _prepare(self, run: RowRun, v: Value) -> None:
        with self._builder.loop(run.first, run.stop) as square:
            self._transform_inputs(run.batch, square, v, square - run.first)

    def _corner(self, square: Value) -> tuple[Value, Value, Value]:
        """The image, row and column of a square's first pixel."""
        values = self._gemm.values
        axis = Var(self.squares)
        with values.at({axis: square}):
            image, down, across = map(values.index, arith.unflatten(axis, self._grid))
        return image, down * self._side, across * self._side

    def _input_reader(self, batch: Value, square: Value) -> Callable[[Value | int, Value | int], Value]:
        """Gives the address of a pixel under a square. Past the end, the last is repeated for results not kept."""
        gemm = self._gemm
        builder = self._builder
        a = self._gemm.contraction.lhs
        image, top, left = self._corner(square)
        index = gemm.values.index
        stride = self._algorithm.stride
        zero = builder.integer(0)
        start = gemm.a(batch, zero, zero).advance(self._element, image * index(a.strides[1]))

        def inside(dim: int, at: Value) -> Value:
            last = (a.sizes[dim] - 1) * stride + 2
            return at if arith.is_multiple(a.sizes[dim], self._side) else builder.min(at, index(last))

        def pixel(down: Value | int, across: Value | int) -> Value:
            place = inside(2, top * stride + down), inside(3, left * stride + across)
            address = start.advance(self._element, place[0] * index(a.strides[4]) + place[1] * index(a.strides[5]))
            return address if gemm.zero_pixel is None else gemm.zero_pixel.unless_inside(address, place)

        return pixel

    def _v_at(self, v: Value, k: Value, position: Value | int, number: Value) -> Value:
        block_start = k // self._gemm.schedule.kc * (self._positions * self._v_pitch)
        return v.advance(self._element, block_start + position * self._v_pitch + number * self._square_pitch)

    def _verdict_at(self, v: Value, number: Value) -> Value:
        return v.advance(self._element, number * self._square_pitch + self._v_positions * self._v_pitch)

    def _m_at(self, position: Value | int, number: Value) -> Value:
        return self._m.advance(self._element, number * self._tile.nr + position * self._m_pitch)

    def _transform_inputs(self, batch: Value, square: Value, v: Value, number: Value) -> None:
        builder = self._builder
        element = self._element
        vector = self._tile.vector
        kc = self._gemm.schedule.kc
        pixel = self._input_reader(batch, square)
        depth = hint(self._gemm.contraction.depth)
        under = range(self._algorithm.span)
        pixels = [[pixel(down, across) for across in under] for down in under]
        peaks = PixelPeaks(builder, vector) if self._tests_pixels else None
        with (
            builder.loop(0, depth, kc) as start,
            builder.loop(start, builder.min(start + kc, depth), vector.lanes) as k,
        ):
            mask = builder.first_lanes(depth - k, vector.lanes) if depth % vector.lanes else None
            columns = []
            for across in under:
                column = [builder.load(vector, row[across].advance(element, k), mask) for row in pixels]
                if peaks is not None:
                    peaks.add(across, column)
                columns.append(transformed(self._algorithm.inputs, column))
            into = self._v_at(v, start, 0, number).advance(element, k - start)
            for down, row in enumerate(zip(*columns, strict=True)):
                for position, value in enumerate(transformed(self._algorithm.inputs, row), down * len(under)):
                    builder.store(value, into.advance(element, position * self._v_pitch))
        if peaks is not None:
            are_kept = [self._is_kept(square, builder.integer(down * self._side + across)) for down, across in QUARTERS]
            is_unfit = peaks.are_whole()
            if not self._gemm.contraction.may_round:
                is_unfit |= peaks.are_far_apart(are_kept)
            builder.store(is_unfit.to(I8), self._verdict_at(v, number))

    def _weights_of(self, position: Value) -> Value:
        """Which of the transformed weights a position multiplies by."""
        span, count = self._algorithm.span, len(self._algorithm.weights)
        if span == count:
            return position
        return self._builder.min(position // span, count - 1) * count + self._builder.min(position % span, count - 1)

    def _multiply_frozen(self, whole: RhsBlock, count: Value) -> None:
        """Reads the transformed weights in the order in which they are packed."""
        gemm = self._gemm
        stored = RhsPanels(gemm.values, product_of_positions(gemm.contraction), replace(gemm.schedule, tc=1), self._u)
        with self._builder.loop(0, self._positions) as position, gemm.each_depth_block(whole) as block:
            own = replace(block, tap=self._weights_of(position), taps=1)
            panel = stored.as_stored(own)

            def line(k: Value) -> list[Value]:
                stored.prefetch_line(panel, self._builder.integer(0), k, BYTES_AHEAD_IN_CACHE)
                return stored.line(panel, self._builder.integer(0), k)

            self._multiply_position(
                block, position, count, line, lambda tiles, steps: stored.prefetch_stream(own, tiles, steps).prefetch
            )

    def _multiply_in_scratch(self, block: RhsBlock, panel: MicroPanel, count: Value) -> None:
        builder = self._builder
        gemm = self._gemm
        with builder.loop(0, block.depth * self._tile.nr, self._tile.vector.lanes) as at:
            for number, value in enumerate(both_ways(self._algorithm.weights, self._window(panel, at))):
                builder.store(value, self._u.advance(self._element, at + number * self._u_pitch))
        with builder.loop(0, self._positions) as position:
            start = self._u.advance(self._element, self._weights_of(position) * self._u_pitch)
            weights = MicroPanel(start, block.depth, gemm.sum_dtype, self._tile.nr)
            line = functools.partial(gemm.b.line, weights, builder.integer(0))
            prefetcher = functools.partial(self._prefetcher, block, position, self._positions)
            self._multiply_position(block, position, count, line, prefetcher)

    def _window(self, panel: MicroPanel, at: Value) -> list[list[Value]]:
        """A vector of weights at each of the 3 x 3 taps."""
        taps = [self._gemm.b.vector(panel, self._builder.integer(tap), at) for tap in range(_TAPS)]
        return [taps[:3], taps[3:6], taps[6:]]

    def _tiles(self, count: Value) -> tuple[Value, int]:
        """How many tiles so many squares make, and how many to expect."""
        mr = self._tile.mr
        return (count + (mr - 1)) // mr, -(-min(typical(self.squares), self._gemm.schedule.mc) // mr)

    def _rows_of_v(
        self, block: RhsBlock, position: Value | int, first: Value, count: Value, height: int
    ) -> list[Value]:
        squares = (self._builder.min(first + at, count - 1) for at in range(height))
        return [self._v_at(self._gemm.prepared_rows, block.k, position, each) for each in squares]

    def _multiply_position(
        self, block: RhsBlock, position: Value, count: Value, line: Callable[[Value], list[Value]], ahead: _Prefetcher
    ) -> None:
        builder = self._builder
        gemm = self._gemm
        tile = self._tile
        tiles, typical_tiles = self._tiles(count)
        steps = family_of(builder.target).unrolled_steps
        with builder.loop(0, tiles) as number:
            first = number * tile.mr
            prefetch = ahead(TileCount(number, tiles, typical_tiles), steps)

            def micro_kernel(height: int) -> None:
                rows = self._rows_of_v(block, position, first, count, height)
                sums = zeros(builder, tile.vector, height, tile.vectors)
                unrolling = Unrolling(steps, gemm.has_whole_iterations, prefetch)
                outer_products(builder, tile.kernel, sums, rows, 1, block.depth, line, unrolling)
                gemm.store_sums(block, sums, self._m_at(position, first))

            gemm.each_height(count - first, tile.mr, micro_kernel, self.squares)

    def _multiply_in_registers(self, block: RhsBlock, panel: MicroPanel, count: Value) -> None:
        """Takes one vector of columns and one row of positions at a time, whose weights are used as they are made."""
        builder = self._builder
        tile = self._tile
        span = self._algorithm.span
        tiles, typical_tiles = self._tiles(count)
        with builder.loop(0, tile.vectors) as vector, builder.loop(0, tiles) as number:
            first = number * tile.mr
            column = vector * tile.vector.lanes
            for down, factors in enumerate(self._algorithm.weights):
                counted = TileCount(number, tiles, typical_tiles)
                prefetch = self._prefetcher(block, vector * span + down, tile.vectors * span, counted, 1)
                rows = self._rows_of_v(block, down * span, first, count, tile.mr)
                sums = zeros(builder, tile.vector, span, tile.mr)
                with builder.loop(0, block.depth) as k:
                    prefetch(k)
                    window = self._window(panel, k * tile.nr + column)
                    halfway = [combination(factors, each) for each in zip(*window, strict=True)]
                    for across, weights in enumerate(transformed(self._algorithm.weights, halfway)):
                        self._add_terms(sums[across], rows, k + across * self._v_pitch, weights)
                for position, totals in enumerate(sums, down * span):
                    place = self._m_at(position, first).advance(self._element, column)
                    self._gemm.store_sums(block, [[each] for each in totals], place)

    def _add_terms(self, sums: list[Variable], rows: list[Value], offset: Value, weights: Value) -> None:
        for total, row in zip(sums, rows, strict=True):
            factor = self._builder.load(self._element, row.advance(self._element, offset))
            total.value = self._builder.fma(factor, weights, total.value)

    def _prefetcher(
        self, block: RhsBlock, number: Value, passes: int, tiles: TileCount, steps: int
    ) -> Callable[[Value], None]:
        """Asks for the weights that come next, a little at each k. The tiles of so many `passes` share that."""
        b = self._gemm.b
        if b.is_frozen_in_one_piece:
            # V and M need the L2 cache, so no more than the next KC is fetched, a tap after another.
            passes = max(passes // _TAPS, 1)
            tap = self._builder.min(number // passes, _TAPS - 1)
            of_tap = TileCount(
                number % passes * tiles.total + tiles.number, tiles.total * passes, tiles.typical * passes
            )
            return b.prefetch_next_depth(replace(block, tap=tap, taps=1), of_tap, steps).prefetch
        of_all = TileCount(number * tiles.total + tiles.number, tiles.total * passes, tiles.typical * passes)
        stream = b.prefetch_stream(block, of_all, steps * _TAPS)
        return lambda k: stream.prefetch(k * _TAPS)

    def _transform_products(self, square: Value, number: Value, width: Value) -> Value:
        """Makes Y of M, and returns whether it must be summed directly. Columns beyond `width` hold anything."""
        builder = self._builder
        element = self._element
        vector = self._tile.vector
        span = self._algorithm.span
        are_kept = [self._is_kept(square, builder.integer(at)) for at in range(self._side**2)]
        not_finite = builder.variable(builder.constant(BOOL.times(vector.lanes), False))
        small = builder.variable(builder.constant(I32.times(vector.lanes), 0))
        with builder.loop(0, self._tile.nr, vector.lanes) as at:
            places = [self._m_at(position, number).advance(element, at) for position in range(self._positions)]
            m = [builder.load(vector, each) for each in places]
            y = [*both_ways(self._algorithm.products, [m[row : row + span] for row in range(0, len(m), span)])]
            for value, place in zip(y, places, strict=False):
                builder.store(value, place)
            is_present = builder.first_lanes(width - at, vector.lanes)
            not_finite.value |= (in_pairs(Value.__add__, y) * 0).ne(0) & is_present
            if not self._algorithm.is_local:
                small.value += builder.select(is_present, count_of_small(y, y, are_kept), 0)
        if self._algorithm.is_local:
            return builder.any(not_finite.value)
        one_in = SMALL_ONE_IN if self._tests_pixels else SMALL_ONE_IN_UNTESTED
        has_wide_range = builder.fold(small.value, Value.__add__) * one_in > width.to(I32) * self._side**2
        return builder.any(not_finite.value) | has_wide_range

    def _pixel_of(self, position: Value) -> tuple[Value, Value]:
        """How far down and across a square its result at this position lies."""
        return position >> self._side.bit_length() - 1, position & self._side - 1

    def _is_kept(self, square: Value, position: Value) -> Value:
        """Whether a result of a square lies in the image."""
        is_kept = self._builder.constant(BOOL, True)
        _, *corner = self._corner(square)
        sides = self._gemm.contraction.row_sizes[1:]
        for start, offset, side in zip(corner, self._pixel_of(position), sides, strict=True):
            if not arith.is_multiple(side, self._side):
                is_kept &= start + offset < self._gemm.values.index(side)
        return is_kept

    def _sum_directly(self, block: RhsBlock, panel: MicroPanel, square: Value, number: Value) -> None:
        builder = self._builder
        gemm = self._gemm
        tile = self._tile
        pixel = self._input_reader(block.batch, square)
        with builder.loop(0, self._side**2, _PIXELS_AT_ONCE) as first:
            pixels = [self._pixel_of(first + at) for at in range(_PIXELS_AT_ONCE)]
            pixels = [(down * self._algorithm.stride, across * self._algorithm.stride) for down, across in pixels]
            sums = zeros(builder, tile.vector, _PIXELS_AT_ONCE, tile.vectors)
            with builder.loop(0, block.taps) as tap:
                starts = (pixel(tap // 3 + down, tap % 3 + across) for down, across in pixels)
                rows = [each.advance(self._element, block.k) for each in starts]
                line = functools.partial(gemm.b.line, panel, tap)
                outer_products(builder, tile.kernel, sums, rows, 1, block.depth, line)
            for at, row in enumerate(sums):
                gemm.store_sums(block, [row], self._m_at(first + at, number))

    def _finish(self, whole: RhsBlock, square: Value, number: Value) -> None:
        builder = self._builder
        gemm = self._gemm
        image, top, left = self._corner(square)
        height, width = map(gemm.values.index, gemm.contraction.row_sizes[1:])
        with builder.loop(0, self._side**2) as position:
            down, across = self._pixel_of(position)
            with builder.when(self._is_kept(square, position)):
                row = (image * height + top + down) * width + left + across
                gemm.epilogue(whole, row, row + 1, self._m_at(position, number))
