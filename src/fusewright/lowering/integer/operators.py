"""The operators of integer convolutions. They exist only between the graph and its loops, and never in an archive.

Their eager forms say what they mean, and serve where a rule declines.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusewright.ir.rounded_image import LARGEST_CODE

_library = torch.library.Library("fusewright", "FRAGMENT")
# Gives the codes, gains and zero points of `x * factors`, as `ir/rounded_image.py` has them. The last factor is the
# calibrated zero point. `follows` says whether an integer convolution makes `x`, and `is_raw` whether none precedes it.
_library.define("round_image(Tensor x, Tensor factors, bool follows, bool is_raw) -> (Tensor, Tensor, Tensor)")
round_image: Any = torch.ops.fusewright.round_image.default
# Gives the sums of `(codes - zero_points) * (filters - offsets)` as floats. `padding` is that before each axis, and
# then that after each. Matrices have no axes, and one zero point.
_library.define(
    "integer_convolution(Tensor codes, Tensor zero_points, Tensor filters, Tensor? offsets, int[] strides, "
    "int[] padding, int[] dilation, int groups, int short_words) -> Tensor"
)
integer_convolution: Any = torch.ops.fusewright.integer_convolution.default


def _round_image(x: Tensor, factors: Tensor, *_: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives every image a scaling of its own."""
    scaled = x * factors[:-1].view(-1, *[1] * (x.dim() - 2))
    pixels = list(range(1, x.dim()))
    low = scaled.amin(pixels, keepdim=True).clamp_max(0)
    high = scaled.amax(pixels, keepdim=True).clamp_min(0)
    gains = ((high - low) / (LARGEST_CODE - 1)).clamp_min(torch.finfo(x.dtype).tiny).nan_to_num(math.nan, math.nan)
    zero_points = (-low / gains).ceil().nan_to_num(0)
    return (
        torch.empty_like(x, dtype=torch.uint8).copy_((scaled / gains + zero_points).round()),
        gains.contiguous(),
        zero_points.contiguous(),
    )


def _integer_convolution(
    codes: Tensor,
    zero_points: Tensor,
    filters: Tensor,
    offsets: Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    _short_words: int,
) -> Tensor:
    rank = len(strides)
    margins = [each for axis in reversed(range(rank)) for each in padding[axis::rank]]
    image = pad(codes.double() - zero_points, margins)
    weight = filters.double() if offsets is None else filters.double() - offsets.view(-1, *[1] * (rank + 1))
    if not rank:
        return (image @ weight.T).float()
    sums = torch.convolution(image, weight, None, strides, [0] * rank, dilation, False, [0] * rank, groups)
    return sums.to(torch.float32, memory_format=torch.contiguous_format)


def _empty_image(x: Tensor, _factors: Tensor, *_: bool) -> tuple[Tensor, Tensor, Tensor]:
    by_image = x.shape[0], *[1] * (x.dim() - 1)
    return torch.empty_like(x, dtype=torch.uint8), x.new_empty(by_image), x.new_empty(by_image)


def _empty_sums(
    codes: Tensor, _zero_points: Tensor, filters: Tensor, _offsets: Tensor | None, *settings: Any
) -> Tensor:
    strides, padding, dilation, _, _ = settings
    rank = len(strides)
    sizes = zip(codes.shape[2:], padding[:rank], padding[rank:], filters.shape[2:], dilation, strides, strict=True)
    counts = [
        (size + before + after - (taps - 1) * gap - 1) // stride + 1 for size, before, after, taps, gap, stride in sizes
    ]
    return codes.new_empty(codes.shape[0], filters.shape[0], *counts, dtype=torch.float32)


_library.impl("round_image", _round_image, "CPU")
_library.impl("integer_convolution", _integer_convolution, "CPU")
torch.library.register_fake(round_image, _empty_image, lib=_library)
torch.library.register_fake(integer_convolution, _empty_sums, lib=_library)
