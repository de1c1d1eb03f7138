"""The runtime's running totals."""

import ctypes

from fusewright.support.shared_lock import lock

NAMES = (
    *("calls", "allocations", "deallocations", "last_call_peak_bytes"),
    *("output_pool_hits", "kernels_compiled", "cache_hits", "disk_cache_hits"),
)


class Totals(ctypes.Structure):
    """The counters, as one word each, because native code counts its own calls while it holds the GIL."""

    _fields_ = tuple((name, ctypes.c_int64) for name in NAMES)
    position = NAMES.index


totals = Totals()


def count_call(allocations: int, deallocations: int, peak_bytes: int) -> None:
    with lock:
        totals.calls += 1
        totals.allocations += allocations
        totals.deallocations += deallocations
        totals.last_call_peak_bytes = peak_bytes
