"""Emits a quantised product with its epilogue.

for each task: MC rows, times NR columns of the weights, which are read in place
    for each MR of the rows:
        for each group of the depth:
            the micro-kernel sums it in integers, and `sums += those * the row's scale * the column's scale`
        the epilogue
"""

import functools
from collections.abc import Callable

from fusewright.cpu import dtypes
from fusewright.cpu.gemm.rhs_panels import RhsBlock, TileCount
from fusewright.cpu.gemm.tiles import Emitted, TileFrame
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.quantised.group import LINE_BYTES, Group
from fusewright.cpu.quantised.schedule import QuantisedSchedule
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, hint, product, typical
from fusewright.ir.routines.contraction import ContractionKernel
from fusewright.ir.routines.quantised import PANEL, RECORD_WORDS, SCALE_WORD, STEPS, WORD_BYTES, QuantisedContraction
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import F32, I8, Value
from fusewright.llvm.target import Target

# How far ahead of their use the weights are asked into the L1 cache: from the L2 cache, and from memory.
_BYTES_AHEAD_IN_CACHE, _BYTES_AHEAD_IN_MEMORY = 512, 2048


def emit_quantised(name: str, kernel: ContractionKernel, schedule: QuantisedSchedule, target: Target) -> Emitted:
    frame = KernelFrame(name, kernel, target)
    tiles, rows, mr = _QuantisedFrame(frame, kernel, schedule), kernel.contraction.rows, schedule.kernel.mr
    schedule.kernel.enter(frame.builder)
    tiles.each_task(tiles.multiply, rows, mr, schedule.mc)
    schedule.kernel.leave(frame.builder)
    return tiles.finish(rows)


class _QuantisedFrame(TileFrame):
    def __init__(self, frame: KernelFrame, kernel: ContractionKernel, schedule: QuantisedSchedule) -> None:
        target, micro_kernel = frame.builder.target, schedule.kernel
        super().__init__(frame, kernel, F32.times(target.lanes(32)), micro_kernel.mr, schedule.nr)
        assert isinstance(kernel.contraction, QuantisedContraction)
        self._product, self._micro_kernel = kernel.contraction, micro_kernel
        self._sums = self.reserve(self.mr * self.nr)
        self._groups = hint(self._product.codes.sizes[1])
        self._group_bytes = self._product.weights.lines * LINE_BYTES
        self._panel_bytes = self._groups * self._group_bytes
        self._pass_width = min(micro_kernel.vectors * self.vector.lanes, self.nr)
        rows = self._product.rows
        self._typical_tiles = -(-min(hint(rows) if hint(rows) > self.mr else typical(rows), schedule.mc) // self.mr)

    def multiply(self, block: RhsBlock, first: Value, stop: Value) -> None:
        builder, mr = self.builder, self.mr
        tiles = (stop - first + (mr - 1)) // mr
        with builder.loop(0, tiles) as number:
            row, count = first + number * mr, TileCount(number, tiles, self._typical_tiles)
            self.prefetch_epilogue(block, row)
            self.each_height(stop - row, mr, functools.partial(self._each_width, block, (row, stop), count))
            self.epilogue(block, row, builder.min(row + mr, stop), self._sums)

    def _each_width(self, block: RhsBlock, rows: tuple[Value, Value], count: TileCount, height: int) -> None:
        """A pass never reaches past the last panel."""
        columns, width = hint(self._product.columns), self._pass_width
        if width <= PANEL or not 0 < columns % width <= PANEL:
            self._tile(block, rows, count, height, width)
            return
        if columns > width:
            with self.builder.when(block.width > PANEL):
                self._tile(block, rows, count, height, width)
        with self.builder.when(block.width <= PANEL):
            self._tile(block, rows, count, height, PANEL)

    def _tile(self, block: RhsBlock, rows: tuple[Value, Value], count: TileCount, height: int, width: int) -> None:
        builder, values, contraction, (first, stop) = self.builder, self.values, self._product, rows
        starts = [self.a(block.batch, builder.min(first + at, stop - 1), builder.integer(0)) for at in range(height)]
        builder.store(builder.constant(F32.times(height * self.nr), 0), self._sums)
        tap_axis, depth = Var(product(contraction.tap_sizes)), hint(contraction.depth)
        tap_strides = contraction.lhs.strides[1 + len(contraction.row_sizes) : -1]
        with builder.loop(0, block.taps) as tap, values.at({tap_axis: tap}):
            tap_offset = values.index(arith.dot(arith.unflatten(tap_axis, contraction.tap_sizes), tap_strides))
            passes = block.width if self._pass_width < self.nr else 1
            with builder.loop(0, depth) as k, builder.loop(0, passes, width) as offset:
                records = [start.advance(F32, tap_offset + k * RECORD_WORDS) for start in starts]
                self._add_group(block, count, records, tap * depth + k, offset, width)

    def _add_group(
        self, block: RhsBlock, count: TileCount, records: list[Value], group: Value, offset: Value, width: int
    ) -> None:
        """For the `width` columns from `offset` in the tile."""
        builder, contraction, lanes = self.builder, self._product, self.vector.lanes
        stored, column = dtypes.memory_type(contraction.weights.scale), block.column + offset
        in_scales = (column // PANEL * self._groups + group) * PANEL + column % PANEL
        codes = self._codes(column // PANEL).advance(I8, group * self._group_bytes + column % PANEL * WORD_BYTES)
        scales = self.values.address(contraction.scales.buffer, contraction.scales.offset).advance(stored, in_scales)
        places = [divmod(at, PANEL) for at in range(0, width, lanes)]
        columns = [codes.advance(I8, panel * self._panel_bytes + at * WORD_BYTES) for panel, at in places]
        column_scales = [scales.advance(stored, panel * self._groups * PANEL + at) for panel, at in places]
        for each in column_scales[:: PANEL // lanes]:
            builder.prefetch(each, 2 * CACHE_LINE)

        prefetch = self._prefetcher(block, count, columns, group, offset, len(records))
        products = self._micro_kernel.multiply(Group(builder, contraction.weights, records, columns, prefetch))
        loaded = [builder.load(stored.times(lanes), each) for each in column_scales]
        by_column = [dtypes.from_memory(each, contraction.weights.scale) for each in loaded]
        for row, (record, vectors) in enumerate(zip(records, products, strict=True)):
            by_row = builder.load(F32, record.advance(F32, SCALE_WORD))
            for number, (integers, scale) in enumerate(zip(vectors, by_column, strict=True)):
                place = self._sums.advance(F32, offset + (row * self.nr + number * lanes))
                builder.store(builder.fma(integers.to(F32) * scale, by_row, builder.load(self.vector, place)), place)

    def _codes(self, panel: Value) -> Value:
        codes = self._product.codes
        return self.values.address(codes.buffer, codes.offset).advance(I8, panel * self._panel_bytes)

    def _prefetcher(
        self, block: RhsBlock, count: TileCount, columns: list[Value], group: Value, offset: Value, height: int
    ) -> Callable[[Value, int], None]:
        """A lone tile reads each weight once, from memory. Several share out the prefetching of the next task's."""
        builder, target, lines = self.builder, self.builder.target, self._product.weights.lines
        streams = columns[:: max(CACHE_LINE * 8 // target.vector_bits, 1)]
        is_alone = count.typical == 1 or (height < self.mr and not isinstance(self._product.rows, int))
        task_bytes = self.nr // PANEL * self._panel_bytes
        is_fetched = is_alone or (task_bytes > target.l1_bytes // 2 and not target.prefetches_into_l1)
        ahead = _BYTES_AHEAD_IN_MEMORY if is_alone else _BYTES_AHEAD_IN_CACHE

        passes = self.nr // self._pass_width
        steps = self._groups * passes * STEPS
        per_step = 0 if is_alone else -(-task_bytes // (steps * count.typical * CACHE_LINE))
        stride = builder.min((count.total * steps + (task_bytes - 1)) // (count.total * steps), per_step * CACHE_LINE)
        done = (count.number * self._groups + group) * passes + offset // self._pass_width
        share = self._codes((block.column + self.nr) // PANEL).advance(I8, done * STEPS * stride)

        def prefetch(step: Value, half: int) -> None:
            whole_step = step + half * STEPS // 2
            for line in range(per_step):
                builder.prefetch(share.advance(I8, whole_step * stride), line * CACHE_LINE, level=2)
            # With 4 bits both halves read the same lines, so each asks for some of the streams.
            own, line_number = (streams, whole_step) if lines == STEPS else (streams[half::2], step)
            for start in own if is_fetched else ():
                builder.prefetch(start.advance(I8, line_number * LINE_BYTES), ahead)

        return prefetch
