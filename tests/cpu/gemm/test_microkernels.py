"""The table of micro-kernels, and the schedule that is chosen from it."""

from dataclasses import replace

import pytest
import torch
from helpers import compilation_of

from fusewright import loader
from fusewright.cpu.gemm import microkernels
from fusewright.ir.formats import FLOAT32, FORMATS, NumberFormat
from fusewright.llvm.target import host_target, named_targets
from fusewright.lowering.table import RULES, aten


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


def four_bytes(terms):
    return sum((term.to(torch.int32) & 0xFF) * (1 << 8 * at) for at, term in enumerate(terms))


def add_byte_products(_, a, b, total):
    return sum((((a << bits) >> 24) * ((b << bits) >> 24) for bits in (0, 8, 16, 24)), total)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("shape", [(53, 70, 90), (3, 4099, 33)])
def test_a_new_number_format_is_a_row_too(monkeypatch, is_frozen, shape):
    int8 = NumberFormat("int8", torch.int8, torch.int32, k_step=4, pack=four_bytes)
    usual = microkernels.tile_for(host_target(), FLOAT32, 1000).kernel
    row = replace(usual, name="bytes", format=int8, multiply_add=add_byte_products)
    monkeypatch.setattr(microkernels, "MICRO_KERNELS", [row])
    monkeypatch.setitem(FORMATS, torch.int8, int8)
    monkeypatch.setitem(RULES, aten._int_mm.default, RULES[aten.mm.default])
    a, b = (torch.randint(-128, 128, sizes, dtype=torch.int8) for sizes in (shape[:2], shape[1:]))
    compilation = compilation_of(lambda a, b: (torch._int_mm(a, b),), a, b, frozen=[1] if is_frozen else None)
    assert not compilation.fallbacks and any("schedule: bytes" in each.text for each in compilation.kernels)
    assert torch.equal(loader.load(compilation, trusts_layouts=True)([a, b])[0], a.int() @ b.int())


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
    with pytest.raises(LookupError, match="no row for int8 on"):
        microkernels.tile_for(host_target(), replace(FLOAT32, name="int8"), 10)
