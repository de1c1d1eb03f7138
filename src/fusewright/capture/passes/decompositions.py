"""Ops that PyTorch rewrites into others, which have rules, before Fusewright sees the graph."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fusewright.capture.passes.caches import attention_with_checked_sizes
from fusewright.capture.passes.core_decompositions import core_decompositions
from fusewright.capture.passes.foreach import foreach_decompositions
from fusewright.capture.passes.fused_layers import FUSED_LAYER_DECOMPOSITIONS
from fusewright.capture.passes.random import RANDOM_DECOMPOSITIONS
from fusewright.capture.passes.resizing import resizing_decompositions
from fusewright.capture.passes.training import training_decompositions
from fusewright.lowering.dtypes import unless_eager_refuses
from fusewright.lowering.table import aten
from fusewright.support import torch_private

_DECOMPOSED = (
    "_fused_rms_norm_backward _log_softmax_backward_data _softmax_backward_data _prelu_kernel_backward "
    "native_layer_norm_backward native_batch_norm_backward native_group_norm_backward native_dropout_backward "
    "elu_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward "
    "softplus_backward select_backward slice_backward glu celu mse_loss mse_loss_backward "
    "count_nonzero nansum pixel_shuffle pixel_unshuffle rot90 xlogy"
)


_BATCH_NORMS = (
    aten._native_batch_norm_legit_no_training.default,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit.no_stats,
)


def _batch_norm_in_eager_layout(op: Any, x: torch.Tensor, *rest: object) -> Any:
    """Makes a batch norm's input dense, so that its result has eager's layout.

    Tracing gives the result its input's layout; eager knows only contiguous and channels-last.
    """
    layout = torch_private.suggest_memory_format(x)
    if x.device.type != "cpu" or x.is_contiguous() or x.is_contiguous(memory_format=layout):
        return NotImplemented
    return op(x.contiguous(memory_format=layout), *rest)


def _roll_in_eager_layout(x: torch.Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """Rolls by joining two slices, as eager does, which keeps a tensor channels-last. Tracing forgets that."""
    if x.device.type != "cpu" or not dims or torch_private.suggest_memory_format(x) == torch.contiguous_format:
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        start = (size - shift) % size
        x = torch.cat([x.narrow(dim, start, size - start), x.narrow(dim, 0, start)], dim)
    return x


_SCATTERS_INTO_VIEWS = (aten.select_scatter.default, aten.slice_scatter.default, aten.diagonal_scatter.default)


def _scatter_into_own_elements(op: Any, x: torch.Tensor, *rest: object, **named: object) -> Any:
    """Copies an expanded tensor before a scatter into it, as eager does. PyTorch 2.11 traces it as still expanded."""
    known = torch_private.statically_known_true
    is_expanded = any(known(stride == 0) and known(size > 1) for size, stride in zip(x.shape, x.stride(), strict=True))
    return op(x.clone(), *rest, **named) if is_expanded and not known(x.numel() == 0) else NotImplemented


def _group_norm_backward(decomposition: Any, grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> Any:
    """The gradients of a group norm, even of empty groups, by whose size PyTorch's rewrite would divide."""
    if not torch_private.statically_known_true(math.prod(x.shape[1:]) == 0):
        return decomposition(grad, x, *rest)
    _, inverse_deviation, weight, *_, wanted = rest
    per_channel = x.new_zeros(x.shape[1]) if weight is None else torch.zeros_like(weight)
    # The deviation of nothing is NaN, which eager spreads to the weight's gradient.
    gradients = torch.zeros_like(x), per_channel + (inverse_deviation * 0).sum(), per_channel
    return tuple(each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True))


def _unique_slices(op: Any, x: torch.Tensor, dim: int | None, *options: bool) -> Any:
    """Compares slices as rows and moves the result back, as eager does. Tracing takes that to be contiguous."""
    if dim is None or dim == 0 or x.device.type != "cpu" or not -x.dim() <= dim < x.dim():
        return NotImplemented
    rows, *others = op(x.movedim(dim, 0), 0, *options)
    return rows.movedim(0, dim), *others


def _unique_consecutive(x: torch.Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    return _unique_slices(lambda rows, first: aten.unique_consecutive.default(rows, inverse, counts, first), x, dim)


@functools.cache
def decompositions() -> dict[Any, Any]:
    """The whole table that tracing is given: for each op, the function that rewrites it."""
    ops = [getattr(aten, name) for name in _DECOMPOSED.split() if hasattr(aten, name)]
    pytorchs = torch_private.get_decompositions(ops)
    group_norm_backward = aten.native_group_norm_backward.default
    return {
        **unless_eager_refuses(core_decompositions() | pytorchs),
        group_norm_backward: functools.partial(_group_norm_backward, pytorchs[group_norm_backward]),
        **training_decompositions(),
        **foreach_decompositions(),
        **resizing_decompositions(),
        **RANDOM_DECOMPOSITIONS,
        **FUSED_LAYER_DECOMPOSITIONS,
        **{op: functools.partial(_batch_norm_in_eager_layout, op) for op in _BATCH_NORMS},
        **{op: functools.partial(_scatter_into_own_elements, op) for op in _SCATTERS_INTO_VIEWS},
        aten._scaled_dot_product_flash_attention_for_cpu.default: attention_with_checked_sizes,
        aten.unique_dim.default: functools.partial(_unique_slices, aten.unique_dim.default),
        aten.unique_consecutive.default: _unique_consecutive,
        aten.roll.default: _roll_in_eager_layout,
    }
