"""The compiler's stages, in order."""

from dataclasses import dataclass

from torch import fx

from fusewright import torch_private
from fusewright.cpu.assemble import assembly, object_code
from fusewright.cpu.builder import module_text
from fusewright.cpu.codegen import CodeGenerator, KernelSource, describe
from fusewright.cpu.target import Target
from fusewright.errors import CompileError, OptionError
from fusewright.fusion.fuse import fuse
from fusewright.fusion.inline import inline
from fusewright.fusion.split import split_reductions
from fusewright.host.build import build_host
from fusewright.host.interpreter import Interpreter
from fusewright.host.ir import HostProgram
from fusewright.host.lifetimes import place_deallocations
from fusewright.host.plan import plan_memory
from fusewright.host.printer import host_text
from fusewright.host.verify import verify as verify_host
from fusewright.ir.printer import steps_text
from fusewright.ir.program import Call
from fusewright.ir.verify import verify as verify_loops
from fusewright.lowering.graph import lower
from fusewright.observe.log import Trace
from fusewright.runtime import library


@dataclass(frozen=True)
class Compilation:
    """A graph as source. Only the host program and machine code outlive it."""

    target: Target
    host: HostProgram
    kernels: list[KernelSource]
    fallbacks: list[Call]


def compile_graph(module: fx.GraphModule, target: Target) -> Compilation:
    trace = Trace()
    trace.record("graph.py", None, lambda: module.print_readable(print_output=False, include_stride=True))
    with torch_private.disable_current_modes():
        program = lower(module)
    verify_loops(program)
    fallbacks = [step for step in program.steps if isinstance(step, Call) and step.reason]
    for call in fallbacks:
        trace.record("fallbacks.txt", "perf_hints", lambda call=call: f"{call.origin} runs in ATen: {call.reason}")  # type: ignore[misc]
    trace.record("ir_pre_fusion.txt", "ir_pre_fusion", lambda: steps_text(program.steps))

    program = split_reductions(inline(program, trace))
    verify_loops(program)
    steps = fuse(program, trace)
    trace.record("ir_post_fusion.txt", "ir_post_fusion", lambda: steps_text(steps))

    generator = CodeGenerator(target, trace)
    host = plan_memory(place_deallocations(build_host(program, steps, generator.generate)))
    trace.record("host_ir.txt", "output_code", lambda: host_text(host))
    verify_host(host)
    for source in generator.sources:
        trace.record(f"{source.handle.name}.s", None, lambda source=source: assembly(source.text, target))  # type: ignore[misc]
    return Compilation(target, host, generator.sources, fallbacks)


def load(compilation: Compilation, *, trusts_layouts: bool) -> Interpreter:
    """Compiles the kernels to machine code, as one library, and makes the program callable."""
    target, names = compilation.target, [source.handle.name for source in compilation.kernels]
    if not target.runs_here:
        raise OptionError(f"this machine cannot run code for the target {target.name!r}")
    text = module_text(source.function for source in compilation.kernels)
    code = library.load(target.name + text, names, lambda: _assemble(text, compilation)) if names else {}
    return Interpreter(compilation.host, code, trusts_layouts=trusts_layouts)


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
