"""Corrects the fake kernels of ops whose results have a size from data.

PyTorch 2.11 gives counts and inverses the dtype of the input. Later releases too bound the length of `masked_select` by
its input before that is broadcast, and misplace a negative dimension of `unique_consecutive`.
"""

import contextlib
import functools
from typing import Any
from unittest import mock

import torch

from fusewright.lowering.table import aten
from fusewright.support import torch_private


def counted_results_as_eager() -> contextlib.AbstractContextManager[object]:
    corrections = {
        **dict.fromkeys((aten._unique.default, aten._unique2.default, aten.unique_dim.default), _unique),
        aten.unique_consecutive.default: _unique_consecutive,
        aten.bincount.default: _bincount,
        aten.masked_select.default: _masked_select,
    }
    kernels = torch_private.fake_kernels
    corrected = {op: functools.partial(_run, each, kernels[op]) for op, each in corrections.items() if op in kernels}
    return mock.patch.dict(kernels, corrected)


def _run(correction: Any, kernel: Any, mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return correction(functools.partial(kernel, mode, op), *args, **kwargs)


def _unique(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    values, *others = kernel(*args, **kwargs)
    return values, *(each.new_empty(each.shape, dtype=torch.int64) for each in others)


def _unique_consecutive(
    kernel: Any, x: torch.Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    from_front = dim + x.dim() if dim is not None and -x.dim() <= dim < 0 else dim
    return _unique(kernel, x, return_inverse, return_counts, from_front)


def _bincount(kernel: Any, x: torch.Tensor, weights: torch.Tensor | None = None, minlength: Any = 0) -> Any:
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    return x.new_empty(kernel(x, weights, minlength).shape, dtype=dtype)


def _masked_select(kernel: Any, x: torch.Tensor, mask: torch.Tensor) -> Any:
    return kernel(*torch.broadcast_tensors(x, mask))
