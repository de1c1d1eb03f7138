"""Holds the weights of a program in the forms that its versions read. One that is only read packed is only kept so."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fusewright.program.signature import TensorSlot
from fusewright.program.weights import Weights
from fusewright.runtime.frozen import Packing, pack_view, unpack_view
from fusewright.runtime.threads import fork_safe

_LEAST_SHARED_BYTES = 4096
_SAMPLED_BYTES = 64


class PackedWeights:
    """The `WeightStore` that all versions of a program are bound to, so that they share each tensor."""

    def __init__(self, weights: Weights) -> None:
        self.slots = weights.slots
        self._weights = weights
        self._packed: dict[tuple[str, Packing], torch.Tensor] = {}
        self._bound: list[torch.Tensor] = []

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

    def shared(self, bound: Sequence[Any]) -> list[Any]:
        """A version's inputs, with an earlier version's tensor for each that was folded to the same bytes."""
        known = set(map(id, self._bound))
        new = [each for each in bound if id(each) not in known and _is_plain(each)]
        earlier: dict[object, list[torch.Tensor]] = {}
        for tensor in self._bound if new else ():
            earlier.setdefault(_sample(tensor), []).append(tensor)
        replacements = {}
        for tensor in new:
            alike = earlier.get(_sample(tensor), []) if earlier else []
            replacements[id(tensor)] = next(
                (each for each in alike if torch.equal(_bytes(each), _bytes(tensor))), tensor
            )
        self._bound += [each for each in new if replacements[id(each)] is each]
        return [replacements.get(id(each), each) for each in bound]

    def finish(self) -> None:
        """Copies whatever is still borrowed, after which the program shares nothing with its source."""
        for name in self._weights.borrowed:
            self._weights.own(name)


def _is_plain(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_cpu
        and value.is_contiguous()
        and value.nbytes >= _LEAST_SHARED_BYTES
    )


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


def _sample(tensor: torch.Tensor) -> object:
    """Enough of a tensor to tell it from nearly any other."""
    some = _bytes(tensor)[:: tensor.nbytes // _SAMPLED_BYTES + 1]
    return tensor.dtype, tensor.shape, tensor.stride(), bytes(some.tolist())


def _unpacked(packed: torch.Tensor, how: Packing, slot: TensorSlot) -> torch.Tensor:
    sizes = slot.shape
    with torch.inference_mode(False), fork_safe():
        tensor = torch.empty_strided(sizes, slot.strides(sizes), dtype=slot.dtype, device=slot.device)
        unpack_view(packed, tensor, how)
    return tensor
