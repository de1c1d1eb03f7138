"""The kinds of step that a graph has once it is fused."""

from collections.abc import Collection
from typing import TypeAlias

from fusewright.ir.kernel import Kernel
from fusewright.ir.ordered import Ordered
from fusewright.ir.program import Call, Value
from fusewright.ir.routines.attention import Attention, AttentionBackward
from fusewright.ir.routines.compaction import Listing
from fusewright.ir.routines.contraction import ContractionKernel, MergedKernel, StripKernel
from fusewright.ir.routines.paged import Paged
from fusewright.ir.routines.selection import Selection

AnyKernel: TypeAlias = (
    Kernel
    | ContractionKernel
    | MergedKernel
    | StripKernel
    | Attention
    | AttentionBackward
    | Selection
    | Listing
    | Paged
    | Ordered
)
FusedStep: TypeAlias = AnyKernel | Call


def reads_of(step: FusedStep) -> Collection[Value]:
    return step.reads if isinstance(step, Call) else step.inputs


def writes_of(step: FusedStep) -> Collection[Value]:
    return step.writes if isinstance(step, Call) else step.outputs
