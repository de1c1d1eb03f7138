"""Dtypes and dimensions that eager refuses, and huge integers that it accepts."""

import sys

import pytest
import torch
from safety.refused_dtypes import differences

import fusewright
from fusewright.support.errors import CompileError

F = torch.nn.functional


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 1 - (x > 0),
        lambda x: x & x,
        lambda x: F.silu(x.long()),
        lambda x: x.long().softmax(1),
        lambda x: x.long().log_softmax(1),
        lambda x: x.long().var(),
        lambda x: (x > 0).argmax(),
        lambda x: F.layer_norm(x, [2], x[0].double()),
        lambda x: F.nll_loss(x, x[0].int()),
        lambda x: F.max_pool2d(x[None] > 0, 2),
        lambda x: F.adaptive_max_pool2d(x[None].long(), 1),
        lambda x: F.avg_pool3d(x[None, None].bfloat16(), 1),
        lambda x: F.pad(x > 0, (1, 1), mode="reflect"),
        lambda x: F.unfold(x[None].long(), 1),
        lambda x: F.grid_sample(x[None, None].long(), x[None, None].long(), align_corners=True),
        lambda x: F.embedding_bag(x.long(), x, mode="sum", per_sample_weights=x.double()),
        lambda x: torch.rsub(x, x > 0),
        lambda x: F.glu(x.long()),
        lambda x: F.huber_loss(x.long(), x.long()),
        lambda x: torch.logaddexp(x.int(), x.int()),
        lambda x: torch.heaviside(x, x.double()),
        lambda x: x.softmax(2),
        lambda x: x.index_select(0, x[:, :1].long()),
    ],
)
def test_the_backend_raises_eagers_error(function):
    with pytest.raises((RuntimeError, IndexError)) as refusal:
        function(torch.ones(2, 2))
    with pytest.raises((RuntimeError, IndexError)) as raised:
        torch.compile(function, backend="fusewright")(torch.ones(2, 2))
    assert str(refusal.value) in str(raised.value) and not isinstance(raised.value, CompileError)


@pytest.mark.parametrize(
    "name",
    [
        *("cross", "trace", "nn.functional.celu", "nn.functional.hardshrink", "nn.functional.soft_margin_loss"),
        *("nn.functional.max_pool3d", "nn.functional.pad.reflect", "nn.functional.embedding_bag"),
    ],
)
def test_no_dtypes_that_eager_refuses_reach_generated_code(name):
    tried = set()
    assert [*differences(name, tried)] == [] and tried


class _Into(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, out):
        self.function(x, out)
        return out * 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, out: torch.aminmax(x[None], dim=0, out=(out, out.clone())),
        lambda x, out: torch.complex(x, x, out=out),
        lambda x, out: torch.multinomial(x, 2, out=out),
    ],
)
def test_an_out_of_a_dtype_that_eager_refuses_is_refused(function):
    model, args = _Into(function), (torch.ones(2, 2), torch.zeros(2, 2, dtype=torch.float64))
    for run in (
        model,
        torch.compile(model, backend="fusewright"),
        lambda *args: fusewright.compile(model, args)(*args),
    ):
        with pytest.raises((RuntimeError, fusewright.FusewrightError), match=r"(?i)dtype|type|Long") as raised:
            run(*args)
        assert not isinstance(raised.value, CompileError)


def test_an_out_of_a_dtype_that_eager_converts_to_is_filled():
    model, x = _Into(lambda x, out: torch.add(x, x, out=out)), torch.randn(2, 2)
    state = torch.get_rng_state()
    got = torch.compile(model, backend="fusewright", fullgraph=True)(x, torch.zeros(2, 2, dtype=torch.float64))
    torch.testing.assert_close(got, (x + x).double())
    assert torch.equal(state, torch.get_rng_state())


def _fill_every(x, step):
    x = x * 2
    x[-sys.maxsize :, ::step] = 1
    return x


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda x, n: (x.tril(n), x.triu(n)), (2, 5, sys.maxsize - 9, -2, -(2**62))),
        (lambda x, n: (x.roll(n, 1), x.roll(n)), (2, sys.maxsize, -3, -(2**62))),
        (_fill_every, (2, 5, 9, 2**62)),
        (lambda x, n: x.slice_scatter(x * 2, 0, n), (-4, -9, -(2**62))),
        (lambda x, n: x.slice_scatter(x * n, 0, -(2**62)), (2,)),
    ],
)
def test_a_huge_dynamic_integer_is_not_refused(function, numbers):
    fast, x = torch.compile(function, backend="fusewright", dynamic=True), torch.randn(4, 5)
    for number in numbers:
        torch.testing.assert_close(fast(x, number), function(x, number))


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_padding_from_data_cannot_remove_more_than_there_is():
    fast, x = torch.compile(lambda x, n: F.pad(x, (n.item(), 2)), backend="fusewright", fullgraph=True), torch.randn(5)
    torch.testing.assert_close(fast(x, torch.tensor(-5)), F.pad(x, (-5, 2)))
    with pytest.raises(RuntimeError):
        fast(x, torch.tensor(-6))
