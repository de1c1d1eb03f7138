"""Which tensors of a graph go through Triton, and what that changes in the shared stages."""

from dataclasses import dataclass, replace

import torch
from torch import fx

from fusewright.fusion.split import terms_for_threads
from fusewright.gpu import coverage
from fusewright.gpu.targets import DEVICE_TYPE, GpuTarget, has_triton, target_of, warn_of_missing_triton
from fusewright.host.ir import Allocate, HostProgram, Launch
from fusewright.ir.program import Definition, leaves
from fusewright.lowering.graph import Check


@dataclass(frozen=True)
class Placement:
    """With a `stand_in`, CPU tensors are compiled as if they were on that target."""

    device_types: frozenset[str]
    stand_in: GpuTarget | None

    @property
    def checks(self) -> dict[str, Check]:
        return dict.fromkeys(self.device_types, coverage.check)

    def covers(self, device: torch.device) -> bool:
        return device.type in self.device_types

    def terms_per_part(self, definition: Definition) -> int | None:
        return (coverage.terms_per_part if self.covers(definition.buffer.device) else terms_for_threads)(definition)

    def target_for(self, device: torch.device) -> GpuTarget:
        return self.stand_in if self.stand_in is not None and device.type == "cpu" else target_of(device)


def place(module: fx.GraphModule, stand_in: GpuTarget | None) -> Placement:
    examples = leaves([node.meta.get("val") for node in module.graph.nodes])
    types = set() if stand_in is None else {"cpu"}
    if any(isinstance(each, torch.Tensor) and each.device.type == DEVICE_TYPE for each in examples):
        if has_triton():
            types.add(DEVICE_TYPE)
        else:
            warn_of_missing_triton()
    return Placement(frozenset(types), stand_in)


def without_overwriting(program: HostProgram) -> HostProgram:
    """Several threads or programs may load one element, so no output takes an input's place."""
    changed = (replace(each, overwritable=()) if isinstance(each, Launch) else each for each in program.instructions)
    return replace(program, instructions=tuple(changed))


def with_one_arena(program: HostProgram) -> HostProgram:
    """Gives buffers storage of their own unless they are on the arena's device."""
    device = arena_device(program)
    instructions = (
        Allocate(each.buffer) if isinstance(each, Allocate) and each.buffer.device != device else each
        for each in program.instructions
    )
    return replace(program, instructions=tuple(instructions))


def arena_device(program: HostProgram) -> torch.device | None:
    """A GPU, if any has intermediates."""
    planned = (each.buffer for each in program.instructions if isinstance(each, Allocate) and each.offset is not None)
    return max((buffer.device for buffer in planned), key=lambda device: device.type != "cpu", default=None)
