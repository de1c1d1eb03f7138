"""The kinds of step that a graph has once it is fused."""

from typing import TypeAlias

from fusewright.ir.contraction import Attention, AttentionBackward, ContractionKernel, MergedKernel
from fusewright.ir.kernel import Kernel
from fusewright.ir.ordered import Ordered
from fusewright.ir.program import Call

AnyKernel: TypeAlias = Kernel | ContractionKernel | MergedKernel | Attention | AttentionBackward | Ordered
FusedStep: TypeAlias = AnyKernel | Call
