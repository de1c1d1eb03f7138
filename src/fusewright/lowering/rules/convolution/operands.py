"""Lays out the operands of a convolution, and views them as windows."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, typical
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.expr import Expr
from fusewright.ir.ops import Op
from fusewright.lowering.layout import channels_last
from fusewright.lowering.rules.movement import read_or
from fusewright.lowering.table import Lowering, math_type, read

# A contraction has a group's filters in its lanes. With no more than this, pixels fill them better.
MOST_FILTERS_FOR_LOOPS = 4
SHORTEST_USEFUL_ROW = 12
MOST_UNROLLED_TERMS = 32


@dataclass(frozen=True)
class Geometry:
    """Tap `t` of output `o` reads the input at `o * stride + t * dilation - padding`."""

    strides: Sequence[Index]
    padding: Sequence[Index]
    dilation: Sequence[Index]
    groups: Index

    @property
    def has_phases(self) -> bool:
        """Whether, transposed, results that lie a known stride apart take the same taps of neighbouring pixels."""
        return all(isinstance(each, int) for each in self.strides) and all(each == 1 for each in self.dilation)

    def moves(self, image: Strided) -> tuple[list[Index], list[Index]]:
        """How far apart in the memory of a padded image the windows lie, and the taps of one."""
        steps, gaps = (
            [a * b for a, b in zip(image.strides[-len(each) :], each, strict=True)]
            for each in (self.strides, self.dilation)
        )
        return steps, gaps

    def suits_pixels_in_lanes(self, output_width: Index) -> bool:
        """A vector of every third pixel would be a gather."""
        return self.strides[-1] in (1, 2) and typical(output_width) >= SHORTEST_USEFUL_ROW


def is_planar(x: Strided) -> bool:
    """Whether pixels rather than channels lie side by side."""
    return x.strides[-1] == 1 and x.sizes[-1] != 1


def image_temporary(op: Lowering, dtype: torch.dtype, sizes: Sequence[Index], *, planar: bool) -> Buffer:
    buffer = op.temporary(dtype, sizes)
    return buffer if planar else replace(buffer, strides=channels_last(sizes))


def padded(op: Lowering, x: Strided, padding: Sequence[Index] | None = None, *, planar: bool) -> Strided:
    """An image with its zero border, in the dtype of the sums. It is planar, or else channels-last."""
    dtype, margins = math_type(x.dtype), [0, 0, *(padding or [0] * (x.rank - 2))]
    adjacent = -1 if planar else 1
    if not any(margins) and x.dtype == dtype and 1 in (x.strides[adjacent], x.sizes[adjacent]):
        return x
    sizes = [size + 2 * margin for size, margin in zip(x.sizes, margins, strict=True)]
    return op.define(
        image_temporary(op, dtype, sizes, planar=planar),
        lambda point: read_or(
            x, [at - margin for at, margin in zip(point, margins, strict=True)], expr.const(0, dtype)
        ),
    )


def in_groups(x: Strided, dim: int, groups: Index) -> Strided:
    """A view in which a dimension of channels is split: the groups come first, and the channels of one stay there."""
    channels = arith.floor_div(x.sizes[dim], groups)
    sizes = (groups, *x.sizes[:dim], channels, *x.sizes[dim + 1 :])
    return Strided(x.buffer, sizes, (x.strides[dim] * channels, *x.strides), x.offset)


def pixels_by_channels(image: Strided, groups: Index) -> Strided:
    """`[group, image, *pixel, channel]`."""
    return in_groups(image, 1, groups).permute([0, 1, *range(3, image.rank + 1), 2])


def copied_in_order(op: Lowering, x: Strided, order: Sequence[int]) -> Strided:
    """A dense copy in the dtype of the sums, with its dimensions in memory as `order` has them, outermost first."""
    view = x.permute(order)
    copy = op.define(op.temporary(math_type(x.dtype), view.sizes), functools.partial(read, view))
    return copy.permute([list(order).index(dim) for dim in range(x.rank)])


def sum_of_products(pairs: Iterable[tuple[Expr, Expr]]) -> Expr:
    """As a chain of multiply-adds."""
    (pixel, weight), *others = pairs
    return functools.reduce(lambda total, pair: expr.apply(Op.FMA, *pair, total), others, pixel * weight)


def with_longest_depth(lhs: Strided, rhs: Strided) -> tuple[Strided, Strided]:
    """Joins a contraction's last taps to its depth where both operands allow it, which lengthens the inner loop."""
    while rhs.rank > 3:
        pair = (lhs, rhs)
        if rhs.sizes[-1] == 1:
            lhs, rhs = (Strided(x.buffer, x.sizes[:-1], x.strides[:-1], x.offset) for x in pair)
        elif rhs.sizes[-2] == 1 or all(x.strides[-2] == x.strides[-1] * x.sizes[-1] for x in pair):
            lhs, rhs = (
                Strided(
                    x.buffer, (*x.sizes[:-2], x.sizes[-2] * x.sizes[-1]), (*x.strides[:-2], x.strides[-1]), x.offset
                )
                for x in pair
            )
        else:
            break
    return lhs, rhs
