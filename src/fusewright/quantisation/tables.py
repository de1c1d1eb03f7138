"""Tells a fixed table from a learnt weight by its values.

Nothing else can: a filter bank may be a parameter, and the parameters that a function closes over are captured as
nameless constants. Learnt values look like noise, while a table follows a rule along its rows or its columns.
"""

import torch
from torch import Tensor

_LINES_TESTED = 32
# Shorter or fewer lines would follow a rule by chance.
_SHORTEST_LINE = 16
_FEWEST_LINES = 8
_LARGEST_SINUSOID_RESIDUAL = 0.01
# So many elements from the middle of a longer line tell whether it is a curve.
_LONGEST_CURVE = 512


def kind_of_table(matrix: Tensor) -> str | None:
    """What a finite matrix `[rows, *taps, depth]` holds if it is a table, and None if it may be learnt."""
    rows = matrix.flatten(1)
    for lines in (rows, rows.T):
        if lines.shape[1] < _SHORTEST_LINE:
            continue
        step = -(-len(lines) // _LINES_TESTED)
        some = lines[::step].to(torch.float64, memory_format=torch.contiguous_format)
        if _are_bands(some):
            return "a filter bank"
        if _are_sinusoids(some):
            return "sinusoids or smooth curves"
        if len(lines) >= _FEWEST_LINES and _are_rearranged(some, torch.cat([lines[-1:], lines[step - 1 : -1 : step]])):
            return "the same few values in each line"
    return None


def _are_bands(lines: Tensor) -> bool:
    """Whether they have one sign and are mostly near zero, as in a mel filter bank, or a matrix that pools."""
    low, high = torch.aminmax(lines)
    has_one_sign = bool(low >= 0 or high <= 0)
    return has_one_sign and bool(lines.abs().median() < lines.abs().mean() / 4)


def _are_sinusoids(lines: Tensor) -> bool:
    """Whether each element's neighbours add up to one multiple of it, as in a windowed DFT or a position table."""
    skipped = max(lines.shape[1] - _LONGEST_CURVE, 0) // 2
    lines = lines[:, skipped : skipped + _LONGEST_CURVE]
    before = lines[:, :-2]
    middle = lines[:, 1:-1]
    after = lines[:, 2:]
    neighbours = before + after
    multiple = (neighbours * middle).sum(1, keepdim=True) / middle.square().sum(1, keepdim=True)
    residual = (neighbours - multiple * middle).square().sum(1) / (before.square() + after.square()).sum(1)
    # A line of zeros gives NaN, and says nothing.
    return bool(residual.nanmedian() < _LARGEST_SINUSOID_RESIDUAL)


def _are_rearranged(lines: Tensor, previous: Tensor) -> bool:
    """Whether most have the magnitudes of the line before, as in a Hadamard or Toeplitz matrix. Three norms tell."""
    own = lines.abs()
    other = previous.to(lines.dtype).abs()
    is_present = own.amax(1) > 0
    is_same = torch.ones_like(is_present)
    for norm in (torch.amax, torch.sum, torch.linalg.vector_norm):
        is_same &= torch.isclose(norm(own, dim=1), norm(other, dim=1), rtol=1e-12, atol=0)
        if not is_same[is_present].double().mean() >= 0.5:
            return False
    return True
