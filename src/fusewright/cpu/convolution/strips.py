"""Runs a chain of convolutions on a strip of rows at a time, so that the images between them stay in the L2 cache.

Each thread takes an equal run of the last result's rows, and goes down it strip by strip. Of each image in between, its
scratch holds only the rows that the strip needs:

    expanded        filtered        projected
    = = = = =                                       =  kept from the strip before, and moved to the front
    = = = = =       + + + + +       + + + + +       +  computed for this strip
    + + + + +       + + + + +       + + + + +
    + + + + +

The parts index that scratch as if it were the whole image, through a pointer that lies before it.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusewright.cpu.convolution.depthwise import Depthwise
from fusewright.cpu.convolution.depthwise import choose_schedule as depthwise_schedule
from fusewright.cpu.gemm.blocked import multiply_blocked
from fusewright.cpu.gemm.candidates import choose_schedule
from fusewright.cpu.gemm.frame import GemmFrame
from fusewright.cpu.gemm.tiles import Emitted
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, typical
from fusewright.ir.routines.contraction import Contraction, ContractionKernel, StripKernel
from fusewright.llvm.builder import CACHE_LINE, Function, Variable
from fusewright.llvm.ssa import F32, I8, I32, PTR, Value
from fusewright.llvm.target import Target

# The strips take this part of the L2 cache. The rest is for the weights, and for what streams in and out.
_PART_OF_L2 = 2
# A product reads all its weights for each strip, and may pack them.
_FEWEST_PIXELS = 96
# In a lower image, the rows that two threads both compute would be too large a part.
_FEWEST_ROWS = 12
_ROWS_PER_SHARED_ROW = 2
_MOST_TAPS_THAT_WAIT = 9
_PART_OF_L3 = 4
_ITEMSIZE = F32.bits // 8


@dataclass(frozen=True)
class _Part:
    """Computes some rows of one part. It is called as a kernel is, but its last two parameters are their range."""

    function: Function
    scratch_bytes: Index


@dataclass(frozen=True)
class _Window:
    """The rows of an image that scratch holds."""

    pointer: Value  # where the parts find the address that the image would start at
    start: Value
    pitch: Value  # of a row, in elements
    first: Variable
    stop: Variable


def gains_from_strips(chain: Sequence[Contraction], target: Target) -> bool:
    """Whether a chain's widest image would leave the cache, and no part would rather prepare all of its own."""
    (depthwise,) = (each for each in chain if each.is_depthwise)
    image = depthwise.image
    # A large window has enough multiplies to hide the wait for the L3 cache.
    cache = target.l2_bytes if hint(depthwise.terms) <= _MOST_TAPS_THAT_WAIT else target.l3_bytes // _PART_OF_L3
    if typical(image.numel) * _ITEMSIZE < cache or typical(image.sizes[2]) < _FEWEST_ROWS:
        return False
    schedules = (choose_schedule(each, target) for each in chain if not each.is_depthwise)
    return not any(each.is_winograd or each.is_int16 or each.packs_a for each in schedules)


def _row_elements(part: ContractionKernel) -> Index:
    return part.contraction.row_sizes[-1] * part.contraction.columns


def _heights(kernel: StripKernel, last: Index) -> list[Index]:
    """How many rows of each part a strip needs, for so many of the last."""
    heights = [last]
    for part in reversed(kernel.parts[1:]):
        heights.insert(0, part.contraction.rows_under(heights[0]))
    return heights


def _strip_height(kernel: StripKernel, target: Target) -> Index:
    """How many rows of the last part make a strip."""
    rows_per_row = (more - fewer for more, fewer in zip(_heights(kernel, 2), _heights(kernel, 1), strict=True))
    elements = arith.dot(list(rows_per_row)[:-1], list(map(_row_elements, kernel.parts[:-1])))
    _, height, width = kernel.parts[-1].contraction.row_sizes
    in_cache = arith.floor_div(target.l2_bytes // _PART_OF_L2 // _ITEMSIZE, arith.maximum(elements, 1))
    # The rows that two strips share are moved, so they are to be few of a strip's.
    shared = _heights(kernel, 0)[0]
    worthwhile = arith.maximum(arith.ceil_div(_FEWEST_PIXELS, arith.maximum(width, 1)), _ROWS_PER_SHARED_ROW * shared)
    return arith.maximum(arith.minimum(arith.maximum(in_cache, worthwhile), height), 1)


def emit_strips(name: str, kernel: StripKernel, target: Target) -> Emitted:
    parts = [_emit_part(f"{name}_part{number}", kernel, part, target) for number, part in enumerate(kernel.parts)]
    return _Strips(KernelFrame(name, kernel, target), kernel, parts).emit()


def _emit_part(name: str, kernel: StripKernel, part: ContractionKernel, target: Target) -> _Part:
    """A function of its own keeps one part's constants out of the registers that another's loops need."""
    frame = KernelFrame(name, kernel, target)
    builder = frame.builder
    first, stop = frame.thread, frame.threads
    for number, each in enumerate(kernel.parts[:-1]):
        frame.values.pointers[each.outputs[0]] = builder.load(PTR, frame.scratch.advance(PTR, number))
    frame.scratch = frame.scratch.advance(I8, CACHE_LINE)
    if part is not kernel.parts[-1]:
        part = replace(part, locals=(*part.locals, *part.outputs))  # which are never streamed past the cache
    frame.locals = frozenset(part.locals)
    contraction = part.contraction
    if contraction.is_depthwise:
        depthwise = Depthwise(frame, part, depthwise_schedule(contraction))
        depthwise.convolve(first, stop)
        return _Part(frame.finish(), depthwise.scratch_bytes)
    gemm = GemmFrame(frame, part, choose_schedule(contraction, target))
    columns = hint(contraction.columns)
    width = frame.values.index(contraction.row_sizes[-1])
    with builder.loop(first * width, stop * width, gemm.schedule.mc) as top, builder.loop(0, columns, gemm.nr) as at:
        block = replace(gemm.whole_depth(builder.integer(0)), column=at, width=builder.min(columns - at, gemm.nr))
        multiply_blocked(gemm, None, block, top, builder.min(top + gemm.schedule.mc, stop * width))
    return _Part(gemm.finish(contraction.rows).function, gemm.scratch_bytes)


class _Strips:
    """Scratch holds a line of the windows' pointers, the room that the parts use in turn, and then the windows."""

    def __init__(self, frame: KernelFrame, kernel: StripKernel, parts: Sequence[_Part]) -> None:
        self._frame = frame
        self._builder = frame.builder
        self._values = frame.values
        self._kernel = kernel
        self._parts = parts
        self._scratch_bytes = CACHE_LINE + functools.reduce(arith.maximum, (each.scratch_bytes for each in parts))
        self._height = _strip_height(kernel, frame.builder.target)
        self._windows = list(map(self._window, range(len(parts) - 1), _heights(kernel, self._height)))

    def _window(self, number: int, height: Index) -> _Window:
        builder = self._builder
        scratch = self._frame.scratch
        pitch = _row_elements(self._kernel.parts[number])
        start = scratch.advance(I8, self._values.index(self._scratch_bytes))
        # The extra line is for the end of the last vector that `_slide` moves.
        self._scratch_bytes += arith.round_up(height * pitch * _ITEMSIZE, CACHE_LINE) + CACHE_LINE
        first, stop = (builder.variable(builder.integer(0)) for _ in range(2))
        return _Window(scratch.advance(PTR, number), start, self._values.index(pitch), first, stop)

    def emit(self) -> Emitted:
        builder = self._builder
        index = self._values.index
        images, height, _ = self._kernel.parts[-1].contraction.row_sizes
        start, stop = self._frame.share(index(images * height))
        position = builder.variable(start)
        with builder.when(start < stop), builder.repeat(lambda: position.value < stop):
            image, top = position.value // index(height), position.value % index(height)
            # What the thread has left of this image is cut into even strips.
            left = builder.min(index(height) - top, stop - position.value)
            strips = (left - 1) // index(self._height) + 1
            count = (left - 1) // strips + 1
            self._strip(image, top, top + count)
            position.value = position.value + count
        function = replace(self._frame.finish(), helpers=tuple(each.function for each in self._parts))
        return Emitted(function, self._scratch_bytes, images * height, shares_scratch=False)

    def _strip(self, image: Value, top: Value, bottom: Value) -> None:
        parts = self._kernel.parts
        needed = [(top, bottom)]
        for part in reversed(parts[1:]):
            needed.insert(0, self._rows_read(part.contraction, *needed[0]))
        for part, emitted, window, rows in zip(parts, self._parts, [*self._windows, None], needed, strict=True):
            first, stop = (image * self._values.index(part.contraction.row_sizes[1]) + each for each in rows)
            first = first if window is None else self._slide(window, first, stop)
            arguments = *self._builder.parameters[:2], first, stop
            self._values.status.value |= self._builder.call(emitted.function.name, I32, *arguments)

    def _rows_read(self, contraction: Contraction, top: Value, bottom: Value) -> tuple[Value, Value]:
        """The rows of its image that a part reads, for some of its own."""
        if not contraction.border:
            return top, bottom
        builder = self._builder
        down = contraction.border[0]
        first = top * down.stride - down.padding
        stop = first + (bottom - top - 1) * down.stride + hint(contraction.rows_under(1))
        first, stop = (builder.min(builder.max(each, 0), self._values.index(down.size)) for each in (first, stop))
        return first, stop

    def _slide(self, window: _Window, first: Value, stop: Value) -> Value:
        """Moves a window down to these rows, and gives the first that it does not hold yet."""
        builder = self._builder
        vector = F32.times(builder.target.lanes(F32.bits))
        missing = builder.max(window.stop.value, first)
        kept = window.start.advance(F32, (first - window.first.value) * window.pitch)
        with builder.loop(0, (missing - first) * window.pitch, vector.lanes) as at:
            builder.store(builder.load(vector, kept.advance(F32, at)), window.start.advance(F32, at))
        window.first.value = first
        window.stop.value = stop
        builder.store(window.start.advance(F32, -first * window.pitch), window.pointer)
        return missing
