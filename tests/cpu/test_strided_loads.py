"""Loads whose lanes are not adjacent: they avoid gathers where they can, and touch nothing beyond their operand."""

import random

import pytest
import torch
import torch.nn.functional as F
from contraction_checks import RUNNABLE_TARGETS
from helpers import compilation_of, traced
from random_programs.guards import guarded

import fusewright
from fusewright import loader, pipeline
from fusewright.llvm.target import named_targets


def source_of(compilation):
    return "".join(kernel.text for kernel in compilation.kernels)


def check_between_guard_pages(fn, x, target):
    compilation = pipeline.compile_graph(traced(fn, x), named_targets()[target])
    with guarded():
        torch.testing.assert_close(tuple(loader.load(compilation, trusts_layouts=True)([x])), fn(x), rtol=0, atol=0)
    return source_of(compilation)


def copy_of_steps(step):
    return lambda x: (x[::step].clone(),)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_stepped_rows_that_end_with_their_memory(dtype, target):
    draw = random.Random(f"{dtype} {target}")
    for step in (2, 2, 2, 3, 7):
        length = draw.randint(2, 150)
        x = torch.randint(2 if dtype == torch.bool else 100, ((length - 1) * step + 1,)).to(dtype)
        source = check_between_guard_pages(copy_of_steps(step), x, target)
        assert step != 2 or "masked.gather" not in source


def test_a_tail_of_any_length_takes_every_other_element():
    def fn(x):
        return x[::2] * 2

    with guarded():
        program = fusewright.compile(fn, torch.randn(99), dynamic_shapes=({0: torch.export.Dim.AUTO},))
        for length in range(3, 140):
            assert torch.equal(program(x := torch.randn(length)), fn(x))


def test_whole_vectors_at_a_known_stride_are_not_gathered():
    assert "masked.gather" not in source_of(compilation_of(lambda x: (x[:, 0] * x[:, 2],), torch.randn(1024, 5)))


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize(
    ("shape", "margins", "mode"),
    [
        ((2, 33, 9, 37), (1, 1, 1, 1), "constant"),
        ((1, 130, 40, 70), (3, 0, 0, 2), "constant"),
        ((1, 40, 5, 50), (2, 1, 1, 1), "replicate"),
        ((2, 32, 6, 45), (3, 3, 2, 0), "reflect"),
        ((3, 64, 200), (0, 5), "constant"),
    ],
)
def test_an_image_that_gets_a_border_is_transposed_in_tiles(shape, margins, mode, target):
    def fn(x):
        return (F.pad(x, margins, mode).movedim(1, -1).contiguous(),)

    assert "= transpose(" in check_between_guard_pages(fn, torch.randn(shape), target)


@pytest.mark.parametrize("mode", ["replicate", "reflect"])
@pytest.mark.parametrize("shape", [(9, 300), (9, 20, 50), (2, 7, 8, 70)], ids=str)
def test_the_inside_of_a_padded_image_is_a_plain_copy(shape, mode):
    def fn(x):
        return (F.pad(x, (2, 3) * (x.dim() - 1), mode),)

    assert "masked.gather" not in check_between_guard_pages(fn, torch.randn(shape), "host")


@pytest.mark.parametrize("margins", [(30, 0), (1, 1)])
def test_a_transposed_sequence_that_gets_a_border_is_tiled(margins):
    def fn(x):
        return (F.pad(x.mT, margins).contiguous(),)

    assert "= transpose(" in check_between_guard_pages(fn, torch.randn(2, 250, 300), "host")


@pytest.mark.skipif("avx512" not in RUNNABLE_TARGETS, reason="it needs AVX-512")
@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float16, torch.float32, torch.float64], ids=str)
def test_a_transposing_add_in_one_pass(dtype):
    draw = random.Random(str(dtype))
    rows, columns = draw.randint(17, 50), draw.choice([33, 530])

    def fn(x):
        return (x.view(rows, columns) + x.view(columns, rows).T,)

    x = torch.randint(0, 2 if dtype == torch.bool else 100, (rows * columns,)).to(dtype)
    assert "in registers" in check_between_guard_pages(fn, x, "avx512")


WOVEN = {
    "repeated": lambda x: x.repeat_interleave(2),
    "repeated and shifted": lambda x: x.repeat_interleave(4)[3:-2] ^ True,
    "interleaved": lambda x: torch.stack([x[1:], x[:-1]], -1),
    "pairs swapped": lambda x: x[: len(x) // 2 * 2].view(-1, 2).flip(1),
    "a short row broadcast": lambda x: x[: len(x) // 4 * 4].view(-1, 4) * x[-4:],
    "reversed and repeated": lambda x: x.flip(0).repeat_interleave(2)[1:].clone(),
}


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("name", WOVEN)
def test_short_patterns_are_woven_from_plain_loads(name, target):
    draw = random.Random(f"{name} {target}")
    for dtype in (torch.bool, torch.int16, torch.int64):
        x = torch.randint(2 if dtype == torch.bool else 100, (draw.randint(40, 150),)).to(dtype)
        assert "masked.scatter" not in check_between_guard_pages(lambda x: (WOVEN[name](x),), x, target)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize("period", [2, 4])
def test_a_tail_that_is_shorter_than_its_pattern_is_not_gathered(period, target):
    """Every vector divides 64, so these are the tails on each target."""

    def fn(x):
        repeated = x.repeat_interleave(period)
        return tuple(repeated[-64 - tail :] * 2 for tail in (1, 2, 3, 4))

    assert "masked.gather" not in check_between_guard_pages(fn, torch.randn(40), target)


def test_a_woven_tail_of_any_length():
    def fn(x):
        return x.repeat_interleave(2)[1:] * 2, torch.stack([x, -x, x * x, x], -1)

    with guarded():
        program = fusewright.compile(fn, torch.randn(99), dynamic_shapes=({0: torch.export.Dim.AUTO},))
        for length in range(2, 70):
            torch.testing.assert_close(program(x := torch.randn(length)), fn(x), rtol=0, atol=0)
    assert "masked.gather" not in "".join(each.source for each in program.report.kernels)
