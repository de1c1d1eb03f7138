"""The relative error of a layer's results, in which every row and every output counts alike.

The ratio of two plain norms would show only the largest row or output, and hide that all others are ruined.
"""

import math

import torch
from torch import Tensor

# A shorter row may be near zero by chance, so its norm says nothing of its scale.
_FEWEST_OUTPUTS = 8
# An output is taken to be at least so many times the median in square, over the square of the number of distinct rows.
_PRIOR = 8.0
# Results that vary by less than these shares of their size are mostly an offset, or next to nothing else.
_MOSTLY_OFFSET = 1 / 4
_ALL_BUT_OFFSET = 1 / 50


def error_by_row(change: Tensor, wanted: Tensor) -> float:
    """The size of `change` over that of `wanted`. Both are `[rows, outputs]`, and float64."""
    if wanted.shape[1] >= _FEWEST_OUTPUTS:
        norms = wanted.norm(dim=1, keepdim=True)
        change = _over(change, norms)
        wanted = _over(wanted, norms)
    return _error_by_output(change, wanted)


def error_of_variation(change: Tensor, wanted: Tensor, *, is_centred_later: bool) -> float:
    """The size of `change` over that of the differences between rows, or 0 unless a common offset dwarfs those.

    Once the model subtracts the offset, only the differences are left. If they are tiny, the caller must do so.
    """
    variation = (wanted - wanted.mean(0)) * math.sqrt(len(wanted) / max(len(wanted) - 1, 1))
    share = float(variation.norm() / wanted.norm())
    most = _MOSTLY_OFFSET if is_centred_later else _ALL_BUT_OFFSET
    return _error_by_output(change, variation) if 0 < share < most else 0.0


def _error_by_output(change: Tensor, wanted: Tensor) -> float:
    squares = wanted.square().mean(0)
    # In few rows, or rows that are much alike, some outputs are near zero by chance.
    sizes = (squares + squares.median() * _PRIOR / _distinct_rows(wanted) ** 2).sqrt()
    # A mean of squares would be ruled by the one element whose size is least by chance.
    lost, whole = (_over(each, sizes).abs().mean() for each in (change, wanted))
    error = float(_over(lost, whole))
    return math.inf if math.isnan(error) else error


def _distinct_rows(rows: Tensor) -> float:
    """The participation ratio: 1 if all rows are parallel, and their number if they are orthogonal."""
    gram = rows @ rows.T
    return max(1.0, float(gram.trace() / gram.norm()) ** 2) if gram.any() else 1.0


def _over(values: Tensor, sizes: Tensor) -> Tensor:
    """A quotient in which 0 over 0 is 0."""
    return torch.where(values == 0, 0, values / sizes)
