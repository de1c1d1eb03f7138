"""The packed layout of B, for the code that packs a frozen weight and for the code that reads it.

    header | batch 0: micro-panel 0 | micro-panel 1 | ... | batch 1: ...

    a micro-panel:   tap 0:  k = 0:  [ NR columns ]      the last micro-panel is padded with zeros
                             k = 1:  [ NR columns ]
                             ...
                     tap 1:  ...

The header's first int64 is the position of the elements' type in `STORAGE_TYPES`. The type is data rather than code, so
one kernel serves every instance of a module, whether or not its weights fit in 16 bits.

A built library's instruction sets differ in NR, and share one copy. Its panels have a `width` of their own: a wide tile
reads several side by side, and a narrow one a part of one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusewright.cpu.gemm.microkernels import MICRO_KERNELS
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint
from fusewright.ir.routines.contraction import Contraction
from fusewright.llvm.target import Target

HEADER_BYTES = 64
STORAGE_TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.int8, torch.uint8]
_NARROW_TYPES = [torch.bfloat16, torch.float16]
_SAMPLE = 64


@dataclass(frozen=True)
class PackedLayout:
    """The sizes of a packed matrix. `lines` counts those of one micro-panel: one for each tap and k."""

    columns: Index
    lines: Index
    nr: int  # the columns are padded to a multiple of it
    width: int

    @property
    def padded_columns(self) -> Index:
        return arith.round_up(self.columns, self.nr)

    def panels(self, packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The packed bytes as `[batch, micro-panel, line, column]`."""
        count = hint(self.padded_columns) // self.width
        return packed[HEADER_BYTES:].view(dtype).view(-1, count, hint(self.lines), self.width)


def shared_columns(contraction: Contraction, target: Target) -> tuple[int, int]:
    """A shared panel's width, and the widest NR that any instruction set takes for these columns."""
    assert target.panel_bytes is not None
    itemsize = contraction.format.accumulator.itemsize
    columns = hint(contraction.columns)
    tiles = (each.tiles for each in MICRO_KERNELS if each.format == contraction.format and each.vector_bits == 512)
    widths = sorted(vectors * 512 // (8 * itemsize) for _, vectors in next(tiles))
    return target.panel_bytes // itemsize, next((each for each in widths if columns <= each), widths[-1])


def narrow_types(dtype: torch.dtype) -> list[torch.dtype]:
    """The types narrower than the sums that a weight of this dtype may be stored in."""
    return _NARROW_TYPES if dtype == torch.float32 else [dtype] if dtype.itemsize < 4 else []


def narrowest_exact(weight: torch.Tensor) -> torch.Tensor:
    """A float32 weight in 16 bits if no value changes, as is usual for a half-precision checkpoint."""
    for dtype in narrow_types(weight.dtype) if weight.dtype == torch.float32 else ():
        # A glance at one column rules out most weights.
        sample = weight[0, 0, ..., :_SAMPLE]
        if not torch.equal(sample.to(dtype).float(), sample):
            continue
        narrow = weight.to(dtype)
        if torch.equal(narrow.float(), weight):
            return narrow
    return weight


def pack(
    weight: torch.Tensor,
    nr: int,
    allocate: Callable[[int], torch.UntypedStorage],
    *,
    narrow: bool,
    width: int | None = None,
) -> torch.Tensor:
    """Packs a `[batch, columns, *taps, k]` view."""
    weight = (narrowest_exact(weight) if narrow else weight).flatten(2)
    batch, columns, lines = weight.shape
    width = width or nr
    layout = PackedLayout(columns, lines, nr, width)
    full = columns // width
    nbytes = HEADER_BYTES + batch * hint(layout.padded_columns) * lines * weight.itemsize
    packed = torch.empty(0, dtype=torch.uint8, device="cpu").set_(allocate(nbytes))
    packed[:HEADER_BYTES].view(torch.int64).fill_(STORAGE_TYPES.index(weight.dtype))
    panels = layout.panels(packed, weight.dtype)
    panels[:, :full] = weight[:, : full * width].reshape(batch, full, width, lines).mT
    panels[:, full:] = 0
    left = columns - full * width
    if left:
        panels[:, full, :, :left] = weight[:, full * width :].mT
    return packed


def unpack(packed: torch.Tensor, sizes: tuple[int, ...], nr: int) -> torch.Tensor:
    """The values of the view that was packed, in the type that they are stored in."""
    dtype = STORAGE_TYPES[int(packed[:HEADER_BYTES].view(torch.int64)[0])]
    _, columns, *summed = sizes
    panels = PackedLayout(columns, math.prod(summed), nr, nr).panels(packed, dtype)
    return panels.mT.flatten(1, 2)[:, :columns].reshape(sizes)
