"""The two products of paged attention, on register tiles that read pages in place.

While a chunk's keys are multiplied its values are prefetched, and while those are multiplied the next chunk's keys are.
So memory is never idle, though the hardware cannot guess where the next page lies.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusewright.cpu.attention.pages import each_piece, load_floats
from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.inner_loops import Unrolling, outer_products, zeros
from fusewright.cpu.gemm.microkernels import tile_for
from fusewright.ir.formats import FLOAT32
from fusewright.ir.routines.paged import BLOCK, PageLayout, Section
from fusewright.llvm.builder import CACHE_LINE, Builder
from fusewright.llvm.ssa import F32, I8, PTR, Value

CHUNK_BLOCKS = 4
CHUNK = CHUNK_BLOCKS * BLOCK
TALLEST_TILE = 6
_MOST_PREFETCHES_AT_ONCE = 16

# Gives the address of a row's query.
Queries = Callable[[Value], Value]


class Chunk(NamedTuple):
    """Some blocks of one head. Only those from `first` to before `stop` matter, but all may be read."""

    pages: Value  # an array of their addresses, followed by those of the next chunk
    places: list[Value]  # in the text, of the first token of each page
    first: Value
    stop: Value
    origin: Value  # the place of block 0, even if that does not matter
    spacing: int  # from the place of one block to that of the next
    seen: tuple[Value, Value]  # the start and the stop of the places that any row sees

    def page(self, number: Value | int) -> Value:
        return self.pages.builder.load(PTR, self.pages.advance(PTR, number))

    def next_page(self, number: Value) -> Value:
        """The page that takes its place in the next chunk."""
        return self.page(number + CHUNK_BLOCKS)

    def tokens_of(self, number: Value) -> tuple[Value, Value, Value]:
        """A block's place, and the start and the stop of those of its tokens that may be seen."""
        builder = number.builder
        place = self.origin + number * self.spacing
        return place, builder.max(self.seen[0] - place, 0), builder.min(self.seen[1] - place, BLOCK)


class PagedTiles:
    """Works on `scores`, which are `[row, CHUNK]` and become weights, and on `sums`, which are `[row, width]`."""

    def __init__(
        self, builder: Builder, layout: PageLayout, scores: Value, sums: Value, group: int, most_rows: int
    ) -> None:
        self._builder = builder
        self._keys = layout.keys
        self._values = layout.values
        self._scores = scores
        self._sums = sums
        self._kernel = tile_for(builder.target, FLOAT32, CHUNK).kernel
        self._lanes = builder.target.lanes(32)
        # One token's rows fit exactly, as they are all that a task has in decoding.
        heights = {group % TALLEST_TILE or TALLEST_TILE}
        heights |= {TALLEST_TILE} if most_rows > TALLEST_TILE else set()
        # Half a tile, or half of one token's rows if two threads have sliced those.
        heights |= {TALLEST_TILE // 2 if most_rows > group else (min(group, TALLEST_TILE) + 1) // 2}
        self._heights = sorted(heights)

    def _each_tile(self, rows: Value, emit: Callable[[Value, int], None]) -> None:
        """Calls `emit(first row, height)`. The last tile has the least height that holds its rows."""
        builder = self._builder
        tallest = self._heights[-1]
        with builder.loop(0, rows, tallest) as row:
            left = builder.min(rows - row, tallest)
            for lower, height in zip([0, *self._heights], self._heights, strict=False):
                with builder.when((left > lower) & (left <= height)):
                    emit(row, height)

    def _tile_width(self, height: int) -> int:
        """In lanes. Its sums leave a quarter of the registers free."""
        vectors = 1 << (self._builder.target.registers * 3 // 4 // height).bit_length() - 1
        return min(vectors * self._lanes, CHUNK)

    def _prefetcher(self, pages: Sequence[Value], section: Section, count: int, steps: int) -> Callable[[Value], None]:
        """What a loop over `count` terms calls for every `steps` of them, so as to ask for a section of each page."""
        builder = self._builder
        per_term = -(-(section.stop - section.elements) // count)
        offsets = range(0, per_term * steps, CACHE_LINE)[:_MOST_PREFETCHES_AT_ONCE]
        for page in pages if section.has_scales else ():
            builder.prefetch(page, section.start)

        def prefetch(term: Value) -> None:
            for page in pages:
                for offset in offsets:
                    builder.prefetch(page.advance(I8, term * per_term), section.elements + offset)

        return prefetch

    def prefetch_keys(self, chunk: Chunk) -> None:
        """Asks for them all at once, for a task's first chunk."""
        builder = self._builder
        with builder.loop(chunk.first, chunk.stop) as number, builder.loop(0, self._keys.stop, CACHE_LINE) as offset:
            builder.prefetch(chunk.page(number), offset)

    def prepare_queries(self, rows: Value, query: Queries, room: Value) -> Queries:
        """A task's queries as `multiply_keys` takes them. `room` has a float for each element."""
        return query

    def multiply_keys(self, chunk: Chunk, rows: Value, query: Queries) -> None:
        """Sets the scores."""
        builder = self._builder

        def tile(row: Value, height: int) -> None:
            queries = [query(builder.min(row + at, rows - 1)) for at in range(height)]
            width = self._tile_width(height)
            is_full = chunk.stop - chunk.first >= CHUNK_BLOCKS - 1 if width > BLOCK else None
            if is_full is not None:
                with builder.when(is_full), builder.loop(0, CHUNK_BLOCKS, width // BLOCK) as number:
                    self._key_tile(chunk, row, queries, number, builder.integer(0), width)
            first = chunk.first if is_full is None else builder.select(is_full, chunk.stop, chunk.first)
            with builder.loop(first, chunk.stop) as number, builder.loop(0, BLOCK, width) as key:
                self._key_tile(chunk, row, queries, number, key, min(width, BLOCK))

        self._each_tile(rows, tile)

    def _key_tile(self, chunk: Chunk, row: Value, queries: list[Value], block: Value, key: Value, width: int) -> None:
        """The scores of `width` keys, from a `key` of a `block`."""
        pages = [chunk.page(block + at) for at in range(-(-width // BLOCK))]
        corner = self._scores.advance(F32, row * CHUNK + block * BLOCK + key)
        for down, totals in enumerate(self._key_products(queries, pages, key, width)):
            for across, total in enumerate(totals):
                self._builder.store(total, corner.advance(F32, down * CHUNK + across * self._lanes))

    def _key_products(self, queries: list[Value], pages: list[Value], key: Value, width: int) -> list[list[Value]]:
        builder = self._builder
        keys = self._keys
        lanes = self._lanes
        starts = [(pages[at // BLOCK].advance(I8, keys.elements), key + at % BLOCK) for at in range(0, width, lanes)]

        def line(k: Value) -> list[Value]:
            return [load_floats(start, keys.dtype, k * BLOCK + offset, lanes) for start, offset in starts]

        sums = zeros(builder, F32.times(lanes), len(queries), len(starts))
        steps = family_of(builder.target).unrolled_steps
        unrolling = Unrolling(steps, prefetch=self._prefetcher(pages, self._values, keys.width, steps))
        outer_products(builder, self._kernel, sums, queries, 1, keys.width, line, unrolling)
        return [[total.value for total in row] for row in sums]

    def multiply_values(self, chunk: Chunk, rows: Value) -> None:
        """Adds the weighted values to the sums."""

        def tile(row: Value, height: int) -> None:
            def piece(column: Value, width: int) -> None:
                self._value_tile(chunk, row, height, column, width)

            each_piece(self._builder, self._values.width, self._tile_width(height), piece)

        self._each_tile(rows, tile)

    def _value_tile(self, chunk: Chunk, row: Value, height: int, column: Value, width: int) -> None:
        builder = self._builder
        values = self._values
        lanes = min(self._lanes, width)
        across = range(0, width, lanes)
        corner = self._sums.advance(F32, row * values.width + column)
        places = [[corner.advance(F32, down * values.width + at) for at in across] for down in range(height)]
        sums = [[builder.variable(builder.load(F32.times(lanes), each)) for each in line] for line in places]
        with builder.loop(chunk.first, chunk.stop) as block:
            _, first, stop = chunk.tokens_of(block)
            start = chunk.page(block).advance(I8, values.elements)
            origin = first * values.width + column
            weights = self._scores.advance(F32, row * CHUNK + block * BLOCK + first)

            def line(k: Value) -> list[Value]:
                return [load_floats(start, values.dtype, origin + k * values.width + at, lanes) for at in across]

            unrolling = Unrolling(prefetch=self._prefetcher([chunk.next_page(block)], self._keys, BLOCK, 1))
            factors = [weights.advance(F32, down * CHUNK) for down in range(height)]
            outer_products(builder, self._kernel, sums, factors, 1, stop - first, line, unrolling)
        for totals, line_places in zip(sums, places, strict=True):
            for total, place in zip(totals, line_places, strict=True):
                builder.store(total.value, place)

    def add_chosen_values(self, chunk: Chunk, row: Value, is_chosen: Callable[[Value], Value]) -> None:
        """As `multiply_values` for one row, but slowly, and only for the places that are chosen."""
        builder = self._builder
        values = self._values
        with builder.loop(chunk.first, chunk.stop) as block:
            place, first, stop = chunk.tokens_of(block)
            start = chunk.page(block).advance(I8, values.elements)
            with builder.loop(first, stop) as key, builder.when(is_chosen(place + key)):
                weight = builder.load(F32, self._scores.advance(F32, row * CHUNK + block * BLOCK + key))

                def add(column: Value, count: int) -> None:
                    sums = self._sums.advance(F32, row * values.width + column)
                    value = load_floats(start, values.dtype, key * values.width + column, count)
                    total = builder.load(value.type, sums)
                    builder.store(self._kernel.multiply_add(builder, weight.splat(count), value, total), sums)

                each_piece(builder, values.width, self._lanes, add)
