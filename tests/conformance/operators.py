"""Judges the backend on OpInfo samples. Eager is the oracle, except where `aot_eager` cannot match it either."""

import contextlib
import warnings

import torch
from long_runs import EXCLUDED, FAILED, PASSED, LayoutError, error_of, excuses
from torch._dynamo.utils import counters
from torch.testing._comparison import default_tolerances

from conformance.samples import (
    OPS,
    observe,
    observe_compiled,
    observe_together,
    samples_of,
    strides,
    variants_of,
    without_reseeding,
)
from fusewright.lowering.rules import RULES

_SAMPLES_PER_GRAPH = 24
_COUNTED = "counted"
_RANDOM = "random or uninitialised, so compared by shape and dtype"
_WIDENED = "differ from eager, but are as near to float64"
_TRACED = "have the strides that tracing gives, not eager's"
_NO_GRAPH = "never reached a backend, because Dynamo made no graph"


def brief(error):
    error = getattr(error, "inner_exception", error)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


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
        """Raises unless `seen` is right, and returns a note on how it was judged."""
        found, expected, note = seen.tensors, self._eager.tensors, ""
        assert found.keys() == expected.keys(), f"gives {list(found)}, not {list(expected)}"
        for name in expected:
            got, wanted = _dense(found[name]), _dense(expected[name])
            assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"{name} is {got.dtype}{list(got.shape)}"
            if self._is_random or (not got.is_complex() and torch.equal(got, wanted)):
                continue
            try:
                torch.testing.assert_close(got, wanted, equal_nan=True, msg=f"{name}: {{}}".format)
            except AssertionError:
                if not self._is_as_accurate(name, got, wanted):
                    raise
                note = _WIDENED
        if _aliasing(seen) != _aliasing(self._eager):
            raise LayoutError("aliasing differs")
        layouts, eager_layouts = (list(map(strides, each.outputs)) for each in (seen, self._eager))
        if layouts != eager_layouts:
            allowed = zip(eager_layouts, self.sample.traced_strides or eager_layouts, strict=True)
            if not all(map(tuple.__contains__, allowed, layouts)):
                raise LayoutError(f"strides are {layouts}, not {eager_layouts}")
            note = note or _TRACED
        return _RANDOM if self._is_random else note


def _blame(oracle, error, journal, observe_with):
    """Records a wrong result, unless tracing alone gets the sample wrong."""
    keys = [oracle.sample.key]
    journal.begin(keys, on_crash=EXCLUDED)
    if excuses(traced_error := error_of(lambda: oracle.compare(observe_with("aot_eager"))), error):
        journal.record(keys, EXCLUDED, f"aot_eager gets it wrong: {brief(traced_error)}")
    else:
        journal.record(keys, FAILED, f"{brief(error)} | {oracle.sample}")


def _check_alone(oracle, journal):
    sample, graphs = oracle.sample, counters["stats"]["unique_graphs"]
    journal.begin([sample.key])
    try:
        note = oracle.compare(observe_compiled(sample, "fusewright"))
    except Exception as error:
        _blame(oracle, error, journal, lambda backend: observe_compiled(sample, backend))
    else:
        journal.record([sample.key], PASSED, note if counters["stats"]["unique_graphs"] > graphs else _NO_GRAPH)


def _check_alone_both_ways(oracle, journal):
    """Sizes that depend on data reach the backend only on request, and PyTorch cannot trace them all."""
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        _check_alone(oracle, journal)
    if journal.outcomes[oracle.sample.key][0] == EXCLUDED:
        _check_alone(oracle, journal)


def _check_together(oracles, journal):
    samples = [oracle.sample for oracle in oracles]
    journal.begin([sample.key for sample in samples])
    try:
        observations = observe_together(samples, "fusewright")
    except Exception as error:
        for oracle in oracles:
            _check_alone_both_ways(oracle, journal)
        # A fault may need the company of other samples, or sizes that Dynamo would have broken the graph at.
        if "fusewright" in type(getattr(error, "inner_exception", error)).__module__:
            if all(journal.outcomes[sample.key][0] == PASSED for sample in samples):
                _blame(oracles[0], error, journal, lambda backend: observe_together(samples, backend)[0])
        return
    wrong = []
    for oracle, seen in zip(oracles, observations, strict=True):
        try:
            journal.record([oracle.sample.key], PASSED, oracle.compare(seen))
        except Exception as error:
            wrong.append((oracle, error))
    for oracle, error in wrong:
        _blame(oracle, error, journal, lambda backend, each=oracle.sample: observe_together([each], backend)[0])


def _check(samples, journal):
    oracles = []
    journal.begin([sample.key for sample in samples], on_crash=EXCLUDED)
    for sample in samples:
        try:
            oracles.append(_Oracle(sample))
        except Exception as error:
            journal.record([sample.key], EXCLUDED, f"eager refuses it: {brief(error)}")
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


def summary(names, journal):
    def wanted(key):
        return key.partition("/")[0] in chosen

    chosen = set(names)
    totals = [total for group, total in journal.with_status(_COUNTED).items() if wanted(group)]
    groups = sum(len(variants_of(OPS[name])) for name in names)
    counted = f"{sum(totals):,} samples exist in the {len(totals):,} of {groups:,} pairs of op and dtype seen so far"
    return f"{journal.summary(wanted)}\n{counted}"
