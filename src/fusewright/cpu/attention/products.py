"""The products of attention and of its gradients: some rows of a head, or their transpose, times a tile."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fusewright.cpu.attention.heads import Span, TileEmitter
from fusewright.cpu.attention.lookahead import FLOATS_OF_QUEUE, Lookahead
from fusewright.cpu.attention.rounded import Codes, fewest_rows, round_tile
from fusewright.cpu.attention.sequences import Pass
from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.inner_loops import SUMS_THAT_HIDE_LATENCY, Unrolling, outer_products, zeros
from fusewright.cpu.gemm.microkernels import Tile, tile_for
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.algebra.index import Index, hint
from fusewright.ir.buffer import Strided
from fusewright.ir.formats import INT16
from fusewright.llvm.ssa import BOOL, F32, I32, Value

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


class ProductEmitter(TileEmitter[Pass]):
    """Multiplies in float32, or where a factor has codes that it can use, in int16."""

    def __init__(self, frame: KernelFrame, attention: Pass) -> None:
        super().__init__(frame, attention)  # type: ignore[arg-type]
        self._lookahead = Lookahead(self._builder, self._reserve(FLOATS_OF_QUEUE))

    def _queue(self, view: Strided, rows: Span, columns: Span | None = None) -> None:
        """Has the products that follow prefetch some rows of the current head."""
        index = self._values.index
        column, width = columns or (0, index(view.sizes[-1]))
        self._lookahead.add(self._at(view, rows[0], column), index(view.strides[-2] * 4), rows[1], width * 4)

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
