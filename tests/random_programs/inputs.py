"""The tensors that a random program is called with."""

import math
import random
from dataclasses import dataclass

import torch


def make_tensor(seed, shape, dtype, traits):
    """Small multiples of a quarter, so that many sums are exact and ties are common."""
    generator, rank = torch.Generator().manual_seed(seed), len(shape)
    order = random.Random(seed).sample(range(rank), rank) if "permuted" in traits else list(range(rank))
    stored = [shape[dim] for dim in order]
    if rank and "sliced" in traits:
        stored[seed % rank] = stored[seed % rank] * 2 + 3
    if rank and "expanded" in traits:
        stored[seed % rank] = 1
    whole = torch.randint(-12, 13, stored, generator=generator)
    tensor = (whole / 4 if dtype.is_floating_point else whole > 0 if dtype == torch.bool else whole).to(dtype)
    if "non-finite" in traits and tensor.numel():
        _spoil(tensor.view(-1), random.Random(seed))
    if rank and "sliced" in traits:
        tensor = tensor[(*[slice(None)] * (seed % rank), slice(1, None, 1 + seed // 4 % 2))]
        tensor = tensor.narrow(seed % rank, 0, shape[order[seed % rank]])
    tensor = tensor.permute([order.index(dim) for dim in range(rank)])
    tensor = tensor.expand(shape) if "expanded" in traits else tensor
    return tensor.detach().requires_grad_() if "trained" in traits else tensor


def _spoil(elements, chooser):
    """Only a few, so that most results still show something. The ends are where loops have their special cases."""
    for _ in range(chooser.randint(1, 4)):
        place = chooser.choice([0, -1, *(chooser.randrange(len(elements)) for _ in range(3))])
        elements[place] = chooser.choice([math.nan, math.inf, -math.inf])


@dataclass(frozen=True)
class Input:
    seed: int
    extents: list  # each a size, or a tuple with one size per run
    dtype: torch.dtype
    traits: str

    def arguments(self, run):
        shape = [extent if isinstance(extent, int) else extent[run] for extent in self.extents]
        return self.seed, shape, self.dtype, self.traits

    @property
    def varying_dims(self):
        return [dim for dim, extent in enumerate(self.extents) if not isinstance(extent, int) and len({*extent}) > 1]

    @property
    def is_dense(self):
        return "sliced" not in self.traits and "expanded" not in self.traits
