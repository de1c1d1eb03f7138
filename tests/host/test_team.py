"""The team's own code, on random tables of steps and on pools that are as unhelpful as a pool may be."""

import ctypes
import functools
import random
import threading
import time
from array import array

import numpy as np
import pytest

from fusewright.cpu.loops.emit import KERNEL_PARAMETERS
from fusewright.host.emit.records import Record
from fusewright.host.emit.services import ThreadServices
from fusewright.host.emit.steps import Step, table_bytes
from fusewright.host.emit.team import team_functions
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import Builder, module_text
from fusewright.llvm.link import Library
from fusewright.llvm.ssa import I32, I64
from fusewright.llvm.target import host_target

BODY = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
POOL = ctypes.CFUNCTYPE(None, ctypes.c_int64, BODY, ctypes.c_void_p)
REGION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, *[ctypes.c_int64] * 3)
RUNS, START, END, LANE, SHARES, STATUS, DELAY = range(7)
FIELDS = 8
MOST_THREADS = 24


class PythonPool(ThreadServices):
    def parallel_for(self, count, body, context):
        count.builder.call_void("pool", count, body, context)

    def yield_thread(self, builder):
        builder.call("sched_yield", I32)


def probe():
    """A kernel that notes when and where each share ran. Its arguments are a clock, and its step's part of the log."""
    builder = Builder(host_target(), "probe", KERNEL_PARAMETERS, I32)
    arguments, scratch, share, shares = builder.parameters
    clock = Record(arguments).address(0)
    log = Record(Record(arguments).address(1).advance(I64, share * FIELDS))

    def count(place):
        return builder.instruction(I64, f"atomicrmw add {place}, i64 1 seq_cst")

    log[START] = count(clock)
    count(log.place(RUNS))
    log[LANE] = scratch.to(I64)
    log[SHARES] = shares
    with builder.loop(0, log[DELAY]):
        builder.instruction(I64, f"load volatile i64, {log.pointer}")
    with builder.when((log[DELAY] % 16).eq(1)):
        builder.call("sched_yield", I32)
    log[END] = count(clock)
    return builder.finish(log[STATUS].to(I32))


def in_threads(body, context, ranges, delay=0):
    def run(begin, end):
        time.sleep(delay * random.random())
        body(begin, end, context)

    threads = [threading.Thread(target=run, args=each) for each in ranges]
    for each in threads:
        each.start()
    for each in threads:
        each.join()


def one_after_another(body, context, lanes):
    for lane in lanes:
        body(lane, lane + 1, context)


POOLS = {
    "all at once": lambda n, *job: in_threads(*job, [(at, at + 1) for at in range(n)]),
    "late": lambda n, *job: in_threads(*job, [(at, at + 1) for at in reversed(range(n))], delay=1e-3),
    "half never start": lambda n, *job: in_threads(*job, [(at, at + 1) for at in range(0, n, 2)]),
    "three lanes each": lambda n, *job: in_threads(*job, [(at, min(at + 3, n)) for at in range(0, n, 3)]),
    "only the first": lambda n, *job: one_after_another(*job, [0]),
    "the last first": lambda n, *job: one_after_another(*job, reversed(range(n))),
}
chosen_pool = []


@POOL
def pool(*arguments):
    chosen_pool[-1](*arguments)


@functools.cache
def library():
    text = module_text([probe(), *team_functions(host_target(), PythonPool())])
    imports = {"pool": pool, "sched_yield": ctypes.CDLL(None).sched_yield}
    addresses = {name: ctypes.cast(each, ctypes.c_void_p).value for name, each in imports.items()}
    return Library([object_code(text, host_target())], ["probe", "region"], addresses)


def run_random_region(rng, threads, failing=0):
    """Gives its steps, the most shares of each, the log and the fault."""
    count = rng.randint(1, 60)
    log = np.zeros((count, MOST_THREADS, FIELDS), np.int64)
    log[..., DELAY] = np.random.default_rng(rng.getrandbits(32)).integers(0, 3000, log.shape[:2])
    for _ in range(failing):
        log[rng.randrange(count), :3, STATUS] = [rng.choice([1, 2]), rng.randrange(3), rng.randrange(3)]
    clock = np.zeros(1, np.int64)
    # With no scratch and a pitch of one byte, a share's scratch is the number of its lane.
    captures = [library()["probe"], 1, clock.ctypes.data]
    steps, most = [], []
    for number in range(count):
        awaited = [each for each in range(max(number - 6, 0), number) if rng.random() < 0.35]
        most.append(rng.choice([1, 1, 2, 5, 9, 1000]))
        at = len(captures)
        captures += [most[-1], log[number].ctypes.data, log[number].nbytes]
        steps.append(Step(0, 0, at, 1, rng.randrange(100), (2, at + 1), awaited, spans=(at + 1, at + 2)))
    fault = REGION(library()["region"])(table_bytes(steps), array("q", captures).tobytes(), None, threads, 0, 0)
    return steps, [min(each, threads) for each in most], log, fault


@pytest.fixture(params=POOLS)
def rng(request):
    chosen_pool.append(POOLS[request.param])
    yield random.Random(request.param)
    chosen_pool.pop()


def test_each_share_runs_once_after_what_it_waits_for_and_alone_on_its_lane(rng):
    for threads in (1, 2, 2, 3, 3, 5, 8, 16, MOST_THREADS):
        steps, shares, log, fault = run_random_region(rng, threads)
        assert fault == 0
        free_from = [0] * threads
        for step, count, own in zip(steps, shares, log, strict=True):
            assert own[:, RUNS].tolist() == [1] * count + [0] * (MOST_THREADS - count)
            assert (own[:count, SHARES] == count).all() and len(set(own[:count, LANE])) == count
            assert all(log[each, :, END].max() < own[:count, START].min() for each in step.awaited)
            for share in own[:count]:
                assert share[START] >= free_from[share[LANE]]
                free_from[share[LANE]] = share[END]


def test_the_earliest_fault_is_reported_and_nothing_that_waits_for_it_runs(rng):
    for threads in (1, 2, 3, 7, 16):
        steps, shares, log, fault = run_random_region(rng, threads, failing=4)
        statuses = [np.bitwise_or.reduce(own[:count, STATUS]) for own, count in zip(log, shares, strict=True)]
        first = next(number for number, status in enumerate(statuses) if status)
        assert fault == first << 32 | statuses[first]
        spoilt = {first}
        for number, step in enumerate(steps):
            if not spoilt.isdisjoint(step.awaited):
                spoilt.add(number)
                assert not log[number, :, RUNS].any()


def test_a_step_that_waits_for_nothing_overtakes_a_slow_one():
    """The slow one ends only once the other has run, or after far longer than that could take."""
    overtaken, seen = threading.Event(), []
    kernel = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 4)
    slow = kernel(lambda *_: seen.append(overtaken.wait(20)) or 0)
    quick = kernel(lambda *_: overtaken.set() or 0)
    captures = array("q", [*(ctypes.cast(each, ctypes.c_void_p).value for each in (slow, quick)), 1]).tobytes()
    table = table_bytes([Step(0, 0, 2, 2, 0, (), ()), Step(1, 0, 2, 2, 1, (), ())])
    chosen_pool.append(POOLS["all at once"])
    assert REGION(library()["region"])(table, captures, None, 2, 0, 0) == 0
    assert seen == [True]
