"""Emits attention with an online softmax, which never stores more than one tile of scores.

Lanes hold queries. The softmax then needs no work across lanes, and keys and values are read one broadcast element
at a time. A single query has no lanes to fill, and has a kernel of its own.

    for each group of query tiles         as many of one head as fit in half of the L2 cache
      for each block of keys              fetched once for the group
        for each tile of the group        scores, weights, and their products with the values
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusewright.cpu.attention.heads import ForwardEmitter, Span, TileEmitter
from fusewright.cpu.attention.lookahead import Lookahead
from fusewright.cpu.attention.patterns import Pattern
from fusewright.cpu.attention.single_query import SingleQuery
from fusewright.cpu.families import family_of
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

_KEYS_PER_BLOCK = 96
_VECTORS_OF_WEIGHTS_AT_ONCE = 8
_KEYS_THAT_COST_AS_MUCH_AS_A_TILE = 12  # as starting and storing it


def emit_attention(name: str, attention: Attention, target: Target) -> tuple[Function, Index]:
    """Gives the kernel, and the bytes of scratch that each of its threads needs."""
    kind = SingleQuery if attention.longest[0] == 1 and attention.formulas is None else _QueryTiles
    emitter = kind(KernelFrame(name, attention, target), attention)
    return emitter.run(), emitter.scratch_bytes


def _all_of(prefetchers: list[Callable[[Value], None]]) -> Callable[[Value], None]:
    def prefetch(k: Value) -> None:
        for each in prefetchers:
            each(k)

    return prefetch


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


class _QueryTiles(ForwardEmitter, TileEmitter[Attention]):
    def __init__(self, frame: KernelFrame, attention: Attention) -> None:
        super().__init__(frame, attention)
        attention = self._attention
        most_queries = attention.longest[0]
        target = frame.builder.target
        self._choose_tiles(most_queries)
        tile = self._full_tile
        self._padded_depth = arith.round_up(attention.value.sizes[-1], WIDEST_BLOCK)
        self._state_lines = (attention.query.sizes[-1] + WIDEST_BLOCK, self._padded_depth + WIDEST_BLOCK, 1, 1)
        state = sum(self._state_lines) * tile.nr
        self._tiles_per_head = arith.ceil_div(attention.query.sizes[-2], tile.nr)
        self._most_tiles = max(target.l2_bytes // 2 // (4 * typical(state)), 1)
        self._states = self._reserve(state * arith.minimum(self._most_tiles, arith.ceil_div(most_queries, tile.nr)))
        self._scores = self._reserve((_KEYS_PER_BLOCK + WIDEST_BLOCK) * tile.nr)
        self._keys, self._value_rows = (self._dense(each) for each in (attention.key, attention.value))
        per_query = [name for name, view in self._masks.items() if view.strides[-2] != 0]
        self._mask_tiles = {name: self._reserve(_KEYS_PER_BLOCK * tile.nr) for name in per_query}
        self._lookahead = Lookahead(self._values, [attention.query, attention.key, attention.value, attention.result])

    def _dense(self, view: Strided) -> _Rows:
        """Keys or values without gaps. One head's rows of a projection would evict each other, so those are copied."""
        length = view.sizes[-1]
        if view.strides[-2] == length:
            return _Rows(lambda _: None, functools.partial(self._at, view), self._values.extent(length))
        padded = arith.round_up(length, WIDEST_BLOCK)
        copy = self._reserve(_KEYS_PER_BLOCK * padded)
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
            # A prefetch may ask for any address, so the last head is no exception.
            with values.at({self._head: task.value // per_head + 1}):
                self._lookahead.aim(self._at)
            first = task.value % per_head
            left = builder.min(per_head - first, stop - task.value)
            groups = (left + (self._most_tiles - 1)) // self._most_tiles
            count = (left + groups - 1) // groups
            self._pattern = self._unless_it_hides_nan(pattern)
            self._attend((first, count))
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

    def _each_tile(self, group: Span, emit: Callable[[_Queries], None]) -> None:
        """Loops over a group, with code for each width that a tile may have."""
        builder = self._builder
        index = self._values.index
        attention = self._attention
        width = self._full_tile.nr
        with builder.loop(0, group[1]) as number:
            tile = group[0] + number
            if self._may_be_causal:
                # Later tiles are longer, so they come first, last, second, and so on, and each pair is equal work.
                tile = builder.select((tile & 1).eq(0), tile >> 1, index(self._tiles_per_head) - 1 - (tile >> 1))
            span = tile * width, builder.min(index(attention.query.sizes[-2]) - tile * width, width)
            *starts, lines = map(index, itertools.accumulate(self._state_lines, initial=0))
            queries = _Queries(span, *(self._states.advance(F32, (number * lines + each) * width) for each in starts))
            self._each_width(span[1], functools.partial(emit, queries))

    def _attend(self, group: Span) -> None:
        builder = self._builder
        attention = self._attention
        keys = self._values.index(attention.key.sizes[-2])
        self._each_tile(group, self._start)
        with builder.loop(0, keys, _KEYS_PER_BLOCK) as key:
            length = builder.min(keys - key, _KEYS_PER_BLOCK)
            is_loaded = builder.variable(builder.constant(BOOL, False))

            def add_block(queries: _Queries) -> None:
                first, count = queries.span
                seen = self._if_causal(builder.min(length, first + count - key), length)
                with builder.when(seen > 0), builder.when(self._matters(queries.span, (key, seen))):
                    with builder.when(~is_loaded.value):
                        self._keys.load((key, length))
                        self._value_rows.load((key, length))
                        is_loaded.value = builder.constant(BOOL, True)
                    self._add_block(queries, (key, seen))

            self._each_tile(group, add_block)
        self._each_tile(group, self._store)

    def _start(self, queries: _Queries) -> None:
        builder = self._builder
        index = self._values.index
        zero = builder.constant(self._wide, 0)
        self._rows_to_lanes(self._attention.query, queries.span, queries.transposed)
        with builder.loop(0, index(self._padded_depth)) as number:
            builder.store(zero, self._line(queries.sums, number))
        builder.store(builder.constant(self._wide, -math.inf), queries.largest)
        builder.store(zero, queries.total)

    def _add_block(self, queries: _Queries, keys: Span) -> None:
        builder = self._builder
        self._multiply_keys(queries, keys)
        previous = builder.load(self._wide, queries.largest)
        largest = self._mask_scores(queries.span, keys, previous)
        builder.store(largest, queries.largest)
        shift = self._shift(largest)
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

    def _matters(self, queries: Span, keys: Span) -> Value:
        """Whether a block of scores can change the result.

        A masked one can only spread a NaN or infinity: its own, or a query's, which the first block does too.
        """
        builder = self._builder
        attention = self._attention
        if attention.formulas is not None and attention.formulas.matters is not None:
            return self._holds_anywhere(attention.formulas.matters, queries, keys)
        if attention.bias is None or attention.hidden is not None:
            return builder.constant(BOOL, True)
        matters = builder.variable(~self._pattern.needs_masks | keys[0].eq(0))
        with builder.when(~matters.value):
            matters.value = self._is_visible(queries, keys)
        with builder.when(~matters.value):
            matters.value = ~self._are_finite(keys)
        return matters.value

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

    def _multiply_keys(self, queries: _Queries, keys: Span) -> None:
        builder = self._builder
        height = self._tile.mr
        key, length = keys
        start = self._keys.start(key)
        pitch = self._keys.pitch
        depth = self._values.extent(self._attention.key.sizes[-1])
        with builder.loop(0, length, height) as number:
            rows = [start.advance(F32, builder.min(number + at, length - 1) * pitch) for at in range(height)]
            prefetch = _all_of([self._lookahead.next_rows(), *self._mask_rows(queries.span[0], key, number)])
            for at, products in enumerate(self._products(rows, 1, depth, queries.transposed, prefetch)):
                builder.store(products, self._line(self._scores, number + at))

    def _mask_rows(self, first: Value, key: Value, done: Value) -> Iterator[Callable[[Value], None]]:
        """Prefetchers for a share of the masks' tiles, which are read next. `done` keys have been multiplied."""
        builder = self._builder
        tile = self._tile
        depth = typical(self._attention.key.sizes[-1])
        eighths = -(-8 * _KEYS_PER_BLOCK // depth)  # of a key for each k, so that one product covers a row

        def prefetch(view: Strided, row: Value, k: Value) -> None:
            builder.prefetch(self._at(view, row, key + (k * eighths >> 3)), level=2)

        is_worth_it = family_of(builder.target).prefetches_masks and not self._may_have_pattern
        for name in self._mask_tiles if is_worth_it else ():
            for at in range(-(-tile.nr * tile.mr // _KEYS_PER_BLOCK)):
                yield functools.partial(prefetch, self._masks[name], first + done * tile.nr // _KEYS_PER_BLOCK + at)

    def _mask_scores(self, queries: Span, keys: Span, previous: Value) -> Value:
        """Turns products into scores, and returns the largest so far. A NaN is left for `exp` to spread."""
        builder = self._builder
        largest = builder.variable(previous)
        is_causal = self._attention.is_causal
        needs_masks = self._pattern.needs_masks
        with builder.when(needs_masks):
            for name, tile in self._mask_tiles.items():
                self._rows_to_lanes(self._masks[name], queries, tile, keys)
            self._score_lines(queries, keys, largest, self._masks, is_causal=is_causal)
        for is_so in sorted({is_causal, True}) if self._may_have_pattern else ():
            with builder.when(~needs_masks & self._pattern.is_causal.eq(is_so)):
                self._score_lines(queries, keys, largest, {}, is_causal=is_so)
        return largest.value

    def _score_lines(
        self, queries: Span, keys: Span, largest: Variable, views: dict[str, Strided], *, is_causal: bool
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
            place = self._line(self._scores, number)
            scores = self._masked(builder.load(self._wide, place), masks)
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
        start = self._value_rows.start(keys[0])
        step = self._value_rows.pitch

        def add(number: Value, columns: list[Value]) -> None:
            rows = [start.advance(F32, each) for each in columns]
            for at, part in enumerate(self._products(rows, step, keys[1], self._scores, self._lookahead.next_rows())):
                place = self._line(queries.sums, number + at)
                earlier = builder.load(self._wide, place)
                builder.store(builder.fma(earlier, builder.load(self._wide, decays), part), place)

        self._each_strip(self._attention.value.sizes[-1], add)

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
