"""Multiplies by micro-panels of B, one tile of C at a time."""

import functools
import itertools
from collections.abc import Callable
from contextlib import nullcontext

from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.inner_loops import SUMS_THAT_HIDE_LATENCY, Unrolling, outer_products, zeros
from fusewright.cpu.gemm.rhs_panels import BYTES_AHEAD_IN_CACHE, MicroPanel, RhsBlock, TileCount
from fusewright.cpu.int16.product import Int16Product
from fusewright.cpu.streams import bytes_ahead_of_each, streams_for
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import hint, typical
from fusewright.llvm.ssa import Value

_MOST_EVENED_ROWS = 128
_MOST_TERMS_FINISHED_IN_REGISTERS = 64
_LANES_THAT_OUTRUN_THE_CACHES = 64


def multiply_blocked(gemm: GemmFrame, int16: Int16Product | None, whole: RhsBlock, first: Value, stop: Value) -> None:
    """Emits a task. With `int16`, floats multiply only the tiles that it leaves."""
    builder = gemm.builder
    tile = gemm.tile
    # An example with the few rows of a thin product says nothing of the calls that come here.
    rows = gemm.contraction.rows
    typical_tiles = -(-max(hint(rows) if hint(rows) > gemm.schedule.thin_rows else typical(rows), 1) // tile.mr)
    lowest = _height_of_evened_tiles(gemm)
    with gemm.each_depth_block(whole) as block:
        panel = gemm.b.widened(block) if int16 is None else int16.fetch_panel(block)
        is_last = (block.k + block.depth).eq(whole.depth) & builder.integer(block.tap + block.taps).eq(whole.taps)
        tiles = (stop - first + (tile.mr - 1)) // tile.mr
        with builder.loop(0, tiles) as number:
            row = first + number * tile.mr
            end = builder.min(row + tile.mr, stop)
            if lowest is not None:
                is_uneven = (tiles > 1) & (stop - first - (tiles - 1) * tile.mr <= 2 * lowest - tile.mr)
                handed_on = builder.select(is_uneven, builder.integer(tile.mr - lowest), 0)
                row -= builder.select(number.eq(tiles - 1), handed_on, 0)
                end -= builder.select(number.eq(tiles - 2), handed_on, 0)
            # Sums that wait for another KC need a place of their own. Others all use the same hot one.
            sums = gemm.sums.advance(gemm.element, (row - first) * tile.nr) if gemm.splits_depth else gemm.sums
            with builder.when(is_last):
                gemm.prefetch_epilogue(block, row)
            count = TileCount(number, tiles, typical_tiles)
            with nullcontext() if int16 is None else builder.when(~int16.try_tile(block, end - row, sums, count)):
                floats = panel if isinstance(panel, MicroPanel) else panel()
                multiply = functools.partial(_micro_kernel, gemm, block, floats, (row, end), sums, count)
                gemm.each_height(
                    end - row,
                    tile.mr,
                    lambda height: gemm.each_width(block, functools.partial(multiply, height)),
                    middle=lowest,
                )
            with builder.when(end - row < tile.mr if _finishes_in_registers(gemm) else is_last):
                gemm.epilogue(block, row, end, sums)


def _finishes_in_registers(gemm: GemmFrame) -> bool:
    """Whether the sums are so short that passing a whole tile through scratch would take a good part of its time."""
    is_short = less_equal(gemm.contraction.terms, _MOST_TERMS_FINISHED_IN_REGISTERS)
    return is_short and not gemm.splits_depth and not gemm.schedule.is_int16 and gemm.has_small_epilogue


def _height_of_evened_tiles(gemm: GemmFrame) -> int | None:
    """The height at which the last two tiles share their rows, as 4 + 4 and not 6 + 2. A lower one is no quicker."""
    tile = gemm.tile
    rows = gemm.contraction.rows
    lowest = SUMS_THAT_HIDE_LATENCY // tile.vectors
    # Rounded rows are tested a tile at a time, so their tiles must not depend on where a thread's part ends.
    if gemm.packed_a is not None or gemm.schedule.is_int16 or not tile.mr / 2 < lowest < tile.mr:
        return None
    if not isinstance(rows, int):
        return lowest
    return lowest if tile.mr < rows < _MOST_EVENED_ROWS and 0 < rows % tile.mr <= 2 * lowest - tile.mr else None


def multiply_frozen_panels(gemm: GemmFrame, whole: RhsBlock, first: Value, stop: Value) -> None:
    """Emits a task of one tile of rows. Each weight is used once, so it is widened in registers as it is read."""
    only = TileCount(gemm.builder.integer(0), gemm.builder.integer(1))

    def multiply(panel: MicroPanel) -> None:
        gemm.each_height(
            stop - first,
            gemm.tile.mr,
            lambda height: _micro_kernel(
                gemm, block, panel, (first, stop), gemm.sums, only, height, gemm.tile.vectors, is_thin=True
            ),
        )

    with gemm.each_depth_block(whole) as block:
        gemm.b.in_place(block, multiply)
    gemm.epilogue(whole, first, stop, gemm.sums)


def _lhs_rows(
    gemm: GemmFrame, block: RhsBlock, rows: tuple[Value, Value], number: Value, height: int
) -> tuple[Callable[[Value], list[Value]], Value | int]:
    """For a tap, where each row of a tile has the block's first term; and how far on its next term is."""
    first, stop = rows
    if gemm.packed_a is not None:
        packed = gemm.packed_a.starts(gemm.prepared_rows, number, block.k, height)
        return lambda _: packed, gemm.tile.mr
    own = [gemm.builder.min(first + at, stop - 1) for at in range(height)]
    return gemm.rows_of_a(block, own), gemm.values.extent(gemm.contraction.lhs.strides[-1])


def _micro_kernel(
    gemm: GemmFrame,
    block: RhsBlock,
    panel: MicroPanel,
    rows: tuple[Value, Value],
    out: Value,
    count: TileCount,
    height: int,
    vectors: int,
    *,
    is_thin: bool = False,
) -> None:
    """`out (+)= A[rows, KC] @ panel` for `height` rows, while what comes next of B is prefetched."""
    builder = gemm.builder
    contraction = gemm.contraction
    tile = gemm.tile
    rows_at, step = _lhs_rows(gemm, block, rows, count.number, height)
    sums = zeros(builder, tile.vector, height, vectors)

    # One tile alone passes once over adjacent memory. Several share the prefetching of the next micro-panel.
    is_one_pass = count.typical == 1 and contraction.packed is not None
    is_usual = height == tile.mr or (count.typical == 2 and height == _height_of_evened_tiles(gemm))
    steps = family_of(builder.target).unrolled_steps if is_usual and count.typical > 1 else 1
    # A very small tile has too few sums, so it makes each in several parts. A wide one keeps up with the caches as it
    # is, and so rounds one row as it would among others.
    is_slow = is_thin and vectors * tile.vector.lanes < _LANES_THAT_OUTRUN_THE_CACHES
    parts = next(
        each for each in (4, 2, 1) if each == 1 or (is_slow and each * height * vectors <= SUMS_THAT_HIDE_LATENCY)
    )
    other_sums = [zeros(builder, tile.vector, height, vectors) for _ in range(parts - 1)]
    steps = max(steps, parts)
    next_panel = None if is_one_pass else gemm.b.prefetch_stream(block, count, steps)
    streams = streams_for(builder.target, gemm.schedule.kc * tile.nr * panel.dtype.itemsize) if is_one_pass else 1
    bytes_ahead = bytes_ahead_of_each(streams) if is_one_pass else BYTES_AHEAD_IN_CACHE

    depth = block.depth if gemm.schedule.kc != contraction.depth else gemm.schedule.kc
    with builder.loop(0, block.taps) as tap:

        def prefetch(k: Value) -> None:
            if next_panel is not None:
                next_panel.prefetch(tap * block.depth + k)

        def line_of_b(k: Value) -> list[Value]:
            if is_one_pass or gemm.b.outgrows_l1:
                gemm.b.prefetch_line(panel, tap, k, bytes_ahead)
            return gemm.b.line(panel, tap, k)[:vectors]

        unrolling = Unrolling(steps, gemm.has_whole_iterations and not other_sums, prefetch, other_sums, streams)
        outer_products(builder, tile.kernel, sums, rows_at(tap + block.tap), step, depth, line_of_b, unrolling)

    for others in other_sums:
        for total, other in zip(itertools.chain(*sums), itertools.chain(*others), strict=True):
            total.value = total.value + other.value
    if is_thin or height < tile.mr or not _finishes_in_registers(gemm):
        gemm.store_sums(block, sums, out)
        return
    first, stop = rows
    with builder.when(stop - first < tile.mr, rarely=True):
        gemm.store_sums(block, sums, out)
    with builder.when((stop - first).eq(tile.mr)):
        gemm.epilogue_in_registers(block, first, sums)
