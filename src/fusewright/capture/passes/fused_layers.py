"""The fused ops that `nn.TransformerEncoderLayer` and `nn.MultiheadAttention` run in inference, as ordinary ones.

They differ from those modules' other path in two ways, which are kept: any entry of a mask that is not 0 hides its
score, and a query that sees no key gives NaN. Arguments that eager would refuse are left for it to refuse.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.lowering.table import aten, math_type
from fusewright.support import torch_private

# The values of `mask_type` for a mask of two dimensions.
_BY_QUERY_AND_KEY = 0
_BY_SEQUENCE_AND_KEY = 1


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Any:
    projections = qkv_weight, qkv_bias, out_weight, out_bias
    if not _is_regular(x, width, heads, projections, mask, mask_type):
        return NotImplemented

    def attend(y: Tensor) -> Tensor:
        return _attention(y, y, y, heads, projections, _hidden_scores(mask, mask_type), needs_weights=False)[0]

    def feed_forward(y: Tensor) -> Tensor:
        wide = F.linear(y, up_weight, up_bias)
        return F.linear(F.gelu(wide) if uses_gelu else F.relu(wide), down_weight, down_bias)

    for block, norm in ((attend, (norm_weight_1, norm_bias_1)), (feed_forward, (norm_weight_2, norm_bias_2))):
        if norm_first:
            x = block(F.layer_norm(x, (width,), *norm, eps)) + x
        else:
            x = F.layer_norm(block(x) + x, (width,), *norm, eps)
    return x


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    needs_weights: bool = True,
    averages_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    projections = qkv_weight, qkv_bias, out_weight, out_bias
    are_alike = all((each.shape, each.dtype) == (query.shape, query.dtype) for each in (key, value))
    if not (are_alike and _is_regular(query, width, heads, projections, mask, mask_type)):
        return NotImplemented
    hidden = _hidden_scores(mask, mask_type)
    result, weights = _attention(query, key, value, heads, projections, hidden, needs_weights=needs_weights)
    return result, weights.mean(1) if weights is not None and averages_weights else weights


def _is_regular(
    x: Tensor, width: int, heads: int, projections: tuple[Tensor, ...], mask: Tensor | None, mask_type: int | None
) -> bool:
    # Under autocast, the fused ops narrow only some of their steps.
    if not x.is_cpu or x.is_nested or x.dim() != 3 or torch.is_autocast_enabled("cpu"):
        return False
    if torch_private.statically_known_true(x.numel() == 0) or not x.is_floating_point():
        return False
    shapes = [(3 * width, width), (3 * width,), (width, width), (width,)]
    weights_fit = [(each.shape, each.dtype) for each in projections] == [(shape, x.dtype) for shape in shapes]
    if not (weights_fit and x.shape[2] == width and heads > 0 and width % heads == 0):
        return False
    if mask is None:
        return True
    batch, length = x.shape[:2]
    if mask.dim() == 2:
        rows = {_BY_QUERY_AND_KEY: length, _BY_SEQUENCE_AND_KEY: batch}
        return mask_type in rows and mask.shape == (rows[mask_type], length)
    return mask.shape == (batch, heads, length, length)


def _hidden_scores(mask: Tensor | None, mask_type: int | None) -> Tensor | None:
    """A boolean `[batch, head, query, key]`, with a size of 1 wherever it would repeat itself."""
    if mask is None:
        return None
    if mask.dim() == 2:
        mask = mask[:, None, None] if mask_type == _BY_SEQUENCE_AND_KEY else mask[None, None]
    for dim in range(3):
        if torch_private.statically_known_true(mask.stride(dim) == 0):
            mask = mask.narrow(dim, 0, 1)
    return mask.bool()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    projections: tuple[Tensor, ...],
    hidden: Tensor | None,
    *,
    needs_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    qkv_weight, qkv_bias, out_weight, out_bias = projections
    # Three products rather than one, so that each can be given only the rows that are read of it.
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    query, key, value = (F.linear(*each).unflatten(2, (heads, -1)).transpose(1, 2) for each in parts)
    weights = None
    if needs_weights or math_type(query.dtype) != torch.float32:
        scores = (query / math.sqrt(query.shape[3])) @ key.mT
        weights = (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(-1)
        attended = weights @ value
    else:
        bias = None if hidden is None else torch.where(hidden, -math.inf, query.new_zeros(()))
        attended = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=bias)[0]
    result = F.linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias)
    if weights is None and hidden is not None:
        is_blind = hidden.all(3, keepdim=True).any(1)
        result = torch.where(is_blind, math.nan, result)
    return result, weights if needs_weights else None


FUSED_LAYER_DECOMPOSITIONS = {
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten._native_multi_head_attention.default: _multi_head_attention,
}
