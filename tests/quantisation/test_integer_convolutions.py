"""The integer convolution kernels against their operator's eager form, exactly, under guard pages."""

import random
import re

import arm
import pytest
import torch
from helpers import traced
from quantised_checks import RUNNABLE
from random_programs.guards import guarded

from fusewright import loader, pipeline
from fusewright.ir.routines.integer import short_words
from fusewright.llvm.assemble import assembly
from fusewright.llvm.target import named_targets
from fusewright.lowering.integer.operators import integer_convolution
from fusewright.quantisation.filters import quantise_filters

TARGETS = RUNNABLE + [name for name, target in named_targets().items() if arm.is_emulated(target)]
# Channels and filters in a group, groups, and taps.
LAYERS = {
    "dense": (40, 75, 1, (3, 3)),
    "shallow": (3, 24, 1, (3, 5)),
    "one column": (2, 9, 1, (3, 1)),
    "grouped": (6, 4, 8, (3,)),
    "depthwise": (1, 1, 40, (3, 3)),
    "wide depthwise": (1, 1, 64, (5, 4)),
}


def case(channels, filters, groups, taps, *, seed=0, has_offsets=False, short_words=0):
    """A function and its arguments. Many codes and weights are at the ends of their ranges."""
    choose = random.Random(seed).choice
    strides, dilation = ([choose([1, 1, 2, 3]) for _ in taps] for _ in range(2))
    padding = [choose([0, 1, 2]) for _ in taps * 2]
    sizes = [(size - 1) * gap + choose([1, 6, 11]) for size, gap in zip(taps, dilation, strict=True)]
    codes = torch.randint(-90, 346, (2, *sizes, channels * groups)).clamp(0, 255).byte().movedim(-1, 1)
    limit = 128 >> short_words
    weight = torch.randint(-2 * limit, 2 * limit, (filters * groups, channels, *taps)).clamp(-limit, min(limit, 127))
    zero_points = torch.tensor([255.0, 3.0]).view(2, *[1] * (len(taps) + 1))
    offsets = torch.randint(-128, 128, (len(weight),)).float() * (torch.arange(len(weight)) % 80 > 20)

    def convolve(codes, zero_points, weight, offsets):
        settings = strides, padding, dilation, groups, short_words
        return (integer_convolution(codes, zero_points, weight, offsets if has_offsets else None, *settings),)

    return convolve, [codes, zero_points, weight.char(), offsets]


def compiled(target, function, arguments):
    return pipeline.compile_graph(traced(function, *arguments), named_targets()[target], None)


def assert_exact(target, function, arguments):
    compilation = compiled(target, function, arguments)
    assert not compilation.fallbacks
    if arm.is_emulated(compilation.target):
        got = arm.load(compilation)(arguments)
    else:
        with guarded():
            got = loader.load(compilation, trusts_layouts=True)(arguments)
    assert torch.equal(got[0], function(*arguments)[0])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layer", ["dense", "depthwise"])
def test_every_instruction_set_gives_the_exact_sums(target, layer):
    seed = TARGETS.index(target)
    assert_exact(target, *case(*LAYERS[layer], seed=seed, has_offsets=True))
    assert_exact(target, *case(*LAYERS[layer], seed=seed + 100, short_words=2 * (layer == "dense")))


@pytest.mark.parametrize("has_offsets", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_each_kind_of_layer(layer, has_offsets):
    assert_exact("host", *case(*LAYERS[layer], seed=len(layer), has_offsets=has_offsets))


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (3, 8), (6, 8), (8, 4), (24, 1)])
def test_the_filters_that_quantize_makes_never_saturate(channels, groups):
    matrix = torch.rand(groups, 4, channels, 3) + 0.5
    matrix[:, ::2] *= -1
    codes = quantise_filters(matrix, torch.ones(groups * channels + 1), torch.rand(groups, 99, 3 * channels)).codes
    function, arguments = case(channels, 4, groups, (3,), short_words=short_words(channels))
    assert_exact(
        "avx2" if "avx2" in RUNNABLE else "host", function, [arguments[0] | 248, arguments[1], codes, arguments[3]]
    )


@pytest.mark.parametrize("seed", range(16))
def test_random_layers(seed):
    choose = random.Random(seed).choice
    channels, filters, groups = choose(
        [(1, 1, choose([5, 17, 48])), (choose([1, 2, 7, 32]), choose([1, 3, 20]), choose([1, 3, 6]))]
    )
    taps = tuple(choose([1, 2, 3]) for _ in range(choose([1, 2, 3])))
    assert_exact(choose(RUNNABLE), *case(channels, filters, groups, taps, seed=seed, has_offsets=seed % 3 == 0))


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("avx2", "vpmaddubsw"),
        ("avx512-vnni", "vpdpbusd"),
        ("avx-vnni", "vpdpbusd"),
        ("neon-dotprod", "sdot"),
        ("neon-i8mm", "usdot"),
    ],
)
def test_a_tile_uses_its_instruction_and_spills_no_sums(target, instruction):
    compilation = compiled(target, *case(64, 128, 1, (3, 3), seed=2, short_words=2))
    (source,) = (each for each in compilation.kernels if "filters(" in each.loops)
    blocks = re.split(r"^\.LBB\w+:", assembly(source.text, compilation.target), flags=re.MULTILINE)
    loops = [re.split(r"\s(?:j[a-z]+|b\.\w+)\s", each)[0] for each in blocks]
    loops = [each for each in loops if each.count(instruction) >= 8]
    assert loops and not any(re.search(r"mm\d+, -?\d*\(%rsp\)|st[rp]\s+q\d+.*\[sp", each) for each in loops)
