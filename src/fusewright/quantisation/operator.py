"""The operators that stand in a graph where a rounded weight was: `dequantize`, and for bfloat16, `widen`.

Lowering finds the products and lookups that read their results, and has them read the rounded weight instead. That is
the only licence for a product to round its activations, which a plain cast would not give.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusewright.ir.buffer import is_dense
from fusewright.ir.routines.integer import INT8_FILTERS, INTEGER_FORMATS
from fusewright.ir.routines.quantised import PANEL, WEIGHT_FORMATS
from fusewright.quantisation.filters import QuantisedFilters
from fusewright.quantisation.reference import QuantisedTensors

_PANELS_AT_ONCE = 16

# Unlike `torch.library.custom_op`, this imports no Dynamo in a call.
_library = torch.library.Library("fusewright", "FRAGMENT")
_library.define(
    "dequantize(Tensor codes, Tensor scales, Tensor factors, str format, ScalarType dtype, "
    "int[] sizes, int[] strides, int[] matrix_sizes, int[] matrix_strides) -> Tensor"
)
dequantize: Any = torch.ops.fusewright.dequantize.default
_library.define("widen(Tensor weight, ScalarType dtype) -> Tensor")
widen: Any = torch.ops.fusewright.widen.default


def _empty_weight(
    codes: Tensor,
    scales: Tensor,
    factors: Tensor,
    format_name: str,
    dtype: torch.dtype,
    sizes: Sequence[int],
    strides: Sequence[int],
    matrix_sizes: Sequence[int],
    matrix_strides: Sequence[int],
) -> Tensor:
    """An empty result of `dequantize`. The arguments may come from an archive, so each is checked."""
    expected = INTEGER_FORMATS[format_name].parts(matrix_sizes)
    for tensor, wanted in zip((codes, scales, factors), expected, strict=True):
        if (tensor.dtype, tensor.shape) != wanted or not tensor.is_contiguous():
            raise ValueError(f"a part of a quantised weight is {tensor.dtype}{list(tensor.shape)}, not {wanted}")
    is_whole = math.prod(sizes) == math.prod(matrix_sizes) and min(matrix_sizes) > 0
    if not (is_whole and is_dense(sizes, strides) and is_dense(matrix_sizes, matrix_strides)):
        raise ValueError(f"a matrix of {list(matrix_sizes)} does not cover a weight of {list(sizes)}")
    if not dtype.is_floating_point:
        raise ValueError(f"a quantised weight cannot stand for {dtype}")
    return torch.empty_strided(sizes, strides, dtype=dtype, device=codes.device)


def _dequantize(codes: Tensor, scales: Tensor, factors: Tensor, format_name: str, *layout: Any) -> Tensor:
    weight = _empty_weight(codes, scales, factors, format_name, *layout)
    if format_name == INT8_FILTERS.name:
        weight.as_strided(*layout[-2:]).copy_(QuantisedFilters(codes, scales, factors).matrix(layout[-2]))
        return weight
    whole = QuantisedTensors(WEIGHT_FORMATS[format_name], codes, scales, factors)
    pieces = weight.as_strided(*layout[-2:]).split(_PANELS_AT_ONCE * PANEL)
    for rows, *parts in zip(pieces, codes.split(_PANELS_AT_ONCE), scales.split(_PANELS_AT_ONCE), strict=True):
        rows.copy_(replace(whole, codes=parts[0], scales=parts[1]).matrix(rows.shape))
    return weight


_library.impl("dequantize", _dequantize, "CPU")
_library.impl("dequantize", _empty_weight, "Meta")
_library.impl("widen", lambda weight, dtype: weight.to(dtype, copy=True), "CompositeExplicitAutograd")
