"""Tells a fixed table from a learnt weight by its values.

Nothing else can: a filter bank may be a parameter, and the parameters that a function closes over are captured as
nameless constants. Learnt values look like noise, while a table follows a rule along its rows or its columns.
"""

import torch
from torch import Tensor

_LINES_TESTED = 32
# Shorter or fewer lines would follow a rule by chance.
_SHORTEST_LINE, _FEWEST_LINES = 16, 8
_LARGEST_SINUSOID_RESIDUAL = 0.01


def kind_of_table(matrix: Tensor) -> str | None:
    """What a finite matrix `[rows, *taps, depth]` holds if it is a table, and None if it may be learnt."""
    rows = matrix.flatten(1)
    for lines in (rows, rows.T):
        if lines.shape[1] < _SHORTEST_LINE:
            continue
        chosen = torch.arange(0, len(lines), -(-len(lines) // _LINES_TESTED), device="cpu")
        some = lines[chosen].double()
        if _are_bands(some):
            return "a filter bank"
        if _are_sinusoids(some):
            return "sinusoids or smooth curves"
        if len(lines) >= _FEWEST_LINES and _are_rearranged(some, lines[chosen - 1].double()):
            return "the same few values in each line"
    return None


def _are_bands(lines: Tensor) -> bool:
    """Of one sign and mostly near zero, as in a mel filter bank, or a matrix that pools or interpolates."""
    has_one_sign = bool((lines >= 0).all() or (lines <= 0).all())
    return has_one_sign and bool(lines.abs().median() < lines.abs().mean() / 4)


def _are_sinusoids(lines: Tensor) -> bool:
    """Each element's two neighbours add up to one multiple of it, as in a DFT, windowed or not, or a position table."""
    before, middle, after = lines[:, :-2], lines[:, 1:-1], lines[:, 2:]
    neighbours = before + after
    multiple = (neighbours * middle).sum(1, keepdim=True) / middle.square().sum(1, keepdim=True)
    residual = (neighbours - multiple * middle).square().sum(1) / (before.square() + after.square()).sum(1)
    # A line of zeros gives NaN, and says nothing.
    return bool(residual.nanmedian() < _LARGEST_SINUSOID_RESIDUAL)


def _are_rearranged(lines: Tensor, previous: Tensor) -> bool:
    """Most have the magnitudes of the line before, as in a Hadamard, Haar or Toeplitz matrix. Three norms tell."""
    own, other = (
        torch.stack([each.norm(order, dim=1) for order in (1, 2, torch.inf)], 1) for each in (lines, previous)
    )
    is_same = torch.isclose(own, other, rtol=1e-12, atol=0).all(1)
    return bool(is_same[lines.any(1)].double().mean() >= 0.5)
