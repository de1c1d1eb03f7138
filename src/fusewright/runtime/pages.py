"""Memory that will be reused, on huge pages where the system has them."""

import ctypes
import itertools
import mmap
import sys
from collections.abc import Sequence

import torch

from fusewright.support.errors import AllocationError

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def reusable_storage(nbytes: int) -> torch.UntypedStorage:
    try:
        storage = torch.UntypedStorage(nbytes, device="cpu")
    except RuntimeError as error:
        raise AllocationError(f"can't allocate memory: the call needs a block of {nbytes} bytes") from error
    if sys.platform == "linux" and nbytes >= 2 * _HUGE_PAGE:
        skipped = -storage.data_ptr() % _HUGE_PAGE
        start = storage.data_ptr() + skipped
        length = (nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.pythonapi.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return storage


def give_back(storage: torch.UntypedStorage) -> None:
    """Returns the pages of a storage whose contents are dead. malloc might keep them, and find no use for the hole."""
    skipped = -storage.data_ptr() % mmap.PAGESIZE
    length = (storage.nbytes() - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and length > 0:
        start = ctypes.c_void_p(storage.data_ptr() + skipped)
        ctypes.pythonapi.madvise(start, ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Returns the free pages of malloc's heap, of which tracing and rounding leave hundreds of megabytes."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def storages_side_by_side(sizes: Sequence[int]) -> list[torch.UntypedStorage]:
    """Storages of the given sizes in bytes, all in one block, so that small ones get huge pages too.

    The block lasts as long as any of them.
    """
    ends = list(itertools.accumulate((-(-each // _CACHE_LINE) * _CACHE_LINE for each in sizes), initial=0))
    block = reusable_storage(ends[-1])
    return [block[start : start + size] for start, size in zip(ends, sizes, strict=False)]
