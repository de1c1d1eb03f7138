"""Emits attention with an online softmax, which never stores more than one tile of scores.

Lanes hold queries. The softmax then needs no work across lanes, and keys and values are read one broadcast element
at a time. A single query has no lanes to fill, and has a kernel of its own.

    for each group of query tiles         as many of one head as fit in half of the L2 cache
      for each block of keys              copied or rounded once for the group
        for each tile of the group        scores, weights, and their products with the values

A tile's queries are read just before its first block, and its results are stored just after its last.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from fusewright.cpu.attention.heads import ForwardEmitter, Span
from fusewright.cpu.attention.masks import Survey, Surveyor
from fusewright.cpu.attention.patterns import Pattern
from fusewright.cpu.attention.products import Factor, ProductEmitter
from fusewright.cpu.attention.rounded import BlockRounder, admits_int16
from fusewright.cpu.attention.single_query import SingleQuery
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.transpose import WIDEST_BLOCK
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, typical
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr
from fusewright.ir.routines.attention import Attention
from fusewright.llvm.builder import Function, Variable
from fusewright.llvm.ssa import BOOL, F32, I32, Value
from fusewright.llvm.target import Target

_STRIPS_PER_BLOCK = 16
_FEWEST_KEYS_IN_A_BLOCK = 49  # the last block takes fewer along
_VECTORS_OF_WEIGHTS_AT_ONCE = 4
_FLOATS_IN_A_WAY = 1024  # of the L1 cache
_QUERIES_WORTH_A_COPY = 512
_KEYS_THAT_COST_AS_MUCH_AS_A_TILE = 12  # as starting and storing it


def emit_attention(name: str, attention: Attention, target: Target) -> tuple[Function, Index]:
    """Gives the kernel, and the bytes of scratch that each of its threads needs."""
    kind = SingleQuery if attention.longest[0] == 1 and attention.formulas is None else _QueryTiles
    emitter = kind(KernelFrame(name, attention, target), attention)
    return emitter.run(), emitter.scratch_bytes


class _Queries(NamedTuple):
    """One tile of queries, and what scratch holds of it from one block of keys to the next."""

    span: Span
    transposed: Value
    sums: Value
    largest: Value
    total: Value


class _Rows(NamedTuple):
    """A block of one head's keys or values. Once it is loaded, `start` gives its address, from its first key."""

    load: Callable[[Span], None]
    start: Callable[[Value], Value]
    pitch: Value | int


class _QueryTiles(ForwardEmitter, ProductEmitter[Attention]):
    def __init__(self, frame: KernelFrame, attention: Attention) -> None:
        super().__init__(frame, attention)
        attention = self._attention
        most_queries = attention.longest[0]
        target = frame.builder.target
        self._choose_tiles(most_queries)
        tile = self._full_tile
        self._keys_per_block = _STRIPS_PER_BLOCK * tile.mr
        self._most_keys = self._keys_per_block + _FEWEST_KEYS_IN_A_BLOCK - 1
        self._padded_depth = arith.round_up(attention.value.sizes[-1], WIDEST_BLOCK)
        self._state_lines = (attention.query.sizes[-1] + WIDEST_BLOCK, self._padded_depth + WIDEST_BLOCK, 1, 1)
        state = sum(self._state_lines) * tile.nr
        self._tiles_per_head = arith.ceil_div(attention.query.sizes[-2], tile.nr)
        self._most_tiles = max(target.l2_bytes // 2 // (4 * typical(state)), 1)
        self._states = self._reserve(state * arith.minimum(self._most_tiles, arith.ceil_div(most_queries, tile.nr)))
        self._scores = self._reserve((self._most_keys + WIDEST_BLOCK) * tile.nr)
        # One head's rows of a projection would evict each other. Values are read down all of them, and keys along few.
        is_one_set = typical(attention.key.strides[-2]) % _FLOATS_IN_A_WAY == 0
        self._keys = self._rows(attention.key, is_copied=is_one_set or typical(most_queries) > _QUERIES_WORTH_A_COPY)
        self._value_rows = self._rows(attention.value, is_copied=True)
        per_query = [name for name, view in self._masks.items() if view.strides[-2] != 0]
        self._mask_tiles = {name: self._reserve(self._most_keys * tile.nr) for name in per_query}
        self._blocks_per_head = arith.ceil_div(attention.key.sizes[-2], self._keys_per_block)
        tiles = self._tiles_per_head * self._blocks_per_head
        self._surveyor = Surveyor(self._values, attention, self._at, self._reserve, tiles) if self._masks else None
        self._key_codes = self._value_codes = None
        if admits_int16(attention, target):
            self._prepare_to_round(self._most_keys)
            rounder = functools.partial(BlockRounder, self._builder, self._reserve, most_rows=self._most_keys)
            self._key_codes = rounder(attention.key, plain=True)
            self._value_codes = rounder(attention.value, transposed=True)

    def _rows(self, view: Strided, *, is_copied: bool) -> _Rows:
        length = view.sizes[-1]
        if not is_copied or view.strides[-2] == length:
            return _Rows(lambda _: None, functools.partial(self._at, view), self._values.extent(view.strides[-2]))
        padded = arith.round_up(length, WIDEST_BLOCK)
        copy = self._reserve(self._most_keys * padded)
        pitch = self._values.extent(padded)

        def load(keys: Span) -> None:
            with self._builder.loop(0, keys[1]) as row:
                self._copy_row(self._at(view, keys[0] + row), copy.advance(F32, row * pitch), length)

        return _Rows(load, lambda _: copy, pitch)

    def run(self) -> Function:
        cost = self._attention.key.sizes[-2] + _KEYS_THAT_COST_AS_MUCH_AS_A_TILE
        with self._each_run_of_tasks(self._tiles_per_head, cost) as (start, stop):
            self._run_tasks(start, stop)
        return self._frame.finish()

    def _run_tasks(self, start: Value, stop: Value) -> None:
        builder = self._builder
        values = self._values
        per_head = values.index(self._tiles_per_head)
        task = builder.variable(start)
        pattern = self._pattern_of(start // per_head)
        with (
            builder.when(start < stop),
            builder.repeat(lambda: task.value < stop),
            values.at({self._head: task.value // per_head}),
        ):
            first = task.value % per_head
            left = builder.min(per_head - first, stop - task.value)
            groups = (left + (self._most_tiles - 1)) // self._most_tiles
            count = (left + groups - 1) // groups
            self._pattern = self._unless_it_hides_nan(pattern)
            self._attend((first, count), task.value // per_head)
            task.value = task.value + count

    def _unless_it_hides_nan(self, pattern: Pattern) -> Pattern:
        """A causal mask, unlike the flag, lets a NaN or infinity of this head's reach the queries before it."""
        builder = self._builder
        if not self._may_have_pattern:
            return pattern
        is_spoilt = builder.variable(builder.constant(BOOL, False))
        with builder.when(pattern.is_causal):
            is_spoilt.value = ~self._are_finite((builder.integer(0), self._values.index(self._attention.key.sizes[-2])))
        return Pattern(*map(functools.partial(builder.select, is_spoilt.value), self._stated_pattern, pattern))

    def _tile_span(self, tile: Value) -> Span:
        """The queries of a head's n-th tile."""
        builder = self._builder
        index = self._values.index
        width = self._full_tile.nr
        if self._may_be_causal:
            # Later tiles are longer, so they come first, last, second, and so on, and each pair is equal work.
            tile = builder.select((tile & 1).eq(0), tile >> 1, index(self._tiles_per_head) - 1 - (tile >> 1))
        return tile * width, builder.min(index(self._attention.query.sizes[-2]) - tile * width, width)

    def _block_at(self, key: Value) -> Span:
        left = self._values.index(self._attention.key.sizes[-2]) - key
        return key, self._builder.select(left > self._most_keys, self._keys_per_block, left)

    def _attend(self, group: Span, head: Value) -> None:
        builder = self._builder
        index = self._values.index
        keys = index(self._attention.key.sizes[-2])
        # With no key there is still one block, in which the results are stored.
        with builder.loop(0, builder.max(keys - (_FEWEST_KEYS_IN_A_BLOCK - 1), 1), self._keys_per_block) as key:
            block = self._block_at(key)
            is_last = (key + block[1]).eq(keys)
            is_loaded = builder.variable(builder.constant(BOOL, False))
            is_finite = self._once(lambda: self._are_finite(block))
            with builder.loop(0, group[1]) as number:
                self._look_ahead(head, group, number, block, is_last)
                *starts, lines = map(index, itertools.accumulate(self._state_lines, initial=0))
                places = (self._states.advance(F32, (number * lines + each) * self._full_tile.nr) for each in starts)
                queries = _Queries(self._tile_span(group[0] + number), *places)

                def visit() -> None:
                    with builder.when(key.eq(0)):
                        self._start(queries)
                    plain, seen = self._survey(head, group[0] + number, queries.span, block, is_finite)
                    with builder.when(seen > 0):
                        with builder.when(~is_loaded.value):
                            self._load_block(block)
                            is_loaded.value = builder.constant(BOOL, True)
                        self._add_block(queries, (key, seen), plain)
                    with builder.when(is_last):
                        self._store(queries)

                self._each_width(queries.span[1], visit)

    def _load_block(self, keys: Span) -> None:
        for rows, codes in ((self._keys, self._key_codes), (self._value_rows, self._value_codes)):
            rows.load(keys)
            if codes is not None:
                codes.round(rows.start(keys[0]), rows.pitch, keys[1], self._is_worth_rounding)

    def _look_ahead(self, head: Value, group: Span, number: Value, block: Span, is_last: Value) -> None:
        """Queues what follows the products of a group's n-th tile and this block of keys."""
        builder = self._builder
        values = self._values
        attention = self._attention
        self._lookahead.clear()
        with builder.when(is_last):
            self._queue(attention.result, self._tile_span(group[0] + number))
        next_block = self._block_at(builder.select(is_last, 0, block[0] + block[1]))
        next_head = builder.select(is_last, head + 1, head)
        is_last_tile = (number + 1).eq(group[1])
        with values.at({self._head: builder.select(is_last_tile, next_head, head)}):
            tile = builder.select(is_last_tile, builder.select(is_last, 0, group[0]), group[0] + number + 1)
            queries = self._tile_span(tile)
            key, length = map(functools.partial(builder.select, is_last_tile), next_block, block)
            with builder.when(key.eq(0)):
                self._queue(attention.query, queries)
            for name in self._mask_tiles:
                with builder.when(self._pattern.needs_masks):
                    self._queue(self._masks[name], queries, (key, length))
        with values.at({self._head: next_head}):
            share = (next_block[1] + group[1] - 1) // group[1]
            for view in (attention.key, attention.value):
                self._queue(view, (next_block[0] + number * share, share))

    def _start(self, queries: _Queries) -> None:
        builder = self._builder
        index = self._values.index
        zero = builder.constant(self._wide, 0)
        self._rows_to_lanes(self._attention.query, queries.span, queries.transposed)
        with builder.loop(0, index(self._padded_depth)) as number:
            builder.store(zero, self._line(queries.sums, number))
        builder.store(builder.constant(self._wide, -math.inf), queries.largest)
        builder.store(zero, queries.total)

    def _add_block(self, queries: _Queries, keys: Span, plain: Value) -> None:
        """The first `plain` keys need no masks."""
        builder = self._builder
        previous = builder.load(self._wide, queries.largest)
        largest = builder.variable(previous)
        plain = builder.select(plain < keys[1], plain - plain % self._tile.mr, keys[1])  # whole strips
        self._multiply_keys(queries, keys, plain, largest)
        with builder.when(plain < keys[1]):
            masked = keys[0] + plain, keys[1] - plain
            self._mask_scores(queries.span, masked, self._line(self._scores, plain), largest)
        builder.store(largest.value, queries.largest)
        shift = self._shift(largest.value)
        part = self._exponentiate(queries.span, keys, shift)
        decay = self._weights(previous - shift)
        builder.store(builder.fma(builder.load(self._wide, queries.total), decay, part), queries.total)
        self._multiply_values(queries, keys, decay)

    def _exponentiate(self, queries: Span, keys: Span, shift: Value) -> Value:
        """Turns scores into weights, and returns their sums. Several lines at once hide their latency."""
        builder = self._builder
        formulas = self._attention.formulas
        width = self._tile.nr
        key, length = keys
        factor = None if formulas is None else formulas.factor
        lines = max(_VECTORS_OF_WEIGHTS_AT_ONCE // self._tile.vectors, 1) if factor is None else 1
        for at in range(lines - 1):
            builder.store(builder.constant(self._wide, -math.inf), self._line(self._scores, length + at))
        shifts = builder.concatenate([shift] * lines)
        total = builder.variable(builder.constant(self._wide, 0))
        with builder.loop(0, length, lines) as number:
            place = self._line(self._scores, number)
            weights = self._weights(builder.load(shifts.type, place) - shifts)
            for at in range(0, lines * width, width):
                total.value = total.value + weights.shuffle(range(at, at + width))
            if factor is not None:
                weights *= self._evaluate(factor, queries[0], key + number, self._lanes(-2, queries[1]))
            builder.store(weights, place)
        return total.value

    def _once(self, question: Callable[[], Value]) -> Callable[[], Value]:
        """Answers a question when it is first asked from here on, and remembers that."""
        builder = self._builder
        is_known, answer = (builder.variable(builder.constant(BOOL, False)) for _ in range(2))

        def ask() -> Value:
            with builder.when(~is_known.value):
                answer.value = question()
                is_known.value = builder.constant(BOOL, True)
            return answer.value

        return ask

    def _survey(self, head: Value, tile: Value, queries: Span, keys: Span, is_finite: Callable[[], Value]) -> Survey:
        """Of a block's first keys, how many are neither masked nor modified, and how many can change the result.

        A masked one can only spread a NaN or infinity: its own, or a query's, which the very first key does too.
        """
        builder = self._builder
        formulas = self._attention.formulas
        first, count = queries
        key, length = keys
        reached = self._if_causal(builder.min(length, first + count - key), length)
        plain = builder.variable(self._if_causal(builder.max(first + 1 - key, 0), length))
        seen = builder.variable(reached)
        if self._surveyor is not None:
            with builder.when(self._pattern.needs_masks & (reached > 0)):
                number = tile * self._values.index(self._blocks_per_head) + key // self._keys_per_block
                found = self._surveyor.survey(head, number, queries, (key, reached))
                plain.value = builder.min(plain.value, found.plain)
                with builder.when(found.visible < reached), builder.when(is_finite()):
                    seen.value = builder.max(found.visible, 1 - key)
        if formulas is not None and formulas.matters is not None:
            seen.value = builder.select(self._holds_anywhere(formulas.matters, queries, (key, reached)), seen.value, 0)
        if formulas is not None and formulas.modified is not None:
            plain.value = builder.integer(0)
        return Survey(plain.value, seen.value)

    def _are_finite(self, keys: Span) -> Value:
        """Whether these keys and their values are."""
        builder = self._builder
        vector = self._tile.vector
        # A finite number times 0 has no bit set but its sign.
        bits = builder.variable(builder.constant(I32.times(vector.lanes), 0))
        for view in (self._attention.key, self._attention.value):
            depth = self._values.extent(view.sizes[-1])
            with builder.loop(0, keys[1]) as row, builder.loop(0, depth, vector.lanes) as at:
                is_even = arith.is_multiple(view.sizes[-1], vector.lanes)
                mask = None if is_even else builder.first_lanes(builder.integer(depth) - at, vector.lanes)
                part = builder.load(vector, self._at(view, keys[0] + row, at), mask)
                bits.value = bits.value | (part * 0).bitcast(I32)
        return ~builder.any((bits.value << 1).ne(0))

    def _holds_anywhere(self, formula: Expr, queries: Span, keys: Span) -> Value:
        builder = self._builder
        lanes = self._lanes(-2, queries[1])
        found = builder.variable(builder.constant(I32.times(lanes.count), 0))
        with builder.loop(keys[0], keys[0] + keys[1]) as key:
            found.value = builder.select(self._evaluate(formula, queries[0], key, lanes), -1, found.value)
        return builder.any(found.value.ne(0) & builder.first_lanes(queries[1], lanes.count))

    def _multiply_keys(self, queries: _Queries, keys: Span, plain: Value, largest: Variable) -> None:
        """Stores the scores, without masks. Those of the first `plain` keys count towards the `largest`."""
        builder = self._builder
        attention = self._attention
        depth = self._values.extent(attention.key.sizes[-1])
        codes = None if self._key_codes is None else self._key_codes.plain()
        start = self._keys.start(keys[0])
        tolerance = self._tolerance_of_products
        left = Factor(start, self._keys.pitch, 1, depth, scale=attention.scale, codes=codes, tolerance=tolerance)

        def store(first: Value, lines: list[Value]) -> None:
            for at, line in enumerate(lines):
                builder.store(line, self._line(self._scores, first + at))
            with builder.when(first < plain):
                largest.value = builder.max(functools.reduce(builder.max, lines), largest.value)

        self._multiply(left, queries.transposed, self._strips_of(keys[1]), store)

    def _mask_scores(self, queries: Span, keys: Span, tile: Value, largest: Variable) -> None:
        """Masks a tile of scores, which then count towards the `largest`. A NaN is left for `exp` to spread."""
        builder = self._builder
        needs_masks = self._pattern.needs_masks
        with builder.when(needs_masks):
            for name, transposed in self._mask_tiles.items():
                self._rows_to_lanes(self._masks[name], queries, transposed, keys)
            self._score_lines(queries, keys, tile, largest, self._masks, is_causal=self._attention.is_causal)
        if self._may_have_pattern:
            with builder.when(~needs_masks):
                self._score_lines(queries, keys, tile, largest, {}, is_causal=True)

    def _score_lines(
        self, queries: Span, keys: Span, tile: Value, largest: Variable, views: dict[str, Strided], *, is_causal: bool
    ) -> None:
        builder = self._builder
        first, count = queries
        key, length = keys
        with builder.loop(0, length) as number:
            masks = {
                name: builder.load(self._wide, self._line(self._mask_tiles[name], number))
                if name in self._mask_tiles
                else builder.load(F32, self._at(view, 0, key + number))
                for name, view in views.items()
            }
            place = self._line(tile, number)
            scores = self._with_masks(builder.load(self._wide, place), masks)
            if (formulas := self._attention.formulas) is not None and formulas.modified is not None:
                scores = self._evaluate(formulas.modified, first, key + number, self._lanes(-2, count), scores)
            if is_causal:
                ahead = builder.max(key + number - first, 0).to(I32)
                scores = builder.select(builder.vector(I32, range(self._tile.nr)) < ahead, -math.inf, scores)
            builder.store(scores, place)
            largest.value = builder.max(scores, largest.value)

    def _multiply_values(self, queries: _Queries, keys: Span, decay: Value) -> None:
        builder = self._builder
        decays = self._builder.stack(self._wide, 1)
        builder.store(decay, decays)
        codes = None if self._value_codes is None else self._value_codes.transposed()
        left = Factor(self._value_rows.start(keys[0]), 1, self._value_rows.pitch, keys[1], codes=codes)

        def add(first: Value, lines: list[Value]) -> None:
            for at, part in enumerate(lines):
                place = self._line(queries.sums, first + at)
                earlier = builder.load(self._wide, place)
                builder.store(builder.fma(earlier, builder.load(self._wide, decays), part), place)

        self._multiply(left, self._scores, functools.partial(self._each_strip, self._attention.value.sizes[-1]), add)

    def _store(self, queries: _Queries) -> None:
        builder = self._builder
        attention = self._attention
        first, count = queries.span
        factors, logs = self._finish(*(builder.load(self._wide, at) for at in (queries.largest, queries.total)))
        builder.store(factors, queries.total)
        self._lanes_to_rows(queries.sums, attention.result, queries.span, queries.total)
        if attention.log_sum_exp is not None:
            builder.store(logs, queries.largest)
            with builder.loop(0, count) as row:
                log = builder.load(F32, queries.largest.advance(F32, row))
                builder.store(log, self._at(attention.log_sum_exp, first + row))
