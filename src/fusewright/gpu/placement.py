"""Which tensors of a graph go through Triton, and what that changes in the shared stages."""

from dataclasses import dataclass, replace

import torch
from torch import fx

from fusewright.fusion.inline import Prices
from fusewright.fusion.split import Parts, parts_for_threads
from fusewright.gpu import coverage, targets, toolchain
from fusewright.gpu.targets import GpuTarget, target_of
from fusewright.host.ir import Allocate, HostProgram, Launch
from fusewright.ir.program import Definition, leaves
from fusewright.lowering.whole_graph import Coverage
from fusewright.support.errors import CompileError


@dataclass(frozen=True)
class Placement:
    """The types of device whose tensors Triton compiles for.

    With a `stand_in`, CPU tensors are compiled as if they were on that target.
    """

    device_types: frozenset[str]
    stand_in: GpuTarget | None

    @property
    def checks(self) -> dict[str, Coverage]:
        return dict.fromkeys(self.device_types, coverage.check)

    def covers(self, device: torch.device) -> bool:
        return device.type in self.device_types

    def parts(self, definition: Definition) -> Parts | None:
        if self.covers(definition.buffer.device):
            return coverage.parts(definition)
        return parts_for_threads(definition)

    def prices(self, device: torch.device) -> Prices:
        return coverage.PRICES if self.covers(device) else Prices()

    def target_for(self, device: torch.device) -> GpuTarget:
        return self.stand_in if self.stand_in is not None and not targets.is_gpu(device) else target_of(device)


def place(module: fx.GraphModule, stand_in: GpuTarget | None) -> Placement:
    """Decides which devices of a graph go through Triton. Its GPUs are left to ATen unless Triton serves them all."""
    examples = leaves([node.meta.get("val") for node in module.graph.nodes])
    gpus = {each.device for each in examples if isinstance(each, torch.Tensor) and targets.is_gpu(each.device)}
    types = {each.type for each in gpus} if all(map(_is_served, gpus)) else set()
    return Placement(frozenset(types if stand_in is None else {*types, "cpu"}), stand_in)


def _is_served(device: torch.device) -> bool:
    """Whether Triton can compile for this GPU. Warns if not."""
    if not targets.has_triton():
        targets.warn_of_missing_triton()
        return False
    try:
        target = target_of(device)
    except (AssertionError, RuntimeError):  # PyTorch has no GPU to ask, so the tensors are fake and nothing will run
        return True
    if (obstacle := toolchain.obstacle(target)) is not None:
        targets.warn_of_unserved(obstacle)
    return obstacle is None


def check_devices(program: HostProgram) -> None:
    """Refuses a launch whose tensors are on several devices.

    A kernel that was given another device's address would end the process, or ruin the GPU's context.
    """
    for launch in (each for each in program.walk() if isinstance(each, Launch)):
        devices = {str(buffer.device) for buffer in launch.inputs + launch.outputs}
        if len(devices) > 1:
            origins = ", ".join(map(str, launch.origins))
            raise CompileError(f"{launch.kernel.name} for {origins} has tensors on {' and '.join(sorted(devices))}")


def without_overwriting(program: HostProgram) -> HostProgram:
    """Keeps every output from taking an input's place, since several threads or programs may load one element."""
    return program.mapped(lambda each: replace(each, overwritable=()) if isinstance(each, Launch) else each)


def with_one_arena(program: HostProgram) -> HostProgram:
    """Gives buffers storage of their own unless they are on the arena's device."""
    device = arena_device(program)
    return program.mapped(
        lambda each: Allocate(each.buffer) if isinstance(each, Allocate) and each.buffer.device != device else each
    )


def arena_device(program: HostProgram) -> torch.device | None:
    """The device that holds the arena: a GPU, if any has intermediates."""
    return max((buffer.device for buffer in program.arena_buffers()), key=targets.is_gpu, default=None)
