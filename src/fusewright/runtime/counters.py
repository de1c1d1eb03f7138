"""The runtime's running totals."""

import ctypes
import os
import threading

NAMES = (
    *("calls", "allocations", "deallocations", "last_call_peak_bytes"),
    *("output_pool_hits", "kernels_compiled", "cache_hits", "disk_cache_hits"),
)


class Totals(ctypes.Structure):
    """One word each, because native code counts its own calls while it holds the GIL."""

    _fields_ = tuple((name, ctypes.c_int64) for name in NAMES)
    position = NAMES.index


totals = Totals()
# Guards the totals, the output pool and the linker. Reentrant, because a finaliser may run while it is held.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def count_call(allocations: int, deallocations: int, peak_bytes: int) -> None:
    with lock:
        totals.calls += 1
        totals.allocations += allocations
        totals.deallocations += deallocations
        totals.last_call_peak_bytes = peak_bytes
