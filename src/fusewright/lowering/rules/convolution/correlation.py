"""The gradient of a convolution's weight: for each tap, a sum over every pixel of every image."""

from collections.abc import Sequence

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint
from fusewright.ir.buffer import Strided, memory_order
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr
from fusewright.lowering.rules.contractions import contract
from fusewright.lowering.rules.convolution.operands import (
    MOST_FILTERS_FOR_LOOPS,
    Geometry,
    is_planar,
    padded,
    pixels_by_channels,
    with_longest_depth,
)
from fusewright.lowering.table import Body, Lowering, Point, read


def correlate(op: Lowering, image: Strided, outputs: Strided, geometry: Geometry, sizes: Sequence[Index]) -> Body:
    """Reads `[filter, channel, *tap]`, of the given sizes: the sum of each output times the pixel under that tap."""
    per_group, is_depthwise = arith.floor_div(sizes[0], geometry.groups), sizes[1] == 1 != geometry.groups
    planar = geometry.suits_pixels_in_lanes(outputs.sizes[-1]) and (is_planar(image) or not is_depthwise)
    if is_depthwise or (planar and hint(per_group) <= MOST_FILTERS_FOR_LOOPS):
        source = padded(op, image, geometry.padding, planar=planar)
        return _by_loops(op, source, padded(op, outputs, planar=planar), geometry, sizes)
    # The left operand is read one element at a time, so any layout will do.
    source = padded(op, image, geometry.padding, planar=is_planar(image))
    return _by_contraction(op, source, padded(op, outputs, planar=False), geometry, sizes)


def _by_contraction(
    op: Lowering, source: Strided, outputs: Strided, geometry: Geometry, sizes: Sequence[Index]
) -> Body:
    """Rows are the channels and taps, in the order that they have in the image, and columns are the filters."""
    filters, *row_sizes = sizes
    per_group, (steps, gaps) = arith.floor_div(filters, geometry.groups), geometry.moves(source)
    row_strides = [source.strides[1], *gaps]
    order = memory_order(row_sizes, row_strides) or [0]
    rows, summed = [row_sizes[dim] for dim in order], (outputs.sizes[0], *outputs.sizes[2:])
    lhs = Strided(
        source.buffer,
        (geometry.groups, *rows, *summed),
        (source.strides[1] * row_sizes[0], *(row_strides[dim] for dim in order), source.strides[0], *steps),
        source.offset,
    )
    rhs = pixels_by_channels(outputs, geometry.groups).permute([0, outputs.rank, *range(1, outputs.rank)])
    sums = op.temporary(source.dtype, (geometry.groups, *rows, per_group)).whole
    contract(op, sums, *with_longest_depth(lhs, rhs))

    def element(point: Point) -> Expr:
        group, number = arith.floor_div(point[0], per_group), arith.mod(point[0], per_group)
        return read(sums, [group, *(point[1 + dim] for dim in order), number])

    return element


def _by_loops(op: Lowering, source: Strided, outputs: Strided, geometry: Geometry, sizes: Sequence[Index]) -> Body:
    per_group, (steps, gaps) = arith.floor_div(sizes[0], geometry.groups), geometry.moves(source)
    # Channels that are adjacent in the image are adjacent in the sums.
    order = [*range(len(sizes))] if is_planar(source) else [*range(1, len(sizes)), 0]

    def term(in_order: Point, pixel: Point) -> Expr:
        number, channel, *tap = (in_order[order.index(dim)] for dim in range(len(sizes)))
        corner = source.address([pixel[0], arith.floor_div(number, per_group) * sizes[1] + channel, *[0] * len(tap)])
        under_tap = expr.load(source.buffer, corner + arith.dot(pixel[1:], steps) + arith.dot(tap, gaps))
        return under_tap * read(outputs, [pixel[0], number, *pixel[1:]])

    sums = op.temporary(source.dtype, [sizes[dim] for dim in order])
    summed = op.reduce_window(sums, Combine.SUM, (outputs.sizes[0], *outputs.sizes[2:]), term)
    return lambda point: read(summed, [point[dim] for dim in order])
