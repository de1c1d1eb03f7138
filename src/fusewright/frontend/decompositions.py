"""Ops that PyTorch rewrites into others, which have rules, before Fusewright sees the graph."""

import functools
from typing import Any

from fusewright import torch_private
from fusewright.lowering.rules import aten

_DECOMPOSED = (
    "_fused_rms_norm_backward _log_softmax_backward_data _softmax_backward_data _prelu_kernel_backward "
    "native_layer_norm_backward native_batch_norm_backward native_dropout_backward nll_loss_backward "
    "elu_backward hardsigmoid_backward hardswish_backward hardtanh_backward leaky_relu_backward "
    "softplus_backward select_backward slice_backward glu celu mse_loss mse_loss_backward "
    "count_nonzero nansum pixel_shuffle pixel_unshuffle rot90 xlogy"
)


@functools.cache
def decompositions() -> dict[Any, Any]:
    ops = [getattr(aten, name) for name in _DECOMPOSED.split() if hasattr(aten, name)]
    return dict(torch_private.get_decompositions(ops))
