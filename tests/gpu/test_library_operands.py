"""Padded products and channels-last convolutions, and the rules for images that only a GPU uses."""

import copy

import pytest
import torch
import torch.nn.functional as F
from gpu_checks import needs_triton, placed, through_triton
from helpers import traced
from torch import nn

from fusewright.gpu import library_operands
from fusewright.lowering.table import aten

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore")]


def matrix(*sizes, transposed=False):
    """Of small integers, whose products are exact in any order."""
    made = torch.randint(-2, 3, sizes).bfloat16()
    return made.mT.contiguous().mT if transposed else made


def prepared(fn, *args):
    module = traced(fn, *args)
    library_operands.prepare_operands(module.graph, lambda device: True)
    once = str(module.graph)
    library_operands.prepare_operands(module.graph, lambda device: True)
    assert str(module.graph) == once
    module.graph.lint()
    module.recompile()
    return module


@pytest.fixture
def always_pads(monkeypatch):
    monkeypatch.setattr(library_operands, "_FEWEST_USES", 0)
    monkeypatch.setattr(library_operands, "_FEWEST_MULTIPLY_ADDS", 0)


@pytest.mark.parametrize("left_transposed", [False, True])
@pytest.mark.parametrize("right_transposed", [False, True])
@pytest.mark.parametrize("bias", [None, "batched", (), (13,), (11, 1), (11, 13)], ids=str)
def test_a_padded_product_has_aligned_rows_and_the_same_result(always_pads, left_transposed, right_transposed, bias):
    batch = (2,) * (bias == "batched")
    args = [matrix(*batch, 11, 5, transposed=left_transposed), matrix(*batch, 5, 13, transposed=right_transposed)]
    args += [matrix(*bias)] if isinstance(bias, tuple) else []

    def fn(left, right, *bias):
        return (torch.addmm(*bias, left, right, beta=2) if bias else left @ right,)

    module = prepared(fn, *args)
    torch.testing.assert_close(module(*args), fn(*args), rtol=0, atol=0, check_stride=True)
    (product,) = (node for node in module.graph.nodes if node.target in library_operands._PRODUCTS)
    assert all(max(each.meta["val"].stride()[-2:]) % 8 == 0 for each in (product, *product.args[-2:]))


@pytest.mark.parametrize(
    ("rows", "dtype", "pads"), [(4096, "bfloat16", True), (4, "bfloat16", False), (4096, "float64", False)]
)
def test_only_large_products_of_halves_are_padded(rows, dtype, pads):
    args = [torch.empty(sizes, dtype=getattr(torch, dtype), device="meta") for sizes in ((rows, 768), (768, 50257))]
    module = prepared(lambda left, right: (left @ right,), *args)
    assert any(node.target is aten.constant_pad_nd.default for node in module.graph.nodes) == pads


@pytest.mark.parametrize(("place", "dynamic"), placed([False, True], 2))
def test_a_padded_layer_trains(always_pads, place, dynamic):
    def step(fn):
        result = fn(*args)
        return result, torch.autograd.grad(result, args, seed)

    args = [matrix(*sizes).requires_grad_() for sizes in ((2, 3, 5), (13, 5), (13,))]
    seed = matrix(2, 3, 13)
    with through_triton(place):
        got = step(torch.compile(lambda *args: F.linear(*args).relu(), backend="fusewright", dynamic=dynamic))
    torch.testing.assert_close(got, step(lambda *args: F.linear(*args).relu()), rtol=0, atol=0)


NETWORKS = {
    "residual": lambda: [
        nn.Conv2d(3, 16, 3),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(16, 4, 1),
    ],
    "transposed": lambda: [nn.ConvTranspose2d(3, 16, 2, 2), nn.GroupNorm(4, 16), nn.Conv2d(16, 16, 3, groups=16)],
    "one pixel": lambda: [nn.Conv2d(3, 4, 8, bias=False), nn.Conv2d(4, 2, 1), nn.Flatten()],
    "volume": lambda: [nn.Unflatten(2, (2, 4)), nn.Conv3d(3, 4, 2, padding=1), nn.MaxPool3d(2, 1, dilation=(1, 2, 2))],
}


@pytest.mark.parametrize(("place", "name"), placed(NETWORKS, len(NETWORKS)))
def test_convolutions_run_channels_last_unseen(place, name, monkeypatch):
    def step(run, owner):
        result = run(x)
        return result, torch.autograd.grad(result.sin().sum(), [x, *owner.parameters()]), list(owner.buffers())

    monkeypatch.setattr("fusewright.lowering.rules.norms._WORTH_SAMPLING", 0)
    model = nn.Sequential(*NETWORKS[name]())
    twin = copy.deepcopy(model)
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    with through_triton(place):
        got = step(torch.compile(twin, backend="fusewright"), twin)
    wanted = step(model, model)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
    assert got[0].stride() == wanted[0].stride()
    nodes = prepared(lambda x, weight: (F.conv2d(x, weight),), x.detach(), torch.randn(4, 3, 2, 2)).graph.nodes
    (convolution,) = (node for node in nodes if node.target is aten.convolution.default)
    assert [each.meta["val"].stride(1) for each in convolution.args[:2]] == [1, 1]


@pytest.mark.parametrize(("place", "first"), placed([0.0, 1e4], 2))
def test_a_batch_norm_is_precise_though_its_sample_is_far_from_the_rest(place, first, monkeypatch):
    def fn(x):
        return F.batch_norm(x, None, None, training=True)

    monkeypatch.setattr("fusewright.lowering.rules.norms._WORTH_SAMPLING", 0)
    x = torch.randn(16, 3, 5, 5) + 100
    x[0] += first
    with through_triton(place):
        got = torch.compile(fn, backend="fusewright")(x)
    torch.testing.assert_close(got, fn(x.double()).float(), rtol=2e-5, atol=2e-5)
