"""Binds frozen weights to a program at call time.

Dynamo reuses one graph for every instance of a module, so the kernels are shared while packed and
folded data belongs to the tensors that it was made from, and goes when their memory does.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch

from fusewright.cpu.gemm.microkernels import tile_for
from fusewright.cpu.gemm.packing import HEADER_BYTES, STORAGE_TYPES, narrow_types, pack, shared_columns, unpack
from fusewright.cpu.int16.frozen import round_weight, words_in_a_column
from fusewright.cpu.int16.groups import frozen_blocks
from fusewright.cpu.winograd.algorithms import ALGORITHMS
from fusewright.cpu.winograd.frozen import transform_weight
from fusewright.fusion.freeze import Frozen
from fusewright.host.ir import HostProgram
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import hint
from fusewright.ir.buffer import is_dense
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import RoundedOnce, Transformed
from fusewright.llvm.target import Target
from fusewright.runtime import updates
from fusewright.runtime.pages import reusable_storage

Runner = Callable[[Sequence[Any]], list[Any]]
Made = TypeVar("Made")


@dataclass(frozen=True, slots=True)
class Packing:
    """How to pack a view of the tensor at `source` among the weights, folded results and constants."""

    source: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    nr: int
    narrow: bool
    words: torch.dtype | None = None  # if the view is of these, and not of the tensor's own elements
    width: int | None = None  # of a micro-panel, if that is not `nr`
    groups: tuple[int, int | None] | None = None  # KC and TC, if what is packed is the view's codes in int16
    algorithm: tuple[int, int] | None = None  # the stride and the square, if what is packed is the view's transform

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.words is not None:
            step = self.words.itemsize // tensor.itemsize
            last = sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
            memory = tensor.detach().as_strided([(self.offset + last + 1) * step], [1])
            tensor = (memory.clone() if memory.storage_offset() % step else memory).view(self.words)
        return tensor.as_strided(self.sizes, self.strides, tensor.storage_offset() + self.offset)

    def forms(self, dtype: torch.dtype) -> dict[int, int]:
        """What packing a tensor of this dtype may give: for each first word, the size in bytes."""
        own = self.words or dtype
        batch, columns, *summed = self.sizes
        if self.groups is not None:
            own = torch.int32
            summed = [words_in_a_column(self.sizes, *self.groups)]
        if self.algorithm is not None:
            summed = [ALGORITHMS[self.algorithm].weight_positions, summed[-1]]
        count = batch * hint(arith.round_up(columns, self.nr)) * math.prod(summed)
        stored = [own, *narrow_types(own)] if self.narrow else [own]
        return {STORAGE_TYPES.index(each): HEADER_BYTES + count * each.itemsize for each in stored}

    def covers(self, dense: torch.Tensor) -> bool:
        """Whether what is packed holds each element of a tensor without gaps exactly once."""
        if self.groups is not None or self.algorithm is not None:
            return False
        nbytes = math.prod(self.sizes) * (self.words or dense.dtype).itemsize
        return self.offset == 0 and nbytes == dense.nbytes and is_dense(self.sizes, self.strides)


def pack_view(tensor: torch.Tensor, how: Packing) -> torch.Tensor:
    matrix = how.view(tensor)
    if how.groups is not None:
        matrix = round_weight(matrix, *how.groups)
    if how.algorithm is not None:
        matrix = transform_weight(matrix, ALGORITHMS[how.algorithm])
    packed = pack(matrix, how.nr, reusable_storage, narrow=how.narrow, width=how.width)
    _alive[id(packed)] = packed
    return packed


def unpack_view(packed: torch.Tensor, tensor: torch.Tensor, how: Packing) -> None:
    how.view(tensor).copy_(unpack(packed, how.sizes, how.nr))


@dataclass(frozen=True)
class Freezing:
    """What is done once per set of frozen weights, which are the inputs at `positions`."""

    positions: list[int]
    folding: HostProgram
    constants: list[object]
    packings: list[Packing]

    @property
    def result_count(self) -> int:
        """How many inputs it adds to a program's own."""
        return len(self.folding.outputs) + len(self.packings)


def plan_freezing(parts: Frozen, folding: HostProgram, target: Target, *, narrow: bool) -> Freezing:
    numbers = {value: at for at, value in enumerate([*folding.inputs, *folding.outputs, *folding.constants])}
    packings = [_packing(each, numbers[each.rhs_memory], target, narrow) for each in parts.packs]
    position_of = {value: at for at, value in enumerate(parts.main.inputs)}
    return Freezing([position_of[each] for each in folding.inputs], folding, list(folding.constants.values()), packings)


def _packing(product: Contraction, source: int, target: Target, narrow: bool) -> Packing:
    """How to make the buffer that a product has as `packed`."""
    form = product.rhs_format if product.packed in product.rhs_format.parameters else None
    width = None
    if target.panel_bytes is None:
        nr = tile_for(target, product.format, product.columns).nr
    else:
        width, nr = shared_columns(product, target)
    return Packing(
        source,
        tuple(map(hint, product.rhs.sizes)),
        tuple(map(hint, product.rhs.strides)),
        hint(product.rhs.offset),
        nr,
        narrow and product.format.k_step == 1 and form is None,
        None if product.rhs_memory is product.rhs.buffer else product.rhs.dtype,
        width,
        frozen_blocks(product) if isinstance(form, RoundedOnce) else None,
        (form.stride, form.square) if isinstance(form, Transformed) else None,
    )


def fold_and_pack(
    freezing: Freezing, fold: Runner, weights: Sequence[Any], pack_weight: Callable[[Packing], object]
) -> list[Any]:
    """Makes the inputs that follow a program's own. `pack_weight` lets the weights' owner share and keep its own."""
    folded = fold(weights)
    others: dict[int, Any] = dict(enumerate([*folded, *freezing.constants], len(weights)))
    packed = (
        pack_view(others[how.source], how) if how.source in others else pack_weight(how) for how in freezing.packings
    )
    return [*folded, *packed]


@dataclass(frozen=True, slots=True)
class _Bound(Generic[Made]):
    snapshots: list[tuple[object, ...]]
    made: Made
    watchers: list[weakref.ref[Any]]


# Shared by all graphs. An entry lives only through a _Bound, which dies with the memory that the key names.
_packed: weakref.WeakValueDictionary[object, torch.Tensor] = weakref.WeakValueDictionary()
_alive: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
_binding = threading.RLock()


def packed_bytes() -> int:
    return sum(each.nbytes for each in list(_alive.values()))


class PerWeights(Generic[Made]):
    """Keeps what is made from each set of weights, until one of them is updated or freed."""

    def __init__(self) -> None:
        self._bound: dict[tuple[int, ...], _Bound[Made]] = {}

    def get(self, weights: Sequence[torch.Tensor], make: Callable[[], Made]) -> Made:
        key = tuple(map(id, weights))
        snapshots = list(map(updates.snapshot, weights))
        bound = self._bound.get(key)
        if bound is None or bound.snapshots != snapshots:
            with _binding, torch.no_grad():
                watchers = self._watchers(key, weights)
                bound = _Bound(snapshots, make(), watchers)
                # Another thread may have updated a weight meanwhile, or one may have been shared since compiling.
                if all(watcher() is not None for watcher in watchers) and not any(map(updates.is_shared, weights)):
                    self._bound[key] = bound
        return bound.made

    def _watchers(self, key: tuple[int, ...], weights: Sequence[torch.Tensor]) -> list[weakref.ref[Any]]:
        owner = weakref.ref(self)

        def forget(_: object) -> None:
            if (cache := owner()) is not None:
                cache._bound.pop(key, None)

        return [weakref.ref(updates.epoch_of(each), forget) for each in weights]


class FrozenProgram:
    """Runs a program on its arguments, and on what is folded and packed from the frozen ones among them."""

    def __init__(self, main: Runner, fold: Runner, freezing: Freezing) -> None:
        self.main = main
        self._fold = fold
        self._freezing = freezing
        self._extras = PerWeights[list[Any]]()

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        weights = [arguments[at] for at in self._freezing.positions]
        return self.main([*arguments, *self._extras.get(weights, lambda: self._bind(weights))])

    def _bind(self, weights: list[torch.Tensor]) -> list[Any]:
        return fold_and_pack(self._freezing, self._fold, weights, lambda how: _pack_once(weights[how.source], how))


def _pack_once(tensor: torch.Tensor, how: Packing) -> torch.Tensor:
    key = (updates.identity(tensor), tensor.dtype, replace(how, source=0))
    if (packed := _packed.get(key)) is None:
        packed = pack_view(tensor, how)
        _packed[key] = packed
    return packed
