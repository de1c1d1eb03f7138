"""Emits a kernel that calls several others, each with its own part of the arguments."""

from collections.abc import Sequence

from fusewright.cpu.loops.emit import KERNEL_PARAMETERS
from fusewright.ir.routines.contraction import MergedKernel
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import I32, I64
from fusewright.llvm.target import Target


def emit_merged(name: str, kernel: MergedKernel, callees: Sequence[str], target: Target) -> Function:
    builder = Builder(target, name, KERNEL_PARAMETERS, I32)
    arguments, *others = builder.parameters
    everything: list[object] = [*kernel.inputs, *kernel.outputs, *kernel.symbols]
    status = builder.constant(I32, 0)
    for part, callee in zip(kernel.parts, callees, strict=True):
        own: list[object] = [*part.inputs, *part.outputs, *part.symbols]
        words = builder.stack(I64, len(own) + 1)
        builder.store(builder.integer(0), words.advance(I64, len(own)))  # no barrier lies between the parts
        for number, argument in enumerate(own):
            word = builder.load(I64, arguments.advance(I64, everything.index(argument)))
            builder.store(word, words.advance(I64, number))
        status |= builder.call(callee, I32, words, *others)
    return builder.finish(status)
