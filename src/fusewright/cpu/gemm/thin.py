"""Products of a few rows with a live B. They are bound by memory, so B is read once, in place, in its own order."""

from dataclasses import replace

from fusewright.cpu import dtypes
from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.inner_loops import VectorSource, dot_products, outer_products, zeros
from fusewright.cpu.gemm.rhs_panels import RhsBlock
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import hint
from fusewright.llvm.ssa import Value

# So many rows of B are streamed at once, which the hardware's prefetcher can follow.
_AXPY_STREAMS = 8
_DOT_STREAMS = 4
_PREFETCH_DISTANCE_BYTES = 4096


def multiply_by_axpy(gemm: GemmFrame, block: RhsBlock, first: Value, stop: Value) -> None:
    """`C[row, :] += A[row, k] * B[k, :]`, for a few values of k at a time."""
    builder, tile, b = gemm.builder, gemm.tile, gemm.contraction.rhs
    stored, wide = dtypes.memory_type(b.dtype), gemm.element.times(tile.nr)
    a_step, b_step = gemm.values.extent(gemm.contraction.lhs.strides[-1]), gemm.values.index(b.strides[-1])
    is_even = arith.is_multiple(gemm.contraction.columns, tile.nr)

    def multiply(height: int) -> None:
        with builder.loop(0, block.depth, _AXPY_STREAMS) as k, builder.loop(0, block.width, tile.nr) as column:
            rows = [gemm.a(block.batch, builder.min(first + at, stop - 1), k) for at in range(height)]
            start = gemm.b.source(block.batch, block.column + column, k)
            mask = None if is_even else builder.first_lanes(block.width - column, tile.nr)

            def line(at: Value) -> list[Value]:
                raw = builder.load(stored.times(tile.nr), start.advance(stored, at * b_step), mask)
                return [dtypes.widened(raw, b.dtype, gemm.element)]

            sums = zeros(builder, wide, height, 1)
            outer_products(builder, tile.kernel, sums, rows, a_step, builder.min(block.depth - k, _AXPY_STREAMS), line)
            for at, (total,) in enumerate(sums):
                place = gemm.sums.advance(gemm.element, column * tile.mr + at * tile.nr)
                builder.store(total.value + builder.select(k > 0, builder.load(wide, place), 0), place)

    gemm.each_height(stop - first, tile.mr, multiply)
    with builder.loop(0, block.width, tile.nr) as column:
        panel = replace(block, column=block.column + column, width=builder.min(block.width - column, tile.nr))
        gemm.epilogue(panel, first, stop, gemm.sums.advance(gemm.element, column * tile.mr))


def multiply_by_dots(gemm: GemmFrame, block: RhsBlock, first: Value, stop: Value) -> None:
    """`C[row, column] = A[row, :] . B[:, column]`, for a few rows and columns at a time.

    The columns are cut into equal stretches, and one is taken from each, so each stream walks far through memory:

        columns:  | 0 1 2 3 | 4 5 6 7 | 8 9 10 11 | 12 13 14 15 |        first 0, 4, 8 and 12, then 1, 5, 9 and 13
    """
    builder, contraction, tile = gemm.builder, gemm.contraction, gemm.tile
    b, tallest, zero = contraction.rhs, builder.target.registers // 16 + 2, builder.integer(0)
    stored, streams = dtypes.memory_type(b.dtype), min(_DOT_STREAMS, tile.nr)
    column_bytes = gemm.values.index(b.strides[1] * b.dtype.itemsize)

    def row_reader(start: Value) -> VectorSource:
        return lambda k, mask: builder.load(tile.vector, start.advance(gemm.element, k), mask)

    def column_reader(start: Value, prefetch_offset: Value | None) -> VectorSource:
        def read(k: Value, mask: Value | None) -> Value:
            place = start.advance(stored, k)
            if prefetch_offset is not None:
                builder.prefetch(place, prefetch_offset, level=2)
            return dtypes.widened(builder.load(stored.times(tile.vector.lanes), place, mask), b.dtype, gemm.element)

        return read

    stretch = (block.width + (streams - 1)) // streams
    with builder.loop(0, stretch) as column, builder.loop(first, stop, tallest) as row:
        offsets = [builder.min(column + stretch * at, block.width - 1) for at in range(streams)]
        # Each group of rows passes over the same columns, and prefetches for only some of the streams.
        typical_groups = max(-(-hint(contraction.rows) // tallest), 1)
        prefetched_streams = -(-streams // typical_groups)
        first_prefetched = builder.min((row - first) // tallest * prefetched_streams, streams - prefetched_streams)
        columns_ahead = (_PREFETCH_DISTANCE_BYTES + column_bytes - 1) // builder.max(column_bytes, 1)
        # Past the end of its stretch, a stream goes on in the same stretch of the next task.
        to_next_task = builder.select(column + columns_ahead < stretch, zero, tile.nr - stretch)
        prefetched_column = first_prefetched * stretch + columns_ahead + to_next_task
        prefetch_offset = column_bytes * prefetched_column
        columns = [
            column_reader(
                gemm.b.source(block.batch, block.column + at, zero),
                prefetch_offset if stream < prefetched_streams else None,
            )
            for stream, at in enumerate(offsets)
        ]

        def multiply(height: int) -> None:
            rows = [row_reader(gemm.a(block.batch, builder.min(row + at, stop - 1), zero)) for at in range(height)]
            depth = gemm.values.extent(contraction.depth)
            for at, sums in enumerate(dot_products(builder, tile.kernel, tile.vector, rows, columns, depth)):
                line = gemm.sums.advance(gemm.element, (row - first + at) * tile.nr)
                for lane, offset in enumerate(offsets):
                    builder.store(sums.lane(lane), line.advance(gemm.element, offset))

        gemm.each_height(stop - row, tallest, multiply)
    gemm.epilogue(block, first, stop, gemm.sums)
