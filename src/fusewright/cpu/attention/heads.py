"""What the emitters of attention and of its gradients share: heads, scratch and tiles."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar, Generic

from fusewright.cpu import dtypes, elementwise
from fusewright.cpu.attention.patterns import Pattern, find_pattern, may_have_pattern
from fusewright.cpu.attention.sequences import Pass, Sequences
from fusewright.cpu.expressions import Lanes
from fusewright.cpu.gemm.microkernels import Tile, tile_for
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.math import exp_nonpositive
from fusewright.cpu.transpose import block_size, transposed
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, product
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr
from fusewright.ir.formats import FLOAT32
from fusewright.ir.ops import Op
from fusewright.ir.routines.attention import Attention
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import BOOL, F32, Type, Value

Span = tuple[Value, Value]  # the first and how many
# Wider tiles are no faster, and would leave more lanes idle on a short sequence or above a causal diagonal.
_MOST_LANES = 32
_MOST_VECTORS_COPIED_AT_ONCE = 8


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
