"""`interpolate` picks eager's pixels and weights."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from frontend_checks import compiled
from helpers import traced
from torch.testing import assert_close

import fusewright
from fusewright.capture.passes.resizing import MODES, resizing_decompositions

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
FACTORS = (1, 1.001, 1.2, 1.7, 2, 2.003, 2.1, 3, 0.3, 1 / 3, 0.5, 0.7)
LAYOUTS = (
    lambda x: x,
    lambda x: x.mT.contiguous().mT,
    lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    lambda x: x.repeat_interleave(2, -1).movedim(1, -1).contiguous().movedim(-1, 1)[..., ::2],
)


def image(*shape, dtype=torch.float32, channels_last=False):
    x = torch.randint(256, shape, dtype=dtype) if dtype == torch.uint8 else torch.randn(shape).to(dtype)
    return LAYOUTS[2 * channels_last](x)


def check(got, want, *, is_exact=False):
    assert_close(got, want, **{"rtol": 0, "atol": 0} if is_exact else {})
    assert all(size == 1 or a == b for size, a, b in zip(got.shape, got.stride(), want.stride(), strict=True))


@pytest.mark.parametrize("name", MODES)
def test_the_arithmetic_is_eagers_over_a_sweep(name):
    """The rewrites run in eager here, which allows for many more cases than compiling would."""
    draw, rank, is_nearest = random.Random(name), int(name[-2]), "nearest" in name
    forward, backward = (getattr(torch.ops.aten, name + ending).default for ending in ("", "_backward"))
    rewrites = resizing_decompositions()
    for _ in range(100):
        before = [draw.randint(1, draw.choice([4, 30, 300])), *(draw.randint(1, 4) for _ in range(rank - 1))]
        draw.shuffle(before)
        if draw.random() < 0.5:
            factors = [draw.choice([each for each in FACTORS if each * size >= 1]) for size in before]
            after = [int(size * factor) for size, factor in zip(before, factors, strict=True)]
        else:
            factors = [None] * rank
            after = [draw.choice([1, size, 2 * size, draw.randint(1, 3 * size)]) for size in before]
        options = factors if is_nearest else [draw.random() < 0.3, *factors]
        dtype = draw.choice([*FLOATS, torch.uint8 if is_nearest else torch.float32])
        x = draw.choice(LAYOUTS)(image(draw.choice([1, 2]), draw.choice([1, 3, 4]), *before, dtype=dtype))
        want = forward(x, after, *options)
        check(rewrites[forward](x, after, *options), want, is_exact=is_nearest)
        if dtype.is_floating_point:
            arguments = torch.randn_like(want), after, x.shape, *options
            check(rewrites[backward](*arguments), backward(*arguments))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", [name for name, mode in MODES.items() if mode in ("linear", "cubic")])
def test_centres_are_rounded_as_in_each_kernel_along_each_axis(name, channels_last):
    """Far along an axis, a centre that is rounded once more or less moves a weight by more than the tolerance."""
    rank, rewrites = int(name[-2]), resizing_decompositions()
    forward, backward = (getattr(torch.ops.aten, name + ending).default for ending in ("", "_backward"))
    for dim, channels in itertools.product(range(rank), (1, 4)):
        before, after = ([length if each == dim else 2 for each in range(rank)] for length in (1000, 2591))
        x = image(1, channels, *before, channels_last=channels_last)
        check(rewrites[forward](x, after, False), forward(x, after, False))
        arguments = image(1, channels, *after, channels_last=channels_last), after, x.shape, False
        check(rewrites[backward](*arguments), backward(*arguments))


CASES = [
    ((1, 1, 1, 4), {"scale_factor": 1.2}),
    ((1, 2, 3, 150), {"scale_factor": (1.2, 2.003)}),
    ((2, 3, 5, 19), {"scale_factor": (2, 4)}),
    ((2, 4, 5, 6), {"size": (40, 6), "mode": "nearest-exact"}),
    ((1, 2, 26), {"size": 22, "mode": "nearest-exact"}),
    ((1, 4, 2, 3, 4), {"scale_factor": 2.1}),
    ((1, 2, 4), {"scale_factor": 1.2, "mode": "linear"}),
    ((1, 2, 3, 700), {"scale_factor": (1.2, 1.7), "mode": "bilinear"}),
    ((1, 4, 4, 4), {"scale_factor": 1.2, "mode": "bicubic"}),
    ((1, 2, 2, 3, 7), {"size": (1, 3, 9), "mode": "trilinear", "align_corners": True}),
    ((1, 2, 5, 7), {"scale_factor": 1.7, "mode": "bilinear", "recompute_scale_factor": True}),
    ((1, 2, 5, 7), {"scale_factor": 0.7, "mode": "area"}),
    ((1, 2, 5, 7), {"scale_factor": 0.7, "mode": "bicubic", "antialias": True}),
]


def check_with_gradients(fast, resize, x):
    got, want = fast(x.requires_grad_()), resize(x)
    check(got, want)
    grad = torch.randn_like(want)
    assert_close(*(torch.autograd.grad(each, x, grad) for each in (got, want)))


@pytest.mark.parametrize(("shape", "options"), CASES, ids=str)
def test_forward_and_backward(shape, options):
    def resize(x):
        return F.interpolate(x, **options)

    check_with_gradients(compiled(resize, fullgraph=True), resize, image(*shape, channels_last=shape[1] == 4))


@pytest.mark.parametrize("options", [{}, {"mode": "bilinear"}, {"mode": "bicubic", "antialias": True}], ids=str)
def test_one_graph_serves_sizes_for_which_eager_takes_other_paths(options):
    def resize(x):
        return F.interpolate(x, scale_factor=(1.2, 2.1), **options)

    fast = compiled(resize, fullgraph=True, dynamic=True)
    for number, sides in enumerate([(9, 13), (4, 3), (3, 90)]):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            check_with_gradients(fast, resize, image(1, 2, *sides))


def in_every_mode(x):
    modes = "nearest", "nearest-exact", "bilinear", "bicubic"
    return [F.interpolate(x, scale_factor=(0.7, 1.2), mode=mode) for mode in modes]


@pytest.mark.parametrize("channels_last", [False, True])
def test_bytes_are_exact(channels_last):
    x = image(1, 3, 20, 31, dtype=torch.uint8, channels_last=channels_last)
    with torch.inference_mode(channels_last):
        for got, want in zip(compiled(in_every_mode)(x), in_every_mode(x), strict=True):
            check(got, want, is_exact=True)


def test_one_image_of_bytes_from_a_decoder_has_eagers_layout():
    def resize(x):
        x = x.permute(2, 0, 1)[None]
        return [each // 2 for each in (*in_every_mode(x), F.interpolate(x, (7, 9), mode="bilinear", antialias=True))]

    x = image(20, 31, 3, dtype=torch.uint8)
    for got, want in zip(compiled(resize)(x), resize(x), strict=True):
        check(got, want, is_exact=True)


def test_floats_are_generated_and_fused():
    report = fusewright.explain(lambda x: F.interpolate(x, size=(9, 30), mode="bilinear").relu(), image(2, 8, 5, 7))
    assert not report.fallbacks
    assert {"aten._unsafe_index.Tensor", "aten.relu.default"} <= {*report.kernels[-1].ops}


def test_what_eager_refuses_is_refused():
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        compiled(lambda x: F.interpolate(x, scale_factor=2))(torch.ones(1, 1, 2, 2, dtype=torch.int64))
    shrink = compiled(lambda x: F.interpolate(x, scale_factor=0.2), dynamic=True)
    assert shrink(image(1, 2, 10)).shape == (1, 2, 2)
    with pytest.raises(RuntimeError, match="should be greater than 0"):
        shrink(image(1, 2, 4))


def test_other_backends_trace_as_they_did():
    op = torch.ops.aten.upsample_nearest2d.vec
    before = dict(op.py_kernels)
    compiled(lambda x: F.interpolate(x, scale_factor=2))(image(1, 1, 2, 2))
    assert op.py_kernels == before != {}


@pytest.mark.parametrize(("height", "channels_last", "reads"), [(80, False, 4 + 4), (20, False, 16), (80, True, 16)])
def test_rows_of_a_growing_planar_image_are_blended_once(height, channels_last, reads):
    def resize(x):
        return F.interpolate(x, (height, 70), mode="bicubic")

    x, op = image(2, 5, 40, 33, channels_last=channels_last), torch.ops.aten.upsample_bicubic2d.default
    check(compiled(resize)(x), resize(x))
    graph = traced(lambda x: (resizing_decompositions()[op](x, (height, 70), False),), x).graph
    assert len(graph.find_nodes(op="call_function", target=torch.ops.aten._unsafe_index.Tensor)) == reads
