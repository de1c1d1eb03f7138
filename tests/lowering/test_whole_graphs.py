"""Gradients, fallbacks and symbolic sizes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from rule_table import sample
from torch import nn

import fusewright
from fusewright import loader
from fusewright.targets import find_target


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, **options):
    return torch.compile(function, backend="fusewright", fullgraph=True, **options)


MODELS = {
    "perceptron": lambda: nn.Sequential(nn.Linear(8, 9), nn.GELU(), nn.LayerNorm(9), nn.SiLU(), nn.LogSoftmax(-1)),
    "convolution": lambda: nn.Sequential(
        nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2), nn.GroupNorm(2, 4), nn.ELU()
    ),
    "transformer": lambda: nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0), nn.RMSNorm(8), nn.Softplus()),
}


@pytest.mark.parametrize("name", MODELS)
def test_gradients_and_buffers(name):
    eager = MODELS[name]().double()
    twin, found = copy.deepcopy(eager), []
    for model, run in ((twin, compiled(twin)), (eager, eager)):
        x = sample(torch.float64, 5, 6, 8).requires_grad_()
        y = run(x)
        y.backward(sample(torch.float64, *y.shape))
        found.append([y, x.grad, *(each.grad for each in model.parameters()), *model.buffers()])
    torch.testing.assert_close(*found, rtol=1e-10, atol=1e-10)


@torch.library.custom_op("lowering_tests::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0)


reverse.register_fake(torch.empty_like)

FALLBACKS = {
    "complex": (lambda x: (torch.complex(x, x + 1) * 2j).conj().imag + 1, "complex"),
    "meta": (lambda x: (x.to("meta") + 1).sum(0), "meta"),
    "custom": (lambda x: reverse(x + 1) * 2, "reverse"),
    "random": (lambda x: x * torch.randperm(7) + torch.poisson(x.abs()), "randperm"),
    "nonzero": (lambda x: (x[x > 0] * 2).softmax(0) + x.relu().cfloat().nonzero().sum(), "nonzero"),
    "item": (lambda x: x * (x > 0).sum().item() + x.max().item(), "_local_scalar_dense"),
    "bits": (lambda x: ((x + 1).view(torch.int32) >> 23) + 1, "reinterprets"),
}


@pytest.mark.parametrize("name", FALLBACKS)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_fallback_is_right_and_reported(name):
    function, mention = FALLBACKS[name]
    fast, x = torch.compile(function, backend="fusewright"), sample(torch.float32, 5, 7)
    for argument in (x, -x.abs(), x + 1):
        results = []
        for run in (fast, function):
            torch.manual_seed(1)
            results.append(run(argument))
        torch.testing.assert_close(*results)
    assert any(mention in f"{each.op} {each.reason}" for each in fusewright.explain(function, x).fallbacks)


def test_sparse_tensors_pass_between_graphs():
    def function(x):
        return torch.sparse.mm((x + 1).to_sparse() * 2, x.t()) - 1

    x = sample(torch.float32, 5, 7)
    torch.testing.assert_close(torch.compile(function, backend="fusewright")(x), function(x))


def test_a_loop_cut_after_one_point_starts_afresh():
    def function(x):
        padded = F.pad(x, (1, 3), value=1)
        return padded, padded.clamp(0, 100).long()

    x = sample(torch.float32, 12)
    torch.testing.assert_close(compiled(function)(x), function(x))


def test_one_set_of_kernels_serves_every_size(monkeypatch):
    def function(x):
        padded = F.pad(torch.cat([x, x.flip(0) * x.shape[1]], 1), (1, 2))
        return padded.softmax(-1), x.t().reshape(-1) + 1, x.sum(0), F.layer_norm(x, x.shape[1:]), x.argmax()

    compilations, load = [], loader.load_and_keep
    monkeypatch.setattr(loader, "load_and_keep", lambda each, **rest: compilations.append(each) or load(each, **rest))
    fast = compiled(function, dynamic=True)
    for shape in [(5, 7), (2, 3), (64, 16), (3, 1001), (700, 300)]:
        x = sample(torch.float64, *shape)
        torch.testing.assert_close(fast(x), function(x))
    assert [each.fallbacks for each in compilations] == [[]]


def test_a_computed_size_of_one_broadcasts():
    def function(x):
        return x - F.avg_pool1d(x, 2), x * x[:, 1::2]

    fast = compiled(function, dynamic=True)
    for shape in [(5, 2), (7, 3)]:
        x = sample(torch.float32, *shape)
        torch.testing.assert_close(fast(x), function(x))


SYMBOLIC_ARGUMENTS = {
    "integer": lambda x, n, r: (x + n, x.roll(n, 0), x.tril(n), x.new_full((2,), n), x > n, x * (n // 2) + n % 3),
    "real": lambda x, n, r: (x * r, x / x.shape[0] ** 0.5, F.layer_norm(x, x.shape[1:], eps=r), x.clamp(max=r)),
    "boolean": lambda x, n, r: (x * (x.shape[0] > 4), (x > 0) & (n > 0), x + torch.scalar_tensor(n == 3)),
    "slices": lambda x, n, r: (x[n:] + 1, x[:, :n].sum(1), F.pad(x, (n, 1)), x[n] * 2, torch.arange(n, 9) * 2),
}


@pytest.mark.parametrize("name", SYMBOLIC_ARGUMENTS)
def test_symbolic_arguments(name):
    function = SYMBOLIC_ARGUMENTS[name]
    fast = torch.compile(function, backend="fusewright", dynamic=True)
    for rows, n, r in [(6, 3, 0.5), (4, 2, 0.25), (9, -3, 1.5), (7, -2, 0.1), (8, 5, 2.0)]:
        x = sample(torch.float32, rows, 11)
        torch.testing.assert_close(fast(x, n, r), function(x, n, r))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.masked_fill(x > 0, 300),
        lambda x: x.clamp(300, 400),
        lambda x: torch.full_like(x, 300),
        lambda x: torch.where(x > 0, x, 300),
        lambda x: x.add(x, alpha=300),
        lambda x: x // (x - x),
        lambda x: x[x.long() + 50],
        lambda x: x**-1,
    ],
)
def test_what_eager_refuses_is_refused(function):
    x = sample(torch.int8, 9)
    for run in (function, torch.compile(function, backend="fusewright")):
        with pytest.raises((RuntimeError, IndexError)):
            run(x)


def test_outputs_larger_than_the_cache():
    def function(x):
        return x + 1, F.pad(x, (3, 2)).half(), torch.cat([x, -x], 1), x.softmax(1), (x > 0).double()

    x = sample(torch.float32, find_target().l3_bytes // 4001, 1001)
    torch.testing.assert_close(compiled(function)(x), function(x))
