"""Turns a traced version of a model into a plan and its kernels, for a Program and for a built library alike."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from fusewright import loader, pipeline
from fusewright.capture.export.retrace import Traced
from fusewright.gpu.device.kernels import GpuKernel
from fusewright.gpu.device.precompiled import precompiled
from fusewright.pipeline import Compilation
from fusewright.program.model import Model
from fusewright.program.plan import VersionPlan
from fusewright.runtime.tuning import Schedules
from fusewright.targets import AnyTarget


class CompiledVersion(NamedTuple):
    """A plan with its kernels. `code` is the CPU's. `gpu_kernels` is None unless it has buffers on a GPU."""

    plan: VersionPlan
    code: bytes
    gpu_kernels: Mapping[str, GpuKernel] | None = None


def frozen_inputs(model: Model, state: Collection[int]) -> list[int]:
    """The positions of the weights that never change. `state` has those that any version updates."""
    return [at for at in range(model.passed, model.passed + len(model.inputs)) if at not in state]


def compilation_of(
    model: Model, traced: Traced, state: Collection[int], target: AnyTarget, schedules: Schedules
) -> Compilation:
    frozen = frozen_inputs(model, state)
    return pipeline.compile_graph(traced.graph, target, frozen, schedules=schedules, precision=model.precision)


def plan_of(traced: Traced, state: Collection[int], compilation: Compilation) -> VersionPlan:
    assert compilation.freezing is not None
    kernel_names = [source.handle.name for source in compilation.kernels]
    mutated = sorted({*traced.mutated, *state})
    return VersionPlan(compilation.host, compilation.freezing, kernel_names, traced.region, mutated, traced.names)


def start_version(
    model: Model, traced: Traced, state: Collection[int], target: AnyTarget, schedules: Schedules
) -> Callable[[], CompiledVersion]:
    """Compiles a version for one target, as far as its source. The function that it gives makes the machine code."""
    compilation = compilation_of(model, traced, state, target, schedules)
    code = loader.kernel_code(compilation)
    on_gpu = loader.gpu_kernels(compilation)
    if on_gpu is not None:
        on_gpu = {each.handle.name: precompiled(each, on_gpu[each.handle.name]) for each in compilation.gpu_kernels}
    plan = plan_of(traced, state, compilation)
    return lambda: CompiledVersion(plan, code.produce() if code.names else b"", on_gpu)
