"""A 3 x 3 convolution by Winograd's F(2x2, 3x3), which makes a square of four pixels from 16 products instead of 36.

    V = B' d B    of the 4 x 4 pixels d under a square          B' d = (d0 - d2, d1 + d2, d2 - d1, d1 - d3)
    U = G g G'    of the 3 x 3 weights g                        G g  = (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
    M = V @ U     over the channels, at each of 16 positions
    Y = A' M A    the 2 x 2 results                             A' m = (m0 + m1 + m2, m1 - m2 - m3)

All of these live in a thread's scratch. Weights are transformed as they are used, so they are stored and packed just as
for the direct form, and are no larger.

The differences would turn an infinity into NaN. A square with a result that is not finite is therefore summed again
directly, which gives eager's special values.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.inner_loops import Unrolling, outer_products, zeros
from fusewright.cpu.gemm.prepared_rows import RowRun
from fusewright.cpu.gemm.rhs_panels import MicroPanel, RhsBlock, TileCount
from fusewright.cpu.gemm.schedule import WINOGRAD_POSITIONS
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, hint, product, typical
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import BOOL, I8, Value

_TAPS = 9
_PIXELS = list(itertools.product(range(2), repeat=2))


def _of_inputs(d: Sequence[Value]) -> list[Value]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _of_weights(g: Sequence[Value]) -> list[Value]:
    fma = g[0].builder.fma
    ends = (g[0] + g[2]) * 0.5
    return [g[0], fma(g[1], 0.5, ends), fma(g[1], -0.5, ends), g[2]]


def _of_products(m: Sequence[Value]) -> list[Value]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _both_ways(transform: Callable[[Sequence[Value]], list[Value]], rows: list[list[Value]]) -> list[Value]:
    """Transforms down the columns and then along the rows. The result is flattened row by row."""
    columns = [transform(column) for column in zip(*rows, strict=True)]
    return [each for row in zip(*columns, strict=True) for each in transform(row)]


class Winograd:
    """Emits the tasks of such a convolution.

    Scratch holds `V[KC block][position][square][k]`, `U[position][k][NR]` and `M[position][square][NR]`.
    Y takes the place of M's first four positions.
    """

    def __init__(self, gemm: GemmFrame) -> None:
        self._gemm = gemm
        self._builder = gemm.builder
        self._tile = gemm.tile
        self._element = gemm.element
        images, *sides = gemm.contraction.row_sizes
        self._grid = (images, *(arith.ceil_div(side, 2) for side in sides))
        self.squares = product(self._grid)
        most = hint(arith.round_up(gemm.schedule.mc, gemm.tile.mr))
        kc = gemm.schedule.kc
        nr = gemm.tile.nr
        self._square_pitch = hint(arith.round_up(kc, gemm.tile.vector.lanes))
        # A spare cache line keeps the sixteen positions out of each other's sets.
        spare = CACHE_LINE * 8 // gemm.element.bits
        self._v_pitch = most * self._square_pitch + spare
        self._u_pitch = kc * nr + spare
        self._m_pitch = most * nr + spare
        v = gemm.reserve(-(-hint(gemm.contraction.depth) // kc) * WINOGRAD_POSITIONS * self._v_pitch)
        self._u = gemm.reserve(WINOGRAD_POSITIONS * self._u_pitch)
        self._m = gemm.reserve(WINOGRAD_POSITIONS * self._m_pitch)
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
        any_not_finite = builder.variable(builder.constant(BOOL, False))
        with builder.loop(0, stop - first) as number:
            is_not_finite = self._transform_products(number, whole.width)
            builder.store(is_not_finite.to(I8), self._needs_direct_sum.advance(I8, number))
            any_not_finite.value = any_not_finite.value | is_not_finite
        with builder.when(any_not_finite.value, rarely=True), gemm.each_depth_block(whole) as block:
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
        return image, down * 2, across * 2

    def _input_reader(self, batch: Value, square: Value) -> Callable[[Value | int, Value | int], Value]:
        """Gives the address of a pixel under a square. Of an odd side, the last is repeated for results not kept."""
        gemm = self._gemm
        builder = self._builder
        a = self._gemm.contraction.lhs
        image, top, left = self._corner(square)
        index = gemm.values.index
        zero = builder.integer(0)
        start = gemm.a(batch, zero, zero).advance(self._element, image * index(a.strides[1]))

        def inside(dim: int, at: Value) -> Value:
            return at if arith.is_multiple(a.sizes[dim], 2) else builder.min(at, index(a.sizes[dim] + 1))

        def pixel(down: Value | int, across: Value | int) -> Value:
            place = inside(2, top + down), inside(3, left + across)
            address = start.advance(self._element, place[0] * index(a.strides[2]) + place[1] * index(a.strides[3]))
            return address if gemm.zero_pixel is None else gemm.zero_pixel.unless_inside(address, place)

        return pixel

    def _v_at(self, v: Value, k: Value, position: Value | int, number: Value) -> Value:
        block_start = k // self._gemm.schedule.kc * (WINOGRAD_POSITIONS * self._v_pitch)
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
        pixels = [[pixel(down, across) for across in range(4)] for down in range(4)]
        with (
            builder.loop(0, depth, kc) as start,
            builder.loop(start, builder.min(start + kc, depth), vector.lanes) as k,
        ):
            mask = builder.first_lanes(depth - k, vector.lanes) if depth % vector.lanes else None
            d = [[builder.load(vector, each.advance(element, k), mask) for each in row] for row in pixels]
            into = self._v_at(v, start, 0, number).advance(element, k - start)
            for position, value in enumerate(_both_ways(_of_inputs, d)):
                builder.store(value, into.advance(element, position * self._v_pitch))

    def _transform_weights(self, block: RhsBlock, panel: MicroPanel) -> None:
        builder = self._builder
        element = self._element
        tile = self._tile
        with builder.loop(0, block.depth * tile.nr, tile.vector.lanes) as at:
            taps = [self._gemm.b.vector(panel, builder.integer(tap), at) for tap in range(_TAPS)]
            for position, value in enumerate(_both_ways(_of_weights, [taps[:3], taps[3:6], taps[6:]])):
                builder.store(value, self._u.advance(element, at + position * self._u_pitch))

    def _multiply_positions(self, block: RhsBlock, count: Value) -> None:
        builder = self._builder
        gemm = self._gemm
        element = self._element
        tile = self._tile
        tiles = (count + (tile.mr - 1)) // tile.mr
        steps = family_of(builder.target).unrolled_steps
        typical_tiles = -(-min(typical(self.squares), gemm.schedule.mc) // tile.mr)
        with builder.loop(0, WINOGRAD_POSITIONS) as position, builder.loop(0, tiles) as number:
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
            position * tiles.total + tiles.number, tiles.total * WINOGRAD_POSITIONS, tiles.typical * WINOGRAD_POSITIONS
        )
        stream = b.prefetch_stream(block, of_all, steps * _TAPS)
        return lambda k: stream.prefetch(k * _TAPS)

    def _transform_products(self, number: Value, width: Value) -> Value:
        """Makes Y of M, and returns whether any result is not finite. Columns beyond `width` hold anything."""
        builder = self._builder
        element = self._element
        vector = self._tile.vector
        not_finite = builder.variable(builder.constant(BOOL.times(vector.lanes), False))
        with builder.loop(0, self._tile.nr, vector.lanes) as at:
            places = [self._m_at(position, number).advance(element, at) for position in range(WINOGRAD_POSITIONS)]
            m = [
                [builder.load(vector, each) for each in places[row : row + 4]]
                for row in range(0, WINOGRAD_POSITIONS, 4)
            ]
            y = _both_ways(_of_products, m)
            for value, place in zip(y, places, strict=False):
                builder.store(value, place)
            is_not_finite = (((y[0] + y[1]) + (y[2] + y[3])) * 0).ne(0)
            not_finite.value = not_finite.value | (is_not_finite & builder.first_lanes(width - at, vector.lanes))
        return builder.any(not_finite.value)

    def _sum_directly(self, block: RhsBlock, panel: MicroPanel, square: Value, number: Value) -> None:
        builder = self._builder
        gemm = self._gemm
        tile = self._tile
        pixel = self._input_reader(block.batch, square)
        sums = zeros(builder, tile.vector, len(_PIXELS), tile.vectors)
        with builder.loop(0, block.taps) as tap:
            rows = [
                pixel(tap // 3 + down, tap % 3 + across).advance(self._element, block.k) for down, across in _PIXELS
            ]
            outer_products(builder, tile.kernel, sums, rows, 1, block.depth, functools.partial(gemm.b.line, panel, tap))
        for position, row in enumerate(sums):
            gemm.store_sums(block, [row], self._m_at(position, number))

    def _finish(self, whole: RhsBlock, square: Value, number: Value) -> None:
        builder = self._builder
        gemm = self._gemm
        image, top, left = self._corner(square)
        height, width = map(gemm.values.index, gemm.contraction.row_sizes[1:])
        with builder.loop(0, len(_PIXELS)) as position:
            down, across = top + (position >> 1), left + (position & 1)
            with builder.when((down < height) & (across < width)):
                row = (image * height + down) * width + across
                gemm.epilogue(whole, row, row + 1, self._m_at(position, number))
