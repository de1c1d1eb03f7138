"""Chooses how a quantised product is blocked. Its depth is never cut, since a group's sums are scaled as they come."""

from dataclasses import dataclass

from fusewright.cpu.quantised.microkernels import IntegerKernel
from fusewright.cpu.quantised.trials import integer_kernel
from fusewright.ir.algebra.index import hint
from fusewright.ir.routines.quantised import GROUP, RECORD_WORDS, WORD_BYTES, QuantisedContraction
from fusewright.llvm.target import Target

_LARGEST_MC, _FEWEST_TILES = 96, 4


@dataclass(frozen=True)
class QuantisedSchedule:
    """A task is NR columns wide, which the micro-kernel takes in as many passes as its registers need."""

    kernel: IntegerKernel
    nr: int
    mc: int

    def __str__(self) -> str:
        return f"{self.kernel.name}, MR {self.kernel.mr}, NR {self.nr}, MC {self.mc}"


def choose_quantised_schedule(contraction: QuantisedContraction, target: Target) -> QuantisedSchedule:
    """It must not depend on the weights' format: products that share a launch must share out their tiles alike."""
    kernel = integer_kernel(target)
    row_bytes = hint(contraction.depth) * RECORD_WORDS * WORD_BYTES
    mc = min(max(target.l2_bytes // 2 // row_bytes, _FEWEST_TILES * kernel.mr), _LARGEST_MC)
    # An epilogue can round its results only if it has a whole group of them.
    return QuantisedSchedule(kernel, GROUP, mc)
