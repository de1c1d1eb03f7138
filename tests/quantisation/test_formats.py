"""The reference of each format against float32, and the limits that kernels rely on."""

import pytest
import torch
from quantised_checks import ERRORS, relative_error, rounded

from fusewright.ir.routines.quantised import INT4, INT8, LARGEST_NORM, LARGEST_PAIR, WEIGHT_FORMATS
from fusewright.quantisation import weights
from fusewright.quantisation.balance import Activations, channel_squares, choose_factors
from fusewright.quantisation.reference import as_quarters, hadamard, largest_norm, rotate, round_activations


def awkward_groups():
    """Rows that are flat, spiky or in between, both as they are and once they are rotated."""
    rows = [torch.randn(200, 64), torch.randn(200, 64) ** 5, torch.randn(200, 64).sign(), torch.eye(64)]
    rows = torch.cat([*rows, (torch.rand(200, 64) < 0.25).float(), torch.ones(1, 64), torch.zeros(1, 64)])
    return torch.cat([rows, rotate(rows)])


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
@pytest.mark.parametrize("sizes", [(64, 256), (33, 100), (40, 3, 3, 70)])
def test_a_product_is_close_to_that_of_float32(name, sizes):
    matrix, x = torch.randn(sizes), torch.randn(50, *sizes[1:])
    tensors, exact = rounded(matrix, name), x.flatten(1) @ matrix.flatten(1).T
    low, high = ERRORS[name]
    assert low < relative_error(tensors.linear(x.view(50, -1, sizes[-1]), sizes[0]), exact) < high
    assert low < relative_error(tensors.matrix(sizes), matrix) < high


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_the_reported_error_is_the_true_one(name):
    matrix = torch.randn(70, 200) * torch.rand(200)
    tensors, error = weights.quantise(matrix, WEIGHT_FORMATS[name], rounded(matrix, name).factors)
    assert error == pytest.approx(relative_error(tensors.matrix(matrix.shape), matrix), rel=1e-3)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_activations_keep_to_the_limits(scale):
    x = awkward_groups() * scale
    codes, scales = round_activations(x, torch.ones(64))
    assert as_quarters(codes.abs()).sum(-3).max() <= LARGEST_PAIR and codes.abs().max() <= 127
    assert LARGEST_NORM - 3 < largest_norm(codes).max() <= LARGEST_NORM
    assert relative_error((codes * scales)[:, 0], rotate(x)) < ERRORS["int8"][1]


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("calibrates", [False, True])
def test_weights_keep_to_the_limit(scale, calibrates):
    matrix, seen = awkward_groups() * scale, Activations.unseen(64, with_products=calibrates)
    seen.add(torch.randn(500, 3) @ torch.randn(3, 64))
    tensors, error = weights.quantise(matrix, INT8, torch.ones(64) / 8, seen)
    codes = (tensors.rotated() / tensors.scales.mT.flatten(0, 1)[..., None]).round()[: len(matrix)]
    assert LARGEST_NORM - 4 < largest_norm(codes).max() <= LARGEST_NORM and 0 < error < 0.03


def test_a_mean_that_all_channels_share_does_not_become_an_outlier():
    factors = choose_factors([torch.ones(64)], Activations.unseen(64, with_products=False))
    torch.testing.assert_close((factors @ hadamard()).abs(), factors.abs() * 8)


def test_searching_for_scales_beats_the_plain_one(monkeypatch):
    matrix = torch.randn(256, 256)
    searched = relative_error(rounded(matrix, "int4").matrix(matrix.shape), matrix)
    monkeypatch.setattr(weights, "_searched", lambda _, plain, __: plain)
    assert searched < 0.97 * relative_error(rounded(matrix, "int4").matrix(matrix.shape), matrix)


def test_compensation_helps_on_new_rows_of_correlated_activations():
    mixing, matrix = torch.randn(300, 300) * torch.linspace(1, 0, 300)[:, None] ** 8, torch.randn(96, 300)
    seen, x = Activations.unseen(300, with_products=True), torch.randn(200, 300) @ mixing
    seen.add(torch.randn(2000, 300) @ mixing)
    factors = choose_factors([channel_squares(matrix)], seen)
    plain, compensated = (
        relative_error(weights.quantise(matrix, INT4, factors, each)[0].linear(x[:, None], 96), x @ matrix.T)
        for each in (None, seen)
    )
    assert compensated < 0.7 * plain
