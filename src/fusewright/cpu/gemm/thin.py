"""Products of a few rows with a live B. They are bound by memory, so B is read once, in place, in its own order."""

import functools
from collections.abc import Callable
from dataclasses import replace

from fusewright.cpu import dtypes
from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.inner_loops import VectorSource, dot_products, outer_products, zeros
from fusewright.cpu.gemm.rhs_panels import RhsBlock
from fusewright.cpu.streams import bytes_ahead_of_each
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import hint
from fusewright.llvm.ssa import Value

# So many rows of B are streamed at once, which the hardware's prefetcher can follow.
_AXPY_STREAMS = 8
_DOT_STREAMS = 4
_PREFETCH_DISTANCE_BYTES = 4096


def multiply_by_axpy(gemm: GemmFrame, block: RhsBlock, first: Value, stop: Value) -> None:
    """`C[row, :] += A[row, k] * B[k, :]`, for a few values of k at a time."""
    builder = gemm.builder
    tile = gemm.tile
    b = gemm.contraction.rhs
    stored = dtypes.memory_type(b.dtype)
    wide = gemm.element.times(tile.nr)
    a_step = gemm.values.extent(gemm.contraction.lhs.strides[-1])
    b_step = gemm.values.index(b.strides[-1])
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
    builder = gemm.builder
    rows = gemm.contraction.rows
    is_static = isinstance(rows, int)
    streams = family_of(builder.target).most_streams
    if streams == 1 or (is_static and hint(rows) * streams > builder.target.registers):
        _dots_by_groups_of_rows(gemm, block, first, stop)
    elif is_static:
        _dots_in_one_pass(gemm, block, first, stop, hint(rows))
    else:
        with builder.when((stop - first).eq(1)):
            _dots_in_one_pass(gemm, block, first, stop, 1)
        with builder.when(stop - first > 1):
            _dots_by_groups_of_rows(gemm, block, first, stop)


def _dots_in_one_pass(gemm: GemmFrame, block: RhsBlock, first: Value, stop: Value, height: int) -> None:
    """Takes all the rows at once. The registers hold their sums, for as many streams as memory serves best."""
    builder = gemm.builder
    streams = min(family_of(gemm.builder.target).most_streams, gemm.tile.nr)
    stretch = (block.width + (streams - 1)) // streams

    def prefetch(_: int, place: Value) -> None:
        builder.prefetch(place, bytes_ahead_of_each(streams))

    with builder.loop(0, stretch) as column:
        columns = [builder.min(column + stretch * at, block.width - 1) for at in range(streams)]
        _dots(gemm, block, (first, stop), first, columns, prefetch, height)
    gemm.epilogue(block, first, stop, gemm.sums)


def _dots_by_groups_of_rows(gemm: GemmFrame, block: RhsBlock, first: Value, stop: Value) -> None:
    """Takes a few rows at a time over the same columns. Each group prefetches for only some of the streams."""
    builder = gemm.builder
    contraction = gemm.contraction
    nr = gemm.tile.nr
    tallest = builder.target.registers // 16 + 2
    streams = min(_DOT_STREAMS, nr)
    column_bytes = gemm.values.index(contraction.rhs.strides[1] * contraction.rhs.dtype.itemsize)
    typical_groups = max(-(-hint(contraction.rows) // tallest), 1)
    prefetched_streams = -(-streams // typical_groups)
    stretch = (block.width + (streams - 1)) // streams
    with builder.loop(0, stretch) as column, builder.loop(first, stop, tallest) as row:
        columns = [builder.min(column + stretch * at, block.width - 1) for at in range(streams)]
        first_prefetched = builder.min((row - first) // tallest * prefetched_streams, streams - prefetched_streams)
        columns_ahead = (_PREFETCH_DISTANCE_BYTES + column_bytes - 1) // builder.max(column_bytes, 1)
        # Past the end of its stretch, a stream goes on in the same stretch of the next task.
        to_next_task = builder.select(column + columns_ahead < stretch, builder.integer(0), nr - stretch)
        prefetch_offset = column_bytes * (first_prefetched * stretch + columns_ahead + to_next_task)

        def prefetch(stream: int, place: Value) -> None:
            if stream < prefetched_streams:
                builder.prefetch(place, prefetch_offset, level=2)

        multiply = functools.partial(_dots, gemm, block, (first, stop), row, columns, prefetch)
        gemm.each_height(stop - row, tallest, multiply)
    gemm.epilogue(block, first, stop, gemm.sums)


def _dots(
    gemm: GemmFrame,
    block: RhsBlock,
    task_rows: tuple[Value, Value],
    row: Value,
    columns: list[Value],
    prefetch: Callable[[int, Value], None],
    height: int,
) -> None:
    """Leaves the sums of `height` rows and the block's given columns. `prefetch` hears of each load of each stream."""
    builder = gemm.builder
    tile = gemm.tile
    dtype = gemm.contraction.rhs.dtype
    first, stop = task_rows
    stored = dtypes.memory_type(dtype)
    zero = builder.integer(0)

    def row_reader(start: Value) -> VectorSource:
        return lambda k, mask: builder.load(tile.vector, start.advance(gemm.element, k), mask)

    def column_reader(stream: int, start: Value) -> VectorSource:
        def read(k: Value, mask: Value | None) -> Value:
            place = start.advance(stored, k)
            prefetch(stream, place)
            return dtypes.widened(builder.load(stored.times(tile.vector.lanes), place, mask), dtype, gemm.element)

        return read

    of_a = [row_reader(gemm.a(block.batch, builder.min(row + at, stop - 1), zero)) for at in range(height)]
    of_b = [column_reader(at, gemm.b.source(block.batch, block.column + each, zero)) for at, each in enumerate(columns)]
    depth = gemm.values.extent(gemm.contraction.depth)
    for at, sums in enumerate(dot_products(builder, tile.kernel, tile.vector, of_a, of_b, depth)):
        line = gemm.sums.advance(gemm.element, (row - first + at) * tile.nr)
        for lane, column in enumerate(columns):
            builder.store(sums.lane(lane), line.advance(gemm.element, column))
