"""Chooses the factors that move a share of each channel's range from the activations into the weights, or back.

After the rotation, a product's rounding error is proportional to `|x * factors| * |weight / factors|`. That is least
where each factor is the square root of its channel's size in the weights over its size in the activations.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusewright.ir.routines.quantised import GROUP
from fusewright.quantisation.reference import hadamard

# Channels are correlated in blocks of so many, so that the statistics grow no faster than the depth.
BLOCK = 4 * GROUP
_LEAST_FLOAT32_SUM = 1e-20
_ELEMENTS_AT_ONCE = 1 << 18
_WIDEST_RANGE = 2.0**12
_WIDEST_RANGE_OF_UNITS = 2.0**40
# As shares of a typical channel's square. One that noise or a few calls leave small may be an outlier for other inputs.
_FLOOR_FOR_NOISE = 1.0
_FLOOR_FOR_CALIBRATION = 0.1
_FLOOR_FOR_WEIGHTS = 1e-4


@dataclass
class Activations:
    """What has been seen of the rows that some weights multiply. Only calibration keeps `products`."""

    squares: Tensor  # [depth]
    products: Tensor | None  # [blocks, BLOCK, BLOCK]
    rows: int = 0

    @classmethod
    def unseen(cls, depth: int, *, with_products: bool) -> "Activations":
        like = torch.empty(0, dtype=torch.float64, device="cpu")
        products = like.new_zeros(-(-depth // BLOCK), BLOCK, BLOCK, dtype=torch.float32) if with_products else None
        return cls(like.new_zeros(depth), products)

    def add(self, rows: Tensor) -> None:
        self.rows += len(rows)
        for piece in in_pieces(rows):
            self.squares += piece.double().square().sum(0)
            if self.products is not None:
                blocks = pad(piece.float(), (0, -piece.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK)).transpose(0, 1)
                self.products.baddbmm_(blocks.mT, blocks)


def in_pieces(matrix: Tensor, unit: int = 1, elements: int = _ELEMENTS_AT_ONCE) -> Sequence[Tensor]:
    """Runs of a multiple of `unit` rows, short enough that temporaries stay small and cached."""
    return torch.split(matrix, max(elements * len(matrix) // max(matrix.numel() * unit, 1), 1) * unit)


def largest_element(tensor: Tensor) -> float:
    """The largest absolute value."""
    low, high = torch.aminmax(tensor)
    return max(-float(low), float(high))


def channel_squares(matrix: Tensor) -> Tensor:
    """The sum of squares for each k."""
    total = torch.zeros(matrix.shape[-1], dtype=torch.float64, device="cpu")
    for piece in in_pieces(matrix, elements=_ELEMENTS_AT_ONCE // 2):
        squares = piece.to(torch.float32, copy=True).square_().flatten(0, -2).sum(0)
        # float32 is twice as quick, and serves unless the squares leave its range.
        if not _LEAST_FLOAT32_SUM < squares.max() < math.inf:
            squares = piece.to(torch.float64, copy=True).square_().flatten(0, -2).sum(0)
        total += squares
    return total


def _with_floor(squares: Tensor, floor: float) -> Tensor:
    present = squares[squares > 0]
    return squares / present.median() + floor if len(present) else torch.ones_like(squares)


def joint_squares(weight_squares: Sequence[Tensor]) -> Tensor:
    """The `channel_squares` of weights that read the same activations, each of which counts equally."""
    return torch.stack([each / (each.sum() or 1) for each in weight_squares]).sum(0)


def choose_factors(weight_squares: Sequence[Tensor], seen: Activations) -> Tensor:
    """Cautious factors, for weights that read the same activations. They suppose that all channels have one unit."""
    weights = _with_floor(joint_squares(weight_squares), _FLOOR_FOR_WEIGHTS)
    activations = _with_floor(seen.squares, _FLOOR_FOR_NOISE if seen.products is None else _FLOOR_FOR_CALIBRATION)
    return _as_factors((weights / activations).pow(0.25).clamp(1 / _WIDEST_RANGE, _WIDEST_RANGE))


def rebalance(weight_squares: Tensor, activation_squares: Tensor) -> Tensor:
    """Factors for channels in any units. Its floor is on what a channel adds to the results, which has no unit."""
    weights = _with_floor(weight_squares, _WIDEST_RANGE_OF_UNITS**-2)
    shares = _with_floor(weights * activation_squares, _FLOOR_FOR_CALIBRATION)
    return _as_factors((weights.square() / shares).pow(0.25).clamp(1 / _WIDEST_RANGE_OF_UNITS, _WIDEST_RANGE_OF_UNITS))


def _as_factors(balance: Tensor) -> Tensor:
    # These signs rotate to a flat group. Without them, a mean that all channels share would become one outlier.
    signs = hadamard()[:8, :8].flatten()
    # With only 8 significant bits, the factors are the same whatever order the activations were summed in.
    balance = balance.bfloat16()
    return (pad(balance.float(), (0, -len(balance) % GROUP), value=1).view(-1, GROUP) * signs / 8).flatten()
