"""A micro-kernel that has never run on real hardware must agree with the portable one before it is used."""

import ctypes
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import Builder, Function, module_text
from fusewright.llvm.link import Library
from fusewright.llvm.ssa import PTR, Value
from fusewright.llvm.target import Target
from fusewright.support import torch_private

# Emits code that takes the addresses of two operands, and of zeros that it may overwrite with sums.
Sample = Callable[[Value, Value, Value], None]
MOST_SUMS = 1024


class Trial(NamedTuple):
    own: Sample
    portable: Sample
    operands: Callable[[], list[torch.Tensor]]


def sample_numbers(low: int, high: int, count: int, seed: int) -> torch.Tensor:
    return torch.randint(low, high, (count,), generator=torch.Generator().manual_seed(seed), device="cpu")


def sample_function(name: str, sample: Sample, target: Target) -> Function:
    builder = Builder(target, name, [PTR] * 3, None)
    sample(*builder.parameters)
    return builder.finish()


def is_trusted(name: str, target: Target, trials: Sequence[Trial]) -> bool:
    """Whether a micro-kernel passes its trials. Code for another machine cannot be tried, nor run here, and passes."""
    if not target.runs_here:
        return True
    samples = [each for trial in trials for each in (trial.own, trial.portable)]
    functions = [sample_function(f"sample{number}", each, target) for number, each in enumerate(samples)]
    library = Library([object_code(module_text(functions), target)], [each.name for each in functions])

    def sums(number: int) -> list[int]:
        tensors = [*trials[number // 2].operands(), torch.zeros(MOST_SUMS, dtype=torch.int32, device="cpu")]
        call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(tensors))(library[functions[number].name])
        call(*(each.data_ptr() for each in tensors))
        return tensors[-1].tolist()

    with torch_private.disable_current_modes():
        agrees = all(sums(number) == sums(number + 1) for number in range(0, len(samples), 2))
    if not agrees:
        warnings.warn(f"the {name} micro-kernel gives wrong sums here, so a slower one is used", stacklevel=1)
    return agrees
