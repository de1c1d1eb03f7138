"""Emits a dense or grouped integer convolution. A tile's sums stay in registers over all taps and channels."""

import functools
import itertools
from collections.abc import Callable
from contextlib import nullcontext

from fusewright.cpu.integer.frame import IntegerFrame, Task
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint
from fusewright.ir.routines.integer import PANEL_COLUMNS
from fusewright.ir.routines.quantised import WORD_BYTES
from fusewright.llvm.builder import CACHE_LINE, Variable
from fusewright.llvm.ssa import I8, I32, Value

# Smaller filters come soon enough without being asked for.
_FEWEST_PREFETCHED_BYTES = 32 << 10


def emit_dense(frame: IntegerFrame) -> Index:
    """Emits the kernel, and gives its number of tiles."""
    contraction = frame.contraction
    schedule = frame.schedule
    builder = frame.builder
    whole, rest = divmod(hint(contraction.columns), schedule.nr)
    across = whole + bool(rest)
    if contraction.border:
        frame.border_bytes = hint(contraction.depth) * contraction.lhs.dtype.itemsize

    def multiply(task: Task) -> None:
        group = task.strip // across
        number = task.strip % across
        for width, applies in ((schedule.nr * bool(whole), number < whole), (rest, number >= whole)):
            if width:
                with builder.when(applies):
                    _Strip(frame, group, number * schedule.nr, width).multiply(task)

    tiles = arith.ceil_div(frame.epilogue.pixel.extent, schedule.mr)
    strips = hint(contraction.batch) * across
    frame.each_task(multiply, tiles, -(-schedule.mc // schedule.mr), strips)
    return tiles * strips * frame.epilogue.image.extent


class _Strip:
    """Some columns of one group."""

    def __init__(self, frame: IntegerFrame, group: Value, column: Value, width: int) -> None:
        self._frame = frame
        self._builder = frame.builder
        self._group = group
        lanes = frame.vector.lanes
        vectors = -(-width // lanes)
        words = frame.filters.words
        self._taps, self._words = map(hint, words.sizes[2:4])
        first = frame.address(words, [group, column // PANEL_COLUMNS, 0, 0, column % PANEL_COLUMNS])
        places = (divmod(at * lanes, PANEL_COLUMNS) for at in range(vectors))
        self._columns = [first.advance(I32, panel * hint(words.strides[1]) + at) for panel, at in places]
        self._panels = -(-width // PANEL_COLUMNS)
        self._next_strip = first.advance(I32, self._panels * hint(words.strides[1]))
        self._starts = frame.starting_sums(group, column, vectors)
        self._offsets = frame.offsets(group, column, vectors)
        self._finish = frame.epilogue.prepared(group, column, width)

    def multiply(self, task: Task) -> None:
        frame = self._frame
        builder = self._builder
        mr = frame.schedule.mr
        pixels = frame.values.index(frame.epilogue.pixel.extent)
        is_ragged = not arith.is_multiple(frame.epilogue.pixel.extent, mr)
        # The tiles share the prefetching of the next strip's filters, each step asking for so many bytes further on.
        spacing = builder.min(
            (task.stop - task.first + (self._panels * CACHE_LINE - 1)) // (task.stop - task.first), CACHE_LINE
        )
        ahead = builder.variable(self._next_strip)
        with builder.loop(task.first * mr, task.stop * mr, mr) as top:
            rows = [builder.min(top + at, pixels - 1) if is_ragged else top + at for at in range(mr)]
            sums = [[builder.variable(each) for each in self._starts] for _ in rows]
            self._sum(rows, sums, functools.partial(self._weights, ahead, spacing))
            if self._offsets is not None:
                with builder.when(self._offsets.are_needed, rarely=True):
                    self._take_off(self._offsets.values, rows, sums)
            if frame.schedule.is_unrolled:
                for row, own in zip(rows, sums, strict=True):
                    self._finish(row, [each.value for each in own])
            else:
                self._finish_in_a_loop(top, builder.min(pixels - top, mr) if is_ragged else mr, sums)

    def _finish_in_a_loop(self, top: Value, height: Value | int, sums: list[list[Variable]]) -> None:
        builder = self._builder
        vector = self._frame.vector
        vectors = len(self._columns)
        held = builder.stack(vector, len(sums) * vectors)
        for at, total in enumerate(itertools.chain(*sums)):
            builder.store(total.value, held.advance(I32, at * vector.lanes))
        with builder.loop(0, height) as row:
            places = (held.advance(I32, (row * vectors + at) * vector.lanes) for at in range(vectors))
            self._finish(top + row, [builder.load(vector, each) for each in places])

    def _repeat(self, count: int, body: Callable[[Value], None]) -> None:
        if self._frame.schedule.is_unrolled:
            for at in range(count):
                body(self._builder.integer(at))
        else:
            with self._builder.loop(0, count) as counter:
                body(counter)

    def _weights(self, ahead: Variable, spacing: Value, word: Value) -> list[Value]:
        builder = self._builder
        if hint(self._frame.contraction.rhs_bytes) >= _FEWEST_PREFETCHED_BYTES:
            builder.prefetch(ahead.value, level=2)
            ahead.value = ahead.value.advance(I8, spacing)
        return [builder.load(self._frame.vector, each.advance(I32, word * PANEL_COLUMNS)) for each in self._columns]

    def _take_off(self, offsets: list[Value], rows: list[Value], sums: list[list[Variable]]) -> None:
        builder = self._builder
        vector = self._frame.vector
        start = self._frame.starting_count(self._taps * self._words * WORD_BYTES)
        windows = [[builder.variable(start)] for _ in rows]
        self._sum(rows, windows, lambda _: [builder.constant(vector, 0x01010101)])
        for total, ((window,), offset) in zip(itertools.chain(*sums), itertools.product(windows, offsets), strict=True):
            total.value = total.value - window.value * offset

    def _sum(self, rows: list[Value], sums: list[list[Variable]], weights_at: Callable[[Value], list[Value]]) -> None:
        """Adds the products of some pixels' windows with the weights of each word."""
        frame = self._frame
        builder = self._builder
        contraction = frame.contraction
        lhs = contraction.lhs
        dot = frame.schedule.dot
        pixel = frame.epilogue.pixel
        pixel_sizes = contraction.row_sizes[1:]
        corners = []
        for row in rows:
            with frame.values.at({pixel: row}):
                corners.append(
                    frame.address(lhs, [self._group, frame.epilogue.image, *arith.unflatten(pixel, pixel_sizes)])
                )
        windows = [frame.coordinates(row, pixel_sizes) if contraction.border else [] for row in rows]
        tap_strides = lhs.strides[len(contraction.row_sizes) + 1 : -1]

        def add_tap(tap: Value) -> None:
            taps = frame.coordinates(tap, contraction.tap_sizes)
            moves = (
                at * frame.values.index(stride * lhs.dtype.itemsize)
                for at, stride in zip(taps, tap_strides, strict=True)
            )
            offset = sum(moves, builder.integer(0))
            starts = []
            insides = []
            for corner, window in zip(corners, windows, strict=True):
                start = corner.advance(I8, offset)
                inside = frame.is_inside(slice(None), window, taps)
                insides += [] if inside is None else [inside]
                starts.append(start if inside is None else builder.select(inside, start, frame.border_pixel))

            def add_words(step: Value) -> None:
                words = [step * dot.words + at for at in range(dot.words)]
                weights = [weights_at(tap * self._words + word) for word in words]
                for start, row_sums in zip(starts, sums, strict=True):
                    loaded = (builder.load(I8.times(WORD_BYTES), start.advance(I32, word)) for word in words)
                    codes = [each.bitcast(I32).splat(frame.vector.lanes) for each in loaded]
                    for total, *vectors in zip(row_sums, *weights, strict=True):
                        total.value = dot.add(total.value, *zip(codes, vectors, strict=True))

            # A tap that lies in the border for the whole tile adds nothing, if that is made of zeros.
            is_needed = functools.reduce(Value.__or__, insides, frame.has_shift) if insides else None
            with nullcontext() if is_needed is None else builder.when(is_needed):
                self._repeat(self._words // dot.words, add_words)

        self._repeat(self._taps, add_tap)
