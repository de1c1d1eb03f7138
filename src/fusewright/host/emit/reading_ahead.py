"""Has a thread that waits load the weights of its next few shares into its cache.

With few rows a product takes as long as reading its weights, and those are there long before its other operand. So a
wait is not lost, and nor is the time of a thread that a launch has no task for.
"""

from fusewright.host.emit.member import Member, Worker
from fusewright.host.emit.records import Record
from fusewright.host.emit.steps import Field
from fusewright.llvm.builder import CACHE_LINE, Builder, Function
from fusewright.llvm.ssa import BOOL, I8, I64, PTR, Value
from fusewright.llvm.target import Target

STEPS_AHEAD = 16
# A thread looks again at what it waits for after so many bytes.
_BYTES_AT_ONCE = 2048


def most_bytes_ahead(target: Target) -> int:
    """How much a thread reads that it has not yet used. All of it must stay in its cache."""
    return target.l2_bytes // 2


def emit_touch(start: Value, stop: Value) -> None:
    """Loads a byte of each line between two addresses. A CPU drops prefetches that come faster than memory answers."""
    builder = start.builder
    with builder.loop(start, stop, CACHE_LINE) as address:
        builder.instruction(I8, f"load volatile i8, {address.to(PTR)}")


def read_ahead(target: Target) -> Function:
    """Does a little for a lane that waits at a step. Returns whether there was anything to do."""
    builder = Builder(target, "read_ahead", [PTR, I64, I64], BOOL)
    worker, step, lane = builder.parameters
    member = Member(worker)
    record = member.worker
    with builder.when(record[Worker.UNLISTED] <= step):
        record[Worker.UNLISTED] = step
        record[Worker.SPANS_LEFT] = 0
    # For each of the steps ahead, how much had been read when its turn came.
    marks = Record(record.address(Worker.MARKS))
    with builder.when(record[Worker.UNLISTED] > step):
        with builder.when(record[Worker.BYTES_READ] - marks[step % STEPS_AHEAD] >= most_bytes_ahead(target)):
            builder.leave(builder.constant(BOOL, False))
        with builder.when(record[Worker.SPANS_LEFT] > 0):
            _read_a_little(record)
            builder.leave(builder.constant(BOOL, True))
    following = record[Worker.UNLISTED]
    has_next = following < builder.min(step + STEPS_AHEAD, member.table.count)
    with builder.when(has_next):
        marks[following % STEPS_AHEAD] = record[Worker.BYTES_READ]
        _list_spans(member, following, lane)
        record[Worker.UNLISTED] = following + 1
    return builder.finish(has_next)


def _read_a_little(record: Record) -> None:
    builder = record.pointer.builder
    span = Record(record.address(Worker.SPAN))
    start = span[0]
    stop = builder.min(start + _BYTES_AT_ONCE, span[1])
    emit_touch(start, stop)
    span[0] = stop
    record[Worker.BYTES_READ] += stop - start
    with builder.when(stop.eq(span[1])):
        record[Worker.SPAN] = span.place(2)
        record[Worker.SPANS_LEFT] -= 1


def _list_spans(member: Member, step: Value, lane: Value) -> None:
    builder = member.builder
    record = member.worker
    table = member.table
    spans = record.address(Worker.SPANS)
    record[Worker.SPAN] = spans
    record[Worker.SPANS_LEFT] = 0
    share, shares = member.share_of(step, lane)
    with builder.when(share < shares):
        record[Worker.SPANS_LEFT] = table.gather_spans(step, Record(spans))
        with builder.when(table.field(step, Field.LISTS_SPANS).ne(0)):
            record[Worker.SPANS_LEFT] = member.call_kernel(step, spans, share, -shares).to(I64)
