"""Rows that are computed side by side give the answers that they give one by one."""

import random

import pytest
import torch
import torch.nn.functional as F
from contraction_checks import RUNNABLE_TARGETS
from helpers import traced
from random_programs.guards import guarded

import fusewright
from fusewright import loader, pipeline
from fusewright.cpu.loops import schedule
from fusewright.llvm.target import named_targets


@pytest.fixture
def jams(monkeypatch):
    """What the scheduler has been offered, for each kernel that can be jammed."""
    found, jammed = [], schedule.jammed

    def recording(*args):
        if parts := jammed(*args):
            found.append(parts)
        return parts

    monkeypatch.setattr(schedule, "jammed", recording)
    return found


def run(fn, args, target):
    with guarded():
        return loader.load(pipeline.compile_graph(traced(fn, *args), named_targets()[target]), trusts_layouts=True)(
            list(args)
        )


def depthwise(x, weight):
    return (F.conv2d(x, weight, padding="same", groups=x.size(1)).relu() + x,)


def depthwise_weight_gradient(x, weight):
    settings = [1, 1], [weight.size(-1) // 2] * 2, [1, 1], False, [0, 0], x.size(1), [False, True, False]
    return torch.ops.aten.convolution_backward(x, x, weight, None, *settings)[1:2]


def stencil(x, _):
    shifted = [x[..., down : down - 4, across : across - 4] for down in range(4) for across in range(4)]
    total = sum(shifted)
    return total, total.maximum(shifted[5])


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("fn", [depthwise, depthwise_weight_gradient, stencil])
def test_the_bits_are_those_of_the_plain_nest(fn, target, jams, monkeypatch):
    draw, cases = random.Random(f"{fn.__name__} {target}"), []
    for layout, window in zip((torch.contiguous_format, torch.channels_last) * 2, (3, 7, 7, 5), strict=True):
        channels = draw.randint(16, 40)
        x = torch.randn(draw.randint(1, 3), channels, draw.randint(14, 30), draw.randint(14, 30))
        x[0, 1, 2, 3] = torch.inf
        cases.append((x.contiguous(memory_format=layout), torch.randn(channels, 1, window, window)))
    results = [run(fn, args, target) for args in cases]
    assert jams
    monkeypatch.setattr(schedule, "jammed", lambda *_: None)
    for args, result in zip(cases, results, strict=True):
        torch.testing.assert_close(result, run(fn, args, target), rtol=0, atol=0, equal_nan=True)
        exact = fn(*(each.double() for each in args))
        torch.testing.assert_close(tuple(result), exact, check_dtype=False, rtol=1e-5, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_any_number_of_rows_may_be_left_over(layout, jams):
    def image(side):
        return torch.randn(2, 20, side, side + 1, dtype=dtype).contiguous(memory_format=layout)

    # With channels last, float32 has a kernel of its own.
    dtype = torch.float64 if layout == torch.channels_last else torch.float32
    weight, auto = torch.randn(20, 1, 7, 7, dtype=dtype), torch.export.Dim.AUTO
    with guarded():
        program = fusewright.compile(depthwise, (image(30), weight), dynamic_shapes=({2: auto, 3: auto}, None))
        for side in range(2, 16):
            torch.testing.assert_close(program(x := image(side), weight), depthwise(x, weight), rtol=1e-5, atol=1e-4)
    assert any(each.rest for each in jams)


def test_a_small_rest_of_a_parallel_kernel_is_shared_out_too(jams):
    """Every thread would otherwise compute it, and in place that is a race."""
    args = torch.randn(1, 2, 601, 64), torch.randn(2, 1, 7, 7)
    source = fusewright.explain(depthwise, *args).kernels[-1].source
    nests = [line for line in source.splitlines() if line.startswith(";   ") and line[4] != " "]
    assert any(each.rest for each in jams)
    assert len(nests) == 2 and all("parallel" in line for line in nests)


def test_a_kernel_that_streams_its_input_is_left_alone(jams):
    fusewright.explain(lambda x, y: (x * y).sum(1), torch.randn(64, 32, 512), torch.randn(32, 512))
    assert not jams
