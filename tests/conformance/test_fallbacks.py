"""What is left to ATen or to the user's own ops works between generated kernels, and is reported."""

import pytest
import torch
from torch._higher_order_ops import while_loop

import fusewright


@torch.library.custom_op("conformance::halves", mutates_args=())
def halves(x: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x * scale, (x.t() + 1).contiguous()


@torch.library.custom_op("conformance::add_into", mutates_args=["total"])
def add_into(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x


@torch.library.custom_op("conformance::positive", mutates_args=())
def positive(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


halves.register_fake(lambda x, scale: (torch.empty_like(x), x.new_empty(x.shape[::-1])))
halves.register_autograd(lambda _, first, second: (first * 0.5 + second.t(), None))
positive.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


def several_outputs(x):
    values, positions = (x * 2).kthvalue(2)
    return values.exp(), positions + 1, torch.linalg.qr(x.sin()).R.abs()


def data_dependent_sizes(x):
    found = x.sin().relu().cfloat().nonzero()
    distinct, counts = x.round().long().unique(return_counts=True)
    return found.flip(0) * 2, x[x > 0].softmax(0), (distinct * counts).sum()


def data_dependent_number(x):
    count = (x > 0).sum().item()
    return torch.arange(count) * 2, x * count


def custom_op(x):
    first, second = halves(x.sin(), 0.5)
    return first.exp() + second.t()


def custom_op_that_mutates(x):
    total = x.cos()
    add_into(total[1:], x[:-1] * 2)
    add_into(x, total)
    return total + x


def custom_op_with_a_data_dependent_size(x):
    return positive(x + 0.25).sqrt()


def cond(x):
    y = x.sin()
    return torch.cond(x.sum() > 0, lambda z: z.exp() + y, lambda z: z * y, (x * 2,)) + 1


def loop(x):
    step = x.abs() + 0.5
    count, total = while_loop(lambda _, t: t.sum() < 100, lambda n, t: (n + 1, t + step), (torch.tensor(0), x * 2))
    return total / count


PROGRAMS = {
    several_outputs: "kthvalue",
    data_dependent_sizes: "nonzero",
    data_dependent_number: "_local_scalar_dense",
    custom_op: "halves",
    custom_op_that_mutates: "auto_functionalized",
    custom_op_with_a_data_dependent_size: "positive",
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("program", [*PROGRAMS, cond, loop])
def test_matches_eager(program, dynamic):
    compiled = torch.compile(program, backend="fusewright", fullgraph=True, dynamic=dynamic)
    for x in (torch.randn(5, 3) + 0.5, -torch.rand(5 + 2 * dynamic, 3) - 0.5):
        own = x.clone()
        torch.testing.assert_close((compiled(own), own), (program(x), x))


@pytest.mark.parametrize("program", PROGRAMS)
@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_is_reported_between_kernels(program):
    report = fusewright.explain(program, torch.randn(5, 3))
    assert report.kernels
    assert any(PROGRAMS[program] in each.op for each in report.fallbacks), report.fallbacks


def test_a_result_that_is_only_returned_may_differ_from_its_trace():
    def program(x):
        return x.unique_consecutive(dim=-1), x.unique(dim=1)

    x = torch.randint(0, 2, (3, 9))
    torch.testing.assert_close(
        torch.compile(program, backend="fusewright", fullgraph=True)(x), program(x), check_stride=True
    )


def test_aten_addresses_the_storage_of_an_intermediate_from_its_start():
    def program(x):
        return [(x + step).as_strided_scatter(x[:2] * step, (2,), (2,), 1) + x.sum() for step in (1, 2)]

    x = torch.randn(6)
    torch.testing.assert_close(torch.compile(program, backend="fusewright")(x), program(x))


@pytest.mark.parametrize("program", [custom_op, cond])
def test_gradients_match_eager(program):
    x = torch.randn(5, 3, requires_grad=True)
    compiled = torch.compile(program, backend="fusewright", fullgraph=True)
    torch.testing.assert_close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (compiled, program)))
