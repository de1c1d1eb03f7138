import pytest
import torch
from contraction_checks import RUNNABLE_TARGETS, check


def weight_gradient(grad, x):
    return grad.mT @ x


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_a_transposed_left_operand(target, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    check(weight_gradient, torch.randn(1301, 803), torch.randn(1301, 263))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batches_and_symbolic_sizes(dtype):
    compiled = torch.compile(weight_gradient, backend="fusewright", dynamic=True)
    for tokens, rows, columns in ((70, 45, 300), (2, 4, 5), (1100, 7, 20)):
        args = torch.randn(3, tokens, rows, dtype=dtype), torch.randn(3, tokens, columns, dtype=dtype)
        torch.testing.assert_close(compiled(*args), weight_gradient(*args), rtol=1e-4, atol=1e-3)
