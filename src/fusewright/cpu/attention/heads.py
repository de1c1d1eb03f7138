"""What the emitters of attention and of its gradients share: heads, scratch and tiles."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import ClassVar, Generic, NamedTuple

from fusewright.cpu import dtypes, elementwise
from fusewright.cpu.attention.lookahead import FLOATS_OF_QUEUE, Lookahead
from fusewright.cpu.attention.patterns import Pattern, find_pattern, may_have_pattern
from fusewright.cpu.attention.rounded import Codes, fewest_rows, round_tile
from fusewright.cpu.attention.sequences import Pass, Sequences
from fusewright.cpu.expressions import Lanes
from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.inner_loops import SUMS_THAT_HIDE_LATENCY, Unrolling, outer_products, zeros
from fusewright.cpu.gemm.microkernels import Tile, tile_for
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.math import exp_nonpositive
from fusewright.cpu.transpose import block_size, transposed
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, hint, product
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr
from fusewright.ir.formats import FLOAT32, INT16
from fusewright.ir.ops import Op
from fusewright.ir.routines.attention import Attention
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import BOOL, F32, I32, Type, Value

Span = tuple[Value, Value]  # the first and how many
# Wider tiles are no faster, and would leave more lanes idle on a short sequence or above a causal diagonal.
_MOST_LANES = 32
_MOST_VECTORS_COPIED_AT_ONCE = 8
# Forward and backward round differently, so beyond this a peaked softmax has less precise gradients than in TF32.
_TOLERANCE_OF_SCORES = 2.0**-10


# Calls its argument with the first of each strip of a factor's rows, and all of them.
Strips = Callable[[Callable[[Value, list[Value]], None]], None]


class Factor(NamedTuple):
    """The left factor of a product, which is some rows of a view or their transpose, times `scale`."""

    start: Value
    row_step: Value | int
    term_step: Value | int
    terms: Value | int
    # Takes a strip's first row, and gives what its float product prefetches. By default that is the lookahead's queue.
    prefetcher: Callable[[Value], Callable[[Value], None]] | None = None
    scale: float = 1
    codes: Codes | None = None
    tolerance: float | None = None  # the largest error that the codes may give a sum, however large its terms


class HeadEmitter(Generic[Pass]):
    _LOWEST_EXPONENT: ClassVar[int]  # of a weight that is kept
    _attention: Pass  # if it is packed, the current sequence's part
    _sequences: Sequences[Pass] | None

    def __init__(self, frame: KernelFrame, attention: Pass) -> None:
        self._frame = frame
        self._builder = frame.builder
        self._values = frame.values
        self._sequences = Sequences(frame, attention) if attention.is_packed else None
        self._attention = attention if self._sequences is None else self._sequences.current
        self._masks = self._attention.masks
        self._head: Var = Var(product(attention.query.sizes[:-2]))
        self.scratch_bytes: Index = 0
        self._may_have_pattern: bool = may_have_pattern(attention)
        self._may_be_causal: bool = attention.is_causal or self._may_have_pattern
        stated = (frame.builder.constant(BOOL, each) for each in (True, attention.is_causal))
        self._stated_pattern = Pattern(*stated)
        self._pattern = self._stated_pattern  # of the current head

    @contextmanager
    def _each_run_of_tasks(self, per_head: Index, cost: Index, *, together: int = 1) -> Iterator[tuple[Value, Value]]:
        """Gives the start and the stop of each run of this thread's tasks. A dense batch has one run.

        So many heads `together` have `per_head` tasks, which are numbered as if all sequences had as many. The `cost`
        of a task only has to compare well with that of another sequence's.
        """
        index = self._values.index
        if self._sequences is None:
            yield self._frame.share(index(arith.floor_div(self._head.extent, together)) * index(per_head))
            return
        tasks = arith.floor_div(product(self._attention.query.sizes[1:-2]), together) * per_head
        with self._sequences.each_share(tasks, cost) as (sequence, start, stop):
            before = sequence * index(tasks)
            yield before + start, before + stop

    def _reserve(self, floats: Index) -> Value:
        start = self._frame.scratch.advance(F32, self._values.index(self.scratch_bytes) // 4)
        self.scratch_bytes += arith.round_up(floats * 4, CACHE_LINE)
        return start

    def _at(self, view: Strided, row: Value | int = 0, column: Value | int = 0) -> Value:
        """The address of an element of the current head."""
        leading: list[Index] = arith.unflatten(self._head, self._attention.query.sizes[:-2])
        start = self._values.address(view.buffer, view.address([*leading, 0, 0]))
        row_stride, column_stride = map(self._values.index, view.strides[-2:])
        return start.advance(dtypes.memory_type(view.dtype), row_stride * row + column_stride * column)

    def _weights(self, shifted_scores: Value) -> Value:
        """The exponentials of scores, but zero for any so small that its products could be subnormal, and so slow."""
        return exp_nonpositive(shifted_scores, self._LOWEST_EXPONENT)

    def _shift(self, largest: Value) -> Value:
        """What to subtract from scores. While all are masked it must not be infinite too."""
        return self._builder.select(largest.eq(-math.inf), 0, largest)

    def _divisor(self, total: Value) -> Value:
        """What a row's weights are divided by, given their sum. That of a fully masked row is 0."""
        return self._builder.select(total.eq(0), 1, total) if self._attention.zeroes_masked_rows else total

    def _masked(self, products: Value, masks: dict[str, Value]) -> Value:
        return self._with_masks(products * self._attention.scale, masks)

    def _with_masks(self, scores: Value, masks: dict[str, Value]) -> Value:
        if "bias" in masks:
            scores += masks["bias"]
        return (
            self._builder.select(masks["hidden"].ne(0), self._attention.fill, scores) if "hidden" in masks else scores
        )


class ForwardEmitter(HeadEmitter[Attention]):
    _LOWEST_EXPONENT = -100

    def _finish(self, largest: Value, total: Value) -> tuple[Value, Value]:
        """The factor that normalises a row, and its log-sum-exp."""
        total = self._divisor(total)
        shift = largest if self._attention.is_partial else self._shift(largest)
        return 1 / total, shift + elementwise.apply(Op.LOG, [total])


class TileEmitter(HeadEmitter[Pass]):
    """Works on tiles in scratch, whose lines are as wide as the register tile."""

    _tile: Tile  # the one that code is being emitted for
    _full_tile: Tile
    _last_tile: Tile

    def __init__(self, frame: KernelFrame, attention: Pass) -> None:
        super().__init__(frame, attention)
        self._lookahead = Lookahead(self._builder, self._reserve(FLOATS_OF_QUEUE))

    def _queue(self, view: Strided, rows: Span, columns: Span | None = None) -> None:
        """Has the products that follow prefetch some rows of the current head."""
        index = self._values.index
        column, width = columns or (0, index(view.sizes[-1]))
        self._lookahead.add(self._at(view, rows[0], column), index(view.strides[-2] * 4), rows[1], width * 4)

    def _pattern_of(self, head: Value) -> Pattern:
        """That of the current sequence, which this is a head of."""
        if not self._may_have_pattern:
            return self._stated_pattern
        with self._values.at({self._head: head}):
            return find_pattern(self._values, self._attention, self._at)

    def _if_causal(self, causal: Value, otherwise: Value | int) -> Value:
        if not self._may_be_causal:
            return self._builder.integer(otherwise)
        return self._builder.select(self._pattern.is_causal, causal, otherwise)

    def _choose_tiles(self, length: Index) -> None:
        """Picks the tiles for the axis in the lanes. Its end may fill few of them, and then gets a narrower one."""
        target = self._builder.target
        is_packed = self._attention.is_packed
        lanes = min(length, _MOST_LANES) if isinstance(length, int) else _MOST_LANES
        self._tile = self._full_tile = tile_for(target, FLOAT32, lanes)
        left = length % self._tile.nr if isinstance(length, int) and not is_packed else 1
        self._last_tile = tile_for(target, FLOAT32, left) if left else self._tile

    def _each_width(self, count: Value, emit: Callable[[], None]) -> None:
        """Emits code for each tile that `count` lanes may take."""
        fewest = 0
        for tile in dict.fromkeys([self._last_tile, self._full_tile]):
            self._tile = tile
            with self._builder.when((count > fewest) & (count <= self._tile.nr)):
                emit()
            fewest = self._tile.nr

    @property
    def _wide(self) -> Type:
        return F32.times(self._tile.nr)

    def _evaluate(self, formula: Expr, query: Value, key: Value, lanes: Lanes, scores: Value | None = None) -> Value:
        """Emits one of the formulas, for a line of the current head whose lanes start at this query or key."""
        values = self._values
        formulas = self._attention.formulas
        assert formulas is not None
        head: list[Value] = [
            values.index(each) for each in arith.unflatten(self._head, self._attention.query.sizes[:-2])
        ]
        if self._sequences is not None:
            first_query, first_key = map(values.index, self._sequences.first_rows)
            query, key = first_query + query, first_key + key
        with values.at(dict(zip(formulas.axes, (*head, query, key), strict=True)), lanes):
            if formulas.score is not None and scores is not None:
                values.known[expr.load(formulas.score, 0)] = scores
            return values.value(formula).splat(lanes.count)

    def _lanes(self, axis: int, count: Value) -> Lanes:
        """The lanes of a formula: along the queries for an `axis` of -2, and along the keys for -1."""
        assert self._attention.formulas is not None
        var = self._attention.formulas.axes[axis]
        width = self._tile.nr
        is_even = arith.is_multiple(var.extent, width) and not self._attention.is_packed
        return Lanes(var, width, None if is_even else self._builder.first_lanes(count, width))

    def _line(self, tile: Value, number: Value) -> Value:
        return tile.advance(F32, number * self._tile.nr)

    def _each_square(self, columns: Value | Index, emit: Callable[[Value, Value | None], None]) -> None:
        """Calls `emit(first column, mask)` along rows, for a square's side at a time."""
        builder = self._builder
        size = self._square.lanes
        stop = columns if isinstance(columns, Value) else self._values.index(columns)
        whole = stop & -size
        with builder.loop(0, whole, size) as column:
            emit(column, None)
        if isinstance(columns, Value) or not arith.is_multiple(columns, size):
            with builder.when(whole < stop):
                emit(whole, builder.first_lanes(stop - whole, size))

    @property
    def _square(self) -> Type:
        """A row of what is transposed at once."""
        return F32.times(block_size(self._builder.target, F32))

    def _rows_of_square(self, view: Strided, rows: Span, lane: Value, column: Value) -> list[Value]:
        """Addresses of the rows from the `lane`-th on. Any beyond the last are the last again."""
        pitch = self._values.index(view.strides[-2])
        start = self._at(view, rows[0] + lane, column)
        last = (rows[1] - 1 - lane) * pitch
        return [start.advance(F32, self._builder.min(pitch * at, last)) for at in range(self._square.lanes)]

    def _rows_to_lanes(self, view: Strided, rows: Span, tile: Value, columns: Span | None = None) -> None:
        """Transposes rows into a tile, with a line for each column. It fills idle lanes too: stale ones may be slow."""
        builder = self._builder
        first_column, width = columns or (0, view.sizes[-1])

        # The lanes are the inner loop. Otherwise LLVM hoists the rows' addresses, and has no registers for them.
        def move(column: Value, mask: Value | None) -> None:
            with builder.loop(0, self._tile.nr, self._square.lanes) as lane:
                starts = self._rows_of_square(view, rows, lane, column + first_column)
                for at, line in enumerate(transposed([builder.load(self._square, each, mask) for each in starts])):
                    builder.store(line, self._line(tile, column + at).advance(F32, lane))

        self._each_square(width, move)

    def _lanes_to_rows(self, tile: Value, view: Strided, rows: Span, factors: Value | None = None) -> None:
        """The reverse, which multiplies each lane by one of the `factors` in memory."""
        builder = self._builder

        def move(column: Value, mask: Value | None) -> None:
            with builder.loop(0, rows[1], self._square.lanes) as lane:
                lines = (self._line(tile, column + at).advance(F32, lane) for at in range(self._square.lanes))
                square = [builder.load(self._square, line) for line in lines]
                if factors is not None:
                    factor = builder.load(self._square, factors.advance(F32, lane))
                    square = [each * factor for each in square]
                starts = self._rows_of_square(view, rows, lane, column)
                # Backwards, so that the last row overwrites the idle lanes that share its place.
                for start, part in reversed(list(zip(starts, transposed(square), strict=True))):
                    builder.store(part, start, mask)

        self._each_square(view.sizes[-1], move)

    def _multiply(self, left: Factor, tile: Value, strips: Strips, use: Callable[[Value, list[Value]], None]) -> None:
        """Multiplies a factor by a tile, in int16 if it can. `use` gets the first row of each strip, and its lines."""
        builder = self._builder

        def in_floats(first: Value, rows: list[Value]) -> None:
            starts = [left.start.advance(F32, each * left.row_step) for each in rows]
            prefetch = self._lookahead.prefetch if left.prefetcher is None else left.prefetcher(first)
            lines = self._products(self._tile, starts, left.term_step, left.terms, tile, prefetch)
            use(first, [each * left.scale for each in lines])

        is_done = builder.constant(BOOL, False) if left.codes is None else self._try_int16(left, tile, strips, use)
        with builder.when(~is_done):
            strips(in_floats)

    def _try_int16(self, left: Factor, tile: Value, strips: Strips, use: Callable[[Value, list[Value]], None]) -> Value:
        builder = self._builder
        codes = left.codes
        assert codes is not None
        register_tile = self._in_int16(self._tile)
        words = (left.terms + 1) >> 1
        is_done = builder.variable(builder.constant(BOOL, False))
        with builder.when(codes.is_usable):
            terms = builder.integer(left.terms)
            scales, is_usable = round_tile(tile, self._wide, terms, codes, self._tile_words)
            if left.tolerance is not None:
                is_usable &= ~builder.any(codes.largest_error(scales) > left.tolerance)
            is_done.value = is_usable
            # The loops leave no register for them.
            builder.store(scales * left.scale, self._tile_scales)

            def in_integers(first: Value, rows: list[Value]) -> None:
                starts = [codes.words.advance(I32, each * codes.row_step) for each in rows]
                prefetch = self._lookahead.prefetch
                sums = self._products(register_tile, starts, codes.word_step, words, self._tile_words, prefetch)
                of_lanes = builder.load(self._wide, self._tile_scales)
                of_rows = [builder.load(F32, codes.scales.advance(F32, each)) for each in rows]
                use(first, [each.to(F32) * own * of_lanes for each, own in zip(sums, of_rows, strict=True)])

            with builder.when(is_usable):
                strips(in_integers)
        return is_done.value

    def _in_int16(self, tile: Tile) -> Tile:
        return replace(tile, kernel=tile_for(self._builder.target, INT16, tile.nr).kernel)

    def _products(
        self,
        register_tile: Tile,
        rows: list[Value],
        step: Value | int,
        count: Value | int,
        tile: Value,
        prefetch: Callable[[Value], None],
        pitch: Value | int | None = None,
    ) -> list[Value]:
        """For each of the rows, a line of sums. The tile's lines lie side by side, or else `pitch` words apart."""
        builder = self._builder
        vector = register_tile.vector
        sums = zeros(builder, vector, len(rows), register_tile.vectors)

        def line(k: Value) -> list[Value]:
            start = tile.advance(F32, k * (register_tile.nr if pitch is None else pitch))
            return [builder.load(vector, start.advance(F32, at)) for at in range(0, register_tile.nr, vector.lanes)]

        unrolling = Unrolling(family_of(builder.target).unrolled_steps, prefetch=prefetch)
        outer_products(builder, register_tile.kernel, sums, rows, step, count, line, unrolling)
        return [builder.concatenate([total.value for total in row_sums]) for row_sums in sums]

    def _strips_of(self, count: Value) -> Strips:
        """Strips of MR rows. The last row is repeated to fill one."""
        builder = self._builder

        def each_strip(emit: Callable[[Value, list[Value]], None]) -> None:
            with builder.loop(0, count, self._tile.mr) as first:
                emit(first, [builder.min(first + at, count - 1) for at in range(self._tile.mr)])

        return each_strip

    @property
    def _tolerance_of_products(self) -> float:
        """Of queries and keys. A score's error is its weight's relative one, so large terms do not excuse it."""
        return _TOLERANCE_OF_SCORES / max(abs(self._attention.scale), sys.float_info.min)

    def _prepare_to_round(self, most_rows: int) -> None:
        """Reserves scratch for a rounded tile, which is multiplied by blocks of so many rows or by their transposes."""
        most_terms = max(most_rows, *(hint(each.sizes[-1]) for each in (self._attention.key, self._attention.value)))
        self._tile_words = self._reserve((most_terms + 1) // 2 * self._full_tile.nr)
        self._tile_scales = self._reserve(self._full_tile.nr)

    @property
    def _is_worth_rounding(self) -> Value:
        """A call with symbolic sizes, or a packed sequence, may be too short."""
        rows = (self._values.index(each.sizes[-2]) for each in (self._attention.query, self._attention.key))
        return self._builder.min(*rows) >= fewest_rows(self._attention, self._builder.target)

    def _each_strip(self, depth: Index, emit: Callable[[Value, list[Value]], None]) -> None:
        """Calls `emit(first, positions)` for MR positions of the depth at a time. The last may be repeated."""
        builder = self._builder
        height = self._tile.mr
        if not isinstance(depth, int):
            self._strips_of(self._values.index(depth))(emit)
            return
        whole = depth - depth % height
        rest = [depth % height]
        if whole and 0 < rest[0] * self._tile.vectors < SUMS_THAT_HIDE_LATENCY and rest[0] + 1 < height:
            # So low a strip would wait for its own sums, so the last two share their rows.
            whole = whole - height
            rest = [(height + rest[0] + 1) // 2, (height + rest[0]) // 2]
        if whole:
            with builder.loop(0, whole, height) as first:
                emit(first, [first + at for at in range(height)])
        for count in filter(None, rest):
            emit(builder.integer(whole), [builder.integer(whole + at) for at in range(count)])
            whole += count

    def _copy_row(self, source: Value | None, into: Value, length: Index) -> None:
        """Copies `length` floats, or zeros if there is no source."""
        builder = self._builder
        vector = self._tile.vector
        count = self._values.extent(length)
        if isinstance(length, int) and length <= _MOST_VECTORS_COPIED_AT_ONCE * vector.lanes:
            vector = F32.times(-(-length // vector.lanes) * vector.lanes)
        with builder.loop(0, count, vector.lanes) as at:
            is_even = arith.is_multiple(length, vector.lanes)
            mask = None if is_even else builder.first_lanes(builder.integer(count) - at, vector.lanes)
            part = (
                builder.constant(vector, 0) if source is None else builder.load(vector, source.advance(F32, at), mask)
            )
            builder.store(part, into.advance(F32, at), mask)

    def _is_visible(self, queries: Span, keys: Span) -> Value:
        """Whether the mask leaves any of these scores. Models often pass a causal mask instead of the flag."""
        builder = self._builder
        bias = self._attention.bias
        vector = self._tile.vector
        if bias is None or self._attention.hidden is not None:
            return builder.constant(BOOL, True)
        seen = builder.variable(builder.constant(BOOL.times(vector.lanes), False))
        with (
            builder.loop(0, 1 if bias.strides[-2] == 0 else queries[1]) as row,
            builder.when(~builder.any(seen.value)),
            builder.loop(0, keys[1], vector.lanes) as at,
        ):
            present = builder.first_lanes(keys[1] - at, vector.lanes)
            terms = builder.load(vector, self._at(bias, queries[0] + row, keys[0] + at), present)
            seen.value = seen.value | (terms.ne(-math.inf) & present)
        return builder.any(seen.value)
