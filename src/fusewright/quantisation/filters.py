"""The format of a convolution whose activations have calibrated ranges, in plain PyTorch.

Each channel of the input is multiplied by a factor that brings it into the range of a byte, and the weights are divided
by it. So all terms of a result have one scale, and one int32 sum serves.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusewright.ir.rounded_image import LARGEST_CODE
from fusewright.ir.routines.integer import LARGEST_SHORT_SUM, short_words
from fusewright.quantisation.balance import BLOCK
from fusewright.quantisation.weights import feedback_for

_LARGEST_WEIGHT = 127
# Room for images unlike those that were seen, which would otherwise be computed twice. The room that an image has been
# seen to need is raised to the power of the caution.
_MOST_HEADROOM = 2.75
_CAUTION = 2
# How far a channel's step is raised towards the coarsest one, on a logarithmic scale. Later ones are tried if needed.
EVENINGS = (0.5, 0.25, 0.0)
_ZERO_POINTS = range(8, LARGEST_CODE - 7, 4)


@dataclass
class Ranges:
    """How far below and above 0 each channel of some images has reached, as `[2, channels]` for each image."""

    reaches: list[Tensor] = field(default_factory=list)
    rows: int = 0

    def add(self, images: Tensor) -> None:
        pixels = images.flatten(2)
        self.rows += pixels.shape[0] * pixels.shape[2]
        self.reaches += torch.stack([-pixels.amin(2), pixels.amax(2)], 1).clamp_min(0).double()


def choose_factors(matrices: Sequence[Tensor], seen: Ranges, evening: float) -> Tensor:
    """The factors of the channels that these `[groups, filters, channels, *taps]` read, and then the zero point."""
    units = _units(matrices)
    reaches = torch.stack(seen.reaches) if seen.reaches else (1 / units).expand(1, 2, -1)
    zero_point = _best_zero_point(reaches.amax(0))
    room = reaches.new_tensor([max(zero_point, 1), LARGEST_CODE - zero_point])[:, None]
    steps = (reaches / room).amax(1) * units
    highest = _evened(steps.amax(0), evening)
    headroom = _MOST_HEADROOM
    if len(steps) > 1:
        # How far an image passes the ranges that all the others give.
        first, second = steps.topk(2, dim=0).values
        headroom = min(max(float((first / _evened(second, evening)).max()), 1) ** _CAUTION, headroom)
    limits = torch.finfo(torch.float32)
    factors = (units / (highest * headroom)).clamp(math.sqrt(limits.tiny), math.sqrt(limits.max))
    # With 8 significant bits, and rounded down, the factors hardly depend on how the activations were summed.
    return pad((factors * (1 - 2**-7)).bfloat16().float(), (0, 1), value=zero_point)


def noise_in_range(factors: Tensor, like: Tensor, rank: int) -> Tensor:
    """Images with so many axes of pixels, whose channels have about the ranges that gave these factors."""
    return (torch.rand_like(like) * LARGEST_CODE - factors[-1]) / (2 * factors[:-1].view(-1, *[1] * rank))


def _units(matrices: Sequence[Tensor]) -> Tensor:
    """How much a value of 1 in each channel adds to the results, each of which counts equally."""
    total = torch.zeros(())
    for matrix in matrices:
        squares = matrix.double().square().flatten(3).sum(3)
        total = total + (squares / squares.sum(2, keepdim=True)).nan_to_num(0).mean(1).flatten()
    return total.sqrt().clamp_min(total.max().sqrt() * 2.0**-60 or 1)


def _evened(steps: Tensor, evening: float) -> Tensor:
    """Raises the steps of the channels that add little to the results, which costs little, and leaves them room."""
    coarsest = steps.max() or steps.new_ones(())
    shares = torch.where(steps > 0, steps / coarsest, 1) ** (1 - evening)
    return coarsest * shares.clamp_min(2 ** (-1.5 / evening) if evening else 0)


def _best_zero_point(reach: Tensor) -> int:
    """The zero point that leaves the channels their finest steps."""
    below, above = reach[:, reach.sum(0) > 0]
    if not below.any():
        return 0
    choices = reach.new_tensor(_ZERO_POINTS)[:, None]
    return _ZERO_POINTS[int(torch.maximum(below / choices, above / (LARGEST_CODE - choices)).log().sum(1).argmin())]


@dataclass(frozen=True)
class QuantisedFilters:
    """Filters as archives hold them. `FilterFormat` has the sizes."""

    codes: Tensor
    scales: Tensor
    factors: Tensor

    def _by_group(self) -> tuple[Tensor, Tensor]:
        """The weights that multiply codes, `[groups, filters, channels, taps]`, and the factors to match."""
        channels = self.codes.shape[1]
        factors = self.factors[:-1].view(-1, 1, channels, 1)
        scaled = self.codes.flatten(2) * self.scales[:, None, None]
        return scaled.unflatten(0, (len(factors), -1)), factors

    def matrix(self, sizes: Sequence[int]) -> Tensor:
        """The float32 `[groups, filters, channels, *taps]` that it stands for."""
        scaled, factors = self._by_group()
        return (scaled * factors).reshape(sizes)

    def products(self, windows: Tensor) -> Tensor:
        """The results `[groups, rows, filters]` of `[groups, rows, terms]`, rounded as one image would be."""
        scaled, factors = self._by_group()
        values = torch.unflatten(windows, 2, scaled.shape[2:]) * factors
        # Only new weights can take it outside the calibrated range, which then makes every channel's step coarser.
        gain = ((values.max().clamp_min(0) - values.min().clamp_max(0)) / LARGEST_CODE).clamp_min(1)
        codes = (values / gain).round() * gain
        return torch.matmul(codes.flatten(2), scaled.flatten(2).mT.to(codes.dtype))


def quantise_filters(matrix: Tensor, factors: Tensor, windows: Tensor | None = None) -> QuantisedFilters:
    """Rounds `[groups, filters, channels, *taps]`. With some `windows` of real inputs, it does so by GPTQ's method."""
    groups, _, channels, *taps = matrix.shape
    by_channel = factors[:-1].view(groups, 1, channels, 1).double()
    divided = matrix.double().flatten(3) / by_channel
    scales = divided.abs().amax((2, 3)) / _LARGEST_WEIGHT
    # Rounding adds up to 2 to a sum of four, which is then an integer.
    scales = torch.maximum(scales, short_sums(divided).amax((2, 3)) / (LARGEST_SHORT_SUM - 1.01))
    scales = scales.float().clamp_min(torch.finfo(torch.float32).tiny)
    exact = (divided / scales[..., None, None]).float()
    codes = exact.round()
    if windows is not None:
        terms = (windows.unflatten(2, exact.shape[2:]) * by_channel).flatten(2)
        better = _compensated(exact.flatten(2), terms).view_as(exact)
        codes = torch.where(short_sums(better) > LARGEST_SHORT_SUM, codes, better)
    return QuantisedFilters(codes.to(torch.int8).reshape(-1, channels, *taps).contiguous(), scales.flatten(), factors)


def short_sums(weights: Tensor) -> Tensor:
    """For each of `[groups, filters, channels, taps]`, the size of the sum that `LARGEST_SHORT_SUM` limits."""
    channels = weights.shape[2]
    if not (words := short_words(channels)):
        return torch.zeros_like(weights)
    halves = torch.unflatten(pad(weights, (0, 0, 0, -channels % 4)), 2, (-1, words, 2, 2))
    sums = torch.maximum(*(each.clamp_min(0).sum((3, 5), keepdim=True) for each in (halves, -halves)))
    return sums.expand_as(halves).flatten(2, 5)[:, :, :channels]


def _compensated(weights: Tensor, terms: Tensor) -> Tensor:
    """Rounds `[groups, filters, terms]` a term at a time, and passes each error on to the later terms of its block."""
    groups, _, length = weights.shape
    size = -(-length // -(-length // BLOCK))

    def in_blocks(x: Tensor) -> Tensor:
        """`[groups * blocks, term, row]`."""
        return (
            torch.unflatten(pad(x, (0, -length % size)), 2, (-1, size)).permute(0, 2, 3, 1).flatten(0, 1).contiguous()
        )

    seen = in_blocks(terms)
    if (feedback := feedback_for(seen @ seen.mT, terms.shape[1])) is None:
        return weights.round()
    pending = in_blocks(weights).clone()
    codes = torch.empty_like(pending)
    for at in range(size):
        # The terms before it have been replaced by their errors.
        value = pending[:, at] - (feedback[:, None, :at, at] @ pending[:, :at])[:, 0]
        codes[:, at] = value.round().clamp(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
        pending[:, at] = value - codes[:, at]
    return codes.view(groups, -1, weights.shape[1]).mT[..., :length]
