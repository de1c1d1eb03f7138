"""Frozen weights that are transformed once. They are packed like a matrix of their own, with a tap for each position.

They are up to four times the size of the weights, which are packed too, for the squares that are summed directly.
"""

from dataclasses import replace

import torch

from fusewright.cpu.winograd.algorithms import ALGORITHMS, Algorithm
from fusewright.ir.buffer import Buffer
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import PLAIN, Transformed


def is_transformed_for(contraction: Contraction, square: int) -> bool:
    return isinstance(contraction.rhs_format, Transformed) and contraction.rhs_format.square == square


def product_of_positions(contraction: Contraction) -> Contraction:
    """The contraction with its transformed weights as the right operand, which says where those lie."""
    stored = contraction.rhs_format
    assert isinstance(stored, Transformed)
    positions = ALGORITHMS[stored.stride, stored.square].weight_positions
    sizes = (contraction.batch, contraction.columns, positions, contraction.depth)
    weights = Buffer("transformed", contraction.result.dtype, sizes, (0, 0, 0, 0))
    return replace(contraction, rhs=weights.whole, rhs_format=PLAIN, packed=stored.weights)


def transform_weight(weight: torch.Tensor, algorithm: Algorithm) -> torch.Tensor:
    """`[batch, columns, position, k]` of `[batch, columns, 3, 3, k]`. Each value is rounded only once."""
    matrix = torch.tensor(algorithm.weights, dtype=torch.float64, device=weight.device)
    return (torch.kron(matrix, matrix) @ weight.flatten(2, 3).double()).to(weight.dtype)
