"""Time to load a saved model and answer once, and the peak memory of serving it."""

import sys
import time

from benchmarks.probes.process import send
from benchmarks.probes.server import import_runtime, peak_resident_bytes, resident_bytes

CALLS_TO_SETTLE = 20


def main(*server):
    load = import_runtime(*server)
    imports = resident_bytes()
    start = time.perf_counter()
    call = load()
    call()
    seconds = time.perf_counter() - start
    for _ in range(CALLS_TO_SETTLE):
        call()
    peak = peak_resident_bytes()
    send({"seconds": seconds, "peak": peak, "above_imports": peak - imports})


if __name__ == "__main__":
    main(*sys.argv[1:])
