"""Rounds the weights of a plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusewright.capture.quantise.plan import Choice
from fusewright.ir.printer import dtype_name
from fusewright.quantisation.balance import Activations, channel_squares, choose_factors, in_pieces
from fusewright.quantisation.summary import WeightReport
from fusewright.quantisation.weights import quantise
from fusewright.support.errors import WeightError

# The position of a weight, and "" for what takes its place there, or "scales" or "factors" for a further input.
Part = tuple[int, str]


@dataclass
class Rounded:
    parts: dict[Part, Tensor]
    reports: dict[int, WeightReport]


def _matrix(choice: Choice, weight: Tensor) -> Tensor:
    matrix = weight.detach().as_strided(*choice.use.matrix)
    if choice.format is not None and not torch.stack([weight.amin(), weight.amax()]).bfloat16().isfinite().all():
        cause = "is too large" if weight.isfinite().all() else "is not finite"
        raise WeightError(
            f"cannot quantize {choice.name} to {choice.format}: an element of it {cause}. "
            "To keep it as it is, let quantize be a function that gives None for this name"
        )
    return matrix


def round_family(family: Sequence[Choice], weight_at: Callable[[int], Tensor], seen: Activations) -> Rounded:
    matrices = [_matrix(each, weight_at(each.position)) for each in family]
    factors = choose_factors(list(map(channel_squares, matrices)), seen)
    rounded = Rounded({(family[0].position, "factors"): factors}, {})
    for choice, matrix in zip(family, matrices, strict=True):
        assert choice.integers is not None
        tensors, error = quantise(matrix, choice.integers, factors, seen)
        rounded.parts |= {(choice.position, ""): tensors.codes, (choice.position, "scales"): tensors.scales}
        nbytes = tensors.codes.nbytes + tensors.scales.nbytes + factors.nbytes * (choice is family[0])
        rounded.reports[choice.position] = WeightReport(choice.name, choice.integers.name, nbytes, error)
    return rounded


def round_float(choice: Choice, weight: Tensor) -> Rounded:
    """For a weight that is to be bfloat16, or to stay as it is."""
    if choice.format is None:
        return Rounded({}, {choice.position: WeightReport(choice.name, dtype_name(weight.dtype), weight.nbytes, 0.0)})
    pieces = in_pieces(_matrix(choice, weight))
    lost = sum(float((each.double() - each.bfloat16()).square().sum()) for each in pieces)
    error = (lost / (sum(float(each.double().square().sum()) for each in pieces) or 1)) ** 0.5
    narrow = torch.empty_strided(weight.shape, weight.stride(), dtype=torch.bfloat16, device="cpu").copy_(
        weight.detach()
    )
    report = WeightReport(choice.name, choice.format, narrow.nbytes, error)
    return Rounded({(choice.position, ""): narrow}, {choice.position: report})
