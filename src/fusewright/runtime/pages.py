"""Memory that will be reused, on huge pages where the system has them."""

import ctypes
import mmap
import sys

import torch

from fusewright.support.errors import AllocationError

_HUGE_PAGE = 2 << 20


def reusable_storage(nbytes: int) -> torch.UntypedStorage:
    try:
        storage = torch.UntypedStorage(nbytes, device="cpu")
    except RuntimeError as error:
        raise AllocationError(f"can't allocate memory: the call needs a block of {nbytes} bytes") from error
    if sys.platform == "linux" and nbytes >= 2 * _HUGE_PAGE:
        skipped = -storage.data_ptr() % _HUGE_PAGE
        start, length = storage.data_ptr() + skipped, (nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.pythonapi.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return storage
