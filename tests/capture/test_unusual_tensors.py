"""Jagged and quantised tensors."""

import pytest
import torch
import torch.nn.functional as F
from frontend_checks import compiled, generated_code
from torch.testing import assert_close

import fusewright

pytestmark = pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
WEIGHT = torch.linspace(-0.3, 0.3, 64).view(8, 8)
PICKED = torch.tensor([4, 1])
LABELS = torch.tensor([-100, 3, -100, 0, 7])


def jagged(*lengths, **options):
    return torch.nested.nested_tensor([torch.randn(n, 8) for n in lengths], layout=torch.jagged, **options)


def attention(x):
    heads = x.unflatten(-1, (2, 4)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).values()


JAGGED = {
    "linear": lambda x: F.linear(x, WEIGHT).tanh(),
    "made inside": lambda x: torch.nested.nested_tensor_from_jagged(x.values().cos(), x.offsets()) * x,
    "attention": attention,
    "some rows read": lambda x: F.linear(x, WEIGHT).values()[PICKED],
    "a loss": lambda x: F.cross_entropy(F.linear(x, WEIGHT).tanh().values(), LABELS),
    "beside skipped rows": lambda x: x * F.cross_entropy(F.linear(x.values(), WEIGHT), LABELS),
}


@pytest.mark.parametrize("name", JAGGED)
def test_jagged_forward_and_backward(name):
    def outcome(fn, x):
        result = fn(x)
        values = result.values() if result.is_nested else result
        return result.shape, values, torch.autograd.grad(values.square().sum(), x)[0].values()

    fast = compiled(JAGGED[name])
    for lengths in ((2, 3), (4, 1)):
        x = jagged(*lengths, requires_grad=True)
        with generated_code(runs=True):
            shape, *got = outcome(fast, x)
        wanted_shape, *want = outcome(JAGGED[name], x)
        assert shape == wanted_shape
        assert_close(got, want)


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean])
def test_a_jagged_op_whose_derivative_cannot_be_traced_runs_forward(reduce):
    def total(x):
        return reduce(x * x, 1)

    x = jagged(2, 3, requires_grad=True)
    assert_close(compiled(total)(x), total(x))


def test_a_fault_of_the_compilers_is_not_blamed_on_jagged_tensors(monkeypatch):
    monkeypatch.setattr("fusewright.capture.passes.saving.skip_unread_rows", lambda joint: 1 / 0)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(JAGGED["linear"])(jagged(2, 3, requires_grad=True))


def test_jagged_values_are_fused():
    report = fusewright.explain(lambda x: (x * 2).sin() + x, jagged(2, 3))
    assert len(report.kernels) == 1 and not report.fallbacks


def per_tensor(x):
    return torch.quantize_per_tensor(x, 0.1, 30, torch.quint8)


def per_channel(x):
    return torch.quantize_per_channel(x, torch.tensor([0.1, 0.2]), torch.tensor([1, 2]), 1, torch.qint8)


def describes(x):
    quantised = per_tensor(x)
    return x * quantised.element_size() + quantised.is_quantized


QUANTISED = {
    "round trip": lambda x: per_tensor(x * 2).dequantize() + 1,
    "ops between": lambda x: F.max_pool2d(torch.cat([per_tensor(x)] * 2).relu().mT, 2).dequantize() * 2,
    "result": lambda x: per_tensor(x.sin()).flatten(),
    "integers": lambda x: per_tensor(x).int_repr() + 1,
    "per channel": lambda x: per_channel(x * 2).dequantize() + 1,
    "description": describes,
}


@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_intermediates_and_results(name):
    x = torch.randn(1, 2, 4, 4)
    assert_close(compiled(QUANTISED[name])(x), QUANTISED[name](x))


@pytest.mark.parametrize("quantise", [per_tensor, per_channel])
def test_quantised_inputs(quantise):
    x = quantise(torch.randn(3, 2))
    assert_close(compiled(lambda x: x.dequantize() * 2)(x), x.dequantize() * 2)


def test_quantised_in_a_whole_graph_and_in_the_report():
    fn, x = QUANTISED["round trip"], torch.randn(5)
    with pytest.raises(RuntimeError, match="takes a quantised tensor for a float"):
        compiled(fn, fullgraph=True)(x)
    (fallback,) = fusewright.explain(fn, x).fallbacks
    assert fallback.op == "quantize_per_tensor" and "quantised" in fallback.reason
    assert fallback.origin.line == per_tensor.__code__.co_firstlineno + 1


def test_a_sparse_result_takes_a_sparse_gradient():
    x, upstream = torch.randn(3, 3, requires_grad=True), torch.randn(3, 3).to_sparse()
    (gradient,) = torch.autograd.grad(compiled(lambda x: (x * 2).to_sparse())(x), x, upstream)
    assert_close(gradient.to_dense(), 2 * upstream.to_dense())
