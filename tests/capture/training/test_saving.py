"""Backward recomputes cheap values, but never from an input that has changed since forward read it."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

READERS = {
    "cast": lambda x, state: x @ state.float(),
    "clone": lambda x, state: x * state.clone(),
    "clone_of_a_view": lambda x, state: x @ state.t().clone().float(),
    "root": lambda x, state: x / (state.abs() + 1).sqrt(),
    "split": lambda x, state: x[:4] * state.chunk(2)[1].exp() + state.unbind()[0].sin() * x[4:],
    "moments": lambda x, state: x * sum(torch.var_mean(state[:2], 0)),
    "attention": lambda x, state: F.scaled_dot_product_attention(x[None, None], *[state[None, None].float() * 2] * 2),
}


def gradient(fn, *, dtype=torch.float16, then=lambda state: None):
    torch.manual_seed(0)
    x, state = torch.randn(8, 8, requires_grad=True), torch.randn(8, 8, dtype=dtype)
    result = fn(x, state)
    then(state)
    return torch.autograd.grad(result, x, torch.randn_like(result)), state


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_forward_overwrites_what_it_has_read(name, dynamic):
    def fn(x, state):
        result = READERS[name](x, state)
        state[:, 2:] += 1
        return result

    compiled = torch.compile(fn, backend="fusewright", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(gradient(compiled), gradient(fn), rtol=2e-3, atol=2e-3)


def test_forward_reads_what_it_has_overwritten():
    def fn(x, state):
        state.mul_(2)
        return checkpoint(lambda x: x @ state.exp(), x * state, use_reentrant=False)

    compiled = torch.compile(fn, backend="fusewright", fullgraph=True)
    torch.testing.assert_close(*(gradient(each, dtype=torch.float32) for each in (compiled, fn)), rtol=1e-4, atol=1e-4)


def test_forward_overwrites_an_input_that_has_a_gradient():
    def fn(x, weight):
        result = (x + 1) @ weight
        x.mul_(3)
        return result + x

    x, weight = leaves = [torch.randn(8, 8, requires_grad=True) for _ in range(2)]
    results = [each(x * 2, weight).sum() for each in (torch.compile(fn, backend="fusewright"), fn)]
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves) for each in results))


@pytest.mark.parametrize("name", ["cast", "clone", "clone_of_a_view", "root"])
def test_the_caller_overwrites_what_forward_has_read(name):
    functions = torch.compile(READERS[name], backend="fusewright"), READERS[name]
    torch.testing.assert_close(*(gradient(each, then=torch.Tensor.zero_) for each in functions))


def test_a_weight_may_change_after_a_forward_under_autocast():
    gradients = []
    for fn in (torch.compile(F.linear, backend="fusewright"), F.linear):
        x, weight = torch.ones(4, 8, requires_grad=True), torch.ones(8, 8, requires_grad=True)
        with torch.autocast("cpu"):
            result = fn(x, weight)
        weight.detach().zero_()
        gradients.append(torch.autograd.grad(result.sum(), x))
    torch.testing.assert_close(*gradients)


def test_a_checkpoint_round_batch_norm():
    norm, x, seed = torch.nn.BatchNorm1d(4), torch.randn(8, 4, requires_grad=True), torch.randn(8, 4)

    def fn():
        return checkpoint(norm, x, use_reentrant=False).relu()

    results = [each() + each() for each in (torch.compile(fn, backend="fusewright", fullgraph=True), fn)]
    torch.testing.assert_close(*(torch.autograd.grad(each, (x, norm.weight), seed) for each in results))


def saved_by(fn):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        torch.compile(fn, backend="fusewright")()
    return saved


def test_an_activation_between_products_is_not_saved():
    x, up, down = (torch.randn(shape, requires_grad=True) for shape in [(8, 16), (16, 64), (64, 16)])
    assert [each.shape for each in saved_by(lambda: F.gelu(x @ up) @ down)].count((8, 64)) == 1


def test_a_widened_activation_is_not_saved():
    x, weight = torch.randn(8, 16, dtype=torch.bfloat16, requires_grad=True), torch.randn(16, 4, requires_grad=True)
    assert [each.dtype for each in saved_by(lambda: x.float() @ weight) if each.numel() == x.numel()] == [x.dtype]


def test_the_result_of_a_layer_norm_is_not_saved():
    x, scale, up, down = (torch.randn(shape, requires_grad=True) for shape in [(8, 16), (64,), (16, 64), (64, 16)])
    saved = saved_by(lambda: F.layer_norm(x @ up, (64,), scale, scale) @ down)
    assert [each.shape for each in saved].count((8, 64)) == 1


def test_images_are_saved_channels_last_and_the_caller_sees_eagers_layout():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.second = (
                torch.nn.Conv2d(3, 16, 3),
                torch.nn.BatchNorm2d(16),
                torch.nn.Conv2d(16, 16, 3),
            )

        def forward(self, x):
            hidden = torch.nn.functional.max_pool2d(self.norm(self.first(x)).relu(), 2)
            return self.second(hidden).tanh(), hidden.view(len(x), -1).sin()

    model, x, saved = Net().double(), torch.randn(2, 3, 12, 14, dtype=torch.float64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        got = torch.compile(model, backend="fusewright")(x)
    want = model(x)
    assert any(each.shape == (2, 16, 10, 12) and each.stride(1) == 1 for each in saved)
    torch.testing.assert_close(got, want, check_stride=True)
    upstream = [torch.randn(3, *each.shape, dtype=torch.float64) for each in want]
    gradients = [
        torch.autograd.grad(each, [*model.parameters()], upstream, is_grads_batched=True) for each in (got, want)
    ]
    torch.testing.assert_close(*gradients)


def overwriting(x, w):
    result = ((x + 1) * w).sin() @ w.T
    x.mul_(3)
    return result


def overwriting_a_view(x, w):
    result = (x[1:].exp() * w[1:]).cos()
    x[1].zero_()
    return result


@pytest.mark.parametrize("budget", [0.0, 0.01, 0.5])
@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("function", [overwriting, overwriting_a_view])
def test_any_memory_budget_with_an_input_that_forward_overwrites(function, needs_gradient, budget):
    def gradients(run):
        torch.manual_seed(0)
        x, w = torch.randn(4, 5, requires_grad=needs_gradient), torch.randn(4, 5, requires_grad=True)
        run(copy := x.clone(), w).sum().backward()
        return x.grad, w.grad, copy

    with torch._functorch.config.patch(activation_memory_budget=budget):
        torch.testing.assert_close(gradients(torch.compile(function, backend="fusewright")), gradients(function))


@pytest.mark.parametrize("budget", [0.0, 1.0])
@pytest.mark.parametrize("through_data", [False, True])
def test_an_input_that_eager_does_not_save_may_be_updated_before_backward(through_data, budget):
    def function(x, shift, table, rows):
        return ((x + shift).sin() * (table[rows] * 2).cos()).tanh()

    def gradients(run):
        torch.manual_seed(0)
        inputs = [torch.randn(sizes, requires_grad=True) for sizes in [(6, 5), (5,), (50, 5)]]
        result = run(*inputs, torch.arange(6))
        with torch.no_grad():
            for each in inputs:
                (each.data if through_data else each).add_(1)
        return torch.autograd.grad(result.sum(), inputs)

    with torch._functorch.config.patch(activation_memory_budget=budget):
        torch.testing.assert_close(gradients(torch.compile(function, backend="fusewright")), gradients(function))


@torch.library.custom_op("saving::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)
RANDOM = {
    "dropout": lambda x: torch.nn.functional.dropout(x, 0.5),
    "a factor": lambda x: x * torch.randn_like(x),
    "left to ATen": lambda x: x * torch.poisson(torch.full_like(x, 3)),
    "a custom op": lambda x: x * noise(x.detach()),
}


@pytest.mark.parametrize("budget", [0.0, 0.05])
@pytest.mark.parametrize("scaled", RANDOM.values(), ids=RANDOM)
def test_a_small_memory_budget_draws_no_numbers_again(scaled, budget):
    x = torch.ones(200, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        result = torch.compile(lambda x: scaled(x * x), backend="fusewright")(x)
        result.sum().backward()
    torch.testing.assert_close(x.grad, 2 * result)
