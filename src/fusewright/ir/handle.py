"""All that the host knows of a kernel, whichever target made it."""

from dataclasses import dataclass

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index

# In the units of Kernel.work. With less than this each, waking threads costs more than it saves.
WORK_PER_THREAD = 1 << 16
# Threads that are awake anyway take shares of as little as this, which lasts about as long as handing one over.
WORK_PER_SHARE = 1 << 13


@dataclass(frozen=True, slots=True)
class KernelHandle:
    """A compiled kernel's name and needs. Its schedule has `tasks` to share, and `work` says how many are worth it.

    A kernel that shares nothing has no `work`.

    One that `shares_scratch` runs twice in a launch, and takes one more word: the distance between two threads'
    scratch, which is negated the first time. With 0 there it does all its work in one run.
    """

    name: str
    work: Index = 0
    scratch_bytes: Index = 0
    shares_scratch: bool = False
    tasks: Index = 1

    @property
    def threads(self) -> Index:
        """How many threads are worth waking for it."""
        return self._parts(WORK_PER_THREAD)

    @property
    def shares(self) -> Index:
        """Among how many it is worth sharing, if they are awake."""
        return self._parts(WORK_PER_SHARE)

    def _parts(self, least_work: int) -> Index:
        return arith.maximum(arith.minimum(arith.floor_div(self.work, least_work), self.tasks), 1)


def signs_of_runs(shares_scratch: bool) -> tuple[int, ...]:
    """For each run of a kernel in one launch, the sign of that word."""
    return (-1, 1) if shares_scratch else (0,)
