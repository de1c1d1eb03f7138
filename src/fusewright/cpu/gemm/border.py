"""A convolution's zero padding, which is never stored: a pixel outside the image is read from one pixel of zeros."""

import functools
from collections.abc import Sequence

from fusewright.cpu.expressions import ExpressionEmitter
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, product
from fusewright.ir.routines.contraction import Contraction
from fusewright.llvm.ssa import U64, Type, Value


class ZeroPixel:
    """Fills that pixel in `scratch`, which has room for the depth in whole vectors, and leads reads there."""

    def __init__(self, values: ExpressionEmitter, contraction: Contraction, vector: Type, scratch: Value) -> None:
        self._values = values
        self._contraction = contraction
        self._zeros = scratch
        assert isinstance(contraction.depth, int)
        with values.builder.loop(0, contraction.depth, vector.lanes) as k:
            values.builder.store(values.builder.constant(vector, 0), scratch.advance(vector.element, k))

    def window_corner(self, row: Value) -> list[Value]:
        """Where the first tap of a row of A lies in the padded image."""
        contraction = self._contraction
        axis = Var(self._contraction.rows)
        _, *pixel = arith.unflatten(axis, contraction.row_sizes)
        with self._values.at({axis: row}):
            return [self._values.index(at * each.stride) for at, each in zip(pixel, contraction.border, strict=True)]

    def within_window(self, tap: Value) -> list[Value]:
        contraction = self._contraction
        axis = Var(product(self._contraction.tap_sizes))
        taps = arith.unflatten(axis, contraction.tap_sizes)
        with self._values.at({axis: tap}):
            return [self._values.index(at * each.dilation) for at, each in zip(taps, contraction.border, strict=True)]

    def unless_inside(self, address: Value, place: Sequence[Value]) -> Value:
        """The address of the pixel at this place in the padded image, or of the zeros."""
        inside = (
            (at - each.padding).to(U64) < self._values.index(each.size).to(U64)
            for at, each in zip(place, self._contraction.border, strict=True)
        )
        return self._values.builder.select(functools.reduce(Value.__and__, inside), address, self._zeros)
