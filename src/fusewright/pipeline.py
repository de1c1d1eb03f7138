"""The compiler's stages, in order."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from torch import fx

from fusewright.cpu.codegen import CodeGenerator, KernelSource, describe
from fusewright.cpu.gemm.schedule import choose_schedule
from fusewright.fusion.freeze import Frozen, split_frozen
from fusewright.fusion.fuse import fuse
from fusewright.fusion.inline import inline
from fusewright.fusion.split import split_reductions
from fusewright.gpu.codegen.generator import TritonGenerator, TritonSource
from fusewright.gpu.device.kernels import GpuKernel, compile_ahead
from fusewright.gpu.device.runner import GpuInterpreter
from fusewright.gpu.placement import Placement, place, with_one_arena, without_overwriting
from fusewright.gpu.targets import INTERPRETER, NAME_FORMS, GpuTarget, named_target
from fusewright.host.build import build_host
from fusewright.host.ir import HostProgram, KernelHandle
from fusewright.host.passes.lifetimes import place_deallocations
from fusewright.host.passes.memory import plan_memory
from fusewright.host.printer import host_text
from fusewright.host.verify import verify as verify_host
from fusewright.ir.algebra.index import hint
from fusewright.ir.printer import steps_text
from fusewright.ir.program import Call, LoopProgram
from fusewright.ir.safety import check_accesses
from fusewright.ir.steps import AnyKernel
from fusewright.ir.verify import verify as verify_loops
from fusewright.ir.verify import verify_accesses
from fusewright.llvm.assemble import assembly, object_code
from fusewright.llvm.builder import module_text
from fusewright.llvm.target import Target, host_target, named_targets
from fusewright.lowering.graph import lower
from fusewright.runtime import library
from fusewright.runtime.cpython.program import NativeProgram
from fusewright.runtime.cpython.support import find_support
from fusewright.runtime.frozen import FrozenProgram, Packing, Runner
from fusewright.runtime.interpreter import Interpreter
from fusewright.support import torch_private
from fusewright.support.errors import CompileError, OptionError
from fusewright.support.trace import Trace

AnyTarget = Target | GpuTarget


@dataclass(frozen=True)
class Freezing:
    """What is done once per set of frozen weights, which are the inputs at `positions`."""

    positions: list[int]
    folding: HostProgram
    constants: list[object]
    packings: list[Packing]


@dataclass(frozen=True)
class Compilation:
    """A graph as source. Only the host program and machine code outlive it.

    `target` and `kernels` are the CPU's. `placement` is None unless some tensor goes through Triton.
    """

    target: Target
    host: HostProgram
    kernels: list[KernelSource]
    fallbacks: list[Call]
    freezing: Freezing | None = None
    placement: Placement | None = None
    gpu_kernels: list[TritonSource] = field(default_factory=list)


def find_target(name: str | None = None) -> AnyTarget:
    """What CPU tensors are compiled for: `name`, else FUSEWRIGHT_TARGET, else this machine."""
    name = name or os.environ.get("FUSEWRIGHT_TARGET") or "host"
    if (found := named_targets().get(name) or named_target(name)) is None:
        raise OptionError(f"unknown target {name!r}; the known ones are {', '.join([*named_targets(), *NAME_FORMS])}")
    return found


def compile_graph(
    module: fx.GraphModule,
    target: AnyTarget,
    frozen: Collection[int] | None = None,
    *,
    narrow_weights: bool = True,
    owns_inputs: bool = False,
) -> Compilation:
    """`frozen` lists the inputs that will not change, and is None if nothing is to be folded."""
    trace = Trace()
    trace.record("graph.py", None, lambda: module.print_readable(print_output=False, include_stride=True))
    placement = place(module, target if isinstance(target, GpuTarget) else None)
    cpu = host_target() if isinstance(target, GpuTarget) else target
    with torch_private.disable_current_modes():
        program = lower(module, placement.checks)
    program = check_accesses(program)
    verify_loops(program)
    verify_accesses(program)
    fallbacks = [step for step in program.steps if isinstance(step, Call) and step.reason]
    for call in fallbacks:
        trace.record("fallbacks.txt", "perf_hints", lambda call=call: f"{call.origin} runs in ATen: {call.reason}")  # type: ignore[misc]
    trace.record("ir_pre_fusion.txt", "ir_pre_fusion", lambda: steps_text(program.steps))

    program = split_reductions(inline(program, trace), placement.terms_per_part)
    verify_loops(program)

    llvm, triton, freezing = CodeGenerator(cpu, trace), TritonGenerator(trace), None
    on_gpu = placement if placement.device_types else None

    def generate(kernel: AnyKernel) -> KernelHandle:
        return (triton if placement.covers(kernel.outputs[0].device) else llvm).generate(kernel)

    if frozen is not None:
        parts = split_frozen(program, frozen)
        freezing = _freezing(parts, _compile_loops(parts.folding, generate, on_gpu, trace), cpu, narrow_weights)
        program = parts.main
    host = _compile_loops(program, generate, on_gpu, trace, owns_inputs)
    for source in llvm.sources:
        trace.record(f"{source.handle.name}.s", None, lambda source=source: assembly(source.text, cpu))  # type: ignore[misc]
    return Compilation(cpu, host, llvm.sources, fallbacks, freezing, on_gpu, triton.sources)


def _compile_loops(
    program: LoopProgram,
    generate: Callable[[AnyKernel], KernelHandle],
    placement: Placement | None,
    trace: Trace,
    owns_inputs: bool = False,
) -> HostProgram:
    steps = fuse(program, trace)
    trace.record("ir_post_fusion.txt", "ir_post_fusion", lambda: steps_text(steps))
    host = replace(build_host(program, steps, generate), owns_inputs=owns_inputs)
    host = place_deallocations(host)
    host = plan_memory(host) if placement is None else with_one_arena(plan_memory(without_overwriting(host)))
    trace.record("host_ir.txt", "output_code", lambda: host_text(host))
    verify_host(host)
    return host


def _freezing(parts: Frozen, folding: HostProgram, target: Target, narrow: bool) -> Freezing:
    numbers = {value: at for at, value in enumerate([*folding.inputs, *folding.outputs, *folding.constants])}
    packings = [
        Packing(
            numbers[each.rhs.buffer],
            tuple(map(hint, each.rhs.sizes)),
            tuple(map(hint, each.rhs.strides)),
            hint(each.rhs.offset),
            choose_schedule(each, target).tile.nr,
            narrow,
        )
        for each in parts.packs
    ]
    position_of = {value: at for at, value in enumerate(parts.main.inputs)}
    return Freezing([position_of[each] for each in folding.inputs], folding, list(folding.constants.values()), packings)


def kernel_code(compilation: Compilation) -> library.KernelCode:
    target, names = compilation.target, [source.handle.name for source in compilation.kernels]
    if not target.runs_here:
        raise OptionError(f"this machine cannot run code for the target {target.name!r}")
    text = module_text(source.function for source in compilation.kernels)
    return library.kernels_from_source(text, names, target, lambda text, _: _assemble(text, compilation))


def gpu_kernels(compilation: Compilation, *, autotunes: bool = False) -> dict[str, GpuKernel]:
    placement, kernels = compilation.placement, {}
    assert placement is not None
    if placement.stand_in not in (None, INTERPRETER):
        name = placement.stand_in.name
        raise OptionError(f"only `explain` takes the target {name!r}; to run on a GPU, put the tensors there")
    autotunes = autotunes or os.environ.get("FUSEWRIGHT_AUTOTUNE", "0") not in ("", "0")
    for source in compilation.gpu_kernels:
        kernels[source.handle.name] = GpuKernel(source, placement.target_for(source.device), autotunes=autotunes)
    compile_ahead(list(kernels.values()))
    return kernels


def interpreter(compilation: Compilation, *, trusts_layouts: bool = False, autotunes: bool = False) -> Interpreter:
    """The reference for what `load` makes of a graph that has no frozen weights."""
    code = library.load(kernel_code(compilation)) if compilation.kernels else {}
    if compilation.placement is None:
        return Interpreter(compilation.host, code, trusts_layouts=trusts_layouts)
    on_gpu = gpu_kernels(compilation, autotunes=autotunes)
    return GpuInterpreter(compilation.host, code, on_gpu, trusts_layouts=trusts_layouts)


def load(compilation: Compilation, *, trusts_layouts: bool, autotunes: bool = False) -> Runner:
    """Compiles the kernels and the host program to machine code, as one library, and makes that callable."""
    main: Runner
    if compilation.placement is not None or (support := find_support()) is None:
        main = interpreted = interpreter(compilation, trusts_layouts=trusts_layouts, autotunes=autotunes)
        code = interpreted.kernels
    else:
        native = NativeProgram(compilation.host, kernel_code(compilation), support, trusts_layouts=trusts_layouts)
        main, code = native.boxed(), native.kernels
    if (freezing := compilation.freezing) is None:
        return main
    fold = folder(freezing, code, main if isinstance(main, GpuInterpreter) else None)
    return FrozenProgram(main, fold, freezing.positions, freezing.constants, freezing.packings)


def folder(freezing: Freezing, code: Mapping[str, int], on_gpu: GpuInterpreter | None) -> Runner:
    """Computes what depends on frozen weights alone, with the kernels of the main program."""
    return on_gpu.once(freezing.folding) if on_gpu else Interpreter(freezing.folding, code, trusts_layouts=True)


def _assemble(text: str, compilation: Compilation) -> bytes:
    try:
        return object_code(text, compilation.target)
    except RuntimeError:
        for source in compilation.kernels:
            try:
                object_code(source.text, compilation.target)
            except RuntimeError as error:
                culprit = f"{source.handle.name} for {describe(source.origins)}"
                raise CompileError(f"LLVM rejects {culprit}: {error}") from error
        raise
