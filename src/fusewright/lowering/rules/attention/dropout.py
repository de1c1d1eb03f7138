"""Attention with dropout, which stores neither the scores nor the mask.

Each query and each key draws 32 random bits. A weight is kept or dropped by a hash of the sum of the two, which
backward works out again. `capture/tracing/attention_dropout.py` puts the operators in a graph.
"""

from typing import Any

import torch
from torch import Tensor

from fusewright.ir import expr
from fusewright.ir.buffer import Strided
from fusewright.ir.ops import Op
from fusewright.ir.routines.attention import ScoreFormulas
from fusewright.lowering.rules.attention import unfused
from fusewright.lowering.rules.attention.operands import Heads
from fusewright.lowering.rules.attention.scaled import attend, attend_backward
from fusewright.lowering.table import Lowering, read, rule

_SETTINGS = "Tensor? mask, Tensor query_bits, Tensor key_bits, float chance, bool is_causal, float scale"

_library = torch.library.Library("fusewright", "FRAGMENT")
_library.define(f"dropout_attention(Tensor query, Tensor key, Tensor value, {_SETTINGS}) -> (Tensor, Tensor)")
_library.define(
    "dropout_attention_backward(Tensor grad, Tensor result, Tensor log_sum_exp, "
    f"Tensor query, Tensor key, Tensor value, {_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)
dropout_attention: Any = torch.ops.fusewright.dropout_attention.default
dropout_attention_backward: Any = torch.ops.fusewright.dropout_attention_backward.default


def dropout_formulas(heads: Heads, query_bits: Strided, key_bits: Strided, chance: float) -> ScoreFormulas:
    """The bits are `[batch, head, row]`, or `[head, row]` if the rows are packed."""
    axes, (batch, head, query, key) = heads.score_axes()
    bits = read(query_bits, [batch, head, query]) + read(key_bits, [batch, head, key])
    is_kept = unfused.is_kept(bits, chance, lambda each, distance: expr.apply(Op.SHIFT_RIGHT, each, distance))
    return ScoreFormulas(axes, factor=expr.where(is_kept, expr.const(1 / (1 - chance), torch.float32), 0))


@rule(dropout_attention)
def _forward_rule(op: Lowering, query: Strided, key: Strided, value: Strided, *settings: Any) -> None:
    (mask, *noise, is_causal, scale), heads = settings, Heads(op, query, key, value, 0)
    attend(op, heads, query, key, value, is_causal, mask, scale, dropout_formulas(heads, *noise))


@rule(dropout_attention_backward)
def _backward_rule(op: Lowering, grad: Strided, result: Strided, log_sum_exp: Strided, *arguments: Any) -> None:
    query, key, value, mask, *noise, is_causal, scale = arguments
    heads = Heads(op, query, key, value, 0)
    formulas = dropout_formulas(heads, *noise)
    attend_backward(op, heads, grad, query, key, value, result, log_sum_exp, is_causal, mask, scale, formulas)


def _unfused_settings(*settings: Any) -> unfused.Settings:
    mask, query_bits, key_bits, chance, is_causal, scale = settings
    return unfused.Settings(mask, None, 0, scale, is_causal, True, query_bits, key_bits, chance)


def _forward_in_eager(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return unfused.forward(query, key, value, _unfused_settings(*settings))


def _backward_in_eager(grad: Tensor, result: Tensor, _: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    query, key, value, *settings = arguments
    return unfused.backward(grad, result, query, key, value, _unfused_settings(*settings))


def _forward_shapes(query: Tensor, _: Tensor, value: Tensor, *__: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(*query.shape[:3], value.shape[3]), query.new_empty(query.shape[:3], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.settings = inputs[6:]


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *dropout_attention_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 6


_library.impl("dropout_attention", _forward_in_eager, "CPU")
_library.impl("dropout_attention", _forward_shapes, "Meta")
_library.impl("dropout_attention_backward", _backward_in_eager, "CPU")
_library.impl("dropout_attention_backward", lambda *given: tuple(x.new_empty(x.shape) for x in given[3:6]), "Meta")
torch.library.register_autograd("fusewright::dropout_attention", _gradients, setup_context=_save, lib=_library)
