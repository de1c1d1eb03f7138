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
from fusewright.host.emit.reading_ahead import emit_touch, most_bytes_ahead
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
    # For each share.
    seconds: np.ndarray
    bytes_ahead: np.ndarray  # of its weights, that may be read while it waits
    seconds_ahead: np.ndarray  # for reading all those
    seconds_after: np.ndarray  # for the share itself, once they are read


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
    left = most_bytes_ahead(host_target())
    for span in spans:
        span[1] = min(span[1], span[0] + left)
        left -= span[1] - span[0]
    return spans


def _shares_of(program, call, passed, room, thread_count):
    """A call's regions, as yet without times, and each share's run and spans in order.

    `passed` has each launch's kernel, its pitch of scratch, and its arguments for each sign of a run.
    """
    scratch = Scratch(program)
    passed = iter(passed)
    regions, runs, spans = [], [], []
    for region in in_regions(program.instructions):
        if not isinstance(region, ParallelRegion) or not region.launches:
            continue
        team = min(max(call.size(each.kernel.threads) for each in region.launches), thread_count)
        regions.append(TimedRegion(team, []))
        steps, captures = steps_of(region.launches, {}, scratch)
        for step, (launch, sign) in zip(steps, runs_of(region.launches), strict=True):
            if sign <= 0:
                kernel, pitch, arguments = next(passed)
            addresses = dict(zip(step.arguments, arguments[sign], strict=False))
            listed = [(addresses[at], addresses[at] + captures[at].nbytes) for at in step.spans[::2]]
            most = call.size(captures[step.shares].among(team))
            count = min(most, team)
            # A share prefetches the start of the next, which on another core would not help. So the last runs first.
            for share in reversed(range(count)):
                # Where it can, each share uses the scratch that this one core has in its cache.
                runs.append((kernel, arguments[sign].buffer_info()[0], room + share * pitch * abs(sign), share, count))
                spans.append(_spans_of(runs[-1], None if step.lists_spans else listed))
            times = np.zeros((4, count))
            regions[-1].steps.append(TimedStep(launch.kernel.name, step.lane, most, step.awaited, *times))
    return regions, runs, spans


def _time_launches(program, call, passed, thread_count):
    """How long the launches of a call that is still open take on one thread, and its regions for more."""
    scratch = torch.zeros(thread_count * max(pitch for _, pitch, _ in passed) + CACHE_LINE, dtype=torch.uint8)
    _, whole, _ = _shares_of(program, call, passed, scratch.data_ptr(), 1)
    regions, runs, spans = _shares_of(program, call, passed, scratch.data_ptr(), thread_count)
    readings = [(_library()["reading"], each.ctypes.data, 0, len(each), 0) for each in spans]
    pairs = [each for pair in zip(readings, runs, strict=True) for each in pair]
    alone, unread, in_pairs = _seconds_of(whole, runs, pairs)
    done = 0
    for step in (step for region in regions for step in region.steps):
        own = done + np.arange(len(step.seconds))[::-1]
        done += len(own)
        _note_times(step, [spans[at] for at in own], unread[own], in_pairs[2 * own], in_pairs[2 * own + 1])
    return alone.sum(), regions


def _note_times(step, spans, unread, ahead, after):
    step.seconds[:] = unread
    step.bytes_ahead[:] = [np.diff(each).sum() for each in spans]
    if not step.bytes_ahead.any():
        return
    step.seconds_ahead[:] = ahead
    step.seconds_after[:] = after
    # Of shares that read the same weights only the first found them far away here. On cores of their own all would.
    starts, stops = np.sort(np.concatenate(spans), axis=0).T
    if (starts[1:] < stops[:-1]).any():
        step.seconds_ahead[:] = step.bytes_ahead * (ahead / step.bytes_ahead.clip(1)).max()
        step.seconds[:] = np.maximum(unread, after + (unread - after).max() * step.bytes_ahead / step.bytes_ahead.max())


def timed_call(executable, arguments, state, thread_count):
    """A call's results in the shares of so many threads, its time on one, and its regions.

    It is run many times, so it must leave its arguments as it needs them.
    """
    program = executable.plan.host
    last = [each for each in program.instructions if isinstance(each, Launch)][-1]
    launch = threads.launch
    passed, timed = [], []

    def note(kernel, words, scratch, pitch, *others):
        passed.append((kernel, pitch, {sign: array("q", [*words, sign * pitch]) for sign in (-1, 0, 1)}))
        return launch(kernel, words, scratch, pitch, *others)

    def watch(instruction, run, call):
        if not isinstance(instruction, Deallocate):  # the addresses must stay good
            run()
        if instruction is last:
            timed.extend(_time_launches(program, call, passed, thread_count))

    with mock.patch.object(threads, "launch", note):
        return executable.interpret(arguments, state, 1, watch), *timed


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
