"""Depthwise convolutions with channels last, alone and in a chain that runs on strips of rows."""

import random

import pytest
import torch
import torch.nn.functional as F
from contraction_checks import RUNNABLE_TARGETS, check
from random_programs.guards import guarded
from thread_counts import at_thread_counts
from torch import nn

import fusewright
from fusewright import pipeline


@pytest.fixture(autouse=True)
def _within_its_own_memory():
    with guarded():
        yield


def image(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def sources(report):
    return "\n".join(kernel.source for kernel in report.kernels)


@pytest.mark.parametrize("seed", range(12))
def test_any_geometry(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setenv("FUSEWRIGHT_TARGET", RUNNABLE_TARGETS[seed % len(RUNNABLE_TARGETS)])
    window, stride, dilation = ([chance.choice(each) for _ in "yx"] for each in ([2, 3, 3, 5, 7], [1, 2, 3], [1, 1, 2]))
    padding = [chance.randrange(5) for _ in "yx"]
    margins = [chance.randrange(-1, 3) for _ in range(4)]
    channels = chance.choice([16, 19, 40, 150])
    x = image(chance.choice([1, 2]), channels, chance.randrange(15, 20), chance.randrange(15, 34))
    x[0, 3, 4, 5], x[0, -1, -2, -2] = torch.inf, torch.nan

    def layer(x, weight, bias):
        return F.conv2d(F.pad(x, margins), weight, bias, stride, padding, dilation, channels).relu()

    args = x, torch.randn(channels, 1, *window), torch.randn(channels)
    assert "depthwise(" in sources(fusewright.explain(layer, *args))
    check(layer, *args)


@pytest.mark.parametrize(("margins", "value"), [((0, 1, 0, 1), 0), ((2, 1, 0, 3), 0), ((1, 1, 1, 1), 1.5)], ids=str)
@pytest.mark.parametrize("groups", [1, 32])
def test_only_a_border_of_zeros_is_never_stored(margins, value, groups):
    def layer(x, weight):
        return F.conv2d(F.pad(x[:, :, 1:, :-2], margins, value=value), weight, None, 2, 1, groups=groups)

    args = image(2, 32, 9, 14), torch.randn(32, 32 // groups, 3, 3)
    assert ("constant_pad_nd" in sources(fusewright.explain(layer, *args))) == bool(value)
    check(layer, *args)


@pytest.mark.parametrize("window", [3, 5])
def test_a_padded_border_meets_weights_that_are_not_finite(window):
    def layer(x, weight):
        return F.conv2d(F.pad(x, (2, 2, 2, 2)), weight, groups=19)

    weight = torch.randn(19, 1, window, window)
    weight[3, 0, 0, 1], weight[18, 0, -1, -1] = torch.nan, torch.inf
    x = image(2, 19, 6, 11)
    torch.testing.assert_close(
        torch.compile(layer, backend="fusewright", dynamic=False)(x, weight), layer(x, weight), equal_nan=True
    )


class Block(nn.Module):
    def __init__(self, channels, wide, window=3, stride=1, padding=1, dilation=1):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(channels, wide, 1), nn.BatchNorm2d(wide), nn.ReLU6())
        self.filter = nn.Sequential(nn.Conv2d(wide, wide, window, stride, padding, dilation, wide), nn.Hardswish())
        self.project = nn.Conv2d(wide, channels, 1)
        self.is_residual = stride == 1 and 2 * padding == dilation * (window - 1)
        self.eval().requires_grad_(False)

    def forward(self, x):
        result = self.project(self.filter(self.expand(x)))
        return result + x if self.is_residual else result


BLOCKS = [(24, 144), (17, 70, 5, 2, 2), (32, 600, 3, 2, 0), (20, 48, 3, 1, 7, 2), (20, 33, 2, 3, 1)]


@pytest.mark.parametrize(("number", "settings"), list(enumerate(BLOCKS)), ids=str)
def test_a_block_is_one_launch_on_any_number_of_threads(number, settings, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", RUNNABLE_TARGETS[number % len(RUNNABLE_TARGETS)])
    monkeypatch.setattr(pipeline, "gains_from_strips", lambda *_: True)
    block = Block(*settings)
    x = image(2, settings[0], 61, 45)
    x[1, 2, 30, 3] = torch.nan
    program = fusewright.compile(block, x)
    assert program.report.host_ir.count("Launch ") == 1
    alone, *shared = at_thread_counts(lambda: program(x), (1, 3, 50))
    torch.testing.assert_close(alone, block(x), equal_nan=True)
    for each in shared:
        torch.testing.assert_close(each, alone, rtol=0, atol=0, equal_nan=True)


def test_a_block_at_any_size():
    block = Block(16, 96, stride=2)
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    program = fusewright.compile(block, image(2, 16, 70, 72), dynamic_shapes=(sizes,))
    assert program.report.host_ir.count("Launch ") == 1
    for shape in [(2, 16, 3, 3), (3, 16, 131, 17), (2, 16, 9, 1500)]:
        x = image(*shape)
        torch.testing.assert_close(program(x), block(x))


def test_live_weights_and_an_image_that_is_read_twice():
    block = Block(16, 64)

    def squeezed(x):
        wide = block.filter(block.expand(x))
        return block.project(wide * wide.mean((2, 3), keepdim=True))

    def with_all_images(x):
        expanded = block.expand(x)
        filtered = block.filter(expanded)
        return block.project(filtered + expanded), filtered

    x = image(2, 16, 70, 70)
    for fn, chains in ((block, 1), (squeezed, 1), (with_all_images, 0)):
        assert sources(fusewright.explain(fn, x)).count("for each strip") == chains
        torch.testing.assert_close(torch.compile(fn, backend="fusewright")(x), fn(x))


def test_gradients():
    def gradients(x, weight, upstream):
        settings = [1, 1], [2, 1], [1, 1], False, [0, 0], 40
        return torch.ops.aten.convolution_backward(upstream, x, weight, [40], *settings, [True] * 3)

    check(gradients, image(2, 40, 9, 11), torch.randn(40, 1, 5, 3), image(2, 40, 9, 11))
