"""Emits a kernel that calls several others, each with its own part of the arguments.

A kernel gives its spare tasks to its first shares. Each part therefore starts on the thread after those, so that the
tasks of all parts are spread as if they were one kernel's:

    thread:   0  1  2  3  4
              Q  Q  Q  K  V
"""

import functools
from collections.abc import Sequence

from fusewright.cpu.gemm.spans import SPANS_OF_A_PRODUCT
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index
from fusewright.ir.handle import MOST_SPANS, KernelHandle
from fusewright.ir.routines.contraction import MergedKernel
from fusewright.llvm.builder import Function
from fusewright.llvm.ssa import I32, I64, U64
from fusewright.llvm.target import Target


def _is_chained(kernel: MergedKernel) -> bool:
    """Whether a part reads another's results. Each thread must then have the same tiles of both."""
    return any(each in kernel.outputs for part in kernel.parts for each in part.inputs)


def merged_tasks(kernel: MergedKernel, callees: Sequence[KernelHandle]) -> Index:
    tasks = [each.tasks for each in callees]
    return functools.reduce(arith.maximum, tasks) if _is_chained(kernel) else sum(tasks)


def emit_merged(name: str, kernel: MergedKernel, callees: Sequence[KernelHandle], target: Target) -> Function:
    frame = KernelFrame(name, kernel, target)
    builder = frame.builder
    is_asked = frame.threads < 0
    threads = builder.max(frame.threads, -frame.threads)
    answer = builder.variable(builder.constant(I32, 0))  # the status, or the count of spans
    share = frame.thread
    for number, (part, callee) in enumerate(zip(kernel.parts, callees, strict=True), 1):
        addresses = [frame.values.pointers[each] for each in part.inputs + part.outputs]
        # The last word says that no wait lies between the parts.
        own = [*addresses, *map(frame.values.index, part.symbols), builder.integer(0)]
        words = builder.stack(I64, len(own))
        for at, word in enumerate(own):
            builder.store(word, words.advance(I64, at))
        with builder.when(~is_asked):
            answer.value = answer.value | builder.call(callee.name, I32, words, frame.scratch, share, threads)
        if callee.lists_spans and number * SPANS_OF_A_PRODUCT <= MOST_SPANS:
            with builder.when(is_asked):
                room = frame.scratch.advance(I64, 2 * answer.value.to(I64))
                answer.value = answer.value + builder.call(callee.name, I32, words, room, share, -threads)
        if not _is_chained(kernel):
            share -= (frame.values.index(callee.tasks).to(U64) % threads.to(U64)).to(I64)
            share += builder.select(share < 0, threads, 0)
    return builder.finish(answer.value)
