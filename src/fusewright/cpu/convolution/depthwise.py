"""A depthwise convolution, with channels in the lanes and a run of neighbouring results in registers.

    pixels   . . . . . . . . .      For each row of the window, a run of 7 results with 3 taps loads 9 pixels and
    results    x x x x x x x        3 weights, for 21 multiply-adds. The epilogue takes the sums from the registers.

A row of the window that lies outside the image reads no pixels. One beside the image is read from a pixel of zeros.
"""

import functools
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from fusewright.cpu.expressions import Lanes
from fusewright.cpu.gemm.tiles import Emitted
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal, within
from fusewright.ir.algebra.index import Index, Var, hint, typical
from fusewright.ir.routines.contraction import Contraction, ContractionKernel
from fusewright.llvm.builder import CACHE_LINE, Variable
from fusewright.llvm.ssa import F32, U64, Value
from fusewright.llvm.target import Target

# The first that divides the width is taken.
_RUNS = (7, 8, 6, 5)
# With fewer rows than this, threads divide the channels, as they do for the product that made the image.
_FEWEST_SHARED_ROWS = 12
_CHANNELS_IN_A_TASK = 64
_MOST_UNROLLED_TAPS = 9
_ROWS_AT_ONCE = 8


@dataclass(frozen=True)
class DepthwiseSchedule:
    """How many results of a row are computed side by side."""

    run: int

    def __str__(self) -> str:
        return f"depthwise, {self.run} pixels at a time"


def choose_schedule(contraction: Contraction) -> DepthwiseSchedule:
    width = contraction.row_sizes[-1]
    if not isinstance(width, int):
        return DepthwiseSchedule(_RUNS[0])
    evened = -(-width // -(-width // max(_RUNS)))
    return DepthwiseSchedule(next((each for each in _RUNS if width % each == 0), evened))


def emit_depthwise(name: str, kernel: ContractionKernel, schedule: DepthwiseSchedule, target: Target) -> Emitted:
    frame = KernelFrame(name, kernel, target)
    builder = frame.builder
    depthwise = Depthwise(frame, kernel, schedule)
    images, height, _ = kernel.contraction.row_sizes
    channels = hint(kernel.contraction.columns)
    width = _CHANNELS_IN_A_TASK if typical(images * height) < _FEWEST_SHARED_ROWS else channels
    tasks = -(-channels // width) * images * height
    rows = frame.values.index(images * height)
    start, stop = frame.share(frame.values.index(tasks))
    with builder.loop(0, channels, width) as first:
        before = first // width * rows
        part = (first, builder.min(first + width, channels)) if width < channels else None
        depthwise.convolve(builder.max(start - before, 0), builder.min(stop - before, rows), part)
    return Emitted(frame.finish(), depthwise.scratch_bytes, tasks, shares_scratch=False)


class Depthwise:
    """Emits rows of results. Scratch holds the pixel of zeros."""

    def __init__(self, frame: KernelFrame, kernel: ContractionKernel, schedule: DepthwiseSchedule) -> None:
        self._frame = frame
        self._builder = frame.builder
        self._values = frame.values
        self._kernel = kernel
        self._contraction = kernel.contraction
        self._run = schedule.run
        self._vector = F32.times(frame.builder.target.lanes(F32.bits))
        self._channels = hint(kernel.contraction.columns)
        self._zeros = frame.scratch
        self.scratch_bytes = arith.round_up(self._channels * F32.bits // 8, CACHE_LINE)
        with self._builder.loop(0, self._channels, self._vector.lanes) as channel:
            self._builder.store(self._builder.constant(self._vector, 0), self._zeros.advance(F32, channel))

    def convolve(self, top: Value, bottom: Value, channels: tuple[Value, Value] | None = None) -> None:
        """Some rows, counted through all the images, for a range of channels that starts at a whole vector.

        Each run goes down a few rows, so that the pixels which they share are still in the L1 cache.
        """
        builder = self._builder
        lanes = self._vector.lanes
        _, height, width = self._contraction.row_sizes
        first, stop = channels or (0, self._channels)
        whole = self._channels // lanes * lanes
        run = Var(arith.ceil_div(width, self._run))
        with (
            builder.loop(top, bottom, _ROWS_AT_ONCE) as start,
            builder.loop(0, self._values.extent(run.extent)) as number,
            builder.loop(start, builder.min(start + _ROWS_AT_ONCE, bottom)) as row,
            self._values.at({run: number}),
        ):
            image, y = row // self._values.index(height), row % self._values.index(height)
            convolve = functools.partial(self._convolve_run, image, y, row, run * self._run)
            with builder.loop(first, builder.min(stop, whole) if channels else whole, lanes) as channel:
                convolve(channel, None)
            if whole < self._channels:
                with builder.when(builder.integer(stop) > whole):
                    convolve(builder.integer(whole), builder.first_lanes(self._channels - whole, lanes))

    def _convolve_run(self, image: Value, y: Value, row: Value, x: Index, channel: Value, mask: Value | None) -> None:
        builder = self._builder
        values = self._values
        contraction = self._contraction
        down, across = contraction.border
        pixels = contraction.image
        sums = [builder.variable(builder.constant(self._vector, 0)) for _ in range(self._run)]
        left = x * across.stride - across.padding
        start = values.address(pixels.buffer, pixels.offset + left * across.pitch)
        start = start.advance(F32, image * values.index(pixels.strides[1]) + channel)
        zeros = self._zeros.advance(F32, channel)

        def pixel(place: Value, offset: int) -> Value:
            address = start.advance(F32, place * values.index(down.pitch) + values.index(offset * across.pitch))
            if not within(left + offset, across.size):
                is_inside = values.index(left + offset).to(U64) < values.index(across.size).to(U64)
                address = builder.select(is_inside, address, zeros)
            return builder.load(self._vector, address, mask)

        def add_row(tap: Value) -> None:
            place = y * down.stride + tap * down.dilation - down.padding
            is_inside = place.to(U64) < values.index(down.size).to(U64)
            weight = functools.partial(self._weight, channel, mask, tap)
            with builder.when(is_inside):
                self._add_row(sums, functools.partial(pixel, place), weight)
            with builder.when(~is_inside, rarely=True):
                self._add_row_of_zeros(sums, weight)

        if hint(contraction.terms) <= _MOST_UNROLLED_TAPS:
            for number in range(hint(contraction.tap_sizes[0])):
                add_row(builder.integer(number))
        else:
            with builder.loop(0, hint(contraction.tap_sizes[0])) as tap:
                add_row(tap)
        self._finish(sums, row, x, channel, mask)

    def _weight(self, channel: Value, mask: Value | None, down: Value, across: int) -> Value:
        rhs = self._contraction.rhs
        column, row = Var(rhs.sizes[1]), Var(rhs.sizes[2])
        with self._values.at({column: channel, row: down}, Lanes(column, self._vector.lanes, mask)):
            weight = expr.load(rhs.buffer, rhs.address([0, column, row, across, 0]))
            return self._values.value(weight.to(self._contraction.result.dtype))

    def _add_row(self, sums: list[Variable], pixel: Callable[[int], Value], weight: Callable[[int], Value]) -> None:
        """Adds the terms of one row of the window, from left to right, so that each pixel is soon done with."""
        across = self._contraction.border[1]
        pixel, weight = functools.cache(pixel), functools.cache(weight)
        terms = itertools.product(range(self._run), range(hint(self._contraction.tap_sizes[1])))
        for offset, at, tap in sorted((at * across.stride + tap * across.dilation, at, tap) for at, tap in terms):
            sums[at].value = self._builder.fma(pixel(offset), weight(tap), sums[at].value)

    def _add_row_of_zeros(self, sums: list[Variable], weight: Callable[[int], Value]) -> None:
        """Its terms are NaN where a weight is not finite, as they are in eager after an `F.pad`."""
        terms = (weight(tap) * 0 for tap in range(hint(self._contraction.tap_sizes[1])))
        total = functools.reduce(Value.__add__, terms)
        for each in sums:
            each.value = each.value + total

    def _finish(self, sums: list[Variable], row: Value, x: Index, channel: Value, mask: Value | None) -> None:
        builder = self._builder
        values = self._values
        kernel = self._kernel
        batch_axis, _, channel_axis = kernel.axes
        width = self._contraction.row_sizes[-1]
        lanes = Lanes(channel_axis, self._vector.lanes, mask)
        with values.at({batch_axis: builder.integer(0), channel_axis: channel}, lanes):
            self._frame.hoist_epilogue(kernel)
            for at, each in enumerate(sums):
                is_kept = None if less_equal(x + at + 1, width) else values.index(x + at) < values.index(width)
                pixel = row * values.index(width) + values.index(x + at)
                with nullcontext() if is_kept is None else builder.when(is_kept):
                    self._frame.finish_sum(kernel, pixel, each.value)
