"""The method that every suite shares: check against eager, then time in interleaved rounds."""

import ctypes
import gc
import time
from dataclasses import dataclass, replace
from itertools import repeat
from statistics import median

import torch
from torch.utils._pytree import tree_leaves

DEFAULT_ROUNDS = 7
# Passes reordered float32 sums, and fails a contender that computes in 16 bits.
TOLERANCE = 1e-4
# Quick calls are timed in batches this long, so that reading the clock costs nothing.
BATCH_SECONDS = 5e-4
# A call this long gains nothing measurable from the caches that an earlier call leaves.
SELF_WARMING_SECONDS = 0.05
# A peer's runner-up is timed too, unless it took this many times as long as its best settings.
FINALISTS = 2
FINALISTS_SPREAD = 1.3
SCREENING_SECONDS = 0.7
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Settings:
    only: str = ""
    contenders: list[str] | None = None
    rounds: int | None = None

    def cases(self, names):
        return [name for name in names if self.only in name]

    def entrants(self, names):
        return [name for name in names if self.contenders is None or name in self.contenders]

    def with_rounds(self, rounds):
        """A suite's own default, for calls that are long."""
        return replace(self, rounds=self.rounds or rounds)


def check_outputs(contender, actual, expected):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        torch.testing.assert_close(
            torch.as_tensor(got),
            wanted,
            rtol=TOLERANCE,
            atol=TOLERANCE * wanted.abs().max().item(),
            msg=lambda detail: f"{contender} disagrees with eager: {detail}",
        )


def keep_freed_memory():
    """Makes glibc's malloc a caching allocator. Otherwise each large tensor is unmapped, and the next faults in."""
    libc = ctypes.CDLL("libc.so.6")
    if not (libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1)):
        raise RuntimeError("glibc refuses to keep freed memory, so the peers would be timed on page faults")


def wait_for_idle_threads(limit_seconds=2.0, nap_seconds=0.02):
    """Sleeps until this process uses no CPU: thread pools spin for a while after their last job."""
    deadline = time.perf_counter() + limit_seconds
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(nap_seconds)
        if time.process_time() - used < 0.1 * nap_seconds:
            return


def _seconds_per_call(call, count):
    start = time.perf_counter()
    for _ in repeat(None, count):
        call()
    return (time.perf_counter() - start) / count


def _median_over(seconds, call, batch):
    deadline = time.perf_counter() + seconds
    samples = [_seconds_per_call(call, batch)]
    while time.perf_counter() + samples[-1] * batch < deadline:
        samples.append(_seconds_per_call(call, batch))
    return median(samples)


def _take_turn(call, estimate, seconds, separate_pools):
    batch = max(1, int(BATCH_SECONDS / estimate))
    if separate_pools:
        wait_for_idle_threads()
    if separate_pools or estimate < SELF_WARMING_SECONDS:
        _median_over(0.25 * seconds, call, batch)
    return _median_over(0.75 * seconds, call, batch)


def race(calls, expected, settings, seconds, separate_pools=False):
    """Checks what each of `calls` returns, and then has them take turns."""
    with torch.compiler.set_stance("fail_on_recompile"):
        for name, call in calls.items():
            check_outputs(name, call(), expected)
    return take_turns(calls, settings, seconds, separate_pools)


def take_turns(calls, settings, seconds, separate_pools=False):
    """Median seconds per call of each of `calls`, a dict of callables that take no arguments.

    The timing lasts about `seconds`. With `separate_pools`, each turn starts with every thread pool asleep
    and wakes only its own, so that all keep their default spinning and none pays for another's.
    """
    names, rounds = list(calls), settings.rounds or DEFAULT_ROUNDS
    turns = {name: [] for name in names}
    gc.collect()
    gc.disable()
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            estimates = {name: _median_over(0.005, calls[name], 1) for name in names}
            turn_seconds = seconds / (rounds * max(1, len(names)))
            for number in range(rounds):
                # Rotating the order keeps a periodic disturbance from always hitting one contender.
                first = number % max(1, len(names))
                for name in names[first:] + names[:first]:
                    estimates[name] = _take_turn(calls[name], estimates[name], turn_seconds, separate_pools)
                    turns[name].append(estimates[name])
    finally:
        gc.enable()
    return {name: median(times) for name, times in turns.items()}


def finalists(calls, *, warms=False):
    """The fastest few of one peer's settings, which are too many for all to take turns. `warms` first calls each."""
    if warms:
        for call in calls.values():
            call()
    if len(calls) < 2:
        return calls
    times = {name: _median_over(SCREENING_SECONDS, call, 1) for name, call in calls.items()}
    fastest = sorted(calls, key=times.get)[:FINALISTS]
    return {name: calls[name] for name in fastest if times[name] <= FINALISTS_SPREAD * times[fastest[0]]}


def speedup(times, ours, peers):
    """How many times faster `ours` is than the fastest of `peers`; None unless both sides ran."""
    rivals = [times[peer] for peer in peers if peer in times]
    return min(rivals) / times[ours] if rivals and ours in times else None
