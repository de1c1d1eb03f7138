"""Compiles a model's versions for each instruction set of a library."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import fx

from fusewright import loader, pipeline, planning
from fusewright.capture.export.retrace import Traced
from fusewright.host.ir import CallAten, Start
from fusewright.ir.control import ControlFlow, blocks
from fusewright.ir.origin import Origin
from fusewright.ir.printer import steps_text
from fusewright.ir.routines.attention import Attention, AttentionBackward
from fusewright.ir.routines.contraction import Contraction
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import module_text
from fusewright.llvm.target import Target
from fusewright.program.model import Model
from fusewright.runtime import library
from fusewright.runtime.tuning import Schedules
from fusewright.standalone.platforms import Variant
from fusewright.standalone.services import Surroundings, draws_seeds, emit_version
from fusewright.standalone.weights_file import Binder


class Version:
    """One traced graph, lowered once. Its `plan` is that for the target `first`, and binds the weights for all."""

    def __init__(self, model: Model, traced: Traced, state: Collection[int], first: Target, schedules: Schedules):
        self._graph = traced.graph
        self._schedules = schedules
        self._lowered = pipeline.lower_graph(traced.graph, None, planning.frozen_inputs(model, state), model.precision)
        self._folding = pipeline.compile_folding(self._lowered)
        self._first = self._compile(first)
        self.plan = planning.plan_of(traced, state, self._first)

    def _compile(self, target: Target) -> pipeline.Compilation:
        return pipeline.compile_lowered(self._lowered, target, schedules=self._schedules, folding=self._folding.host)

    def compiled_for(self, target: Target) -> pipeline.Compilation:
        return self._first if target == self._first.target else self._compile(target)

    def binder(self) -> Binder:
        kernels = loader.kernel_code(self._folding)
        return Binder(self.plan, kernels.names, kernels.produce())

    def meaning(self) -> Iterator[str]:
        """Text that says what it computes, and from which inputs. No schedule, CPU or path of a file is in it."""
        parts = self._lowered.parts
        assert parts is not None
        yield from (module.code for module in self._graph.modules() if isinstance(module, fx.GraphModule))
        yield repr(self.plan.region.ranges)
        for program in (parts.folding, parts.main):
            yield " ".join(value.name for value in (*program.inputs, *program.constants))
            yield steps_text(program.steps)

    @property
    def is_for_empty(self) -> bool:
        return (0, 0) in self.plan.region.ranges.values()

    @property
    def multiplies_integers(self) -> bool:
        steps = [step for block in blocks(self._lowered.program) for step in block.steps]
        rounds = any(isinstance(step, Contraction | Attention | AttentionBackward) and step.may_round for step in steps)
        return rounds or any(isinstance(step, Contraction) and step.multiplies_integers for step in steps)

    @property
    def needs_pytorch(self) -> dict[Origin, str]:
        """Each op that is left to PyTorch, and why."""
        reasons = {call.origin: call.reason for call in self._lowered.fallbacks if not isinstance(call, ControlFlow)}
        calls = (each for each in self.plan.host.walk() if isinstance(each, CallAten | Start))
        found = {each.origin: reasons.get(each.origin) for each in calls if not draws_seeds(each)}
        # Arithmetic in Python is mostly on what such an op gives, and would only hide that.
        return {origin: why for origin, why in found.items() if why} or dict.fromkeys(found, "it runs in Python")


@dataclass(frozen=True)
class Entry:
    """A version's function for one variant. `code` is the object that defines it."""

    name: str
    code: bytes
    slot_count: int


def compile_entry(version: Version, number: int, variant: Variant, around: Surroundings) -> Entry:
    compilation = version.compiled_for(variant.target)
    name = f"fw_version{number}_{variant.identifier}"
    functions, slot_count = emit_version(name, compilation.host, around, variant.target)
    text = module_text([*(each.function for each in compilation.kernels), *functions], exported=[name])
    return Entry(name, library.cached_object(text, variant.target, object_code)[0], slot_count)
