"""Attention on packed rows, where sequence `b` owns rows `offsets[b]` to `offsets[b + 1]`.

    query       [Tq, H, D]       key  [Tk, Hk, D]       value  [Tk, Hk, Dv]
    result      [Tq, H, Dv]      log_sum_exp, query_bits  [Tq, H]       key_bits  [Tk, H]
    offsets     [B + 1]          bias, hidden  [B or 1, H or 1, most_queries or 1, most_keys]

Entry `[b, h, i, j]` of a mask is for the i-th query and the j-th key of sequence `b`, and `is_causal` compares the same
i and j. A query with no keys is a fully masked row. Rows that no sequence owns are zeros.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusewright.ir.buffer import Strided
from fusewright.lowering.rules.attention import unfused
from fusewright.lowering.rules.attention.dropout import dropout_formulas
from fusewright.lowering.rules.attention.operands import PackedHeads
from fusewright.lowering.rules.attention.scaled import attend, attend_backward
from fusewright.lowering.table import Lowering, read, require, rule

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor query_offsets, Tensor key_offsets, SymInt most_queries, "
    "SymInt most_keys, Tensor? bias, Tensor? hidden, float fill, float scale, bool is_causal, "
    "bool zeroes_masked_rows, Tensor? query_bits, Tensor? key_bits, float chance"
)

_library = torch.library.Library("fusewright", "FRAGMENT")
_library.define(f"ragged_attention({_ARGUMENTS}) -> (Tensor, Tensor)")
_library.define(
    f"ragged_attention_backward(Tensor grad, Tensor result, Tensor log_sum_exp, {_ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor)"
)
ragged_attention: Any = torch.ops.fusewright.ragged_attention.default
ragged_attention_backward: Any = torch.ops.fusewright.ragged_attention_backward.default


@rule(ragged_attention)
def _forward_rule(op: Lowering, query: Strided, key: Strided, value: Strided, *arguments: Any) -> None:
    heads, settings = _for_the_kernel(op, query, key, value, *arguments)
    attend(op, heads, query, key, value, **settings)


@rule(ragged_attention_backward)
def _backward_rule(op: Lowering, grad: Strided, result: Strided, log_sum_exp: Strided, *arguments: Any) -> None:
    query, key, value = arguments[:3]
    heads, settings = _for_the_kernel(op, *arguments)
    attend_backward(op, heads, grad, query, key, value, result, log_sum_exp, **settings)


def _for_the_kernel(
    op: Lowering, query: Strided, key: Strided, value: Strided, *arguments: Any
) -> tuple[PackedHeads, dict[str, Any]]:
    query_offsets, key_offsets, most_queries, most_keys, *rest = arguments
    bias, hidden, fill, scale, is_causal, zeroes_masked_rows, query_bits, key_bits, chance = rest
    heads = PackedHeads(op, query, key, value, (query_offsets, key_offsets), (most_queries, most_keys))
    require(hidden is None or hidden.dtype == torch.bool, "what is hidden is not given by a boolean mask")
    formulas = None
    if query_bits is not None and key_bits is not None:
        require(query_bits.dtype == key_bits.dtype == torch.int32 and chance < 1, "its dropout is irregular")
        formulas = dropout_formulas(heads, _by_head(op, query_bits), _by_head(op, key_bits), chance)
    return heads, {
        "is_causal": is_causal,
        "mask": bias,
        "scale": scale,
        "formulas": formulas,
        "hidden": hidden and heads.per_score(hidden),
        "fill": fill,
        "zeroes_masked_rows": zeroes_masked_rows,
    }


def _by_head(op: Lowering, bits: Strided) -> Strided:
    """A copy in which the rows of one head are adjacent, as the lanes of a kernel read them."""
    transposed = bits.permute([1, 0])
    return op.define(op.temporary(bits.dtype, transposed.sizes), functools.partial(read, transposed))


def _rows_of_sequences(offsets: Tensor, rows: int, most: int) -> Iterator[slice]:
    bounds = offsets.clamp(0, rows).tolist()
    for start, stop in itertools.pairwise(bounds):
        yield slice(start, min(max(stop, start), start + most))


def _heads_first(packed: Tensor, rows: slice) -> Tensor:
    return packed[rows].transpose(0, 1)


def _sequences(query: Tensor, key: Tensor, *arguments: Any) -> Iterator[tuple[slice, slice, unfused.Settings]]:
    """For each sequence: the rows of its queries, those of its keys, and its part of the masks and of the bits."""
    query_offsets, key_offsets, most_queries, most_keys, *rest = arguments
    whole = unfused.Settings(*rest)
    all_queries = _rows_of_sequences(query_offsets, len(query), most_queries)
    all_keys = _rows_of_sequences(key_offsets, len(key), most_keys)
    for number, (queries, keys) in enumerate(zip(all_queries, all_keys, strict=True)):
        own: dict[str, Any] = {}
        for name, mask in (("bias", whole.bias), ("hidden", whole.hidden)):
            if mask is not None:
                own[name] = mask[number % len(mask), :, : queries.stop - queries.start, : keys.stop - keys.start]
        for name, bits, rows in (("query_bits", whole.query_bits, queries), ("key_bits", whole.key_bits, keys)):
            if bits is not None:
                own[name] = _heads_first(bits, rows)
        yield queries, keys, whole._replace(**own)


def _forward_shapes(query: Tensor, _: Tensor, value: Tensor, *__: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(*query.shape[:2], value.shape[2]), query.new_empty(query.shape[:2], dtype=torch.float32)


def _backward_shapes(*given: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in given[3:6])


def _forward_in_eager(query: Tensor, key: Tensor, value: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    results = tuple(each.zero_() for each in _forward_shapes(query, key, value))
    for queries, keys, settings in _sequences(query, key, *arguments):
        operands = _heads_first(query, queries), _heads_first(key, keys), _heads_first(value, keys)
        for packed, part in zip(results, unfused.forward(*operands, settings), strict=True):
            _heads_first(packed, queries).copy_(part)
    return results


def _backward_in_eager(*given: Any) -> tuple[Tensor, ...]:
    grad, result, _, query, key, value, *arguments = given
    grads = tuple(each.zero_() for each in _backward_shapes(*given))
    for queries, keys, settings in _sequences(query, key, *arguments):
        of_queries = _heads_first(grad, queries), _heads_first(result, queries), _heads_first(query, queries)
        parts = unfused.backward(*of_queries, _heads_first(key, keys), _heads_first(value, keys), settings)
        for packed, rows, part in zip(grads, (queries, keys, keys), parts, strict=True):
            _heads_first(packed, rows).copy_(part)
    return grads


_library.impl("ragged_attention", _forward_in_eager, "CPU")
_library.impl("ragged_attention", _forward_shapes, "Meta")
_library.impl("ragged_attention_backward", _backward_in_eager, "CPU")
_library.impl("ragged_attention_backward", _backward_shapes, "Meta")
