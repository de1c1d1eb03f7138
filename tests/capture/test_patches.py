"""A program that replaces a function of PyTorch's, or a kernel of ATen's, still gets eager's answers."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from frontend_checks import compiled, generated_code
from helpers import run_python
from torch.testing import assert_close

import fusewright

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once for all operators")


def quiet_softmax(x, dim, **_):
    return x.exp() / (1 + x.exp().sum(dim, keepdim=True))


@contextlib.contextmanager
def overriding(name, key, kernel):
    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, key)
    try:
        yield
    finally:
        library._destroy()


@contextlib.contextmanager
def with_other_code(function, code):
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original


def attention():
    torch.manual_seed(0)
    layer = torch.nn.MultiheadAttention(8, 2)
    return lambda x: layer(x, x, x)[0]


BMM, SOFTMAX = torch.bmm, F.softmax


@functools.wraps(SOFTMAX)
def doubled_softmax(*args, **kwargs):
    return 2 * SOFTMAX(*args, **kwargs)


# Each changes what eager computes, in a function that Dynamo's graph does not name.
PATCHES = {
    "a function": (attention, lambda: mock.patch.object(F, "softmax", quiet_softmax)),
    "one of PyTorch's for another": (attention, lambda: mock.patch.object(F, "softmax", F.log_softmax)),
    "a partial": (attention, lambda: mock.patch.object(F, "softmax", functools.partial(quiet_softmax))),
    "a mock": (attention, lambda: mock.patch.object(F, "softmax", side_effect=quiet_softmax)),
    "a wrapper": (attention, lambda: mock.patch.object(F, "softmax", doubled_softmax)),
    "its code": (attention, lambda: with_other_code(SOFTMAX, F.log_softmax.__code__)),
    "a builtin": (attention, lambda: mock.patch.object(torch, "bmm", lambda a, b: 2 * BMM(a, b))),
    "a method": (attention, lambda: mock.patch.object(torch.Tensor, "softmax", quiet_softmax)),
    "a helper": (
        attention,
        lambda: mock.patch.object(F, "_in_projection_packed", lambda q, k, v, *_: (q * 2, k, v)),
    ),
    "a composite op": (attention, lambda: overriding("softmax.int", "CompositeImplicitAutograd", quiet_softmax)),
    "a kernel": (attention, lambda: overriding("_softmax", "CPU", lambda x, dim, _: quiet_softmax(x, dim))),
    "a decomposed op": (lambda: lambda x: F.softshrink(x), lambda: overriding("softshrink", "CPU", lambda x, *_: -x)),
}


@pytest.mark.parametrize("order", [(False, True, False), (True, False)], ids=["later", "earlier"])
@pytest.mark.parametrize(("make", "patch"), PATCHES.values(), ids=PATCHES)
@torch.no_grad()
def test_the_warm_cache_with_a_patch_in_either_process(restart, make, patch, order):
    function, x, answers = make(), torch.randn(3, 2, 8), {}
    for is_patched in order:
        with patch() if is_patched else contextlib.nullcontext():
            answers[is_patched] = function(x)
            assert_close(restart(function)(x), answers[is_patched])
    assert not torch.allclose(*answers.values())
    assert bool(restart.traces) == order[0]


@pytest.mark.parametrize(
    ("function", "name", "patch"),
    [
        (lambda x: torch.logaddexp(x, -x), "torch.log1p", torch.sin),
        (lambda x: F.mse_loss(x, -x) + 1, "torch._decomp.decompositions.apply_loss_reduction", lambda x, _: x.sum()),
    ],
    ids=["an operator", "a helper"],
)
@torch.no_grad()
def test_a_patch_that_only_a_decomposition_meets_does_not_outlast_its_process(restart, function, name, patch):
    x = torch.randn(5)
    with mock.patch(name, patch):
        restart(function)(x)
    assert_close(restart(function)(x), function(x))
    assert restart.traces


def test_a_kernel_that_only_backward_uses():
    def gradient(function):
        x = torch.arange(3.0, requires_grad=True)
        return torch.autograd.grad(function(x).sum(), x)

    with overriding("cos", "CPU", lambda x: x * 5):
        assert_close(gradient(compiled(lambda x: x.sin())), gradient(torch.sin))
        with generated_code(runs=True):
            assert_close(gradient(compiled(lambda x: x.exp())), gradient(torch.exp))
        (fallback,) = fusewright.explain(lambda x: x.cos(), torch.ones(2)).fallbacks
        assert "replaced a kernel of aten::cos" in fallback.reason


def test_a_program_refuses_a_replaced_kernel():
    with overriding("sin", "CPU", lambda x: x * 5), pytest.raises(fusewright.FusewrightError, match="aten::sin"):
        fusewright.compile(lambda x: x.sin(), (torch.ones(2),))


def test_the_usual_libraries_replace_nothing(tmp_path):
    source = """
import torch, torchao, transformers.models.llama.modeling_llama, fusewright.distributed
import torch.nn.functional as F
from fusewright.capture.dynamo.patches import describe_functions
from fusewright.capture.tracing.overrides import find_overrides
from fusewright.runtime.updates import epoch_of
epoch_of(torch.ones(1))
assert find_overrides() == (frozenset(), False), find_overrides()
homes = F, torch.functional, torch.Tensor
print(describe_functions(each for home in homes for name, each in sorted(vars(home).items())
    if type(each) is type(F.relu) and each in torch.overrides.get_testing_overrides() and name[0] != "_"))
"""
    assert len({run_python(source, PYTHONHASHSEED=seed).stdout for seed in "12"}) == 1
