"""Reads the assembly of every target, whether or not this machine can run it."""

import re

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.llvm.assemble import assembly
from fusewright.llvm.target import named_targets

FULL_WIDTH_FMA = {"avx2": r"vfmadd\w+ps\s.*%ymm", "avx512": r"vfmadd\w+ps\s.*%zmm", "neon": r"fmla\s+v\d+\.4s"}
VECTOR_ON_THE_STACK = r"%[xyz]mm.*\(%rsp|\(%rsp.*%[xyz]mm|\b[qd]\d+,.*\[sp"
# Name: the program, its operands' shapes, and the fewest multiply-adds of a full tile with 16 and 32 registers.
PROGRAMS = {
    "panels": (F.linear, [(96, 256), (128, 256)], {16: 12, 32: 24}),
    "dot products": (F.linear, [(12, 256), (128, 256)], {16: 12, 32: 16}),
    "convolution": (F.conv2d, [(1, 32, 14, 14), (64, 32, 3, 3)], {16: 12, 32: 24}),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 128, 64)] * 3, {16: 12, 32: 24}),
}


def innermost_loops(text):
    """Blocks that branch back to their own label."""
    for label, body in re.findall(r"^(\.LBB\w+):[^\n]*\n(.*?)(?=^\.LBB|\Z)", text, re.M | re.S):
        if back_edge := re.search(rf"^\s+[jb][\w.]*\s+{re.escape(label)}$", body, re.M):
            yield body[: back_edge.end()]


@pytest.mark.parametrize("name", FULL_WIDTH_FMA)
@pytest.mark.parametrize("program", PROGRAMS)
def test_full_width_fma_without_spills(name, program):
    fn, shapes, tile = PROGRAMS[program]
    target = named_targets()[name]
    report = fusewright.explain(lambda *args: fn(*args), *map(torch.randn, shapes), target=name)
    loops = [loop for kernel in report.kernels for loop in innermost_loops(assembly(kernel.source, target))]
    # The softmax's exp and Winograd's transforms have multiply-adds too, but a micro-kernel has no other arithmetic.
    tiles = [
        loop
        for loop in loops
        if len(re.findall(FULL_WIDTH_FMA[name], loop)) >= tile[target.registers]
        and not re.search(r"vsubps|vmaxps|fsub", loop)
    ]
    assert len(tiles) >= (2 if program == "attention" else 1)
    for loop in tiles:
        assert not re.search(VECTOR_ON_THE_STACK, loop), loop
