"""Has tracing keep attention with dropout as one op. On the CPU, PyTorch writes it out, and stores all its scores."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from fusewright.lowering.rules.attention.dropout import dropout_attention
from fusewright.lowering.table import aten, math_type
from fusewright.support import torch_dispatcher, torch_private


def attention_with_fused_dropout() -> contextlib.AbstractContextManager[None]:
    kernels = {torch_private.DispatchKey.CompositeImplicitAutograd: _attention}
    return torch_dispatcher.python_kernels(aten.scaled_dot_product_attention.default, kernels)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    is_plain = 0 < dropout_p < 1 and not (is_causal and attn_mask is not None) and not torch_private.is_in_transform()
    if not (is_plain and _has_kernel(query, key, value, attn_mask, enable_gqa)):
        arguments = (query, key, value, attn_mask, dropout_p, is_causal)
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return torch_dispatcher.call_composite(aten.scaled_dot_product_attention.default, *arguments, **options)
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -math.inf)
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    bits = (
        torch.randint(-(2**31), 2**31, (*query.shape[:2], each.shape[2]), dtype=torch.int32, device=query.device)
        for each in (query, key)
    )
    scale = 1 / math.sqrt(int(query.shape[3])) if scale is None else scale
    return dropout_attention(query, key, value, attn_mask, *bits, dropout_p, is_causal, scale)[0]


def _has_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    tensors = [query, key, value, *([] if mask is None else [mask])]
    if not all(each.is_cpu and not each.is_nested and not hasattr(each, "__tensor_flatten__") for each in tensors):
        return False
    has_elements = all(torch_private.statically_known_true(each.numel() > 0) for each in tensors[:3])
    if not has_elements or any(each.dim() != 4 or each.dtype != query.dtype for each in tensors[:3]):
        return False
    if mask is not None and (
        mask.requires_grad or mask.dtype not in (torch.bool, query.dtype) or not 1 < mask.dim() < 5
    ):
        return False
    heads_fit = query.shape[1] % key.shape[1] == 0 if enable_gqa else query.shape[1] == key.shape[1]
    sizes_fit = key.shape[:3] == value.shape[:3] and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
    return math_type(query.dtype) == torch.float32 and bool(heads_fit) and sizes_fit
