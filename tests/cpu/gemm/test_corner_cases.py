import itertools

import pytest
import torch
from contraction_checks import check
from torch import nn

import fusewright


def frozen(fn):
    return torch.compile(fn, backend="fusewright", options={"freeze": True})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_frozen_module_is_packed_again_after_a_cast(dtype):
    module, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(3, 64)
    compiled = frozen(module)
    compiled(x)
    module.to(dtype)
    torch.testing.assert_close(compiled(x.to(dtype)), module(x.to(dtype)), atol=0.02, rtol=0.02)


@torch.inference_mode()
def test_an_argument_named_like_a_buffer_stays_live():
    def project(x, kv_buffers):
        return x @ kv_buffers["keys"]

    compiled, x, cache = frozen(project), torch.randn(3, 8), {"keys": torch.randn(8, 8)}
    compiled(x, cache)
    cache["keys"].add_(1)
    torch.testing.assert_close(compiled(x, cache), project(x, cache))


@torch.no_grad()
def test_a_registered_buffer_is_frozen():
    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.randn(8, 8))

        def forward(self, x):
            return x @ self.table

    module, x = nn.Sequential(Projection()), torch.randn(3, 8)
    compiled = frozen(module)
    torch.testing.assert_close(compiled(x), want := module(x))
    assert fusewright.stats()["packed_weight_bytes"] > 0
    module[0].table.data.zero_()  # a write that PyTorch does not count
    torch.testing.assert_close(compiled(x), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_outer_product_fuses_like_any_broadcast(dtype):
    def fn(a, b):
        return (a @ b).relu() + 1

    args = torch.randn(3, 50, 1, dtype=dtype), torch.randn(3, 1, 70, dtype=dtype)
    check(fn, *args)
    (kernel,) = fusewright.explain(fn, *args).kernels
    assert "contract(" not in kernel.source


def test_a_long_sum_of_like_terms_keeps_its_digits():
    x = torch.randn(64, 6300).mul_(0.01).add_(271.3)
    got = torch.compile(lambda x: x @ x.T, backend="fusewright")(x)
    torch.testing.assert_close(got, (x.double() @ x.double().T).float())


@pytest.mark.parametrize("factor", [1, 4, 8, 16])
def test_symbolic_columns_that_are_a_multiple_of_some_width(factor):
    def fn(a, b):
        return (a @ b.flatten(1)).relu()

    sizes = {0: torch.export.Dim("rows", min=1)}, {1: torch.export.Dim("parts", min=1)}
    program = fusewright.compile(fn, (torch.ones(20, 9), torch.ones(9, 6, factor)), dynamic_shapes=sizes)
    for rows, parts in itertools.product((1, 20), (1, 2, 3, 5, 7, 33)):
        args = torch.randn(rows, 9), torch.randn(9, parts, factor)
        torch.testing.assert_close(program(*args), fn(*args))
