import random

import pytest
import torch
import torch.nn.functional as F
from contraction_checks import RUNNABLE_TARGETS, check
from random_programs.guards import guarded
from thread_counts import at_thread_counts

import fusewright
from benchmarks.tf32 import at_precision
from fusewright.cpu import prepared_weights
from fusewright.cpu.gemm import candidates
from fusewright.cpu.winograd.algorithms import ALGORITHMS
from fusewright.ir.routines.operands import Transformed


def layer(x, weight, bias):
    return F.conv2d(x, weight, bias, padding=1, groups=x.shape[1] // weight.shape[1]).relu()


def operands(images, channels, height, width, filters, groups=1, dtype=torch.float32):
    shapes = (images, channels, height, width), (filters, channels // groups, 3, 3), (filters,)
    args = [torch.randn(shape, dtype=dtype) for shape in shapes]
    assert any("Winograd" in kernel.source for kernel in fusewright.explain(layer, *args).kernels)
    return args


@pytest.mark.parametrize(
    "shape", [(1, 32, 16, 16, 32), (3, 37, 13, 15, 70), (1, 300, 14, 9, 48), (2, 66, 12, 12, 80, 2)], ids=str
)
def test_shapes(shape):
    check(layer, *operands(*shape))


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_special_values_are_eagers(target, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    x, weight, bias = operands(2, 150, 11, 12, 41)
    x[0, 3, 4, 5], x[0, 140, 10, 11], x[1, 0, 0, 0], x[1, 9, 7, 7] = torch.inf, -torch.inf, torch.nan, torch.inf
    check(layer, x, weight, bias)


def test_an_overflow_in_the_transforms_is_not_seen():
    x, weight, bias = operands(1, 32, 16, 16, 32)
    x[0, 0, 4:8, 4:8] = 3e38
    check(layer, x, weight * 1e-3, bias)


def test_float64():
    args = operands(1, 40, 15, 14, 40, dtype=torch.float64)
    torch.testing.assert_close(torch.compile(layer, backend="fusewright")(*args), layer(*args), atol=1e-12, rtol=0)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=str)
def test_a_program_at_any_size_and_thread_count(stored):
    model = torch.nn.Conv2d(48, 40, 3, padding=1).to(stored).float().requires_grad_(False)
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    program = fusewright.compile(model, torch.randn(2, 48, 20, 22), dynamic_shapes=(sizes,))
    assert any("Winograd" in kernel.source for kernel in program.report.kernels)
    for shape in [(2, 48, 2, 3), (3, 48, 31, 17)]:
        x = torch.randn(shape)
        x[1, 2, 1, 1] = torch.inf
        alone, shared = at_thread_counts(lambda x=x: program(x), (1, 7))
        torch.testing.assert_close(alone, model(x))
        assert torch.equal(alone, shared)


@pytest.fixture
def high():
    with at_precision("high"):
        yield


def by_large_squares(x, weight, bias):
    report = fusewright.explain(layer, x, weight, bias)
    assert any("Winograd 4 x 4" in kernel.source for kernel in report.kernels)
    return torch.compile(layer, backend="fusewright", dynamic=False)(x, weight, bias)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("shape", [(1, 64, 32, 32, 64), (3, 37, 29, 30, 70), (1, 150, 31, 35, 41)], ids=str)
def test_large_squares(shape, target, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    x, weight, bias = operands(*shape)
    x[0, 3, 4, 5], x[0, 9, 20, 11], x[0, 0, -1, -1] = torch.inf, torch.nan, -torch.inf
    alone, shared = at_thread_counts(lambda: by_large_squares(x, weight, bias), (1, 7))
    wanted = layer(x.double(), weight.double(), bias.double()).float()
    torch.testing.assert_close(alone, wanted, rtol=0, atol=1e-5 * weight[0].norm().item(), equal_nan=True)
    torch.testing.assert_close(alone, shared, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1e2, 1e4, 1e9])
def test_a_huge_pixel_spoils_no_result_outside_its_window(high, size):
    x, weight, bias = operands(1, 64, 32, 32, 64)
    x[0, 5, 2::5, 3::7] = size
    got = by_large_squares(x, weight, bias)
    terms = layer(x.double().square(), weight.double().square(), None).sqrt()
    assert ((got - layer(x.double(), weight.double(), bias.double())).abs() <= 3e-4 * terms).all()


@pytest.mark.parametrize("size", [0, 10, 30, 1e3, 1e9])
def test_by_default_the_error_scales_with_the_pixels_of_the_window(size):
    x, weight, bias = operands(1, 64, 32, 32, 64)
    x[0, :, 2::5, 3::7] *= size
    x[0, :, 20:27, 9:18] = 0
    got = by_large_squares(x, weight, bias * 0)
    largest = F.max_pool2d(x.abs().amax(1), 3, 1, 1) * weight.abs().max()
    assert ((got - layer(x.double(), weight.double(), None)).abs() <= 3e-5 * largest).all()


@pytest.mark.parametrize("algorithm", ALGORITHMS.values(), ids=map(str, ALGORITHMS))
def test_the_matrices_make_a_convolution(algorithm):
    inputs, weights, products = (
        torch.tensor(each, dtype=torch.float64) for each in (algorithm.inputs, algorithm.weights, algorithm.products)
    )
    pixels, taps = torch.randn(algorithm.span, dtype=torch.float64), torch.randn(3, dtype=torch.float64)
    transformed = (weights @ taps)[torch.arange(algorithm.span).clamp(max=len(weights) - 1)]
    wanted = pixels.unfold(0, 3, algorithm.stride) @ taps
    torch.testing.assert_close(products @ (transformed * (inputs @ pixels)), wanted, atol=1e-14, rtol=0)


def force(monkeypatch, square, weights):
    """Makes every convolution take this square, with its weights transformed "once", "in scratch" or "in registers"."""
    every = candidates.schedules

    def wanted(schedule):
        return schedule.square == square and schedule.transforms_in_registers == (weights == "in registers")

    def cycles(product, _):
        is_once = isinstance(product.rhs_format, Transformed) and product.rhs_format.square == square
        return 0 if is_once and weights == "once" else 1

    monkeypatch.setattr(candidates, "schedules", lambda *args: list(filter(wanted, every(*args))))
    monkeypatch.setattr(prepared_weights, "_cycles", cycles)


FORMS = [(*key, weights) for key in ALGORITHMS for weights in ("once", "in scratch")]
FORMS += [(1, 4, "in registers")] * 3 * ("avx512" in RUNNABLE_TARGETS)


@pytest.mark.parametrize(("seed", "form"), list(enumerate(FORMS)), ids=str)
def test_each_algorithm_with_each_form_of_its_weights(seed, form, monkeypatch):
    stride, square, weights = form
    chance = random.Random(seed)
    force(monkeypatch, square, weights)
    monkeypatch.setenv("FUSEWRIGHT_TARGET", "avx512" if weights == "in registers" else chance.choice(RUNNABLE_TARGETS))
    groups = chance.choice([1, 1, 2])
    channels, filters = (groups * chance.choice([20, 37, 64, 150]) for _ in range(2))
    model = torch.nn.Conv2d(channels, filters, 3, stride, chance.randrange(3), groups=groups).requires_grad_(False)
    sizes = dict.fromkeys((2, 3) if seed % 2 else (), torch.export.Dim.AUTO)
    x = torch.randn(2, channels, chance.randrange(7, 20), chance.randrange(7, 20))
    x[1, 2, 4, 4] = torch.inf
    with guarded():
        program = fusewright.compile(model, x, dynamic_shapes=(sizes,))
        assert any("for squares of" in each.source for each in program.report.kernels) == (weights == "once")
        for each in (x, x[..., 1:, 2:].contiguous()) if sizes else (x,):
            torch.testing.assert_close(program(each), model(each))


def test_frozen_weights_are_transformed_again_when_they_change(tmp_path):
    model, other = (torch.nn.Conv2d(64, 64, 3, padding=1).requires_grad_(False) for _ in range(2))
    x = torch.randn(1, 64, 32, 32)
    program = fusewright.compile(model, x)
    assert any("for squares of 4" in each.source for each in program.report.kernels)
    program.load_state_dict(other.state_dict())
    program.save(tmp_path / "model.fw")
    for each in (program, fusewright.load(tmp_path / "model.fw")):
        torch.testing.assert_close(each(x), other(x))

    frozen = torch.compile(model, backend="fusewright", options={"freeze": True})
    frozen(x)
    model.weight.mul_(-2)
    torch.testing.assert_close(frozen(x), model(x))


def weight_gradient(x, upstream):
    weight = x.new_zeros(upstream.shape[1], x.shape[1], 3, 3)
    padding = (upstream.shape[-1] - x.shape[-1] + 2) // 2
    settings = [1, 1], [padding] * 2, [1, 1], False, [0, 0], 1, [False, True, False]
    return torch.ops.aten.convolution_backward(upstream, x, weight, None, *settings)[1]


def check_weight_gradient(x, upstream, tolerance):
    """Each error is measured against the norm of its own sum's terms."""
    with guarded():
        program = fusewright.compile(weight_gradient, (x, upstream))
        got = program(x, upstream)
    assert any("gradient by Winograd" in each.source for each in program.report.kernels)
    wanted = weight_gradient(x.double(), upstream.double())
    terms = weight_gradient(x.double().square(), upstream.double().square()).sqrt()
    finite = wanted.isfinite()
    torch.testing.assert_close(got[~finite], wanted[~finite].float(), equal_nan=True)
    assert ((got - wanted).abs() <= tolerance * terms)[finite].all()


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("shape", [(4, 32, 32, 32, 64, 1), (3, 45, 13, 10, 75, 0), (1, 70, 17, 19, 33, 2)], ids=str)
def test_a_weights_gradient(high, shape, target, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    images, channels, height, width, filters, padding = shape
    x = torch.randn(images, channels, height + 2 - 2 * padding, width + 2 - 2 * padding)
    x[0, 3, 4, 5], x[0, -1, 0, 0] = torch.inf, torch.nan
    check_weight_gradient(x, torch.randn(images, filters, height, width), 3e-5)


def test_huge_pixels_that_have_no_gradient_spoil_none(high):
    x, upstream = torch.randn(2, 32, 16, 16), torch.randn(2, 32, 16, 16)
    x[:, ::3, :, 11:] = 1e9
    upstream[..., 10:] = 0
    check_weight_gradient(x, upstream, 3e-4)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_a_lone_window_of_zeros_gives_zeros(high, target, monkeypatch):
    """Partial convolutions find the holes of a mask so."""
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    mask, weight, bias = torch.ones(1, 64, 40, 39), torch.ones(72, 64, 3, 3), torch.zeros(72)
    for y, x in [(3, 3), (10, 17), (21, 8), (28, 30), (38, 37)]:
        mask[..., y : y + 3, x : x + 3] = 0
    assert torch.equal(by_large_squares(mask, weight, bias) == 0, layer(mask, weight, bias) == 0)
