"""Tensors that leave a call. Large ones reuse storage that nobody refers to any more.

A fresh large allocation comes straight from the system and faults on every page, which can cost
several times the kernel that fills it.
"""

import sys
import weakref

import torch

from fusewright.runtime.counters import totals
from fusewright.runtime.pages import reusable_storage
from fusewright.support import torch_private
from fusewright.support.shared_lock import lock

SMALLEST_POOLED = 1 << 20
MOST_BYTES = 1 << 30
MOST_ENTRIES = 256


class _Entry:
    def __init__(self, nbytes: int) -> None:
        self.storage = reusable_storage(nbytes)
        self.nbytes = nbytes
        self._address = self.storage.data_ptr()
        self._idle_references = sys.getrefcount(self.storage)

    @property
    def is_idle(self) -> bool:
        # Tensors, views, NumPy and DLPack show in the use count; a held storage object only in Python's.
        return (
            torch_private.storage_use_count(torch_private.storage_id(self.storage)) == 1
            and sys.getrefcount(self.storage) == self._idle_references
        )

    @property
    def is_untouched(self) -> bool:
        """Whether it is still the plain private memory that was handed out."""
        storage = self.storage
        return (
            storage.resizable()
            and not storage.is_shared()
            and (storage.nbytes(), storage.data_ptr()) == (self.nbytes, self._address)
            and not weakref.getweakrefcount(storage)
        )


# Least recently handed out first. Storage still in use is listed too, so the bounds cover it once it is idle.
_entries: list[_Entry] = []


def empty(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, nbytes: int) -> torch.Tensor:
    """An uninitialised tensor for a result of `nbytes`, on pooled storage if it is large."""
    if nbytes < SMALLEST_POOLED:
        fresh: torch.Tensor = torch_private.empty_strided_cpu(sizes, strides, dtype)
        return fresh
    tensor: torch.Tensor = torch_private.empty_strided_cpu((0,), (1,), dtype)
    if nbytes > MOST_BYTES:
        return tensor.set_(reusable_storage(nbytes), 0, sizes, strides)
    with lock:
        entry = _take_idle(nbytes) or _new_entry(nbytes)
        _entries.append(entry)
        return tensor.set_(entry.storage, 0, sizes, strides)


def _take_idle(nbytes: int) -> _Entry | None:
    for entry in _entries[::-1]:
        if entry.nbytes == nbytes and entry.is_idle:
            _entries.remove(entry)
            if entry.is_untouched:
                totals.output_pool_hits += 1
                return entry
    return None


def _new_entry(nbytes: int) -> _Entry:
    # These will never be handed out again, and one that grew holds more than the bound counts.
    _entries[:] = [entry for entry in _entries if not entry.is_idle or entry.is_untouched]
    excess = sum(entry.nbytes for entry in _entries) + nbytes - MOST_BYTES
    while excess > 0 or len(_entries) >= MOST_ENTRIES:
        excess -= _entries.pop(0).nbytes
    return _Entry(nbytes)


def empty_cache() -> None:
    with lock:
        _entries.clear()


def stats() -> dict[str, int]:
    with lock:
        return {
            "output_pool_bytes": sum(entry.nbytes for entry in _entries),
            "output_pool_idle_bytes": sum(entry.nbytes for entry in _entries if entry.is_idle),
        }
