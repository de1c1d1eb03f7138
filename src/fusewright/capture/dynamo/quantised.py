"""`quantize` under `freeze`. Instances of a module share a graph, so each has its weights rounded when first called.

Only that call shows which layers must stay wide. The graph is compiled again for each set of formats that comes of it.
"""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.capture.dynamo.weights import Weight
from fusewright.capture.export.export import as_inference
from fusewright.capture.quantise.driver import Rounded, Shared, round_weights
from fusewright.capture.quantise.graphs import further_parts, with_rounded_inputs
from fusewright.capture.quantise.plan import Choice, Plan, plan_quantisation
from fusewright.capture.quantise.rounding import RoundedGroup
from fusewright.capture.quantise.trials import TracedTrial, Trials
from fusewright.runtime import updates
from fusewright.runtime.frozen import PerWeights, Runner
from fusewright.runtime.threads import fork_safe
from fusewright.support import torch_private
from fusewright.support.options import Quantize
from fusewright.support.trace import Trace
from fusewright.targets import AnyTarget

# Shared by all graphs. An entry lives only as long as some program holds it for weights that still exist.
_rounded: weakref.WeakValueDictionary[object, RoundedGroup] = weakref.WeakValueDictionary()


def quantised(
    graph: fx.GraphModule,
    weights: Mapping[int, Weight],
    quantize: Quantize,
    target: AnyTarget,
    compile_graph: Callable[[fx.GraphModule, Collection[int]], Runner],
) -> Runner:
    """Runs an inference graph with its parameters rounded. `compile_graph` takes a graph and its frozen inputs."""
    # A buffer may be a cache, which another graph writes.
    names = {at: [each.name] for at, each in weights.items() if each.is_parameter}
    own = len(graph.graph.find_nodes(op="placeholder"))
    plan = plan_quantisation(graph.graph, names, quantize, target, [at for at in range(own) if at not in weights])
    programs: dict[tuple[str | None, ...], Runner] = {}

    def program_for(plan: Plan) -> Runner:
        if (formats := tuple(each.format for each in plan.choices)) not in programs:
            frozen = [*weights, *range(own, own + len(further_parts(plan)))]
            programs[formats] = compile_graph(with_rounded_inputs(graph, plan), frozen)
        return programs[formats]

    # Most instances get the planned formats, and a fault in compiling should show while Dynamo compiles.
    program_for(plan)
    return QuantisedProgram(program_for, graph, plan, weights)


class _Bound(NamedTuple):
    """What one set of weights is run with. `groups` keeps their entries in `_rounded` alive."""

    main: Runner
    replacements: dict[int, torch.Tensor]
    further: list[torch.Tensor]
    groups: list[RoundedGroup]


class QuantisedProgram:
    """Calls a program that was compiled from `with_rounded_inputs`. It keeps `module` to observe that."""

    def __init__(
        self, program_for: Callable[[Plan], Runner], module: fx.GraphModule, plan: Plan, weights: Collection[int]
    ) -> None:
        self._program_for = program_for
        self._module = module
        self._plan = plan
        self._weights = set(weights)
        self._positions = list(plan.uses)
        self._bound = PerWeights[_Bound]()

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        weights = [arguments[at] for at in self._positions]
        bound = self._bound.get(weights, lambda: self._bind(arguments))
        passed = [*arguments, *bound.further]
        for at, replacement in bound.replacements.items():
            passed[at] = replacement
        return bound.main(passed)

    def _bind(self, arguments: Sequence[Any]) -> _Bound:
        with as_inference(tests_size_one=False), torch_private.DisableAutocast(), fork_safe():
            rounded = self._round(arguments)
            main = self._program_for(rounded.plan)
        Trace().record("weights.txt", "perf_hints", lambda: "\n".join(map(str, rounded.reports)))
        replacements = {at: rounded.parts[at, ""] for at in rounded.plan.uses}
        return _Bound(main, replacements, [rounded.parts[each] for each in further_parts(rounded.plan)], rounded.groups)

    def _round(self, arguments: Sequence[Any]) -> Rounded:
        def key(group: Sequence[Choice]) -> object:
            return tuple((updates.identity(arguments[each.position]), each.use.matrix, each.format) for each in group)

        passed = {at for at in range(len(arguments)) if at not in self._weights}
        call = TracedTrial(self._module, arguments, passed, self._plan.uses)
        trials = Trials(lambda _: call, examples=[replace(call, inputs=self._with_copies(arguments))])
        return round_weights(self._plan, arguments.__getitem__, trials, shared=Shared(_rounded, key))

    def _with_copies(self, arguments: Sequence[Any]) -> list[Any]:
        """The graph may write into any tensor but a weight."""
        return [
            each.clone() if isinstance(each, torch.Tensor) and at not in self._weights else each
            for at, each in enumerate(arguments)
        ]
