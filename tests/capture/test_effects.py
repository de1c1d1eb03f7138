"""Ops that only raise, and streams."""

import pytest
import torch
from frontend_checks import compiled, generated_code
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusewright


@torch.library.custom_op("frontend_tests::check_positive", mutates_args=())
def check_positive(x: torch.Tensor) -> None:
    if not (x > 0).all():
        raise RuntimeError("not positive")


check_positive.register_fake(lambda x: None)

CHECKS = {
    "no message": lambda x: torch._assert_async((x > 0).all()),
    "message": lambda x: torch._assert_async((x > 0).all(), "not positive"),
    "overload": lambda x: torch.ops.aten._assert_async.default(x.min().relu()),
    "functional": lambda x: torch.ops.aten._functional_assert_async.msg(x.min() > 0, "not positive", x.detach()),
    "custom": check_positive,
}


def checked(check):
    def fn(x):
        check(x)
        return x.sin()

    return fn


def assert_raises_as_eager(fast, fn, **options):
    good, bad = torch.ones(3, **options), torch.tensor([1.0, -1, 1], **options)
    with pytest.raises(RuntimeError) as wanted:
        fn(bad)
    with pytest.raises(RuntimeError) as raised:
        fast(bad)
    assert str(raised.value) == str(wanted.value)
    assert_close(result := fast(good), fn(good))
    if result.requires_grad:
        assert_close(torch.autograd.grad(result.sum(), good)[0], good.cos())


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", CHECKS)
def test_a_check_raises(name, requires_grad):
    fn = checked(CHECKS[name])
    assert_raises_as_eager(compiled(fn, fullgraph=True), fn, requires_grad=requires_grad)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda fn: lambda x: checkpoint(fn, x, use_reentrant=False),
        lambda fn: lambda x: torch.cond(x[0] > 0, fn, torch.cos, (x,)),
    ],
    ids=["checkpoint", "cond"],
)
def test_a_check_in_a_subgraph_raises(wrap):
    fn = checked(CHECKS["no message"])
    assert_raises_as_eager(compiled(wrap(fn), fullgraph=True), fn, requires_grad=True)


STREAM = torch.Stream("cpu")


def on_a_stream(x):
    y = x + 1
    with STREAM:
        z = y * 2
    return z.sin()


def test_a_function_that_changes_stream_runs_in_eager_and_says_so():
    x = torch.randn(3)
    with generated_code(runs=False):
        assert_close(compiled(on_a_stream)(x), on_a_stream(x))
    (fallback,) = fusewright.explain(on_a_stream, x).fallbacks
    assert "stream" in fallback.reason and fallback.origin.line == on_a_stream.__code__.co_firstlineno + 3


def test_a_whole_graph_that_changes_stream_is_refused():
    with pytest.raises(RuntimeError, match=r"test_effects\.py:\d+: it runs on a stream of its own"):
        compiled(on_a_stream, fullgraph=True)(torch.randn(3))
