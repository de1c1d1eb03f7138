import sys

import pytest
import torch
from helpers import compilation_of, traced
from torch.nn import functional

import fusewright
from fusewright import loader, pipeline
from fusewright.llvm.target import host_target


def compiled_and_checked(fn, *args):
    torch.testing.assert_close(torch.compile(fn, backend="fusewright")(*args), fn(*args), rtol=1e-4, atol=1e-4)
    return fusewright.explain(fn, *args)


def launches(report):
    return report.host_ir.count("Launch ")


def residual_rms_norm(x, y, weight):
    summed = x + y
    return summed, summed * torch.rsqrt(summed.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


def spelled_out_softmax(x, y, weight):
    exponentials = (x - x.amax(-1, keepdim=True)).exp()
    return exponentials / exponentials.sum(-1, keepdim=True)


ONE_KERNEL = {
    "softmax": lambda x, y, weight: x.softmax(-1),
    "masked softmax": lambda x, y, weight: (x * 0.125).masked_fill(y > 1, -torch.inf).softmax(-1),
    "spelled-out softmax": spelled_out_softmax,
    "layer norm": lambda x, y, weight: functional.layer_norm(x, weight.shape, weight, weight),
    "residual + layer norm": lambda x, y, weight: functional.layer_norm(x + y, weight.shape, weight),
    "residual + RMS norm": residual_rms_norm,
    "residual + built-in RMS norm": lambda x, y, weight: functional.rms_norm(x + y, weight.shape, weight),
    "bias + GELU": lambda x, y, weight: functional.gelu(x + weight),
    "pointwise siblings": lambda x, y, weight: (x + y, x * y, x.sin()),
    "reducing siblings": lambda x, y, weight: (x.sum(-1), x.amax(-1)),
    "transpose + add": lambda x, y, weight: x.mT.contiguous() + y.mT,
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_is_one_kernel_without_intermediates(name):
    report = compiled_and_checked(ONE_KERNEL[name], torch.randn(3, 21, 67), torch.randn(3, 21, 67), torch.randn(67))
    assert (launches(report), report.fallbacks, report.arena_bytes) == (1, [], 0)


@pytest.mark.parametrize("shape", [(9001, 17), (257, 1000)], ids=str)
def test_what_follows_statistics_of_columns_is_shared_by_rows(shape):
    def centred(x):
        return x - x.amax(0)

    # Bands' maxima, their maximum, and the subtraction, which would otherwise run down strips of columns.
    assert launches(compiled_and_checked(centred, torch.randn(shape))) == 3


def test_a_cheap_producer_is_recomputed():
    report = compiled_and_checked(lambda row, x: -row + x, torch.randn(512), torch.randn(2, 512))
    assert (launches(report), report.arena_bytes) == (1, 0)


def test_a_costly_producer_that_is_read_often_is_stored():
    row = torch.randn(512)
    report = compiled_and_checked(lambda row, x: row.exp().sin().erf() + x, row, torch.randn(256, 512))
    assert (launches(report), report.arena_bytes) == (2, row.nbytes)


def test_siblings_do_not_fuse_across_a_dependency():
    def fn(x):
        doubled = x * 2
        return doubled.cummax(-1).values + doubled + x

    assert launches(compiled_and_checked(fn, torch.randn(8, 67))) == 2


def test_equal_layers_compile_once():
    def layers(x, *weights):
        for weight in weights:
            x = functional.layer_norm(x, weight.shape, weight).cummax(0).values
        return x

    x, weights = torch.randn(8, 67), [torch.randn(67) for _ in range(12)]
    before = fusewright.stats()["kernels_compiled"]
    report = compiled_and_checked(layers, x, *weights)
    assert (launches(report), len(report.kernels), fusewright.stats()["kernels_compiled"] - before) == (12, 1, 1)


def test_one_set_of_kernels_serves_every_size():
    compiled = torch.compile(lambda x: (x * 2).softmax(-1), backend="fusewright", dynamic=True)
    compiled(torch.randn(5, 67))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in [(2, 3), (300, 1000), (17, 17)]:
            x = torch.randn(shape)
            torch.testing.assert_close(compiled(x), (x * 2).softmax(-1))


STEPS = {
    "chain": lambda x, number: x * 0.5 + number,
    "diamonds": lambda x, number: (x * 0.25) + (x * 0.5 - number),
    "transposed diamonds": lambda x, number: (x + x.T) * 0.5,
    "reductions": lambda x, number: x - x.mean(number % 2, keepdim=True),
}


def repeated(step, count):
    def fn(x):
        for number in range(count):
            x = step(x, number)
        return (x,)

    return fn


def python_calls_to_compile(fn, x):
    graph, calls = traced(fn, x), 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        pipeline.compile_graph(graph, host_target())
    finally:
        sys.setprofile(previous)
    return calls


@pytest.mark.parametrize("shape", STEPS)
def test_compile_work_is_near_linear(shape):
    short, long = (python_calls_to_compile(repeated(STEPS[shape], count), torch.randn(16, 16)) for count in (60, 240))
    assert long < 5.5 * short


@pytest.mark.parametrize("shape", [pytest.param("chain", marks=pytest.mark.slow), "diamonds"])
def test_thousands_of_ops_need_no_deep_recursion(shape):
    fn, x = repeated(STEPS[shape], 1000), torch.randn(16, 16)
    (result,) = loader.load(compilation_of(fn, x), trusts_layouts=False)([x])
    torch.testing.assert_close(result, fn(x)[0])
