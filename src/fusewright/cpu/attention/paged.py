"""Emits attention on a cache in blocks. One kernel serves decoding and prompts.

A *row* is one query: a token of a strip, and a head of those that share the task's keys. Lanes hold keys.

    for each chunk of the task's blocks         four of them, at fixed places of the text
        for each tile of rows                   scores = queries @ keys
        for each row                            an online softmax turns them into weights
        for each tile of rows                   sums += weights @ values

A row's result has the same bits in any company. Each sum takes its terms in the order of their places, chunks do not
move with the strip, and a key that a row does not see adds zero.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

from fusewright.cpu import elementwise
from fusewright.cpu.attention.paged_codes import CodedTiles, multiplies_codes
from fusewright.cpu.attention.paged_tiles import CHUNK, CHUNK_BLOCKS, TALLEST_TILE, Chunk, PagedTiles
from fusewright.cpu.attention.pages import address, each_piece, emit_gather, emit_store, load_index
from fusewright.cpu.attention.strips import Task, each_task
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.math import exp_nonpositive
from fusewright.ir.algebra.index import hint
from fusewright.ir.ops import Op
from fusewright.ir.routines.paged import BLOCK, Paged, PagedAttention, PagedGather, PagedStore, Section
from fusewright.llvm.builder import CACHE_LINE, Function
from fusewright.llvm.ssa import BOOL, F32, I8, I32, PTR, Value
from fusewright.llvm.target import Target

_MOST_ROWS = 48
# Tokens of a strip all visit the keys of its last, so a longer one wastes more under a causal mask.
_MOST_TOKENS = 24
_LOWEST_EXPONENT = -80  # of a weight that is kept; times a scale, a smaller one could be subnormal, and so slow
# A score may exceed its row's shift by so much. The shift then seldom changes after the first chunk.
_LARGEST_EXCESS = 4.0
_LINE = F32.times(BLOCK)


def emit_paged(name: str, step: Paged, target: Target) -> tuple[Function, int]:
    """Gives the kernel of any step on a pool, and the bytes of scratch that each of its threads needs."""
    frame = KernelFrame(name, step, target)
    if isinstance(step, PagedStore):
        return emit_store(frame, step), 0
    if isinstance(step, PagedGather):
        return emit_gather(frame, step), 0
    assert isinstance(step, PagedAttention)
    emitter = _PagedEmitter(frame, step)
    return emitter.run(), emitter.scratch_bytes


class _Row(NamedTuple):
    number: Value
    token: Value
    head: Value


class _PagedEmitter:
    def __init__(self, frame: KernelFrame, attention: PagedAttention) -> None:
        self._frame = frame
        self._builder = frame.builder
        self._attention = attention
        self._width = attention.layout.value_width
        self._group = hint(attention.query.sizes[1]) // hint(attention.pool.sizes[1])
        self._parts = hint(attention.result.sizes[2])
        self._most_tokens = 1 if attention.is_one_token else min(max(_MOST_ROWS // self._group, 1), _MOST_TOKENS)
        most_rows = self._most_tokens * self._group
        self.scratch_bytes = 0
        # The last tile may reach beyond the last row.
        self._scores = self._reserve((most_rows + TALLEST_TILE) * CHUNK)
        self._sums = self._reserve((most_rows + TALLEST_TILE) * self._width + BLOCK)
        self._totals = self._reserve(most_rows * BLOCK)
        self._shifts = self._reserve(most_rows)
        self._queries = self._reserve(most_rows * attention.layout.key_width)
        tiles = CodedTiles if multiplies_codes(attention.layout, frame.builder.target) else PagedTiles
        self._tiles = tiles(frame.builder, attention.layout, self._scores, self._sums, self._group, most_rows)

    def _reserve(self, floats: int) -> Value:
        start = self._frame.scratch.advance(I8, self.scratch_bytes)
        self.scratch_bytes += -(-4 * floats // CACHE_LINE) * CACHE_LINE
        return start

    def run(self) -> Function:
        each_task(self._frame, self._attention, self._most_tokens, self._run_task)
        return self._frame.finish()

    def _run_task(self, task: Task) -> None:
        """A hidden value that is not finite spoils a sum even at a weight of zero. The task then runs again, with care.

        Codes are always finite, and the scales of hidden ones are passed over.
        """
        builder = self._builder
        if self._attention.layout.values.has_scales:
            self._attend(task, None)
            self._store(task)
            return
        is_careful = builder.variable(builder.constant(BOOL, False))
        with builder.repeat(lambda: is_careful.value):
            self._attend(task, is_careful.value)
            is_careful.value = ~self._store(task) & ~is_careful.value

    def _row(self, task: Task, number: Value) -> _Row:
        return _Row(
            number, task.strip.first_token + number // self._group, task.first_query_head + number % self._group
        )

    def _each_row(self, task: Task, emit: Callable[[_Row], None]) -> None:
        with self._builder.loop(0, task.rows) as number:
            emit(self._row(task, number))

    def _sums_of(self, row: _Row, column: Value) -> Value:
        return self._sums.advance(F32, row.number * self._width + column)

    def _attend(self, task: Task, is_careful: Value | None) -> None:
        builder = self._builder
        strip = task.strip
        rows = task.rows
        self._clear(rows)

        def blocks_before(block: Value) -> Value:
            """How many of the task's part lie before a block of the text."""
            return (block + (self._parts - 1) - task.part) // self._parts

        def query(number: Value) -> Value:
            row = self._row(task, number)
            return address(self._frame, self._attention.query, row.token, row.head)

        queries = self._tiles.prepare_queries(rows, query, self._queries)
        first = blocks_before(strip.start // BLOCK)
        stop = blocks_before((strip.stop + (BLOCK - 1)) // BLOCK)
        has_keys = (first < stop) & (strip.start < strip.stop)
        with builder.when(has_keys), builder.loop(first & -CHUNK_BLOCKS, stop, CHUNK_BLOCKS) as start:
            chunk = self._chunk(task, start, first, stop)
            with builder.when(start <= first):
                self._tiles.prefetch_keys(chunk)
            self._tiles.multiply_keys(chunk, rows, queries)
            self._softmax(task, chunk)
            with nullcontext() if is_careful is None else builder.when(~is_careful):
                self._tiles.multiply_values(chunk, rows)
            if is_careful is not None:
                with builder.when(is_careful, rarely=True):
                    self._each_row(task, lambda row: self._add_visible_values(chunk, row))

    def _clear(self, rows: Value) -> None:
        builder = self._builder
        zeros = builder.constant(_LINE, 0)
        with builder.loop(0, (rows + (TALLEST_TILE - 1)) * self._width, BLOCK) as at:
            builder.store(zeros, self._sums.advance(F32, at))
        with builder.loop(0, rows) as row:
            builder.store(zeros, self._totals.advance(F32, row * BLOCK))
            builder.store(builder.constant(F32, -math.inf), self._shifts.advance(F32, row))

    def _chunk(self, task: Task, start: Value, first: Value, stop: Value) -> Chunk:
        """The chunk from block `start` of a part whose blocks `first` to `stop` matter. Others repeat those."""
        builder = self._builder
        attention = self._attention
        index = self._frame.values.index
        pages = builder.stack(PTR, 2 * CHUNK_BLOCKS)
        places = []
        for at in range(2 * CHUNK_BLOCKS):
            number = builder.max(builder.min(start + at, stop - 1), first) * self._parts + task.part
            entry = [task.strip.text, builder.min(number, index(attention.tables.sizes[1] - 1))]
            block = load_index(self._frame, attention.tables, entry, index(attention.pool.sizes[0] - 1))
            builder.store(address(self._frame, attention.pool, block, task.head), pages.advance(PTR, at))
            places.append(number * BLOCK)
        return Chunk(
            pages=pages,
            places=places[:CHUNK_BLOCKS],
            first=builder.max(first - start, 0),
            stop=builder.min(stop - start, CHUNK_BLOCKS),
            origin=(start * self._parts + task.part) * BLOCK,
            spacing=self._parts * BLOCK,
            seen=(task.strip.start, task.strip.stop),
        )

    def _scales(self, chunk: Chunk, section: Section) -> Value | None:
        if not section.has_scales:
            return None
        starts = [chunk.page(at).advance(I8, section.start) for at in range(CHUNK_BLOCKS)]
        return self._builder.concatenate([self._builder.load(_LINE, each) for each in starts])

    def _visible(self, chunk: Chunk, token: Value) -> Value:
        builder = self._builder
        nothing = builder.data(bytes(BLOCK))
        flags = []
        for at, place in enumerate(chunk.places):
            is_present = (chunk.first <= at) & (chunk.stop > at)
            start = builder.select(is_present, address(self._frame, self._attention.mask, token, place), nothing)
            flags.append(builder.load(I8.times(BLOCK), start).ne(0))
        return builder.concatenate(flags)

    def _softmax(self, task: Task, chunk: Chunk) -> None:
        """Turns products into weights. In two short loops, the CPU overlaps more rows than in one."""
        builder = self._builder
        attention = self._attention
        key_scales = self._scales(chunk, attention.layout.keys)
        value_scales = self._scales(chunk, attention.layout.values)
        factors = attention.scale if key_scales is None else key_scales * attention.scale

        with builder.loop(0, task.strip.tokens) as number:
            token = task.strip.first_token + number
            visible = self._visible(chunk, token)
            with builder.loop(0, task.query_heads) as member:
                row = _Row(number * self._group + member, token, task.first_query_head + member)
                line = self._scores.advance(F32, row.number * CHUNK)
                scores = self._modified(builder.load(F32.times(CHUNK), line) * factors, chunk, row)
                scores = builder.select(visible, scores, -math.inf)
                builder.store(scores, line)
                self._update_shift(row, scores)

        def weigh(row: _Row) -> None:
            line = self._scores.advance(F32, row.number * CHUNK)
            scores = builder.load(F32.times(CHUNK), line)
            shift = builder.load(F32, self._shifts.advance(F32, row.number))
            # While all scores are hidden the shift must not be infinite too.
            weights = exp_nonpositive(scores - builder.select(shift.eq(-math.inf), 0, shift), _LOWEST_EXPONENT)
            total = self._totals.advance(F32, row.number * BLOCK)
            builder.store(builder.load(_LINE, total) + builder.fold(weights, Value.__add__, BLOCK), total)
            if value_scales is not None:
                weights = builder.select(scores.eq(-math.inf), 0, weights * value_scales)
            builder.store(weights, line)

        self._each_row(task, weigh)

    def _update_shift(self, row: _Row, scores: Value) -> None:
        """A shift is taken off a row's scores: the largest so far, or nearly. A new one shrinks what it has summed."""
        builder = self._builder
        place = self._shifts.advance(F32, row.number)
        previous = builder.load(F32, place)
        largest = builder.fold(scores, builder.max, builder.target.lanes(32))
        with builder.when(builder.any(largest > previous + _LARGEST_EXCESS)):
            shift = builder.fold(largest, builder.max)
            builder.store(shift, place)
            with builder.when(previous > -math.inf):
                decay = exp_nonpositive((previous - shift).splat(largest.type.lanes), _LOWEST_EXPONENT).lane(0)
                total = self._totals.advance(F32, row.number * BLOCK)
                builder.store(builder.load(_LINE, total) * decay, total)

                def shrink(column: Value, count: int) -> None:
                    sums = self._sums_of(row, column)
                    builder.store(builder.load(F32.times(count), sums) * decay, sums)

                each_piece(builder, self._width, CHUNK, shrink)

    def _modified(self, scores: Value, chunk: Chunk, row: _Row) -> Value:
        builder = self._builder
        attention = self._attention
        if attention.softcap is not None:
            scores = elementwise.apply(Op.TANH, [scores / attention.softcap]) * attention.softcap
        if attention.bias is None:
            return scores
        biases = []
        for place in chunk.places:
            inside = builder.first_lanes(self._frame.values.index(attention.length) - place, BLOCK)
            biases.append(builder.load(_LINE, address(self._frame, attention.bias, row.head, row.token, place), inside))
        return scores + builder.concatenate(biases)

    def _add_visible_values(self, chunk: Chunk, row: _Row) -> None:
        def is_visible(place: Value) -> Value:
            return self._builder.load(I8, address(self._frame, self._attention.mask, row.token, place)).ne(0)

        self._tiles.add_chosen_values(chunk, row.number, is_visible)

    def _store(self, task: Task) -> Value:
        """Writes the task's results, and says whether all their sums are finite."""
        builder = self._builder
        attention = self._attention
        are_finite = builder.variable(builder.constant(BOOL, True))

        def store(row: _Row) -> None:
            where = row.token, row.head, task.part
            total = builder.fold(builder.load(_LINE, self._totals.advance(F32, row.number * BLOCK)), Value.__add__)
            factor: Value | float = 1.0
            if attention.statistics is None:
                factor = 1 / builder.select(total.eq(0), 1, total)
            else:
                shift = builder.load(F32, self._shifts.advance(F32, row.number))
                builder.store(shift, address(self._frame, attention.statistics, *where, 0))
                builder.store(total, address(self._frame, attention.statistics, *where, 1))

            def copy(column: Value, count: int) -> None:
                sums = builder.load(F32.times(count), self._sums_of(row, column))
                # A finite number times 0 has no bit set but its sign.
                are_finite.value = are_finite.value & ~builder.any(((sums * 0).bitcast(I32) << 1).ne(0))
                # Hidden keys may have changed the sign of a zero. Adding 0 makes it positive.
                builder.store((sums + 0) * factor, address(self._frame, attention.result, *where, column))

            each_piece(builder, self._width, BLOCK, copy)

        self._each_row(task, store)
        return are_finite.value
