"""Rounds a weight to a format: each group with the best of a few scales, and with calibration, by GPTQ's method too."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusewright.ir.routines.quantised import GROUP, LARGEST_NORM, NORM_BEFORE_ROUNDING, PANEL, WeightFormat
from fusewright.quantisation.balance import BLOCK, Activations, in_pieces, largest_element
from fusewright.quantisation.reference import QuantisedTensors, hadamard, in_groups, in_panels, largest_norm, rotate

# Where a group's largest element is put, as shares of the lowest code. Above 1 it is clipped, and the rest are finer.
STRETCHES = (0.92, 0.99, 1.06, 1.13, 1.21)
# Rounding a scale to bfloat16 may lower it by a part in 256.
ROUNDED_UP = 1 + 2.0**-8
SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_LEAST_DAMPING = 0.01
_ELEMENTS_COMPENSATED_AT_ONCE = 1 << 20


def quantise(
    matrix: Tensor, numbers: WeightFormat, factors: Tensor, seen: Activations | None = None, *, measures: bool = True
) -> tuple[QuantisedTensors, float]:
    """Rounds `[rows, *taps, depth]`. If it `measures`, it also gives the norm of the error over that of the weight."""
    code_part, scale_part, _ = numbers.parts(matrix.shape)
    codes, scales = (torch.empty(sizes, dtype=dtype, device="cpu") for dtype, sizes in (code_part, scale_part))
    by_group = factors.view(-1, GROUP)
    divisors = by_group * GROUP
    feedback = None if seen is None else _error_feedback(seen, factors)
    pieces = in_pieces(matrix, PANEL) if feedback is None else in_pieces(matrix, PANEL, _ELEMENTS_COMPENSATED_AT_ONCE)
    # The squares are taken in units of the largest element, so that they neither overflow nor vanish.
    unit = max(largest_element(matrix), SMALLEST_SCALE) if measures else 1.0
    first = 0
    lost = 0.0
    energy = 0.0
    for piece in pieces:
        exact = in_groups(piece)
        rotated = rotate(exact / divisors)
        own_codes, own_scales = (
            _nearest(rotated, numbers) if feedback is None else _compensated(rotated, numbers, feedback)
        )
        if measures:
            error = rotate(own_codes * own_scales).mul_(by_group).sub_(exact)
            lost += float(error.div_(unit).square_().sum())
            energy += float((exact / unit).square_().sum())
        laid_out = in_panels(own_codes.flatten(1, -2), own_scales.flatten(1, -2), numbers)
        panels = slice(first, first + len(laid_out[0]))
        codes[panels], scales[panels] = laid_out
        first = panels.stop
    return QuantisedTensors(numbers, codes, scales, factors), math.sqrt(lost / (energy or 1))


def _codes(values: Tensor, scales: Tensor, numbers: WeightFormat, out: Tensor | None = None) -> Tensor:
    return torch.div(values, scales, out=out).round_().clamp_(-numbers.zero_point, numbers.zero_point - 1)


def _nearest(groups: Tensor, numbers: WeightFormat) -> tuple[Tensor, Tensor]:
    """The codes, which overwrite the groups, and the scales."""
    scales = _best_scales(groups, numbers)
    return _codes(groups, scales, numbers, out=groups), scales


def _best_scales(groups: Tensor, numbers: WeightFormat) -> Tensor:
    """A scale for each group, which is exact in the format's type for scales, and never 0."""
    low = groups.amin(-1, keepdim=True)
    high = groups.amax(-1, keepdim=True)
    largest = torch.maximum(-low, high).clamp_min(SMALLEST_SCALE)
    unit = groups / largest
    if numbers.bits == 8:
        shares = (largest_norm(unit) / NORM_BEFORE_ROUNDING).clamp_min(1 / (numbers.zero_point - 1)) * ROUNDED_UP
    else:
        # There is one more negative code than positive, so the largest element is given a negative one.
        shares = _searched(unit, (1 - 2 * (high > -low).float()) / numbers.zero_point, numbers)
    scales = shares * largest
    return torch.where(scales.abs() < SMALLEST_SCALE, SMALLEST_SCALE, scales).to(numbers.scale).float()


def _searched(groups: Tensor, plain: Tensor, numbers: WeightFormat) -> Tensor:
    """Each stretch of the `plain` scales gives codes, and those have a least-squares scale. The closest fit wins."""
    in_steps = groups / plain
    codes = torch.empty_like(groups)
    norms = groups.new_empty(len(STRETCHES), *groups.shape[:-1])
    alongs = torch.empty_like(norms)
    for stretch, norm, along in zip(STRETCHES, norms, alongs, strict=True):
        torch.mul(in_steps, stretch, out=codes).round_().clamp_(-numbers.zero_point, numbers.zero_point - 1)
        torch.linalg.vector_norm(codes, dim=-1, out=norm)
        torch.sum(codes.mul_(in_steps), -1, out=along)
    scales = alongs / norms.square_().clamp_min_(1)
    fits = scales * alongs
    return (scales * (fits == fits.amax(0))).amax(0)[..., None] * plain


def _error_feedback(seen: Activations, factors: Tensor) -> Tensor | None:
    """How much of the error of rounding element i the later element j is to make up for, as `[blocks, i, j]`."""
    if seen.products is None or not seen.rows:
        return None
    by_block = pad(factors, (0, -len(factors) % BLOCK)).view(-1, BLOCK, 1).double()
    rotation = by_block * torch.block_diag(*[hadamard()] * (BLOCK // GROUP))
    return feedback_for(rotation.mT @ seen.products.double() @ rotation, seen.rows)


def feedback_for(products: Tensor, rows: int) -> Tensor | None:
    """That feedback for terms with these sums of products `[blocks, i, j]`, in float64. None if they overflow."""
    size = products.shape[-1]
    mean = products.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    if not mean.isfinite().all():
        return None
    # Few rows show correlations that are only chance.
    damping = torch.eye(size, dtype=torch.float64, device="cpu") * (_LEAST_DAMPING + 0.1 * size / rows)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(products / torch.where(mean > 0, mean, 1) + damping))
    upper: Tensor = torch.linalg.cholesky(inverse, upper=True)
    return (upper / upper.diagonal(dim1=1, dim2=2)[..., None]).float()


def _compensated(groups: Tensor, numbers: WeightFormat, feedback: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds one element of every block at a time, and passes its error on to those that follow."""
    depth = groups.shape[-2] * GROUP
    rows = pad(groups.reshape(-1, depth), (0, -depth % BLOCK))
    pending = rows.unflatten(1, (-1, BLOCK)).permute(1, 2, 0).contiguous()  # [blocks, element, row]
    codes = []
    scales = []
    for start in range(0, min(BLOCK, depth), GROUP):
        stop = start + GROUP
        group = pending[:, start:stop]
        within = feedback[:, start:stop, start:stop]
        scale = _best_scales(group.mT, numbers).mT
        code = torch.empty_like(group)
        for at in range(GROUP):
            # The elements before it have been replaced by their errors.
            value = group[:, at : at + 1] - within[:, None, :at, at] @ group[:, :at]
            rounded = _codes(value, scale, numbers)
            code[:, at : at + 1] = rounded
            group[:, at : at + 1] = value - rounded * scale
        pending[:, stop:] -= feedback[:, start:stop, stop:].mT @ group
        codes.append(_within_limit(code.mT))
        scales.append(scale.mT)

    def in_order(parts: list[Tensor]) -> Tensor:
        return torch.stack(parts, 2).transpose(0, 1).flatten(1, 2)[:, : depth // GROUP].reshape(*groups.shape[:-1], -1)

    return in_order(codes), in_order(scales)


def _within_limit(codes: Tensor) -> Tensor:
    """Shrinks the codes of the rare group in which passed-on errors took a quarter past its norm."""
    norm = largest_norm(codes)
    return torch.where(norm > LARGEST_NORM, (codes * (LARGEST_NORM / norm)).trunc(), codes)
