"""The tensors that a program on tokens is called with. Each run pads its batch in another way."""

import math
import random
from dataclasses import dataclass

import torch

VOCABULARY, IGNORED = 11, -100
RIGHT, LEFT, SCATTERED, SINGLE, FULL = "right", "left", "scattered", "one token each", "no padding"
EMPTY, EMPTY_OR_FULL, ODD = "right, with rows of nothing but padding", "rows are empty or full", "not 0 or 1"
PADDINGS = RIGHT, LEFT, SCATTERED, SINGLE, FULL, EMPTY, EMPTY_OR_FULL, ODD


@dataclass(frozen=True)
class Run:
    """`magnitude` multiplies the floats in padded places."""

    padding: str
    magnitude: float = 1
    has_bad_index: bool = False


@dataclass(frozen=True)
class Batch:
    """Which tokens are real. `sizes` has the number of sequences and their length for each of the `runs`."""

    seed: int
    sizes: tuple
    runs: tuple

    def real(self, run):
        chooser = random.Random(f"{self.seed} {run}")
        count, length = self.sizes[run]
        padding = self.runs[run].padding
        rows = [_real_in_sequence(padding, length, chooser) for _ in range(count)]
        if padding in (EMPTY, EMPTY_OR_FULL):
            rows[chooser.randrange(count)] = [False] * length
        return torch.tensor(rows)


def _real_in_sequence(padding, length, chooser):
    count = chooser.randint(1, length)
    if padding == SINGLE:
        count = 1
    elif padding in (FULL, EMPTY_OR_FULL):
        count = length
    real = [True] * count + [False] * (length - count)
    if padding in (SCATTERED, SINGLE):
        chooser.shuffle(real)
    return real[::-1] if padding == LEFT else real


@dataclass(frozen=True)
class Weight:
    seed: int
    shape: tuple
    scale: float
    dtype: torch.dtype
    is_trained: bool

    varying_dims = ()
    is_dense = True

    def tensor(self, run):
        values = torch.randn(self.shape, generator=torch.Generator().manual_seed(self.seed), dtype=self.dtype)
        return torch.nn.Parameter(values * self.scale, requires_grad=self.is_trained)


@dataclass(frozen=True)
class PerToken:
    """An input that follows its batch's padding. `form` names the method that makes it."""

    seed: int
    batch: Batch
    form: str
    dtype: torch.dtype
    width: int = 0
    is_trained: bool = False

    is_dense = True

    @property
    def varying_dims(self):
        dims = [0] if self.form in ("lengths", "per_sequence", "positions") else [0, 1]
        return [dim for dim in dims if len({sizes[dim] for sizes in self.batch.sizes}) > 1]

    def tensor(self, run):
        generator = torch.Generator().manual_seed(self.seed + run)
        made = getattr(self, self.form)(self.batch.real(run), self.batch.runs[run], generator)
        return made.to(self.dtype).requires_grad_(self.is_trained)

    def floats(self, real, run, generator):
        values = torch.randn(*real.shape, self.width, generator=generator)
        return torch.where(real[..., None], values, values * run.magnitude)

    def per_sequence(self, real, run, generator):
        return torch.randn(len(real), self.width, generator=generator)

    def ids(self, real, run, generator):
        ids = torch.randint(VOCABULARY, real.shape, generator=generator)
        return _with_bad_index(ids, real, run, generator)

    def ids_padded_with_zero(self, real, run, generator):
        ids = torch.randint(1, VOCABULARY, real.shape, generator=generator) * real
        return _with_bad_index(ids, real, run, generator)

    def labels(self, real, run, generator):
        """Padding is ignored, and so is a prompt. In an odd run, labels pay no heed to the mask."""
        labels = torch.randint(VOCABULARY, real.shape, generator=generator)
        if run.padding == ODD:
            return labels.masked_fill(torch.rand(real.shape, generator=generator) < 0.4, IGNORED)
        prompts = torch.randint(real.shape[1] // 2 + 1, (len(real), 1), generator=generator)
        return labels.masked_fill(~real | (real.cumsum(1) <= prompts), IGNORED)

    def positions(self, real, run, generator):
        """Some for each sequence, which may repeat or be padding."""
        return torch.randint(real.shape[1], (len(real), self.width), generator=generator)

    def lengths(self, real, run, generator):
        return real.sum(1) + 2 * (run.padding == ODD)

    def is_padding(self, real, run, generator):
        return ~real

    def mask(self, real, run, generator):
        if run.padding != ODD or self.dtype == torch.bool:
            return real
        odd_values = (0.5, 2, 0.999, 1e-3, 1.001) if self.dtype.is_floating_point else (2, 3)
        return _with_some(real.float(), odd_values, generator)

    def additive(self, real, run, generator):
        penalties = torch.tensor([-math.inf, torch.finfo(self.dtype).min, -1e9, -1e4], dtype=self.dtype)
        mask = torch.where(real, 0, penalties[torch.randint(len(penalties), (), generator=generator)])
        return _with_some(mask, (-3, -0.5, 1), generator) if run.padding == ODD else mask


def _with_some(tensor, values, generator):
    """One of the values in one or two places."""
    value = values[torch.randint(len(values), (), generator=generator)]
    tensor.view(-1)[torch.randint(tensor.numel(), (2,), generator=generator)] = value
    return tensor


def _with_bad_index(ids, real, run, generator):
    if run.has_bad_index and not real.all():
        padded = (~real).flatten().nonzero()[:, 0]
        place = padded[torch.randint(len(padded), (), generator=generator)]
        ids.view(-1)[place] = VOCABULARY if place % 2 else -1
    return ids
