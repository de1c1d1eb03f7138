"""The gradient of 3 x 3 weights, from 36 products for each square of 4 x 4 in place of 144. It is F(4, 3) transposed:

    V = B' d B    of the pixels d under a square
    Z = A z A'    of the square's upstream gradients z
    M = V' @ Z    over the squares, at each position
    W = G' M G    the gradient

A task has some channels and some filters. If a channel's results are not finite, or many are far smaller than the M
that they came from, they are summed again directly.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from fusewright.cpu.expressions import Lanes
from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.inner_loops import Unrolling, outer_products, zeros
from fusewright.cpu.gemm.microkernels import Tile, tile_for
from fusewright.cpu.gemm.tiles import Emitted
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.winograd.algorithms import ALGORITHMS, Matrix
from fusewright.cpu.winograd.precision import SMALL_ONE_IN, count_of_small, in_pairs
from fusewright.cpu.winograd.transforms import both_ways
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, hint, product
from fusewright.ir.buffer import Strided
from fusewright.ir.formats import FLOAT32
from fusewright.ir.routines.contraction import Contraction, ContractionKernel
from fusewright.ir.routines.operands import PLAIN
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import BOOL, F32, I32, Value
from fusewright.llvm.target import KIB, Target

_ALGORITHM = ALGORITHMS[1, 4]
_TAPS = list(itertools.product(range(3), repeat=2))
# Of a task. Its M takes 288 KiB.
_CHANNELS = 32
_FILTERS = 64
_MR = 4
# A spare cache line keeps the positions out of each other's sets.
_SPARE = CACHE_LINE * 8 // F32.bits


@dataclass(frozen=True)
class GradientSchedule:
    """The micro-kernel's tile, and how many squares are transformed at a time."""

    tile: Tile
    kc: int

    def __str__(self) -> str:
        return f"{self.tile.kernel.name}, KC {self.kc}, a weight's gradient by Winograd 4 x 4"


def suits(contraction: Contraction) -> bool:
    """Whether it may round, and sums `lhs[b, 3, 3, channel, image, y, x]` of windows that move by one pixel."""
    a, b = contraction.lhs, contraction.rhs
    is_plain = contraction.format == FLOAT32 and contraction.rhs_format == PLAIN and b.dtype == a.dtype
    if (
        not (contraction.may_round and is_plain)
        or contraction.packed
        or contraction.border
        or (a.rank, b.rank) != (7, 5)
    ):
        return False
    is_static = isinstance(a.sizes[3], int) and isinstance(contraction.columns, int)
    return (
        is_static and a.sizes[1:3] == (3, 3) and a.strides[1:3] == a.strides[5:] and a.strides[3] == b.strides[1] == 1
    )


def choose_schedule(target: Target) -> GradientSchedule:
    return GradientSchedule(tile_for(target, FLOAT32, _FILTERS), 32 if target.l2_bytes > 512 * KIB else 16)


def emit_gradient(name: str, kernel: ContractionKernel, schedule: GradientSchedule, target: Target) -> Emitted:
    return _Gradient(KernelFrame(name, kernel, target), kernel, schedule).emit()


def _transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


@dataclass(frozen=True)
class _Task:
    batch: Value
    channel: Value
    channels: Value
    filter: Value
    filters: Value


class _Gradient:
    """For each position, scratch holds `V[square][channel]`, `Z[square][filter]` and `M[channel][filter]`."""

    def __init__(self, frame: KernelFrame, kernel: ContractionKernel, schedule: GradientSchedule) -> None:
        self._frame = frame
        self._builder = frame.builder
        self._values = frame.values
        self._kernel = kernel
        self._schedule = schedule
        self._vector = schedule.tile.vector
        self._pixels = kernel.contraction.lhs
        self._upstream = kernel.contraction.rhs
        self._channels = hint(self._pixels.sizes[3])
        self._filters = hint(kernel.contraction.columns)
        images, *self._sides = self._pixels.sizes[4:]
        self._grid = (images, *(arith.ceil_div(side, _ALGORITHM.side) for side in self._sides))
        self._v_pitch = schedule.kc * _CHANNELS + _SPARE
        self._z_pitch = schedule.kc * _FILTERS + _SPARE
        self._m_pitch = _CHANNELS * _FILTERS + _SPARE
        self._v = frame.scratch
        self._z = self._v.advance(F32, _ALGORITHM.positions * self._v_pitch)
        self._m = self._z.advance(F32, _ALGORITHM.positions * self._z_pitch)

    def emit(self) -> Emitted:
        builder = self._builder
        values = self._values
        sizes = self._kernel.contraction.batch, -(-self._filters // _FILTERS), -(-self._channels // _CHANNELS)
        tasks = Var(product(sizes))
        with builder.loop(*self._frame.share(values.index(tasks.extent))) as number, values.at({tasks: number}):
            batch, across, down = map(values.index, arith.unflatten(tasks, sizes))
            channels = builder.min(self._channels - down * _CHANNELS, _CHANNELS)
            filters = builder.min(self._filters - across * _FILTERS, _FILTERS)
            self._run(_Task(batch, down * _CHANNELS, channels, across * _FILTERS, filters))
        elements = _ALGORITHM.positions * (self._v_pitch + self._z_pitch + self._m_pitch)
        return Emitted(self._frame.finish(), elements * F32.bits // 8, tasks.extent, shares_scratch=False)

    def _run(self, task: _Task) -> None:
        builder = self._builder
        squares = self._values.index(product(self._grid))
        with builder.loop(0, squares, self._schedule.kc) as first:
            count = builder.min(squares - first, self._schedule.kc)
            with builder.loop(0, count) as number:
                self._transform_square(task, first + number, number)
            self._multiply(task, count, first.eq(0))
        with builder.loop(0, task.channels) as channel:
            with builder.when(self._transform_products(task, channel), rarely=True):
                self._sum_directly(task, channel)
            self._finish(task, channel)

    def _mask(self, total: int, left: Value) -> Value | None:
        return self._builder.first_lanes(left, self._vector.lanes) if total % self._vector.lanes else None

    def _image(self, view: Strided, task: _Task, image: Value) -> Value:
        offset = task.batch * self._values.index(view.strides[0]) + image * self._values.index(view.strides[-3])
        return self._values.address(view.buffer, view.offset).advance(F32, offset)

    def _pixel(self, view: Strided, image: Value, y: Value, x: Value) -> Value:
        down, across = map(self._values.index, view.strides[-2:])
        return image.advance(F32, y * down + x * across)

    def _transform_square(self, task: _Task, square: Value, number: Value) -> None:
        builder = self._builder
        axis = Var(product(self._grid))
        with self._values.at({axis: square}):
            image, down, across = map(self._values.index, arith.unflatten(axis, self._grid))
        corner = down * _ALGORITHM.side, across * _ALGORITHM.side
        with builder.loop(0, task.channels, self._vector.lanes) as at:
            start = self._image(self._pixels, task, image).advance(F32, task.channel + at)
            mask = self._mask(self._channels, task.channels - at)
            v = both_ways(_ALGORITHM.inputs, self._read(self._pixels, start, corner, _ALGORITHM.span, mask))
            self._store_all(v, self._v.advance(F32, number * _CHANNELS + at), self._v_pitch)
        with builder.loop(0, task.filters, self._vector.lanes) as at:
            start = self._image(self._upstream, task, image).advance(F32, task.filter + at)
            mask = self._mask(self._filters, task.filters - at)
            upstream = self._read(self._upstream, start, corner, _ALGORITHM.side, mask)
            z = both_ways(_transposed(_ALGORITHM.products), upstream)
            self._store_all(z, self._z.advance(F32, number * _FILTERS + at), self._z_pitch)

    def _read(
        self, view: Strided, image: Value, corner: tuple[Value, Value], count: int, mask: Value | None
    ) -> list[list[Value]]:
        """A vector at each of `count` x `count` pixels. Those past the edge of the image are zeros."""
        builder = self._builder

        def along(start: Value, side: Index) -> list[tuple[Value, Value]]:
            """Each place, moved into the image, and whether it was there."""
            if arith.is_multiple(side, _ALGORITHM.side):
                return [(start + at, builder.constant(BOOL, True)) for at in range(count)]
            last = self._values.index(side - 1 + count - _ALGORITHM.side)
            return [(builder.min(start + at, last), start + at <= last) for at in range(count)]

        def vector(y: Value, x: Value, is_inside: Value) -> Value:
            return builder.select(is_inside, builder.load(self._vector, self._pixel(view, image, y, x), mask), 0)

        rows, columns = map(along, corner, self._sides)
        return [[vector(y, x, has_y & has_x) for x, has_x in columns] for y, has_y in rows]

    def _store_all(self, vectors: Iterable[Value], start: Value, pitch: int) -> None:
        for position, vector in enumerate(vectors):
            self._builder.store(vector, start.advance(F32, position * pitch))

    def _multiply(self, task: _Task, count: Value, is_first: Value) -> None:
        """Adds to M. Columns and rows beyond the task's own hold anything."""
        builder = self._builder
        tile = self._schedule.tile
        offsets = range(0, tile.nr, self._vector.lanes)
        with (
            builder.loop(0, _ALGORITHM.positions) as position,
            builder.loop(0, task.filters, tile.nr) as column,
            builder.loop(0, task.channels, _MR) as row,
        ):

            def line(k: Value) -> list[Value]:
                start = self._z.advance(F32, position * self._z_pitch + column + k * _FILTERS)
                return [builder.load(self._vector, start.advance(F32, at)) for at in offsets]

            rows = [self._v.advance(F32, position * self._v_pitch + row + at) for at in range(_MR)]
            sums = zeros(builder, self._vector, _MR, tile.vectors)
            unrolling = Unrolling(family_of(builder.target).unrolled_steps)
            outer_products(builder, tile.kernel, sums, rows, _CHANNELS, count, line, unrolling)
            for number, totals in enumerate(sums):
                for at, total in zip(offsets, totals, strict=True):
                    place = self._m_at(position, row + number, column + at)
                    builder.store(total.value + builder.select(is_first, 0, builder.load(self._vector, place)), place)

    def _m_at(self, position: Value | int, channel: Value, column: Value) -> Value:
        return self._m.advance(F32, channel * _FILTERS + column + position * self._m_pitch)

    def _transform_products(self, task: _Task, channel: Value) -> Value:
        """Puts a channel's W in the place of M's first positions, and returns whether it must be summed directly."""
        builder = self._builder
        lanes = self._vector.lanes
        span = range(_ALGORITHM.span)
        not_finite = builder.variable(builder.constant(BOOL.times(lanes), False))
        small = builder.variable(builder.constant(I32.times(lanes), 0))
        with builder.loop(0, task.filters, lanes) as at:
            m = [[builder.load(self._vector, self._m_at(y * len(span) + x, channel, at)) for x in span] for y in span]
            results = [*both_ways(_transposed(_ALGORITHM.weights), m)]
            self._store_all(results, self._m_at(0, channel, at), self._m_pitch)
            is_present = builder.first_lanes(task.filters - at, lanes)
            not_finite.value |= (in_pairs(Value.__add__, results) * 0).ne(0) & is_present
            small.value += builder.select(is_present, count_of_small(results, beside=[*itertools.chain(*m)]), 0)
        are_many_small = builder.fold(small.value, Value.__add__) * SMALL_ONE_IN > task.filters.to(I32) * len(_TAPS)
        return builder.any(not_finite.value) | are_many_small

    def _sum_directly(self, task: _Task, channel: Value) -> None:
        """Each row of an image is summed by itself first, which bounds the rounding error."""
        builder = self._builder
        images, height, width = map(self._values.index, self._pixels.sizes[4:])
        with builder.loop(0, task.filters, self._vector.lanes) as at:
            mask = self._mask(self._filters, task.filters - at)
            (totals,) = zeros(builder, self._vector, 1, len(_TAPS))
            with builder.loop(0, images) as image, builder.loop(0, height) as y:
                (sums,) = zeros(builder, self._vector, 1, len(_TAPS))
                pixels = self._image(self._pixels, task, image).advance(F32, task.channel + channel)
                gradients = self._image(self._upstream, task, image).advance(F32, task.filter + at)
                with builder.loop(0, width) as x:
                    upstream = builder.load(self._vector, self._pixel(self._upstream, gradients, y, x), mask)
                    for (down, across), each in zip(_TAPS, sums, strict=True):
                        factor = builder.load(F32, self._pixel(self._pixels, pixels, y + down, x + across))
                        each.value = builder.fma(factor, upstream, each.value)
                for total, each in zip(totals, sums, strict=True):
                    total.value = total.value + each.value
            self._store_all([each.value for each in totals], self._m_at(0, channel, at), self._m_pitch)

    def _finish(self, task: _Task, channel: Value) -> None:
        builder = self._builder
        batch_axis, _, filter_axis = self._kernel.axes
        with builder.loop(0, len(_TAPS)) as tap, builder.loop(0, task.filters, self._vector.lanes) as at:
            lanes = Lanes(filter_axis, self._vector.lanes, self._mask(self._filters, task.filters - at))
            with self._values.at({batch_axis: task.batch, filter_axis: task.filter + at}, lanes):
                total = builder.load(self._vector, self._m_at(tap, channel, at))
                self._frame.finish_sum(self._kernel, tap * self._channels + task.channel + channel, total)
