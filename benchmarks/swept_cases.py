"""Seeded cases that look for cliffs: `CASES[name]()` builds one. Each family draws ops, shapes, strides and values."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

DRAWS_PER_FAMILY = 12
# Enough that the cost of a call hardly counts, and few enough for a quick sweep.
ELEMENTS, MULTIPLY_ADDS = 1 << 20, 1 << 27


class Case(NamedTuple):
    """With an `example`, it runs as a `Program` that is compiled for that, with every size dynamic."""

    description: str
    function: Callable
    args: tuple
    example: tuple | None = None


def _spelt(*shapes):
    return ", ".join("x".join(map(str, shape)) for shape in shapes)


def _shape(draw):
    """Some sides are tiny or odd, and one takes up the slack."""
    sides = [draw.choice([2, 3, 5, 8, 17, 32, 64, 100]) for _ in range(draw.randint(1, 3))]
    sides.insert(draw.randrange(len(sides) + 1), max(ELEMENTS // math.prod(sides), 2))
    return sides


def _laid_out(draw, shape):
    """A tensor and the name of its layout."""
    layout = draw.choice(["dense", "dense", "permuted", "stepped"])
    if layout == "stepped":
        return torch.randn(*shape[:-1], 2 * shape[-1])[..., ::2], layout
    order = draw.sample(range(len(shape)), len(shape)) if layout == "permuted" else list(range(len(shape)))
    x = torch.randn([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(shape))])
    return x, f"in order {order}" if layout == "permuted" else layout


POINTWISE = {
    "exp": lambda x, _: torch.exp(-x.abs()),
    "tanh": lambda x, _: x.tanh(),
    "sin": lambda x, _: x.sin(),
    "erf": lambda x, _: x.erf(),
    "log1p": lambda x, _: x.abs().log1p(),
    "sigmoid": lambda x, _: x.sigmoid(),
    "gelu": lambda x, _: F.gelu(x),
    "pow": lambda x, y: x.abs() ** y.sigmoid(),
    "remainder": torch.remainder,
    "atan2": torch.atan2,
    "add": torch.add,
    "where": lambda x, y: torch.where(x > y, x, 0),
}
ALONG_A_DIMENSION = {
    "sum": torch.sum,
    "amax": torch.amax,
    "var": torch.var,
    "argmax": torch.argmax,
    "logsumexp": torch.logsumexp,
    "softmax": torch.softmax,
    "cumsum": torch.cumsum,
    "norm": lambda x, dim: torch.linalg.vector_norm(x, dim=dim),
}
MOVEMENTS = {
    "flip": lambda x, dim: x.flip(dim),
    "roll": lambda x, dim: x.roll(1, dim),
    "cat": lambda x, dim: torch.cat([x, x], dim),
    "stack": lambda x, dim: torch.stack([x, -x], dim + 1),
    "transpose": lambda x, dim: x.transpose(dim, dim - 1).clone(memory_format=torch.contiguous_format),
    "pad": lambda x, _: F.pad(x, (1, 2, 1, 0)),
    "repeat_interleave": lambda x, dim: x.repeat_interleave(2, dim),
    "index_select": lambda x, dim: x.index_select(dim, torch.arange(x.shape[dim]) * 7 % x.shape[dim]),
}
ON_IMAGES = {
    "max_pool2d": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 5, 1, 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 7),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "group_norm": lambda x: F.group_norm(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "unfold": lambda x: F.unfold(x, 3, stride=2),
    "reflect": lambda x: F.pad(x, (2, 2, 2, 2), "reflect"),
}


def _in_turn(table, number):
    return list(table.items())[number % len(table)]


def pointwise(draw, number):
    (name, function), shape, scale = _in_turn(POINTWISE, number), _shape(draw), draw.choice([1, 1e-20, 100, 1e9])
    (x, first), (y, second) = _laid_out(draw, shape), _laid_out(draw, shape)
    return Case(f"{name} of {_spelt(shape)}, {first} and {second}, near {scale:g}", function, (x.mul_(scale), y))


def _along_a_dimension(table, draw, number):
    (name, function), shape = _in_turn(table, number), _shape(draw)
    (x, layout), dim = _laid_out(draw, shape), draw.randrange(len(shape))
    return Case(f"{name} along {dim} of {_spelt(shape)}, {layout}", lambda x: function(x, dim), (x,))


def small_example(draw, number):
    (name, function), shape = _in_turn(ALONG_A_DIMENSION, number), _shape(draw)
    dim, example = draw.randrange(len(shape)), [draw.randint(2, 5) for _ in shape]
    description = f"{name} along {dim} of {_spelt(shape)}, compiled for {_spelt(example)}"
    return Case(description, lambda x: function(x, dim), (torch.randn(shape),), (torch.randn(example),))


def image(draw, number):
    (name, function), channels = _in_turn(ON_IMAGES, number), draw.choice([4, 32, 256])
    side = draw.choice([14, 57, 128])
    x = torch.randn(max(ELEMENTS // (channels * side * side), 1), channels, side, side)
    if is_channels_last := draw.random() < 0.4:
        x = x.contiguous(memory_format=torch.channels_last)
    return Case(f"{name} of {_spelt(x.shape)}{', channels-last' * is_channels_last}", function, (x,))


def matmul(draw, _):
    sides = [draw.choice([1, 3, 8, 33, 100, 500]) for _ in range(3)]
    slack = max(min(MULTIPLY_ADDS // math.prod(sides), 2 * ELEMENTS // max(sides) ** 2), 1)
    sides.insert(0, 1)
    sides[draw.choice([0, 0, 1, 2, 3])] *= slack
    batch, rows, depth, columns = sides
    operands, names = [], []
    for shape in ((rows, depth), (depth, columns)):
        is_transposed = draw.random() < 0.4
        operands.append(torch.randn(batch, *shape[::-1]).mT if is_transposed else torch.randn(batch, *shape))
        names.append(_spelt(operands[-1].shape) + " transposed" * is_transposed)
    return Case(" @ ".join(names), torch.bmm, tuple(operands))


def attention(draw, _):
    tokens, width = draw.choice([7, 49, 197, 577, 1500]), draw.choice([8, 26, 32, 64, 128])
    heads, at = max(MULTIPLY_ADDS // 2 // (max(tokens, 100) * tokens * max(width, 32)), 1), torch.arange(tokens)
    query, key, value = torch.randn(3, 1, heads, tokens, width)
    kind = draw.choice(["plain", "peaked", "ALiBi", "a mask of -100"])
    biases = {"ALiBi": -(at[:, None] - at).abs() / 2, "a mask of -100": (at[:, None] % 2 != at % 2) * -100.0}
    args = query * (25 if kind == "peaked" else 1), key, value, biases.get(kind)
    return Case(f"{_spelt(query.shape)}, {kind}", F.scaled_dot_product_attention, args)


def _convolution(draw, transposed):
    dims, groups = draw.choice([1, 2, 2, 2, 2, 3]), draw.choice([1, 1, 1, 8, 32])
    choices = {1: [1, 3, 16, 64, 200], 8: [4, 8, 24], 32: [1, 1, 4]}[groups]
    depth, filters = draw.choice(choices), draw.choice(choices)
    length = draw.choice([1, 3, 3, 3] if dims == 3 else [1, 2, 3, 3, 3, 4, 7])
    stride = min(draw.choice([1, 2, 2] if transposed else [1, 1, 2]), max(length, 2))
    per_pixel = groups * depth * filters * length**dims
    pixels = min(MULTIPLY_ADDS // per_pixel, ELEMENTS // 2 // (groups * max(depth, filters)))
    batch = draw.choice([1, 4])
    side = max(round((pixels / batch) ** (1 / dims)), length)
    x = torch.randn(batch, groups * depth, *[side] * dims)
    weight = torch.randn(*((groups * depth, filters) if transposed else (groups * filters, depth)), *[length] * dims)
    settings = [stride] * dims, [(length - 1) // 2] * dims, [1] * dims, transposed, [0] * dims, groups
    description = f"{_spelt(x.shape, weight.shape)}, stride {stride}, {groups} groups" + ", transposed" * transposed
    return description, x, weight, settings


def convolution(draw, _, transposed=False):
    description, x, weight, settings = _convolution(draw, transposed)
    return Case(description, lambda x, weight: torch.ops.aten.convolution(x, weight, None, *settings), (x, weight))


def convolution_gradients(draw, number):
    description, x, weight, settings = _convolution(draw, transposed=number % 4 == 3)
    upstream = torch.randn_like(torch.ops.aten.convolution(x, weight, None, *settings))

    def backward(*args):
        return torch.ops.aten.convolution_backward(*args, None, *settings, [True, True, False])[:2]

    return Case(description, backward, (upstream, x, weight))


def _fixed(function, *shapes, scale=1, example=None):
    first, *others = map(torch.randn, shapes)
    return Case(_spelt(*shapes), function, (first * scale, *others), example and (torch.randn(example),))


FAMILIES = {
    "pointwise": pointwise,
    "reduction": partial(_along_a_dimension, ALONG_A_DIMENSION),
    "movement": partial(_along_a_dimension, MOVEMENTS),
    "small-example": small_example,
    "image": image,
    "matmul": matmul,
    "attention": attention,
    "convolution": convolution,
    "transposed": partial(convolution, transposed=True),
    "gradients": convolution_gradients,
}
KNOWN_CLIFFS = {
    "fold": partial(_fixed, lambda x: F.fold(x, (224, 224), 16, stride=16), (2, 768, 196)),
    "fmod": partial(_fixed, torch.fmod, (500000,), (500000,), scale=1e9),
    "tiny-tanh": partial(_fixed, torch.tanh, (1000000,), scale=1e-20),
    "three-filters": partial(_fixed, F.conv2d, (1, 3, 512, 512), (3, 3, 1, 1)),
    "narrow-groups": partial(_fixed, partial(F.conv2d, padding=1, groups=32), (1, 128, 56, 56), (128, 4, 3, 3)),
    "large-filter": partial(_fixed, partial(F.conv2d, padding=15), (1, 1, 256, 256), (1, 1, 31, 31)),
    "mean-small-example": partial(_fixed, lambda x: x.mean((2, 3)), (8, 32, 100, 100), example=(4, 4, 4, 4)),
    "sum-small-example": partial(_fixed, lambda x: x.sum(1), (1000, 2000), example=(2, 2)),
    "sum-full-example": partial(_fixed, lambda x: x.sum(1), (1000, 2000), example=(1000, 2000)),
}


def drawn(family, number):
    return FAMILIES[family](random.Random(f"{family} {number}"), number)


CASES = {f"cliff/{name}": make for name, make in KNOWN_CLIFFS.items()} | {
    f"{family}/{number}": partial(drawn, family, number) for family in FAMILIES for number in range(DRAWS_PER_FAMILY)
}
