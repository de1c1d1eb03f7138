"""What quantised tensors mean. Kernels are tested against this.

weight = factors * rotate(scales * codes)
x @ weight.T = rotate(x * factors) @ (scales * codes).T        of which only `rotate(x * factors)` is rounded
"""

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


def rotate(groups: Tensor) -> Tensor:
    """Doing so twice multiplies by 64."""
    return groups @ hadamard()


def in_groups(x: Tensor) -> Tensor:
    """`[..., depth]` as float32 `[..., groups, 64]`, with zeros at the end."""
    return torch.unflatten(pad(x.float(), (0, -x.shape[-1] % GROUP)), -1, (-1, GROUP))


def as_quarters(groups: Tensor) -> Tensor:
    """`[..., 64]` as `[..., 2, 2, 2, 8]`. A pair lies along dimension -3, and a quarter along -3 and -1."""
    return torch.unflatten(groups, -1, (2, 2, 2, -1))


def largest_norm(groups: Tensor) -> Tensor:
    """Of any quarter of each group."""
    return as_quarters(groups.square()).sum(-1).sum(-2).amax((-2, -1)).sqrt()[..., None]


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
        """`scales * codes` as `[rows, taps * groups, 64]`, with the rows that fill up the last panel."""
        codes = self.codes if self.format.bits == 8 else torch.cat([self.codes & 15, self.codes >> 4], 2)
        in_rows = codes.permute(0, 3, 1, 4, 2).flatten(-2).flatten(0, 1).float() - self.format.zero_point
        return in_rows * self.scales.mT.flatten(0, 1)[..., None]

    def matrix(self, sizes: Sequence[int]) -> Tensor:
        """The float32 `[rows, *taps, depth]` that it stands for."""
        return self.decoded(self.rotated()[: sizes[0]], sizes[1:])

    def rotated_rows(self, rows: Tensor) -> Tensor:
        """As `rotated`, for the rows with these indices alone."""
        panels, places = (rows // PANEL).unique(return_inverse=True)
        some = replace(self, codes=self.codes[panels], scales=self.scales[panels])
        return some.rotated()[places * PANEL + rows % PANEL]

    def decoded(self, rotated: Tensor, row_sizes: Sequence[int]) -> Tensor:
        """What some rotated rows stand for. `row_sizes` are `[*taps, depth]`."""
        *taps, depth = row_sizes
        return (rotate(rotated).view(len(rotated), *taps, -1) * self.factors)[..., :depth]

    def rotated_activations(self, x: Tensor) -> Tensor:
        """`[..., taps, depth]` once it is rounded, as the flat rows that multiply rotated ones."""
        codes, scales = round_activations(x, self.factors)
        return (codes * scales).flatten(-3)

    def linear(self, x: Tensor, rows: int) -> Tensor:
        """`x @ matrix.T` for `x` of `[..., *taps, depth]` with its taps in one dimension."""
        return (self.rotated_activations(x).double() @ self.rotated()[:rows].flatten(1).double().T).float()


def in_panels(codes: Tensor, scales: Tensor, numbers: WeightFormat) -> tuple[Tensor, Tensor]:
    """Lays out signed codes `[rows, groups, 64]` and their scales `[rows, groups, 1]`."""
    codes, scales = (
        pad(each, (0, 0, 0, 0, 0, -len(each) % PANEL)).unflatten(0, (-1, PANEL)) for each in (codes, scales)
    )
    stored = (codes + numbers.zero_point).to(torch.uint8).unflatten(-1, (WORD_BYTES, STEPS)).permute(0, 2, 4, 1, 3)
    if numbers.bits == 4:
        stored = stored[:, :, : numbers.lines] | stored[:, :, numbers.lines :] << 4
    return stored, scales[..., 0].mT.to(numbers.scale)
