"""How a quantised product is blocked, by default and in tuning.

Its depth is never cut, since a group's sums are scaled as they come. So every schedule gives the very same bits.

Nothing here may depend on the weights' bits: products that share a launch must share out their tiles alike.
"""

from dataclasses import dataclass, replace

from fusewright.cpu.quantised.microkernels import IntegerKernel
from fusewright.cpu.quantised.trials import integer_kernel
from fusewright.ir.algebra.index import hint
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.quantised import WORD_BYTES
from fusewright.llvm.target import Target

_LARGEST_DEFAULT_MC = 96
_FEWEST_TILES = 4
_TUNED_TILES_PER_BLOCK = (4, 8, 16, 32, 64)
_TUNED_BYTES_AHEAD = (0, 2048, 4096, 8192)


@dataclass(frozen=True)
class QuantisedSchedule:
    """A task is MC rows by NR columns, which the micro-kernel takes in as many passes as its registers need."""

    kernel: IntegerKernel
    mr: int
    nr: int
    mc: int
    # How far ahead weights are prefetched, or 0 for not at all. With None, the emitter decides.
    bytes_ahead: int | None = None

    def __str__(self) -> str:
        prefetching = "" if self.bytes_ahead is None else f", weights {self.bytes_ahead} bytes ahead"
        return f"{self.kernel.name}, MR {self.mr}, NR {self.nr}, MC {self.mc}{prefetching}"


def choose_schedule(contraction: Contraction, target: Target) -> QuantisedSchedule:
    """The micro-kernel's tallest tile, in blocks whose records take up to half of the L2 cache."""
    kernel = integer_kernel(target)
    row_bytes = hint(contraction.depth) * contraction.format.record_words * WORD_BYTES
    mc = min(max(target.l2_bytes // 2 // row_bytes, _FEWEST_TILES * kernel.mr), _LARGEST_DEFAULT_MC)
    # An epilogue can round its results only if it has a whole group of them.
    return QuantisedSchedule(kernel, kernel.mr, contraction.format.group, mc)


def candidates(contraction: Contraction, target: Target) -> list[QuantisedSchedule]:
    """The default, and those that differ from it in one choice that matters for the example's rows."""
    default = choose_schedule(contraction, target)
    rows = max(hint(contraction.rows), 1)
    found = [default]
    found += [replace(default, bytes_ahead=each) for each in _TUNED_BYTES_AHEAD]
    # Lower tiles may divide the rows evenly, and half as high a tile is twice as wide.
    heights = (default.mr - 1, default.mr - 2, default.mr // 2)
    found += [replace(default, mr=mr) for mr in heights if mr < rows]
    mc_by_count_of_blocks = {-(-rows // default.mc): default.mc}
    for tiles in _TUNED_TILES_PER_BLOCK:
        mc = tiles * default.mr
        mc_by_count_of_blocks.setdefault(-(-rows // mc), mc)
    found += [replace(default, mc=mc) for mc in mc_by_count_of_blocks.values()]
    return list(dict.fromkeys(found))
