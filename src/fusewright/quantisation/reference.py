"""What quantised tensors mean. Kernels are tested against this.

weight = factors * rotate(scales * codes)
x @ weight.T = rotate(x * factors) @ (scales * codes).T        of which only `rotate(x * factors)` is rounded
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusewright.ir.routines.quantised import (
    GROUP,
    NORM_BEFORE_ROUNDING,
    PAIR_BEFORE_ROUNDING,
    PANEL,
    SMALLEST_PAIR,
    STEPS,
    WORD_BYTES,
    WeightFormat,
)


def hadamard() -> Tensor:
    """Sylvester's matrix: -1 where the row and the column share an odd number of bits, and else 1."""
    bits = (torch.arange(GROUP, device="cpu")[:, None] >> torch.arange(GROUP.bit_length() - 1, device="cpu")) & 1
    return (1 - 2 * (bits @ bits.T % 2)).float()


_HADAMARD = hadamard()


def rotate(groups: Tensor) -> Tensor:
    """Multiplies each group by the Hadamard matrix. Doing so twice multiplies by 64."""
    return groups @ _HADAMARD


def in_groups(x: Tensor) -> Tensor:
    """Cuts `[..., depth]` into float32 `[..., groups, 64]`, with zeros at the end."""
    missing = -x.shape[-1] % GROUP
    return torch.unflatten(pad(x.float(), (0, missing)) if missing else x.float(), -1, (-1, GROUP))


def as_quarters(groups: Tensor) -> Tensor:
    """Views `[..., 64]` as `[..., 2, 2, 2, 8]`. A pair lies along dimension -3, and a quarter along -3 and -1."""
    return torch.unflatten(groups, -1, (2, 2, 2, -1))


def largest_norm(groups: Tensor) -> Tensor:
    """The largest norm of any quarter of each group."""
    squares = as_quarters(groups.square()).sum(-1)
    quarters = (squares[..., 0, :] + squares[..., 1, :]).flatten(-2).unbind(-1)
    return functools.reduce(torch.maximum, quarters).sqrt()[..., None]


def round_activations(x: Tensor, factors: Tensor) -> tuple[Tensor, Tensor]:
    """The codes `[..., groups, 64]` and the scales `[..., groups, 1]`. A NaN or an infinity makes its scale NaN."""
    rotated = rotate(in_groups(x) * factors.view(-1, GROUP))
    pair = as_quarters(rotated.abs()).sum(-3).amax((-3, -2, -1))[..., None]
    unit = rotated / pair.clamp_min(SMALLEST_PAIR)
    stretch = (NORM_BEFORE_ROUNDING / largest_norm(unit)).clamp_max(PAIR_BEFORE_ROUNDING)
    scales = torch.where(pair == 0, 0, pair.clamp_min(SMALLEST_PAIR) / stretch)
    return (unit * stretch).round(), scales


@dataclass(frozen=True)
class QuantisedTensors:
    """A matrix as kernels read it and archives hold it. `WeightFormat` has the sizes. `factors` fill whole groups."""

    format: WeightFormat
    codes: Tensor
    scales: Tensor
    factors: Tensor

    def rotated(self) -> Tensor:
        """The rotated weight, `scales * codes`, as `[rows, taps * groups, 64]`, with the last panel's padding."""
        # As `in_panels` does, this moves whole words, and then takes their bytes apart.
        words = self.codes.contiguous().view(torch.int32).permute(0, 3, 1, 4, 2).contiguous().flatten(0, 1)
        codes = words >> torch.arange(0, 8 * WORD_BYTES, 8, dtype=torch.int32, device="cpu")[:, None]
        codes = codes & 255 if self.format.bits == 8 else torch.cat([codes & 15, (codes >> 4) & 15], -1)
        return codes.flatten(-2).float().sub_(self.format.zero_point).mul_(self.scales.mT.flatten(0, 1)[..., None])

    def matrix(self, sizes: Sequence[int]) -> Tensor:
        """The float32 `[rows, *taps, depth]` that it stands for."""
        return self.decoded(self.rotated()[: sizes[0]], sizes[1:])

    def rotated_rows(self, rows: Tensor) -> Tensor:
        """The rows of `rotated` that have these indices."""
        panels, places = (rows // PANEL).unique(return_inverse=True)
        some = replace(self, codes=self.codes[panels], scales=self.scales[panels])
        return some.rotated()[places * PANEL + rows % PANEL]

    def decoded(self, rotated: Tensor, row_sizes: Sequence[int]) -> Tensor:
        """What some rotated rows stand for. `row_sizes` are `[*taps, depth]`."""
        *taps, depth = row_sizes
        return (rotate(rotated).view(len(rotated), *taps, -1) * self.factors)[..., :depth]

    def rotated_activations(self, x: Tensor) -> Tensor:
        """Rounds `[..., taps, depth]` into the flat rows that multiply rotated ones."""
        codes, scales = round_activations(x, self.factors)
        return (codes * scales).flatten(-3)

    def linear(self, x: Tensor, rows: int) -> Tensor:
        """Computes `x @ matrix.T` for `x` of `[..., *taps, depth]` with its taps in one dimension."""
        return (self.rotated_activations(x).double() @ self.rotated()[:rows].flatten(1).double().T).float()


def in_panels(codes: Tensor, scales: Tensor, numbers: WeightFormat) -> tuple[Tensor, Tensor]:
    """Lays out signed codes `[rows, groups, 64]` and their scales `[rows, groups, 1]`."""
    if missing := -len(codes) % PANEL:
        codes, scales = (pad(each, (0, 0, 0, 0, 0, missing)) for each in (codes, scales))
    # Whole words are put together before they are moved, since PyTorch is slow to move single bytes.
    unsigned = (codes + numbers.zero_point).unflatten(-1, (WORD_BYTES, STEPS))
    if numbers.bits == 4:
        unsigned = torch.add(unsigned[..., : numbers.lines], unsigned[..., numbers.lines :], alpha=16)
    first, *others = unsigned.int().unbind(-2)
    for place, byte in enumerate(others, 1):
        first = first | (byte << 8 * place)
    words = first.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1).contiguous()
    return words[..., None].view(torch.uint8), scales[..., 0].unflatten(0, (-1, PANEL)).mT.to(numbers.scale)
