"""Attention with dropout, which stores neither the scores nor the mask.

Each query and each key draws 32 random bits. A weight is kept or dropped by a hash of the sum of the two, which
backward works out again. `capture/tracing/attention_dropout.py` puts the operators in a graph.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright.ir import expr
from fusewright.ir.buffer import Strided
from fusewright.ir.ops import Op
from fusewright.ir.routines.attention import ScoreFormulas
from fusewright.lowering.rules.attention.operands import Heads
from fusewright.lowering.rules.attention.scaled import attend, attend_backward
from fusewright.lowering.table import Lowering, read, rule

# Chris Wellons's "lowbias32", whose last step changes only bits that are too low to matter here.
_HASH_STEPS = ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32))
_SETTINGS = "Tensor? mask, Tensor query_bits, Tensor key_bits, float chance, bool is_causal, float scale"

_library = torch.library.Library("fusewright", "FRAGMENT")
_library.define(f"dropout_attention(Tensor query, Tensor key, Tensor value, {_SETTINGS}) -> (Tensor, Tensor)")
_library.define(
    "dropout_attention_backward(Tensor grad, Tensor result, Tensor log_sum_exp, "
    f"Tensor query, Tensor key, Tensor value, {_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)
dropout_attention: Any = torch.ops.fusewright.dropout_attention.default
_backward: Any = torch.ops.fusewright.dropout_attention_backward.default


def _is_kept(bits: Any, chance: float, shift_right: Callable[[Any, int], Any]) -> Any:
    """For int32 tensors and expressions alike."""
    for distance, factor in _HASH_STEPS:
        bits = (bits ^ (shift_right(bits, distance) & (1 << 32 - distance) - 1)) * factor
    return bits >= min(round(chance * 2**32), 2**32 - 1) - 2**31


def _formulas(heads: Heads, query_bits: Strided, key_bits: Strided, chance: float) -> ScoreFormulas:
    axes, (batch, head, query, key) = heads.score_axes()
    bits = read(query_bits, [batch, head, query]) + read(key_bits, [batch, head, key])
    is_kept = _is_kept(bits, chance, lambda each, distance: expr.apply(Op.SHIFT_RIGHT, each, distance))
    return ScoreFormulas(axes, factor=expr.where(is_kept, expr.const(1 / (1 - chance), torch.float32), 0))


@rule(dropout_attention)
def _forward_rule(op: Lowering, query: Strided, key: Strided, value: Strided, *settings: Any) -> None:
    (mask, *noise, is_causal, scale), heads = settings, Heads(op, query, key, value, 0)
    attend(op, heads, query, key, value, is_causal, mask, scale, _formulas(heads, *noise))


@rule(_backward)
def _backward_rule(op: Lowering, grad: Strided, result: Strided, log_sum_exp: Strided, *arguments: Any) -> None:
    query, key, value, mask, *noise, is_causal, scale = arguments
    formulas = _formulas(Heads(op, query, key, value, 0), *noise)
    attend_backward(op, grad, query, key, value, result, log_sum_exp, 0, is_causal, mask, scale, formulas)


def _weights(query: Tensor, key: Tensor, *settings: Any) -> tuple[Tensor, Tensor, Tensor]:
    """For a graph that runs unfused: the softmax, what dropout multiplies it by, and the log-sum-exp."""
    mask, query_bits, key_bits, chance, is_causal, scale = settings
    scores = query.float() @ _for_each_head(key, query).mT * scale + (0 if mask is None else mask)
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    logs = scores.logsumexp(-1, keepdim=True)
    logs = logs.masked_fill(logs == -math.inf, 0)
    is_kept = _is_kept(query_bits.unsqueeze(-1) + key_bits.unsqueeze(-2), chance, torch.bitwise_right_shift)
    return (scores - logs).exp(), is_kept.float() / (1 - chance), logs.squeeze(-1)


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    return shared.float().repeat_interleave(query.shape[1] // shared.shape[1], 1)


def _forward_in_eager(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    weights, factors, logs = _weights(query, key, *settings)
    return ((weights * factors) @ _for_each_head(value, query)).to(query.dtype), logs


def _backward_in_eager(grad: Tensor, result: Tensor, _: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    query, key, value, *settings = arguments
    (weights, factors, _), grad = _weights(query, key, *settings), grad.float()
    mean_grad = (grad * result).sum(-1, keepdim=True)
    of_scores = weights * (grad @ _for_each_head(value, query).mT * factors - mean_grad) * settings[-1]
    shared = (of_scores.mT @ query.float(), (weights * factors).mT @ grad)
    grads = of_scores @ _for_each_head(key, query), *(each.unflatten(1, (key.shape[1], -1)).sum(2) for each in shared)
    return tuple(each.to(query.dtype) for each in grads)


def _forward_shapes(query: Tensor, _: Tensor, value: Tensor, *__: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(*query.shape[:3], value.shape[3]), query.new_empty(query.shape[:3], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.settings = inputs[6:]


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 6


_library.impl("dropout_attention", _forward_in_eager, "CPU")
_library.impl("dropout_attention", _forward_shapes, "Meta")
_library.impl("dropout_attention_backward", _backward_in_eager, "CPU")
_library.impl("dropout_attention_backward", lambda *given: tuple(x.new_empty(x.shape) for x in given[3:6]), "Meta")
torch.library.register_autograd("fusewright::dropout_attention", _gradients, setup_context=_save, lib=_library)
