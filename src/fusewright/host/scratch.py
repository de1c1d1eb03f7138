"""Lays out the scratch of kernels, which follows the arena. Each lane of a team has a part of its own."""

from collections.abc import Iterable, Sequence

from fusewright.host.ir import HostProgram, Launch
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.ceilings import ceiling
from fusewright.ir.algebra.index import Index, IndexOp, Symbol, symbols
from fusewright.ir.handle import KernelHandle

# How many threads the call may use.
THREADS = Symbol("threads", 1, 1)
# Up to this size all kernels use one pitch, so that a thread finds its scratch in its own cache from launch to launch.
_LARGEST_COMMON_PITCH = 4 << 20


class Scratch:
    """How much scratch a program's launches need, and how it is divided.

    A need that depends on data counts at its bound. If one has none that is worth reserving, nothing `is_planned`, and
    launches take scratch as they come.
    """

    def __init__(self, program: HostProgram) -> None:
        self._known = {binding.symbol for binding in program.bindings}
        self.is_planned = symbols(program.scratch_bytes) <= self._known
        self._common = arith.minimum(program.scratch_bytes, _LARGEST_COMMON_PITCH) if self.is_planned else 0
        launches = (each for each in program.walk() if isinstance(each, Launch))
        self.planned_bytes = self.bytes_for(launches) if self.is_planned else 0

    def pitch(self, kernel: KernelHandle) -> Index:
        """How far apart the parts of a launch's shares lie."""
        return kernel.scratch_bytes and arith.maximum(kernel.scratch_bytes, self._common)

    @staticmethod
    def may_lie_anywhere(kernel: KernelHandle) -> bool:
        """Whether its shares may start on a later lane: not if they find each other's scratch, or need much."""
        return not kernel.shares_scratch and less_equal(kernel.scratch_bytes, _LARGEST_COMMON_PITCH)

    def is_contested(self, one: KernelHandle, other: KernelHandle) -> bool:
        """Whether two kernels that run at once could meet in scratch. At one pitch, each lane keeps to its own part."""
        if 0 in (one.scratch_bytes, other.scratch_bytes):
            return False
        return one.shares_scratch or other.shares_scratch or self.pitch(one) != self.pitch(other)

    def bytes_for(self, launches: Iterable[Launch]) -> Index:
        """The scratch that serves any one of these launches.

        A kernel that keeps a long row has few rows to share, and must not reserve one for every thread.
        """
        lanes: dict[Index, list[Index]] = {}
        last_lanes = {launch.kernel: launch.lane for launch in sorted(launches, key=lambda launch: launch.lane)}
        for kernel, lane in last_lanes.items():
            if (pitch := self.pitch(kernel)) != 0:
                most = ceiling(pitch, self._known) if self.is_planned else pitch
                assert most is not None
                lanes.setdefault(most, []).append(lane + kernel.shares)
        return _highest([pitch * self._used(_highest(each)) for pitch, each in lanes.items()])

    def _used(self, lanes: Index) -> Index:
        if self.is_planned and not symbols(lanes) <= self._known:
            return THREADS
        return arith.unsimplified(IndexOp.MIN, lanes, THREADS)


def _highest(indices: Sequence[Index]) -> Index:
    """As a balanced tree, since a chain of one for each kernel could be too deep to evaluate."""
    if len(indices) < 2:
        return sum(indices)
    half = len(indices) // 2
    return arith.unsimplified(IndexOp.MAX, _highest(indices[:half]), _highest(indices[half:]))
