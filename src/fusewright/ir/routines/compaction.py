"""The step behind `nonzero` and its relatives."""

from dataclasses import dataclass

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Strided
from fusewright.ir.handle import WORK_PER_THREAD
from fusewright.ir.origin import Origin
from fusewright.ir.routines.views import OnViews, Shapes

# Threads share whole blocks of so many flags.
BLOCK = 1 << 13
_WORK_PER_POSITION = 8


def count_blocks(flags: Index) -> Index:
    """There is always a last block, which is not full and may be empty."""
    return arith.floor_div(flags, BLOCK) + 1


@dataclass(frozen=True, eq=False)
class Compaction(OnViews):
    """Lists the `positions` of the `flags` that are set, as far as there is room. Places that are left get 0.

    `ends` says how many are set up to the end of each block. All three are vectors without gaps, and may be empty.
    """

    READ = ("flags", "ends")
    WRITTEN = ("positions",)

    positions: Strided
    flags: Strided
    ends: Strided
    origins: tuple[Origin, ...]

    @property
    def shapes(self) -> Shapes:
        return [(self.ends, (count_blocks(self.flags.numel),))]

    @property
    def work(self) -> Index:
        steps = self.flags.numel + self.positions.numel * _WORK_PER_POSITION
        return arith.minimum(steps, self.ends.numel * WORK_PER_THREAD)
