"""Threads that share one loaded model. Each line of input is the length of a burst of calls, in seconds."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.probes.process import send
from benchmarks.probes.server import import_runtime


def _calls_per_second(call, seconds):
    call()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        call()
        count += 1
    return count / elapsed


def main(server, callers):
    call = import_runtime(*server)()
    call()
    send("ready")
    with ThreadPoolExecutor(callers) as pool:
        for line in sys.stdin:
            send(sum(pool.map(_calls_per_second, [call] * callers, [float(line)] * callers)))


if __name__ == "__main__":
    main(sys.argv[1:-1], int(sys.argv[-1]))
