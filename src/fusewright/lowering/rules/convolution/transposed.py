"""A transposed convolution, in which each input pixel adds a patch to the result. Each result gathers its own terms."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, where
from fusewright.lowering.rules.contractions import contract
from fusewright.lowering.rules.convolution.direct import slide, takes_planar_input
from fusewright.lowering.rules.convolution.operands import (
    MOST_FILTERS_FOR_LOOPS,
    Geometry,
    copied_in_order,
    image_temporary,
    in_groups,
    padded,
    pixels_by_channels,
)
from fusewright.lowering.rules.convolution.planar_transposed import by_planar_loops, suits_planar_loops
from fusewright.lowering.rules.images.patches import SlidingAxis, covering
from fusewright.lowering.rules.movement import read_or
from fusewright.lowering.table import Body, Lowering, Point, math_type, read

# Patches that overlap more than this would take too much memory, as a multiple of the result's.
_MOST_OVERLAP = 16
# Patches are gathered a group at a time, which is slow for so few channels.
_SHORT_RUN, _MOST_OVERLAP_OF_SHORT_RUNS = 8, 9
_MOST_PHASES, _DEEPEST_PHASES = 8, 64

# Takes an image's number, a channel of the result, an input pixel and a tap.
_Patch = Callable[[Index, Index, Point, Point], Expr]


def convolve_transposed(op: Lowering, x: Strided, weight: Strided, geometry: Geometry, result: Strided) -> Body:
    """Reads the sums for `result`. `geometry` is that of the convolution that leads from them to `x`."""
    sizes = result.sizes
    filters = in_groups(weight, 0, geometry.groups).permute([0, 2, 1, *range(3, weight.rank + 1)])
    if suits_planar_loops(x, filters, geometry, sizes):
        return by_planar_loops(op, x, filters, geometry, result)
    if _suits_phases(filters, geometry):
        return _by_phases(op, x, filters, geometry, sizes)
    if _suits_flipped_filters(filters, geometry):
        return _with_flipped_filters(op, x, filters, geometry, sizes)
    source = padded(op, x, planar=False)
    patch = (_depthwise_patches if filters.sizes[2] == 1 else _multiplied_patches)(op, source, filters)
    settings = geometry.dilation, geometry.padding, geometry.strides
    axes = list(map(SlidingAxis, weight.sizes[2:], *settings, x.sizes[2:]))

    def term(point: Point, turns: Point) -> Expr:
        tap, pixel, covers = covering(axes, point[2:], turns)
        return where(covers, patch(point[0], point[1], pixel, tap), 0)

    like = image_temporary(op, source.dtype, sizes, planar=False)
    return op.pool(Combine.SUM, source.dtype, like, [axis.most_covering for axis in axes], term)


def _overlap(filters: Strided, geometry: Geometry) -> float:
    """How many patches lie over a pixel of the result, on average."""
    return hint(product(filters.sizes[3:])) / hint(product(list(geometry.strides)))


def _overlaps_widely(filters: Strided, geometry: Geometry) -> bool:
    groups, per_group, depth = map(hint, filters.sizes[:3])
    adjacent_channels = groups if per_group == depth == 1 else per_group
    most = _MOST_OVERLAP if adjacent_channels > _SHORT_RUN else _MOST_OVERLAP_OF_SHORT_RUNS
    return _overlap(filters, geometry) > most


def _suits_phases(filters: Strided, geometry: Geometry) -> bool:
    """Each phase is a kernel of its own. They pay where patches would take long to store, beside making them."""
    if not geometry.has_phases:
        return False
    _, per_group, depth, *window = map(hint, filters.sizes)
    phases = math.prod(map(min, map(hint, geometry.strides), window))
    is_shallow = (
        1 < depth <= _DEEPEST_PHASES and per_group >= MOST_FILTERS_FOR_LOOPS and _overlap(filters, geometry) > 1
    )
    return 1 < phases <= _MOST_PHASES and (is_shallow or _overlaps_widely(filters, geometry))


def _suits_flipped_filters(filters: Strided, geometry: Geometry) -> bool:
    """They multiply the zeros between pixels too, so with a stride they are the last resort."""
    return all(stride == 1 for stride in geometry.strides) or _overlaps_widely(filters, geometry)


def _multiplied_patches(op: Lowering, source: Strided, filters: Strided) -> _Patch:
    """One product makes every pixel's patch, `[tap][filter]`, so nothing is multiplied by a zero between pixels."""
    groups, per_group, depth, *window = filters.sizes
    lhs, columns = pixels_by_channels(source, groups), product(window) * per_group
    weights = copied_in_order(op, filters, [0, 2, *range(3, filters.rank), 1])
    rhs = Strided(weights.buffer, (groups, columns, depth), (depth * columns, 1, columns), 0)
    patches = op.temporary(source.dtype, (*lhs.sizes[:-1], columns)).whole
    contract(op, patches, lhs, rhs)

    def patch(image: Index, channel: Index, pixel: Point, tap: Point) -> Expr:
        column = arith.flatten(tap, window) * per_group + arith.mod(channel, per_group)
        return read(patches, [arith.floor_div(channel, per_group), image, *pixel, column])

    return patch


def _depthwise_patches(op: Lowering, source: Strided, filters: Strided) -> _Patch:
    """A patch's element is one product, which is not worth storing."""
    by_tap, per_group = copied_in_order(op, filters, [*range(2, filters.rank), 0, 1]), filters.sizes[1]

    def patch(image: Index, channel: Index, pixel: Point, tap: Point) -> Expr:
        group = arith.floor_div(channel, per_group)
        return read(source, [image, group, *pixel]) * read(by_tap, [group, arith.mod(channel, per_group), 0, *tap])

    return patch


def _by_phases(op: Lowering, x: Strided, filters: Strided, geometry: Geometry, sizes: Sequence[Index]) -> Body:
    """Results that lie a stride apart take the same taps, so each such phase is a convolution of stride 1.

    With a stride of 2, five taps and no padding:   result[2u]     = x[u - 2] w[4] + x[u - 1] w[2] + x[u] w[0]
                                                    result[2u + 1] =                 x[u - 1] w[3] + x[u] w[1]
    """
    strides, window = (list(map(hint, each)) for each in (geometry.strides, filters.sizes[3:]))
    dtype, ones = math_type(x.dtype), [1] * len(window)
    longest = [-(-length // stride) for length, stride in zip(window, strides, strict=True)]
    skipped, shifts = (list(map(each, geometry.padding, strides)) for each in (arith.floor_div, arith.mod))
    lengths = [
        arith.ceil_div(size + shift, stride) for size, shift, stride in zip(sizes[2:], shifts, strides, strict=True)
    ]
    sliding, phase_sizes = Geometry(ones, [0] * len(window), ones, geometry.groups), (*sizes[:2], *lengths)
    planar = hint(sizes[1]) < _SHORT_RUN and takes_planar_input(x, filters, sliding, phase_sizes)

    def bordered(point: Point) -> Expr:
        pixel = (at + skip + 1 - most for at, skip, most in zip(point[2:], skipped, longest, strict=True))
        return read_or(x, [*point[:2], *pixel], expr.const(0, dtype))

    source_sizes = (*x.sizes[:2], *(length + most - 1 for length, most in zip(lengths, longest, strict=True)))
    source = op.define(image_temporary(op, dtype, source_sizes, planar=planar), bordered)
    phases: dict[tuple[int, ...], Body] = {}
    for phase in itertools.product(*map(range, map(min, strides, window))):
        taps = list(map(range, phase, window, strides))
        start = source.address([0, 0, *(most - len(each) for most, each in zip(longest, taps, strict=True))])
        own = replace(sliding, padding=[len(each) - 1 - skip for each, skip in zip(taps, skipped, strict=True)])
        flipped = _flipped(filters, taps)
        used = (*x.sizes[:2], *(length + len(each) - 1 for length, each in zip(lengths, taps, strict=True)))
        phases[phase] = slide(
            op, replace(source, sizes=used, offset=start), x, flipped, own, phase_sizes, planar=planar
        )

    def interleaved(point: Point) -> Expr:
        shifted = [at + shift for at, shift in zip(point[2:], shifts, strict=True)]
        within, own = ([*map(each, shifted, strides)] for each in (arith.floor_div, arith.mod))
        value = expr.const(0, dtype)
        for phase, sums in phases.items():
            is_own = (expr.inside(at - wanted, 1) for at, wanted in zip(own, phase, strict=True))
            value = where(functools.reduce(Expr.__and__, is_own), sums([*point[:2], *within]), value)
        return value

    return functools.partial(read, op.define(image_temporary(op, dtype, sizes, planar=planar), interleaved))


def _flipped(filters: Strided, taps: Sequence[range]) -> Strided:
    """Some taps along each axis, from the last to the first."""
    steps = (-each.step * stride * (len(each) > 1) for each, stride in zip(taps, filters.strides[3:], strict=True))
    last = filters.address([0, 0, 0, *(each[-1] for each in taps)])
    return Strided(filters.buffer, (*filters.sizes[:3], *map(len, taps)), (*filters.strides[:3], *steps), last)


def _with_flipped_filters(
    op: Lowering, x: Strided, filters: Strided, geometry: Geometry, sizes: Sequence[Index]
) -> Body:
    """As a convolution of stride 1, over an image with zeros round it and between its pixels."""
    window, dtype, ones = filters.sizes[3:], math_type(x.dtype), [1] * (x.rank - 2)
    flipped = _flipped(filters, [range(hint(length)) for length in window])
    reaches = [(length - 1) * gap for length, gap in zip(window, geometry.dilation, strict=True)]
    margins = [reach - padding for reach, padding in zip(reaches, geometry.padding, strict=True)]
    sliding = Geometry(ones, margins, geometry.dilation, geometry.groups)
    planar = takes_planar_input(x, flipped, sliding, sizes)
    spread_sizes = (*x.sizes[:2], *(size + reach for size, reach in zip(sizes[2:], reaches, strict=True)))

    def spread(point: Point) -> Expr:
        shifted = [at - margin for at, margin in zip(point[2:], margins, strict=True)]
        on_a_pixel = (expr.nonnegative(-each) for each in map(arith.mod, shifted, geometry.strides))
        value = read_or(x, [*point[:2], *map(arith.floor_div, shifted, geometry.strides)], expr.const(0, dtype))
        return where(functools.reduce(Expr.__and__, on_a_pixel), value, 0)

    image = x if list(geometry.strides) == ones else None
    if spread_sizes == x.sizes and image is not None and not any(margins):
        source = padded(op, x, planar=planar)
    else:
        source = op.define(image_temporary(op, dtype, spread_sizes, planar=planar), spread)
    return slide(op, source, image, flipped, sliding, sizes, planar=planar)
