"""A seeded part of what `python -m conformance` runs."""

import random

import pytest
import torch
from long_runs import FAILED, PASSED, Journal

from conformance import architectures, known_faults, operators, refusals
from conformance.samples import OPS

# Each of these once showed a fault within so many samples of a dtype.
ONCE_WRONG = {"_batch_norm_with_update": 1, "_native_batch_norm_legit": 3}
DRAWN = random.Random(0).sample(sorted(OPS), 36)
REFUSING = random.Random(0).sample(sorted(refusals.REFUSING_OPS), 8)
# Of every other op that is drawn, some sample must be compiled and pass.
NEVER_COMPILED = set()


def run(suite, name, most):
    journal = Journal()
    suite.check_ops([name], journal, most)
    unlisted = known_faults.settle(journal)
    assert not journal.with_status(FAILED), "\n".join([journal.summary(), *unlisted])
    return journal


@pytest.mark.parametrize("name", sorted({*ONCE_WRONG, *DRAWN}))
def test_opinfo_samples(name):
    journal = run(operators, name, ONCE_WRONG.get(name, 1))
    assert journal.with_status(PASSED) or name in NEVER_COMPILED, journal.summary()


@pytest.mark.parametrize("name", REFUSING)
def test_opinfo_error_inputs(name):
    journal = run(refusals, name, 2)
    assert {key.split("/")[1] for key in journal.with_status(PASSED)} == {*refusals.WAYS}, journal.summary()


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [("bert", True), ("gemma2", False), ("t5", False), ("mixtral", True), ("convnext", False), ("wav2vec2", False)],
)
def test_architecture(name, dynamic):
    architectures.check(name, dynamic=dynamic)


def test_gradient_of_a_weighted_loss_of_one_example():
    scores, label, weight = torch.randn(3, requires_grad=True), torch.tensor(2), torch.rand(3)

    def loss(scores):
        return torch.nn.functional.nll_loss(scores, label, weight, reduction="sum")

    compiled = torch.compile(loss, backend="fusewright")
    torch.testing.assert_close(*(torch.autograd.grad(each(scores), scores) for each in (compiled, loss)))
