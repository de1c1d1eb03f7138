"""All the code of a program: its versions, and a last resort for the sizes that none serves. No call adds to it."""

import copy
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from fusewright.capture.export.enumeration import Enumeration, gap_at
from fusewright.capture.export.retrace import Traced
from fusewright.host.ir import CallAten, HostProgram
from fusewright.ir.buffer import Opaque
from fusewright.ir.origin import Origin
from fusewright.planning import CompiledVersion, start_version
from fusewright.program.model import Model
from fusewright.program.plan import VersionPlan
from fusewright.program.regions import Region
from fusewright.program.signature import FixedSlot
from fusewright.program.sizes import Symbols
from fusewright.program.unfused import run_unfused
from fusewright.report.report import Fallback
from fusewright.runtime.frozen import Freezing
from fusewright.runtime.tuning import Schedules
from fusewright.serving.executable import Executable
from fusewright.serving.packed import PackedWeights
from fusewright.support import torch_private
from fusewright.support.errors import CompileError
from fusewright.support.trace import Trace
from fusewright.targets import AnyTarget

_WHOLE_GRAPH = Origin("the whole graph")


class Gap:
    """Why the last resort is needed for sizes that eager accepts, once that is known."""

    def __init__(self) -> None:
        self.reason: str | None = None

    def note(self, reason: str) -> None:
        if self.reason is None:
            self.reason = reason
            Trace().record_fallback(_WHOLE_GRAPH, reason)

    @property
    def fallbacks(self) -> list[Fallback]:
        return [] if self.reason is None else [Fallback(_WHOLE_GRAPH.op, self.reason, _WHOLE_GRAPH)]


class Executables:
    """The versions of a model, bound to its weights.

    Its `specialised` versions come first, then the example's, then any for other sizes.
    `winners` are the schedules that tuning found.
    """

    def __init__(
        self,
        model: Model,
        target: AnyTarget,
        versions: Sequence[CompiledVersion],
        gap: str | None,
        winners: Mapping[str, str],
    ) -> None:
        self.model = model
        self.target = target
        self.gap = Gap()
        self.winners = winners
        weights = PackedWeights(model.weights)
        self.versions = [
            Executable(model, each, weights, is_native=number == 0 or bool(each.code))
            for number, each in enumerate(versions)
        ]
        self._finish_binding(weights)
        if gap is not None:
            self.gap.note(gap)
        if any(_imports_dynamo(each) for version in versions for each in version.plan.host.walk()):
            torch_private.import_dynamo()

    @property
    def first(self) -> Executable:
        return self.versions[0]

    def with_model(self, model: Model) -> "Executables":
        """The same code, for a model that differs only in the values of its weights."""
        weights = PackedWeights(model.weights)
        other = copy.copy(self)
        other.model = model
        other.versions = [each.with_weights(weights) for each in self.versions]
        other._finish_binding(weights)
        return other

    def _finish_binding(self, weights: PackedWeights) -> None:
        self.last_resort = Executable(self.model, CompiledVersion(self._unfused_plan(), b""), weights, is_native=False)
        weights.finish()

    def find(self, symbols: Symbols) -> Executable:
        return next((each for each in self.versions if symbols in each.plan.region), self.last_resort)

    def _unfused_plan(self) -> VersionPlan:
        """A host program of one call, so that `run_into` and `profile` can treat it as any other."""
        model = self.model
        gap = self.gap
        state_names = self.first.state_names

        def run(arguments: Sequence[Any], state: Sequence[Any]) -> list[Any]:
            passed = iter(arguments)
            signature = model.signature
            leaves = [slot.value if isinstance(slot, FixedSlot) else next(passed) for slot in signature.slots]
            results = run_unfused(model, leaves, dict(zip(state_names, state, strict=True)))
            if gap.reason is None:
                gap.note(gap_at(model, signature.check(leaves), "`compile` did not foresee them"))
            return results

        arguments = [Opaque(f"argument{number}") for number in range(model.passed)]
        weights = {name: Opaque(name) for name in model.inputs}
        results = [Opaque(f"result{number}") for number in range(len(self.first.results))]
        call = CallAten(run, (arguments, [weights[name] for name in state_names]), {}, _WHOLE_GRAPH, results)
        host = HostProgram((*arguments, *weights.values()), (call,), tuple(results))
        mutated = sorted({at for each in self.versions for at in each.plan.mutated})
        return VersionPlan(host, Freezing([], HostProgram((), (), ()), [], []), [], Region({}, []), mutated, {})


def _imports_dynamo(instruction: object) -> bool:
    """Whether PyTorch would import Dynamo in its first call, as it does for a custom op or control flow."""
    function = instruction.function if isinstance(instruction, CallAten) else None
    is_op = isinstance(function, torch_private.OpOverload | torch_private.HigherOrderOperator)
    return is_op and getattr(function, "namespace", None) != "aten"


def _started(
    assembler: ThreadPoolExecutor,
    model: Model,
    traced: Traced,
    state: Sequence[int],
    target: AnyTarget,
    schedules: Schedules,
) -> Future[CompiledVersion]:
    try:
        future = assembler.submit(start_version(model, traced, state, target, schedules))
    except CompileError as error:
        future = Future()
        future.set_exception(error)
    if schedules.tunes:  # the next version's timings need the cores
        wait([future])
    return future


def build(model: Model, target: AnyTarget, schedules: Schedules, first: Traced | None = None) -> Executables:
    """Compiles each version of a model. `first` is its trace at the example's sizes, if that has been made."""
    found = Enumeration(model, first)
    gap = found.gap
    versions = []
    # LLVM lets go of the GIL, so it assembles one version while Python lowers the next.
    with ThreadPoolExecutor(1) as assembler:
        started = [_started(assembler, model, each, found.state, target, schedules) for each in found.versions]
    for number, future in enumerate(started):
        try:
            versions.append(future.result())
        except CompileError as error:
            if number == 0:
                raise
            # A fault at sizes that may never come must not cost the user those that do.
            gap = gap or f"no version was compiled for some sizes, because the compiler failed there: {error}"
    return Executables(model, target, versions, gap, schedules.winners)
