"""Winograd's algorithms F(m, 3) in one dimension: m results of a 3-tap filter, from m + 2 products.

Each evaluates the filter and the inputs at some points, as polynomials, multiplies those values, and interpolates.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusewright.llvm.ssa import Value

Transform = Callable[[Sequence[Value]], list[Value]]


class Algorithm(NamedTuple):
    """The three linear maps, which the literature calls B', G and A'.

    Unless it `is_local`, a result's rounding error also scales with inputs outside its own window.
    """

    of_inputs: Transform
    of_weights: Transform
    of_products: Transform
    is_local: bool


def both_ways(transform: Transform, rows: Sequence[Sequence[Value]]) -> list[Value]:
    """Transforms down the columns and then along the rows. The result is flattened row by row."""
    columns = [transform(column) for column in zip(*rows, strict=True)]
    return [each for row in zip(*columns, strict=True) for each in transform(row)]


def _plus_and_minus(even: Value, odd: Value, factor: float) -> list[Value]:
    fma = even.builder.fma
    return [fma(odd, factor, even), fma(odd, -factor, even)]


# F(2, 3), at 0, 1, -1 and infinity.


def _inputs_for_two(d: Sequence[Value]) -> list[Value]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _weights_for_two(g: Sequence[Value]) -> list[Value]:
    return [g[0], *_plus_and_minus((g[0] + g[2]) * 0.5, g[1], 0.5), g[2]]


def _two_results(m: Sequence[Value]) -> list[Value]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


# F(4, 3), at 0, infinity, and plus and minus these two. The textbook's 1 and 2 have over twice the error.
_LOW = math.sqrt(0.5)
_HIGH = math.sqrt(2)


def _inputs_for_four(d: Sequence[Value]) -> list[Value]:
    fma = d[0].builder.fma
    return [
        fma(d[2], -2.5, d[0] + d[4]),
        *_plus_and_minus(fma(d[2], -2, d[4]), fma(d[1], -2, d[3]), _LOW),
        *_plus_and_minus(fma(d[2], -0.5, d[4]), fma(d[1], -0.5, d[3]), _HIGH),
        fma(d[3], -2.5, d[1] + d[5]),
    ]


def _weights_for_four(g: Sequence[Value]) -> list[Value]:
    """Each value is divided by the product of its point's distances from the other finite ones: -1.5 or 6."""
    fma = g[0].builder.fma
    return [
        g[0],
        *_plus_and_minus(fma(g[2], 0.5, g[0]) * (-1 / 1.5), g[1], -_LOW / 1.5),
        *_plus_and_minus(fma(g[2], 2, g[0]) * (1 / 6), g[1], _HIGH / 6),
        g[2],
    ]


def _four_results(m: Sequence[Value]) -> list[Value]:
    fma = m[0].builder.fma
    low_sum = m[1] + m[2]
    high_sum = m[3] + m[4]
    low_difference = (m[1] - m[2]) * _LOW
    high_difference = (m[3] - m[4]) * _HIGH
    return [
        m[0] + low_sum + high_sum,
        low_difference + high_difference,
        fma(low_sum, 0.5, high_sum * 2),
        fma(low_difference, 0.5, fma(high_difference, 2, m[5])),
    ]


# By the side of the square of results.
ALGORITHMS = {
    2: Algorithm(_inputs_for_two, _weights_for_two, _two_results, is_local=True),
    4: Algorithm(_inputs_for_four, _weights_for_four, _four_results, is_local=False),
}
