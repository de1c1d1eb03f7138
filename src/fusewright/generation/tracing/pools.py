"""One layer's part of the cache: its tensors, and how keys and values are written to them and read.

A *slot* is `block * BLOCK + place in the block`. All of this is traced into the step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusewright.generation.contract import BLOCK
from fusewright.support.options import Quantize


@dataclass(frozen=True)
class PoolFormat:
    """What a layer caches for each token. Under `quantize` it is held in fewer bits."""

    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    quantize: Quantize = None

    def empty(self, blocks: int) -> list[Tensor]:
        """The tensors of a pool, as zeros. Each is contiguous, and its first dimension is the blocks."""
        widths = (self.key_width, self.value_width)
        return [torch.zeros(blocks, BLOCK, self.heads, width, dtype=self.dtype) for width in widths]


class Visible:
    """Which keys of its own text each query sees: bool `[token, place]`. Layers with one mask share one of these."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask


class Pool:
    def __init__(self, form: PoolFormat, tensors: Sequence[Tensor]) -> None:
        self.form = form
        self._tensors = tensors

    def store(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Writes `[token, head, width]` to `slots[token]`."""
        for held, new in zip(self._tensors, (keys, values), strict=True):
            held.index_put_((slots // BLOCK, slots % BLOCK), new)

    def gather(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of the keys and values at `slots[token]`, as `[token, head, width]` in the model's dtype."""
        keys, values = (held[slots // BLOCK, slots % BLOCK] for held in self._tensors)
        return keys, values

    def attend(
        self,
        query: Tensor,
        texts: Tensor,
        tables: Tensor,
        visible: Visible,
        scale: float,
        *,
        bias: Tensor | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention of `query[token, head, width]` to the keys in the blocks `tables[texts[token]]`.

        A score is scaled, capped by `softcap * tanh(score / softcap)`, and then gets `bias[head or 1, token, place]`.
        `sinks[head]` is the score of one more key, whose value is zero. A query that sees no key gives zeros.
        """
        places = torch.arange(visible.mask.shape[1])
        blocks = tables[texts[:, None], (places // BLOCK).clamp(max=tables.shape[1] - 1)]
        group = query.shape[1] // self.form.heads
        keys, values = (
            each.repeat_interleave(group, 2).float() for each in self.gather(blocks * BLOCK + places % BLOCK)
        )
        scores = (query[:, None].float() * keys).sum(-1) * scale
        scores = scores if softcap is None else softcap * (scores / softcap).tanh()
        scores = scores if bias is None else scores + bias.permute(1, 2, 0)
        scores = scores.masked_fill(~visible.mask[..., None], -torch.inf)
        total = scores.logsumexp(1, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks.float())
        weighted = (scores - total).exp()[..., None] * values
        return weighted.masked_fill(~visible.mask[..., None, None], 0).sum(1).to(query.dtype)
