"""Runs the steps of a parallel region on a team of threads.

A team has a *lane* for each thread. A step's shares lie on consecutive lanes, and a lane runs its shares in order. A
share starts once the steps that it waits for are done, so a thread passes over those in which it has no part:

    lane 0:  | qkv | rope | attention |   | out |        Only attention waits for rope,
    lane 1:  | qkv | cat K    |           | out |        and `out` waits for attention alone.
    lane 2:  | qkv | cat V    |           | out |

A share that is ready but that its owner is late for is taken by another thread, so one thread alone can finish a
region: nothing depends on how the pool or the system schedules them. No thread waits while it holds a share.
"""

from collections.abc import Callable

from fusewright.host.emit.member import LINE, Lane, Member, Team, Worker, atomic_load
from fusewright.host.emit.reading_ahead import STEPS_AHEAD, read_ahead
from fusewright.host.emit.records import Record
from fusewright.host.emit.services import ThreadServices
from fusewright.host.emit.steps import Field, StepTable
from fusewright.ir.handle import MOST_SPANS
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import BOOL, I8, I64, PTR, Value
from fusewright.llvm.target import Target

_SPINS_BETWEEN_LOOKS = 64
_SPINS_BEFORE_YIELDING = 2048
_NO_FAULT = (1 << 63) - 1


def team_functions(target: Target, services: ThreadServices) -> list[Function]:
    helpers = [each(target) for each in (_run_share, _is_ready, _take_share, _take_over, read_ahead)]
    return [*helpers, _walk_lanes(target, services), _region(target, services)]


def _exchange(pointer: Value, expected: Value, new: Value) -> Value:
    """Stores `new` if the word is still as expected, and tells whether it was."""
    builder = pointer.builder
    pair = builder.instruction(I64, f"cmpxchg {pointer}, {expected}, {new} monotonic monotonic")
    return builder.instruction(BOOL, f"extractvalue {{i64, i1}} {pair.name}, 1")


def _is_idle(member: Member, lane: Value, taken: Value) -> Value:
    return atomic_load(member.word(lane, Lane.DONE)) >= taken


def _run_share(target: Target) -> Function:
    """Calls a step's kernel, unless an earlier step has failed."""
    builder = Builder(target, "run_share", [PTR, I64, I64, I64, I64], None)
    worker, step, lane, share, shares = builder.parameters
    member = Member(worker)
    fault = member.team.place(Team.FAULT)
    with builder.when(atomic_load(fault, "monotonic") >> 32 < step, rarely=True):
        builder.leave()
    scratch = member.team.address(Team.SCRATCH).advance(I8, lane * member.table.captured(step, Field.PITCH))
    status = member.call_kernel(step, scratch, share, shares)
    # The earliest step's fault is kept, with the statuses of all its shares, whichever thread comes first.
    is_noted = builder.variable(status.eq(0))
    with builder.when(~is_noted.value, rarely=True), builder.repeat(lambda: ~is_noted.value):
        known = atomic_load(fault, "monotonic")
        own = step << 32 | status.to(I64)
        is_noted.value = _exchange(
            fault, known, builder.select((known >> 32).eq(step), known | own, builder.min(known, own))
        )
    return builder.finish()


def _is_ready(target: Target) -> Function:
    """Whether all that a step waits for is done."""
    builder = Builder(target, "is_ready", [PTR, I64], BOOL)
    worker, step = builder.parameters
    member = Member(worker)
    with member.table.each_awaited(step) as awaited, member.each_unfinished_lane(awaited):
        builder.leave(builder.constant(BOOL, False))
    return builder.finish(builder.constant(BOOL, True))


def _take_share(target: Target) -> Function:
    """Runs a lane's share of a step if it can start. Returns whether it is taken, by any thread.

    The lane's earlier shares must all be taken.
    """
    builder = Builder(target, "take_share", [PTR, I64, I64], BOOL)
    worker, step, lane = builder.parameters
    member = Member(worker)
    taken = atomic_load(member.word(lane, Lane.TAKEN), "monotonic")
    with builder.when(taken > step):
        builder.leave(builder.constant(BOOL, True))
    with (
        builder.when(_is_idle(member, lane, taken) & member.call("is_ready", step)),
        builder.when(_exchange(member.word(lane, Lane.TAKEN), taken, step + 1)),
    ):
        builder.call_void("run_share", worker, step, lane, *member.share_of(step, lane))
        builder.statement(f"store atomic {step + 1}, {member.word(lane, Lane.DONE)} release, align 8")
        builder.leave(builder.constant(BOOL, True))
    return builder.finish(builder.constant(BOOL, False))


def _take_over(target: Target) -> Function:
    """Looks for the first step before `stop` with shares that are not taken. If one was free last time too, runs them.

    One look is not enough, since an owner that is on time leaves its share free for a moment too.
    """
    builder = Builder(target, "take_over", [PTR, I64], None)
    worker, stop = builder.parameters
    member = Member(worker)
    record = member.worker
    with builder.loop(record[Worker.UNTAKEN], stop) as step:
        is_overdue = record[Worker.OVERDUE].eq(step)
        is_left = builder.variable(builder.constant(BOOL, False))
        record[Worker.OVERDUE] = -1
        with member.each_unfinished_lane(step) as lane:
            taken = atomic_load(member.word(lane, Lane.TAKEN), "monotonic")
            with builder.when(is_overdue):
                is_left.value = is_left.value | ~member.call("take_share", step, lane)
            with builder.when(~is_overdue & (taken <= step)):
                is_left.value = builder.constant(BOOL, True)
                with builder.when(_is_idle(member, lane, taken) & member.call("is_ready", step)):
                    record[Worker.OVERDUE] = step
                    builder.leave()
        with builder.when(is_left.value):
            builder.leave()
        record[Worker.UNTAKEN] = step + 1
    return builder.finish()


def _spin_until(
    member: Member, services: ThreadServices, is_over: Callable[[], Value], stop: Value, lane: Value
) -> None:
    """Emits a lane's wait for something that only steps before `stop` can hold up."""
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
            with builder.when(~member.call("read_ahead", stop, lane)):
                if builder.target.is_x86:
                    builder.call_void("llvm.x86.sse2.pause")


def _walk_lanes(target: Target, services: ThreadServices) -> Function:
    """What each thread runs. It owns the lanes from `begin` to `end`."""
    builder = Builder(target, "walk_lanes", [I64, I64, PTR], None)
    begin, end, team = builder.parameters
    initial: dict[Worker, Value | int] = {
        Worker.TEAM: team,
        Worker.OVERDUE: -1,
        Worker.SPANS: builder.stack(PTR, 2 * MOST_SPANS),
        Worker.MARKS: builder.stack(I64, STEPS_AHEAD),
    }
    member = Member(Record.on_stack(builder, [initial.get(field, 0) for field in Worker]).pointer)
    table = member.table
    member.worker[Worker.ARGUMENTS] = table.room_for_arguments()
    is_first = begin.eq(0)
    is_profiled = member.team[Team.IS_PROFILED].ne(0) & is_first

    def is_done(step: Value) -> Value:
        answer = builder.variable(builder.constant(BOOL, True))
        with member.each_unfinished_lane(step):
            answer.value = builder.constant(BOOL, False)
        return answer.value

    with builder.loop(0, table.count) as step, services.profiled(table.captured(step, Field.NAME).to(PTR), is_profiled):
        with builder.loop(begin, end) as lane:
            share, shares = member.share_of(step, lane)
            with builder.when(share < shares):
                _spin_until(member, services, lambda: member.call("take_share", step, lane), step, lane)
        with builder.when(is_profiled, rarely=True):
            _spin_until(member, services, lambda: is_done(step), step + 1, begin)
    # A pool may never start a thread that comes too late, so the first sees the region through.
    with builder.when(is_first):
        _spin_until(member, services, lambda: member.call("is_ready", table.count), table.count, begin)
    return builder.finish()


def _run_alone(table: StepTable, scratch: Value, is_profiled: Value, services: ThreadServices) -> Value:
    """Emits the steps one after another, with none of a team's cost. Gives the fault."""
    builder = scratch.builder
    arguments = table.room_for_arguments()
    fault = builder.variable(builder.integer(0))
    following = builder.variable(builder.integer(0))
    with builder.repeat(lambda: (following.value < table.count) & fault.value.eq(0)):
        step = following.value
        with services.profiled(table.captured(step, Field.NAME).to(PTR), is_profiled):
            status = table.call_kernel(step, arguments, scratch, builder.integer(0), builder.integer(1))
        with builder.when(status.ne(0), rarely=True):
            fault.value = step << 32 | status.to(I64)
        following.value = step + 1
    return fault.value


def _region(target: Target, services: ThreadServices) -> Function:
    """Runs a table of steps on so many threads. Returns its fault, or 0."""
    builder = Builder(target, "region", [PTR, PTR, PTR, I64, I64, I64], I64)
    table, captures, scratch, threads, is_profiled, work = builder.parameters
    fault = builder.variable(builder.integer(0))
    with services.working(work):
        with builder.when(threads.eq(1)):
            fault.value = _run_alone(StepTable(table, Record(captures)), scratch, is_profiled.ne(0), services)
        with builder.when(threads > 1):
            team = Record.zeroed(builder, threads * (2 * LINE) + LINE)
            for field, value in zip(Team, (table, captures, scratch, threads, is_profiled), strict=False):
                team[field] = value
            team[Team.FAULT] = _NO_FAULT
            services.parallel_for(threads, builder.function("walk_lanes", None, [I64, I64, PTR]), team.pointer)
            fault.value = builder.select(team[Team.FAULT].eq(_NO_FAULT), 0, team[Team.FAULT])
    return builder.finish(fault.value)
