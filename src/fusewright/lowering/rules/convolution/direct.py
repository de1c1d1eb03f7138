"""Slides filters over an image: as a contraction, or as plain loops where a group has too few filters for that."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr
from fusewright.ir.formats import FLOAT32
from fusewright.ir.routines.contraction import Contraction, PaddedAxis
from fusewright.lowering.layout import MOST_TERMS_IN_EAGERS_LAYOUT
from fusewright.lowering.rules.contractions import Unpadded, contract
from fusewright.lowering.rules.convolution.operands import (
    MOST_FILTERS_FOR_LOOPS,
    MOST_UNROLLED_TERMS,
    Geometry,
    copied_in_order,
    image_temporary,
    in_groups,
    is_planar,
    padded,
    pixels_by_channels,
    sum_of_products,
    with_longest_depth,
)
from fusewright.lowering.table import Body, Lowering, Point, read

# With fewer channels than this, the micro-kernel's loop over them is too short by itself.
_FEWEST_CHANNELS = 16
_FEWEST_CHANNELS_WITH_A_BORDER = 32
_MOST_FILTERS_THAT_STAY_PLANAR = 8
_MOST_FILTERS_FOR_DOTS, _FEWEST_CHANNELS_FOR_DOTS = 3, 32
# The packer that transposes a weight takes all its taps at once.
_MOST_TAPS_PACKED_IN_PLACE = 32
# A row of its weights stays in registers.
_WIDEST_DEPTHWISE_WINDOW = 9


def convolve(op: Lowering, x: Strided, weight: Strided, geometry: Geometry, result: Strided) -> Body:
    """Reads the sums, from which `result` is to be defined."""
    filters, sizes = in_groups(weight, 0, geometry.groups), result.sizes
    is_shallow = hint(product(weight.sizes[1:])) <= MOST_TERMS_IN_EAGERS_LAYOUT
    stays_planar = is_shallow and is_planar(x) and is_planar(result) and geometry.suits_pixels_in_lanes(sizes[-1])
    planar = stays_planar or takes_planar_input(x, filters, geometry, sizes)
    return slide(op, padded(op, x, geometry.padding, planar=planar), x, filters, geometry, sizes, planar=planar)


def _is_depthwise(filters: Strided) -> bool:
    return filters.sizes[2] == 1 != filters.sizes[0]


def _suits_dot_products(filters: Strided) -> bool:
    """Many channels fill the lanes that a few filters would leave empty."""
    return hint(filters.sizes[1]) <= _MOST_FILTERS_FOR_DOTS and hint(filters.sizes[2]) >= _FEWEST_CHANNELS_FOR_DOTS


def takes_planar_input(x: Strided, filters: Strided, geometry: Geometry, sizes: Sequence[Index]) -> bool:
    """Whether pixels are to fill the lanes. `filters` is `[group, filter, channel, *tap]`."""
    if not geometry.suits_pixels_in_lanes(sizes[-1]):
        return False
    if _is_depthwise(filters):
        return is_planar(x) or filters.sizes[1] != 1 or hint(sizes[1]) < _FEWEST_CHANNELS
    if is_planar(x):
        return hint(filters.sizes[1]) <= _MOST_FILTERS_THAT_STAY_PLANAR
    # Many channels cost more to transpose than their few filters gain.
    is_cheap_to_lay_out = filters.sizes[1] == 1 or hint(filters.sizes[2]) < _FEWEST_CHANNELS
    return hint(filters.sizes[1]) <= MOST_FILTERS_FOR_LOOPS and is_cheap_to_lay_out


def slide(
    op: Lowering,
    source: Strided,
    image: Strided | None,
    filters: Strided,
    geometry: Geometry,
    sizes: Sequence[Index],
    *,
    planar: bool,
) -> Body:
    """`source` is laid out as `takes_planar_input` asks. If it only pads an `image`, that may be read instead."""
    sums = image_temporary(op, source.dtype, sizes, planar=planar).whole
    if planar:
        _by_loops(op, sums, source, filters, geometry, _order_of_planar_terms(filters))
    elif _is_depthwise(filters):
        by_tap = copied_in_order(op, filters, [*range(2, filters.rank), 0, 1])
        if image is None or not _by_depthwise_kernel(op, sums, image, by_tap, geometry):
            _by_loops(op, sums, source, by_tap, geometry, range(filters.rank - 2))
    elif _suits_dot_products(filters):
        by_filter = copied_in_order(op, filters, [0, 1, *range(3, filters.rank), 2])
        _by_loops(op, sums, source, by_filter, geometry, range(filters.rank - 2), fewest_loops=1)
    else:
        _by_contraction(op, sums, source, image, filters, geometry)
    return functools.partial(read, sums)


def _windows(image: Strided, sums: Strided, filters: Strided, geometry: Geometry) -> Strided:
    """`[group, image, *pixel, *tap, channel]` of `[group, image, channel, *pixel]`, from its first pixel on."""
    groups, _, depth, *window = filters.sizes
    steps, gaps = geometry.moves(image)
    return Strided(
        image.buffer,
        (groups, sums.sizes[0], *sums.sizes[2:], *window, depth),
        (*image.strides[:2], *steps, *gaps, image.strides[2]),
        image.offset,
    )


def _unpadded(image: Strided, sums: Strided, filters: Strided, geometry: Geometry) -> Unpadded | None:
    """The windows on an image itself, or None if it has to be copied anyway."""
    settings = geometry.strides, geometry.dilation, geometry.padding
    if image.dtype != sums.dtype or image.strides[1] != 1:
        return None
    if product(filters.sizes[3:]) == 1 or not all(isinstance(each, int) for each in itertools.chain(*settings)):
        return None
    border = tuple(map(PaddedAxis, image.sizes[2:], image.strides[2:], *(map(hint, each) for each in settings)))
    corner = image.offset - arith.dot(geometry.padding, image.strides[2:])
    return Unpadded(
        _windows(in_groups(replace(image, offset=corner), 1, geometry.groups), sums, filters, geometry), border
    )


def _by_depthwise_kernel(op: Lowering, sums: Strided, image: Strided, filters: Strided, geometry: Geometry) -> bool:
    """Adds a depthwise contraction, if that suits: of 2-d float32 images, with one filter for each of many channels."""
    channels, per_channel, _, *window = map(hint, filters.sizes)
    if len(window) != 2 or window[-1] > _WIDEST_DEPTHWISE_WINDOW or per_channel != 1 or channels < _FEWEST_CHANNELS:
        return False
    if sums.dtype != FLOAT32.operand or (unpadded := _unpadded(image, sums, filters, geometry)) is None:
        return False
    windows = unpadded.lhs
    lhs = replace(windows, sizes=(1, *windows.sizes[1:-1], channels), strides=(0, *windows.strides[1:]))
    rhs = filters.permute([1, 0, 3, 4, 2])
    result = pixels_by_channels(sums, 1)
    op.steps.append(Contraction(result, lhs, rhs, (op.origin,), FLOAT32, border=unpadded.border, is_depthwise=True))
    return True


def _by_contraction(
    op: Lowering, sums: Strided, source: Strided, image: Strided | None, filters: Strided, geometry: Geometry
) -> None:
    groups, _, depth, *window = filters.sizes
    grouped = in_groups(source, 1, groups)
    if groups != 1 and hint(depth) < _FEWEST_CHANNELS and window[-1] != 1 and geometry.dilation[-1] == 1:
        # With each group by itself, the channels of neighbouring taps are one run.
        grouped = copied_in_order(op, grouped, [0, 1, *range(3, grouped.rank), 2])
    lhs = _windows(grouped, sums, filters, geometry)
    unpadded = None
    # With few channels, testing each pixel's place would cost more than a copy.
    if image is not None and image is not source and hint(depth) >= _FEWEST_CHANNELS_WITH_A_BORDER:
        unpadded = _unpadded(image, sums, filters, geometry)
    rhs, taps = filters.permute([0, 1, *range(3, filters.rank), 2]), hint(product(window))
    is_shallow, is_flipped = hint(depth) < _FEWEST_CHANNELS, any(hint(stride) < 0 for stride in rhs.strides)
    if taps > 1 and (is_shallow or is_flipped or taps > _MOST_TAPS_PACKED_IN_PLACE):
        rhs = copied_in_order(op, rhs, [0, *range(2, rhs.rank), 1])
    if is_shallow or taps == 1:
        lhs, rhs = with_longest_depth(lhs, rhs)
    contract(op, pixels_by_channels(sums, groups), lhs, rhs, unpadded)


def _order_of_planar_terms(filters: Strided) -> list[int]:
    """If the window is too large to unroll, one column is unrolled. Results above one another share its loads."""
    order, window = list(range(filters.rank - 2)), list(map(hint, filters.sizes[3:]))
    if len(window) > 1 and 1 < window[-2] <= MOST_UNROLLED_TERMS < window[-2] * window[-1]:
        order[-2:] = order[-1], order[-2]
    return order


def _by_loops(
    op: Lowering,
    sums: Strided,
    source: Strided,
    filters: Strided,
    geometry: Geometry,
    order: Sequence[int],
    fewest_loops: int = 0,
) -> None:
    """The channel and the taps nest in `order`. The innermost terms are a chain of multiply-adds, in a reduction."""
    filters = filters.permute([0, 1, *(2 + at for at in order)])
    _, per_group, *summed = filters.sizes
    steps, gaps = geometry.moves(source)
    moves = [[source.strides[1], *gaps][at] for at in order]
    choices = range(fewest_loops, len(summed) + 1)
    looped = next(at for at in choices if hint(product(summed[at:])) <= MOST_UNROLLED_TERMS)

    def chain(point: Point, outer: Point) -> Expr:
        group, number = arith.floor_div(point[1], per_group), arith.mod(point[1], per_group)
        corner = source.address([point[0], group * summed[0], *[0] * len(steps)]) + arith.dot(point[2:], steps)
        terms = ([*outer, *inner] for inner in itertools.product(*(range(hint(size)) for size in summed[looped:])))
        return sum_of_products(
            (
                expr.load(source.buffer, corner + arith.dot(term, moves)),
                read(filters, [group, number, *term], sums.dtype),
            )
            for term in terms
        )

    op.reduce_window(sums.buffer, Combine.SUM, summed[:looped], chain)
