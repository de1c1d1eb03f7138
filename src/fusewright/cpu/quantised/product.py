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
from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.rhs_panels import RhsBlock
from fusewright.cpu.gemm.tiles import Emitted, TileFrame
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.quantised.group import LINE_BYTES, Group
from fusewright.cpu.quantised.schedule import QuantisedSchedule
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, hint, product
from fusewright.ir.routines.contraction import ContractionKernel
from fusewright.ir.routines.operands import Quantised
from fusewright.ir.routines.quantised import PANEL, RECORD_WORDS, SCALE_WORD, STEPS, WORD_BYTES
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import F32, I8, Value
from fusewright.llvm.target import Target

# How far ahead of their use the weights are asked into the L1 cache: from the L2 cache, and from memory.
_BYTES_AHEAD_IN_CACHE = 512
_BYTES_AHEAD_IN_MEMORY = 2048


def emit_quantised(name: str, kernel: ContractionKernel, schedule: QuantisedSchedule, target: Target) -> Emitted:
    frame = KernelFrame(name, kernel, target)
    tiles = _QuantisedFrame(frame, kernel, schedule)
    rows = kernel.contraction.rows
    mr = schedule.mr
    schedule.kernel.enter(frame.builder)
    tiles.each_task(tiles.multiply, rows, mr, schedule.mc)
    schedule.kernel.leave(frame.builder)
    return tiles.finish(rows)


class _QuantisedFrame(TileFrame):
    def __init__(self, frame: KernelFrame, kernel: ContractionKernel, schedule: QuantisedSchedule) -> None:
        target = frame.builder.target
        micro_kernel = schedule.kernel
        super().__init__(frame, kernel, F32.times(target.lanes(32)), schedule.mr, schedule.nr)
        assert isinstance(kernel.contraction.rhs_format, Quantised)
        self._stored = kernel.contraction.rhs_format
        self._micro_kernel = micro_kernel
        self._tuned_bytes_ahead = schedule.bytes_ahead
        self._sums = self.reserve(self.mr * self.nr)
        self._groups = hint(self._stored.codes.sizes[1])
        self._group_bytes = self._stored.weights.lines * LINE_BYTES
        self._panel_bytes = self._groups * self._group_bytes
        self._pass_width = min(micro_kernel.vectors * self.vector.lanes, self.nr)
        rows = self.contraction.rows
        self._typical_tiles = max(-(-min(hint(rows), schedule.mc) // self.mr), 2)

    def multiply(self, block: RhsBlock, first: Value, stop: Value) -> None:
        builder = self.builder
        mr = self.mr
        tiles = (stop - first + (mr - 1)) // mr
        with builder.loop(0, tiles) as number:
            row = first + number * mr
            count = (tiles, number)
            self.prefetch_epilogue(block, row)
            self.each_height(stop - row, mr, functools.partial(self._each_width, block, (row, stop), count))
            self.epilogue(block, row, builder.min(row + mr, stop), self._sums)

    def _width_for(self, height: int) -> int:
        """The columns of one pass. Few rows leave registers for whole lines, which are then read in their order."""
        kernel = self._micro_kernel
        vectors = 1 << max(kernel.mr * kernel.vectors // height, 1).bit_length() - 1
        return min(max(vectors * self.vector.lanes, self._pass_width), self.nr)

    def _each_width(self, block: RhsBlock, rows: tuple[Value, Value], count: tuple[Value, Value], height: int) -> None:
        """Emits a tile for each width that a pass may have, since none may reach past the last panel."""
        columns = hint(self.contraction.columns)
        width = self._width_for(height)
        if width <= PANEL or not 0 < columns % width <= PANEL:
            self._tile(block, rows, count, height, width)
            return
        if columns > width:
            with self.builder.when(block.width > PANEL):
                self._tile(block, rows, count, height, width)
        with self.builder.when(block.width <= PANEL):
            self._tile(block, rows, count, height, PANEL)

    def _tile(
        self, block: RhsBlock, rows: tuple[Value, Value], count: tuple[Value, Value], height: int, width: int
    ) -> None:
        builder = self.builder
        values = self.values
        contraction = self.contraction
        first, stop = rows
        starts = [self.a(block.batch, builder.min(first + at, stop - 1), builder.integer(0)) for at in range(height)]
        builder.store(builder.constant(F32.times(height * self.nr), 0), self._sums)
        tap_axis = Var(product(contraction.tap_sizes))
        depth = hint(contraction.depth)
        tap_strides = contraction.lhs.strides[1 + len(contraction.row_sizes) : -1]
        panel = block.column // PANEL
        prefetch_next = self._next_task(block, *count, height)
        passes = block.width if self._width_for(height) < self.nr else 1
        stored = dtypes.memory_type(self._stored.weights.scale)
        scales = values.address(self._stored.scales.buffer, self._stored.scales.offset)
        weights = self._codes(panel), scales.advance(stored, panel * (self._groups * PANEL))

        with builder.loop(0, block.taps) as tap, values.at({tap_axis: tap}):
            tap_offset = values.index(arith.dot(arith.unflatten(tap_axis, contraction.tap_sizes), tap_strides))
            with builder.loop(0, depth) as k, builder.loop(0, passes, width) as offset:
                records = [start.advance(F32, tap_offset + k * RECORD_WORDS) for start in starts]
                self._add_group(weights, records, tap * depth + k, offset, width, prefetch_next)

    def _add_group(
        self,
        weights: tuple[Value, Value],
        records: list[Value],
        group: Value,
        offset: Value,
        width: int,
        prefetch_next: Callable[[], None],
    ) -> None:
        """Adds a group to `width` columns from `offset` in the tile, whose first codes and scales are at `weights`."""
        builder = self.builder
        lanes = self.vector.lanes
        stored = dtypes.memory_type(self._stored.weights.scale)
        in_panels = (offset >> PANEL.bit_length() - 1) * self._groups + group
        column = offset & PANEL - 1
        codes = weights[0].advance(I8, in_panels * self._group_bytes + column * WORD_BYTES)
        scales = weights[1].advance(stored, in_panels * PANEL + column)
        places = [divmod(at, PANEL) for at in range(0, width, lanes)]
        columns = [codes.advance(I8, panel * self._panel_bytes + at * WORD_BYTES) for panel, at in places]
        column_scales = [scales.advance(stored, panel * self._groups * PANEL + at) for panel, at in places]
        for each in column_scales[:: PANEL // lanes]:
            builder.prefetch(each, 2 * CACHE_LINE)

        prefetch = self._prefetcher(columns, len(records), prefetch_next)
        products = self._micro_kernel.multiply(Group(builder, self._stored.weights, records, columns, prefetch))
        loaded = [builder.load(stored.times(lanes), each) for each in column_scales]
        by_column = [dtypes.from_memory(each, self._stored.weights.scale) for each in loaded]
        for row, (record, vectors) in enumerate(zip(records, products, strict=True)):
            by_row = builder.load(F32, record.advance(F32, SCALE_WORD))
            for number, (integers, scale) in enumerate(zip(vectors, by_column, strict=True)):
                place = self._sums.advance(F32, offset + (row * self.nr + number * lanes))
                builder.store(builder.fma(integers.to(F32) * scale, by_row, builder.load(self.vector, place)), place)

    def _codes(self, panel: Value) -> Value:
        codes = self._stored.codes
        return self.values.address(codes.buffer, codes.offset).advance(I8, panel * self._panel_bytes)

    def _next_task(self, block: RhsBlock, tiles: Value, tile: Value, height: int) -> Callable[[], None]:
        """Gives what a tile calls at each step, to prefetch its share of the next task's weights."""
        builder = self.builder
        rows = self.contraction.rows
        if height == 1 or (isinstance(rows, int) and rows <= self.mr):
            return lambda: None
        task_bytes = self.nr // PANEL * self._panel_bytes
        steps = self._groups * (self.nr // self._width_for(height)) * STEPS
        lines = -(-task_bytes // (steps * self._typical_tiles * CACHE_LINE))
        requests = tiles * (steps * lines)
        spacing = builder.select(tiles > 1, builder.min((requests + (task_bytes - 1)) // requests, CACHE_LINE), 0)
        next_task = self._codes((block.column + self.nr) // PANEL)
        wanted = builder.variable(next_task.advance(I8, tile * (steps * lines) * spacing))

        def prefetch() -> None:
            for _ in range(lines):
                builder.prefetch(wanted.value, level=2)
                wanted.value = wanted.value.advance(I8, spacing)

        return prefetch

    def _bytes_ahead(self, height: int) -> int:
        """How far ahead of their use a tile prefetches its weights, or 0. A lone tile reads them from memory."""
        if self._tuned_bytes_ahead is not None:
            return self._tuned_bytes_ahead
        target = self.builder.target
        rows = self.contraction.rows
        is_alone = rows <= self.mr if isinstance(rows, int) else height < self.mr
        if family_of(target).prefetches_codes_in_order:
            is_fetched = is_alone or self.nr // PANEL * self._panel_bytes > target.l1_bytes // 2
        else:
            is_fetched = is_alone and self._width_for(height) < PANEL
        if not is_fetched:
            return 0
        return _BYTES_AHEAD_IN_MEMORY if is_alone else _BYTES_AHEAD_IN_CACHE

    def _prefetcher(
        self, columns: list[Value], height: int, others: Callable[[], None]
    ) -> Callable[[Value, int], None]:
        """Asks for the task's own weights just ahead of their use."""
        builder = self.builder
        lines = self._stored.weights.lines
        streams = columns[:: max(CACHE_LINE * 8 // builder.target.vector_bits, 1)]
        ahead = self._bytes_ahead(height)

        def prefetch(step: Value, half: int) -> None:
            others()
            # With 4 bits both halves read the same lines, so each asks for some of the streams.
            own, line = (streams, step + half * STEPS // 2) if lines == STEPS else (streams[half::2], step)
            for start in own if ahead else ():
                builder.prefetch(start.advance(I8, line * LINE_BYTES), ahead)

        return prefetch
