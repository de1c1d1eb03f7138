"""A seeded part of what `python -m conformance` runs."""

import random
from unittest import mock

import pytest
import torch
from long_runs import FAILED, PASSED, Journal

from conformance import architectures, operators
from conformance.samples import OPS
from fusewright.lowering.rules import RULES, aten

# Each of these once showed a fault within so many samples of a dtype.
ONCE_WRONG = {"_batch_norm_with_update": 1, "_native_batch_norm_legit": 3}
DRAWN = random.Random(0).sample(sorted(OPS), 36)


@pytest.mark.parametrize("name", sorted({*ONCE_WRONG, *DRAWN}))
def test_opinfo_samples(name):
    journal = Journal()
    operators.check_ops([name], journal, most=ONCE_WRONG.get(name, 1))
    assert not journal.with_status(FAILED), journal.summary()
    assert not any("AttributeError" in note for _, note in journal.outcomes.values() if isinstance(note, str))


def test_a_wrong_rule_is_caught():
    journal = Journal()
    with mock.patch.dict(RULES, {aten.sin.default: RULES[aten.tanh.default]}):
        operators.check_ops(["sin", "exp"], journal, most=1)
    assert {key.partition("/")[0] for key in journal.with_status(FAILED)} == {"sin"}
    assert len([key for key in journal.with_status(PASSED) if key.startswith("exp/")]) == 6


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
