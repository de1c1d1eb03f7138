"""The table of micro-kernels, and the schedule that is chosen from it."""

from dataclasses import replace

import pytest
import torch
from support import compilation_of

from fusewright import loader
from fusewright.cpu.gemm import microkernels
from fusewright.llvm.target import host_target, named_targets


@pytest.mark.parametrize("name", named_targets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_tile_fits_the_registers(name, dtype):
    target = named_targets()[name]
    kernel = microkernels.tile_for(target, dtype, 1000).kernel
    assert all(mr <= 8 and (mr + 1) * vectors + 1 <= target.registers for mr, vectors in kernel.tiles)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_new_row_is_all_that_a_micro_kernel_takes(monkeypatch, is_frozen):
    usual = microkernels.tile_for(host_target(), torch.float32, 1000).kernel
    unfused = replace(usual, name="unfused", tiles=((5, 2),), multiply_add=lambda _, a, b, c: a * b + c)
    monkeypatch.setattr(microkernels, "MICRO_KERNELS", [unfused, *microkernels.MICRO_KERNELS])
    a, b = torch.randn(53, 70), torch.randn(70, 90)
    compilation = compilation_of(lambda a, b: (a @ b,), a, b, frozen=[1] if is_frozen else None)
    (kernel,) = compilation.kernels
    assert "schedule: unfused, MR 5" in kernel.text and "llvm.fma" not in kernel.text
    torch.testing.assert_close(loader.load(compilation, trusts_layouts=True)([a, b]), [a @ b])
