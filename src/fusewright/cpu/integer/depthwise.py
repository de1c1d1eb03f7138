"""Emits a depthwise integer convolution, with channels in the lanes.

The bytes of up to four lines that lie above one another are woven into words, so one instruction multiplies a whole
column of a window. Without such an instruction, a word is two lines in 16 bits.

A window slides along a line, and keeps the columns that the next one shares:

    line 0   a0 a1 a2 ...        word of x0: a0 b0 c0 -
    line 1   b0 b1 b2 ...        word of x1: a1 b1 c1 -          result 0 = x0 . w0 + x1 . w1 + x2 . w2
    line 2   c0 c1 c2 ...        word of x2: a2 b2 c2 -          result 1 = x1 . w0 + x2 . w1 + x3 . w2
"""

import itertools

from fusewright.cpu.integer.frame import IntegerFrame, Offsets, Task
from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.routines.quantised import WORD_BYTES
from fusewright.llvm.ssa import I8, I16, I32, U8, U16, Value


def emit_depthwise(frame: IntegerFrame) -> Index:
    """Emits the kernel, and gives its number of tiles."""
    contraction = frame.contraction
    nr = frame.border_bytes = frame.schedule.nr
    channels = hint(contraction.columns)
    *outer, width = contraction.row_sizes[1:]
    strips = -(-channels // nr)
    lines = product(outer)

    def multiply(task: Task) -> None:
        # The last strip may overlap the one before it.
        strip = _Strip(frame, frame.builder.min(task.strip * nr, channels - nr))
        with frame.builder.loop(task.first, task.stop) as line:
            strip.multiply_line(line)

    frame.each_task(multiply, lines, -(-frame.schedule.mc // max(hint(width), 1)), strips)
    return lines * strips * frame.epilogue.image.extent


class _Strip:
    """NR channels."""

    def __init__(self, frame: IntegerFrame, column: Value) -> None:
        self._frame = frame
        self._builder = frame.builder
        self._column = column
        self._nr = frame.schedule.nr
        self._vectors = range(0, self._nr, frame.vector.lanes)
        self._terms = frame.schedule.dot.terms
        self._lines = hint(product(frame.contraction.tap_sizes[:-1]))
        # By the tap along the line, and then as `_woven` gives the image's words.
        self._weights = [
            [
                self._weights_of(line, tap, column + at)
                for line in range(0, self._lines, self._terms)
                for at in self._vectors
            ]
            for tap in range(hint(frame.contraction.tap_sizes[-1]))
        ]
        zero = frame.builder.integer(0)
        self._starts = frame.starting_sums(zero, column, len(self._vectors))
        self._offsets = frame.offsets(zero, column, len(self._vectors))
        self._finish = frame.epilogue.prepared(zero, column, self._nr)

    def _weights_of(self, line: int, tap: int, column: Value) -> Value:
        """A vector of words that start at a line."""
        frame = self._frame
        word, byte = divmod(line, WORD_BYTES)
        stored = self._builder.load(frame.vector, frame.address(frame.filters.words, [word, tap, column]))
        if self._terms == WORD_BYTES:
            return stored
        picks = [lane * WORD_BYTES + byte + at for lane in range(frame.vector.lanes) for at in range(self._terms)]
        return stored.bitcast(I8).shuffle(picks).to(I16).bitcast(I32)

    def multiply_line(self, line: Value) -> None:
        frame = self._frame
        builder = self._builder
        *outer, width = frame.contraction.row_sizes[1:]
        along = frame.contraction.border[-1]
        lines = self._lines_under(frame.coordinates(line, outer))
        taps = len(self._weights)
        step, skips = divmod(along.stride, along.dilation)
        shared = 0 if skips else max(taps - step, 0)
        kept = [list(map(builder.variable, self._woven(lines, builder.integer(0), tap))) for tap in range(shared)]
        with builder.loop(0, frame.values.extent(width)) as x:
            columns = [[each.value for each in column] for column in kept]
            columns += [self._woven(lines, x, tap) for tap in range(shared, taps)]
            sums = self._sums(self._starts, columns, self._weights)
            if self._offsets is not None:
                sums = self._less_offsets(sums, self._offsets, columns)
            self._finish(line * frame.values.index(width) + x, sums)
            for variable, value in zip(itertools.chain(*kept), itertools.chain(*columns[taps - shared :]), strict=True):
                variable.value = value

    def _sums(self, starts: list[Value], columns: list[list[Value]], weights: list[list[Value]]) -> list[Value]:
        sums = list(starts)
        for at, pair in enumerate(zip(itertools.chain(*columns), itertools.chain(*weights), strict=True)):
            sums[at % len(sums)] = self._frame.schedule.dot.add(sums[at % len(sums)], pair)
        return sums

    def _less_offsets(self, sums: list[Value], offsets: Offsets, columns: list[list[Value]]) -> list[Value]:
        builder = self._builder
        totals = list(map(builder.variable, sums))
        with builder.when(offsets.are_needed, rarely=True):
            counts = (min(self._lines - first, self._terms) for first in range(0, self._lines, self._terms))
            words = (sum(1 << 32 // self._terms * at for at in range(count)) for count in counts)
            ones = [builder.constant(self._frame.vector, word) for word in words for _ in sums]
            starts = [self._frame.starting_count(self._lines * len(columns))] * len(sums)
            windows = self._sums(starts, columns, [ones] * len(columns))
            for total, window, offset in zip(totals, windows, offsets.values, strict=True):
                total.value = total.value - window * offset
        return [each.value for each in totals]

    def _lines_under(self, window: list[Value]) -> list[tuple[Value, Value]]:
        """Where each line of the image under a line of windows starts, and how far apart its pixels lie."""
        frame = self._frame
        builder = self._builder
        contraction = frame.contraction
        *outer, along = contraction.border
        found = []
        for taps in itertools.product(*(range(hint(size)) for size in contraction.tap_sizes[:-1])):
            place = [
                at * axis.stride + (tap * axis.dilation - axis.padding)
                for at, tap, axis in zip(window, taps, outer, strict=True)
            ]
            start = frame.address(contraction.image, [0, frame.epilogue.image, *place, 0, self._column])
            pitch = frame.values.index(along.pitch)
            if (inside := frame.is_inside(slice(-1), window, taps)) is not None:
                start = builder.select(inside, start, frame.border_pixel)
                pitch = builder.select(inside, pitch, 0)
            found.append((start, pitch))
        return found

    def _woven(self, lines: list[tuple[Value, Value]], x: Value, tap: int) -> list[Value]:
        """The words of one column of a window: for each word's lines, a vector for each part of the strip."""
        frame = self._frame
        builder = self._builder
        along = frame.contraction.border[-1]
        inside = frame.is_inside(slice(-1, None), [x], [tap])
        assert inside is not None
        at = x * along.stride + (tap * along.dilation - along.padding)
        places = (builder.select(inside, start.advance(I8, at * pitch), frame.border_pixel) for start, pitch in lines)
        pixels = [builder.load(U8.times(self._nr), each) for each in places]
        words = []
        for first in range(0, len(pixels), self._terms):
            some = pixels[first : first + self._terms]
            # The weights of missing lines are 0, so any bytes will do for those.
            joined = builder.concatenate([*some, some[-1]] if len(some) == 3 else some)
            for start in self._vectors:
                channels = range(start, start + frame.vector.lanes)
                picks = [min(line, len(some) - 1) * self._nr + each for each in channels for line in range(self._terms)]
                words.append(joined.shuffle(picks).to(U8 if self._terms == WORD_BYTES else U16).bitcast(I32))
        return words
