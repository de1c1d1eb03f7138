"""Runs the steps of a parallel region on a team of threads.

A team has a *lane* for each thread. A step's shares lie on consecutive lanes, and a lane runs its shares in order. A
share starts once the steps that it waits for are done, so a thread passes over those in which it has no part:

    lane 0:  | qkv | rope | attention |   | out |        Only attention waits for rope,
    lane 1:  | qkv | cat K    |           | out |        and `out` waits for attention alone.
    lane 2:  | qkv | cat V    |           | out |

A share that is ready but that its owner is late for is taken by another thread, so one thread alone can finish a
region: nothing depends on how the pool or the system schedules them. No thread waits while it holds a share.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum

from fusewright.host.emit.records import Record
from fusewright.host.emit.services import ThreadServices
from fusewright.host.emit.steps import Field, StepTable
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import BOOL, I8, I32, I64, PTR, U32, Value
from fusewright.llvm.target import Target

_SPINS_BETWEEN_LOOKS = 64
_SPINS_BEFORE_YIELDING = 2048
_LINE = 8  # words in a cache line
_NO_FAULT = (1 << 63) - 1


class Team(IntEnum):
    """What the threads of a region share. The records of the lanes follow."""

    TABLE = 0
    CAPTURES = 1
    SCRATCH = 2
    THREADS = 3
    IS_PROFILED = 4
    FAULT = 5  # the first step that failed in the upper half, and its status in the lower


class Lane(IntEnum):
    """One more than the last step whose share was taken, and than the last that was done.

    Other threads watch only DONE, so each has a cache line of its own.
    """

    TAKEN = 0
    DONE = _LINE


class Worker(IntEnum):
    """One thread's own record."""

    TEAM = 0
    ARGUMENTS = 1  # room for those of any step
    UNTAKEN = 2  # all shares of the steps before this one are known to be taken
    OVERDUE = 3  # the step that had a free share at the last look


def team_functions(target: Target, services: ThreadServices) -> list[Function]:
    helpers = [each(target) for each in (_run_share, _is_ready, _take_share, _take_over)]
    return [*helpers, _walk_lanes(target, services), _region(target, services)]


def _load(pointer: Value, order: str = "acquire") -> Value:
    return pointer.builder.instruction(I64, f"load atomic i64, {pointer} {order}, align 8")


def _exchange(pointer: Value, expected: Value, new: Value) -> Value:
    """Stores `new` if the word is still as expected, and tells whether it was."""
    builder = pointer.builder
    pair = builder.instruction(I64, f"cmpxchg {pointer}, {expected}, {new} monotonic monotonic")
    return builder.instruction(BOOL, f"extractvalue {{i64, i1}} {pair.name}, 1")


class _Member:
    """A thread's view of its team, in a function that is given its record."""

    def __init__(self, worker: Value) -> None:
        self.builder = worker.builder
        self.worker = Record(worker)
        self.team = Record(self.worker.address(Worker.TEAM))
        self.table = StepTable(self.team.address(Team.TABLE), Record(self.team.address(Team.CAPTURES)))

    def word(self, lane: Value, field: Lane) -> Value:
        return self.team.place(lane * (2 * _LINE) + (_LINE + field))

    def lanes(self, step: Value) -> tuple[Value, Value]:
        """The first lane of a step, and the one after its last."""
        builder = self.builder
        threads = self.team[Team.THREADS]
        shares = builder.min(self.table.captured(step, Field.SHARES), threads)
        first = builder.variable(self.table.field(step, Field.LANE))
        with builder.when(first.value >= threads):
            first.value = (first.value.to(U32) % threads.to(U32)).to(I64)
        start = builder.min(first.value, threads - shares)
        return start, start + shares

    @contextmanager
    def each_lane_behind(self, step: Value, field: Lane) -> Iterator[Value]:
        """The lanes whose share of a step is not yet taken, or not yet done."""
        with self.builder.loop(*self.lanes(step)) as lane, self.builder.when(_load(self.word(lane, field)) <= step):
            yield lane

    def is_idle(self, lane: Value, taken: Value) -> Value:
        return _load(self.word(lane, Lane.DONE)) >= taken

    def call(self, name: str, *arguments: Value) -> Value:
        return self.builder.call(name, BOOL, self.worker.pointer, *arguments)


def _run_share(target: Target) -> Function:
    """Calls a step's kernel, unless an earlier step has failed."""
    builder = Builder(target, "run_share", [PTR, I64, I64, I64, I64], None)
    worker, step, lane, share, shares = builder.parameters
    member = _Member(worker)
    table = member.table
    fault = member.team.place(Team.FAULT)
    with builder.when(_load(fault, "monotonic") >> 32 < step, rarely=True):
        builder.leave()
    arguments = member.worker.address(Worker.ARGUMENTS)
    table.gather_arguments(step, Record(arguments))
    scratch = member.team.address(Team.SCRATCH).advance(I8, lane * table.captured(step, Field.PITCH))
    status = builder.call(table.captured(step, Field.KERNEL).to(PTR), I32, arguments, scratch, share, shares)
    # The earliest step's fault is kept, with the statuses of all its shares, whichever thread comes first.
    is_noted = builder.variable(status.eq(0))
    with builder.when(~is_noted.value, rarely=True), builder.repeat(lambda: ~is_noted.value):
        known = _load(fault, "monotonic")
        own = step << 32 | status.to(I64)
        is_noted.value = _exchange(
            fault, known, builder.select((known >> 32).eq(step), known | own, builder.min(known, own))
        )
    return builder.finish()


def _is_ready(target: Target) -> Function:
    """Whether all that a step waits for is done."""
    builder = Builder(target, "is_ready", [PTR, I64], BOOL)
    worker, step = builder.parameters
    member = _Member(worker)
    with member.table.each_awaited(step) as awaited, member.each_lane_behind(awaited, Lane.DONE):
        builder.leave(builder.constant(BOOL, False))
    return builder.finish(builder.constant(BOOL, True))


def _take_share(target: Target) -> Function:
    """Runs a lane's share of a step if it can start. Returns whether it is taken, by any thread.

    The lane's earlier shares must all be taken.
    """
    builder = Builder(target, "take_share", [PTR, I64, I64], BOOL)
    worker, step, lane = builder.parameters
    member = _Member(worker)
    taken = _load(member.word(lane, Lane.TAKEN), "monotonic")
    with builder.when(taken > step):
        builder.leave(builder.constant(BOOL, True))
    with (
        builder.when(member.is_idle(lane, taken) & member.call("is_ready", step)),
        builder.when(_exchange(member.word(lane, Lane.TAKEN), taken, step + 1)),
    ):
        first, stop = member.lanes(step)
        builder.call_void("run_share", worker, step, lane, lane - first, stop - first)
        builder.statement(f"store atomic {step + 1}, {member.word(lane, Lane.DONE)} release, align 8")
        builder.leave(builder.constant(BOOL, True))
    return builder.finish(builder.constant(BOOL, False))


def _take_over(target: Target) -> Function:
    """Looks for the first step before `stop` with shares that are not taken. If one was free last time too, runs them.

    One look is not enough, since an owner that is on time leaves its share free for a moment too.
    """
    builder = Builder(target, "take_over", [PTR, I64], None)
    worker, stop = builder.parameters
    member = _Member(worker)
    record = member.worker
    with builder.loop(record[Worker.UNTAKEN], stop) as step:
        is_overdue = record[Worker.OVERDUE].eq(step)
        is_left = builder.variable(builder.constant(BOOL, False))
        record[Worker.OVERDUE] = -1
        with member.each_lane_behind(step, Lane.DONE) as lane:
            taken = _load(member.word(lane, Lane.TAKEN), "monotonic")
            with builder.when(is_overdue):
                is_left.value = is_left.value | ~member.call("take_share", step, lane)
            with builder.when(~is_overdue & (taken <= step)):
                is_left.value = builder.constant(BOOL, True)
                with builder.when(member.is_idle(lane, taken) & member.call("is_ready", step)):
                    record[Worker.OVERDUE] = step
                    builder.leave()
        with builder.when(is_left.value):
            builder.leave()
        record[Worker.UNTAKEN] = step + 1
    return builder.finish()


def _spin_until(member: _Member, services: ThreadServices, is_over: Callable[[], Value], stop: Value) -> None:
    """Emits a wait for something that only steps before `stop` can hold up."""
    builder = member.builder
    spins = builder.variable(builder.integer(0))
    is_waiting = builder.variable(builder.constant(BOOL, True))
    with builder.repeat(lambda: is_waiting.value):
        is_waiting.value = ~is_over()
        with builder.when(is_waiting.value):
            spins.value = spins.value + 1
            with builder.when((spins.value & _SPINS_BETWEEN_LOOKS - 1).eq(0)):
                builder.call_void("take_over", member.worker.pointer, stop)
                with builder.when((spins.value >= _SPINS_BEFORE_YIELDING) & (member.worker[Worker.OVERDUE] < 0)):
                    services.yield_thread(builder)
            if builder.target.is_x86:
                builder.call_void("llvm.x86.sse2.pause")


def _walk_lanes(target: Target, services: ThreadServices) -> Function:
    """What each thread runs. It owns the lanes from `begin` to `end`."""
    builder = Builder(target, "walk_lanes", [I64, I64, PTR], None)
    begin, end, team = builder.parameters
    member = _Member(Record.on_stack(builder, [team, 0, 0, -1]).pointer)
    table = member.table
    member.worker[Worker.ARGUMENTS] = builder.instruction(PTR, f"alloca i64, {table.most_arguments}, align 8")
    is_alone = member.team[Team.THREADS].eq(1)
    is_first = begin.eq(0)
    is_profiled = member.team[Team.IS_PROFILED].ne(0) & is_first

    def is_done(step: Value) -> Value:
        answer = builder.variable(builder.constant(BOOL, True))
        with member.each_lane_behind(step, Lane.DONE):
            answer.value = builder.constant(BOOL, False)
        return answer.value

    with builder.loop(0, table.count) as step, services.profiled(table.captured(step, Field.NAME).to(PTR), is_profiled):
        with builder.when(is_alone):
            builder.call_void("run_share", member.worker.pointer, step, begin, begin, end)
        with builder.when(~is_alone):
            first, stop = member.lanes(step)
            with builder.loop(builder.max(first, begin), builder.min(stop, end)) as lane:
                _spin_until(member, services, lambda: member.call("take_share", step, lane), step)
            with builder.when(is_profiled, rarely=True):
                _spin_until(member, services, lambda: is_done(step), step + 1)
    # A pool may never start a thread that comes too late, so the first sees the region through.
    with builder.when(is_first & ~is_alone):
        _spin_until(member, services, lambda: member.call("is_ready", table.count), table.count)
    return builder.finish()


def _region(target: Target, services: ThreadServices) -> Function:
    """Runs a table of steps on so many threads. Returns its fault, or 0."""
    builder = Builder(target, "region", [PTR, PTR, PTR, I64, I64, I64], I64)
    table, captures, scratch, threads, is_profiled, work = builder.parameters
    team = Record.zeroed(builder, builder.select(threads > 1, threads * (2 * _LINE), 0) + _LINE)
    for field, value in zip(Team, (table, captures, scratch, threads, is_profiled, _NO_FAULT), strict=True):
        team[field] = value
    with services.working(work):
        with builder.when(threads > 1):
            services.parallel_for(threads, builder.function("walk_lanes", None, [I64, I64, PTR]), team.pointer)
        with builder.when(threads.eq(1)):
            builder.call_void("walk_lanes", builder.integer(0), builder.integer(1), team.pointer)
    return builder.finish(builder.select(team[Team.FAULT].eq(_NO_FAULT), 0, team[Team.FAULT]))
