"""The table of micro-kernels, and the schedule that is chosen from it."""

from dataclasses import replace

import pytest
import torch
from contraction_checks import RUNNABLE_TARGETS, check
from helpers import compilation_of
from random_programs.guards import guarded

import fusewright
from fusewright import loader
from fusewright.cpu.gemm import microkernels
from fusewright.ir.formats import FLOAT32, FORMATS
from fusewright.llvm.target import host_target, named_targets


@pytest.mark.parametrize("name", named_targets())
@pytest.mark.parametrize("dtype", FORMATS)
def test_every_tile_fits_the_registers(name, dtype):
    target = named_targets()[name]
    kernel = microkernels.tile_for(target, FORMATS[dtype], 1000).kernel
    assert all(mr <= 8 and (mr + 1) * vectors + 1 <= target.registers for mr, vectors in kernel.tiles)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_new_row_is_all_that_a_micro_kernel_takes(monkeypatch, is_frozen):
    usual = microkernels.tile_for(host_target(), FLOAT32, 1000).kernel
    unfused = replace(usual, name="unfused", tiles=((5, 2),), multiply_add=lambda _, a, b, c: a * b + c)
    monkeypatch.setattr(microkernels, "MICRO_KERNELS", [unfused, *microkernels.MICRO_KERNELS])
    a, b = torch.randn(53, 70), torch.randn(70, 90)
    compilation = compilation_of(lambda a, b: (a @ b,), a, b, frozen=[1] if is_frozen else None)
    (kernel,) = compilation.kernels
    assert "schedule: unfused, MR 5" in kernel.text and "llvm.fma" not in kernel.text
    torch.testing.assert_close(loader.load(compilation, trusts_layouts=True)([a, b]), [a @ b])


def test_attention_takes_a_new_row_too(monkeypatch):
    usual = microkernels.tile_for(host_target(), FLOAT32, 1000).kernel
    monkeypatch.setattr(microkernels, "MICRO_KERNELS", [replace(usual, tiles=((5, 2),))])
    attend, operands = torch.nn.functional.scaled_dot_product_attention, [*torch.randn(3, 1, 2, 131, 24)]
    operands = [each.clone() for each in operands]
    compilation = compilation_of(lambda *operands: (attend(*operands),), *operands)
    assert not compilation.fallbacks
    torch.testing.assert_close(loader.load(compilation, trusts_layouts=True)(operands), [attend(*operands)])


@pytest.mark.parametrize("tile", [(9, 2), (4, 3)])
def test_a_tile_that_the_emitters_cannot_follow_is_refused(tile):
    with pytest.raises(ValueError, match="at most 8 rows by a power of two"):
        replace(microkernels.MICRO_KERNELS[0], tiles=(tile,))


def test_tiles_out_of_order_and_a_format_with_no_row_are_named():
    with pytest.raises(ValueError, match="widest first"):
        replace(microkernels.MICRO_KERNELS[0], tiles=((8, 1), (6, 4)))
    with pytest.raises(LookupError, match="no row for int2 on"):
        microkernels.tile_for(host_target(), replace(FLOAT32, name="int2"), 10)


@pytest.mark.parametrize("target", [each for each in RUNNABLE_TARGETS if named_targets()[each].vector_bits > 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_few_columns_take_narrow_vectors(target, dtype, monkeypatch):
    def products(a, b, c):
        return a @ b, a[:, :3, :3] @ b[:, :3], a.mT @ a[..., :2], a @ c.mT, (a[:, :2] @ b).relu()

    monkeypatch.setenv("FUSEWRIGHT_TARGET", target)
    args = [torch.randn(shape, dtype=dtype) for shape in ((5, 37, 21), (5, 21, 2), (5, 3, 21))]
    assert any("schedule: narrow128" in each.source for each in fusewright.explain(products, *args).kernels)
    with guarded():
        check(products, *args)
