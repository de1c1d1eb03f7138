"""`load_state_dict`: makes of a model one with other values for its weights, in the formats that its code reads."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.capture.export.export import ROOT
from fusewright.capture.quantise.compiled import CapturedTrial, Decoded, decoded_weights, final_plan
from fusewright.capture.quantise.driver import round_weights
from fusewright.capture.quantise.trials import Trial, Trials
from fusewright.program.interpreter import Deferred
from fusewright.program.model import Model
from fusewright.program.signature import TensorSlot, made_up
from fusewright.program.sizes import Symbols
from fusewright.program.weights import WeightFacts, Weights, as_slot, laid_out
from fusewright.serving.calibration import calibration_trials
from fusewright.serving.quantised import room_for_parts, with_rounding
from fusewright.support import torch_private
from fusewright.support.errors import OptionError, WeightError

_MOST_NAMES_SHOWN = 8


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict` returns, as it does for a module."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class NewWeights(NamedTuple):
    """A model that borrows the weights of a state dict, the names of those that were `given`, and the keys at fault."""

    model: Model
    given: Collection[str]
    keys: IncompatibleKeys


def with_state_dict(model: Model, state: Any, calibration: Iterator[Any] | None, *, strict: bool) -> NewWeights:
    """The model with the weights of a state dict. The old one stays as it is."""
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict takes a dict of tensors, not {type(state).__name__}")
    old = model.weights
    if hooked := sorted(old.facts.set_by_hooks):
        raise WeightError(
            f"a hook of the model's stands between {_listed(hooked)} and its state dict, and a program cannot run "
            "that. Load the state dict into the model, and compile it again"
        )
    decoded = decoded_weights(model)
    if calibration is not None and not decoded:
        raise OptionError("calibration serves only quantize, and the program has no rounded weight")
    further = {name for each in decoded.values() for name in (each.scales, each.factors)}
    slots = {name: decoded[name].slot if name in decoded else old.slots[name] for name in old.slots}
    slots = {name: slot for name, slot in slots.items() if name not in further}
    keys_of = {name: _keys_in(state, old.facts, name) for name in slots}
    keys = _incompatible_keys(old.facts, state, keys_of)
    if strict:
        _refuse_incompatible(old.facts, keys, decoded)
        if state and slots and not any(keys_of.values()) and old.facts.keys is None:
            raise WeightError(f"the state dict has none of the program's weights, which are {_listed(list(slots))}")
    given = {name: _checked(state, own, slots[name]) for name, own in keys_of.items() if own}

    borrowed = old.lent()
    borrowed |= {name: tensor.detach for name, tensor in given.items() if name not in decoded}
    model = replace(model, weights=Weights(old.slots, {}, old.facts, borrowed))
    if not decoded.keys().isdisjoint(given):
        model = _with_rounded(model, decoded, given, calibration)
    return NewWeights(model, given.keys(), keys)


def _keys_in(state: Mapping[Any, Any], facts: WeightFacts, name: str) -> list[str]:
    """The keys under which the state has a weight."""
    if facts.keys is None:
        # Archives that have no keys also dropped this prefix from the names of an ExportedProgram.
        return [key for key in (name, f"{ROOT}.{name}") if key in state][:1]
    return [key for key in facts.all_names(name) if key in state]


def _incompatible_keys(
    facts: WeightFacts, state: Mapping[Any, Any], keys_of: Mapping[str, Sequence[str]]
) -> IncompatibleKeys:
    """A weight is missing if the state has none of its names. A key that no graph reads is never missing."""
    absent = [name for name, own in keys_of.items() if not own]
    if facts.keys is None:
        return IncompatibleKeys(absent, [])
    expected = set(facts.keys)
    missing = [key for name in absent for key in facts.all_names(name) if key in expected]
    known = expected.union(*keys_of.values())
    return IncompatibleKeys(missing, [key for key in state if key not in known])


def _refuse_incompatible(facts: WeightFacts, keys: IncompatibleKeys, rounded: Collection[str]) -> None:
    missing = keys.missing_keys
    if facts.keys is None:
        # Such an archive does not say which weights no state dict has, so only those that look learnt are demanded.
        missing = [
            name for name in missing if name in rounded or any(w in name.rpartition(".")[2] for w in ("weight", "bias"))
        ]
    lists = (("lacks", missing), ("has keys that the model does not:", keys.unexpected_keys))
    faults = [f"{what} {_listed(names)}" for what, names in lists if names]
    if faults:
        advice = "With strict=False, the rest is loaded"
        if facts.keys is not None and not facts.keys:
            advice = "Weights have their names only if a module, or a method of one, is what was compiled"
        elif views := [name for name in missing if name in facts.overlapping]:
            advice = (
                f"The model's {views[0]} shares memory with another weight, but the program's is a copy, so give it too"
            )
        raise WeightError(f"the state dict {', and '.join(faults)}. {advice}")


def _listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MOST_NAMES_SHOWN} more" if len(names) > _MOST_NAMES_SHOWN else ""
    return ", ".join(map(str, names[:_MOST_NAMES_SHOWN])) + more


def _checked(state: Mapping[str, Any], keys: Sequence[str], slot: TensorSlot) -> Tensor:
    """The value of a weight, which the state has under these keys."""
    for key in keys:
        value = state[key]
        if not isinstance(value, Tensor):
            raise WeightError(f"{key} must be a tensor, but got {type(value).__name__}")
        is_plain = value.layout == torch.strided and not (value.is_nested or value.is_quantized or value.is_meta)
        if not is_plain or not torch_private.has_own_memory(value):
            raise WeightError(f"{key} must be a strided tensor with plain data of its own")
        if list(value.shape) != list(slot.sizes):
            raise WeightError(f"{key} must have shape {list(slot.sizes)}, but got {list(value.shape)}")
        if value.is_complex() and not slot.dtype.is_complex:
            raise WeightError(f"{key} must be real, but got {value.dtype}")
    first: Tensor = state[keys[0]]
    for key in keys[1:]:
        if not _are_equal(first, state[key], slot):
            raise WeightError(f"{keys[0]} and {key} are one tied weight in the program, but differ in the state dict")
    return first


def _are_equal(one: Tensor, other: Tensor, slot: TensorSlot) -> bool:
    if (one.data_ptr(), one.dtype, one.stride()) == (other.data_ptr(), other.dtype, other.stride()):
        return True
    one = as_slot(one, slot)
    other = as_slot(other, slot)
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def _with_rounded(
    model: Model, decoded: Mapping[str, Decoded], given: Mapping[str, Tensor], calibration: Iterator[Any] | None
) -> Model:
    """Rounds the given weights that the model holds rounded. Its other weights are the new ones already."""
    old = model.weights
    plan = final_plan(model, decoded, given, calibrates=calibration is not None)
    names = {each.position: model.inputs[each.position] for each in plan.choices}
    leaves = len(model.signature.slots)

    def weight_at(position: int) -> Tensor:
        return as_slot(given[names[position]].detach(), decoded[names[position]].slot)

    def trial_of(arguments: Sequence[Any], symbols: Symbols) -> Trial:
        case = model.case_for(symbols)
        slots = zip(model.signature.slots, arguments, strict=True)
        passed = [laid_out(leaf, slot) if isinstance(slot, TensorSlot) else leaf for slot, leaf in slots]
        inputs = zip(old.slots, case.graph.graph.find_nodes(op="placeholder")[leaves:], strict=True)
        held = [
            None if at in names else Deferred(functools.partial(fetch, name, case.aliases.may_be_written(node)))
            for at, (name, node) in enumerate(inputs)
        ]
        replaced = {leaves + at: at for at in names}
        return CapturedTrial(case.graph, [*passed, *held], range(leaves), replaced, weight_at, plan)

    def fetch(name: str, may_be_written: bool) -> Tensor:
        # Batch norm writes its vectors without saying so.
        is_copied = may_be_written or len(old.slots[name].sizes) < 2
        return laid_out(old[name], old.slots[name]) if is_copied else old[name]

    def made_up_trial(value: int) -> Trial:
        symbols = model.signature.examples
        return trial_of([made_up(slot, symbols, value) for slot in model.signature.slots], symbols)

    calibrating = None if calibration is None else calibration_trials(model.signature, calibration, trial_of)
    own = {part: old.slots[part] for name in names.values() for part in (name, decoded[name].scales) if part}
    trials = Trials(made_up_trial, calibration=calibrating)
    rounded = round_weights(plan, weight_at, trials, room=room_for_parts(own, names))

    tensors = {}
    for (at, suffix), tensor in rounded.parts.items():
        name = getattr(decoded[names[at]], suffix) if suffix else names[at]
        # The formats came from a graph, which may be someone else's, and code relies on the slots.
        if (tensor.dtype, list(tensor.shape)) != (old.slots[name].dtype, list(old.slots[name].sizes)):
            raise WeightError(f"the program's graph and its weights disagree about the format of {name}")
        tensors[name] = as_slot(tensor, old.slots[name])
    borrowed = old.lent(but=tensors)
    errors = {each.name: each.error for each in rounded.reports}
    reports = [replace(each, error=errors.get(each.name, each.error)) for each in model.rounded]
    weights = Weights(old.slots, tensors, with_rounding(old.facts, names, rounded), borrowed)
    return replace(model, weights=weights, rounded=reports)
