"""Picks a target's integer micro-kernel, and tries one that has never run on a single group."""

import functools

import torch

from fusewright.cpu.first_use import Trial, is_trusted, sample_numbers
from fusewright.cpu.quantised.group import Group
from fusewright.cpu.quantised.microkernels import INTEGER_KERNELS, PORTABLE, IntegerKernel
from fusewright.cpu.quantised.rounding import round_row
from fusewright.ir.routines.quantised import GROUP, PANEL, RECORD_WORDS, WEIGHT_FORMATS, WeightFormat
from fusewright.llvm.ssa import F32, I32, Value
from fusewright.llvm.target import Target

# Any codes this close to the zero point keep a quarter within its norm.
_LARGEST_CODE = 45


@functools.cache
def integer_kernel(target: Target) -> IntegerKernel:
    suited = (each for each in INTEGER_KERNELS if each.runs_on(target))
    return next((each for each in suited if each.has_run or is_trusted(each.name, target, trials(each))), PORTABLE)


def trials(kernel: IntegerKernel) -> list[Trial]:
    return [
        Trial(
            functools.partial(_multiply_panel, kernel, weights, rows),
            functools.partial(_multiply_panel, PORTABLE, weights, rows),
            functools.partial(_operands, weights, rows),
        )
        for weights in WEIGHT_FORMATS.values()
        for rows in (1, kernel.mr)
    ]


def _multiply_panel(
    kernel: IntegerKernel, weights: WeightFormat, rows: int, floats: Value, codes: Value, sums: Value
) -> None:
    builder = floats.builder
    lanes = builder.target.lanes(32)
    records = builder.stack(F32, rows * RECORD_WORDS)
    round_row(floats, records, rows * GROUP)
    starts = [records.advance(F32, row * RECORD_WORDS) for row in range(rows)]
    width = min(kernel.vectors * lanes, PANEL)
    kernel.enter(builder)
    with builder.loop(0, PANEL, width) as first:
        columns = [first + at for at in range(0, width, lanes)]
        group = Group(builder, weights, starts, [codes.advance(I32, at) for at in columns])
        for row, vectors in enumerate(kernel.multiply(group)):
            for column, vector in zip(columns, vectors, strict=True):
                builder.store(vector, sums.advance(I32, column + row * PANEL))
    kernel.leave(builder)


def _operands(weights: WeightFormat, rows: int) -> list[torch.Tensor]:
    reach = _LARGEST_CODE if weights.bits == 8 else 128
    codes = sample_numbers(128 - reach, 128 + reach, PANEL * GROUP * weights.bits // 8, seed=0)
    return [sample_numbers(-1000, 1000, rows * GROUP, seed=1).float(), codes.to(torch.uint8)]
