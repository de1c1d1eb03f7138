"""Compiles a model's versions for each instruction set, and stores their weights once for all of them."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusewright import loader, pipeline
from fusewright.capture.export.retrace import Traced
from fusewright.cpu.gemm.packing import pack, shared_columns
from fusewright.host.ir import CallAten, Start, used_values
from fusewright.ir.control import ControlFlow, blocks
from fusewright.ir.origin import Origin
from fusewright.ir.program import Call, Value
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.quantised import QuantisedContraction
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import module_text
from fusewright.llvm.target import Target
from fusewright.program.model import Model
from fusewright.runtime import library
from fusewright.runtime.frozen import Packing, plan_freezing
from fusewright.runtime.tuning import Schedules
from fusewright.standalone.platforms import Variant
from fusewright.standalone.services import CallRecord, Place, Surroundings, draws_seeds, emit_version
from fusewright.standalone.weights_file import WeightsFile


class Version:
    """One traced graph, lowered once. `host` is its host program for the first variant; all have the same inputs."""

    def __init__(self, model: Model, traced: Traced, state: Collection[int], first: Target, schedules: Schedules):
        self.traced, self._schedules = traced, schedules
        frozen = [at for at in range(model.passed, model.passed + len(model.inputs)) if at not in state]
        self.lowered = pipeline.lower_graph(traced.graph, None, frozen)
        assert self.lowered.parts is not None
        self.parts, self.folding = self.lowered.parts, pipeline.compile_folding(self.lowered)
        self._steps = [step for block in blocks(self.parts.main) for step in block.steps]
        self._first = self._compiled(first)
        self.host = self._first.host

    def compiled_for(self, target: Target) -> pipeline.Compilation:
        is_first = target == self._first.target
        return self._first if is_first else self._compiled(target)

    def _compiled(self, target: Target) -> pipeline.Compilation:
        return pipeline.compile_lowered(self.lowered, target, schedules=self._schedules, folding=self.folding.host)

    @property
    def multiplies_integers(self) -> bool:
        products = (step for step in self._steps if isinstance(step, Contraction))
        return any(
            isinstance(each, QuantisedContraction) or not each.result.dtype.is_floating_point for each in products
        )

    @property
    def needs_pytorch(self) -> dict[Origin, str]:
        """Each op that is left to it, and why."""
        calls = (step for step in self._steps if isinstance(step, Call) and not isinstance(step, ControlFlow))
        reasons = {call.origin: call.reason for call in calls}
        left = (each for each in self.host.walk() if isinstance(each, CallAten | Start) and not draws_seeds(each))
        found = {each.origin: reasons.get(each.origin) for each in left}
        # Arithmetic in Python is mostly on what such an op gives, and would only hide that.
        return {origin: why for origin, why in found.items() if why} or dict.fromkeys(found, "it runs in Python")


class WeightPlacer:
    """Writes what each version reads into the file, folded and packed. The state comes first, in one piece."""

    def __init__(self, model: Model, state: Collection[int], file: WeightsFile) -> None:
        self._model, self._file, self.state_offset = model, file, file.nbytes
        names = [model.inputs[at - model.passed] for at in state]
        self._named = {
            name: Place(CallRecord.STATE, file.append(model.weights[name]) - self.state_offset) for name in names
        }
        self.state_bytes = file.nbytes - self.state_offset
        self._packed: dict[tuple[str, Packing, int], Place] = {}

    def places_for(self, version: Version, target: Target) -> dict[Value, Place]:
        model, host, used = self._model, version.host, used_values(version.host)
        names = dict(zip(host.inputs[model.passed :], model.inputs, strict=False))
        places = {value: self._weight(name) for value, name in names.items() if value in used}
        places |= {value: self._place(each) for value, each in host.constants.items() if value in used}

        folding = version.folding
        sources, read = [names[each] for each in folding.host.inputs], used_values(folding.host)
        folded = loader.interpreter(folding)(
            [
                model.weights[name] if value in read else None
                for value, name in zip(folding.host.inputs, sources, strict=True)
            ]
        )
        extra = host.inputs[model.passed + len(model.inputs) :]
        places |= {value: self._place(each) for value, each in zip(extra, folded, strict=False) if value in used}

        freezing = plan_freezing(version.parts, folding.host, target, narrow=True)
        unnamed = [*folded, *freezing.constants]
        for value, how, product in zip(extra[len(folded) :], freezing.packings, version.parts.packs, strict=True):
            width, multiple = shared_columns(product, target)
            how = replace(how, nr=multiple)
            if how.source >= len(sources):
                places[value] = self._pack(unnamed[how.source - len(sources)], how, width)
                continue
            if (key := (sources[how.source], replace(how, source=0), width)) not in self._packed:
                self._packed[key] = self._pack(model.weights[key[0]], how, width)
            places[value] = self._packed[key]
        return places

    def _place(self, tensor: Any) -> Place:
        return Place(CallRecord.WEIGHTS, self._file.add(tensor))

    def _weight(self, name: str) -> Place:
        if name not in self._named:
            self._named[name] = self._place(self._model.weights[name])
        return self._named[name]

    def _pack(self, tensor: Any, how: Packing, width: int) -> Place:
        packed = pack(how.view(tensor), how.nr, torch.UntypedStorage, narrow=how.narrow, width=width)
        return Place(CallRecord.WEIGHTS, self._file.add_packed(packed))


@dataclass(frozen=True)
class Entry:
    """A version's function for one variant. `code` is the object that defines it."""

    name: str
    code: bytes
    slot_count: int


def compile_entry(version: Version, number: int, variant: Variant, around: Surroundings) -> Entry:
    compilation, name = version.compiled_for(variant.target), f"fw_version{number}_{variant.identifier}"
    functions, slot_count = emit_version(name, compilation.host, around, variant.target)
    text = module_text([*(each.function for each in compilation.kernels), *functions], exported=[name])
    return Entry(name, library.cached_object(text, variant.target, object_code)[0], slot_count)
