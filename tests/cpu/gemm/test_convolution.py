import random

import pytest
import torch
import torch.nn.functional as F
from contraction_checks import RUNNABLE_TARGETS, check, kernel_count
from random_programs.guards import guarded
from torch import nn

import fusewright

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
    "few filters": ((2, 3, 9, 37), (3, 3, 1, 1), {}),
    "narrow groups": ((1, 12, 6, 30), (12, 4, 3, 3), {"groups": 3, "padding": 1, "stride": (1, 2)}),
    "large filter": ((1, 1, 20, 40), (1, 1, 11, 35), {"padding": (5, 17)}),
    "wide depthwise": ((2, 20, 5, 21), (20, 1, 3, 3), {"groups": 20, "padding": 1}),
    "many taps": ((1, 40, 9, 9), (20, 40, 7, 7), {"padding": 1}),
    "shallow and planar": ((2, 2, 45), (21, 2, 5), {"padding": 3, "stride": 2}),
    "eight filters in a group": ((1, 10, 5, 19), (16, 5, 3, 3), {"groups": 2, "padding": 1}),
    "dot products": ((2, 70, 5, 6), (6, 35, 3, 3), {"groups": 2, "padding": 1}),
    "pointwise dot products": ((2, 32, 5, 6), (2, 32, 1, 1), {}),
    "groups over several blocks of rows": ((9, 15, 9, 7), (210, 5, 3, 3), {"groups": 3, "padding": 1}),
    "3-d": ((1, 4, 5, 6, 7), (9, 4, 2, 3, 3), {"padding": 1}),
}


def convolve(x, weight, bias, **geometry):
    return (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3](x, weight, bias, **geometry)


@pytest.mark.parametrize("name", CASES)
def test_geometry(name):
    x, weight, geometry = CASES[name]
    check(lambda *args: convolve(*args, **geometry), torch.randn(x), torch.randn(weight), torch.randn(weight[0]))


def with_gradients(x, weight, bias, upstream, *settings):
    """`settings` are those of `aten.convolution`. Both ops are called by name, so that one graph holds them."""
    result = torch.ops.aten.convolution(x, weight, bias, *settings)
    return result, torch.ops.aten.convolution_backward(upstream, x, weight, bias.shape, *settings, [True] * 3)


def drawn_convolution(seed):
    draw = random.Random(seed)
    dims, transposed, groups = draw.choice([1, 2, 2, 2, 3]), seed % 2 == 1, draw.choice([1, 1, 3, 17])
    depth, filters = (draw.choice([1, 1, 2] if groups == 17 else [1, 3, 8, 19]) for _ in range(2))
    window, strides, dilation = (
        draw.choices(each, k=dims) for each in ([1, 2, 3, 3, 5], [1, 1, 2, 3, 4], [1, 1, 2, 3])
    )
    if draw.random() < 0.3:
        strides = [1] * dims
    padding = draw.choices([0, 0, 1, 2], k=dims)
    extra = [draw.randrange(stride) * transposed for stride in strides]
    sides = [(length - 1) * gap + draw.randint(5, 6) for length, gap in zip(window, dilation, strict=True)]
    sides[-1] += draw.choice([0, 25])
    x = torch.randn(draw.randint(1, 3), groups * depth, *sides)
    weight = torch.randn(*((groups * depth, filters) if transposed else (groups * filters, depth)), *window)
    if dims == 2 and draw.random() < 0.4:
        x = x.contiguous(memory_format=torch.channels_last)
    settings = strides, padding, dilation, transposed, extra, groups
    upstream = torch.randn_like(torch.ops.aten.convolution(x, weight, None, *settings))
    return (x, weight, torch.randn(groups * filters), upstream), settings


@pytest.mark.parametrize("seed", range(16))
def test_drawn_geometries_and_their_gradients(seed):
    operands, settings = drawn_convolution(seed)
    check(lambda *args: with_gradients(*args, *settings), *operands)


@pytest.mark.parametrize("seed", range(8))
def test_transposed_in_phases_at_any_size(seed):
    draw = random.Random(seed)
    dims, (groups, depth, filters) = draw.choice([1, 2, 2]), draw.choice([(1, 5, 20), (3, 2, 4), (18, 1, 1), (1, 9, 2)])
    strides = draw.choice([[2, 2], [1, 3], [4, 2], [2, 3]])[-dims:]
    window = [draw.randint(1, 3) + stride * (1 if filters > 2 else 5) for stride in strides]
    padding, extra = ([draw.randrange(each) for each in limits] for limits in (window, strides))
    kind = (nn.ConvTranspose1d, nn.ConvTranspose2d)[dims - 1]
    layer = kind(groups * depth, groups * filters, window, strides, padding, extra, groups).requires_grad_(False)
    images = [torch.randn(2, groups * depth, *(draw.randint(14, 30) for _ in range(dims))) for _ in range(2)]
    sizes = dict.fromkeys(range(2, dims + 2), torch.export.Dim.AUTO)
    program = fusewright.compile(layer, images[0], dynamic_shapes=(sizes,))
    for x in images:
        torch.testing.assert_close(program(x), layer(x))
    check(lambda x, weights: torch.func.functional_call(layer, weights, x), images[1], {**layer.state_dict()})


@pytest.mark.parametrize("seed", range(8))
def test_a_planar_transposed_convolution_of_few_terms_has_no_gathers(seed):
    draw = random.Random(seed)
    dims, (groups, depth, filters) = draw.choice([1, 2, 2]), draw.choice([(7, 1, 1), (3, 2, 5), (1, 3, 3), (2, 1, 4)])
    strides = draw.choice([[2, 2], [1, 4], [3, 2]])[-dims:]
    window = [draw.randint(1, 2 * stride + 1) for stride in strides]
    padding, extra = ([draw.randrange(each) for each in limits] for limits in (window, strides))
    kind = (nn.ConvTranspose1d, nn.ConvTranspose2d)[dims - 1]
    layer = kind(groups * depth, groups * filters, window, strides, padding, extra, groups).requires_grad_(False)
    images = [torch.randn(2, groups * depth, *(draw.randint(14, 50) for _ in range(dims))) for _ in range(3)]
    images[1].view(-1)[draw.randrange(images[1].numel())] = torch.inf
    sizes = dict.fromkeys(range(2, dims + 2), torch.export.Dim.AUTO) if seed % 2 else None
    with guarded():
        program = fusewright.compile(layer, images[1], dynamic_shapes=(sizes,))
        for x in images if sizes else images[1:2]:
            torch.testing.assert_close(program(x), layer(x), equal_nan=True)
    source = "".join(each.source for each in program.report.kernels)
    assert "masked.gather" not in source and "contract(" not in source


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_gradients_in_other_dtypes(dtype):
    shapes = (2, 6, 9, 9), (6, 10, 4, 3), (10,), (2, 10, 18, 17)
    operands = [torch.randn(shape, dtype=dtype) for shape in shapes]
    check(lambda *args: with_gradients(*args, [2, 2], [1, 1], [1, 1], True, [0, 0], 1), *operands)


@pytest.mark.parametrize(("window", "stride"), [(3, 2), (2, 3), (9, 2)])
def test_an_infinity_reaches_only_its_own_patch(window, stride):
    x = torch.randn(1, 5, 8, 8)
    x[0, 1, 3, 4] = torch.inf
    check(lambda x, weight: F.conv_transpose2d(x, weight, stride=stride), x, torch.randn(5, 6, window, window))


def test_a_gradient_of_the_wrong_shape_is_refused():
    def backward(upstream, x, weight):
        return torch.ops.aten.convolution_backward(
            upstream, x, weight, None, [1], [0], [1], False, [0], 1, [True, True, False]
        )

    compiled = torch.compile(backward, backend="fusewright", dynamic=True)
    x, weight = torch.randn(2, 6, 9), torch.nn.Parameter(torch.randn(8, 6, 3), requires_grad=False)
    torch.testing.assert_close(compiled(fitting := torch.randn(2, 8, 7), x, weight), backward(fitting, x, weight))
    with pytest.raises(RuntimeError, match="shape"):
        compiled(torch.randn(2, 8, 5), x, weight)


def test_training_with_symbolic_sizes_leaves_nothing_to_aten():
    model = nn.Sequential(
        nn.Conv2d(3, 20, 3, stride=2, padding=1),
        nn.Conv2d(20, 20, 3, padding=1, groups=20),
        nn.ConvTranspose2d(20, 6, 4, stride=2, padding=1),
    ).double()
    compiled = torch.compile(model, backend="fusewright", dynamic=True)
    for shape in [(2, 3, 9, 11), (5, 3, 30, 17)]:
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        got, want = (
            torch.autograd.grad(each(x).square().sum(), [x, *model.parameters()]) for each in (compiled, model)
        )
        torch.testing.assert_close(got, want)
    with torch.profiler.profile() as profile:
        compiled(x).sum().backward()
    assert not [event.name for event in profile.events() if "aten::conv" in event.name]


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


def test_gradients_of_an_empty_transposed_result():
    def fn(x, weight):
        return F.conv_transpose2d(x, weight, padding=1).sum()

    leaves = [torch.randn(shape, requires_grad=True) for shape in [(8, 12, 1, 31), (12, 2, 2, 2)]]
    compiled = torch.compile(fn, backend="fusewright")
    torch.testing.assert_close(*(torch.autograd.grad(each(*leaves), leaves) for each in (compiled, fn)))


def test_a_program_gives_eagers_layout_after_a_channels_last_pointwise_weight():
    layer, x = nn.Conv2d(5, 6, 1).to(memory_format=torch.channels_last).requires_grad_(False), torch.randn(2, 5, 4, 4)
    torch.testing.assert_close(fusewright.compile(layer, x)(x), layer(x), check_stride=True)
