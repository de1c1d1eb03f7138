"""Emits a quantised product with its epilogue.

for each task: MC rows, times NR columns of the weights, which are read in place
    for each stack of tiles, each of MR rows:
        for each group of the depth, whose weights stay in the L1 cache:
            for each tile of the stack:
                the micro-kernel sums it in integers, and `sums += those * the row's scale * the column's scale`
        the epilogue

So a batch of a few rows reads its weights once, at an even pace, and multiplies while the next ones arrive.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from fusewright.cpu import dtypes
from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.rhs_panels import RhsBlock
from fusewright.cpu.gemm.spans import answer_with_spans, quantised_spans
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
from fusewright.llvm.ssa import F32, I8, PTR, Value
from fusewright.llvm.target import Target

_ROWS_PER_STACK = 48
# Up to so many rows, as in a batch that decodes, each number has a tile of its own.
_EXACT_HEIGHTS = 6
# How far ahead of their use the weights of each panel are asked into the L1 cache.
_BYTES_AHEAD = 4096


def emit_quantised(name: str, kernel: ContractionKernel, schedule: QuantisedSchedule, target: Target) -> Emitted:
    frame = KernelFrame(name, kernel, target)
    tiles = _QuantisedFrame(frame, kernel, schedule)
    rows = kernel.contraction.rows
    mr = schedule.mr
    stored = kernel.contraction.rhs_format
    assert isinstance(stored, Quantised)
    spans = functools.partial(quantised_spans, frame, stored)
    answer_with_spans(frame, kernel.contraction, (mr, schedule.nr), schedule.mc, spans)
    schedule.kernel.enter(frame.builder)
    tiles.each_task(tiles.multiply, rows, mr, schedule.mc)
    schedule.kernel.leave(frame.builder)
    return tiles.finish(rows)


class _Tile(NamedTuple):
    """One tile's part in one group. Groups are counted through all panels, as they lie in memory."""

    row: Value  # in its stack
    record: Value  # how far the group lies from the start of a row, in words
    group: Value  # in the task's first panel
    wanted: Value  # the codes that it starts to prefetch, likewise
    share: Value  # how many bytes of each panel it prefetches


class _QuantisedFrame(TileFrame):
    def __init__(self, frame: KernelFrame, kernel: ContractionKernel, schedule: QuantisedSchedule) -> None:
        target = frame.builder.target
        super().__init__(frame, kernel, F32.times(target.lanes(32)), schedule.mr, schedule.nr)
        assert isinstance(kernel.contraction.rhs_format, Quantised)
        self._stored = kernel.contraction.rhs_format
        self._micro_kernel = schedule.kernel
        self._groups = hint(self._stored.codes.sizes[1])
        self._group_bytes = self._stored.weights.lines * LINE_BYTES
        self._panel_bytes = self._groups * self._group_bytes
        self._scale_type = dtypes.memory_type(self._stored.weights.scale)
        self._pass_width = min(schedule.kernel.vectors * self.vector.lanes, self.nr)
        rows = self.contraction.rows
        # One row reads 8-bit codes as two plain streams, which the hardware may follow best by itself.
        is_followed = rows == 1 and self._stored.weights.bits == 8 and not family_of(target).prefetches_codes_in_order
        self._prefetches_codes = not is_followed if schedule.bytes_ahead is None else schedule.bytes_ahead > 0
        self._groups_ahead = min(-(-(schedule.bytes_ahead or _BYTES_AHEAD) // self._group_bytes), self._groups)
        most_rows = min(rows, _ROWS_PER_STACK) if isinstance(rows, int) else _ROWS_PER_STACK
        self._stack_rows = max(-(-most_rows // self.mr), 1) * self.mr
        self._sums = self.reserve(self._stack_rows * self.nr)
        self._starts = frame.builder.stack(PTR, self._stack_rows)

    def multiply(self, block: RhsBlock, first: Value, stop: Value) -> None:
        builder = self.builder
        if self.contraction.rows == 1:
            # Constants let LLVM drop all that concerns stacks from the loops of decoding.
            first = builder.integer(0)
            stop = builder.integer(1)
        with builder.loop(first, stop, self._stack_rows) as top:
            bottom = builder.min(top + self._stack_rows, stop)
            tiles = (bottom - top + (self.mr - 1)) // self.mr
            with builder.loop(top, bottom, self.mr) as row:
                self.prefetch_epilogue(block, row)
            # A tile may be taller than the rows that are left. It then repeats the last.
            with builder.loop(0, tiles * self.mr) as row:
                start = self.a(block.batch, builder.min(top + row, bottom - 1), builder.integer(0))
                builder.store(start, self._starts.advance(PTR, row))
                builder.store(builder.constant(F32.times(self.nr), 0), self._sums.advance(F32, row * self.nr))
            self._multiply_stack(block, bottom - top, tiles, is_last=bottom.eq(stop))
            self.epilogue(block, top, bottom, self._sums)

    def _multiply_stack(self, block: RhsBlock, rows: Value, tiles: Value, is_last: Value) -> None:
        builder = self.builder
        values = self.values
        contraction = self.contraction
        tap_axis = Var(product(contraction.tap_sizes))
        depth = hint(contraction.depth)
        tap_strides = contraction.lhs.strides[1 + len(contraction.row_sizes) : -1]
        first_group = block.column // PANEL * self._groups
        # After the last group comes the first again, or that of the next task.
        wrap = builder.select(is_last, builder.integer(self.nr // PANEL * self._groups), 0) - self._groups
        share = (tiles + (self._group_bytes - 1)) // tiles
        with builder.loop(0, block.taps) as tap, values.at({tap_axis: tap}):
            tap_offset = values.index(arith.dot(arith.unflatten(tap_axis, contraction.tap_sizes), tap_strides))
            with builder.loop(0, depth) as k:
                group = tap * depth + k
                ahead = group + self._groups_ahead
                if self._prefetches_codes:
                    ahead = builder.select(ahead < self._groups, ahead, ahead + wrap)
                ahead = first_group + ahead
                for panel in range(self.nr // PANEL):
                    builder.prefetch(self._scales(ahead + panel * self._groups))
                with builder.loop(0, tiles) as number:
                    tile = _Tile(
                        row=number * self.mr,
                        record=tap_offset + k * RECORD_WORDS,
                        group=first_group + group,
                        wanted=self._codes(ahead).advance(I8, number * share),
                        share=share,
                    )
                    emit = functools.partial(self._each_width, block, tile)
                    self.each_height(rows - tile.row, self.mr, emit, exact_up_to=_EXACT_HEIGHTS)

    def _starts_of(self, row: Value, height: int) -> list[Value]:
        """Where each row of a tile starts. Rows that lie equally far apart need only one register."""
        builder = self.builder
        contraction = self.contraction
        is_full = isinstance(contraction.rows, int) or height <= _EXACT_HEIGHTS
        if is_full and len(contraction.row_sizes) == 1:
            first = builder.load(PTR, self._starts.advance(PTR, row))
            pitch = self.values.extent(contraction.lhs.strides[1])
            return [first.advance(F32, pitch * at) for at in range(height)]
        return [builder.load(PTR, self._starts.advance(PTR, row + at)) for at in range(height)]

    def _codes(self, group: Value) -> Value:
        codes = self._stored.codes
        return self.values.address(codes.buffer, codes.offset).advance(I8, group * self._group_bytes)

    def _scales(self, group: Value) -> Value:
        scales = self._stored.scales
        return self.values.address(scales.buffer, scales.offset).advance(self._scale_type, group * PANEL)

    def _width_for(self, height: int) -> int:
        """The columns of one pass. Few rows leave registers for whole lines, which are then read in their order."""
        kernel = self._micro_kernel
        vectors = 1 << max(kernel.mr * kernel.vectors // height, 1).bit_length() - 1
        return min(max(vectors * self.vector.lanes, self._pass_width), self.nr)

    def _each_width(self, block: RhsBlock, tile: _Tile, height: int) -> None:
        """Emits a tile for each width that a pass may have, since none may reach past the last panel."""
        columns = hint(self.contraction.columns)
        width = self._width_for(height)
        if width <= PANEL or not 0 < columns % width <= PANEL:
            self._each_pass(block, tile, height, width)
            return
        if columns > width:
            with self.builder.when(block.width > PANEL):
                self._each_pass(block, tile, height, width)
        with self.builder.when(block.width <= PANEL):
            self._each_pass(block, tile, height, PANEL)

    def _each_pass(self, block: RhsBlock, tile: _Tile, height: int, width: int) -> None:
        records = [start.advance(F32, tile.record) for start in self._starts_of(tile.row, height)]
        prefetch = self._prefetcher(tile, self.nr // width)
        has_passes = self._width_for(height) < self.nr
        with self.builder.loop(0, block.width if has_passes else 1, width) as offset:
            self._add_group(tile, records, offset, width, prefetch)

    def _add_group(
        self, tile: _Tile, records: list[Value], offset: Value, width: int, prefetch: Callable[[Value, int], None]
    ) -> None:
        """Adds a group to `width` columns from `offset` in the tile."""
        builder = self.builder
        lanes = self.vector.lanes
        weights = self._stored.weights
        group = tile.group + (offset >> PANEL.bit_length() - 1) * self._groups
        column = offset & PANEL - 1
        codes = self._codes(group).advance(I8, column * WORD_BYTES)
        scales = self._scales(group).advance(self._scale_type, column)
        places = [divmod(at, PANEL) for at in range(0, width, lanes)]
        columns = [codes.advance(I8, panel * self._panel_bytes + at * WORD_BYTES) for panel, at in places]
        column_scales = [scales.advance(self._scale_type, panel * self._groups * PANEL + at) for panel, at in places]

        products = self._micro_kernel.multiply(Group(builder, weights, records, columns, prefetch))
        loaded = [builder.load(self._scale_type.times(lanes), each) for each in column_scales]
        by_column = [dtypes.from_memory(each, weights.scale) for each in loaded]
        sums = self._sums.advance(F32, tile.row * self.nr + offset)
        for row, (record, vectors) in enumerate(zip(records, products, strict=True)):
            by_row = builder.load(F32, record.advance(F32, SCALE_WORD))
            for number, (integers, scale) in enumerate(zip(vectors, by_column, strict=True)):
                place = sums.advance(F32, row * self.nr + number * lanes)
                builder.store(builder.fma(integers.to(F32) * scale, by_row, builder.load(self.vector, place)), place)

    def _prefetcher(self, tile: _Tile, passes: int) -> Callable[[Value, int], None]:
        """Spreads a tile's share of a later group over its steps. Each half of the steps asks for one panel's."""
        builder = self.builder
        if not self._prefetches_codes:
            return lambda _step, _half: None
        steps = passes * STEPS // 2
        lines = -(-self._group_bytes // (steps * CACHE_LINE))
        spacing = (tile.share + (steps - 1)) >> steps.bit_length() - 1
        wanted = [builder.variable(tile.wanted.advance(I8, half * self._panel_bytes)) for half in (0, 1)]

        def prefetch(_: Value, half: int) -> None:
            for line in range(lines):
                builder.prefetch(wanted[half].value, line * CACHE_LINE)
            wanted[half].value = wanted[half].value.advance(I8, spacing)

        return prefetch
