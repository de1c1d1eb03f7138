"""A 3 x 3 convolution by squares of results: 2 x 2 from 16 products in place of 36, or 4 x 4 from 36 in place of 144.

    V = B' d B    of the pixels d under a square
    U = G g G'    of the 3 x 3 weights g
    M = V @ U     over the channels, at each of the 16 or 36 positions
    Y = A' M A    the results

All of these live in a thread's scratch. Weights are transformed as they are used, so they are stored and packed just as
for the direct form, and are no larger.

The differences would turn an infinity into NaN. A square with a result that is not finite is therefore summed again
directly, which gives eager's special values. So is a square of 4 x 4 in which some results dwarf many others.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.inner_loops import Unrolling, outer_products, zeros
from fusewright.cpu.gemm.prepared_rows import RowRun
from fusewright.cpu.gemm.rhs_panels import MicroPanel, RhsBlock, TileCount
from fusewright.cpu.gemm.schedule import winograd_positions
from fusewright.cpu.winograd.transforms import ALGORITHMS, both_ways
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, hint, product, typical
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import BOOL, I8, I32, U32, Value

_TAPS = 9
# The direct sum takes a square's pixels as tiles of this many rows.
_PIXELS_AT_ONCE = 4
# A result this many times smaller than the largest of its square has about TF32's error. Chance makes one in 150 so.
_WIDEST_RANGE = 256
_SMALL_ONE_IN = 10


class Winograd:
    """Emits the tasks of such a convolution.

    Scratch holds `V[KC block][position][square][k]`, `U[position][k][NR]` and `M[position][square][NR]`.
    Y takes the place of M's first positions.
    """

    def __init__(self, gemm: GemmFrame) -> None:
        self._gemm = gemm
        self._builder = gemm.builder
        self._tile = gemm.tile
        self._element = gemm.element
        self._side = gemm.schedule.square
        self._algorithm = ALGORITHMS[self._side]
        self._positions = winograd_positions(self._side)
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
        v = gemm.reserve(-(-hint(gemm.contraction.depth) // kc) * self._positions * self._v_pitch)
        self._u = gemm.reserve(self._positions * self._u_pitch)
        self._m = gemm.reserve(self._positions * self._m_pitch)
        self._needs_direct_sum = gemm.reserve(most)  # a byte for each square
        gemm.prepare_rows(
            v, lambda room, square: room.advance(gemm.element, square * self._square_pitch), self._prepare
        )

    def multiply(self, whole: RhsBlock, first: Value, stop: Value) -> None:
        """One task: the squares from `first` to `stop`, for one micro-panel's columns."""
        builder = self._builder
        gemm = self._gemm
        with gemm.each_depth_block(whole) as block:
            self._transform_weights(block, gemm.b.widened(block))
            self._multiply_positions(block, stop - first)
        any_unfit = builder.variable(builder.constant(BOOL, False))
        with builder.loop(0, stop - first) as number:
            is_unfit = self._transform_products(first + number, number, whole.width)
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
        zero = builder.integer(0)
        start = gemm.a(batch, zero, zero).advance(self._element, image * index(a.strides[1]))

        def inside(dim: int, at: Value) -> Value:
            return at if arith.is_multiple(a.sizes[dim], self._side) else builder.min(at, index(a.sizes[dim] + 1))

        def pixel(down: Value | int, across: Value | int) -> Value:
            place = inside(2, top + down), inside(3, left + across)
            address = start.advance(self._element, place[0] * index(a.strides[2]) + place[1] * index(a.strides[3]))
            return address if gemm.zero_pixel is None else gemm.zero_pixel.unless_inside(address, place)

        return pixel

    def _v_at(self, v: Value, k: Value, position: Value | int, number: Value) -> Value:
        block_start = k // self._gemm.schedule.kc * (self._positions * self._v_pitch)
        return v.advance(self._element, block_start + position * self._v_pitch + number * self._square_pitch)

    def _m_at(self, position: Value | int, number: Value) -> Value:
        return self._m.advance(self._element, number * self._tile.nr + position * self._m_pitch)

    def _transform_inputs(self, batch: Value, square: Value, v: Value, number: Value) -> None:
        builder = self._builder
        element = self._element
        vector = self._tile.vector
        kc = self._gemm.schedule.kc
        pixel = self._input_reader(batch, square)
        depth = hint(self._gemm.contraction.depth)
        under = range(self._side + 2)
        pixels = [[pixel(down, across) for across in under] for down in under]
        with (
            builder.loop(0, depth, kc) as start,
            builder.loop(start, builder.min(start + kc, depth), vector.lanes) as k,
        ):
            mask = builder.first_lanes(depth - k, vector.lanes) if depth % vector.lanes else None
            d = [[builder.load(vector, each.advance(element, k), mask) for each in row] for row in pixels]
            into = self._v_at(v, start, 0, number).advance(element, k - start)
            for position, value in enumerate(both_ways(self._algorithm.of_inputs, d)):
                builder.store(value, into.advance(element, position * self._v_pitch))

    def _transform_weights(self, block: RhsBlock, panel: MicroPanel) -> None:
        builder = self._builder
        element = self._element
        tile = self._tile
        with builder.loop(0, block.depth * tile.nr, tile.vector.lanes) as at:
            taps = [self._gemm.b.vector(panel, builder.integer(tap), at) for tap in range(_TAPS)]
            for position, value in enumerate(both_ways(self._algorithm.of_weights, [taps[:3], taps[3:6], taps[6:]])):
                builder.store(value, self._u.advance(element, at + position * self._u_pitch))

    def _multiply_positions(self, block: RhsBlock, count: Value) -> None:
        builder = self._builder
        gemm = self._gemm
        element = self._element
        tile = self._tile
        tiles = (count + (tile.mr - 1)) // tile.mr
        steps = family_of(builder.target).unrolled_steps
        typical_tiles = -(-min(typical(self.squares), gemm.schedule.mc) // tile.mr)
        with builder.loop(0, self._positions) as position, builder.loop(0, tiles) as number:
            first = number * tile.mr
            start = self._u.advance(element, position * self._u_pitch)
            weights = MicroPanel(start, block.depth, gemm.sum_dtype, tile.nr)
            prefetch = self._prefetcher(block, position, TileCount(number, tiles, typical_tiles), steps)

            def micro_kernel(height: int) -> None:
                squares = (builder.min(first + at, count - 1) for at in range(height))
                rows = [self._v_at(gemm.prepared_rows, block.k, position, each) for each in squares]
                sums = zeros(builder, tile.vector, height, tile.vectors)
                line = functools.partial(gemm.b.line, weights, builder.integer(0))
                unrolling = Unrolling(steps if height == tile.mr else 1, gemm.has_whole_iterations, prefetch)
                outer_products(builder, tile.kernel, sums, rows, 1, block.depth, line, unrolling)
                gemm.store_sums(block, sums, self._m_at(position, first))

            gemm.each_height(count - first, tile.mr, micro_kernel, self.squares)

    def _prefetcher(self, block: RhsBlock, position: Value, tiles: TileCount, steps: int) -> Callable[[Value], None]:
        """Asks for one tile's share of the weights that come next, a little at each k."""
        b = self._gemm.b
        if b.is_frozen_in_one_piece:
            # V and M need the L2 cache, so no more than the next KC is fetched: a tap at each of the first positions.
            tap = self._builder.min(position, _TAPS - 1)
            return b.prefetch_next_depth(replace(block, tap=tap, taps=1), tiles, steps).prefetch
        of_all = TileCount(
            position * tiles.total + tiles.number, tiles.total * self._positions, tiles.typical * self._positions
        )
        stream = b.prefetch_stream(block, of_all, steps * _TAPS)
        return lambda k: stream.prefetch(k * _TAPS)

    def _transform_products(self, square: Value, number: Value, width: Value) -> Value:
        """Makes Y of M, and returns whether it must be summed directly. Columns beyond `width` hold anything."""
        builder = self._builder
        element = self._element
        vector = self._tile.vector
        span = self._side + 2
        are_kept = [self._is_kept(square, builder.integer(at)) for at in range(self._side**2)]
        not_finite = builder.variable(builder.constant(BOOL.times(vector.lanes), False))
        small = builder.variable(builder.constant(I32.times(vector.lanes), 0))
        with builder.loop(0, self._tile.nr, vector.lanes) as at:
            places = [self._m_at(position, number).advance(element, at) for position in range(self._positions)]
            m = [builder.load(vector, each) for each in places]
            y = both_ways(self._algorithm.of_products, [m[row : row + span] for row in range(0, len(m), span)])
            for value, place in zip(y, places, strict=False):
                builder.store(value, place)
            is_present = builder.first_lanes(width - at, vector.lanes)
            not_finite.value |= (_in_pairs(Value.__add__, y) * 0).ne(0) & is_present
            if not self._algorithm.is_local:
                small.value += builder.select(is_present, _count_of_small(y, are_kept), 0)
        if self._algorithm.is_local:
            return builder.any(not_finite.value)
        has_wide_range = builder.fold(small.value, Value.__add__) * _SMALL_ONE_IN > width.to(I32) * self._side**2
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


def _in_pairs(combine: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    """Combines a power of two of values as a tree, so that few steps wait for each other."""
    while len(values) > 1:
        values = list(map(combine, values[::2], values[1::2]))
    return values[0]


def _count_of_small(results: Sequence[Value], are_kept: Sequence[Value]) -> Value:
    """In each lane, how many of the results that are kept are too far below the largest to have their digits."""
    builder = results[0].builder
    magnitudes = [builder.intrinsic("fabs", each) for each in results]
    least = _in_pairs(builder.max, magnitudes) * (1 / _WIDEST_RANGE)
    are_small = (each < builder.select(is_kept, least, 0) for each, is_kept in zip(magnitudes, are_kept, strict=True))
    return _in_pairs(Value.__add__, [each.to(U32).to(I32) for each in are_small])
