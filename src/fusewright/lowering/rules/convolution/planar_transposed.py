"""A strided transposed convolution of a planar image with few terms to a result, which stays planar.

Pixels fill the lanes. Neighbouring results share a pixel of the input and differ in their taps, in a pattern as long
as the stride, which vectors load without gathers.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, typical
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr, where
from fusewright.lowering.rules.convolution.operands import (
    MOST_UNROLLED_TERMS,
    SHORTEST_USEFUL_ROW,
    Geometry,
    is_planar,
    sum_of_products,
)
from fusewright.lowering.rules.movement import read_or
from fusewright.lowering.table import Body, Lowering, Point, math_type, read

_WOVEN_STRIDES = (2, 4)


def suits_planar_loops(x: Strided, filters: Strided, geometry: Geometry, sizes: Sequence[Index]) -> bool:
    """`filters` is `[group, filter, channel, *tap]`. More terms would be worth two changes of layout."""
    if not geometry.has_phases:
        return False
    terms = hint(filters.sizes[2]) * math.prod(_turns(filters, geometry))
    fills_lanes = is_planar(x) and geometry.strides[-1] in _WOVEN_STRIDES and typical(sizes[-1]) >= SHORTEST_USEFUL_ROW
    return fills_lanes and terms <= MOST_UNROLLED_TERMS


def _turns(filters: Strided, geometry: Geometry) -> list[int]:
    """Along each axis, the most taps that lie over one result."""
    return [hint(each) for each in map(arith.ceil_div, filters.sizes[3:], geometry.strides)]


def by_planar_loops(op: Lowering, x: Strided, filters: Strided, geometry: Geometry, result: Strided) -> Body:
    (_, per_group, depth, *window), sizes = filters.sizes, result.sizes
    dtype, turns, strides = math_type(x.dtype), _turns(filters, geometry), geometry.strides

    def nearest_pixel(result: Sequence[Index]) -> Point:
        return list(map(arith.floor_div, map(operator.add, result, geometry.padding), strides))

    # The input gets as wide a border as the first and last results reach, so that no pixel needs a test.
    first = [at + 1 - count for at, count in zip(nearest_pixel([0] * len(turns)), turns, strict=True)]
    last = nearest_pixel([size - 1 for size in sizes[2:]])
    source = op.define(
        op.temporary(dtype, (*x.sizes[:2], *(stop + 1 - start for start, stop in zip(first, last, strict=True)))),
        lambda point: read_or(x, [*point[:2], *map(operator.add, point[2:], first)], expr.const(0, dtype)),
    )

    def under_one_tap(point: Point, turn: Sequence[int]) -> Expr:
        group, number = arith.floor_div(point[1], per_group), arith.mod(point[1], per_group)
        phase = map(arith.mod, map(operator.add, point[2:], geometry.padding), strides)
        tap = [at + back * stride for at, back, stride in zip(phase, turn, strides, strict=True)]
        pixel = [at - back - start for at, back, start in zip(nearest_pixel(point[2:]), turn, first, strict=True)]
        channels, clamped = range(hint(depth)), list(map(arith.clamp, tap, window))
        pixels = [read(source, [point[0], group * depth + channel, *pixel]) for channel in channels]
        weights = [read(filters, [group, number, channel, *clamped], dtype) for channel in channels]
        exists = functools.reduce(Expr.__and__, map(expr.inside, tap, window))
        return where(exists, sum_of_products(zip(pixels, weights, strict=True)), 0)

    def total(point: Point) -> Expr:
        parts = (under_one_tap(point, turn) for turn in itertools.product(*map(range, turns)))
        return functools.reduce(Expr.__add__, parts)

    return total if is_planar(result) else functools.partial(read, op.define(op.temporary(dtype, sizes), total))
