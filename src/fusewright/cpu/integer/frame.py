"""What the dense and the depthwise kernel share: the tiles among the threads, and where a tap's pixel lies."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusewright.cpu.integer.epilogue import Epilogue
from fusewright.cpu.integer.schedule import IntegerSchedule
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var
from fusewright.ir.buffer import Strided
from fusewright.ir.routines.integer import Filters, IntegerConvolution
from fusewright.llvm.ssa import F32, I8, I32, U64, Value


class Task(NamedTuple):
    """The tiles from `first` to `stop` of one image, in one strip of columns."""

    strip: Value
    first: Value
    stop: Value


class Offsets(NamedTuple):
    """The zero points of some filters. If any is not 0, each times the sum of a window comes off that one's result."""

    values: list[Value]
    are_needed: Value


class IntegerFrame:
    """The state of a kernel. Its scratch holds the epilogue's notes, and then a pixel of the border."""

    def __init__(self, frame: KernelFrame, kernel: IntegerConvolution, schedule: IntegerSchedule) -> None:
        self._frame = frame
        self.builder = frame.builder
        self.values = frame.values
        self.schedule = schedule
        self.contraction = kernel.contraction
        assert isinstance(kernel.contraction.rhs_format, Filters)
        self.filters = kernel.contraction.rhs_format
        self.epilogue = Epilogue(frame, kernel)
        self.vector = I32.times(frame.builder.target.lanes(32))
        # What stands for the pixels beyond an image's edge.
        self.border_bytes = 0
        self.border_pixel = frame.scratch.advance(
            I8, frame.values.index(arith.round_up(self.epilogue.scratch_bytes, 64))
        )
        self._zero_point = frame.builder.constant(I32, 0)

    @property
    def scratch_bytes(self) -> Index:
        return arith.round_up(self.epilogue.scratch_bytes, 64) + arith.round_up(self.border_bytes, 64)

    def each_task(self, method: Callable[[Task], None], tiles: Index, tiles_per_block: Index, strips: int) -> None:
        """Gives each thread an equal run of tiles, which are numbered by image, block, strip and place in the block."""
        builder = self.builder
        down = self.values.index(tiles)
        height = self.values.index(arith.ceil_div(tiles, arith.maximum(arith.ceil_div(tiles, tiles_per_block), 1)))
        per_image = down * strips
        start, stop = self._frame.share(per_image * self.values.index(self.epilogue.image.extent))
        with self.epilogue.each_image() as image:
            position = builder.variable(builder.max(start - image * per_image, 0))
            end = builder.min(stop - image * per_image, per_image)
            with builder.when(position.value < end):
                self._start_image()
                with builder.repeat(lambda: position.value < end):
                    top = position.value // (height * strips) * height
                    own_height = builder.min(down - top, height)
                    in_block = position.value - top * strips
                    in_strip = in_block % own_height
                    count = builder.min(own_height - in_strip, end - position.value)
                    method(Task(in_block // own_height, top + in_strip, top + in_strip + count))
                    position.value = position.value + count

    def _start_image(self) -> None:
        builder = self.builder
        self._zero_point = builder.load(F32, self.address(self.filters.zero_points, [self.epilogue.image])).to(I32)
        with builder.loop(0, self.border_bytes, 64) as at:
            builder.store(self._zero_point.to(I8).splat(64), self.border_pixel.advance(I8, at))

    def address(self, view: Strided, coordinates: Sequence[Index | Value]) -> Value:
        """The address of an element. Its coordinates may lie outside the view."""
        axes = {at: Var(1 << 62) for at, each in enumerate(coordinates) if isinstance(each, Value)}
        point = [each if not isinstance(each, Value) else axes[at] for at, each in enumerate(coordinates)]
        with self.values.at({axis: self.builder.integer(coordinates[at]) for at, axis in axes.items()}):  # type: ignore[arg-type]
            return self.values.address(view.buffer, view.offset + arith.dot(point, view.strides[: len(point)]))

    def _by_column(self, view: Strided, group: Value, column: Value, vectors: int) -> list[Value]:
        first = self.address(view, [group, column])
        return [self.builder.load(self.vector, first.advance(I32, at * self.vector.lanes)) for at in range(vectors)]

    def starting_sums(self, group: Value, column: Value, vectors: int) -> list[Value]:
        """What takes the zero point off the sums of some columns."""
        return [each * self._shift for each in self._by_column(self.filters.sums, group, column, vectors)]

    def offsets(self, group: Value, column: Value, vectors: int) -> Offsets | None:
        if self.filters.offsets is None:
            return None
        values = self._by_column(self.filters.offsets, group, column, vectors)
        return Offsets(values, self.builder.any(functools.reduce(Value.__or__, values).ne(0)))

    def starting_count(self, terms: int) -> Value:
        """As `starting_sums`, for a filter of so many ones."""
        return (self._shift * terms).splat(self.vector.lanes)

    @property
    def has_shift(self) -> Value:
        """Whether the code of 0 multiplies as anything else."""
        return self._shift.ne(0)

    @property
    def _shift(self) -> Value:
        return self.schedule.dot.offset - self._zero_point

    def is_inside(self, axes: slice, windows: Sequence[Value], taps: Sequence[Value | int]) -> Value | None:
        """Whether a tap of a window lies in the image along some axes. None if there is no border."""
        border = self.contraction.border[axes]
        tests = [
            (window * axis.stride + (tap * axis.dilation - axis.padding)).to(U64) < self.values.index(axis.size).to(U64)
            for axis, window, tap in zip(border, windows, taps, strict=bool(border))
        ]
        return functools.reduce(Value.__and__, tests) if tests else None

    def coordinates(self, position: Value, sizes: Sequence[Index]) -> list[Value]:
        """Those of the element at a position in row-major order."""
        found: list[Value] = []
        for size in reversed(sizes[1:]):
            extent = self.values.index(size).to(U64)
            found.insert(0, (position.to(U64) % extent).to(position.type))
            position = (position.to(U64) // extent).to(position.type)
        return [position, *found][: len(sizes)]
