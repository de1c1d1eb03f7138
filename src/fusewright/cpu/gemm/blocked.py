"""Multiplies by micro-panels of B, one tile of C at a time."""

import functools

from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.inner_loops import outer_products, zeros
from fusewright.cpu.gemm.rhs_panels import MicroPanel, RhsBlock, TileCount
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, hint, product, typical
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import Value

# With this many tiles to a micro-panel, each one's share of the next is a few lines, fetched ahead of its inner loop.
_FEWEST_TILES_TO_PREFETCH_AT_ONCE = 24
# Only a tile of this many accumulators leaves the CPU spare slots to work out where the next tile's rows lie.
_FEWEST_ACCUMULATORS_TO_PREFETCH_A = 24


def multiply_blocked(gemm: GemmFrame, whole: RhsBlock, first: Value, stop: Value) -> None:
    builder, tile = gemm.builder, gemm.tile
    # An example with the few rows of a thin product says nothing of the calls that come here.
    rows = gemm.contraction.rows
    typical_tiles = -(-max(hint(rows) if hint(rows) > gemm.schedule.thin_rows else typical(rows), 1) // tile.mr)
    if gemm.packed_a is not None:
        gemm.packed_a.pack(gemm.a(whole.batch, first, builder.integer(0)), first, stop)
    with gemm.each_depth_block(whole) as block:
        panel = gemm.b.widened(block)
        is_last = (block.k + block.depth).eq(whole.depth) & builder.integer(block.tap + block.taps).eq(whole.taps)
        tiles = (stop - first + (tile.mr - 1)) // tile.mr
        with builder.loop(0, tiles) as number:
            row = first + number * tile.mr
            # Sums that wait for another KC need a place of their own. Others all use the same hot one.
            sums = gemm.sums.advance(gemm.element, (row - first) * tile.nr) if gemm.splits_depth else gemm.sums
            with builder.when(is_last):
                gemm.prefetch_epilogue(block, row)
            multiply = functools.partial(
                _micro_kernel, gemm, block, panel, (row, stop), sums, TileCount(number, tiles, typical_tiles)
            )
            gemm.each_height(
                stop - row, tile.mr, lambda height: gemm.each_width(block, functools.partial(multiply, height))
            )
            with builder.when(is_last):
                gemm.epilogue(block, row, builder.min(row + tile.mr, stop), sums)


def multiply_frozen_panels(gemm: GemmFrame, whole: RhsBlock, first: Value, stop: Value) -> None:
    """For one tile of rows. Each weight is used once, so it is widened in registers straight from memory."""
    only = TileCount(gemm.builder.integer(0), gemm.builder.integer(1))

    def multiply(panel: MicroPanel) -> None:
        gemm.each_height(
            stop - first,
            gemm.tile.mr,
            lambda height: _micro_kernel(gemm, block, panel, (first, stop), gemm.sums, only, height, gemm.tile.vectors),
        )

    with gemm.each_depth_block(whole) as block:
        gemm.b.in_place(block, multiply)
    gemm.epilogue(whole, first, stop, gemm.sums)


def _micro_kernel(
    gemm: GemmFrame,
    block: RhsBlock,
    panel: MicroPanel,
    rows: tuple[Value, Value],
    out: Value,
    count: TileCount,
    height: int,
    vectors: int,
) -> None:
    """`out (+)= A[rows, KC] @ panel` for `height` rows, while what the next tile and micro-panel need is prefetched."""
    builder, values, contraction, tile, (first, stop) = gemm.builder, gemm.values, gemm.contraction, gemm.tile, rows
    if gemm.packed_a is None:
        starts = [gemm.a(block.batch, builder.min(first + at, stop - 1), block.k) for at in range(height)]
        step = values.extent(contraction.lhs.strides[-1])
    else:
        starts, step = gemm.packed_a.starts(count.number, block.k, height), tile.mr
    sums = zeros(builder, tile.vector, height, vectors)

    # The tiles of a task share the prefetching of the next micro-panel.
    typical_tiles = count.typical
    line_bytes = tile.nr * (panel.dtype if typical_tiles == 1 else contraction.rhs.dtype).itemsize
    prefetches_per_k = -(-line_bytes // (CACHE_LINE * typical_tiles))
    next_panel = gemm.b.prefetch_stream(block, count, prefetches_per_k)
    if typical_tiles >= _FEWEST_TILES_TO_PREFETCH_AT_ONCE:
        gemm.b.prefetch_share(block, count)
        prefetches_per_k = 0
    if typical_tiles == 1 and contraction.packed is not None:
        prefetches_per_k = 0  # one pass over adjacent memory, which the hardware follows best by itself
    next_rows = gemm.a(block.batch, first + tile.mr, block.k)
    row_stride = values.index(contraction.lhs.strides[len(contraction.row_sizes)])
    is_a_matrix_in_place = not (contraction.tap_sizes or gemm.schedule.packs_a)
    has_spare_slots = tile.mr * tile.vectors >= _FEWEST_ACCUMULATORS_TO_PREFETCH_A
    prefetches_a = typical_tiles > 1 and is_a_matrix_in_place and has_spare_slots

    depth = block.depth if gemm.schedule.kc != contraction.depth else gemm.schedule.kc
    tap_axis = Var(product(contraction.tap_sizes))
    tap_strides = contraction.lhs.strides[1 + len(contraction.row_sizes) : -1]
    with builder.loop(0, block.taps) as tap, values.at({tap_axis: tap + block.tap}):
        tap_offset = values.index(arith.dot(arith.unflatten(tap_axis, contraction.tap_sizes), tap_strides))

        def line_of_b(k: Value) -> list[Value]:
            for number in range(prefetches_per_k):
                next_panel.prefetch(tap * block.depth + k, number)
            if prefetches_a:  # one row after another, each once in 8 steps
                builder.prefetch(next_rows.advance(gemm.element, (k & 7) * row_stride + k))
            return gemm.b.line(panel, tap, k)[:vectors]

        rows_of_a = [start.advance(gemm.element, tap_offset) for start in starts]
        outer_products(builder, tile.kernel, sums, rows_of_a, step, depth, line_of_b)

    gemm.store_sums(block, sums, out)
