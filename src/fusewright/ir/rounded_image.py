"""Images that are rounded to one byte for each element, with a gain and a zero point for each image.

    value = (code - zero_point) * gain

Calibration has scaled the values so that a gain of 1 and one known zero point nearly always suit them. An image that
those would clip, or leave few codes, gets its own from its lowest and highest value. So nothing is ever clipped, and a
kernel can still round each value as it makes it: it only has to start again in the rare case.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var
from fusewright.ir.buffer import Buffer
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.ir.program import Definition, Value

LARGEST_CODE = 255
# An image that would span fewer codes is stretched.
_FEWEST_CODES = 48
# A zero point is rounded up, and the codes are rounded, which leaves this span for the values.
_SPAN = LARGEST_CODE - 1.5
_SMALLEST_GAIN = 2.0**-100


class Scaling(NamedTuple):
    """An image's gain and zero point, and whether they are the calibrated ones."""

    gain: Expr
    zero_point: Expr
    is_calibrated: Expr


def scaling_for(low: Expr, high: Expr, calibrated_zero: Expr) -> Scaling:
    """The scaling of an image that spans `low` <= 0 to `high` >= 0. Unless both are finite, its gain is NaN."""
    is_unclipped = (low + calibrated_zero >= -0.49) & (high + calibrated_zero <= LARGEST_CODE + 0.49)
    is_calibrated = is_unclipped & ((high - low >= _FEWEST_CODES) | high.eq(low))
    gain = apply(Op.MAXIMUM, high / _SPAN - low / _SPAN, _SMALLEST_GAIN)
    is_finite = gain < float("inf")
    zero_point = where(is_finite, apply(Op.CEIL, -low / gain), 0)
    gain = where(is_finite, gain, float("nan"))
    return Scaling(where(is_calibrated, 1, gain), where(is_calibrated, calibrated_zero, zero_point), is_calibrated)


def code_of(value: Expr, zero_point: Expr) -> Expr:
    """The code of a value that is in range."""
    return apply(Op.ROUND, value + zero_point).to(torch.int32).to(torch.uint8)


def parts_of(code: Expr) -> tuple[Expr, Expr]:
    """The arguments that `code_of` was given."""
    value, zero_point = code.args[0].args[0].args[0].args
    return value, zero_point


@dataclass(frozen=True, eq=False, kw_only=True)
class RoundedImage(Definition):
    """Defines the codes, `gains` and `zero_points` of a batch. Its `value` is the code under the calibrated scaling.

    The epilogue of an integer convolution can do that in one pass. Anywhere else it is done `in_two_passes`.
    """

    image: Index  # the first axis, or 0 for a batch of one
    gains: Buffer
    zero_points: Buffer

    @property
    def is_elementwise(self) -> bool:
        return False

    @property
    def writes(self) -> list[Value]:
        return [self.buffer, self.gains, self.zero_points]

    def in_two_passes(self) -> list[Definition]:
        """Plain definitions that find each image's range, and then round it."""
        value, calibrated_zero = parts_of(self.value)
        images = self.axes[: isinstance(self.image, Var)]
        steps: list[Definition] = []

        def define(buffer: Buffer | str, axes: tuple[Var, ...], body: Expr, **reduction: object) -> Expr:
            if isinstance(buffer, str):
                buffer = Buffer(f"{self.buffer.name}.{buffer}", body.dtype, (arith.points(axes),), (1,))
            steps.append(Definition(buffer, axes, arith.position(axes), body, self.origins, **reduction))  # type: ignore[arg-type]
            return expr.load(buffer, arith.position(axes))

        def reduced(name: str, combine: Combine, body: Expr, axes: tuple[Var, ...], kept: int) -> Expr:
            return define(name, axes[:kept], body, combine=combine, reduced=axes[kept:]) if axes[kept:] else body

        # Threads share the slices of an image.
        slices = self.axes[: len(images) + (len(self.axes) > len(images) + 1)]
        combines = {"low": Combine.MIN, "high": Combine.MAX}
        by_slice = [reduced(f"{name}s", how, value, self.axes, len(slices)) for name, how in combines.items()]
        extremes = map(functools.partial(reduced, axes=slices, kept=len(images)), combines, combines.values(), by_slice)
        low, high = (apply(how.op, each, 0) for how, each in zip(combines.values(), extremes, strict=True))
        scaling = scaling_for(low, high, calibrated_zero)
        gain = define(self.gains, images, scaling.gain)
        zero_point = define(self.zero_points, images, scaling.zero_point)
        inverse = define("inverse", images, 1 / gain)
        return [
            *steps,
            Definition(self.buffer, self.axes, self.index, code_of(value * inverse, zero_point), self.origins),
        ]
