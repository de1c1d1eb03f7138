"""The gradient of a convolution's weight: for each tap, a sum over every pixel of every image."""

import functools
from collections.abc import Sequence

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product, typical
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

# With fewer channels or filters, or more of each square outside the image, the transforms take what is saved.
_FEWEST_FOR_WINOGRAD = 32
_SHORTEST_SIDE = 7
_FEWEST_COLUMNS = 16
_PIXELS_IN_A_PART = 1024
# So many pairs of a filter and a channel make enough tasks.
_WEIGHTS_FOR_ALL_THREADS = 1 << 16


def correlate(op: Lowering, image: Strided, outputs: Strided, geometry: Geometry, sizes: Sequence[Index]) -> Body:
    """Reads `[filter, channel, *tap]`, of the given sizes: the sum of each output times the pixel under that tap."""
    per_group, is_depthwise = arith.floor_div(sizes[0], geometry.groups), sizes[1] == 1 != geometry.groups
    planar = geometry.suits_pixels_in_lanes(outputs.sizes[-1]) and (is_planar(image) or not is_depthwise)
    if (parts := _parts_for_winograd(op, geometry, sizes, outputs)) is not None:
        source = padded(op, image, geometry.padding, planar=False)
        return _in_parts(op, source, padded(op, outputs, planar=False), sizes, parts)
    if _is_narrow_head(image, geometry, sizes):
        return _with_channels_as_columns(op, padded(op, image, planar=False), outputs, sizes)
    if is_depthwise or (planar and hint(per_group) <= MOST_FILTERS_FOR_LOOPS):
        source = padded(op, image, geometry.padding, planar=planar)
        return _by_loops(op, source, padded(op, outputs, planar=planar), geometry, sizes)
    # The left operand is read one element at a time, so any layout will do.
    source = padded(op, image, geometry.padding, planar=is_planar(image))
    return _by_contraction(op, source, padded(op, outputs, planar=False), geometry, sizes)


def _parts_for_winograd(op: Lowering, geometry: Geometry, sizes: Sequence[Index], outputs: Strided) -> int | None:
    """Into how many parts to cut the images, if Winograd's method suits. Its tasks are few, so parts add to them."""
    filters, channels, *window = map(hint, sizes)
    is_plain = geometry.groups == 1 and all(each == 1 for each in (*geometry.strides, *geometry.dilation))
    if not (op.may_round and is_plain and window == [3, 3] and outputs.dtype == torch.float32):
        return None
    images, _, *sides = outputs.sizes
    pixels = typical(images * product(sides))
    if (
        min(filters, channels) < _FEWEST_FOR_WINOGRAD
        or min(map(typical, sides)) < _SHORTEST_SIDE
        or pixels < _PIXELS_IN_A_PART // 4
    ):
        return None
    most = min(pixels // _PIXELS_IN_A_PART, _WEIGHTS_FOR_ALL_THREADS // (filters * channels))
    return next((each for each in range(most, 1, -1) if arith.is_multiple(images, each)), 1)


def _in_parts(op: Lowering, source: Strided, outputs: Strided, sizes: Sequence[Index], parts: int) -> Body:
    """A contraction for each part of the images, in the form that `cpu/winograd/gradient.py` takes, and their sum."""
    filters, channels, *window = sizes
    images = arith.floor_div(outputs.sizes[0], parts)
    summed = images, *outputs.sizes[2:]
    pixel_strides = source.strides[0], *source.strides[2:]
    lhs = Strided(
        source.buffer,
        (parts, *window, channels, *summed),
        (images * source.strides[0], *source.strides[2:], 1, *pixel_strides),
        source.offset,
    )
    rhs = Strided(
        outputs.buffer,
        (parts, filters, *summed),
        (images * outputs.strides[0], 1, outputs.strides[0], *outputs.strides[2:]),
        outputs.offset,
    )
    sums = op.temporary(source.dtype, (parts, *window, channels, filters)).whole
    contract(op, sums, lhs, rhs)
    totals = op.reduce(Combine.SUM, sums.dtype, sums, [0], functools.partial(read, sums))
    return lambda point: read(totals, [0, *point[2:], point[1], point[0]])


def _is_narrow_head(image: Strided, geometry: Geometry, sizes: Sequence[Index]) -> bool:
    """Whether a few filters of one tap read many channels that lie last, as a segmentation's last layer does."""
    filters, channels, *window = map(hint, sizes)
    is_pointwise = all(each == 1 for each in (*window, *geometry.strides, geometry.groups)) and not any(
        geometry.padding
    )
    return is_pointwise and filters <= MOST_FILTERS_FOR_LOOPS and channels >= _FEWEST_COLUMNS and image.strides[1] == 1


def _with_channels_as_columns(op: Lowering, source: Strided, outputs: Strided, sizes: Sequence[Index]) -> Body:
    """A contraction for each image, whose rows are the filters, and their sum."""
    sums = op.temporary(source.dtype, (outputs.sizes[0], *sizes[:2])).whole
    contract(op, sums, *with_longest_depth(padded(op, outputs, planar=is_planar(outputs)), source))
    totals = op.reduce(Combine.SUM, sums.dtype, sums, [0], functools.partial(read, sums))
    return lambda point: read(totals, [0, *point[:2]])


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
