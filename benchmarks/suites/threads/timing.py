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
from fusewright.host.emit.reading_ahead import emit_touch, most_bytes_of_a_step
from fusewright.host.emit.records import Record
from fusewright.host.emit.steps import Step, table_bytes
from fusewright.host.ir import Deallocate, Launch
from fusewright.host.scratch import Scratch
from fusewright.ir.handle import MOST_SPANS
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import CACHE_LINE, Builder, module_text
from fusewright.llvm.link import Library
from fusewright.llvm.ssa import I8, I32, I64, PTR
from fusewright.llvm.target import host_target
from fusewright.runtime import threads

ROUNDS = 9
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_CHAIN = 1000
_TRIES = 200
_WORDS_OF_A_SHARE = 6  # the kernel, its four parameters, and the time at which it ended


class TimedStep(NamedTuple):
    name: str
    lane: int
    most_shares: int
    awaited: list[int]
    # In seconds, for each share.
    seconds: np.ndarray
    reading_ahead: np.ndarray  # its weights
    after_that: np.ndarray  # the share itself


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


def _emit_reading():
    """Reads ahead as a waiting thread does. It takes the spans for arguments, and their count for a share."""
    builder = Builder(host_target(), "reading", KERNEL_PARAMETERS, I32)
    spans, _, count, _ = builder.parameters
    with builder.loop(0, 2 * count, 2) as at:
        emit_touch(Record(spans)[at], Record(spans)[at + 1])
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
    functions = [_emit_replay(), _emit_nothing(), _emit_reading(), _emit_exchange()]
    return Library([object_code(module_text(functions), host_target())], [each.name for each in functions])


def _seconds_of(*sequences):
    """For each sequence of `(kernel, arguments, scratch, share, shares)`, how long each of those runs takes in it."""
    nothing = (_library()["nothing"], 0, 0, 0, 1)
    replay = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(_library()["replay"])
    tables = [np.array([(*run, 0) for run in (nothing, *each)], np.int64) for each in ([nothing] * _CHAIN, *sequences)]
    rounds = [[] for _ in tables]
    for _ in range(ROUNDS):
        for table, times in zip(tables, rounds, strict=True):
            replay(table.ctypes.data, len(table), ctypes.CDLL(None).clock_gettime)
            times.append(np.diff(table[:, -1]) / 1e9)
    reading_the_clock = np.mean(rounds[0], axis=1).min()
    return [np.maximum(np.median(each, axis=0) - reading_the_clock, 0) for each in rounds[1:]]


def _spans_of(run, listed):
    """What a share would have read ahead. The host has `listed` that, or else the kernel is asked."""
    kernel, arguments, _, share, count = run
    spans = np.zeros((MOST_SPANS, 2), np.int64)
    if listed is None:
        spans = spans[: _KERNEL(kernel)(arguments, spans.ctypes.data, share, -count)]
    else:
        spans = np.array(listed, np.int64).reshape(-1, 2)
    left = most_bytes_of_a_step(host_target())
    for span in spans:
        span[1] = min(span[1], span[0] + left)
        left -= span[1] - span[0]
    return spans


def _time_launches(program, call, passed, thread_count):
    """Times the launches of a call that is still open. `passed` has each one's kernel, words and pitch of scratch."""
    scratch = Scratch(program)
    room = torch.zeros(thread_count * max(pitch for *_, pitch in passed) + CACHE_LINE, dtype=torch.uint8)
    passed = iter(passed)
    regions, runs, spans, kept = [], [], [], []
    for region in in_regions(program.instructions):
        if not isinstance(region, ParallelRegion) or not region.launches:
            continue
        team = min(max(call.size(each.kernel.threads) for each in region.launches), thread_count)
        regions.append(TimedRegion(team, []))
        steps, captures = steps_of(region.launches, {}, scratch)
        for step, (launch, sign) in zip(steps, runs_of(region.launches), strict=True):
            if sign <= 0:
                kernel, words, pitch = next(passed)
            kept.append(array("q", [*words, sign * pitch]))
            addresses = dict(zip(step.arguments, words, strict=False))
            listed = [(addresses[at], addresses[at] + captures[at].nbytes) for at in step.spans[::2]]
            most = call.size(captures[step.shares].among(team))
            count = min(most, team)
            # A share prefetches the start of the next, which on another core would not help. So the last runs first.
            for share in reversed(range(count)):
                # Where it can, each share uses the scratch that this one core has in its cache.
                own = room.data_ptr() + share * pitch * abs(sign)
                runs.append((kernel, kept[-1].buffer_info()[0], own, share, count))
                spans.append(_spans_of(runs[-1], None if step.lists_spans else listed))
            regions[-1].steps.append(
                TimedStep(launch.kernel.name, step.lane, most, step.awaited, *np.zeros((3, count)))
            )
    readings = [(_library()["reading"], each.ctypes.data, 0, len(each), 0) for each in spans]
    alone, in_pairs = _seconds_of(runs, [each for pair in zip(readings, runs, strict=True) for each in pair])
    times = zip(alone, in_pairs[::2], in_pairs[1::2], spans, strict=True)
    for step in (step for region in regions for step in region.steps):
        for share in reversed(range(len(step.seconds))):
            seconds, reading, after_that, own = next(times)
            step.seconds[share] = seconds
            step.reading_ahead[share], step.after_that[share] = (reading, after_that) if len(own) else (0, seconds)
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
