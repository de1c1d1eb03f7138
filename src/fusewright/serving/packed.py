"""Holds the weights of a program in the forms that its versions read. One that is only read packed is only kept so."""

import functools
from dataclasses import replace

import torch

from fusewright.program.signature import TensorSlot
from fusewright.program.weights import Weights
from fusewright.runtime.frozen import Packing, pack_view, unpack_view
from fusewright.runtime.threads import fork_safe


class PackedWeights:
    """The `WeightStore` that all versions of a program are bound to, so that they share each tensor."""

    def __init__(self, weights: Weights) -> None:
        self.slots = weights.slots
        self._weights = weights
        self._packed: dict[tuple[str, Packing], torch.Tensor] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        # What is folded from a weight may be a view of it.
        self._weights.own(name)
        return self._weights[name]

    def kept(self, name: str) -> torch.Tensor:
        return self._weights.keep(name, self[name])

    def packed(self, name: str, how: Packing, *, is_only_use: bool) -> torch.Tensor:
        how = replace(how, source=0)
        if (name, how) not in self._packed:
            tensor = self._weights[name]
            packed = pack_view(tensor, how)
            self._packed[name, how] = packed
            if is_only_use and how.covers(tensor):
                self._weights.hold_as(name, functools.partial(_unpacked, packed, how, self.slots[name]))
        return self._packed[name, how]

    def finish(self) -> None:
        """Copies whatever is still borrowed, after which the program shares nothing with its source."""
        for name in self._weights.borrowed:
            self._weights.own(name)


def _unpacked(packed: torch.Tensor, how: Packing, slot: TensorSlot) -> torch.Tensor:
    sizes = slot.shape
    with torch.inference_mode(False), fork_safe():
        tensor = torch.empty_strided(sizes, slot.strides(sizes), dtype=slot.dtype, device=slot.device)
        unpack_view(packed, tensor, how)
    return tensor
