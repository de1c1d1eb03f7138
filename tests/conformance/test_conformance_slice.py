"""A seeded part of what `python -m conformance` runs."""

import random
from unittest import mock

import pytest
import torch
from long_runs import EXCLUDED, FAILED, NOT_COMPILED, PASSED, Journal

from conformance import architectures, known_faults, operators, refusals
from conformance.samples import OPS

# Each of these once showed a fault within so many samples of a dtype.
ONCE_WRONG = {"_batch_norm_with_update": 1, "_native_batch_norm_legit": 3}
DRAWN = random.Random(0).sample(sorted(OPS), 36)
REFUSING = random.Random(0).sample(sorted(refusals.REFUSING_OPS), 6)


def check(suite, names, most):
    """Nothing may fail, and most samples must pass: those that are excluded or never compiled show nothing."""
    journal = Journal()
    suite.check_ops(names, journal, most)
    unlisted = known_faults.settle(journal)
    assert not journal.with_status(FAILED), "\n".join([journal.summary(), *unlisted])
    passed, others = len(journal.with_status(PASSED)), len(journal.with_status(EXCLUDED, NOT_COMPILED))
    assert passed >= max(3 * others, len(names)), journal.summary()


@pytest.mark.parametrize("name", ONCE_WRONG)
def test_opinfo_samples_that_were_once_wrong(name):
    check(operators, [name], ONCE_WRONG[name])


@pytest.mark.parametrize("part", range(3))
def test_opinfo_samples(part):
    check(operators, DRAWN[part::3], 1)


def test_opinfo_error_inputs():
    check(refusals, REFUSING, 1)


def test_a_slice_that_is_all_excluded_is_not_green():
    with mock.patch.object(operators, "observe", side_effect=RuntimeError), pytest.raises(AssertionError, match="6 ex"):
        check(operators, ["sin"], 1)


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [
        ("bert", True),
        ("gemma2", False),
        pytest.param("t5", False, marks=pytest.mark.slow),
        pytest.param("mixtral", True, marks=pytest.mark.slow),
        ("convnext", False),
        ("wav2vec2", False),
    ],
)
def test_architecture(name, dynamic):
    architectures.check(name, dynamic=dynamic)


@pytest.mark.parametrize(("name", "dynamic"), [("qwen2_moe", False), ("swin", False)])
def test_built_architecture(name, dynamic):
    architectures.check_built(name, dynamic=dynamic)


def test_gradient_of_a_weighted_loss_of_one_example():
    scores, label, weight = torch.randn(3, requires_grad=True), torch.tensor(2), torch.rand(3)

    def loss(scores):
        return torch.nn.functional.nll_loss(scores, label, weight, reduction="sum")

    compiled = torch.compile(loss, backend="fusewright")
    torch.testing.assert_close(*(torch.autograd.grad(each(scores), scores) for each in (compiled, loss)))
