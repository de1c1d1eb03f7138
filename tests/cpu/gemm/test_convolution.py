import pytest
import torch
import torch.nn.functional as F
from contraction_checks import RUNNABLE_TARGETS, check, kernel_count

CASES = {
    "first layer": ((2, 3, 23, 20), (70, 3, 7, 7), {"stride": 2, "padding": 3}),
    "pointwise": ((1, 40, 9, 9), (130, 40, 1, 1), {}),
    "strided pointwise": ((3, 17, 9, 8), (16, 17, 1, 1), {"stride": 2}),
    "deep": ((1, 300, 5, 5), (33, 300, 3, 3), {"padding": 1}),
    "dilated": ((2, 5, 12, 13), (7, 5, 3, 2), {"dilation": (2, 3), "padding": (1, 4), "stride": (1, 2)}),
    "grouped": ((2, 12, 8, 8), (60, 4, 3, 3), {"groups": 3, "padding": 1}),
    "depthwise": ((2, 37, 9, 10), (37, 1, 3, 3), {"groups": 37, "padding": 1, "stride": 2}),
    "depthwise with a multiplier": ((1, 5, 7, 7), (15, 1, 5, 5), {"groups": 5, "padding": 2}),
    "one channel": ((1, 1, 6, 6), (1, 1, 3, 3), {}),
    "one pixel": ((1, 8, 4, 4), (20, 8, 4, 4), {}),
    "1-d": ((2, 20, 50), (24, 20, 5), {"stride": 3, "padding": 2, "dilation": 2}),
    "1-d depthwise": ((1, 20, 30), (20, 1, 4), {"groups": 20, "padding": 3}),
    "3-d": ((1, 4, 5, 6, 7), (9, 4, 2, 3, 3), {"padding": 1}),
}


def convolve(x, weight, bias, **geometry):
    return (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3](x, weight, bias, **geometry)


@pytest.mark.parametrize("name", CASES)
def test_geometry(name):
    x, weight, geometry = CASES[name]
    check(lambda *args: convolve(*args, **geometry), torch.randn(x), torch.randn(weight), torch.randn(weight[0]))


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_channels_last_operands_on_every_target(target, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    x, weight = (torch.randn(shape).to(memory_format=torch.channels_last) for shape in [(2, 9, 8, 8), (21, 9, 3, 3)])
    check(lambda x, a, b: (F.conv2d(x, a, padding=1), F.conv2d(x, b)), x, weight, weight.contiguous())


def test_the_carried_layout_is_never_seen():
    def fn(x, weight):
        y = F.conv2d(x, weight, padding=1).relu()
        pooled = F.max_pool2d(y, 3, 2, 1)
        return y, y[:, 2:], pooled.flatten(1), torch.cat([y, x], 1), F.group_norm(y, 4), pooled.mean((2, 3))

    check(fn, torch.randn(2, 5, 9, 9), torch.randn(20, 5, 3, 3))


def test_batch_norm_and_residual_are_epilogues():
    def block(x, first, second, mean, variance):
        hidden = F.batch_norm(F.conv2d(x, first), mean, variance).relu()
        return (F.batch_norm(F.conv2d(hidden, second), mean, variance) + x).relu()

    x = torch.randn(1, 32, 8, 8).to(memory_format=torch.channels_last)
    args = x, torch.randn(32, 32, 1, 1), torch.randn(32, 32, 1, 1), torch.randn(32), torch.rand(32) + 1
    check(block, *args)
    assert kernel_count(block, *args) == 3  # the two convolutions, and the norm's scale


def test_symbolic_batch_and_image_size():
    layer = torch.nn.Conv2d(6, 20, 3, stride=2, padding=1)
    compiled = torch.compile(layer, backend="fusewright", dynamic=True)
    with torch.no_grad():
        for shape in [(2, 6, 9, 11), (3, 6, 30, 17)]:
            x = torch.randn(shape)
            torch.testing.assert_close(compiled(x), layer(x))
