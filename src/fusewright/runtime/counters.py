"""The runtime's running totals."""

import os
import threading
from dataclasses import dataclass


@dataclass(slots=True)
class Totals:
    calls: int = 0
    allocations: int = 0
    deallocations: int = 0
    last_call_peak_bytes: int = 0
    output_pool_hits: int = 0
    kernels_compiled: int = 0
    cache_hits: int = 0


totals = Totals()
# Guards the totals, the memory pools and the linker. Reentrant, because a finaliser may run while it is held.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def count_call(allocations: int, deallocations: int, peak_bytes: int) -> None:
    with lock:
        totals.calls += 1
        totals.allocations += allocations
        totals.deallocations += deallocations
        totals.last_call_peak_bytes = peak_bytes
