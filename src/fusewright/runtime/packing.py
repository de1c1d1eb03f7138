"""Frozen right-hand sides, packed once in the order that the micro-kernel reads them.

The bytes are a header, whose first int64 is the position of the storage type in `STORAGE_TYPES`,
and then `[batch][panel][tap][k][column within the panel]`. The type is data rather than code, so
one kernel serves every instance of a module, whether or not its weights fit in 16 bits.
"""

import math

import torch

from fusewright.runtime.pages import reusable_storage

HEADER_BYTES = 64
STORAGE_TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
_SAMPLE = 64


def narrowest_exact(weight: torch.Tensor) -> torch.Tensor:
    """A float32 weight in 16 bits if no value changes, as is usual for a half-precision checkpoint."""
    if weight.dtype != torch.float32:
        return weight
    for dtype in (torch.bfloat16, torch.float16):
        # A glance at one column rules out most weights.
        sample = weight[0, 0, ..., :_SAMPLE]
        if torch.equal(sample.to(dtype).float(), sample) and torch.equal((narrow := weight.to(dtype)).float(), weight):
            return narrow
    return weight


def pack(weight: torch.Tensor, width: int, *, narrow: bool) -> torch.Tensor:
    """Packs a `[batch, columns, *taps, k]` view into panels of `width` columns."""
    weight = (narrowest_exact(weight) if narrow else weight).flatten(2)
    batch, columns, depth = weight.shape
    full, panels = columns // width, -(-columns // width)
    nbytes = HEADER_BYTES + batch * panels * depth * width * weight.itemsize
    packed = torch.empty(0, dtype=torch.uint8, device="cpu").set_(reusable_storage(nbytes))
    packed[:HEADER_BYTES].view(torch.int64).fill_(STORAGE_TYPES.index(weight.dtype))
    body = packed[HEADER_BYTES:].view(weight.dtype).view(batch, panels, depth, width)
    body[:, :full] = weight[:, : full * width].reshape(batch, full, width, depth).mT
    if full < panels:
        body[:, full] = 0
        body[:, full, :, : columns - full * width] = weight[:, full * width :].mT
    return packed


def unpack(packed: torch.Tensor, sizes: tuple[int, ...], width: int) -> torch.Tensor:
    """The values of the view that was packed, in the type that they are stored in."""
    body = packed[HEADER_BYTES:].view(STORAGE_TYPES[int(packed[:HEADER_BYTES].view(torch.int64)[0])])
    batch, columns, *rest = sizes
    panels = body.view(batch, -(-columns // width), math.prod(rest), width)
    return panels.mT.flatten(1, 2)[:, :columns].reshape(sizes)
