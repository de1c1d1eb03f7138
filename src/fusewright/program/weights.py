"""A program's snapshot of its model's tensors."""

import math
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import torch

from fusewright.program.signature import TensorSlot
from fusewright.runtime.frozen import Packing, pack_view, unpack_view
from fusewright.runtime.pages import storages_side_by_side
from fusewright.runtime.threads import fork_safe


def laid_out(tensor: torch.Tensor, slot: TensorSlot) -> torch.Tensor:
    """A copy that shares nothing with the tensor."""
    with torch.inference_mode(False), torch.no_grad(), fork_safe():
        copy = torch.empty_strided(tensor.shape, slot.strides(tensor.shape), dtype=slot.dtype, device=slot.device)
        return copy.copy_(tensor)


def room_for_codes(slots: Mapping[str, TensorSlot]) -> dict[str, torch.Tensor]:
    """Empty tensors for the codes and scales of the quantised weights, which kernels stream from where they lie."""
    matrices = [name for name, slot in slots.items() if slot.dtype == torch.uint8 and f"{name}.scales" in slots]
    own = {name: slots[name] for each in matrices for name in (each, f"{each}.scales")}
    shapes = {name: list(map(int, slot.sizes)) for name, slot in own.items() if slot.device.type == "cpu"}
    storages = storages_side_by_side([math.prod(shape) * own[name].dtype.itemsize for name, shape in shapes.items()])
    return {
        name: torch.empty(0, dtype=own[name].dtype, device="cpu").set_(storage, 0, shape, own[name].strides(shape))
        for (name, shape), storage in zip(shapes.items(), storages, strict=True)
    }


class Weights:
    """Never changes as seen from outside. A weight that is only used packed is only kept packed."""

    def __init__(
        self,
        slots: Mapping[str, TensorSlot],
        tensors: dict[str, torch.Tensor],
        overlapping: Sequence[str] = (),
        tied: Mapping[str, Sequence[str]] | None = None,
        borrowed: Collection[str] = (),
        tables: Collection[str] = (),
    ) -> None:
        """`overlapping` names those that shared memory in the model, which their copies do not.

        `tied` has all the names that a tensor had there, in the model's order. Those that are `borrowed` are no copies.
        `tables` names those that a module held as buffers or plain attributes, and so are not learnt.
        """
        self.overlapping, self._tied, self.borrowed = overlapping, tied or {}, frozenset(borrowed)
        self.slots, self._tensors = slots, tensors
        self.tables = frozenset(tables)
        self._packed: dict[tuple[str, Packing], torch.Tensor] = {}
        self._reversible: dict[str, Packing] = {}
        self._lock = threading.RLock()

    def __getitem__(self, name: str) -> torch.Tensor:
        if (tensor := self._tensors.get(name)) is not None:
            return tensor
        slot, how = self.slots[name], self._reversible[name]
        sizes = [int(size) for size in slot.sizes]
        with torch.inference_mode(False), fork_safe():
            tensor = torch.empty_strided(sizes, slot.strides(sizes), dtype=slot.dtype, device=slot.device)
            unpack_view(self._packed[name, how], tensor, how)
        return tensor

    def all_names(self, name: str) -> Sequence[str]:
        return self._tied.get(name, [name])

    def kept(self, name: str) -> torch.Tensor:
        """The tensor, which every later user will share."""
        return self.keep(name, self[name])

    def keep(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """As `kept`, for a tensor that has been fetched already. A forked child may call it, so it takes no lock."""
        return self._tensors.setdefault(name, tensor)

    def packed(self, name: str, how: Packing, *, is_only_use: bool) -> torch.Tensor:
        how = replace(how, source=0)
        with self._lock:
            if (name, how) not in self._packed:
                self._packed[name, how] = pack_view(tensor := self[name], how)
                if is_only_use and how.covers(tensor):
                    self._reversible[name] = how
                    self._tensors.pop(name, None)
            return self._packed[name, how]
