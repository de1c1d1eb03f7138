"""Runs the kernel that rounds a weight, which pays for its assembling once a model has many millions of them."""

import functools
import math

import torch
from torch import Tensor

from fusewright.cpu.quantised.weight_rounding import DTYPES, LANES, NAME, Argument, emit_weight_rounding
from fusewright.ir.routines.quantised import GROUP, PANEL, WeightFormat
from fusewright.llvm.builder import module_text
from fusewright.llvm.link import Library
from fusewright.llvm.target import host_target
from fusewright.quantisation.balance import Activations, largest_element
from fusewright.quantisation.reference import QuantisedTensors
from fusewright.quantisation.weights import SMALLEST_SCALE, quantise
from fusewright.runtime import threads
from fusewright.runtime.library import cached_object


@functools.cache
def _library(numbers: WeightFormat, dtype: torch.dtype) -> Library:
    target = host_target()
    code, _ = cached_object(module_text([emit_weight_rounding(target, numbers, dtype)]), target)
    return Library([code], [NAME])


def quantise_natively(
    matrix: Tensor, numbers: WeightFormat, factors: Tensor, seen: Activations | None = None, *, measures: bool = True
) -> tuple[QuantisedTensors, float]:
    """Does what `quantise` does, but for the order of float sums. That takes whatever the kernel does not cover."""
    is_plain = matrix.dim() == 2 and matrix.shape[1] % GROUP == 0 and matrix.dtype in DTYPES and matrix.is_cpu
    has_plain_factors = (factors.dtype, factors.shape, factors.stride()) == (torch.float32, matrix.shape[-1:], (1,))
    if not (is_plain and has_plain_factors) or matrix.is_neg() or (seen is not None and seen.products is not None):
        return quantise(matrix, numbers, factors, seen, measures=measures)
    code_part, scale_part, _ = numbers.parts(matrix.shape)
    codes, scales = (torch.empty(sizes, dtype=dtype, device="cpu") for dtype, sizes in (code_part, scale_part))
    sums = torch.zeros(1 + 2 * len(codes) * PANEL, dtype=torch.float32, device="cpu")
    if measures:
        sums[0] = max(largest_element(matrix), SMALLEST_SCALE)
    arguments = {
        Argument.MATRIX: matrix.data_ptr(),
        Argument.ROWS: len(matrix),
        Argument.GROUPS: matrix.shape[1] // GROUP,
        Argument.ROW_STRIDE: matrix.stride(0),
        Argument.DEPTH_STRIDE: matrix.stride(1),
        Argument.FACTORS: factors.data_ptr(),
        Argument.CODES: codes.data_ptr(),
        Argument.SCALES: scales.data_ptr(),
        Argument.SUMS: sums.data_ptr() if measures else 0,
    }
    kernel = _library(numbers, matrix.dtype)[NAME]
    threads.launch(kernel, [arguments[each] for each in Argument], 0, 0, threads.available(len(codes)))
    lost, energy = sums[1:].view(-1, 2, LANES).double().sum((0, 2)).tolist()
    return QuantisedTensors(numbers, codes, scales, factors), math.sqrt(lost / (energy or 1))
