import math

import pytest
import torch
import torch.nn.functional as F
from thread_counts import at_thread_counts
from torch.utils.checkpoint import checkpoint

import fusewright

COUNT = 1 << 16


def compiled(fn, **options):
    return torch.compile(fn, backend="fusewright", fullgraph=True, **options)


def draws(x):
    return {
        "rand": torch.rand(x.shape, dtype=x.dtype),
        "rand_like": torch.rand_like(x),
        "randn": torch.randn(x.shape, dtype=x.dtype),
        "randn_like": torch.randn_like(x),
        "randint": torch.randint(-3, 9, x.shape),
        "randint_like": torch.randint_like(x, 7),
        "bernoulli": torch.bernoulli(x),
        "bernoulli_": x.clone().bernoulli_(0.9),
        "uniform_": x.clone().uniform_(2, 5),
        "normal_": x.clone().normal_(3, 0.5),
        "normal": torch.normal(x, x),
        "exponential_": x.clone().exponential_(2),
        "dropout": F.dropout(x, 0.25),
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_distributions_are_eagers(dtype):
    x = torch.full((256, COUNT // 256), 0.25, dtype=dtype).t()
    assert not fusewright.explain(draws, x).fallbacks
    ours, eagers = compiled(draws)(x), draws(x)
    for name, got in ours.items():
        wanted = eagers[name]
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        got, wanted = (each.flatten().double().sort().values for each in (got, wanted))
        # The two-sample Kolmogorov-Smirnov test, which equal distributions fail once in a million times.
        gap = (torch.searchsorted(got, got, right=True) - torch.searchsorted(wanted, got, right=True)).abs().max()
        assert gap / COUNT < 2.7 * math.sqrt(2 / COUNT), name
    assert ours["rand"].max() < 1 and ours["uniform_"].max() < 5
    streams = torch.stack([*ours.values(), ours["rand"].roll(1, 0), ours["rand"].roll(1, 1)]).flatten(1).double()
    assert (streams.corrcoef() - torch.eye(len(streams))).abs().max() < 5 / math.sqrt(COUNT)


def test_the_seed_reproduces_a_run_at_any_thread_count():
    fn, x = compiled(lambda x: F.dropout(x) + torch.randn_like(x)), torch.ones(501, 301)

    def two_calls():
        torch.manual_seed(5)
        return fn(x), fn(x)

    runs = at_thread_counts(two_calls)
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert (runs[0][0] != runs[0][1]).float().mean() > 0.99


@pytest.mark.parametrize("training", [False, True])
def test_equal_ops_are_neither_merged_nor_frozen(training):
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(64), requires_grad=training)

        def forward(self):
            w = self.weight
            ops = torch.rand_like, torch.randn_like, F.dropout, lambda w: w.detach().clone().uniform_()
            return torch.stack([w * (op(w) - op(w)) for op in (*ops, lambda w: torch.randint_like(w, 99))])

    model = compiled(Noisy(), options={"freeze": True})
    first, second = model(), model()
    assert first.any(1).all() and (first != second).any(1).all()


def test_dropout_fuses_and_layers_share_its_kernel():
    def fn(x, w):
        for _ in range(3):
            x = F.dropout(F.gelu(x @ w), 0.1) + x
        return x

    report = fusewright.explain(fn, torch.randn(64, 32), torch.randn(32, 32))
    assert len(report.kernels) == 1 and not report.fallbacks


def masked(x):
    return F.dropout(x * 2, 0.5) * torch.rand_like(x) * torch.randn(x.shape)


@pytest.mark.parametrize(
    "build",
    [
        lambda: compiled(masked),
        lambda: compiled(masked, dynamic=True),
        lambda: compiled(lambda x: checkpoint(masked, x, use_reentrant=False)),
        lambda: compiled(lambda x: checkpoint(masked, x, use_reentrant=False), dynamic=True),
        lambda: lambda x: checkpoint(compiled(masked), x, use_reentrant=False),
    ],
)
def test_backward_sees_the_forwards_draws(build):
    fn, x = build(), torch.ones(40, 50, requires_grad=True)
    first, second = fn(x), fn(x)
    assert not torch.equal(first, second) and 0.4 < (first == 0).float().mean() < 0.6
    for result in (first, second):
        torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], result)


def test_probabilities_at_and_beyond_the_limits():
    with pytest.raises(RuntimeError, match=r"probability outside \[0, 1\].*bernoulli"):
        compiled(torch.bernoulli)(torch.tensor([0.5, 1.5]))
    with pytest.raises(RuntimeError, match="negative standard deviation"):
        compiled(lambda deviation: torch.normal(0.0, deviation))(torch.tensor([0.5, -1.5]))
    assert not compiled(lambda x: F.dropout(x, 1.0))(torch.ones(9)).any()


def test_the_generator_is_philox():
    def philox(seed, counter):
        key, first, second = seed % 2**32, counter, (seed >> 32) % 2**32
        for _ in range(10):
            high, low = divmod(first * 0xD256D193, 2**32)
            first, second, key = high ^ key ^ second, low, (key + 0x9E3779B9) % 2**32
        return first, second

    assert philox(0, 0) == (0xFF1DAE59, 0x6CD10DF2)  # Random123's known answer
    fn = compiled(lambda: torch.rand(37))
    fn()
    torch.manual_seed(3)
    seed = torch.randint(-(2**63), 2**63 - 1, (1,)).item()
    torch.manual_seed(3)
    assert fn().tolist() == [philox(seed, at)[0] % 2**24 / 2**24 for at in range(37)]
