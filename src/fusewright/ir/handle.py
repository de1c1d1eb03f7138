"""All that the host knows of a kernel, whichever target made it."""

from dataclasses import dataclass

from fusewright.ir.algebra.index import Index

# In the units of Kernel.work. With less than this each, waking threads costs more than it saves.
WORK_PER_THREAD = 1 << 16


@dataclass(frozen=True, slots=True)
class KernelHandle:
    """A compiled kernel's name and needs. `work` decides how many threads share it.

    One that `shares_scratch` runs twice in a launch, and takes one more word: the distance between two threads'
    scratch, which is negated the first time. With 0 there it does all its work in one run.
    """

    name: str
    work: Index = 0
    scratch_bytes: Index = 0
    shares_scratch: bool = False


def signs_of_runs(shares_scratch: bool) -> tuple[int, ...]:
    """For each run of a kernel in one launch, the sign of that word."""
    return (-1, 1) if shares_scratch else (0,)
