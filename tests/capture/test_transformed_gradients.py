"""Forward mode, batched gradients and compiled autograd."""

import pytest
import torch
import torch.nn.functional as F
from frontend_checks import compiled, generated_code
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian
from torch.testing import assert_close

import fusewright


def smooth(x):
    return (x.sin() * 2).softmax(-1)


def dual(*shape, **options):
    return forward_ad.make_dual(torch.randn(shape, **options), torch.randn(shape))


def assert_same_duals(got, want):
    assert forward_ad.unpack_dual(want).tangent is not None
    assert_close(*(tuple(forward_ad.unpack_dual(each)) for each in (got, want)))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_graph_keeps_tangents_inside_a_dual_level_and_its_kernels_outside(requires_grad):
    fast, x = compiled(smooth, fullgraph=True), torch.randn(3, requires_grad=requires_grad)
    for _ in range(2):
        with generated_code(runs=True):
            fast(x)
        with forward_ad.dual_level():
            fast(x)
            with_tangent = dual(3, requires_grad=requires_grad)
            assert_same_duals(fast(with_tangent), smooth(with_tangent))


def test_dual_weights_under_freeze():
    layer, x = nn.Linear(4, 3).requires_grad_(False), torch.randn(2, 4)
    fast = compiled(layer, options={"freeze": True})
    fast(x)
    with forward_ad.dual_level():
        layer.weight.copy_(dual(3, 4))
        assert_same_duals(fast(x), layer(x))


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def jvp(ctx, tangent):
        return tangent


def makes_a_dual(x):
    return forward_ad.make_dual(x.detach() * 2, x.detach() + 1).sin()


def unpacks(x):
    primal, tangent = forward_ad.unpack_dual(x.sin())
    return x * primal if tangent is None else x * tangent


def applies_a_jvp(x):
    return Rounded.apply(x) * x


@pytest.mark.parametrize("fn", [makes_a_dual, unpacks, applies_a_jvp, lambda x: x.clone().mul_(x)])
def test_code_that_handles_tangents_itself(fn):
    fast = compiled(fn)
    if fn is not makes_a_dual:
        fast(torch.randn(3))
    with forward_ad.dual_level():
        x = dual(3)
        assert_same_duals(fast(x), fn(x))


def test_a_whole_graph_that_would_miss_a_tangent_is_refused():
    fast = compiled(unpacks, fullgraph=True)
    # A newer Dynamo refuses such an argument by itself, if it is there when the function is traced.
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=r"unpack_dual|forward-mode AD tangent"):
        fast(dual(3))
    with forward_ad.dual_level():
        fast(torch.randn(3))
        with pytest.raises(RuntimeError, match=r"unpack_dual|forward-mode AD tangent"):
            fast(dual(3))


@pytest.mark.parametrize("breaks", [False, True])
def test_a_dual_level_inside(breaks):
    inner = torch.compiler.disable(smooth) if breaks else smooth

    def derivative(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(inner(forward_ad.make_dual(x, x + 1).cos()) * 3).tangent

    x = torch.randn(3)
    with generated_code(runs=not breaks):
        assert_close(compiled(derivative)(x), derivative(x))


def test_transforms_round_a_compiled_function():
    fast, x = compiled(smooth), torch.randn(3)
    fast(x)
    for transform in (
        lambda fn: torch.func.jvp(fn, (x,), (x,)),
        lambda fn: torch.func.jacfwd(fn)(x),
        lambda fn: torch.func.jacrev(fn)(x),
        lambda fn: torch.func.vmap(torch.func.grad(lambda x: fn(x)[0]))(x.expand(2, 3)),
        lambda fn: jacobian(fn, x, vectorize=True, strategy="forward-mode"),
    ):
        assert_close(transform(fast), transform(smooth))


def test_forward_mode_is_reported():
    with forward_ad.dual_level():
        report = fusewright.explain(smooth, torch.randn(3))
    (fallback,) = report.fallbacks
    assert "forward-mode" in fallback.reason and fallback.origin.file == __file__ and not report.kernels


def test_a_gradient_with_a_tangent():
    x = torch.randn(3, requires_grad=True)
    results = compiled(smooth)(x), smooth(x)
    with forward_ad.dual_level():
        grad = dual(3)
        assert_same_duals(*(torch.autograd.grad(each, x, grad)[0] for each in results))


def test_batched_gradients():
    def fn(x, weight):
        y = F.layer_norm(x @ weight, [4]).transpose(0, 1)[1:].tanh()
        return y, y.sum(0) * weight[0, 0]

    inputs = torch.randn(2, 3, requires_grad=True), torch.randn(3, 4, requires_grad=True)
    batch, nested, fixed = torch.randn(5, 3, 2), torch.randn(3, 4, 2, 2), torch.randn(2)

    def gradients(fn):
        results = fn(*inputs)

        def vjp(grad):
            return torch.autograd.grad(results, inputs, (grad, fixed), retain_graph=True)

        return (
            jacobian(fn, inputs, vectorize=True),
            torch.func.vmap(vjp)(batch),
            torch.func.vmap(torch.func.vmap(vjp, 2), 1)(nested),
            torch.autograd.grad(results[0], inputs, batch, is_grads_batched=True),
        )

    assert_close(gradients(compiled(fn)), gradients(fn))
    result = compiled(fn)(*inputs)[0]
    assert torch.func.vmap(lambda grad: torch.autograd.grad(result, inputs, grad))(batch[:0])[0].shape == (0, 2, 3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_autograd(dynamic):
    ours, eagers = nn.Linear(4, 3), nn.Linear(4, 3)
    eagers.load_state_dict(ours.state_dict())
    for layer in (ours, eagers):
        layer.bias.register_hook(lambda grad: grad * 2)

    def step(layer, x):
        smooth(layer(x)).square().sum().backward()

    with torch._dynamo.config.patch(compiled_autograd=True):
        fast = compiled(step, dynamic=dynamic)
    for rows in (5, 5, 7) if dynamic else (5, 5):  # later steps add to a gradient in place
        x, before = torch.randn(rows, 4), fusewright.stats()["calls"]
        with torch._dynamo.config.patch(compiled_autograd=True):
            fast(ours, x)
        assert fusewright.stats()["calls"] >= before + 2
        step(eagers, x)
        assert_close(*([each.grad for each in layer.parameters()] for layer in (ours, eagers)))


@pytest.mark.parametrize("vectorize", [False, True])
def test_a_second_derivative_is_an_error_and_never_zero(vectorize):
    fast, x = compiled(lambda x: (x * 2).exp().sum()), torch.randn(3)
    assert_close(jacobian(fast, x, create_graph=True, vectorize=vectorize), 2 * (x * 2).exp())
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.functional.hessian(fast, x, vectorize=vectorize)


def test_a_gradient_can_be_a_constant_in_a_loss():
    x, weight = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    (slope,) = torch.autograd.grad(compiled(lambda x: (x * 2).exp().sum())(x), x, create_graph=True)
    (slope * weight).sum().backward(inputs=[weight])
    assert_close(weight.grad, 2 * (x * 2).exp())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "view", [lambda y: y.unfold(1, 2, 1), lambda y: y.as_strided((5, 5), (2, 3)), lambda y: y[:, ::2]]
)
def test_an_output_that_overlaps_itself_keeps_all_of_its_upstream_gradient(view, dynamic):
    def function(x):
        return view(x * 2)

    x = torch.randn(4, 6, requires_grad=True)
    upstream = torch.randn(function(x).shape)
    assert_close(*(torch.autograd.grad(f(x), x, upstream) for f in (compiled(function, dynamic=dynamic), function)))


def test_a_second_derivative_by_an_intermediate_is_an_error_too():
    early = torch.randn(3, requires_grad=True) * 2
    late = early + 1
    result = compiled(lambda x: (x + 1).exp().exp().sum())(late)
    for x in (late, early):
        (slope,) = torch.autograd.grad(result, x, create_graph=True)
        with pytest.raises(RuntimeError, match="double backward"):
            torch.autograd.grad((slope * x).sum(), x, retain_graph=True)
