"""The source of a model's weights, which is read one tensor at a time."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from fusewright.program.signature import TensorSlot
from fusewright.runtime.pages import storages_side_by_side
from fusewright.runtime.threads import fork_safe

Fetch = Callable[[], torch.Tensor]


def laid_out(tensor: torch.Tensor, slot: TensorSlot) -> torch.Tensor:
    """A copy with the slot's dtype, device and order, which shares nothing with the tensor."""
    with torch.inference_mode(False), torch.no_grad(), fork_safe():
        copy = torch.empty_strided(tensor.shape, slot.strides(tensor.shape), dtype=slot.dtype, device=slot.device)
        return copy.copy_(tensor)


def as_slot(tensor: torch.Tensor, slot: TensorSlot) -> torch.Tensor:
    """The tensor as the slot describes it. It is copied only if it differs."""
    wanted = slot.dtype, slot.device, slot.strides(tensor.shape)
    fits = (tensor.dtype, tensor.device, tensor.stride()) == wanted
    return tensor if fits and not (tensor.is_neg() or tensor.is_conj()) else laid_out(tensor, slot)


def room_for_codes(slots: Mapping[str, TensorSlot]) -> dict[str, torch.Tensor]:
    """Empty tensors for the codes and scales of the quantised weights, which kernels stream from where they lie."""
    matrices = [name for name, slot in slots.items() if slot.dtype == torch.uint8 and f"{name}.scales" in slots]
    own = {name: slots[name] for each in matrices for name in (each, f"{each}.scales")}
    shapes = {name: slot.shape for name, slot in own.items() if slot.device.type == "cpu"}
    storages = storages_side_by_side([math.prod(shape) * own[name].dtype.itemsize for name, shape in shapes.items()])
    return {
        name: torch.empty(0, dtype=own[name].dtype, device="cpu").set_(storage, 0, shape, own[name].strides(shape))
        for (name, shape), storage in zip(shapes.items(), storages, strict=True)
    }


@dataclass(frozen=True)
class WeightFacts:
    """What is known of the weights besides their values, and stays true when those are replaced."""

    # The keys of the model's state dict, read or not. Archives of versions 1 and 2 do not have them.
    keys: Sequence[str] | None = None
    # All the names that a weight had in the model, in its order, if there were several.
    tied: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Those that shared memory in the model, which their copies do not.
    overlapping: Collection[str] = ()
    # Those that a module held as buffers or plain attributes, and so are not learnt.
    tables: Collection[str] = ()
    # Those that the model's own hooks change on their way to or from a state dict, or may make anew after one.
    set_by_hooks: Collection[str] = ()
    # Rounded weights whose layers get the caller's inputs as they come, in any units.
    on_raw_inputs: Collection[str] = ()
    # Rounded weights from whose results a later op may subtract an offset.
    centred_later: Collection[str] = ()
    # Rounded weights whose factors were fitted to real inputs, which a program does not keep.
    fitted: Collection[str] = ()

    def all_names(self, name: str) -> Sequence[str]:
        return self.tied.get(name, [name])


class Weights:
    """Gives each weight as its slot describes it. Nobody may write into one, and no value ever changes.

    `tensors` are its own. A `borrowed` weight stays where it is, perhaps in a mapped checkpoint, until `own` copies it
    or `hold_as` says how to remake it. Binding a program does one or the other to each.
    """

    def __init__(
        self,
        slots: Mapping[str, TensorSlot],
        tensors: Mapping[str, torch.Tensor],
        facts: WeightFacts,
        borrowed: Mapping[str, Fetch] | None = None,
    ) -> None:
        self.slots = slots
        self.facts = facts
        self._tensors = dict(tensors)
        self._borrowed = dict(borrowed or {})
        self._remade: dict[str, Fetch] = {}

    @property
    def borrowed(self) -> frozenset[str]:
        return frozenset(self._borrowed)

    def __getitem__(self, name: str) -> torch.Tensor:
        if (tensor := self._tensors.get(name)) is not None:
            return tensor
        if name in self._borrowed:
            return as_slot(self._borrowed[name](), self.slots[name])
        return self._remade[name]()

    def lent(self, but: Collection[str] = ()) -> dict[str, Fetch]:
        """These weights, for another source to borrow."""
        return {name: functools.partial(self.__getitem__, name) for name in self.slots if name not in but}

    def own(self, name: str) -> None:
        """Copies a weight, if it is borrowed."""
        if name in self._borrowed:
            self._tensors[name] = laid_out(self._borrowed.pop(name)(), self.slots[name])

    def keep(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Spares later users the remaking of a weight that was fetched. A forked child calls it, so it has no lock."""
        return tensor if name in self._borrowed else self._tensors.setdefault(name, tensor)

    def hold_as(self, name: str, remake: Fetch) -> None:
        """Lets go of a weight that `remake` can give again, as from its packed form."""
        self._remade[name] = remake
        self._tensors.pop(name, None)
        self._borrowed.pop(name, None)
