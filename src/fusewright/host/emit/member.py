"""The records of a team of threads, and one thread's view of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from fusewright.host.emit.records import Record
from fusewright.host.emit.steps import Field, StepTable
from fusewright.llvm.ssa import BOOL, I64, U32, Value

LINE = 8  # words in a cache line
# A step with so many shares for each thread divides evenly anyway. From the first lane on, its rows meet the same
# threads as in the steps round it.
PLENTY_OF_SHARES = 8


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
    DONE = LINE


class Worker(IntEnum):
    """One thread's own record."""

    TEAM = 0
    ARGUMENTS = 1  # room for those of any step
    UNTAKEN = 2  # all shares of the steps before this one are known to be taken
    OVERDUE = 3  # the step that had a free share at the last look
    # For reading ahead.
    SPANS = 4  # room for those of any step
    UNLISTED = 5  # the step after the one whose spans are there
    SPAN = 6  # the one that is being read
    SPANS_LEFT = 7
    BYTES_READ = 8
    MARKS = 9


def atomic_load(pointer: Value, order: str = "acquire") -> Value:
    return pointer.builder.instruction(I64, f"load atomic i64, {pointer} {order}, align 8")


class Member:
    """Emits what a function does with the worker's record that it is given."""

    def __init__(self, worker: Value) -> None:
        self.builder = worker.builder
        self.worker = Record(worker)
        self.team = Record(self.worker.address(Worker.TEAM))
        self.threads = self.team[Team.THREADS]
        self.table = StepTable(self.team.address(Team.TABLE), Record(self.team.address(Team.CAPTURES)))

    def word(self, lane: Value, field: Lane) -> Value:
        return self.team.place(lane * (2 * LINE) + (LINE + field))

    def _lanes(self, step: Value) -> tuple[Value, Value]:
        """The lane of a step's first share, and how many it has. After the last lane comes the first."""
        builder = self.builder
        most = self.table.captured(step, Field.SHARES)
        lane = (self.table.field(step, Field.LANE).to(U32) % self.threads.to(U32)).to(I64)
        return builder.select(most < self.threads * PLENTY_OF_SHARES, lane, 0), builder.min(most, self.threads)

    def share_of(self, step: Value, lane: Value) -> tuple[Value, Value]:
        """A lane's share of a step, and how many there are. It has none if the first is not less than the second."""
        first, shares = self._lanes(step)
        return lane - first + self.builder.select(lane < first, self.threads, 0), shares

    @contextmanager
    def each_unfinished_lane(self, step: Value) -> Iterator[Value]:
        builder = self.builder
        first, shares = self._lanes(step)
        with builder.loop(first, first + shares) as number:
            lane = builder.select(number < self.threads, number, number - self.threads)
            with builder.when(atomic_load(self.word(lane, Lane.DONE)) <= step):
                yield lane

    def call(self, name: str, *arguments: Value) -> Value:
        """Calls one of the team's functions that answer yes or no."""
        return self.builder.call(name, BOOL, self.worker.pointer, *arguments)

    def call_kernel(self, step: Value, scratch: Value, share: Value, shares: Value) -> Value:
        return self.table.call_kernel(step, self.worker.address(Worker.ARGUMENTS), scratch, share, shares)
