"""A convolution of a channels-last image pads inside its kernel, and must read nothing beyond the image."""

import random

import pytest
import torch
import torch.nn.functional as F
from contraction_checks import RUNNABLE_TARGETS
from random_programs.guards import guarded
from thread_counts import at_thread_counts

import fusewright


def channels_last(*sizes):
    return torch.randn(sizes[0], *sizes[2:], sizes[1]).movedim(-1, 1)


def pads_in_kernel(report):
    return any("windows(" in kernel.source for kernel in report.kernels)


@pytest.mark.parametrize("seed", range(12))
def test_any_geometry(seed, monkeypatch):
    choose = random.Random(seed).choice
    monkeypatch.setenv("FUSEWRIGHT_TARGET", choose(RUNNABLE_TARGETS))
    rank, groups, depth, is_transposed = choose([2, 2, 3]), choose([1, 2]), choose([32, 45]), seed % 3 == 0
    window = [choose([3, 4]) for _ in range(rank)]
    stride = [choose([1, 2]) for _ in window]
    dilation = [1 if is_transposed and max(stride) > 1 else choose([1, 2]) for _ in window]
    padding = [choose([1, 2, 4]) for _ in window]
    x = channels_last(2, groups * depth, *(choose([8, 9]) for _ in window))
    x[1, 0, 0, -1] = torch.inf
    weight = torch.randn(*((groups * depth, 19) if is_transposed else (groups * 19, depth)), *window) / 8

    def fn(x, weight):
        return torch.convolution(x, weight, None, stride, padding, dilation, is_transposed, [0] * rank, groups)

    with guarded():
        program = fusewright.compile(fn, (x, weight))
        assert pads_in_kernel(program.report)
        expected = fn(x.double(), weight.double()).float()
        torch.testing.assert_close(program(x, weight), expected, atol=1e-4, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("stride", [1, 2])
def test_frozen_weights_at_any_size(stride):
    layers = torch.nn.Conv2d(3, 48, 1), torch.nn.ReLU(), torch.nn.Conv2d(48, 40, 3, stride, padding=(1, 2))
    model, sizes = torch.nn.Sequential(*layers), dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)
    with guarded(), torch.no_grad():
        program = fusewright.compile(model, torch.randn(2, 3, 20, 22), dynamic_shapes=(sizes,))
        assert pads_in_kernel(program.report)
        for shape in [(2, 3, 3, 3), (3, 3, 31, 17), (2, 3, 4, 9)]:
            x = torch.randn(shape)
            torch.testing.assert_close(program(x), model(x))


def test_a_crop_gets_zeros_and_not_its_neighbours():
    def fn(x, weight):
        return F.conv2d(x[:, :32, 1:-1, 2:-2], weight, padding=1)

    x, weight = channels_last(1, 40, 18, 20), torch.randn(32, 32, 3, 3) / 8
    assert pads_in_kernel(fusewright.explain(fn, x, weight))
    torch.testing.assert_close(torch.compile(fn, backend="fusewright")(x, weight), fn(x, weight), atol=1e-4, rtol=1e-5)


def test_an_image_that_is_updated_with_its_own_convolution():
    def fn(x, weight):
        return x.add_(F.conv2d(x, weight, padding=1))

    x, weight = channels_last(1, 96, 20, 20), torch.randn(96, 96, 3, 3) / 16
    got = torch.compile(fn, backend="fusewright")(x.clone(), weight)
    torch.testing.assert_close(got, fn(x.clone(), weight), atol=1e-4, rtol=1e-5)


def test_equal_windows_with_other_borders_do_not_share_a_launch():
    """Their schedules may differ, and then a thread would read the first one's results before another wrote them."""

    class Two(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.whole = torch.nn.Conv2d(128, 128, 3, stride=2, dilation=2)
            self.cropped = torch.nn.Conv2d(128, 128, 3, stride=2, dilation=2, padding=2)

        def forward(self, x):
            first = self.whole(x)
            return first, self.cropped(x[:, :, 2:-2, 2:-2]) + first

    model, x = Two().requires_grad_(False), channels_last(1, 128, 60, 60)
    program = fusewright.compile(model, x)
    for got in at_thread_counts(lambda: program(x), (2, 3)):
        torch.testing.assert_close(got, model(x))
