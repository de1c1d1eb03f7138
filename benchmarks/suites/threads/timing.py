"""Times each share of a call on one core, and what the runtime's own waits cost on two. No Python runs in between."""

import ctypes
import functools
import time
from array import array
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from fusewright.cpu.loops.emit import KERNEL_PARAMETERS
from fusewright.host.emit.parallel import ParallelRegion, in_regions, runs_of, steps_of
from fusewright.host.emit.records import Record
from fusewright.host.emit.steps import Step, table_bytes
from fusewright.host.ir import Deallocate, Launch
from fusewright.host.scratch import Scratch
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import CACHE_LINE, Builder, module_text
from fusewright.llvm.link import Library
from fusewright.llvm.ssa import I8, I32, I64, PTR
from fusewright.llvm.target import host_target
from fusewright.runtime import threads

ROUNDS = 9
_CHAIN = 1000
_TRIES = 200
_WORDS_OF_A_SHARE = 6  # the kernel, its four parameters, and the time at which it ended


class TimedStep(NamedTuple):
    name: str
    lane: int
    awaited: list[int]
    seconds: np.ndarray  # of each share


class TimedRegion(NamedTuple):
    threads: int
    steps: list[TimedStep]


class Overheads(NamedTuple):
    """In seconds."""

    share: float  # taking one, and passing it its arguments
    hand_over: float  # from the end of a share until another thread has seen that, and fetched what it wrote
    region: float  # starting and joining a team


def _emit_replay():
    builder = Builder(host_target(), "replay", [PTR, I64, PTR], None)
    shares, count, clock = builder.parameters
    now = Record(builder.stack(I64, 2))
    with builder.loop(0, count) as number:
        share = Record(shares.advance(I64, number * _WORDS_OF_A_SHARE))
        builder.call(share.address(0), I32, share.address(1), share.address(2), share[3], share[4])
        builder.call(clock, I32, builder.constant(I32, time.CLOCK_MONOTONIC), now.pointer)
        share[5] = now[0] * 10**9 + now[1]
    return builder.finish()


def _emit_nothing():
    builder = Builder(host_target(), "nothing", KERNEL_PARAMETERS, I32)
    return builder.finish(builder.constant(I32, 0))


def _emit_exchange():
    """Each of two shares reads the other's line of one buffer, and writes its own of another."""
    builder = Builder(host_target(), "exchange", KERNEL_PARAMETERS, I32)
    arguments, _, share, _ = builder.parameters
    source, result = (Record(arguments).address(at) for at in (0, 1))
    word = builder.load(I64, source.advance(I8, (1 - share) * 2 * CACHE_LINE))
    builder.store(word + 1, result.advance(I8, share * 2 * CACHE_LINE))
    return builder.finish(builder.constant(I32, 0))


@functools.cache
def _library():
    functions = [_emit_replay(), _emit_nothing(), _emit_exchange()]
    return Library([object_code(module_text(functions), host_target())], [each.name for each in functions])


def _seconds_of(shares):
    """Runs each `(kernel, arguments, scratch, share, shares)` in turn. The times include reading the clock."""
    records = np.array([(*each, 0) for each in [(_library()["nothing"], 0, 0, 0, 1), *shares]], np.int64)
    replay = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(_library()["replay"])
    rounds = []
    for _ in range(ROUNDS):
        replay(records.ctypes.data, len(records), ctypes.CDLL(None).clock_gettime)
        rounds.append(np.diff(records[:, -1]) / 1e9)
    return np.array(rounds)


def _time_launches(program, call, passed, thread_count):
    """Times the launches of a call that is still open. `passed` has each one's kernel, words and pitch of scratch."""
    scratch = Scratch(program)
    room = torch.zeros(thread_count * max(pitch for *_, pitch in passed) + CACHE_LINE, dtype=torch.uint8)
    passed = iter(passed)
    regions, shares, kept = [], [], []
    for region in in_regions(program.instructions):
        if not isinstance(region, ParallelRegion) or not region.launches:
            continue
        team = min(max(call.size(each.kernel.threads) for each in region.launches), thread_count)
        regions.append(TimedRegion(team, []))
        steps, _ = steps_of(region.launches, {}, scratch)
        for step, (launch, sign) in zip(steps, runs_of(region.launches), strict=True):
            if sign <= 0:
                kernel, words, pitch = next(passed)
            kept.append(array("q", [*words, sign * pitch]))
            count = min(call.size(launch.kernel.shares), team)
            # A share prefetches the start of the next, which on another core would not help. So the last runs first.
            for share in reversed(range(count)):
                # Where it can, each share uses the scratch that this one core has in its cache.
                own = room.data_ptr() + share * pitch * abs(sign)
                shares.append((kernel, kept[-1].buffer_info()[0], own, share, count))
            regions[-1].steps.append(TimedStep(launch.kernel.name, step.lane, step.awaited, np.zeros(count)))
    clock = _seconds_of([(_library()["nothing"], 0, 0, 0, 1)] * _CHAIN).mean(1).min()
    times = iter(np.median(_seconds_of(shares), axis=0) - clock)
    for step in (step for region in regions for step in region.steps):
        step.seconds[::-1] = [max(next(times), 0) for _ in step.seconds]
    return regions


def timed_call(executable, arguments, state, thread_count):
    """The results of a call in the shares of so many threads, and its regions. It must be one that can be repeated."""
    program = executable.plan.host
    last = [each for each in program.instructions if isinstance(each, Launch)][-1]
    launch = threads.launch
    passed, regions = [], []

    def note(kernel, words, scratch, pitch, *others):
        passed.append((kernel, words, pitch))
        return launch(kernel, words, scratch, pitch, *others)

    def watch(instruction, run, call):
        if not isinstance(instruction, Deallocate):  # the addresses must stay good
            run()
        if instruction is last:
            regions.extend(_time_launches(program, call, passed, thread_count))

    with mock.patch.object(threads, "launch", note):
        return executable.interpret(arguments, state, 1, watch), regions


def overheads():
    """Measured on two real threads, by chains of steps that do next to nothing."""
    lines = torch.zeros(2, 4 * CACHE_LINE, dtype=torch.uint8)
    launcher = threads.launcher()

    def seconds(length, shares):
        captures = array("q", [_library()["exchange"], shares, 0, *(each.data_ptr() for each in lines)]).tobytes()
        steps = [Step(0, 0, 1, 2, 0, (3 + at % 2, 4 - at % 2), [at - 1][:at]) for at in range(length)]
        table = table_bytes(steps)
        times = []
        for _ in range(_TRIES):
            start = time.perf_counter()
            launcher.region(table, captures, None, 2, False, 0)
            times.append(time.perf_counter() - start)
        return np.median(times)

    region = seconds(1, 2)
    share = (seconds(_CHAIN, 1) - region) / _CHAIN
    return Overheads(share, (seconds(_CHAIN, 2) - region) / _CHAIN - share, region)
