"""Every tile of every micro-kernel that Arm takes, in whole products on an emulated CPU."""

import re

import arm
import pytest
import torch
from helpers import traced
from quantised_checks import ERRORS, relative_error

from fusewright import pipeline
from fusewright.cpu.gemm.microkernels import MICRO_KERNELS, Tile
from fusewright.llvm.target import named_targets
from fusewright.lowering.rules import contractions

pytestmark = pytest.mark.skipif(not arm.is_emulated(named_targets()["neon"]), reason="it needs QEMU's Arm CPUs")

TARGET_OF_ROW = {
    "neon-float32": "neon",
    "neon-float64": "neon",
    "neon-bfloat16": "neon-i8mm",
    "neon-i8mm-uint8": "neon-i8mm",
    "neon-i8mm-int8": "neon-i8mm",
    "portable-uint8": "neon",
    "portable-int8": "neon",
}
ROWS, DEPTH = 29, 203  # Both leave some over.
needs_unsigned_int_mm = pytest.mark.skipif(torch.__version__ < (2, 13), reason="its _int_mm takes only int8")


def products(row, multiply, make, frozen=False):
    """The operands and the result of a product for each tile. `make` takes the shapes of the two operands."""
    kernel = next(each for each in MICRO_KERNELS if each.name == row)
    for number, tile in enumerate(Tile(kernel, *shape) for shape in kernel.tiles):
        a, b = make((ROWS, DEPTH), (DEPTH, 2 * tile.nr + 3 if number == 0 else tile.nr))
        graph = traced(lambda a, b: (multiply(a, b),), a, b)
        compilation = pipeline.compile_graph(graph, named_targets()[TARGET_OF_ROW[row]], [1] if frozen else None)
        schedule = f"schedule: {row}, MR {tile.mr}\\D+NR {tile.nr}\\b"
        assert not compilation.fallbacks and any(re.search(schedule, each.text) for each in compilation.kernels)
        yield a, b, *arm.load(compilation)([a, b])


def test_no_row_for_arm_is_left_out():
    assert {each.name for each in MICRO_KERNELS if "neon" in each.features} <= set(TARGET_OF_ROW)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ["float32", "float64"])
def test_floats_with_special_values(name, frozen):
    def make(*shapes):
        a, b = (torch.randn(each, dtype=getattr(torch, name)) for each in shapes)
        a[3, 7], a[11, 0], a[-1, -1], b[100, -1] = torch.nan, torch.inf, -torch.inf, torch.inf
        return a, b

    for a, b, result in products(f"neon-{name}", torch.mm, make, frozen):
        exact, tolerance = (a.double()[..., None] * b.double()).sum(1), DEPTH * torch.finfo(a.dtype).eps
        torch.testing.assert_close(result.double(), exact, atol=tolerance, rtol=tolerance, equal_nan=True)


def test_bfloat16(monkeypatch):
    monkeypatch.setattr(contractions, "_bfloat16_instructions", lambda: ["bf16"])

    def make(*shapes):
        return [torch.randn(each).bfloat16() for each in shapes]

    for a, b, result in products("neon-bfloat16", torch.mm, make):
        assert relative_error(result, a.double() @ b.double()) < ERRORS["bfloat16"][1]


@pytest.mark.parametrize("name", [pytest.param("uint8", marks=needs_unsigned_int_mm), "int8"])
@pytest.mark.parametrize("family", ["neon-i8mm", "portable"])
def test_bytes_are_exact_up_to_their_limits(family, name):
    def make(*shapes):
        a, b = (torch.randint(256, each, dtype=torch.uint8) for each in shapes)
        limits = torch.tensor([127, 128, 255], dtype=torch.uint8)
        a[:3], b[:, :3] = limits[:, None], limits
        return a.view(getattr(torch, name)), b.view(torch.int8)

    for a, b, result in products(f"{family}-{name}", torch._int_mm, make):
        assert torch.equal(result.long(), a.long() @ b.long())


def test_attention():
    def attend(*operands):
        return (torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=True),)

    operands = [torch.randn(1, 2, 71, 22) for _ in range(3)]
    compilation = pipeline.compile_graph(traced(attend, *operands), named_targets()["neon"], None)
    assert not compilation.fallbacks
    torch.testing.assert_close(arm.load(compilation)(operands), attend(*operands))
