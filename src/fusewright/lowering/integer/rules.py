"""Lowers the rounding of an image, and a convolution of its codes. `freeze` folds the packing of the filters."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product, typical
from fusewright.ir.buffer import Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr
from fusewright.ir.formats import UINT8
from fusewright.ir.ops import Op
from fusewright.ir.rounded_image import RoundedImage, code_of
from fusewright.ir.routines.contraction import Contraction, PaddedAxis
from fusewright.ir.routines.integer import PANEL_COLUMNS, Filters
from fusewright.ir.routines.quantised import WORD_BYTES
from fusewright.lowering.integer.operators import integer_convolution, round_image
from fusewright.lowering.learning import demand_of_data
from fusewright.lowering.rules.convolution.operands import (
    Geometry,
    image_temporary,
    in_groups,
    pixels_by_channels,
    with_longest_depth,
)
from fusewright.lowering.rules.movement import read_or
from fusewright.lowering.table import Body, Lowering, Point, checked, loops_over, read, require, require_elements, rule

# With fewer channels, a padded copy costs less than testing each tap's place, and makes a line of taps one run.
_FEWEST_CHANNELS_WITH_A_BORDER = 32
# The depthwise kernel holds a whole window in its code.
_MOST_DEPTHWISE_TAPS = 128
# Rounding changes such a value by about the limit of a layer's error.
_FEWEST_CODES_OF_A_TYPICAL_VALUE = 5
_LARGEST_UNTESTED_GAIN = 2
_ONE_LINE_IN = 7
OUTLIERS = (
    "an image has a few values so far outside the calibrated range that int8 would lose the others. "
    "Add such an image to calibration, or quantize with none"
)


@rule(round_image)
def _round_image(op: Lowering, x: Strided, factors: Strided, follows: bool, is_raw: bool) -> None:
    require_elements(*x.sizes)
    codes, gains, zero_points = map(op.nth_result, range(3))
    axes, point = loops_over(codes.whole)
    require(point[0] == 0 or point[0] is axes[0], "its images do not lie one after another")

    def scaled(point: Point) -> Expr:
        # With its sign known, an epilogue can multiply by a factor ahead of a ReLU.
        return read(x, point) * expr.apply(Op.ABS, read(factors, point[1:2]))

    code = code_of(scaled(point), read(factors, [x.sizes[1]]))
    index = codes.whole.address(point)
    step = RoundedImage(codes, axes, index, code, (op.origin,), image=point[0], gains=gains, zero_points=zero_points)
    op.steps += [step] if follows else step.in_two_passes()
    if is_raw:
        _refuse_outliers(op, x, scaled, gains.whole)


def _refuse_outliers(op: Lowering, x: Strided, scaled: Body, gains: Strided) -> None:
    """Has the call fail if a few values far outside the calibrated range leave most others next to no codes."""

    def vote(point: Point) -> Expr:
        size = expr.apply(Op.ABS, scaled(point))
        is_lost = size < read(gains, point) * _FEWEST_CODES_OF_A_TYPICAL_VALUE
        return expr.where(size < 0.5, 0, expr.where(is_lost, size.like(1), -1))

    # Some lines stand for all. Channels are summed apart, so that no loop has to divide to find its factor.
    down = [dim for dim in range(2, x.rank - 1) if typical(x.sizes[dim]) >= _ONE_LINE_IN**2][-1:]
    sizes = [arith.ceil_div(size, _ONE_LINE_IN) if dim in down else size for dim, size in enumerate(x.sizes)]
    by_channel = op.reduce(
        Combine.SUM,
        torch.float32,
        replace(x, sizes=tuple(sizes)),
        range(2, x.rank),
        lambda point: vote([at * _ONE_LINE_IN if dim in down else at for dim, at in enumerate(point)]),
    )
    votes = op.reduce(Combine.SUM, torch.float32, by_channel, [1], functools.partial(read, by_channel))

    def is_ruined(point: Point) -> Expr:
        return ((read(votes, point) > 0) & (read(gains, point) > _LARGEST_UNTESTED_GAIN)).to(torch.int32)

    ruined = op.reduce(Combine.SUM, torch.int32, votes, [0], is_ruined)
    demand_of_data(op, read(ruined, [0] * x.rank).eq(0), OUTLIERS)


@dataclass(frozen=True)
class _Layer:
    """The operands of a convolution: `codes` are `[image, channel, *pixel]`, and `zero_points` `[image]`."""

    codes: Strided
    zero_points: Strided
    weight: Strided
    offsets: Strided | None
    geometry: Geometry  # its padding is that before each axis. What lies after it follows from the result's sizes.
    counts: tuple[Index, ...]  # of the windows along each axis

    @property
    def taps(self) -> list[int]:
        return list(map(hint, self.weight.sizes[2:]))

    @property
    def is_depthwise(self) -> bool:
        filters, channels = map(hint, self.weight.sizes[:2])
        fills_a_vector = filters == self.geometry.groups and filters >= PANEL_COLUMNS
        return channels == 1 and fills_a_vector and math.prod(self.taps) <= _MOST_DEPTHWISE_TAPS

    @property
    def joined(self) -> int:
        """How many groups count as one, with zeros for one another's channels, so that their filters fill a vector."""
        groups = hint(self.geometry.groups)
        if self.offsets is not None:  # they would be taken off those zeros too
            return 1
        filters = hint(self.weight.sizes[0]) // groups
        return next(
            (each for each in range(1, groups) if groups % each == 0 and each * filters >= PANEL_COLUMNS), groups
        )

    def windows(self, image: Strided, *, has_border: bool) -> tuple[Strided, tuple[PaddedAxis, ...]]:
        """`[group, image, *pixel, *tap, channel]` of `[group, image, channel, *pixel]`, and its border."""
        geometry = self.geometry
        steps, gaps = geometry.moves(image)
        sizes = (*image.sizes[:2], *self.counts, *self.taps, image.sizes[2])
        windows = Strided(image.buffer, sizes, (*image.strides[:2], *steps, *gaps, 1), image.offset)
        if not has_border:
            return windows, ()
        settings = (map(hint, each) for each in (geometry.strides, geometry.dilation, geometry.padding))
        border = tuple(map(PaddedAxis, image.sizes[3:], image.strides[3:], *settings))
        return replace(windows, offset=image.offset - arith.dot(geometry.padding, image.strides[3:])), border


@rule(integer_convolution)
def _integer_convolution(
    op: Lowering,
    codes: Strided,
    zero_points: Strided,
    weight: Strided,
    offsets: Strided | None,
    strides: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    short_words: int,
) -> None:
    require_elements(*codes.sizes, *op.result.sizes)
    result = op.result.whole
    geometry = Geometry(strides or [1], padding[: len(strides)] or [0], dilation or [1], groups)
    if not strides:
        codes, result = map(_as_a_line, (codes, result))
        weight = Strided(weight.buffer, (*weight.sizes, 1), (*weight.strides, 1), weight.offset)
    pitch = 0 if zero_points.numel == 1 else zero_points.strides[0]
    by_image = Strided(zero_points.buffer, codes.sizes[:1], (pitch,), zero_points.offset)
    layer = _Layer(codes, by_image, weight, offsets, geometry, result.sizes[2:])
    lhs, rhs, border, words = (
        _depthwise_operands(op, layer) if layer.is_depthwise else _dense_operands(op, layer, any(padding))
    )
    batch = hint(lhs.sizes[0])
    filter_sums, filter_offsets = _sums_and_offsets(op, layer, batch)
    if layer.joined > 1 and hint(weight.sizes[1]) % 2:  # the channels of later groups are shifted within the words
        short_words = 0
    stored = Filters(words, filter_sums, by_image, short_words, filter_offsets)
    sums = image_temporary(op, torch.int32, result.sizes, planar=False).whole
    contraction = Contraction(pixels_by_channels(sums, batch), lhs, rhs, (op.origin,), UINT8, stored, border=border)
    op.steps.append(replace(contraction, is_depthwise=layer.is_depthwise))
    op.define_through(result, functools.partial(read, sums))


def _as_a_line(matrix: Strided) -> Strided:
    """A matrix as one image, whose pixels are its rows."""
    return Strided(matrix.buffer, (1, *matrix.sizes[::-1]), (0, *matrix.strides[::-1]), matrix.offset)


class _Operands(NamedTuple):
    lhs: Strided
    rhs: Strided  # only a shape
    border: tuple[PaddedAxis, ...]
    words: Strided


def _shape_of(words: Strided, lhs: Strided, layer: _Layer) -> Strided:
    terms = (*layer.taps, 1 if layer.is_depthwise else lhs.sizes[-1])
    sizes = (lhs.sizes[0], arith.floor_div(layer.weight.sizes[0], lhs.sizes[0]), *terms)
    return Strided(words.buffer, sizes, (0, 0, *arith.row_major_strides(terms)), 0)


def _depthwise_operands(op: Lowering, layer: _Layer) -> _Operands:
    image = layer.codes
    if image.strides[1] != 1:
        image = op.define(image_temporary(op, image.dtype, image.sizes, planar=False), functools.partial(read, image))
    lhs, border = layer.windows(in_groups(image, 1, 1), has_border=True)
    words = _depthwise_words(op, layer.weight)
    return _Operands(lhs, _shape_of(words, lhs, layer), border, words)


def _dense_operands(op: Lowering, layer: _Layer, is_padded: bool) -> _Operands:
    batch = hint(layer.geometry.groups) // layer.joined
    image = in_groups(layer.codes, 1, batch)
    depth = hint(image.sizes[2])
    is_shallow = math.prod(layer.taps) > 1 and depth < _FEWEST_CHANNELS_WITH_A_BORDER
    if (is_shallow and is_padded) or depth % WORD_BYTES or image.strides[2] != 1:
        image = _in_padded_words(op, image, layer)
        is_padded = False
    lhs, border = layer.windows(image, has_border=is_padded)
    words = _dense_words(op, layer.weight, batch, layer.joined)
    rhs = _shape_of(words, lhs, layer)
    if not border:
        longer = with_longest_depth(lhs, rhs)
        # With one word for each pixel, it would also take taps that lie apart as the depth.
        lhs, rhs = longer if longer[0].strides[-1] == 1 else (lhs, rhs)
    taps = hint(product(rhs.sizes[2:-1]))
    sizes = (*words.sizes[:2], taps, hint(product(words.sizes[2:4])) // taps, PANEL_COLUMNS)
    return _Operands(lhs, rhs, border, Strided(words.buffer, sizes, arith.row_major_strides(sizes), 0))


def _in_padded_words(op: Lowering, image: Strided, layer: _Layer) -> Strided:
    """A copy of `[group, image, channel, *pixel]` with its border, and with every four channels in a word."""
    groups, images, channels, *_ = image.sizes
    geometry = layer.geometry

    def word(point: Point) -> Expr:
        number, group, *pixel, at = point
        zero_point = read(layer.zero_points, [number]).to(torch.int32)
        place = [each - margin for each, margin in zip(pixel, geometry.padding, strict=True)]
        terms = (at * WORD_BYTES + byte for byte in range(WORD_BYTES))
        return UINT8.pack([read_or(image, [group, number, channel, *place], zero_point) for channel in terms])

    reaches = zip(layer.counts, geometry.strides, layer.taps, geometry.dilation, strict=True)
    sizes = [(count - 1) * stride + (taps - 1) * gap + 1 for count, stride, taps, gap in reaches]
    words = op.define(op.temporary(torch.int32, (images, groups, *sizes, arith.ceil_div(channels, WORD_BYTES))), word)
    return words.permute([1, 0, words.rank - 1, *range(2, words.rank - 1)])


def _dense_words(op: Lowering, weight: Strided, batch: int, joined: int) -> Strided:
    """`[group, panel, tap, word, column]`, where a group is so many `joined` ones of the weight's."""
    filters, channels, *taps = map(hint, weight.sizes)
    per_group = filters // (batch * joined)
    by_group = in_groups(weight, 0, batch)

    def word(point: Point) -> Expr:
        group, panel, tap, at, column = point
        number = panel * PANEL_COLUMNS + column
        first = at * WORD_BYTES - (arith.floor_div(number, per_group) * channels if joined > 1 else 0)
        places = ([group, number, first + byte, *arith.unflatten(tap, taps)] for byte in range(WORD_BYTES))
        return UINT8.pack([read_or(by_group, each, expr.const(0, torch.int32)) for each in places])

    panels = -(-filters // batch // PANEL_COLUMNS)
    sizes = batch, panels, math.prod(taps), -(-joined * channels // WORD_BYTES), PANEL_COLUMNS
    return op.define(op.temporary(torch.int32, sizes), word)


def _depthwise_words(op: Lowering, weight: Strided) -> Strided:
    """`[word, tap along a line, channel]`, where a word has the weights of four lines."""
    channels, _, *outer, along = map(hint, weight.sizes)
    lines = math.prod(outer)

    def word(point: Point) -> Expr:
        at, tap, channel = point
        terms = []
        for line in (at * WORD_BYTES + byte for byte in range(WORD_BYTES)):
            term = read(weight, [channel, 0, *arith.unflatten(arith.clamp(line, lines), outer), tap], torch.int32)
            terms.append(expr.where(expr.inside(line, lines), term, 0))
        return UINT8.pack(terms)

    return op.define(op.temporary(torch.int32, (-(-lines // WORD_BYTES), along, channels)), word)


def _sums_and_offsets(op: Lowering, layer: _Layer, batch: int) -> tuple[Strided, Strided | None]:
    """Those of the filters as `[group, column]`, up to a whole panel."""
    by_group = in_groups(layer.weight, 0, batch)
    sizes = batch, arith.round_up(by_group.sizes[1], PANEL_COLUMNS)
    zero = expr.const(0, torch.int32)

    def term(column: Point, place: Point) -> Expr:
        return read_or(by_group, [*column, *place], zero)

    sums = op.reduce_window(op.temporary(torch.int32, sizes), Combine.SUM, by_group.sizes[2:], term)
    if layer.offsets is None:
        return sums, None
    offsets = in_groups(layer.offsets, 0, batch)
    # Only a zero point far outside the range of the codes can be larger, and a sum might then leave an int32.
    largest = (2**31 - 1) // (255 * hint(product(by_group.sizes[2:]))) - 128

    def offset(column: Point) -> Expr:
        value = read_or(offsets, column, expr.const(0, torch.float32))
        return checked(value, (value >= -largest) & (value <= largest)).to(torch.int32)

    return sums, op.define(op.temporary(torch.int32, sizes), offset)
