"""The OpInfo suites must report a fault of each kind that they claim to look for."""

from unittest import mock

import pytest
import torch
from long_runs import EXCLUDED, FAILED, NOT_COMPILED, PASSED, SHARED, Journal

from conformance import known_faults, operators, refusals, samples
from fusewright import loader
from fusewright.lowering.table import RULES, aten


def statuses(name, count=1):
    journal, chosen = Journal(), samples.samples_of(samples.OPS[name], "float32")[:count]
    operators.check_samples(chosen, journal)
    return [journal.status(sample.key) for sample in chosen]


def test_a_wrong_rule_is_caught():
    journal = Journal()
    with mock.patch.dict(RULES, {aten.sin.default: RULES[aten.tanh.default]}):
        operators.check_ops(["sin", "exp"], journal, most=1)
    assert {key.partition("/")[0] for key in journal.with_status(FAILED)} == {"sin"}
    assert len([key for key in journal.with_status(PASSED) if key.startswith("exp/")]) == 6


def scaled(outputs, factor):
    return [each * factor for each in outputs]


def refused(outputs, _):
    raise KeyError("planted")


@pytest.mark.parametrize(
    ("ours", "theirs", "status"),
    [
        ((scaled, 2), (scaled, 2), SHARED),
        ((scaled, 2), (scaled, 3), FAILED),
        ((scaled, 2), (refused, 0), FAILED),
        ((refused, 0), (scaled, 2), FAILED),
    ],
)
def test_only_the_same_failure_is_shared(ours, theirs, status):
    def observe_wrongly(chosen, backend):
        (spoil, how), seen = ours if backend == "fusewright" else theirs, samples.observe(chosen[0])
        return [samples.Observation(seen.inputs, spoil(seen.outputs, how))]

    with mock.patch.multiple(operators, observe_together=observe_wrongly, _observe_alone=observe_wrongly):
        assert statuses("sin") == [status]


def test_a_shared_failure_is_excluded_only_as_it_is_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(known_faults, "_LIST", listing := tmp_path / "list")
    listing.write_text("# a reason\nsin float32,float64 aliasing\n")
    journal = Journal()
    journal.record(["sin/float32/0", "sin/int64/0", "cos/float32/0"], SHARED, "aliasing | details")
    journal.record(["sin/float32/1"], SHARED, "output 0, aliasing | details")
    lines = known_faults.settle(journal)
    assert journal.with_status(EXCLUDED) == {"sin/float32/0": "a reason"}
    assert len(journal.with_status(FAILED)) == 3
    assert lines == ["sin int64 aliasing", "cos float32 aliasing", "sin float32 output 0, aliasing"]


def test_an_error_that_needs_a_batch_fails_whatever_its_class():
    load = loader.load_and_keep

    def fussy(compilation, **options):
        if len(compilation.host.outputs) > 1:
            raise KeyError("planted")
        return load(compilation, **options)

    with mock.patch.object(loader, "load_and_keep", fussy):
        assert statuses("exp", 2) == [FAILED, FAILED]


def test_a_sample_that_is_not_compiled_does_not_pass():
    with mock.patch.object(torch, "compile", lambda function, **_: function):
        assert statuses("exp") == [NOT_COMPILED]


def test_an_answer_where_eager_raises_is_caught():
    journal = Journal()
    with (
        mock.patch("fusewright.compile", lambda *_, **__: lambda *tensors: torch.ones(1)),
        mock.patch.object(refusals, "WAYS", ["static", "Program"]),
    ):
        refusals.check_ops(["dot"], journal, most=1)
    assert [journal.status("dot/static/0"), journal.status("dot/Program/0")] == [PASSED, FAILED]
