"""The epilogue of an integer convolution, and the rounding of its results to bytes.

A kernel that rounds runs twice. First each thread rounds with the calibrated scaling, and notes each image's lowest and
highest value in its scratch. Then all threads read all notes, and compute again only the images that need another.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from fusewright.cpu.expressions import Lanes
from fusewright.cpu.integer.affine import AffineFolder
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir import expr
from fusewright.ir.algebra.index import Index, Var, product
from fusewright.ir.buffer import Buffer
from fusewright.ir.expr import Expr
from fusewright.ir.kernel import Statement
from fusewright.ir.rewrite import Rewriter
from fusewright.ir.rounded_image import parts_of, scaling_for
from fusewright.ir.routines.integer import IntegerConvolution
from fusewright.llvm.ssa import F32, I8, I32, U32, Value

# Adding this to a small float rounds it, and leaves the integer in its low bits.
_ROUNDER = 1.5 * 2**23
# Finishes one pixel from the vectors of its sums.
Finish = Callable[[Value, list[Value]], None]


def _pieces(width: int) -> Iterator[tuple[int, int]]:
    """The start and length of runs that are powers of two, so that no store needs a mask."""
    for bit in reversed(range(width.bit_length())):
        if width >> bit & 1:
            yield width >> bit + 1 << bit + 1, 1 << bit


class Epilogue:
    """Emits the loop over images, and in it the work on each pixel's sums."""

    def __init__(self, frame: KernelFrame, kernel: IntegerConvolution) -> None:
        self._frame = frame
        self._builder = frame.builder
        self._values = frame.values
        self._lanes = frame.builder.target.lanes(32)
        images, *pixels = kernel.contraction.row_sizes
        self.image = Var(images)
        self.pixel = Var(product(pixels))
        self._group, _, self._column = kernel.axes
        self._total = expr.load(kernel.total, 0)
        row = sum(axis * step for axis, step in ((self.image, self.pixel.extent), (self.pixel, 1)) if axis.extent != 1)
        stores = {each.buffer: each for each in self._without_locals(kernel, row)}
        self._rounded = [stores.pop(each) for each in kernel.rounded]
        folder = AffineFolder(self._varies)
        self._stores = [Statement(each.buffer, each.index, folder.folded(each.value)) for each in stores.values()]
        self._unrounded = [folder.folded(parts_of(each.value)[0]) for each in self._rounded[:1]]
        # A pair of words for each image and each run. Only those of the first run are read.
        self.scratch_bytes: Index = images * 4 * 4 if self._rounded else 0
        # As integers, the bits of the highest float are the signed maximum, and those of the lowest the unsigned one.
        self._extremes = [
            self._builder.variable(self._builder.constant(each.times(self._lanes), 0)) for each in (I32, U32)
        ]
        self._inverse_gain = self._rounder = self._builder.constant(F32, 0)

    def _without_locals(self, kernel: IntegerConvolution, row: Index) -> Iterator[Statement]:
        computed: dict[Buffer, Expr] = {}
        rewriter = Rewriter({kernel.axes[1]: row}, lambda buffer, at: computed.get(buffer) or expr.load(buffer, at))
        for statement in kernel.epilogue.statements:
            statement = statement.rewritten(rewriter)
            if statement.buffer in kernel.locals:
                computed[statement.buffer] = statement.value
            else:
                yield statement

    @functools.cached_property
    def _varies(self) -> Callable[[Expr], bool]:
        @functools.cache
        def varies(node: Expr) -> bool:
            return node is self._total or self.pixel in node.variables or any(map(varies, node.children))

        return varies

    @contextmanager
    def each_image(self) -> Iterator[Value]:
        """A loop whose body runs for the images that are to be computed in this run."""
        builder = self._builder
        with builder.loop(0, self._values.extent(self.image.extent)) as image, self._values.at({self.image: image}):
            if not self._rounded:
                yield image
                return
            word = self._frame.take_sharing_word()
            notes = self._frame.scratch.advance(I32, image * 4)
            calibrated_zero = self._rounded[2].value
            gain = builder.variable(builder.constant(F32, 1))
            zero_point = builder.variable(self._values.value(calibrated_zero))
            is_wanted = builder.variable(word < 0)
            with builder.when(word > 0):
                low, high = self._range_in(notes, word)
                scaling = map(self._values.value, scaling_for(low, high, calibrated_zero))
                gain.value, zero_point.value, is_calibrated = scaling
                is_wanted.value = ~is_calibrated
                with builder.when(self._frame.thread.eq(0)):
                    for store, value in zip(self._rounded[1:], (gain, zero_point), strict=True):
                        self._values.store(store.buffer, self.image, value.value)
            self._inverse_gain = 1 / gain.value
            self._rounder = zero_point.value + _ROUNDER
            for each in self._extremes:
                each.value = each.value.like(0)
            with builder.when(is_wanted.value):
                yield image
            for at, each in enumerate(self._extremes):
                builder.store(builder.fold(each.value, builder.max), notes.advance(I32, (word > 0).to(I32) * 2 + at))

    def _range_in(self, notes: Value, pitch: Value) -> tuple[Expr, Expr]:
        """An image's lowest and highest value among the notes of all threads."""
        builder = self._builder
        extremes = [builder.variable(builder.constant(each, 0)) for each in (I32, U32)]
        with builder.loop(0, self._frame.threads) as thread:
            theirs = notes.advance(I8, (thread - self._frame.thread) * pitch)
            for at, each in enumerate(extremes):
                each.value = builder.max(each.value, builder.load(each.type, theirs.advance(I32, at)))
        low, high = (expr.load(Buffer(name, torch.float32, (1,), (1,)), 0) for name in ("low", "high"))
        self._values.known[low] = builder.min(extremes[1].value.to(I32), 0).bitcast(F32)
        self._values.known[high] = extremes[0].value.bitcast(F32)
        return low, high

    def prepared(self, group: Value, column: Value, width: int) -> Finish:
        """Computes all that does not depend on the pixel, for so many columns, and gives what does the rest."""
        values = self._values
        roots = [*(each.value for each in self._stores), *self._unrounded]
        fixed = [each for node in expr.walk(roots) if self._varies(node) for each in node.args] + roots
        pieces = []
        for start, count in _pieces(width):
            lanes = Lanes(self._column, count, None)
            point = {self._group: group, self._column: column + start}
            with values.at(point, lanes):
                known = {each: values.value(each) for each in fixed if not self._varies(each)}
            pieces.append((start, point, lanes, known))

        def finish(pixel: Value, sums: list[Value]) -> None:
            for start, point, lanes, known in pieces:
                with values.at(point | {self.pixel: pixel}, lanes):
                    self._finish_piece(known, self._run_of(sums, start, lanes.count))

        return finish

    def _run_of(self, sums: list[Value], start: int, count: int) -> Value:
        first, within = divmod(start, self._lanes)
        if count < self._lanes:
            return sums[first].shuffle(range(within, within + count))
        return self._builder.concatenate(sums[first : first + count // self._lanes])

    def _finish_piece(self, known: Mapping[Expr, Value], sums: Value) -> None:
        values = self._values
        builder = self._builder
        values.known.update(known.items())
        values.known[self._total] = sums
        results = [(each, values.value(each.value)) for each in self._stores]
        for unrounded in self._unrounded:
            value = values.value(unrounded).splat(sums.type.lanes)
            for each in self._extremes:
                bits = builder.fold(value.bitcast(each.type.element), builder.max, self._lanes)
                each.value = builder.max(each.value, self._filling_a_vector(bits))
            rounded = builder.fma(value, self._inverse_gain, self._rounder).bitcast(U32)
            results.append((self._rounded[0], rounded.to(I8)))
        for store, value in results:
            values.store(store.buffer, store.index, value)

    def _filling_a_vector(self, short: Value) -> Value:
        count = short.type.lanes
        return (
            short.splat(self._lanes)
            if count in (1, self._lanes)
            else short.shuffle([at % count for at in range(self._lanes)])
        )
