"""Judges the backend on OpInfo samples. Eager is the oracle, and `aot_eager` shows which faults are PyTorch's."""

import contextlib
import warnings

import torch
from differences import Difference, compiled_graphs, describe, is_same_failure, raised, why_not_close
from long_runs import EXCLUDED, FAILED, NOT_COMPILED, PASSED, SHARED
from torch.testing._comparison import default_tolerances

from conformance.samples import (
    OPS,
    compiling,
    observe,
    observe_together,
    samples_of,
    strides,
    variants_of,
    without_reseeding,
)
from fusewright.lowering.table import RULES

_SAMPLES_PER_GRAPH = 24
_COUNTED = "counted"
_RANDOM = "random or uninitialised, so compared by shape and dtype"
_WIDENED = "differ from eager, but are as near to float64"
_TRACED = "have the strides that tracing gives, not eager's"
_BROKEN_UP = "could be traced only with a graph break where sizes depend on data"
_RAISES = "raises"


def _dense(tensor):
    return tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()


def _aliasing(seen):
    tensors = [each for each in seen.inputs + seen.outputs if each.layout == torch.strided and each.numel()]
    storages = [each.untyped_storage().data_ptr() for each in tensors]
    return [storages.index(storage) for storage in storages]


def as_accurate(got, wanted, exact):
    """Whether `got` is within the tolerance of a float64 result, or at most twice as far as eager is at its worst."""
    if not got.is_floating_point() or exact.shape != got.shape:
        return False
    rtol, atol = default_tolerances(got.dtype)
    eager_error = (wanted.double() - exact).abs().nan_to_num(0, 0, 0).max().item()
    near_exact = torch.isclose(got.double(), exact.double(), rtol, atol + 2 * eager_error, equal_nan=True)
    return bool((near_exact | torch.isclose(got, wanted, rtol, atol, equal_nan=True)).all())


class _Oracle:
    def __init__(self, sample):
        state = torch.get_rng_state()
        self.sample, self._eager = sample, observe(sample)
        # Older versions of PyTorch have no such mark.
        is_marked = getattr(sample.op, "has_nondeterministic_output", "empty" in sample.op.name)
        self._is_random = is_marked or not torch.equal(state, torch.get_rng_state())

    def _is_as_accurate(self, name, got, wanted):
        with contextlib.suppress(RuntimeError, KeyError):
            return as_accurate(got, wanted, _dense(observe(self.sample, widen=True).tensors[name]))
        return False

    def compare(self, seen):
        """How `seen` is wrong, if at all, and remarks on how it was judged."""
        found, expected = seen.tensors, self._eager.tensors
        if found.keys() != expected.keys():
            return {"results": Difference(f"are {list(found)}, not {list(expected)}", list(found))}, []
        failure, remarks = {}, {_RANDOM} if self._is_random else set()
        for name in expected:
            got, wanted = _dense(found[name]), _dense(expected[name])
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                failure[name] = Difference(f"is {got.dtype}{list(got.shape)}", (got.shape, got.dtype))
            elif not self._is_random and (why := why_not_close(got, wanted)):
                if self._is_as_accurate(name, got, wanted):
                    remarks.add(_WIDENED)
                else:
                    failure[name] = Difference(why, got)
        if (aliasing := _aliasing(seen)) != _aliasing(self._eager):
            failure["aliasing"] = Difference(f"is {aliasing}, not {_aliasing(self._eager)}", aliasing)
        layouts, eager_layouts = (list(map(strides, each.outputs)) for each in (seen, self._eager))
        if layouts != eager_layouts:
            allowed = zip(eager_layouts, self.sample.traced_strides or eager_layouts, strict=True)
            if all(map(tuple.__contains__, allowed, layouts)):
                remarks.add(_TRACED)
            else:
                failure["strides"] = Difference(f"are {layouts}, not {eager_layouts}", layouts)
        return failure, sorted(remarks)


def _judge(oracles, backend, observe_with):
    """A failure and remarks for each."""
    try:
        observations = observe_with([oracle.sample for oracle in oracles], backend)
    except Exception as error:
        return [({_RAISES: raised(error)}, [])] * len(oracles)
    return [oracle.compare(seen) for oracle, seen in zip(oracles, observations, strict=True)]


def _observe_alone(samples, backend):
    return [observe(sample, through=compiling(backend)) for sample in samples]


def _shared_note(failure):
    """What comes before the bar is what known_faults.txt must say of it."""
    places = (f"{place} {each.found[0]}" if place == _RAISES else place for place, each in failure.items())
    return f"{', '.join(places)} | {describe(failure)}"


def _record(oracles, verdicts, was_compiled, observe_with, journal):
    """Failures are on record before `aot_eager` is tried, which may crash."""
    for oracle, (failure, remarks) in zip(oracles, verdicts, strict=True):
        if failure:
            journal.record([oracle.sample.key], FAILED, f"{describe(failure)} | {oracle.sample}")
        else:
            journal.record([oracle.sample.key], PASSED if was_compiled else NOT_COMPILED, remarks)
    if any(failure for failure, _ in verdicts):
        with journal.blaming():
            without_us = _judge(oracles, "aot_eager", observe_with)
        for oracle, (ours, _), (theirs, _) in zip(oracles, verdicts, without_us, strict=True):
            if ours and is_same_failure(ours, theirs):
                journal.record([oracle.sample.key], SHARED, _shared_note(ours))


def _check_alone(oracle, journal, further_remarks=()):
    journal.begin([oracle.sample.key])
    with compiled_graphs() as graphs:
        ((failure, remarks),) = _judge([oracle], "fusewright", _observe_alone)
    _record([oracle], [(failure, [*remarks, *further_remarks])], bool(graphs), _observe_alone, journal)
    return failure


def _check_alone_both_ways(oracle, journal):
    """Sizes that depend on data reach the backend only on request, and PyTorch cannot trace them all."""
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        failure = _check_alone(oracle, journal)
    if _RAISES in failure and journal.status(oracle.sample.key) == SHARED:
        _check_alone(oracle, journal, [_BROKEN_UP])


def _check_together(oracles, journal):
    keys = [oracle.sample.key for oracle in oracles]
    journal.begin(keys)
    with compiled_graphs() as graphs:
        verdicts = _judge(oracles, "fusewright", observe_together)
    if _RAISES not in (error := verdicts[0][0]):
        _record(oracles, verdicts, bool(graphs), observe_together, journal)
        return
    journal.postpone(keys)
    for oracle in oracles:
        _check_alone_both_ways(oracle, journal)
    # A fault may need the company of other samples, or sizes that Dynamo would have broken the graph at.
    if FAILED not in map(journal.status, keys):
        alone = {key: journal.outcomes[key] for key in keys}
        journal.record(keys, FAILED, f"only as one graph with {', '.join(keys)}: {describe(error)}")
        with journal.blaming():
            (theirs, _), *_ = _judge(oracles, "aot_eager", observe_together)
        if is_same_failure(error, theirs):  # PyTorch cannot trace them as one graph
            for key, outcome in alone.items():
                journal.record([key], *outcome)


def _check(samples, journal):
    oracles = []
    journal.begin([sample.key for sample in samples], on_crash=SHARED)
    for sample in samples:
        try:
            oracles.append(_Oracle(sample))
        except Exception as error:
            journal.record([sample.key], EXCLUDED, f"eager refuses it with {type(error).__name__}")
    if oracles:
        _check_together(oracles, journal)


def check_samples(samples, journal):
    batches = [[sample] for sample in samples if journal.is_suspect(sample.key)]
    others = [sample for sample in samples if not journal.is_suspect(sample.key)]
    for differentiates in (False, True):
        group = [sample for sample in others if (sample.variant == "gradients") == differentiates]
        batches += [group[start : start + _SAMPLES_PER_GRAPH] for start in range(0, len(group), _SAMPLES_PER_GRAPH)]
    with warnings.catch_warnings(), without_reseeding():
        warnings.simplefilter("ignore")
        for batch in batches:
            journal.rest()
            _check(batch, journal)


def _due_samples(op, variant, journal, most):
    group = f"{op.full_name}/{variant}"
    if group in journal.outcomes:
        total = journal.outcomes[group][1]
        if not any(journal.is_due(f"{group}/{number}") for number in range(total)):
            return []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = samples_of(op, variant)
    if group not in journal.outcomes:
        journal.record([group], _COUNTED, len(samples))
    return [sample for sample in samples[:most] if journal.is_due(sample.key)]


def in_order():
    """Every op's name, first those that look as if they have a rule."""
    lowered = {op.overloadpacket.__name__.strip("_") for op in RULES}
    return sorted(OPS, key=lambda name: OPS[name].name.split(".")[-1] not in lowered)


def check_ops(names, journal, most=None):
    for op in map(OPS.get, names):
        due = [sample for variant in variants_of(op) for sample in _due_samples(op, variant, journal, most)]
        check_samples(due, journal)


def coverage(names, journal):
    totals = [total for group, total in journal.with_status(_COUNTED).items() if group.partition("/")[0] in names]
    groups = sum(len(variants_of(OPS[name])) for name in names)
    return f"{sum(totals):,} samples exist in the {len(totals):,} of {groups:,} pairs of op and dtype seen so far"
