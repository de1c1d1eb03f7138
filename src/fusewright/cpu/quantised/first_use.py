"""Picks a target's integer micro-kernel. A row that has never run must first agree with the portable one."""

import ctypes
import functools
import warnings

import torch

from fusewright.cpu.quantised.group import LINE_BYTES, Group
from fusewright.cpu.quantised.microkernels import INTEGER_KERNELS, PORTABLE, IntegerKernel
from fusewright.cpu.quantised.rounding import round_row
from fusewright.ir.quantised import GROUP, PANEL, RECORD_WORDS, WEIGHT_FORMATS, WeightFormat
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import Builder, Function, module_text
from fusewright.llvm.link import Library
from fusewright.llvm.ssa import F32, I8, I32, PTR
from fusewright.llvm.target import Target
from fusewright.support import torch_private

# Any codes this close to the zero point keep a quarter within its norm.
_LARGEST_CODE = 45


@functools.cache
def integer_kernel(target: Target) -> IntegerKernel:
    for kernel in (each for each in INTEGER_KERNELS if each.runs_on(target)):
        if kernel.has_run or not target.runs_here or agrees_with_portable(kernel, target):
            return kernel
        warnings.warn(f"the {kernel.name} micro-kernel gives wrong sums here, so a slower one is used", stacklevel=1)
    return PORTABLE


def sample_function(name: str, kernel: IntegerKernel, weights: WeightFormat, rows: int, target: Target) -> Function:
    """`name(floats, codes, sums)` rounds so many rows of one group, and multiplies them by one panel."""
    builder = Builder(target, name, [PTR] * 3, None)
    (floats, codes, sums), lanes = builder.parameters, target.lanes(32)
    records = builder.stack(F32, rows * RECORD_WORDS)
    round_row(floats, records, rows * GROUP)
    starts, width = (
        [records.advance(F32, row * RECORD_WORDS) for row in range(rows)],
        min(kernel.vectors * lanes, PANEL),
    )
    with builder.loop(0, PANEL, width) as first:
        columns = [first + at for at in range(0, width, lanes)]
        group = Group(builder, weights, starts, [codes.advance(I8, at * (LINE_BYTES // PANEL)) for at in columns])
        for row, vectors in enumerate(kernel.multiply(group)):
            for column, vector in zip(columns, vectors, strict=True):
                builder.store(vector, sums.advance(I32, column + row * PANEL))
    return builder.finish()


def sample_operands(weights: WeightFormat, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    low, high = (
        (weights.zero_point - _LARGEST_CODE, weights.zero_point + _LARGEST_CODE) if weights.bits == 8 else (0, 256)
    )
    codes = torch.randint(low, high, weights.code_sizes(PANEL, 1), generator=generator, dtype=torch.uint8, device="cpu")
    return torch.randn(rows, GROUP, generator=generator, dtype=torch.float32, device="cpu"), codes


def agrees_with_portable(kernel: IntegerKernel, target: Target) -> bool:
    cases = [(weights, rows) for weights in WEIGHT_FORMATS.values() for rows in (1, kernel.mr)]
    pairs = [
        [sample_function(f"sample{number}_{at}", each, *case, target) for at, each in enumerate((kernel, PORTABLE))]
        for number, case in enumerate(cases)
    ]
    functions = [each for pair in pairs for each in pair]
    library = Library([object_code(module_text(functions), target)], [each.name for each in functions])

    def sums_of(function: Function, weights: WeightFormat, rows: int) -> list[list[int]]:
        tensors = *sample_operands(weights, rows), torch.zeros(rows, PANEL, dtype=torch.int32, device="cpu")
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library[function.name])(*(each.data_ptr() for each in tensors))
        return tensors[-1].tolist()

    with torch_private.disable_current_modes():
        return all(
            sums_of(own, *case) == sums_of(plain, *case) for (own, plain), case in zip(pairs, cases, strict=True)
        )
