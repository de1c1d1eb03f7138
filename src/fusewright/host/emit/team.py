"""Runs consecutive kernels inside one parallel region.

Each thread walks through the launches, takes its own share of each, and waits until all are done.
A share that its owner is late for is taken by another thread, so one thread alone can finish a
region: nothing depends on how the pool or the system schedules them.
"""

from enum import IntEnum

from fusewright.host.emit.records import Record
from fusewright.host.emit.services import ThreadServices
from fusewright.ir.handle import WORK_PER_THREAD
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import BOOL, I8, I32, I64, PTR, Value
from fusewright.llvm.target import Target

_SPINS_BEFORE_TAKING_OVER = 64
_SPINS_BEFORE_YIELDING = 2048
_LINE = 8  # words in a cache line


class Team(IntEnum):
    """What the threads of a region share. Each word that they write has a cache line of its own."""

    CAPTURES = 0
    SCRATCH = 1
    THREADS = 2
    IS_PROFILED = 3
    FAULT = 4  # the launch's number in the upper half, its status in the lower
    SHARES_DONE = _LINE
    CLAIMS = 2 * _LINE  # for each share, one more than the last launch in which it was taken


class Worker(IntEnum):
    """One thread's own record. It stands for the threads from BEGIN to END."""

    TEAM = 0
    BEGIN = 1
    END = 2
    SHARES_DUE = 3
    SCRATCH_PITCH = 4  # of the current launch


def team_functions(target: Target, services: ThreadServices) -> list[Function]:
    return [_take_share(target), _share_out(target, services), _step(target, services), _region(target, services)]


def join_team(begin: Value, end: Value, team: Value) -> tuple[Record, Record]:
    """Starts a region's body, whose parameters these are. Gives this thread's record, and the region's captures."""
    return Record.on_stack(team.builder, [team, begin, end, 0, 0]), Record(Record(team).address(Team.CAPTURES))


def emit_step(
    worker: Record, kernel: Value, arguments: Value, number: int, work: Value, scratch_pitch: Value, name: str
) -> None:
    """Emits this thread's part in a region's launch `number`. The body returns if any share of that faults."""
    builder = kernel.builder
    worker[Worker.SCRATCH_PITCH] = scratch_pitch
    facts = builder.integer(number), work, builder.string(name)
    with builder.when(~builder.call("step", BOOL, worker.pointer, kernel, arguments, *facts), rarely=True):
        builder.leave()


def _atomic_load(pointer: Value, order: str) -> Value:
    return pointer.builder.instruction(I64, f"load atomic i64, {pointer} {order}, align 8")


def _report(team: Record, number: Value, status: Value) -> None:
    builder = number.builder
    with builder.when(status.ne(0), rarely=True):
        builder.instruction(I64, f"atomicrmw or {team.place(Team.FAULT)}, {number << 32 | status.to(I64)} monotonic")


def _take_share(target: Target) -> Function:
    """Runs one share of a launch, unless another thread has taken it."""
    builder = Builder(target, "take_share", [PTR, PTR, PTR, I64, I64, I64], None)
    record, kernel, arguments, number, share, shares = builder.parameters
    worker = Record(record)
    team = Record(worker.address(Worker.TEAM))
    claim = team.place(share * _LINE + int(Team.CLAIMS))
    with builder.when(builder.instruction(I64, f"atomicrmw max {claim}, {number + 1} monotonic") <= number):
        scratch = team.address(Team.SCRATCH).advance(I8, share * worker[Worker.SCRATCH_PITCH])
        _report(team, number, builder.call(kernel, I32, arguments, scratch, share, shares))
        builder.instruction(I64, f"atomicrmw add {team.place(Team.SHARES_DONE)}, i64 1 release")
    return builder.finish()


def _share_out(target: Target, services: ThreadServices) -> Function:
    """This thread's part in one launch. Returns once every share of it is done."""
    builder = Builder(target, "share_out", [PTR, PTR, PTR, I64, I64], None)
    record, kernel, arguments, number, work = builder.parameters
    worker = Record(record)
    team = Record(worker.address(Worker.TEAM))
    shares = builder.max(builder.min(work // WORK_PER_THREAD, team[Team.THREADS]), 1)
    due = worker[Worker.SHARES_DUE] + shares
    worker[Worker.SHARES_DUE] = due

    def take(start: Value | int, stop: Value) -> None:
        with builder.loop(start, stop) as share:
            builder.call_void("take_share", record, kernel, arguments, number, share, shares)

    take(worker[Worker.BEGIN], builder.min(worker[Worker.END], shares))
    with builder.loop(0, 1 << 62) as spins:
        with builder.when(_atomic_load(team.place(Team.SHARES_DONE), "acquire") >= due):
            builder.leave()
        with builder.when(spins.eq(_SPINS_BEFORE_TAKING_OVER)):
            take(0, shares)
        with builder.when(spins >= _SPINS_BEFORE_YIELDING):
            services.yield_thread(builder)
        if target.is_x86:
            builder.call_void("llvm.x86.sse2.pause")
    return builder.finish()


def _step(target: Target, services: ThreadServices) -> Function:
    """One launch, as a region's code calls it on every thread. Returns whether to go on."""
    builder = Builder(target, "step", [PTR, PTR, PTR, I64, I64, PTR], BOOL)
    record, kernel, arguments, number, work, name = builder.parameters
    worker = Record(record)
    team = Record(worker.address(Worker.TEAM))
    with services.profiled(name, team[Team.IS_PROFILED].ne(0) & worker[Worker.BEGIN].eq(0)):
        is_alone = team[Team.THREADS].eq(1)
        with builder.when(is_alone):
            whole = builder.integer(0), builder.integer(1)
            _report(team, number, builder.call(kernel, I32, arguments, team.address(Team.SCRATCH), *whole))
        with builder.when(~is_alone):
            builder.call_void("share_out", record, kernel, arguments, number, work)
    return builder.finish(_atomic_load(team.place(Team.FAULT), "monotonic").eq(0))


def _region(target: Target, services: ThreadServices) -> Function:
    """Runs `body(begin, end, team)` on as many threads as its largest launch can use. Returns its fault."""
    builder = Builder(target, "region", [PTR, PTR, PTR, I64, I64, I64, I64], I64)
    body, captures, scratch, most_threads, is_profiled, most_work, all_work = builder.parameters
    threads = builder.max(builder.min(most_work // WORK_PER_THREAD, most_threads), 1)
    team = Record.zeroed(builder, threads * _LINE + int(Team.CLAIMS))
    for field, value in zip(Team, (captures, scratch, threads, is_profiled), strict=False):
        team[field] = value
    with services.working(all_work):
        with builder.when(threads > 1):
            services.parallel_for(threads, body, team.pointer)
        with builder.when(threads.eq(1)):
            builder.call_void(body, builder.integer(0), builder.integer(1), team.pointer)
    return builder.finish(team[Team.FAULT])
