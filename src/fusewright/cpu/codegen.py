"""Generates the source of a graph's kernels, once for each distinct structure."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from fusewright.cpu.attention.backward import emit_attention_backward
from fusewright.cpu.attention.forward import emit_attention
from fusewright.cpu.attention.paged import emit_paged
from fusewright.cpu.attention.rounded import admits_int16
from fusewright.cpu.compaction import emit_listing
from fusewright.cpu.convolution.strips import emit_strips
from fusewright.cpu.loops.emit import emit_kernel
from fusewright.cpu.loops.schedule import schedule
from fusewright.cpu.loops.tree import variant_lines
from fusewright.cpu.merged import emit_merged, merged_tasks
from fusewright.cpu.ordered import emit_ordered
from fusewright.cpu.products import ProductSchedule, emit_product
from fusewright.cpu.selection import emit_selection
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Atom, Index, Symbol, product
from fusewright.ir.handle import WORK_PER_THREAD, KernelHandle
from fusewright.ir.kernel import Kernel
from fusewright.ir.ordered import Ordered
from fusewright.ir.origin import Origin, merge_origins
from fusewright.ir.printer import Printer, dtype_name
from fusewright.ir.routines.attention import Attention, AttentionBackward
from fusewright.ir.routines.compaction import Listing
from fusewright.ir.routines.contraction import Contraction, ContractionKernel, MergedKernel, StripKernel
from fusewright.ir.routines.paged import Paged
from fusewright.ir.routines.selection import Selection
from fusewright.ir.steps import AnyKernel
from fusewright.llvm.builder import Function, module_text
from fusewright.llvm.target import Target
from fusewright.support.errors import CompileError
from fusewright.support.trace import Trace

_MOST_OPS_IN_A_NAME = 4


@dataclass
class KernelSource:
    handle: KernelHandle
    function: Function
    loops: str
    origins: tuple[Origin, ...]
    symbols: tuple[Symbol, ...] = ()

    @property
    def text(self) -> str:
        """LLVM IR, headed by the scheduled loops as a comment."""
        return self.loops + module_text([self.function])


def _anonymous_printer(kernel: AnyKernel) -> Printer:
    own = kernel.locals if isinstance(kernel, Kernel | ContractionKernel) else ()
    groups = (("in", kernel.inputs), ("out", kernel.outputs), ("local", own))
    names = {buffer: f"{kind}{number}" for kind, buffers in groups for number, buffer in enumerate(buffers)}
    return Printer(lambda buffer: names.setdefault(buffer, f"temp{len(names)}"))


def _signature(kernel: AnyKernel, printer: Printer) -> str:
    buffers = [f"{printer.buffer_name(each)}: {dtype_name(each.dtype)}" for each in kernel.inputs + kernel.outputs]
    return ", ".join([*buffers, *(symbol.name for symbol in kernel.symbols)])


def _comment(name: str, kernel: AnyKernel, printer: Printer, lines: list[str]) -> str:
    return f"; {name}({_signature(kernel, printer)})\n" + "".join(f";   {line}\n" for line in lines)


class CodeGenerator:
    def __init__(
        self, target: Target, trace: Trace, choose_schedule: Callable[[Contraction, Target], ProductSchedule]
    ) -> None:
        self._target = target
        self._trace = trace
        self._choose_schedule = choose_schedule
        self._by_structure: dict[str, KernelSource] = {}

    @property
    def sources(self) -> list[KernelSource]:
        return list(self._by_structure.values())

    def generate(self, kernel: AnyKernel) -> KernelHandle:
        printer = _anonymous_printer(kernel)
        structure = "\n".join([_signature(kernel, printer), *printer.kernel(kernel)])
        if (source := self._by_structure.get(structure)) is None:
            source = self._by_structure[structure] = self._emit(kernel)
        source.origins = merge_origins(source.origins, kernel.origins)
        if source.symbols == kernel.symbols:
            return source.handle
        # Each body has symbols of its own, under the names that another's may have.
        own: dict[Atom, Index] = dict(zip(source.symbols, kernel.symbols, strict=True))
        work = arith.substitute(source.handle.work, own)
        scratch = arith.substitute(source.handle.scratch_bytes, own)
        tasks = arith.substitute(source.handle.tasks, own)
        return replace(source.handle, work=work, scratch_bytes=scratch, tasks=tasks)

    def _emit(self, kernel: AnyKernel) -> KernelSource:
        callees = [self.generate(part) for part in kernel.parts] if isinstance(kernel, MergedKernel) else []
        ops = dict.fromkeys(origin.short_name for origin in kernel.origins)
        name = "_".join([f"k{len(self._by_structure)}", *list(ops)[-_MOST_OPS_IN_A_NAME:]])
        printer = _anonymous_printer(kernel)
        lines = printer.kernel(kernel)
        if isinstance(kernel, Attention | AttentionBackward) and admits_int16(kernel, self._target):
            lines.append("products: in int16")
        shares_scratch = False
        lists_spans = False
        tasks: Index | None = None
        try:
            if isinstance(kernel, Kernel):
                variants = schedule(kernel, self._target)
                printer = _anonymous_printer(kernel)
                lines = variant_lines(variants, printer)
                function = emit_kernel(name, kernel, variants, self._target)
                tasks = sum(each.applies * each.schedule.tasks for each in variants)
                work = tasks and kernel.work
                scratch = sum(each.applies * each.schedule.scratch_bytes for each in variants)
            elif isinstance(kernel, MergedKernel):
                function = emit_merged(name, kernel, callees, self._target)
                tasks = merged_tasks(kernel, callees)
                lists_spans = any(callee.lists_spans for callee in callees)
                work = sum(callee.work for callee in callees)
                scratch = functools.reduce(arith.maximum, (callee.scratch_bytes for callee in callees))
            elif isinstance(kernel, StripKernel):
                function, scratch, tasks, *_ = emit_strips(name, kernel, self._target)
                work = sum(part.work for part in kernel.parts)
            elif isinstance(kernel, Attention):
                function, scratch = emit_attention(name, kernel, self._target)
                tasks = product(kernel.query.sizes[:-1])
                work = kernel.work
            elif isinstance(kernel, AttentionBackward):
                function, scratch = emit_attention_backward(name, kernel, self._target)
                work = kernel.work
            elif isinstance(kernel, Paged):
                function, scratch = emit_paged(name, kernel, self._target)
                tasks = kernel.tasks
                work = kernel.work
            elif isinstance(kernel, Selection):
                function, scratch = emit_selection(name, kernel, self._target)
                work = kernel.work
            elif isinstance(kernel, Listing):
                function = emit_listing(name, kernel, self._target)
                work = kernel.work
                scratch = 0
            elif isinstance(kernel, Ordered):
                function = emit_ordered(name, kernel, self._target)
                work = kernel.work
                scratch = 0
            else:
                blocking = self._choose_schedule(kernel.contraction, self._target)
                lines.append(f"schedule: {blocking}")
                emitted = emit_product(name, kernel, blocking, self._target)
                function, scratch, tasks, shares_scratch, lists_spans = emitted
                work = kernel.work
        except Exception as error:
            self._trace.record(f"{name}.ll", "kernel_code", lambda: _comment(name, kernel, printer, lines))
            raise CompileError(f"cannot generate {name} for {describe(kernel.origins)}: {error!r}") from error
        loops = _comment(name, kernel, printer, lines)
        if tasks is None:  # each of its shares repeats some work, so none is to be small
            tasks = arith.floor_div(work, WORK_PER_THREAD)
        handle = KernelHandle(name, work, scratch, shares_scratch, tasks, lists_spans)
        source = KernelSource(handle, function, loops, kernel.origins, kernel.symbols)
        self._trace.record(f"{name}.ll", "kernel_code", lambda: source.text)
        return source


def describe(origins: tuple[Origin, ...]) -> str:
    return ", ".join(map(str, origins))
