"""Emits an integer convolution with its epilogue."""

from fusewright.cpu.gemm.tiles import Emitted
from fusewright.cpu.integer.dense import emit_dense
from fusewright.cpu.integer.depthwise import emit_depthwise
from fusewright.cpu.integer.frame import IntegerFrame
from fusewright.cpu.integer.schedule import IntegerSchedule
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.routines.contraction import ContractionKernel
from fusewright.ir.routines.integer import IntegerConvolution
from fusewright.llvm.target import Target


def emit_integer(name: str, kernel: ContractionKernel, schedule: IntegerSchedule, target: Target) -> Emitted:
    assert isinstance(kernel, IntegerConvolution)
    frame = KernelFrame(name, kernel, target)
    integers = IntegerFrame(frame, kernel, schedule)
    tiles = (emit_depthwise if kernel.contraction.is_depthwise else emit_dense)(integers)
    return Emitted(frame.finish(), integers.scratch_bytes, tiles, frame.shares_scratch)
