"""Winograd's algorithms for a filter of 3 taps in one dimension, as matrices.

    results = products @ ((weights @ filter) * (inputs @ pixels))

Each evaluates the filter and the pixels at some points, as polynomials, multiplies those values, and interpolates. The
literature calls the three matrices A', G and B'. The interpolation's divisors are all in A', so that G is cheap.
"""

import math
from dataclasses import dataclass

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Algorithm:
    """A bilinear algorithm for a window that moves by `stride`. Squares of results nest it down and across.

    If `weights` has fewer rows than `inputs`, its last also serves all later products. Unless the algorithm `is_local`,
    a result's rounding error also scales with pixels outside its own window.
    """

    stride: int
    inputs: Matrix
    weights: Matrix
    products: Matrix
    is_local: bool

    @property
    def side(self) -> int:
        """How many results it gives."""
        return len(self.products)

    @property
    def span(self) -> int:
        """How many pixels it reads, which is also how many products it makes."""
        return len(self.inputs)

    @property
    def positions(self) -> int:
        """How many products make a square."""
        return self.span**2

    @property
    def weight_positions(self) -> int:
        """How many values a window of weights is transformed into."""
        return len(self.weights) ** 2


# At 0, 1, -1 and infinity.
_TWO = Algorithm(
    stride=1,
    inputs=((1, 0, -1, 0), (0, 1, 1, 0), (0, -1, 1, 0), (0, 1, 0, -1)),
    weights=((1, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 1)),
    products=((1, 0.5, 0.5, 0), (0, 0.5, -0.5, -1)),
    is_local=True,
)

# At 0, plus and minus these two, and infinity. The textbook's 1 and 2 have over twice the error.
_LOW = math.sqrt(0.5)
_HIGH = math.sqrt(2)
# The reciprocal of the product of each one's distances from the other finite points.
_OF_LOW = -1 / 1.5
_OF_HIGH = 1 / 6
_FOUR = Algorithm(
    stride=1,
    inputs=(
        (1, 0, -2.5, 0, 1, 0),
        (0, -2 * _LOW, -2, _LOW, 1, 0),
        (0, 2 * _LOW, -2, -_LOW, 1, 0),
        (0, -0.5 * _HIGH, -0.5, _HIGH, 1, 0),
        (0, 0.5 * _HIGH, -0.5, -_HIGH, 1, 0),
        (0, 1, 0, -2.5, 0, 1),
    ),
    weights=((1, 0, 0), (1, _LOW, 0.5), (1, -_LOW, 0.5), (1, _HIGH, 2), (1, -_HIGH, 2), (0, 0, 1)),
    products=(
        (1, _OF_LOW, _OF_LOW, _OF_HIGH, _OF_HIGH, 0),
        (0, _OF_LOW * _LOW, -_OF_LOW * _LOW, _OF_HIGH * _HIGH, -_OF_HIGH * _HIGH, 0),
        (0, _OF_LOW / 2, _OF_LOW / 2, _OF_HIGH * 2, _OF_HIGH * 2, 0),
        (0, _OF_LOW * _LOW / 2, -_OF_LOW * _LOW / 2, _OF_HIGH * _HIGH * 2, -_OF_HIGH * _HIGH * 2, 1),
    ),
    is_local=False,
)

# The outer taps meet the even pixels, as F(2, 2) at 0, 1 and infinity. The middle one meets the odd pixels directly.
_TWO_AT_STRIDE_TWO = Algorithm(
    stride=2,
    inputs=((1, 0, -1, 0, 0), (0, 0, 1, 0, 0), (0, 0, -1, 0, 1), (0, 1, 0, 0, 0), (0, 0, 0, 1, 0)),
    weights=((1, 0, 0), (1, 0, 1), (0, 0, 1), (0, 1, 0)),
    products=((1, 1, 0, 1, 0), (0, 1, 1, 0, 1)),
    is_local=True,
)

# By the window's stride, and the side of a square of results.
ALGORITHMS = {(each.stride, each.side): each for each in (_TWO, _FOUR, _TWO_AT_STRIDE_TWO)}
