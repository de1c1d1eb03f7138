"""All that the host knows of a kernel, whichever target made it."""

from dataclasses import dataclass

from fusewright.ir.algebra.arith import unsimplified
from fusewright.ir.algebra.index import Index, IndexOp

# In the units of Kernel.work. With less than this each, waking threads costs more than it saves.
WORK_PER_THREAD = 1 << 16
# Threads that are awake anyway take smaller shares. But the launch may then wait once more for other threads, so it
# must save more than that takes: it is cut into at least so many shares, or not at all.
WORK_PER_SHARE = 1 << 13
FEWEST_SMALL_SHARES = 4
MOST_SPANS = 8


@dataclass(frozen=True, slots=True)
class KernelHandle:
    """A compiled kernel's name and needs. Its schedule has `tasks` to share, and `work` says how many are worth it.

    A kernel that shares nothing has no `work`.

    One that `shares_scratch` runs twice in a launch, and takes one more word: the distance between two threads'
    scratch, which is negated the first time. With 0 there it does all its work in one run.

    One that `lists_spans` may also be called with its count of threads negated. It then only writes to its scratch
    where the spans of weights start and stop that the share would read, and returns their count, up to `MOST_SPANS`.
    """

    name: str
    work: Index = 0
    scratch_bytes: Index = 0
    shares_scratch: bool = False
    tasks: Index = 1
    lists_spans: bool = False

    @property
    def threads(self) -> Index:
        """How many threads are worth waking for it."""
        return unsimplified(IndexOp.MAX, self._parts(WORK_PER_THREAD), 1)

    @property
    def shares(self) -> Index:
        """Among how many it is worth sharing, if at least `FEWEST_SMALL_SHARES` are awake."""
        is_worth_it = unsimplified(IndexOp.MIN, self._whole(FEWEST_SMALL_SHARES * WORK_PER_SHARE), 1)
        return unsimplified(IndexOp.MAX, is_worth_it * self._parts(WORK_PER_SHARE), 1)

    def _whole(self, unit: int) -> Index:
        """How often a unit goes into its work."""
        return unsimplified(IndexOp.FLOOR_DIV, unsimplified(IndexOp.MAX, self.work, 0), unit)

    def _parts(self, least_work: int) -> Index:
        return unsimplified(IndexOp.MIN, self._whole(least_work), self.tasks)


def signs_of_runs(shares_scratch: bool) -> tuple[int, ...]:
    """For each run of a kernel in one launch, the sign of that word."""
    return (-1, 1) if shares_scratch else (0,)
