"""All that the host knows of a kernel, whichever target made it."""

from dataclasses import dataclass

from fusewright.ir.algebra.index import Index

# In the units of Kernel.work. With less than this each, waking threads costs more than it saves.
WORK_PER_THREAD = 1 << 16


@dataclass(frozen=True, slots=True)
class KernelHandle:
    """`work` decides how many threads share it."""

    name: str
    work: Index = 0
    scratch_bytes: Index = 0
