"""Binds frozen weights to a program at call time.

Dynamo reuses one graph for every instance of a module, so the kernels are shared while packed and
folded data belongs to the tensors that it was made from, and goes when they do.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusewright import torch_private
from fusewright.runtime.packing import pack

Runner = Callable[[Sequence[Any]], list[Any]]


@dataclass(frozen=True, slots=True)
class Packing:
    """How to pack a view of the tensor at `source` among the weights, folded results and constants."""

    source: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    width: int
    narrow: bool


@dataclass(frozen=True, slots=True)
class _Bound:
    versions: list[tuple[int, int]]
    extras: list[Any]
    watchers: list[weakref.ref[torch.Tensor]]


# Shared by all graphs. An entry lives only through a _Bound, which dies with the tensor whose id is in the key.
_packed: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()
_binding = threading.RLock()


def packed_bytes() -> int:
    return sum(each.nbytes for each in list(_packed.values()))


class FrozenProgram:
    def __init__(
        self,
        main: Runner,
        fold: Runner,
        positions: Sequence[int],
        constants: Sequence[Any],
        packings: Sequence[Packing],
    ) -> None:
        self.main, self._fold, self._positions = main, fold, positions
        self._constants, self._packings = constants, packings
        self._bound: dict[tuple[int, ...], _Bound] = {}

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        weights = [arguments[at] for at in self._positions]
        key, versions = tuple(map(id, weights)), [(torch_private.version(each), each.data_ptr()) for each in weights]
        bound = self._bound.get(key)
        # Freezing promises no change, but one that PyTorch has counted is cheap to honour.
        if bound is None or bound.versions != versions:
            with _binding, torch.no_grad():
                bound = self._bound[key] = self._bind(key, weights, versions)
        return self.main([*arguments, *bound.extras])

    def _bind(self, key: tuple[int, ...], weights: list[torch.Tensor], versions: list[tuple[int, int]]) -> _Bound:
        folded = self._fold(weights)
        sources = [*weights, *folded, *self._constants]
        packed = [_pack_once(sources[each.source], each) for each in self._packings]
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if (program := owner()) is not None:
                program._bound.pop(key, None)

        return _Bound(versions, [*folded, *packed], [weakref.ref(weight, forget) for weight in weights])


def _pack_once(tensor: torch.Tensor, how: Packing) -> torch.Tensor:
    # `module.to(dtype)` gives a parameter new data, but neither a new identity nor a new version.
    contents = (id(tensor), torch_private.version(tensor), tensor.dtype, tensor.data_ptr())
    key = (*contents, how.sizes, how.strides, how.offset, how.width, how.narrow)
    if (packed := _packed.get(key)) is None:
        view = tensor.as_strided(how.sizes, how.strides, tensor.storage_offset() + how.offset)
        packed = _packed[key] = pack(view, how.width, narrow=how.narrow)
    return packed
