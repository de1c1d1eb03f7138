"""The steps that list positions: those that a mask chooses, as for `nonzero`, or each several times."""

from dataclasses import dataclass
from typing import TypeAlias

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


class _Listing(OnViews):
    """A step that writes a list of `positions`. Its operands are vectors without gaps, and may be empty."""

    WRITTEN = ("positions",)

    @property
    def may_be_empty(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Compaction(_Listing):
    """Lists the `positions` of the `flags` that are set, as far as there is room. Places that are left get 0.

    `ends` says how many are set up to the end of each block.
    """

    READ = ("flags", "ends")

    positions: Strided
    flags: Strided
    ends: Strided
    origins: tuple[Origin, ...]

    @property
    def shapes(self) -> Shapes:
        blocks = count_blocks(self.flags.numel)
        return [(self.ends, (blocks,)), *((each, each.sizes) for each in (self.positions, self.flags))]

    @property
    def work(self) -> Index:
        steps = self.flags.numel + self.positions.numel * _WORK_PER_POSITION
        return arith.minimum(steps, self.ends.numel * WORK_PER_THREAD)


@dataclass(frozen=True, eq=False)
class Expansion(_Listing):
    """Fills `positions` with runs. Run `n` holds the number `n`, and ends at `ends[n]`."""

    READ = ("ends",)

    positions: Strided
    ends: Strided
    origins: tuple[Origin, ...]

    @property
    def shapes(self) -> Shapes:
        return [(each, each.sizes) for each in (self.positions, self.ends)]

    @property
    def work(self) -> Index:
        return self.positions.numel + self.ends.numel * _WORK_PER_POSITION


Listing: TypeAlias = Compaction | Expansion
