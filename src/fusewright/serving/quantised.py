"""`quantize` and `calibration` for a Program: makes of a captured model one whose weights are the rounded ones."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fusewright.capture.export.retrace import Traced, retrace
from fusewright.capture.quantise.graphs import decode_in_graph, further_parts, with_rounded_inputs
from fusewright.capture.quantise.observe import Observer
from fusewright.capture.quantise.plan import Plan, plan_quantisation
from fusewright.capture.quantise.rounding import Rounded, Rounder
from fusewright.capture.quantise.uses import Use, find_uses
from fusewright.program.model import Case, Model
from fusewright.program.signature import FixedSlot, Signature, Symbols, TensorSlot, made_up
from fusewright.program.weights import Weights, laid_out, room_for_codes
from fusewright.support.errors import ArgumentError, OptionError
from fusewright.support.options import Quantize
from fusewright.support.progress import with_progress
from fusewright.targets import AnyTarget

_NO_CALL = object()


def checked_calibration(calibration: object, quantize: Quantize) -> Iterator[Any] | None:
    """Before any long work."""
    if calibration is None:
        return None
    if quantize is None:
        raise OptionError("calibration serves only quantize, which is not given")
    if not isinstance(calibration, Iterable) or isinstance(calibration, torch.Tensor | Mapping | str):
        raise OptionError(
            f"calibration must be an iterable of example calls, such as [(x,), (y,)], not {type(calibration).__name__}"
        )
    if (first := next(calls := iter(calibration), _NO_CALL)) is _NO_CALL:
        raise OptionError("calibration holds no call")
    return itertools.chain([first], calls)


def examples_of(source: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The example calls that `compile` was given: its arguments, and those that an ExportedProgram holds."""
    held = source.example_inputs if isinstance(source, torch.export.ExportedProgram) else None
    return [(args, kwargs), *([held] if held else [])]


def quantised(
    model: Model, quantize: Quantize, calibration: Iterator[Any] | None, target: AnyTarget, examples: Sequence[Any]
) -> tuple[Model, Traced]:
    """The new model, and its trace at the example's sizes.

    The old model may hold the user's own tensors, which the new one does not. It is used up.
    """
    signature, weights, traced = model.signature, model.weights, retrace(model, model.signature.examples)
    names = dict(enumerate(model.inputs, model.passed))
    inputs_of = {
        case: dict(enumerate(case.graph.graph.find_nodes(op="placeholder"), model.passed - len(signature.slots)))
        for case in model.cases
    }
    written = {at for case in model.cases[1:] for at in names if case.aliases.may_be_written(inputs_of[case][at])}
    frozen = {at: weights.facts.all_names(name) for at, name in names.items() if at not in {*traced.mutated, *written}}
    tables = [at for at, name in names.items() if name in weights.facts.tables]
    plan = plan_quantisation(traced.graph.graph, frozen, quantize, target, range(model.passed), tables)

    observer = Observer(plan.families, calibrates=calibration is not None)
    calls = _Calls(model, plan, traced)
    if calibration is not None:
        _calibrate(observer, calls, calibration)
    elif plan.uses:
        observer.run_on_noise(traced.graph, plan.uses, lambda value: _made_up_inputs(model, traced, value), names)
    for example in examples if plan.uses else ():
        # An ExportedProgram needs no example, and the one that it holds may have no data.
        with contextlib.suppress(ArgumentError):
            observer.run_on_example(*calls.prepared(example), names)
    rounder = Rounder(plan, lambda at: weights[names[at]], observer)
    rounded = rounder.round_all(rounder.round_group)
    plan = rounded.plan

    for case in model.cases:
        decode_in_graph(case.graph.graph, plan, inputs_of[case], {at: weights[name] for at, name in names.items()})
        case.graph.recompile()
    cases = [Case.of(case.graph, case.conditions) for case in model.cases]
    model = replace(model, weights=_own_weights(weights, names, rounded), cases=cases, rounded=rounded.reports)
    return model, replace(traced, graph=with_rounded_inputs(traced.graph, plan))


def _own_weights(weights: Weights, names: Mapping[int, str], rounded: Rounded) -> Weights:
    slots, tensors = dict(weights.slots), dict[str, torch.Tensor]()
    for at, suffix in (*((at, "") for at in names), *further_parts(rounded.plan)):
        name = f"{names[at]}.{suffix}" if suffix else names[at]
        if (part := rounded.parts.pop((at, suffix), None)) is None:
            tensors[name] = laid_out(weights[name], slots[name])
        else:
            is_same_shape = not suffix and part.is_floating_point()
            slots[name] = replace(slots[name], dtype=part.dtype) if is_same_shape else _contiguous(part)
            tensors[name] = part
    for name, place in room_for_codes(slots).items():
        tensors[name] = place.copy_(tensors[name])
    return Weights(slots, tensors, weights.facts)


def _contiguous(tensor: torch.Tensor) -> TensorSlot:
    return TensorSlot(tensor.dtype, list(tensor.shape), list(range(tensor.dim())), tensor.device)


def _inputs(model: Model, traced: Traced, leaves: Sequence[Any], symbols: Symbols) -> list[Any]:
    """Whatever the graph may write into is a copy."""
    signature, weights = model.signature, model.weights
    passed = [
        laid_out(leaf, slot) if isinstance(slot, TensorSlot) else leaf
        for slot, leaf in zip(signature.slots, leaves, strict=True)
        if not isinstance(slot, FixedSlot)
    ]
    held = [
        laid_out(weights[name], weights.slots[name]) if at in traced.mutated else weights[name]
        for at, name in enumerate(model.inputs, model.passed)
    ]
    return [*passed, *(symbols[name] for name in signature.derived_symbols), *held]


def _made_up_inputs(model: Model, traced: Traced, value: int) -> list[Any]:
    symbols = model.signature.examples
    return _inputs(model, traced, [made_up(slot, symbols, value) for slot in model.signature.slots], symbols)


class _Calls:
    """Finds the trace that suits a call's sizes, and makes one where none does."""

    def __init__(self, model: Model, plan: Plan, first: Traced) -> None:
        self._model, self._positions, self._versions = model, list(plan.uses), [first]

    def prepared(self, call: Any) -> tuple[fx.GraphModule, dict[int, Use], list[Any]]:
        """The graph, its uses of the weights that are to be rounded, and its inputs."""
        leaves, symbols = _checked_call(self._model.signature, call)
        if any(isinstance(each, torch.Tensor) and each.untyped_storage().device.type == "meta" for each in leaves):
            raise ArgumentError("a tensor has no data")
        if (traced := next((each for each in self._versions if symbols in each.region), None)) is None:
            self._versions.append(traced := retrace(self._model, symbols))
        uses = find_uses(traced.graph.graph, self._positions)
        return traced.graph, uses, _inputs(self._model, traced, leaves, symbols)


def _calibrate(observer: Observer, calls: _Calls, calibration: Iterator[Any]) -> None:
    for number, call in enumerate(with_progress(calibration, "Calibrating")):
        try:
            prepared = calls.prepared(call)
        except ArgumentError as error:
            raise ArgumentError(f"calibration call {number} does not fit the program: {error}") from None
        try:
            observer.calibrate(*prepared)
        except (RuntimeError, IndexError, ValueError) as error:
            raise ArgumentError(f"calibration call {number} fails: {error}") from error


def _checked_call(signature: Signature, call: Any) -> tuple[list[Any], Symbols]:
    """A call is a tuple of arguments, a dict of them, a pair of those, or the only argument."""
    forms: list[tuple[Any, Any]] = [((), call)] if isinstance(call, Mapping) else []
    if isinstance(call, tuple | list):
        is_pair = len(call) == 2 and isinstance(call[0], tuple | list) and isinstance(call[1], Mapping)
        forms += [(call[0], call[1]), (call, {})] if is_pair else [(call, {})]
    errors = []
    forms.append(((call,), {}))
    for args, kwargs in forms:
        try:
            return (leaves := signature.flatten(args, kwargs)), signature.check(leaves)
        except ArgumentError as error:
            errors.append(error)
    raise errors[0]
