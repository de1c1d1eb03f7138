"""This machine's ceilings at the benchmark's thread count: the best trial of the best method."""

import ctypes
import functools
import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.harness import wait_for_idle_threads
from benchmarks.peak_loops import copy_loop, fma_loop, read_loop
from fusewright.llvm.target import host_target

TRIALS = 5
PAGE = 4096
STREAMS = (1, 2, 4, 8)
FMA_STEPS = 4_000_000


class Peaks(NamedTuple):
    """Per second. A copy counts the bytes read and the bytes written."""

    read_bytes: float
    copy_bytes: float
    flops: float

    def transfer_seconds(self, read, written):
        """The least time for this traffic: each byte written pairs with one read, and the rest is read."""
        return 2 * written / self.copy_bytes + max(0, read - written) / self.read_bytes

    def __str__(self):
        return (
            f"read {self.read_bytes / 1e9:.1f} GB/s, copy {self.copy_bytes / 1e9:.1f} GB/s, "
            f"{self.flops / 1e9:.0f} GFLOP/s"
        )


def beyond_cache_bytes():
    """A working set of which the last-level cache can hold little."""
    return min(max(8 * host_target().l3_bytes, 2**28), 2**30)


def _touched_pages(size):
    # NumPy asks for huge pages, which can only raise the ceiling.
    array = np.ones((size + PAGE) // 4, dtype=np.float32)
    start = -array.ctypes.data % PAGE // 4
    return torch.from_numpy(array[start : start + size // 4])


def _seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _seconds_on_threads(loop, sources, destinations, count):
    """From the first thread's start to the last one's end."""
    barrier, cpus = threading.Barrier(len(sources)), itertools.cycle(sorted(os.sched_getaffinity(0)))

    def work(source, destination, cpu):
        # New threads often start on one core, which would halve the ceiling.
        os.sched_setaffinity(0, {cpu})
        barrier.wait()
        start = time.perf_counter()
        loop(source.data_ptr(), destination.data_ptr(), count)
        return start, time.perf_counter()

    with ThreadPoolExecutor(len(sources)) as pool:
        starts, ends = zip(*pool.map(work, sources, destinations, cpus), strict=True)
    return max(ends) - min(starts)


def _methods():
    """Yields the peak that a method bears on, its name, its bytes or flops, and a call that times it."""
    threads, target = torch.get_num_threads(), host_target()
    # An odd number of pages per stream keeps the streams from meeting in the same cache sets.
    share = (2 * beyond_cache_bytes() // (threads * max(STREAMS) * PAGE) | 1) * max(STREAMS) * PAGE
    size = share * threads
    source, destination = _touched_pages(size), _touched_pages(size)

    def on_threads(loop, count=share):
        return lambda: _seconds_on_threads(loop, source.chunk(threads), destination.chunk(threads), count)

    yield "read_bytes", "torch.sum", size, lambda: _seconds(source.sum)
    yield "copy_bytes", "Tensor.copy_", 2 * size, lambda: _seconds(lambda: destination.copy_(source))
    yield "copy_bytes", "memmove", 2 * size, on_threads(lambda src, dst, n: ctypes.memmove(dst, src, n))
    for streams in STREAMS:
        name = f"{streams}-stream loop"
        yield "read_bytes", name, size, on_threads(read_loop(streams, prefetch=False))
        yield "read_bytes", f"{name}, prefetched", size, on_threads(read_loop(streams, prefetch=True))
        yield "copy_bytes", name, 2 * size, on_threads(copy_loop(streams, non_temporal=False))
        yield "copy_bytes", f"{name}, non-temporal", 2 * size, on_threads(copy_loop(streams, True))
    for chains in (target.registers // 2, target.registers - 4):
        flops = 2 * target.lanes(32) * chains * FMA_STEPS * threads
        yield "flops", f"{chains} independent chains", flops, on_threads(fma_loop(chains), FMA_STEPS)


@functools.cache
def rates_by_method(trials):
    methods = list(_methods())
    rates = {peak: {} for peak in Peaks._fields}
    for _ in range(trials):
        for peak, name, work, measure in methods:
            wait_for_idle_threads(nap_seconds=0.005)
            rates[peak][name] = max(rates[peak].get(name, 0), work / measure())
    return rates


def measured_peaks(trials=TRIALS):
    return Peaks(**{peak: max(rates.values()) for peak, rates in rates_by_method(trials).items()})


def share_of_peak_in_turns(call, work, peak, rounds=5):
    """The median, over alternating turns, of a call's rate against the best method for `peak`.

    A shared machine's ceilings move from minute to minute, which a peak measured once cannot follow.
    """
    rates = rates_by_method(TRIALS)[peak]
    best = max(rates, key=rates.get)
    method_work, measure = next(each[2:] for each in _methods() if each[:2] == (peak, best))
    shares = []
    for _ in range(rounds):
        wait_for_idle_threads(nap_seconds=0.005)
        ceiling = method_work / median(measure() for _ in range(3))
        call()
        shares.append(work / median(_seconds(call) for _ in range(3)) / ceiling)
    return median(shares)
