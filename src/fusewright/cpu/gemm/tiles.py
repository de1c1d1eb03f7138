"""What every kind of product shares: its tiles among the threads, where A lies, the edge tiles, and the epilogue.

Sums go from registers to a small buffer in scratch, from which the epilogue takes them while they are hot.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

from fusewright.cpu.expressions import Lanes
from fusewright.cpu.gemm.prepared_rows import PreparedRows, RowRun
from fusewright.cpu.gemm.rhs_panels import RhsBlock
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.loops.streaming import elements_per_line, large_stores, starts_on_lines
from fusewright.cpu.periods import is_one_run
from fusewright.cpu.quantised.rounding import groups_at_once, round_groups
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, Var, coefficient, product, variables
from fusewright.ir.kernel import Stage, Statement
from fusewright.ir.routines.contraction import ContractionKernel
from fusewright.llvm.builder import CACHE_LINE, Function, Variable
from fusewright.llvm.ssa import I8, I64, Type, Value

# Emits one task: the whole depth of some columns of B, times the rows of A from the first up to the last.
Task = Callable[[RhsBlock, Value, Value], None]
_MOST_EPILOGUE_VECTORS = 4
_COSTLIEST_COPIED_EPILOGUE = 20


class Emitted(NamedTuple):
    """A product's kernel. Each thread needs `scratch_bytes`, and no more than `tiles` of them have anything to do."""

    function: Function
    scratch_bytes: Index
    tiles: Index
    shares_scratch: bool
    lists_spans: bool = False


def _ceil_div(dividend: Value, divisor: Value) -> Value:
    return (dividend + divisor - 1) // divisor


class TileFrame:
    """Emits the loops round a product's tiles, each of MR rows by NR columns of sums, of the type of `vector`."""

    def __init__(self, frame: KernelFrame, kernel: ContractionKernel, vector: Type, mr: int, nr: int) -> None:
        self._frame = frame
        self._kernel = kernel
        self.builder = frame.builder
        self.values = frame.values
        self.contraction = kernel.contraction
        self.vector = vector
        self.element = vector.element
        self.mr = mr
        self.nr = nr
        self.scratch_bytes: Index = 0
        # If A's rows are prepared: how, and in a task, where its first row then lies.
        self.prepared: PreparedRows | None = None
        self.prepared_rows = frame.scratch
        self._plain = tuple(each for each in kernel.epilogue.statements if each.rounded is None)
        self._roundings = [each for each in kernel.epilogue.statements if each.rounded is not None]
        column = kernel.axes[2]
        self._widest_epilogue = min(nr, _MOST_EPILOGUE_VECTORS * vector.lanes)
        for store in (each for each in self._plain if coefficient(each.index, column) is None):
            # It is head-major, and its vectors must lie in one head.
            while self._widest_epilogue > vector.lanes and not is_one_run(store.index, column, self._widest_epilogue):
                self._widest_epilogue //= 2
        self._streamed = tuple(
            each
            for each in large_stores(self._plain, kernel.outputs, column, self.builder.target)
            if starts_on_lines(each, column) and self._widest_epilogue % elements_per_line(each) == 0
        )

    def finish(self, rows: Index) -> Emitted:
        if self._streamed:
            self._frame.fence()
        tiles = arith.ceil_div(rows, self.mr) * arith.ceil_div(self.contraction.columns, self.nr)
        frame = self._frame
        tiles *= self.contraction.batch
        return Emitted(frame.finish(), self.scratch_bytes, tiles, frame.shares_scratch, frame.lists_spans)

    def reserve(self, elements: int) -> Value:
        return self.reserve_bytes(elements * self.element.bits // 8)

    def reserve_bytes(self, nbytes: Index) -> Value:
        start = self._frame.scratch.advance(I8, self.values.index(self.scratch_bytes))
        self.scratch_bytes += arith.round_up(nbytes, CACHE_LINE)
        return start

    def prepare_rows(
        self,
        room: Value,
        place_of: Callable[[Value, Value], Value],
        prepare: Callable[[RowRun, Value], None],
        *,
        may_share: bool = True,
    ) -> None:
        """Has `each_task` prepare the rows of A from now on."""
        self.prepared = PreparedRows(self._frame, room, place_of, prepare, may_share=may_share)

    def each_task(self, method: Task, rows: Index, tile_rows: int, mc: int, most_panels: int = 1) -> None:
        """Emits the loop over a thread's tasks, with `method` as its body.

        Each thread takes an equal run of the tiles of C, which are numbered down each block of MC rows, then across:

         0  3  6  9      A task is the part of a thread's run that lies in one column of one block. So a few threads
         1  4  7 10      divide the columns, many divide the rows too, and none has over a tile more than another.
         2  5  8 11
        -----------
        12 14 16 18
        13 15 17 19

        Matrices of a batch follow one another. But if their rows share cache lines, they count as further columns.
        """
        frame = self._frame
        builder = self.builder
        index = self.values.index
        contraction = self.contraction
        nr = self.nr
        columns = index(contraction.columns)
        across = index(arith.ceil_div(contraction.columns, nr))
        nc = builder.integer(nr)
        if most_panels > 1:
            # As few columns of tiles as give each thread the same number.
            nc = _ceil_div(across, _ceil_div(across, frame.threads * most_panels) * frame.threads) * nr
            across = _ceil_div(columns, nc)
        down = index(arith.ceil_div(rows, tile_rows))
        block_height = _ceil_div(down, index(arith.ceil_div(rows, mc)))
        if (prepared := self.prepared) is not None:
            blocks_down = _ceil_div(down, block_height)
            are_shared = prepared.are_shared(index(contraction.batch) * blocks_down)
            # The rows are prepared as if they were one column of tiles.
            across = builder.select(prepared.is_preparing, are_shared.to(I64), across)
        depth = index(contraction.depth)
        taps = frame.values.extent(product(contraction.tap_sizes))
        start, stop = frame.share(index(contraction.batch) * down * across)
        strips = across * index(contraction.batch) if contraction.interleaves_batch else across
        position = builder.variable(start)
        with builder.when(start < stop), builder.repeat(lambda: position.value < stop):
            batch, in_matrix = position.value // (down * strips), position.value % (down * strips)
            top = in_matrix // (block_height * strips) * block_height
            height = builder.min(down - top, block_height)
            in_block = in_matrix - top * strips
            strip, in_column = in_block // height, in_block % height
            if contraction.interleaves_batch:
                batch, strip = strip // across, strip % across
            column = strip * nc
            count = builder.min(height - in_column, stop - position.value)
            first = (top + in_column) * tile_rows
            end = builder.min(first + count * tile_rows, index(rows))
            if prepared is not None:
                matrix = self.a(batch, builder.integer(0), builder.integer(0)).to(I64)
                run = RowRun(batch, matrix, first, end, batch * blocks_down + top // block_height, top * tile_rows)
                self.prepared_rows = prepared.find(run, are_shared)
            with nullcontext() if prepared is None else builder.when(~prepared.is_preparing):
                width = builder.min(columns - column, nc)
                method(RhsBlock(batch, column, width, builder.integer(0), depth, 0, taps), first, end)
            position.value = position.value + count

    def a(self, batch: Value, row: Value, k: Value) -> Value:
        """The address of an element of A, at its first tap."""
        contraction = self.contraction
        axes = Var(contraction.batch), Var(contraction.rows), Var(contraction.depth)
        with self.values.at(dict(zip(axes, (batch, row, k), strict=True))):
            taps = [0] * len(contraction.tap_sizes)
            index = contraction.lhs.address([axes[0], *arith.unflatten(axes[1], contraction.row_sizes), *taps, axes[2]])
            return self.values.address(contraction.lhs.buffer, index)

    def each_height(
        self,
        rows_left: Value,
        tallest: int,
        emit: Callable[[int], None],
        rows: Index | None = None,
        middle: int | None = None,
        exact_up_to: int = 1,
    ) -> None:
        """Emits a tile for each height that the last of all `rows` may need. Rows beyond the end repeat the last.

        `middle` is the height for a tile that is not full, if the caller knows best. If the rows vary, each height
        up to `exact_up_to` has a tile too.
        """
        rows = self.contraction.rows if rows is None else rows
        if isinstance(rows, int):
            heights = sorted({min(rows, tallest), middle or rows % tallest} - {0})
        else:
            heights = sorted({*range(1, min(exact_up_to, tallest) + 1), middle or tallest // 2, tallest})
        for lower, height in zip([0, *heights], heights, strict=False):
            fits = rows_left > lower if height == heights[-1] else (rows_left > lower) & (rows_left <= height)
            with self.builder.when(fits):
                emit(height)

    def prefetch_epilogue(self, block: RhsBlock, first: Value) -> None:
        """Asks for the lines that a tile's epilogue will touch, which arrive while it is multiplied."""
        kernel = self._kernel
        streamed = {each.buffer for each in self._streamed}
        tiled = [
            (buffer, index)
            for buffer, index in dict.fromkeys(Stage((), self._plain).accesses)
            if {*kernel.axes[1:]} <= variables(index) and not expr.lookup_values(index) and buffer not in streamed
        ]
        with self.builder.loop(first, first + self.mr) as row:
            for buffer, index in tiled:
                run = self._widest_epilogue if coefficient(index, kernel.axes[2]) is None else self.nr
                for start in range(0, self.nr, run):
                    with self.values.at(dict(zip(kernel.axes, (block.batch, row, block.column + start), strict=True))):
                        place = self.values.address(buffer, index)
                    for offset in range(0, run * buffer.dtype.itemsize, CACHE_LINE):
                        self.builder.prefetch(place, offset, level=2)

    def epilogue(self, block: RhsBlock, first: Value, stop: Value, sums: Value) -> None:
        """Finishes the rows from `first` to `stop`, whose sums lie NR apart."""
        builder = self.builder
        values = self.values
        kernel = self._kernel
        nr = self.nr

        def finish(
            row: Value, offset: Value, lanes: int, mask: Value | None, streamed: tuple[Statement, ...] = ()
        ) -> None:
            at = dict(zip(kernel.axes, (block.batch, row, block.column + offset), strict=True))
            with values.at(at, Lanes(kernel.axes[2], lanes, mask, is_aligned=nr % lanes == 0)):
                place = sums.advance(self.element, (row - first) * nr + offset)
                values.known[expr.load(kernel.total, 0)] = builder.load(self.element.times(lanes), place)
                self._frame.run_block(self._plain, streamed)
                for rounding in self._roundings:
                    builder.store(values.value(rounding.value).splat(lanes), place)

        def finish_whole_rows(condition: Value, streamed: tuple[Statement, ...]) -> None:
            with (
                builder.when(condition),
                builder.loop(first, stop) as row,
                builder.loop(0, nr, self._widest_epilogue) as offset,
            ):
                finish(row, offset, self._widest_epilogue, None, streamed)

        if not less_equal(self.contraction.columns, nr - 1):
            is_left = block.width.eq(nr)
            if self._streamed:
                # A caller's own tensor for a result may start anywhere.
                starts = functools.reduce(
                    Value.__or__, (values.pointers[each.buffer].to(I64) for each in self._streamed)
                )
                is_aligned = (starts & CACHE_LINE - 1).eq(0)
                finish_whole_rows(is_left & is_aligned, self._streamed)
                is_left &= ~is_aligned
            finish_whole_rows(is_left, ())
        for rounding in self._roundings:
            self._round(rounding, block, first, stop, sums)
        columns = self.contraction.columns
        if arith.is_multiple(columns, nr):
            return
        lanes = self.vector.lanes
        with builder.when(block.width < nr), builder.loop(first, stop) as row:
            # Masked stores are slow on AMD CPUs, so only a vector that is cut short gets a mask.
            whole = builder.integer(columns % nr // lanes * lanes) if isinstance(columns, int) else block.width & -lanes
            with builder.loop(0, whole, lanes) as offset:
                finish(row, offset, lanes, None)
            if not arith.is_multiple(columns, lanes):
                with builder.when(whole < block.width):
                    finish(row, whole, lanes, builder.first_lanes(block.width - whole, lanes))

    @property
    def has_small_epilogue(self) -> bool:
        """Whether the epilogue may be copied for each vector of a tile, which takes whole vectors and plain stores."""
        is_whole = arith.is_multiple(self.contraction.columns, self.vector.lanes)
        is_plain = not self._roundings and not self._streamed
        return is_whole and is_plain and self._kernel.epilogue.cost <= _COSTLIEST_COPIED_EPILOGUE

    def epilogue_in_registers(self, block: RhsBlock, first: Value, sums: list[list[Variable]]) -> None:
        """Finishes a tile whose rows all exist, a column of vectors at a time, which loads each parameter once."""
        batch, _, column = self._kernel.axes
        lanes = self.vector.lanes
        is_never_short = arith.is_multiple(self.contraction.columns, self.nr)
        for number, totals in enumerate(zip(*sums, strict=True)):
            corner = {batch: block.batch, column: block.column + number * lanes}
            with (
                nullcontext() if is_never_short else self.builder.when(block.width > number * lanes),
                self.values.at(corner, Lanes(column, lanes, None, is_aligned=True)),
            ):
                self._frame.hoist_epilogue(self._kernel)
                for at, total in enumerate(totals):
                    self._frame.finish_sum(self._kernel, first + at, total.value)

    def _round(self, rounding: Statement, block: RhsBlock, first: Value, stop: Value, tile: Value) -> None:
        """Stores a tile in a rounded buffer. Each of its rows is one group, and the last may be rounded again."""
        builder = self.builder
        rows = self.contraction.rows
        count = min(groups_at_once(builder.target), self.mr, rows if isinstance(rows, int) else self.mr)
        with builder.loop(first, stop, count) as start:
            places = []
            for row in (builder.min(start + at, stop - 1) for at in range(count)):
                with self.values.at(dict(zip(self._kernel.axes, (block.batch, row, block.column), strict=True))):
                    record = self.values.address(rounding.buffer, rounding.index)
                places.append((tile.advance(self.element, (row - first) * self.nr), record))
            round_groups(places)
