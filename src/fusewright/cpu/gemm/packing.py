"""The packed layout of B, for the code that packs a frozen weight and for the code that reads it.

    header | batch 0: micro-panel 0 | micro-panel 1 | ... | batch 1: ...

    a micro-panel:   tap 0:  k = 0:  [ NR columns ]      the last micro-panel is padded with zeros
                             k = 1:  [ NR columns ]
                             ...
                     tap 1:  ...

The header's first int64 is the position of the elements' type in `STORAGE_TYPES`. The type is data rather than code, so
one kernel serves every instance of a module, whether or not its weights fit in 16 bits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint

HEADER_BYTES = 64
STORAGE_TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.int8, torch.uint8]
_NARROW_TYPES = [torch.bfloat16, torch.float16]
_SAMPLE = 64


@dataclass(frozen=True)
class PackedLayout:
    """`lines` counts those of one micro-panel: one for each tap and k."""

    columns: Index
    lines: Index
    nr: int

    @property
    def padded_columns(self) -> Index:
        return arith.round_up(self.columns, self.nr)

    def panels(self, packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The packed bytes as `[batch, micro-panel, line, column]`."""
        count = hint(self.padded_columns) // self.nr
        return packed[HEADER_BYTES:].view(dtype).view(-1, count, hint(self.lines), self.nr)


def narrow_types(dtype: torch.dtype) -> list[torch.dtype]:
    """The types narrower than the sums that a weight of this dtype may be stored in."""
    return _NARROW_TYPES if dtype == torch.float32 else [dtype] if dtype.itemsize < 4 else []


def narrowest_exact(weight: torch.Tensor) -> torch.Tensor:
    """A float32 weight in 16 bits if no value changes, as is usual for a half-precision checkpoint."""
    for dtype in narrow_types(weight.dtype) if weight.dtype == torch.float32 else ():
        # A glance at one column rules out most weights.
        sample = weight[0, 0, ..., :_SAMPLE]
        if torch.equal(sample.to(dtype).float(), sample) and torch.equal((narrow := weight.to(dtype)).float(), weight):
            return narrow
    return weight


def pack(
    weight: torch.Tensor, nr: int, allocate: Callable[[int], torch.UntypedStorage], *, narrow: bool
) -> torch.Tensor:
    """Packs a `[batch, columns, *taps, k]` view."""
    weight = (narrowest_exact(weight) if narrow else weight).flatten(2)
    batch, columns, lines = weight.shape
    layout, full = PackedLayout(columns, lines, nr), columns // nr
    nbytes = HEADER_BYTES + batch * hint(layout.padded_columns) * lines * weight.itemsize
    packed = torch.empty(0, dtype=torch.uint8, device="cpu").set_(allocate(nbytes))
    packed[:HEADER_BYTES].view(torch.int64).fill_(STORAGE_TYPES.index(weight.dtype))
    panels = layout.panels(packed, weight.dtype)
    panels[:, :full] = weight[:, : full * nr].reshape(batch, full, nr, lines).mT
    if left := columns - full * nr:
        panels[:, full] = 0
        panels[:, full, :, :left] = weight[:, full * nr :].mT
    return packed


def unpack(packed: torch.Tensor, sizes: tuple[int, ...], nr: int) -> torch.Tensor:
    """The values of the view that was packed, in the type that they are stored in."""
    dtype, (_, columns, *summed) = STORAGE_TYPES[int(packed[:HEADER_BYTES].view(torch.int64)[0])], sizes
    panels = PackedLayout(columns, math.prod(summed), nr).panels(packed, dtype)
    return panels.mT.flatten(1, 2)[:, :columns].reshape(sizes)
