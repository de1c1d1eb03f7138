"""What every method of multiplying shares: where A, B and the sums lie, the edge tiles, and the epilogue.

Sums go from registers to a small buffer in scratch, from which the epilogue takes them while they are hot.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from fusewright.cpu.expressions import Lanes
from fusewright.cpu.gemm.inner_loops import steps_per_turn
from fusewright.cpu.gemm.lhs_panels import LhsPanels
from fusewright.cpu.gemm.rhs_panels import RhsBlock, RhsPanels
from fusewright.cpu.gemm.schedule import MOST_DOT_ROWS, GemmSchedule
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, Var, hint, variables
from fusewright.ir.contraction import ContractionKernel
from fusewright.llvm.builder import CACHE_LINE, Variable
from fusewright.llvm.ssa import I8, Value

# How many micro-panels wide a task of the axpy method may be. It keeps MR rows of sums for each.
MOST_AXPY_PANELS = 16
# As a share of the product. It pays for compiling a micro-kernel once more.
_LEAST_SAVING = 0.05


class GemmFrame:
    """Scratch holds B's micro-panel, then the sums, then A's micro-panels if A is packed."""

    def __init__(self, frame: KernelFrame, kernel: ContractionKernel, schedule: GemmSchedule) -> None:
        self._frame, self._kernel = frame, kernel
        self.builder, self.values = frame.builder, frame.values
        self.contraction, self.schedule, self.tile = contraction, _, tile = kernel.contraction, schedule, schedule.tile
        self.element, self.sum_dtype = tile.vector.element, contraction.result.dtype
        self.splits_depth = schedule.tc is not None or not less_equal(contraction.depth, schedule.kc)
        steps = steps_per_turn(self.builder.target)
        self.has_whole_turns = all(arith.is_multiple(each, steps) for each in (contraction.depth, schedule.kc))
        self.b = RhsPanels(self.values, contraction, schedule, frame.scratch)
        self.scratch_bytes = arith.round_up(self.b.scratch_bytes, CACHE_LINE)
        rows_of_sums = max(schedule.mc if self.splits_depth else 0, MOST_DOT_ROWS, MOST_AXPY_PANELS * tile.mr)
        self.sums = self.reserve((rows_of_sums + 2 * tile.mr) * tile.nr)
        self.packed_a = None
        if schedule.packs_a:
            self.packed_a = LhsPanels(self.values, contraction, tile, self.reserve(0), schedule.mc)
            self.scratch_bytes += self.packed_a.scratch_bytes

    def reserve(self, elements: int) -> Value:
        start = self._frame.scratch.advance(I8, self.values.index(self.scratch_bytes))
        self.scratch_bytes += arith.round_up(elements * self.element.bits // 8, CACHE_LINE)
        return start

    @contextmanager
    def each_depth_block(self, whole: RhsBlock) -> Iterator[RhsBlock]:
        """The micro-panels that make up a task's part of B."""
        builder, kc, tc = self.builder, self.schedule.kc, self.schedule.tc
        with (
            builder.loop(0, whole.taps, tc) if tc else nullcontext(0) as tap,
            builder.loop(0, self.values.extent(self.contraction.depth), kc) as k,
        ):
            taps = builder.min(builder.integer(whole.taps) - tap, tc) if tc else whole.taps
            yield replace(whole, k=k, depth=builder.min(whole.depth - k, kc), tap=tap, taps=taps)

    def store_sums(self, block: RhsBlock, sums: list[list[Variable]], out: Value) -> None:
        """Stores rows NR apart, or adds them to what the blocks before this one left there."""
        builder, is_first = self.builder, (block.k + block.tap).eq(0)
        placed = [
            (total.value, out.advance(self.element, row * self.tile.nr + number * self.tile.vector.lanes))
            for row, vectors in enumerate(sums)
            for number, total in enumerate(vectors)
        ]
        if self.splits_depth:
            with builder.when(~is_first):
                for total, place in placed:
                    builder.store(total + builder.load(self.tile.vector, place), place)
        with builder.when(is_first):
            for total, place in placed:
                builder.store(total, place)

    def a(self, batch: Value, row: Value, k: Value) -> Value:
        """The address of an element of A, at its first tap."""
        contraction = self.contraction
        axes = Var(contraction.batch), Var(contraction.rows), Var(contraction.depth)
        with self.values.at(dict(zip(axes, (batch, row, k), strict=True))):
            taps = [0] * len(contraction.tap_sizes)
            index = contraction.lhs.address([axes[0], *arith.unflatten(axes[1], contraction.row_sizes), *taps, axes[2]])
            return self.values.address(contraction.lhs.buffer, index)

    def each_height(
        self, rows_left: Value, tallest: int, emit: Callable[[int], None], rows: Index | None = None
    ) -> None:
        """Emits a tile for each height that the last of all `rows` may need. Rows beyond the end repeat the last."""
        rows = self.contraction.rows if rows is None else rows
        if isinstance(rows, int):
            heights = sorted({min(rows, tallest), rows % tallest} - {0})
        else:
            heights = sorted({1, tallest // 2, tallest})
        for lower, height in zip([0, *heights], heights, strict=False):
            fits = rows_left > lower if height == heights[-1] else (rows_left > lower) & (rows_left <= height)
            with self.builder.when(fits):
                emit(height)

    def each_width(self, block: RhsBlock, emit: Callable[[int], None]) -> None:
        """Emits a tile of each number of vectors. The last micro-panel gets a narrower one if that saves enough."""
        columns, tile = self.contraction.columns, self.tile
        last = -(-(columns % tile.nr) // tile.vector.lanes) if isinstance(columns, int) else 0
        if not last or (tile.vectors - last) * tile.vector.lanes < hint(columns) * _LEAST_SAVING:
            emit(tile.vectors)
            return
        if hint(columns) > tile.nr:
            with self.builder.when(block.width.eq(tile.nr)):
                emit(tile.vectors)
        with self.builder.when(block.width < tile.nr):
            emit(last)

    def prefetch_epilogue(self, block: RhsBlock, first: Value) -> None:
        """Asks for the lines that a tile's epilogue will touch, which arrive while it is multiplied."""
        kernel, tile = self._kernel, self.tile
        tiled = [
            (buffer, index)
            for buffer, index in dict.fromkeys(kernel.epilogue.accesses)
            if {*kernel.axes[1:]} <= variables(index) and not expr.lookup_values(index)
        ]
        with (
            self.builder.loop(first, first + tile.mr) as row,
            self.values.at(dict(zip(kernel.axes, (block.batch, row, block.column), strict=True))),
        ):
            for buffer, index in tiled:
                for offset in range(0, tile.nr * buffer.dtype.itemsize, CACHE_LINE):
                    self.builder.prefetch(self.values.address(buffer, index), offset, level=2)

    def epilogue(self, block: RhsBlock, first: Value, stop: Value, sums: Value) -> None:
        """Finishes the rows from `first` to `stop`, whose sums lie NR apart."""
        builder, values, kernel, nr = self.builder, self.values, self._kernel, self.tile.nr

        def finish(row: Value, offset: Value, lanes: int, mask: Value | None) -> None:
            at = dict(zip(kernel.axes, (block.batch, row, block.column + offset), strict=True))
            with values.at(at, Lanes(kernel.axes[2], lanes, mask)):
                place = sums.advance(self.element, (row - first) * nr + offset)
                values.known[expr.load(kernel.total, 0)] = builder.load(self.element.times(lanes), place)
                self._frame.run_block(kernel.epilogue.statements)

        if not less_equal(self.contraction.columns, nr - 1):
            with builder.when(block.width.eq(nr)), builder.loop(first, stop) as row:
                finish(row, builder.integer(0), nr, None)
        if arith.is_multiple(columns := self.contraction.columns, nr):
            return
        lanes = self.tile.vector.lanes
        with builder.when(block.width < nr), builder.loop(first, stop) as row:
            # Masked stores are slow on AMD CPUs, so only a vector that is cut short gets a mask.
            whole = builder.integer(columns % nr // lanes * lanes) if isinstance(columns, int) else block.width & -lanes
            with builder.loop(0, whole, lanes) as offset:
                finish(row, offset, lanes, None)
            if not arith.is_multiple(columns, lanes):
                with builder.when(whole < block.width):
                    finish(row, whole, lanes, builder.first_lanes(block.width - whole, lanes))
