"""The kernel that rounds the weights of large models, against the definition in plain PyTorch."""

import functools

import pytest
import torch
from torch import nn

import fusewright
from fusewright.capture.quantise import native, rounding
from fusewright.ir.routines.quantised import GROUP, LARGEST_NORM, WEIGHT_FORMATS
from fusewright.quantisation.reference import largest_norm
from fusewright.quantisation.weights import quantise
from fusewright.targets import find_target

MATRICES = {
    "plain": lambda: torch.randn(96, 256),
    "a part of a panel": lambda: torch.randn(37, 64),
    "one row": lambda: torch.randn(1, 128),
    "transposed": lambda: torch.randn(128, 70).T,
    "heavy tails": lambda: torch.randn(64, 128) ** 5,
    "rows of any size": lambda: torch.randn(64, 128) * torch.logspace(-36, 30, 64)[:, None],
    "rows of zeros": lambda: torch.randn(64, 128) * (torch.arange(64) % 2)[:, None],
    "one outlier": lambda: torch.eye(64) + torch.randn(64, 64) / 100,
}


@pytest.mark.parametrize("case", MATRICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_it_gives_the_definitions_codes_but_for_ties(monkeypatch, name, dtype, case):
    monkeypatch.setattr(native, "quantise", None)
    matrix, numbers = MATRICES[case]().to(dtype), WEIGHT_FORMATS[name]
    factors = (torch.rand(matrix.shape[1]) + 0.5) * torch.randn(matrix.shape[1]).sign()
    (got, error), (wanted, wanted_error) = (f(matrix, numbers, factors) for f in (native.quantise_natively, quantise))
    assert (got.codes != wanted.codes).double().mean() < 0.01
    assert (got.scales != wanted.scales).double().mean() < 0.01
    assert error == pytest.approx(wanted_error, rel=0.01)
    codes = got.rotated()[: len(matrix)] / got.scales.mT.flatten(0, 1)[: len(matrix), :, None]
    assert codes.shape[-1] == GROUP and largest_norm(codes).max() <= LARGEST_NORM


def test_a_large_model_takes_it_where_it_applies(monkeypatch):
    model = nn.Sequential(nn.Embedding(50, 128), nn.Linear(128, 100), nn.Linear(100, 64)).requires_grad_(False)
    tokens = torch.arange(50)
    in_eager = fusewright.compile(model, (tokens,), quantize="int8")(tokens)
    shapes = []
    monkeypatch.setattr(rounding, "_FEWEST_FOR_A_KERNEL", 0)
    monkeypatch.setattr(
        native, "quantise", lambda x, *rest, **more: shapes.append(x.shape) or quantise(x, *rest, **more)
    )
    found = fusewright.compile(model, (tokens,), quantize="int8")(tokens)
    assert shapes == [(64, 100)]
    assert (found - in_eager).norm() < (in_eager - model(tokens)).norm() / 4


@pytest.mark.parametrize("target", ["sse2", "avx2"])
@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_narrower_vectors_give_the_same_codes(monkeypatch, name, target):
    if not find_target(target).runs_here:
        pytest.skip("this CPU lacks those instructions")
    monkeypatch.setattr(native, "host_target", lambda: find_target(target))
    monkeypatch.setattr(native, "_library", functools.cache(native._library.__wrapped__))
    given = torch.randn(70, 128), WEIGHT_FORMATS[name], torch.ones(128)
    assert (native.quantise_natively(*given)[0].codes != quantise(*given)[0].codes).double().mean() < 0.01
