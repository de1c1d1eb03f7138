"""`quantize` for a Program: makes of a captured model one whose weights are the rounded ones."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fusewright.capture.export.retrace import Traced, retrace
from fusewright.capture.quantise.compiled import decoded_weights
from fusewright.capture.quantise.driver import Rounded, round_weights
from fusewright.capture.quantise.graphs import copy_of, decode_in_graph, further_parts, with_rounded_inputs
from fusewright.capture.quantise.plan import Part, Plan, asked_format, plan_quantisation, public_name
from fusewright.capture.quantise.trials import TracedTrial, Trial, Trials
from fusewright.capture.quantise.uses import find_uses
from fusewright.program.interpreter import Deferred
from fusewright.program.model import Case, Model
from fusewright.program.signature import FixedSlot, TensorSlot, made_up
from fusewright.program.sizes import Symbols
from fusewright.program.weights import WeightFacts, Weights, laid_out, room_for_codes
from fusewright.runtime.pages import trim_heap
from fusewright.serving.calibration import calibration_trials, checked_call
from fusewright.support.errors import ArgumentError, WeightError
from fusewright.support.options import Quantize
from fusewright.targets import AnyTarget


def quantised(
    model: Model, quantize: Quantize, calibration: Iterator[Any] | None, target: AnyTarget, examples: Sequence[Any]
) -> tuple[Model, Traced]:
    """The new model, and its trace at the example's sizes. It borrows from the old one, which stays as it is."""
    _refuse_to_round_again(model, quantize)
    traced = retrace(model, model.signature.examples)
    names = dict(enumerate(model.inputs, model.passed))
    plan = _plan(model, traced, quantize, target, calibrates=calibration is not None)
    trials = _TracedCalls(model, plan, traced).trials(examples, calibration)
    room = room_for_parts(_rounded_slots(model.weights.slots, names, plan), names)
    rounded = round_weights(plan, lambda at: model.weights[names[at]], trials, room=room)

    trim_heap()

    layouts = {at: node.meta["val"] for at, node in enumerate(traced.graph.graph.find_nodes(op="placeholder"))}
    cases = []
    for case in model.cases:
        graph = copy_of(case.graph.graph)
        decode_in_graph(graph, rounded.plan, _inputs_of(graph, model), layouts)
        cases.append(Case.of(fx.GraphModule(case.graph, graph), case.conditions))
    reports = {each.name: each for each in (*model.rounded, *rounded.reports)}
    model = replace(model, weights=_weights(model.weights, names, rounded), cases=cases, rounded=[*reports.values()])
    return model, replace(traced, graph=with_rounded_inputs(traced.graph, rounded.plan))


def _refuse_to_round_again(model: Model, quantize: Quantize) -> None:
    for name, weight in decoded_weights(model).items():
        names = model.weights.facts.all_names(name)
        if all(asked_format(quantize, each) for each in names):
            raise WeightError(
                f"cannot quantize {names[0]}, which is already {public_name(weight.format)}: rounding it again "
                "would add a second error to the first. Start from the model, or from a program that was compiled "
                "without quantize"
            )


def _inputs_of(graph: fx.Graph, model: Model) -> dict[int, fx.Node]:
    """The inputs of a captured graph, numbered so that each weight has its position in a trace."""
    return dict(enumerate(graph.find_nodes(op="placeholder"), model.passed - len(model.signature.slots)))


def _plan(model: Model, traced: Traced, quantize: Quantize, target: AnyTarget, *, calibrates: bool) -> Plan:
    facts = model.weights.facts
    names = dict(enumerate(model.inputs, model.passed))
    written = set(traced.mutated)
    for case in model.cases[1:]:
        inputs = _inputs_of(case.graph.graph, model)
        written.update(at for at in names if case.aliases.may_be_written(inputs[at]))
    frozen = {at: facts.all_names(name) for at, name in names.items() if at not in written}
    tables = [at for at, name in names.items() if name in facts.tables]
    return plan_quantisation(
        traced.graph.graph, frozen, quantize, target, range(model.passed), tables, calibrates=calibrates
    )


def _name_of(part: Part, names: Mapping[int, str]) -> str:
    at, suffix = part
    return f"{names[at]}.{suffix}" if suffix else names[at]


def room_for_parts(slots: Mapping[str, TensorSlot], names: Mapping[int, str]) -> dict[Part, torch.Tensor]:
    """`room_for_codes`, by the positions that `names` gives the weights."""
    room = room_for_codes(slots)
    parts = [(at, suffix) for at in names for suffix in ("", "scales")]
    return {part: room[_name_of(part, names)] for part in parts if _name_of(part, names) in room}


def _rounded_slots(slots: Mapping[str, TensorSlot], names: Mapping[int, str], plan: Plan) -> dict[str, TensorSlot]:
    """The slots of a model whose weights have the plan's formats, in the order of its graph's inputs."""
    of_parts: dict[Part, TensorSlot] = {}
    for choice in plan.choices:
        at = choice.position
        if choice.integers is not None:
            parts = zip(("", "scales", "factors"), choice.integers.parts(choice.use.matrix.sizes), strict=True)
            for suffix, (dtype, sizes) in parts:
                of_parts[at, suffix] = TensorSlot(dtype, list(sizes), list(range(len(sizes))), torch.device("cpu"))
        elif choice.format is not None:
            of_parts[at, ""] = replace(slots[names[at]], dtype=torch.bfloat16)
    own = {name: of_parts.get((at, ""), slots[name]) for at, name in names.items()}
    return own | {_name_of(part, names): of_parts[part] for part in further_parts(plan)}


def _weights(old: Weights, names: Mapping[int, str], rounded: Rounded) -> Weights:
    tensors = {_name_of(part, names): tensor for part, tensor in rounded.parts.items()}
    facts = with_rounding(old.facts, names, rounded)
    return Weights(_rounded_slots(old.slots, names, rounded.plan), tensors, facts, old.lent(but=tensors))


def with_rounding(facts: WeightFacts, names: Mapping[int, str], rounded: Rounded) -> WeightFacts:
    """The facts, with those of these weights that rounding other values of them will need."""
    weights = {names[at]: rounded.weights[at] for at in rounded.plan.uses}
    centred = [names[at] for at, use in rounded.plan.uses.items() if use.is_centred_later]
    return replace(
        facts,
        on_raw_inputs={*facts.on_raw_inputs, *(name for name, each in weights.items() if each.reads_raw_inputs)},
        centred_later={*facts.centred_later, *centred},
        fitted={*facts.fitted, *(name for name, each in weights.items() if each.is_fitted)},
    )


class _TracedCalls:
    """Makes trials of calls. Each runs a trace that suits its sizes, which is made if none does."""

    def __init__(self, model: Model, plan: Plan, first: Traced) -> None:
        self._model = model
        self._positions = list(plan.uses)
        self._traces = [(first, plan.uses)]

    def trials(self, examples: Iterable[Any], calibration: Iterator[Any] | None) -> Trials:
        signature = self._model.signature
        calibrating = None if calibration is None else calibration_trials(signature, calibration, self._trial)
        return Trials(self._made_up, self._fitting(examples), calibrating)

    def _made_up(self, value: int) -> Trial:
        signature = self._model.signature
        return self._trial([made_up(slot, signature.examples, value) for slot in signature.slots], signature.examples)

    def _fitting(self, examples: Iterable[Any]) -> Iterator[Trial]:
        """Those of the examples that can be run. An ExportedProgram needs none, and its own may have no data."""
        for example in examples:
            with contextlib.suppress(ArgumentError):
                yield self._trial(*checked_call(self._model.signature, example))

    def _trial(self, leaves: Sequence[Any], symbols: Symbols) -> Trial:
        model = self._model
        weights = model.weights
        if not any(symbols in traced.region for traced, _ in self._traces):
            traced = retrace(model, symbols)
            self._traces.append((traced, find_uses(traced.graph.graph, self._positions)))
        traced, uses = next(each for each in self._traces if symbols in each[0].region)
        # Whatever the graph may write into is a copy.
        passed = [
            laid_out(leaf, slot) if isinstance(slot, TensorSlot) else leaf
            for slot, leaf in zip(model.signature.slots, leaves, strict=True)
            if not isinstance(slot, FixedSlot)
        ]
        derived = [symbols[name] for name in model.signature.derived_symbols]
        held = [
            laid_out(weights[name], weights.slots[name])
            if at in traced.mutated
            else Deferred(functools.partial(weights.__getitem__, name))
            for at, name in enumerate(model.inputs, model.passed)
        ]
        return TracedTrial(traced.graph, [*passed, *derived, *held], range(model.passed), uses)
