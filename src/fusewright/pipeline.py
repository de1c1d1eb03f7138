"""Every pass from a functional ATen graph to source, in order. `loader.py` makes that callable.

The passes that come before are in `capture/functional.py`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from torch import fx

from fusewright.cpu.codegen import CodeGenerator, KernelSource
from fusewright.cpu.convolution.strips import gains_from_strips
from fusewright.cpu.gemm.microkernels import multiplies_bfloat16
from fusewright.cpu.prepared_weights import SecondForms, prepare_weights
from fusewright.demand import NOTES, Note, Skipping, skip_unread_rows
from fusewright.fusion.borders import widen_borders
from fusewright.fusion.dead_code import remove_dead
from fusewright.fusion.epilogue import merge_projections
from fusewright.fusion.freeze import Frozen, split_frozen
from fusewright.fusion.fuse import fuse
from fusewright.fusion.head_major import store_head_major
from fusewright.fusion.in_place import write_in_place
from fusewright.fusion.inline import inline
from fusewright.fusion.narrow import read_narrow_operands
from fusewright.fusion.reorder import gather_updates
from fusewright.fusion.sparse_sums import scatter_into_addends
from fusewright.fusion.split import split_reductions
from fusewright.fusion.strips import join_on_strips
from fusewright.gpu.codegen.generator import TritonGenerator, TritonSource
from fusewright.gpu.early_checks import check_indices_first
from fusewright.gpu.library_operands import prepare_operands
from fusewright.gpu.placement import Placement, place, with_one_arena, without_overwriting
from fusewright.gpu.targets import GpuTarget
from fusewright.host.build import build_host
from fusewright.host.ir import HostProgram
from fusewright.host.passes.checks import place_checks
from fusewright.host.passes.lifetimes import place_deallocations
from fusewright.host.passes.memory import plan_memory
from fusewright.host.passes.ordering import order_launches
from fusewright.host.passes.waits import place_waits
from fusewright.host.printer import host_text
from fusewright.host.verify import verify as verify_host
from fusewright.ir.control import blocks, in_every_block, with_steps
from fusewright.ir.handle import KernelHandle
from fusewright.ir.printer import steps_text
from fusewright.ir.program import Call, LoopProgram, values_in
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.safety.accesses import check_accesses
from fusewright.ir.steps import AnyKernel
from fusewright.ir.verify import verify as verify_loops
from fusewright.ir.verify import verify_accesses
from fusewright.llvm.assemble import assembly
from fusewright.llvm.target import Target, host_target
from fusewright.lowering.graph import lower
from fusewright.lowering.integer.rewrite import with_integer_products
from fusewright.lowering.repeated_heads import share_repeated_heads
from fusewright.lowering.seeds import annotate_replays
from fusewright.runtime.frozen import Freezing, plan_freezing
from fusewright.runtime.tuning import Schedules
from fusewright.support import torch_private
from fusewright.support.collector import collecting_rarely
from fusewright.support.precision import HIGHEST, Precision
from fusewright.support.trace import Trace
from fusewright.targets import AnyTarget


@dataclass(frozen=True)
class Compilation:
    """A graph as source. Only the host program and machine code outlive it.

    `target` and `kernels` are the CPU's. `placement` is None unless some tensor goes through Triton.
    """

    target: Target
    host: HostProgram
    kernels: list[KernelSource]
    fallbacks: list[Call]
    freezing: Freezing | None
    placement: Placement | None
    gpu_kernels: list[TritonSource]
    notes: tuple[Note, ...]


@dataclass(frozen=True)
class Lowered:
    """A graph as loops, before any schedule is chosen. `parts` is None if nothing is to be folded."""

    program: LoopProgram
    parts: Frozen | None
    fallbacks: list[Call]
    placement: Placement
    trace: Trace
    notes: tuple[Note, ...]
    second_forms: SecondForms = field(default_factory=dict)  # see `prepare_weights`


@collecting_rarely()
def compile_graph(
    module: fx.GraphModule,
    target: AnyTarget,
    frozen: Collection[int] | None = None,
    *,
    narrow_weights: bool = True,
    owns_inputs: bool = False,
    schedules: Schedules | None = None,
    precision: Precision = HIGHEST,
) -> Compilation:
    """Runs every pass, for one target."""
    lowered = lower_graph(module, target, frozen, precision)
    cpu = _cpu_of(target)
    return compile_lowered(lowered, cpu, narrow_weights=narrow_weights, owns_inputs=owns_inputs, schedules=schedules)


def lower_graph(
    module: fx.GraphModule, target: AnyTarget | None, frozen: Collection[int] | None, precision: Precision = HIGHEST
) -> Lowered:
    """Runs the passes that no schedule affects. With no target, the result suits any CPU and counts on no ATen.

    `frozen` lists the inputs that will not change, and is None if nothing is to be folded.
    """
    trace = Trace()
    placement = place(module, target if isinstance(target, GpuTarget) else None)
    module, notes = _rewrite(module, frozen, placement, trace)
    with torch_private.disable_current_modes():
        module = with_integer_products(module, frozen or ())
    program = _to_loops(module, None if target is None else _cpu_of(target), placement, precision, trace)
    fallbacks = [step for block in blocks(program) for step in block.steps if isinstance(step, Call) and step.reason]
    for call in fallbacks:
        trace.record_fallback(call.origin, call.reason)
    program = in_every_block(program, lambda block: _choose_what_is_stored(block, placement, trace))
    program = in_every_block(program, _read_narrow_operands)
    if frozen is None:
        return Lowered(program, None, fallbacks, placement, trace, notes)
    parts = split_frozen(program, frozen)
    return Lowered(parts.main, parts, fallbacks, placement, trace, notes)


def compile_lowered(
    lowered: Lowered,
    cpu: Target,
    *,
    narrow_weights: bool = True,
    owns_inputs: bool = False,
    schedules: Schedules | None = None,
    folding: HostProgram | None = None,
) -> Compilation:
    """Fuses, schedules and emits for one CPU. `folding` comes from `compile_folding`, if that is compiled apart."""
    trace = lowered.trace
    on_gpu = lowered.placement if lowered.placement.device_types else None
    schedules = schedules or Schedules()
    llvm = CodeGenerator(cpu, trace, schedules.choose)
    triton = TritonGenerator(trace)

    def generate(kernel: AnyKernel) -> KernelHandle:
        """Schedules and emits."""
        return (triton if lowered.placement.covers(kernel.outputs[0].device) else llvm).generate(kernel)

    freezing = None
    if lowered.parts is not None:
        parts = prepare_weights(lowered.parts, cpu, lowered.second_forms)
        lowered = replace(lowered, program=parts.main, parts=parts)
        folding = folding or _to_host(parts.folding, generate, cpu, on_gpu, trace, owns_inputs=False)
        freezing = plan_freezing(parts, folding, cpu, narrow=narrow_weights)
    steps = (step for block in blocks(lowered.program) for step in block.steps)
    schedules.tune((step for step in steps if isinstance(step, Contraction)), cpu, trace)
    host = _to_host(lowered.program, generate, cpu, on_gpu, trace, owns_inputs=owns_inputs)

    for source in llvm.sources:
        trace.record(f"{source.handle.name}.s", None, lambda source=source: assembly(source.text, cpu))  # type: ignore[misc]
    return Compilation(cpu, host, llvm.sources, lowered.fallbacks, freezing, on_gpu, triton.sources, lowered.notes)


def compile_folding(lowered: Lowered) -> Compilation:
    """Compiles only what folds the frozen weights. That runs on this machine, whichever CPU the rest is for."""
    assert lowered.parts is not None
    return compile_lowered(replace(lowered, program=lowered.parts.folding, parts=None, fallbacks=[]), host_target())


def _cpu_of(target: AnyTarget) -> Target:
    return target if isinstance(target, Target) else host_target()


def _rewrite(module: fx.GraphModule, frozen: Collection[int] | None, placement: Placement, trace: Trace) -> Skipping:
    trace.record("graph.py", None, lambda: _text_of(module))
    with torch_private.disable_current_modes():
        annotate_replays(module.graph)
        for each in module.modules():
            if isinstance(each, fx.GraphModule):
                share_repeated_heads(each.graph)
                prepare_operands(each.graph, placement.covers)
        # The two halves of a training graph were rewritten as one.
        if NOTES in module.meta or placement.device_types:
            return Skipping(module, module.meta.get(NOTES, ()))
        skipping = skip_unread_rows(module, frozen or ())
    if skipping.module is not module:
        trace.record("graph_packed.py", None, lambda: _text_of(skipping.module))
    return skipping


def _text_of(module: fx.GraphModule) -> str:
    return module.print_readable(print_output=False, include_stride=True)


def _to_loops(
    module: fx.GraphModule, cpu: Target | None, placement: Placement, precision: Precision, trace: Trace
) -> LoopProgram:
    with torch_private.disable_current_modes():
        is_native = cpu is not None and multiplies_bfloat16(cpu)
        program = lower(
            module, placement.checks, multiplies_bfloat16=is_native, has_aten=cpu is not None, precision=precision
        )
    program = in_every_block(program, check_accesses)
    for block in blocks(program):
        verify_loops(block)
        verify_accesses(block)
    trace.record("ir_pre_fusion.txt", "ir_pre_fusion", lambda: steps_text(program.steps))
    return program


def _choose_what_is_stored(program: LoopProgram, placement: Placement, trace: Trace) -> LoopProgram:
    program = remove_dead(program)
    program = scatter_into_addends(program)
    program = write_in_place(program, trace)
    program = widen_borders(program)
    program = remove_dead(program)
    program = inline(program, trace, placement.prices)
    program = remove_dead(program)
    program = gather_updates(program)
    program = split_reductions(program, placement.parts)
    verify_loops(program)
    return program


def _read_narrow_operands(program: LoopProgram) -> LoopProgram:
    return remove_dead(read_narrow_operands(program))


def _to_kernels(program: LoopProgram, cpu: Target, trace: Trace) -> LoopProgram:
    steps = fuse(program, trace)
    steps = join_on_strips(steps, values_in(program.outputs), lambda chain: gains_from_strips(chain, cpu))
    steps = merge_projections(steps)
    return with_steps(program, steps)


def _to_host(
    program: LoopProgram,
    generate: Callable[[AnyKernel], KernelHandle],
    cpu: Target,
    on_gpu: Placement | None,
    trace: Trace,
    *,
    owns_inputs: bool,
) -> HostProgram:
    program = in_every_block(program, lambda block: _to_kernels(block, cpu, trace))
    program = store_head_major(program)
    if on_gpu is not None:
        program = check_indices_first(program, on_gpu)
    trace.record("ir_post_fusion.txt", "ir_post_fusion", lambda: steps_text(program.steps))

    host = replace(build_host(program, generate), owns_inputs=owns_inputs)
    host = place_checks(host)
    host = place_waits(host)
    host = place_deallocations(host)
    if on_gpu is None:
        host = order_launches(plan_memory(host))
    else:
        host = with_one_arena(plan_memory(without_overwriting(host)))
    trace.record("host_ir.txt", "output_code", lambda: host_text(host))
    verify_host(host)
    return host
