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


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_few_pointwise_filters_of_many_channels(layout, dtype):
    def gradient(x, weight, upstream):
        settings = [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, False]
        return torch.ops.aten.convolution_backward(upstream, x[..., 1:], weight, None, *settings)[1]

    x = torch.randn(3, 37, 9, 15, dtype=dtype).contiguous(memory_format=torch.channels_last)
    upstream = torch.randn(3, 3, 9, 14, dtype=dtype).contiguous(memory_format=layout)
    check(gradient, x, torch.randn(3, 37, 1, 1, dtype=dtype), upstream)
