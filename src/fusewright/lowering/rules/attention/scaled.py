"""`scaled_dot_product_attention` and its gradients."""

import functools
import math
from dataclasses import replace
from typing import Any

import torch

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.ir.routines.attention import Attention, AttentionBackward, ScoreFormulas
from fusewright.lowering.rules.attention.operands import (
    Heads,
    broadcast,
    copy_result,
    float_result,
    split,
)
from fusewright.lowering.table import Lowering, Point, aten, read, require, rule

_ENOUGH_TASKS, _FEWEST_KEYS_PER_PART = 8, 256
_GROUP_AFTER_HEAD = (1, 2, 0, 3, 4)
_RUNS_OF_KEYS = 4


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def _scaled_dot_product(
    op: Lowering,
    query: Strided,
    key: Strided,
    value: Strided,
    dropout: float,
    is_causal: bool,
    attn_mask: Strided | None,
    scale: float | None,
    *,
    is_partial: bool = False,
) -> None:
    """With `is_partial`, the caller merges the results with those for other keys."""
    heads = Heads(op, query, key, value, dropout)
    attend(op, heads, query, key, value, is_causal, attn_mask, scale, is_partial=is_partial)


def attend(
    op: Lowering,
    heads: Heads,
    query: Strided,
    key: Strided,
    value: Strided,
    is_causal: bool,
    mask: Strided | None,
    scale: float | None,
    formulas: ScoreFormulas | None = None,
    *,
    is_partial: bool = False,
    zeroes_masked_rows: bool = True,
    **fields: Any,
) -> None:
    """Defines the result and the log-sum-exp. `fields` are further ones of `Attention`."""
    result = float_result(op, op.result)
    queries, keys = heads.longest
    is_single = queries == 1 and formulas is None
    attention = Attention(
        heads.grouped(result),
        heads.grouped(query),
        heads.repeated(key, keeps_dtype=is_single),
        heads.repeated(value, keeps_dtype=is_single),
        heads.scale(scale),
        (op.origin,),
        bias=heads.bias(mask),
        is_causal=is_causal,
        zeroes_masked_rows=zeroes_masked_rows,
        log_sum_exp=heads.per_query(op.nth_result(1).whole),
        is_partial=is_partial,
        formulas=formulas,
        may_round=op.may_round,
        **heads.packing,
        **fields,
    )
    has_few_tasks = hint(product(heads.sizes[:2])) < _ENOUGH_TASKS
    is_long = not isinstance(keys, int) or keys >= _FEWEST_KEYS_PER_PART
    if is_single and has_few_tasks and is_long and not (is_causal or is_partial or attention.is_packed):
        _attend_in_runs(op, heads, attention)
        return
    op.steps.append(attention)
    copy_result(op, result)


def _attend_in_runs(op: Lowering, heads: Heads, whole: Attention) -> None:
    """One query and few heads would leave threads idle. So runs of the keys are attended to apart, and then merged."""
    batch, shared, group = heads.sizes

    def in_runs(x: Strided) -> Strided:
        sizes, strides = (*x.sizes[:2], _RUNS_OF_KEYS, *x.sizes[2:]), (*x.strides[:2], 0, *x.strides[2:])
        return Strided(x.buffer, sizes, strides, x.offset)

    sizes = batch, shared, _RUNS_OF_KEYS, group, 1
    parts, logs = (op.temporary(torch.float32, (*sizes, width)).whole for width in (whole.result.sizes[-1], 1))
    op.steps.append(
        replace(whole.with_views(in_runs), result=parts, log_sum_exp=logs, is_partial=True, splits_keys=True)
    )

    def of_each_run(x: Strided, at: Point, column: Index) -> list[Expr]:
        return [
            read(x, [at[0], arith.floor_div(at[1], group), run, arith.mod(at[1], group), 0, column])
            for run in range(_RUNS_OF_KEYS)
        ]

    def shift(at: Point) -> Expr:
        largest = functools.reduce(functools.partial(apply, Op.MAXIMUM), of_each_run(logs, at, 0))
        return where(largest.eq(-math.inf), 0, largest)

    def weights(at: Point) -> list[Expr]:
        return [apply(Op.EXP, each - shift(at)) for each in of_each_run(logs, at, 0)]

    def total(at: Point) -> Expr:
        added = functools.reduce(Expr.__add__, weights(at))
        return where(added.eq(0), 1, added)

    def merged(at: Point) -> Expr:
        terms = map(Expr.__mul__, weights(at), of_each_run(parts, at, at[3]))
        return functools.reduce(Expr.__add__, terms) * (1 / total(at))

    op.define(op.result, merged)
    op.define(op.nth_result(1), lambda at: shift(at) + apply(Op.LOG, total(at)))


def _partial_results(op: Lowering, result: Buffer, parts: Index) -> Strided:
    """Room for `parts` float32 terms of a result, along a new first dimension. A single one may be the result."""
    if parts == 1:
        return broadcast(float_result(op, result), (1, *result.sizes))
    order = Strided(result, (parts, *result.sizes), (result.numel, *result.strides[:-1], 0), 0)
    return op.temporary(torch.float32, order.sizes, order).whole


def _add_up(op: Lowering, result: Buffer, terms: Strided) -> None:
    if terms.buffer is not result:
        op.define(result, op.pool(Combine.SUM, terms.dtype, result, terms.sizes[:1], lambda at, n: read(terms, n + at)))


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def _scaled_dot_product_backward(
    op: Lowering,
    grad: Strided,
    query: Strided,
    key: Strided,
    value: Strided,
    result: Strided,
    log_sum_exp: Strided,
    dropout: float,
    is_causal: bool,
    attn_mask: Strided | None,
    scale: float | None,
) -> None:
    heads = Heads(op, query, key, value, dropout)
    attend_backward(op, heads, grad, query, key, value, result, log_sum_exp, is_causal, attn_mask, scale)


def attend_backward(
    op: Lowering,
    heads: Heads,
    grad: Strided,
    query: Strided,
    key: Strided,
    value: Strided,
    result: Strided,
    log_sum_exp: Strided,
    is_causal: bool,
    mask: Strided | None,
    scale: float | None,
    formulas: ScoreFormulas | None = None,
    **fields: Any,
) -> None:
    """Defines the gradients of the query, the key and the value. `fields` are further ones of `AttentionBackward`."""
    wide = torch.float32
    columns = [grad.rank - 1]
    require(grad.sizes == result.sizes == (*query.sizes[:-1], value.sizes[-1]), "the gradient has another shape")
    require(log_sum_exp.sizes == query.sizes[:-1], "the log-sum-exp has another shape")
    mean_grad = op.reduce(Combine.SUM, wide, grad, columns, lambda at: read(grad, at, wide) * read(result, at, wide))
    whole_heads = max(hint(product(heads.sizes)), 1)
    parts = max(min(_ENOUGH_TASKS // whole_heads, hint(heads.longest[1]) // _FEWEST_KEYS_PER_PART), 1)
    terms = [_partial_results(op, op.nth_result(n), count) for n, count in enumerate([parts, *heads.sizes[2:] * 2])]
    attention = AttentionBackward(
        split(heads.batched(terms[0]), 2, heads.sizes[1:]),
        grad_key=heads.batched(terms[1]).permute(_GROUP_AFTER_HEAD),
        grad_value=heads.batched(terms[2]).permute(_GROUP_AFTER_HEAD),
        grad=heads.grouped(grad),
        query=heads.grouped(query),
        key=heads.repeated(key),
        value=heads.repeated(value),
        log_sum_exp=heads.per_query(log_sum_exp),
        mean_grad=heads.grouped(mean_grad),
        scale=heads.scale(scale),
        origins=(op.origin,),
        bias=heads.bias(mask),
        is_causal=is_causal,
        formulas=formulas,
        may_round=op.may_round,
        **heads.packing,
        **fields,
    )
    op.steps.append(attention)
    for number, each in enumerate(terms):
        _add_up(op, op.nth_result(number), each)
