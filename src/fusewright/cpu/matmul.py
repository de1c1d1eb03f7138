"""Emits a contraction with its epilogue.

A task is one panel of columns times one block of rows. Its sums go from registers to a small
buffer, from which the epilogue takes them while they are hot.
"""

from collections.abc import Callable
from dataclasses import replace

from fusewright.cpu import dtypes
from fusewright.cpu.builder import CACHE_LINE, Function
from fusewright.cpu.emit import KernelFrame
from fusewright.cpu.expressions import Lanes
from fusewright.cpu.microkernel import LONGEST_RUN, Reader, Tile, dot_products, outer_products, tile_for, zeros
from fusewright.cpu.panels import Block, Panel, Panels
from fusewright.cpu.row_tiles import RowTiles
from fusewright.cpu.target import Target
from fusewright.cpu.values import I8, Value
from fusewright.ir import arith, expr
from fusewright.ir.bounds import less_equal
from fusewright.ir.contraction import Contraction, ContractionKernel
from fusewright.ir.index import Index, Var, hint, product, variables

# Up to this many rows, dot products with a live weight in place beat transposing it into panels.
_MOST_DOT_ROWS = 40
_DOT_COLUMNS = 4
_BAND_LINES, _BAND_PANELS = 8, 16
_MOST_BLOCK_ROWS = 768
_TASKS_PER_THREAD = 12
_BYTES_AHEAD = 4096
# With this many passes over a panel, each one's share of the next is a few lines, fetched ahead of its inner loop.
_FEWEST_VISITS_TO_FETCH_AT_ONCE = 24
# A transposed left-hand side is packed if this many panels will read it.
_FEWEST_PANELS_TO_PACK_ROWS = 4
_PACKED_ROWS_BYTES, _FEWEST_PACKED_ROWS = 1 << 21, 96


def tile_of(contraction: Contraction, target: Target) -> Tile:
    return tile_for(target, dtypes.register_type(contraction.result.dtype), contraction.columns)


def emit_contraction(name: str, kernel: ContractionKernel, target: Target) -> tuple[Function, Index]:
    """The function, and the scratch that each of its threads needs."""
    emitter = _ContractionEmitter(KernelFrame(name, kernel, target), kernel)
    return emitter.run(), emitter.scratch_bytes


class _ContractionEmitter:
    def __init__(self, frame: KernelFrame, kernel: ContractionKernel) -> None:
        self._frame, self._builder, self._values = frame, frame.builder, frame.values
        self._kernel, self._contraction = kernel, kernel.contraction
        contraction, target = kernel.contraction, frame.builder.target
        self._tile = tile = tile_of(contraction, target)
        self._element = tile.vector.element
        line_bytes, taps = tile.width * contraction.result.dtype.itemsize, hint(product(contraction.tap_sizes))
        longest = max(min(target.l2_bytes // 3 // line_bytes, LONGEST_RUN) // taps, 16)
        if isinstance(contraction.depth, int):
            parts = -(-contraction.depth // longest)
            longest = min(-(-contraction.depth // (parts * 16)) * 16, contraction.depth)
        self._run = longest
        self._in_parts = not less_equal(contraction.depth, longest)
        self._panels = Panels(self._values, contraction, tile, frame.scratch, longest)
        self._sums = frame.scratch.advance(I8, self._values.index(self._panels.scratch_bytes))
        self._packs_rows = (
            RowTiles.suit(contraction, tile) and hint(contraction.columns) >= _FEWEST_PANELS_TO_PACK_ROWS * tile.width
        )
        self._block_rows = self._most_block_rows(target)
        kept_rows = (
            max(self._block_rows if self._in_parts else 0, _MOST_DOT_ROWS, _BAND_PANELS * tile.rows) + 2 * tile.rows
        )
        self.scratch_bytes = arith.round_up(self._panels.scratch_bytes + kept_rows * line_bytes, CACHE_LINE)
        self._row_tiles = None
        if self._packs_rows:
            start = frame.scratch.advance(I8, self._values.index(self.scratch_bytes))
            self._row_tiles = RowTiles(self._values, contraction, tile, start, self._block_rows)
            self.scratch_bytes += self._row_tiles.scratch_bytes

    def _most_block_rows(self, target: Target) -> int:
        """Short blocks keep the left-hand side in cache across panels, but each block packs again."""
        contraction = self._contraction
        rhs_bytes = hint(contraction.rhs.numel) * contraction.result.dtype.itemsize
        rows = (96 if contraction.packed else 384) if rhs_bytes <= target.l2_bytes // 2 else _MOST_BLOCK_ROWS
        if self._packs_rows:
            fitting = _PACKED_ROWS_BYTES // (hint(contraction.depth) * contraction.result.dtype.itemsize)
            rows = min(rows, max(fitting, _FEWEST_PACKED_ROWS))
        return min(rows, contraction.rows) if isinstance(contraction.rows, int) else rows

    def run(self) -> Function:
        builder, contraction, rows = self._builder, self._contraction, self._contraction.rows
        adjacent = contraction.lhs.strides[-1] == contraction.rhs.strides[-1] == 1 and not contraction.tap_sizes
        special: Callable[[Block, Value, Value], None]
        if contraction.packed is not None:
            few, special = self._tile.rows, self._one_tile
        elif contraction.rhs.strides[1] == 1 and not contraction.tap_sizes and not adjacent:
            few, special = self._tile.rows, self._bands
        else:
            few, special = _MOST_DOT_ROWS if adjacent else 0, self._dots
        span = _BAND_PANELS if special == self._bands else 1
        if less_equal(rows, few):
            self._tasks(special, span)
        elif less_equal(few + 1, rows) or not few:
            self._tasks(self._tiles, 1)
        else:
            is_few = self._values.index(rows) <= few
            with builder.when(is_few):
                self._tasks(special, span)
            with builder.when(~is_few):
                self._tasks(self._tiles, 1)
        return self._frame.finish()

    def _tasks(self, body: Callable[[Block, Value, Value], None], most_panels: int) -> None:
        """Emits `body(block, first row, row after the last)` for this thread's tasks."""
        builder, index, contraction, tile = self._builder, self._values.index, self._contraction, self._tile
        threads, rows, columns = self._frame.threads, index(contraction.rows), index(contraction.columns)
        panels, batch = index(arith.ceil_div(contraction.columns, tile.width)), index(contraction.batch)
        span = builder.integer(tile.width)
        if most_panels > 1:
            parts = (panels + threads * most_panels - 1) // (threads * most_panels) * threads
            span = (panels + parts - 1) // parts * tile.width
            panels = (columns + span - 1) // span
        blocks = index(arith.ceil_div(contraction.rows, self._block_rows))
        tasks = batch * blocks * panels
        uneven = (tasks < threads * _TASKS_PER_THREAD) & (tasks % threads).ne(0) & (rows >= threads * (2 * tile.rows))
        blocks = builder.max(builder.select(uneven, (blocks + threads - 1) // threads * threads, blocks), 1)
        height = ((rows + blocks - 1) // blocks + (tile.rows - 1)) // tile.rows * tile.rows
        with builder.loop(*self._frame.share(batch * blocks * panels)) as task:
            column, first = task % panels * span, task // panels % blocks * height
            width, depth = builder.min(columns - column, span), index(contraction.depth)
            with builder.when(first < rows):
                block = Block(task // panels // blocks, column, width, builder.integer(0), depth)
                body(block, first, builder.min(first + height, rows))

    def _lhs(self, batch: Value, row: Value, k: Value) -> Value:
        contraction = self._contraction
        axes = Var(contraction.batch), Var(contraction.rows), Var(contraction.depth)
        with self._values.at(dict(zip(axes, (batch, row, k), strict=True))):
            taps = [0] * len(contraction.tap_sizes)
            index = contraction.lhs.address([axes[0], *arith.unflatten(axes[1], contraction.row_sizes), *taps, axes[2]])
            return self._values.address(contraction.lhs.buffer, index)

    def _each_height(self, left: Value, tallest: int, emit: Callable[[int], None]) -> None:
        """Emits a tile for each height that the last rows may need. Rows beyond the end repeat the last one."""
        rows = self._contraction.rows
        if isinstance(rows, int):
            heights = sorted({min(rows, tallest), rows % tallest} - {0})
        else:
            heights = sorted({1, tallest // 2, tallest})
        for lower, height in zip([0, *heights], heights, strict=False):
            fits = left > lower if height == heights[-1] else (left > lower) & (left <= height)
            with self._builder.when(fits):
                emit(height)

    def _tiles(self, whole: Block, first: Value, stop: Value) -> None:
        builder, tile = self._builder, self._tile
        if self._row_tiles is not None:
            self._row_tiles.pack(self._lhs(whole.batch, first, builder.integer(0)), first, stop)
        with builder.loop(0, self._values.extent(self._contraction.depth), self._run) as k:
            block = Block(whole.batch, whole.column, whole.width, k, builder.min(whole.count - k, self._run))
            panel = self._panels.widened(block)
            visits = (stop - first + (tile.rows - 1)) // tile.rows
            with builder.loop(0, visits) as visit:
                row = first + visit * tile.rows
                sums = self._sums.advance(self._element, (row - first) * tile.width) if self._in_parts else self._sums
                with builder.when(k + self._run >= whole.count):
                    self._prefetch_epilogue(block, row)
                self._each_height(
                    stop - row,
                    tile.rows,
                    lambda height: self._multiply(block, panel, (row, stop), height, sums, (visit, visits)),
                )
                with builder.when(k + self._run >= whole.count):
                    self._epilogue(block, row, builder.min(row + tile.rows, stop), sums)

    def _one_tile(self, whole: Block, first: Value, stop: Value) -> None:
        """Each weight is used once, so it is widened in registers straight from memory."""
        builder = self._builder
        only = builder.integer(0), builder.integer(1)
        with builder.loop(0, self._values.extent(self._contraction.depth), self._run) as k:
            block = Block(whole.batch, whole.column, whole.width, k, builder.min(whole.count - k, self._run))
            self._panels.in_place(
                block,
                lambda panel: self._each_height(
                    stop - first,
                    self._tile.rows,
                    lambda height: self._multiply(block, panel, (first, stop), height, self._sums, only),
                ),
            )
        self._epilogue(whole, first, stop, self._sums)

    def _multiply(
        self, block: Block, panel: Panel, rows: tuple[Value, Value], height: int, out: Value, turn: tuple[Value, Value]
    ) -> None:
        builder, values, contraction, tile = self._builder, self._values, self._contraction, self._tile
        if self._row_tiles is None:
            starts = [self._lhs(block.batch, builder.min(rows[0] + at, rows[1] - 1), block.k) for at in range(height)]
            step = values.extent(contraction.lhs.strides[-1])
        else:
            starts, step = self._row_tiles.starts(turn[0], block.k, height), tile.rows
        sums = zeros(builder, tile.vector, height, tile.vectors)
        visits = max(-(-hint(contraction.rows) // tile.rows), 1)
        lines = -(
            -tile.width * (panel.dtype if visits == 1 else contraction.rhs.dtype).itemsize // (CACHE_LINE * visits)
        )
        ahead = self._panels.lookahead(block, *turn, lines)
        if visits >= _FEWEST_VISITS_TO_FETCH_AT_ONCE:
            self._panels.fetch_share(block, *turn)
            lines = 0
        next_rows = self._lhs(block.batch, rows[0] + tile.rows, block.k)
        row_stride = values.index(contraction.lhs.strides[len(contraction.row_sizes)])
        # Only a large tile leaves spare slots to work out where the next tile's rows lie.
        fetches_rows = visits > 1 and not (contraction.tap_sizes or self._packs_rows) and tile.rows * tile.vectors >= 24
        if visits == 1 and contraction.packed is not None:
            lines = 0  # one pass over adjacent memory, which the hardware follows best by itself
        tap_axis = Var(product(contraction.tap_sizes))
        tap_strides = contraction.lhs.strides[1 + len(contraction.row_sizes) : -1]
        with builder.loop(0, values.extent(tap_axis.extent)) as tap, values.at({tap_axis: tap}):
            shift = values.index(arith.dot(arith.unflatten(tap_axis, contraction.tap_sizes), tap_strides))

            def line(k: Value) -> list[Value]:
                for number in range(lines):
                    builder.prefetch(ahead.start, (tap * block.count + k) * ahead.step + ahead.gap * number, level=2)
                if fetches_rows:
                    builder.prefetch(next_rows.advance(self._element, (k & 7) * row_stride + k))
                return self._panels.line(panel, tap, k)

            pointers = [start.advance(self._element, shift) for start in starts]
            outer_products(builder, sums, pointers, step, block.count, line)
        totals = [total for row_sums in sums for total in row_sums]
        places = [out.advance(self._element, number * tile.vector.lanes) for number in range(len(totals))]
        if self._in_parts:
            with builder.when(block.k > 0):
                for total, place in zip(totals, places, strict=True):
                    builder.store(total.value + builder.load(tile.vector, place), place)
        with builder.when(block.k.eq(0)):
            for total, place in zip(totals, places, strict=True):
                builder.store(total.value, place)

    def _bands(self, block: Block, first: Value, stop: Value) -> None:
        """Reads a weight that is adjacent along its columns in place, a few of its lines at a time."""
        builder, tile, rhs = self._builder, self._tile, self._contraction.rhs
        stored, wide = dtypes.memory_type(rhs.dtype), self._element.times(tile.width)
        step, line_step = self._values.extent(self._contraction.lhs.strides[-1]), self._values.index(rhs.strides[-1])
        is_even = arith.is_multiple(self._contraction.columns, tile.width)

        def multiply(height: int) -> None:
            with builder.loop(0, block.count, _BAND_LINES) as k, builder.loop(0, block.width, tile.width) as column:
                rows = [self._lhs(block.batch, builder.min(first + at, stop - 1), k) for at in range(height)]
                start = self._panels.source(block.batch, block.column + column, k)
                mask = None if is_even else builder.first_lanes(block.width - column, tile.width)

                def line(at: Value) -> list[Value]:
                    raw = builder.load(stored.times(tile.width), start.advance(stored, at * line_step), mask)
                    return [dtypes.from_memory(raw, rhs.dtype)]

                sums = zeros(builder, wide, height, 1)
                outer_products(builder, sums, rows, step, builder.min(block.count - k, _BAND_LINES), line)
                for at, (total,) in enumerate(sums):
                    place = self._sums.advance(self._element, column * tile.rows + at * tile.width)
                    builder.store(total.value + builder.select(k > 0, builder.load(wide, place), 0), place)

        self._each_height(stop - first, tile.rows, multiply)
        with builder.loop(0, block.width, tile.width) as column:
            panel = replace(block, column=block.column + column, width=builder.min(block.width - column, tile.width))
            self._epilogue(panel, first, stop, self._sums.advance(self._element, column * tile.rows))

    def _dots(self, block: Block, first: Value, stop: Value) -> None:
        builder, contraction, tile = self._builder, self._contraction, self._tile
        rhs, tallest, zero = contraction.rhs, builder.target.registers // 16 + 2, builder.integer(0)
        stored, count = dtypes.memory_type(rhs.dtype), min(_DOT_COLUMNS, tile.width)
        column_bytes = self._values.index(rhs.strides[1] * rhs.dtype.itemsize)

        def lhs_reader(start: Value) -> Reader:
            return lambda k, mask: builder.load(tile.vector, start.advance(self._element, k), mask)

        def rhs_reader(start: Value, ahead: Value | None) -> Reader:
            def read(k: Value, mask: Value | None) -> Value:
                place = start.advance(stored, k)
                if ahead is not None:
                    builder.prefetch(place, ahead, level=2)
                return dtypes.from_memory(builder.load(stored.times(tile.vector.lanes), place, mask), rhs.dtype)

            return read

        # Columns taken together lie far apart, so that each moves through a long run of memory.
        spacing = (block.width + (count - 1)) // count
        with builder.loop(0, spacing) as column, builder.loop(first, stop, tallest) as row:
            offsets = [builder.min(column + spacing * at, block.width - 1) for at in range(count)]
            # The passes over these columns take turns at fetching the next ones.
            fetched = -(-count // max(-(-hint(contraction.rows) // tallest), 1))
            turn = builder.min((row - first) // tallest * fetched, count - fetched)
            lead = (_BYTES_AHEAD + column_bytes - 1) // builder.max(column_bytes, 1)
            jump = builder.select(column + lead < spacing, builder.integer(0), tile.width - spacing)
            ahead = column_bytes * (turn * spacing + lead + jump)
            readers = [
                rhs_reader(
                    self._panels.source(block.batch, block.column + at, zero), ahead if number < fetched else None
                )
                for number, at in enumerate(offsets)
            ]

            def multiply(height: int) -> None:
                rows = [
                    lhs_reader(self._lhs(block.batch, builder.min(row + at, stop - 1), zero)) for at in range(height)
                ]
                depth = self._values.extent(contraction.depth)
                for at, sums in enumerate(dot_products(builder, tile.vector, rows, readers, depth)):
                    line = self._sums.advance(self._element, (row - first + at) * tile.width)
                    for lane, offset in enumerate(offsets):
                        builder.store(sums.lane(lane), line.advance(self._element, offset))

            self._each_height(stop - row, tallest, multiply)
        self._epilogue(block, first, stop, self._sums)

    def _prefetch_epilogue(self, block: Block, first: Value) -> None:
        """Asks for the lines that a tile's epilogue will touch, which arrive while it is multiplied."""
        kernel, tile = self._kernel, self._tile
        tiled = [
            (buffer, index)
            for buffer, index in dict.fromkeys(kernel.epilogue.accesses)
            if {*kernel.axes[1:]} <= variables(index) and not expr.lookup_values(index)
        ]
        with (
            self._builder.loop(first, first + tile.rows) as row,
            self._values.at(dict(zip(kernel.axes, (block.batch, row, block.column), strict=True))),
        ):
            for buffer, index in tiled:
                for offset in range(0, tile.width * buffer.dtype.itemsize, CACHE_LINE):
                    self._builder.prefetch(self._values.address(buffer, index), offset, level=2)

    def _epilogue(self, block: Block, first: Value, stop: Value, sums: Value) -> None:
        builder, values, kernel, width = self._builder, self._values, self._kernel, self._tile.width

        def run(row: Value, offset: Value, lanes: int, mask: Value | None) -> None:
            at = dict(zip(kernel.axes, (block.batch, row, block.column + offset), strict=True))
            with values.at(at, Lanes(kernel.axes[2], lanes, mask)):
                place = sums.advance(self._element, (row - first) * width + offset)
                values.known[expr.load(kernel.total, 0)] = builder.load(self._element.times(lanes), place)
                self._frame.run_block(kernel.epilogue.statements)

        if not less_equal(self._contraction.columns, width - 1):
            with builder.when(block.width.eq(width)), builder.loop(first, stop) as row:
                run(row, builder.integer(0), width, None)
        if not arith.is_multiple(self._contraction.columns, width):
            lanes = self._tile.vector.lanes
            with (
                builder.when(block.width < width),
                builder.loop(first, stop) as row,
                builder.loop(0, block.width, lanes) as offset,
            ):
                run(row, offset, lanes, builder.first_lanes(block.width - offset, lanes))
