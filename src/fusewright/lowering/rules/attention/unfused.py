"""Attention and its gradients in plain PyTorch, which Fusewright's own operators run when a graph is not compiled.

Tensors are `[..., head, row, column]`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Chris Wellons's "lowbias32", whose last step changes only bits that are too low to matter here.
_HASH_STEPS = ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32))


class Settings(NamedTuple):
    """How scores become weights. The fields are in the order of the last arguments of `ragged_attention`."""

    bias: Tensor | None
    hidden: Tensor | None
    fill: float
    scale: float
    is_causal: bool
    zeroes_masked_rows: bool
    query_bits: Tensor | None
    key_bits: Tensor | None
    chance: float


def is_kept(bits: Any, chance: float, shift_right: Callable[[Any, int], Any]) -> Any:
    """Whether dropout keeps the weight that has these random bits. For int32 tensors and expressions alike."""
    for distance, factor in _HASH_STEPS:
        bits = (bits ^ (shift_right(bits, distance) & (1 << 32 - distance) - 1)) * factor
    return bits >= min(round(chance * 2**32), 2**32 - 1) - 2**31


def forward(query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp."""
    weights, logs = _softmax(_scores(query, key, settings), settings)
    result = (weights * _dropout_factors(settings)) @ _for_each_head(value, query)
    if not settings.zeroes_masked_rows and key.shape[-2] == 0:
        result.fill_(math.nan)
    return result.to(query.dtype), logs


def backward(
    grad: Tensor, result: Tensor, query: Tensor, key: Tensor, value: Tensor, settings: Settings
) -> tuple[Tensor, ...]:
    """The gradients of the query, the key and the value."""
    scores = _scores(query, key, settings)
    weights, logs = _softmax(scores, settings)
    if settings.zeroes_masked_rows and settings.query_bits is None:
        # As in ATen's fused backward, where a row that is all masked by a large number gets weights of 1.
        weights = (scores - logs.unsqueeze(-1)).exp()
    factors = _dropout_factors(settings)
    grad = grad.float()
    mean_grad = (grad * result).sum(-1, keepdim=True)
    of_scores = weights * (grad @ _for_each_head(value, query).mT * factors - mean_grad) * settings.scale
    if settings.hidden is not None:
        of_scores = of_scores.masked_fill(settings.hidden, 0)
    of_query = of_scores @ _for_each_head(key, query)
    of_each_head = (of_scores.mT @ query.float(), (weights * factors).mT @ grad)
    shared = (each.unflatten(-3, (key.shape[-3], -1)).sum(-3) for each in of_each_head)
    return tuple(each.to(query.dtype) for each in (of_query, *shared))


def _scores(query: Tensor, key: Tensor, settings: Settings) -> Tensor:
    scores = query.float() @ _for_each_head(key, query).mT * settings.scale
    if settings.bias is not None:
        scores = scores + settings.bias.float()
    if settings.hidden is not None:
        scores = scores.masked_fill(settings.hidden, settings.fill)
    if settings.is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    return scores


def _softmax(scores: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    weights = scores.softmax(-1)
    logs = scores.logsumexp(-1)
    if not settings.zeroes_masked_rows:
        return weights, logs
    is_masked = logs == -math.inf
    return weights.masked_fill(is_masked.unsqueeze(-1), 0), logs.masked_fill(is_masked, 0)


def _dropout_factors(settings: Settings) -> Tensor | float:
    if settings.query_bits is None or settings.key_bits is None:
        return 1.0
    bits = settings.query_bits.unsqueeze(-1) + settings.key_bits.unsqueeze(-2)
    kept: Tensor = is_kept(bits, settings.chance, torch.bitwise_right_shift)
    return kept.float() / (1 - settings.chance)


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.float().repeat_interleave(query.shape[-3] // shared.shape[-3], -3)
