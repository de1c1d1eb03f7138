"""Tells when a frozen weight has been updated, without reading it.

PyTorch counts the updates of a tensor for autograd, but leaves some out. Each of those is found in its own way:

| Update                                     | Found by                                              |
|--------------------------------------------|-------------------------------------------------------|
| Statistics of a norm or of an observer     | Comparing values, since they are only vectors         |
| A fused optimizer's step, or a collective  | A kernel that runs ahead of each of these operators   |
| One of a subclass, for the tensors inside  | The subclass's own count, through `note_subclasses`   |
| Any, of a tensor made in inference mode    | Nothing, so such a tensor is never frozen             |
| Another process's, in shared memory        | The same                                              |
"""

import ctypes
import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from fusewright.ir.program import leaves
from fusewright.support import torch_dispatcher, torch_private

_serial_numbers = itertools.count()


class Epoch:
    """A stretch in the life of a storage, which ends when it is freed or gets an update that PyTorch does not count.

    Whatever depends on one holds it weakly.
    """

    def __init__(self) -> None:
        self.number = next(_serial_numbers)


# They are kept by storage, since `swap_tensors` refuses a tensor that has a weak reference.
_epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()
_subclass_counts: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()


def epoch_of(tensor: torch.Tensor) -> Epoch:
    _watch_uncounted_writers()
    return _epochs.setdefault(tensor.untyped_storage(), Epoch())


def can_be_watched(weight: torch.Tensor) -> bool:
    """Whether all updates of a weight can be found. Comparing statistics on a GPU would have each call wait for it."""
    inner = torch_private.plain_tensors_in(weight)
    is_counted = not any(each.is_inference() for each in (weight, *inner))
    return is_counted and all(not is_shared(each) if each.is_cpu else not _may_be_statistics(each) for each in inner)


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether another process may update it. PyTorch calls every tensor on a GPU shared."""
    return tensor.is_cpu and torch_private.has_own_memory(tensor) and tensor.is_shared()


def _may_be_statistics(tensor: torch.Tensor) -> bool:
    return not tensor.requires_grad and tensor.dim() < 2


def snapshot(tensor: torch.Tensor) -> tuple[object, ...]:
    """What each call compares to detect an update. Within an epoch, it differs after any."""
    contents = torch_private.contents(tensor)
    if not (_may_be_statistics(tensor) and tensor.is_cpu and tensor.numel()):
        return contents
    dense = tensor.contiguous()
    return contents, ctypes.string_at(dense.data_ptr(), dense.nbytes)


def identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """A key for what is made from a tensor's present values."""
    return epoch_of(tensor).number, snapshot(tensor)


def _end_epochs(tensors: object) -> None:
    for tensor in leaves(tensors):
        if isinstance(tensor, torch.Tensor) and torch_private.is_plain(tensor):
            _epochs.pop(tensor.untyped_storage(), None)


def note_subclasses(weights: Sequence[torch.Tensor]) -> None:
    """Ends the epochs of the tensors inside each subclass that has been updated since it was last noted."""
    for weight in weights:
        inner = torch_private.plain_tensors_in(weight)
        count = torch_private.version(weight)
        counts = _subclass_counts.setdefault(inner[0].untyped_storage(), {})
        address = torch_private.impl_address(weight)
        if counts.get(address) != count:
            counts[address] = count
            _end_epochs(inner)


@functools.cache
def _watch_uncounted_writers() -> list[torch.library.Library]:
    """Has each op whose updates PyTorch does not count end the epoch of its first argument, which it writes.

    The kernels stay registered for as long as the libraries that this returns are held.
    """
    libraries = []
    for op in torch_dispatcher.uncounted_writers():
        library = torch.library.Library(op.namespace, "IMPL")
        libraries.append(library)
        kernel = torch.compiler.disable(functools.partial(_write, op))
        library.impl(op, kernel, "ADInplaceOrView", with_keyset=True)
    return libraries


def _write(op: Any, keys: Any, written: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return torch_dispatcher.call_below_version_counting(op, keys, written, *args, **kwargs)
    finally:
        _end_epochs(written)
