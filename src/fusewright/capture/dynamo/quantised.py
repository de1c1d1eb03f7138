"""`quantize` under `freeze`. Instances of a module share a graph, so each has its weights rounded when first called."""

import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.capture.dynamo.weights import Weight
from fusewright.capture.quantise.graphs import further_parts, with_rounded_inputs
from fusewright.capture.quantise.observe import Observer
from fusewright.capture.quantise.plan import Choice, Plan, plan_quantisation
from fusewright.capture.quantise.rounding import (
    Part,
    Rounded,
    round_family,
    round_float,
)
from fusewright.runtime.frozen import PerWeights, Runner
from fusewright.runtime.threads import fork_safe
from fusewright.support import torch_private
from fusewright.support.options import Quantize
from fusewright.support.progress import with_progress
from fusewright.support.trace import Trace
from fusewright.targets import AnyTarget

# Shared by all graphs. An entry lives only as long as some program holds it for weights that still exist.
_rounded: weakref.WeakValueDictionary[object, Rounded] = weakref.WeakValueDictionary()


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
    plan = plan_quantisation(graph.graph, names, quantize, target)
    own = len(graph.graph.find_nodes(op="placeholder"))
    main = compile_graph(with_rounded_inputs(graph, plan), [*weights, *range(own, own + len(further_parts(plan)))])
    return QuantisedProgram(main, graph, plan, weights)


class QuantisedProgram:
    """Calls `main`, which was compiled from `with_rounded_inputs`. It keeps `module` to run it on noise."""

    def __init__(self, main: Runner, module: fx.GraphModule, plan: Plan, weights: Collection[int]) -> None:
        self._main, self._module, self._plan, self._weights = main, module, plan, set(weights)
        self._positions = [each.position for each in plan.choices if each.format]
        self._bound = PerWeights[tuple[list[torch.Tensor], list[torch.Tensor], list[Rounded]]]()

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        weights = [arguments[at] for at in self._positions]
        replacements, further, _ = self._bound.get(weights, lambda: self._bind(arguments))
        passed = [*arguments, *further]
        for at, replacement in zip(self._positions, replacements, strict=True):
            passed[at] = replacement
        return self._main(passed)

    def _bind(self, arguments: Sequence[Any]) -> tuple[list[torch.Tensor], list[torch.Tensor], list[Rounded]]:
        plan, observer = self._plan, Observer(self._plan.families, calibrates=False)

        @functools.cache
        def observed() -> Observer:
            uses = {each.position: each.use for family in plan.families for each in family}
            observer.run_on_noise(self._module, uses, lambda _: arguments, self._weights)
            return observer

        def family_at(number: int) -> Rounded:
            return round_family(plan.families[number], arguments.__getitem__, observed().seen[number])

        work: list[tuple[Sequence[Choice], Callable[[], Rounded]]] = [
            ([each], functools.partial(round_float, each, arguments[each.position]))
            for each in plan.choices
            if each.integers is None
        ]
        work += [(family, functools.partial(family_at, number)) for number, family in enumerate(plan.families)]
        parts: dict[Part, torch.Tensor] = {}
        held = []
        with torch.inference_mode(False), torch.no_grad(), torch_private.DisableAutocast(), fork_safe():
            for choices, make in with_progress(work, "Quantising"):
                held.append(rounded := _round_once(choices, arguments, make))
                # Another graph may have had these weights at other positions.
                moved = dict(zip(rounded.reports, (each.position for each in choices), strict=True))
                parts |= {(moved[at], suffix): tensor for (at, suffix), tensor in rounded.parts.items()}
        lines = (str(report) for each in held for report in each.reports.values())
        Trace().record("weights.txt", "perf_hints", lambda: "\n".join(lines))
        return [parts[at, ""] for at in self._positions], [parts[each] for each in further_parts(plan)], held


def _round_once(choices: Sequence[Choice], arguments: Sequence[Any], make: Callable[[], Rounded]) -> Rounded:
    key = tuple((*torch_private.contents(arguments[each.position]), each.use.matrix, each.format) for each in choices)
    if (rounded := _rounded.get(key)) is None:
        rounded = _rounded[key] = make()
    return rounded
