"""Measures what rounding a weight does to its layer's results, on the samples that were kept of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fusewright.capture.quantise.samples import ROWS, Sample, View
from fusewright.capture.quantise.trials import NOISE
from fusewright.capture.quantise.uses import Matrix, Use
from fusewright.ir.routines.quantised import PANEL
from fusewright.quantisation.balance import channel_squares, in_pieces, largest_element
from fusewright.quantisation.error import error_by_row, error_of_variation
from fusewright.quantisation.filters import QuantisedFilters
from fusewright.quantisation.reference import QuantisedTensors

# A weight as it would be stored: its codes, or a bfloat16 copy.
Stored = QuantisedTensors | QuantisedFilters | Tensor

# An output whose weights are below this share of the largest is dead, and so is such a column.
_DEAD = 1e-12
# Rows that differ by less than this share in every term are equal but for the rounding of floats.
_EQUAL_ROWS = 1e-6
# A column whose weights are so many times below another's may be for an input in other units.
_OTHER_UNITS = 16
# A column of fewer weights may be that small by chance.
_FEWEST_TO_IMPLY = 8
_PANELS_ON_NOISE = 8
_IMPLIED = "noise in the units that its columns imply"


class Verdict(NamedTuple):
    """The largest error of a layer's results, and the inputs that gave it."""

    error: float
    source: str


class _Results(NamedTuple):
    """A layer's exact and rounded results, `[rows, outputs]`, and each output's size if none of its terms cancelled."""

    wanted: Tensor
    got: Tensor
    sizes: Tensor


class Judge:
    """Judges the roundings of one weight. If there are no samples of its layer, it multiplies the matrix by noise.

    A layer that `reads_raw_inputs` gets some that no rounded layer has made. They may have any units and offsets.
    """

    def __init__(
        self, weight: Tensor, use: Use, samples: Sequence[Sample], reads_raw_inputs: bool, *, is_filters: bool = False
    ) -> None:
        self._weight = weight
        self._layout = use.matrix
        self.reads_raw_inputs = reads_raw_inputs
        self._is_centred_later = use.is_centred_later
        self.matrix = weight.as_strided(*use.matrix)
        self._dtype = torch.promote_types(weight.dtype, torch.float32)
        # Filters are already as their samples see them: a matrix for each group.
        self._samples = list(samples) if is_filters else [_in_rows_of(use.matrix, each) for each in samples]
        if not samples and is_filters:
            groups, _, *terms = use.matrix.sizes
            self._samples.append(Sample(NOISE, View(*use.matrix, 0), _noise((groups, ROWS, math.prod(terms)))))
        elif not samples:
            self._add_noise(NOISE, 1.0)

    @classmethod
    def in_units_of(cls, factors: Tensor, weight: Tensor, use: Use) -> "Judge":
        """A judge whose only inputs are noise in the units for which these factors would be the best."""
        judge = cls(weight, use, [], reads_raw_inputs=True)
        judge._samples.clear()
        units = channel_squares(judge.matrix).sqrt() / factors[: use.matrix.sizes[-1]].double().square()
        judge._add_noise("noise in the units of the inputs that it was compiled with", units / (units.max() or 1))
        return judge

    def add_implied_noise(self) -> None:
        """Adds noise in the units that the weights imply, since a column of tiny weights expects a large input."""
        views = dict.fromkeys(each.view for each in self._samples if self.reads_raw_inputs and not each.is_lookup)
        if any(self._first_row(view) is not None for view in views):
            units = _implied_units(channel_squares(self.matrix).sqrt())
            if units.max() > _OTHER_UNITS:
                self._add_noise(_IMPLIED, units)
        for view in (each for each in views if self._first_row(each) is None):
            self._add_implied_noise_by_group(view)

    def _add_implied_noise_by_group(self, view: View) -> None:
        """Adds implied noise for each group of a convolution, or each matrix of a batch."""
        _, outputs, channels, *taps = view.sizes
        if outputs * math.prod(taps) < _FEWEST_TO_IMPLY:
            return
        matrices = view.of(self._weight).movedim(2, 1)
        norms = torch.linalg.vector_norm(matrices, dim=list(range(2, matrices.dim()))).double()
        if all(len(each.x) == 1 for each in self._samples if each.view == view):  # as experts do, all read one input
            norms = norms.norm(dim=0, keepdim=True)
        units = _implied_units(norms)
        if units.max() > _OTHER_UNITS:
            noise = _noise((len(units), ROWS, channels, math.prod(taps))) * units[:, None, :, None]
            self._samples.append(Sample(_IMPLIED, view, noise.flatten(2)))

    def _add_noise(self, source: str, units: Tensor | float) -> None:
        noise = _noise((1, ROWS, *self.matrix.shape[1:])) * units
        view = View((1, *self._layout.sizes), (0, *self._layout.strides), 0)
        self._samples.append(Sample(source, view, noise.flatten(2)))

    def activation_squares(self, weight_squares: Tensor) -> Tensor:
        """The mean square of each channel of the rows, each of which is scaled to give results of the same size."""
        total = torch.zeros_like(weight_squares)
        for sample in (each for each in self._samples if self._first_row(each.view) is not None):
            if sample.is_lookup:
                # Each column of a table is a result of its own.
                squares = (1 / weight_squares).nan_to_num(posinf=0)[None]
            else:
                squares = sample.x[0].double().square().unflatten(1, (-1, len(total))).sum(1)
            total += (squares / (squares @ weight_squares)[:, None]).nan_to_num(0, 0).mean(0)
        return total

    def verdict(self, stored: Stored) -> Verdict:
        verdicts = [
            Verdict(self._error(each, self._looked_up(each, stored)), each.source)
            for each in self._samples
            if each.is_lookup
        ]
        by_view: dict[View, list[Sample]] = {}
        for sample in (each for each in self._samples if not each.is_lookup):
            by_view.setdefault(sample.view, []).append(sample)
        for view, samples in by_view.items():
            verdicts += self._multiplied(view, samples, stored)
        return max(verdicts)

    def _error(self, sample: Sample, results: _Results) -> float:
        is_finite = results.wanted.isfinite().all(1)
        if not is_finite.any():
            return 0.0
        sizes = results.sizes.double()
        sizes = sizes.clamp_min(sizes.max() * _DEAD) if sizes.any() else torch.ones_like(sizes)
        wanted, got = (each[is_finite].double() / sizes for each in (results.wanted, results.got))
        change = got - wanted
        errors = [error_by_row(change, wanted)]
        if sample.bias is not None and sample.bias.isfinite().all():
            errors.append(error_by_row(change, wanted + sample.bias / sizes))
        if self.reads_raw_inputs and _has_distinct_rows(sample.x):
            errors.append(error_of_variation(change, wanted, is_centred_later=self._is_centred_later))
        return max(errors)

    def _looked_up(self, sample: Sample, stored: Stored) -> _Results:
        indices = sample.x.flatten()
        first = self._first_row(sample.view)
        wanted = sample.view.of(self._weight)[0, indices]
        if isinstance(stored, QuantisedTensors) and first is not None:
            got = stored.decoded(stored.rotated_rows(first + indices), self._layout.sizes[1:]).flatten(1)
        else:
            got = sample.view.of(self._decoded(stored))[0, indices]
        return _Results(wanted.flatten(1), got, wanted.flatten(1).double().norm(dim=0))

    def _multiplied(self, view: View, samples: Sequence[Sample], stored: Stored) -> Iterator[Verdict]:
        """The verdict on each sample. All are multiplied at once, so that the weight is decoded once."""
        x = torch.cat([each.x.to(self._dtype) for each in samples], 1)
        typical = torch.stack([_typical_row(each.x) for each in samples], 2).to(self._dtype)
        outputs = self._outputs_to_judge(view, samples)
        matrices = view.of(self._weight) if outputs is None else view.of(self._weight).index_select(1, outputs)
        largest = max(largest_element(matrices), torch.finfo(self._dtype).tiny)
        wanted = []
        sizes = []
        for piece in _pieces(matrices, self._dtype):
            wanted.append(x @ piece.mT)
            sizes.append(((piece / largest).square_() @ typical).mT.sqrt().double() * largest)
        got = self._rounded_products(view, outputs, x, stored)
        counts = [each.x.shape[1] for each in samples]
        results = map(_Results, *(_side_by_side(each).split(counts) for each in (wanted, got)), _side_by_side(sizes))
        for sample, own in zip(samples, results, strict=True):
            bias = sample.bias if outputs is None or sample.bias is None else sample.bias[outputs]
            yield Verdict(self._error(replace(sample, bias=bias), own), sample.source)

    def _outputs_to_judge(self, view: View, samples: Sequence[Sample]) -> Tensor | None:
        """A few whole panels from all over a large matrix, or None for all its outputs.

        Only real inputs, or raw ones, can single out an output by terms that cancel. On noise the outputs fare alike.
        """
        count = view.sizes[1]
        is_noise = not self.reads_raw_inputs and all(each.source == NOISE for each in samples)
        if not is_noise or count <= _PANELS_ON_NOISE * PANEL or self._first_row(view) is None:
            return None
        panels = torch.arange(_PANELS_ON_NOISE, device="cpu") * (count // PANEL - 1) // (_PANELS_ON_NOISE - 1)
        return (panels[:, None] * PANEL + torch.arange(PANEL, device="cpu")).flatten()

    def _rounded_products(self, view: View, outputs: Tensor | None, x: Tensor, stored: Stored) -> list[Tensor]:
        """The results with the rounded weight, in pieces. The activations are rounded too wherever a kernel may."""
        if isinstance(stored, QuantisedFilters):
            return [stored.products(x) if outputs is None else stored.products(x)[..., outputs]]
        if isinstance(stored, QuantisedTensors) and (first := self._first_row(view)) is not None:
            rotated = stored.rotated_activations(x.unflatten(2, (-1, self._layout.sizes[-1])))
            rows = first + (torch.arange(view.sizes[1], device="cpu") if outputs is None else outputs)
            pieces = in_pieces(rows[:, None].expand(-1, x.shape[2]), PANEL)
            return [rotated @ stored.rotated_rows(each[:, 0]).flatten(1).T for each in pieces]
        if isinstance(stored, Tensor):
            x = x.bfloat16().to(x.dtype)
        matrices = view.of(self._decoded(stored))
        return [x @ piece.mT for piece in _pieces(matrices if outputs is None else matrices[:, outputs], x.dtype)]

    def _decoded(self, stored: Stored) -> Tensor:
        """The rounded weight, laid out as the exact one. Codes are decoded whole only where a program does so too."""
        if isinstance(stored, Tensor):
            return stored
        decoded = torch.empty_like(self._weight, dtype=torch.float32)
        decoded.as_strided(*self._layout).copy_(stored.matrix(self._layout.sizes))
        return decoded

    def _first_row(self, view: View) -> int | None:
        """Where a view starts in the matrix, if it is whole rows of that."""
        sizes, strides = self._layout
        first, rest = divmod(view.offset, strides[0])
        is_rows = (view.sizes[0], view.sizes[2:], view.strides[1:]) == (1, sizes[1:], strides)
        return first if is_rows and rest == 0 and first + view.sizes[1] <= sizes[0] else None


def _implied_units(norms: Tensor) -> Tensor:
    """The size of each input for which all columns would add as much, from their norms along the last dimension."""
    largest = norms.amax(-1, keepdim=True)
    return torch.where(norms > largest * _DEAD, largest / norms, 0)


def _noise(shape: Sequence[int]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64, device="cpu")


def _in_rows_of(matrix: Matrix, sample: Sample) -> Sample:
    """The sample with its terms in the order of the matrix's, if it multiplies whole rows of that."""
    (batch, outputs, *terms), (batch_stride, row_stride, *term_strides), offset = sample.view
    # Experts that lie one after another, and all multiply the same rows, are one matrix.
    is_one_matrix = batch == 1 or (len(sample.x) == 1 and batch_stride == outputs * row_stride)
    if sample.is_lookup or not is_one_matrix or (outputs > 1 and row_stride != matrix.strides[0]):
        return sample
    own = _offsets(terms, term_strides)
    wanted = _offsets(matrix.sizes[1:], matrix.strides[1:])
    if not torch.equal(own.sort().values, wanted.sort().values):
        return sample
    view = View((1, batch * outputs, *matrix.sizes[1:]), (0, *matrix.strides), offset)
    return replace(sample, view=view, x=sample.x[..., own.argsort()[wanted.argsort().argsort()]])


def _offsets(sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Of each element of a view, in order."""
    offsets = torch.zeros(1, dtype=torch.int64, device="cpu")
    for size, stride in zip(sizes, strides, strict=True):
        offsets = (offsets[:, None] + torch.arange(size, device="cpu") * stride).flatten()
    return offsets


def _pieces(matrices: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """The matrices as `[batch, outputs, terms]`, a few outputs at a time."""
    return (each.transpose(0, 1).flatten(2).to(dtype) for each in in_pieces(matrices.transpose(0, 1)))


def _side_by_side(pieces: Sequence[Tensor]) -> Tensor:
    """Joins pieces `[batch, rows, some outputs]` into `[rows, batch * outputs]`."""
    return torch.cat(list(pieces), 2).transpose(0, 1).flatten(1)


def _typical_row(x: Tensor) -> Tensor:
    """The mean square of each term, as `[batch, terms]`, with all rows scaled alike."""
    squares = x.double().square()
    return (squares / squares.sum((0, 2), keepdim=True)).nan_to_num(0).mean(1)


def _has_distinct_rows(x: Tensor) -> bool:
    x = x.double()
    return math.sqrt((x.var(1, correction=0) / x.square().mean(1)).nan_to_num(0).mean()) > _EQUAL_ROWS
