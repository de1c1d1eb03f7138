"""One layer's part of the cache: its tensors, and how keys and values are written to them and read.

A *slot* is `block * BLOCK + place in the block`. All of this is traced into the step. `ir/routines/paged.py` has the
layout in memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fusewright.ir.routines.paged import MASK_PADDING, PageLayout
from fusewright.lowering.rules.attention.paged import paged_attention, paged_gather, paged_store
from fusewright.support.options import Quantize

# Some models' keys have channels far larger than the others, and a key's error goes through an exponential.
_KEY_CODES = torch.int16
_FORMATS_WITH_INT8_VALUES = ("int8", "int4")


@dataclass(frozen=True)
class PoolFormat:
    """What a layer caches for each token. Under `quantize` it is held in fewer bits."""

    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype
    quantize: Quantize = None

    @property
    def layout(self) -> PageLayout:
        if self.quantize is None:
            return PageLayout(self.key_width, self.value_width, self.dtype, self.dtype)
        value_codes = torch.int8 if self.quantize in _FORMATS_WITH_INT8_VALUES else torch.int16
        return PageLayout(self.key_width, self.value_width, _KEY_CODES, value_codes)

    def empty(self, blocks: int) -> list[Tensor]:
        """The tensors of a pool, as zeros. Each is contiguous, and its first dimension is the blocks."""
        return [torch.zeros(blocks, self.heads, self.layout.nbytes, dtype=torch.uint8)]


class Visible:
    """Which keys of its own text each query sees: bool `[token, place]`. Layers with one mask share one of these."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        length = mask.shape[1]
        places = torch.arange(length)
        # The kernel visits only the places from a query's start to its stop.
        self.starts = torch.where(mask, places, torch.iinfo(torch.int64).max).amin(1)
        self.stops = torch.where(mask, places + 1, 0).amax(1)
        self.padded = torch.nn.functional.pad(mask, (0, MASK_PADDING))


class Pool:
    """The tensors that `PoolFormat.empty` made. Slots that were never written may hold any bytes."""

    def __init__(self, form: PoolFormat, tensors: Sequence[Tensor]) -> None:
        self.form = form
        (self._pages,) = tensors

    def store(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Writes `[token, head, width]` to `slots[token]`. A slot outside the pool, such as -1, stores nothing."""
        self._pages.copy_(paged_store(self._pages, slots, keys, values, *self.form.layout))

    def gather(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Copies of the keys and values at `slots`, as `[*slots.shape, head, width]` in the model's dtype."""
        keys, values = paged_gather(self._pages, slots.flatten(), self.form.dtype, *self.form.layout)
        return keys.unflatten(0, slots.shape), values.unflatten(0, slots.shape)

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
        places = texts, tables, visible.padded, visible.starts, visible.stops
        result: Tensor = paged_attention(query, self._pages, *places, bias, sinks, scale, softcap, *self.form.layout)
        return result
