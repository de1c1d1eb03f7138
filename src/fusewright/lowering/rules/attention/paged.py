"""The operators on a cache in blocks, and their rules. `ir/routines/paged.py` says what each does."""

import functools
import math
from typing import Any

import torch

from fusewright.ir.algebra.index import hint
from fusewright.ir.buffer import Strided
from fusewright.ir.expr import Expr, apply, where
from fusewright.ir.ops import Op
from fusewright.ir.routines.paged import MASK_PADDING, PagedAttention, PagedGather, PagedStore, PageLayout
from fusewright.lowering.rules.attention import paged_eager
from fusewright.lowering.rules.attention.operands import adjacent_floats, broadcast, copy_result, float_result, split
from fusewright.lowering.table import Lowering, Point, read, require, rule

# One token gives a task for each head of the keys. With fewer than this, its keys are cut into parts.
_ENOUGH_TASKS = 6
_MOST_PARTS = 4
_LAYOUT = "int key_width, int value_width, ScalarType key_type, ScalarType value_type"

_library = torch.library.Library("fusewright", "FRAGMENT")
_library.define(f"paged_store(Tensor pool, Tensor slots, Tensor keys, Tensor values, {_LAYOUT}) -> Tensor")
_library.define(f"paged_gather(Tensor pool, Tensor slots, ScalarType dtype, {_LAYOUT}) -> (Tensor, Tensor)")
_library.define(
    "paged_attention(Tensor query, Tensor pool, Tensor texts, Tensor tables, Tensor mask, Tensor starts, Tensor stops, "
    f"Tensor? bias, Tensor? sinks, float scale, float? softcap, {_LAYOUT}) -> Tensor"
)
paged_store: Any = torch.ops.fusewright.paged_store.default
paged_gather: Any = torch.ops.fusewright.paged_gather.default
paged_attention: Any = torch.ops.fusewright.paged_attention.default
_library.impl("paged_store", paged_eager.store, "CPU")
_library.impl("paged_store", paged_eager.store_shape, "Meta")
_library.impl("paged_gather", paged_eager.gather, "CPU")
_library.impl("paged_gather", paged_eager.gather_shapes, "Meta")
_library.impl("paged_attention", paged_eager.attention, "CPU")
_library.impl("paged_attention", paged_eager.attention_shape, "Meta")


def _layout(pool: Strided, arguments: tuple[Any, ...], *floats: torch.dtype) -> PageLayout:
    layout = PageLayout(*arguments)
    require(torch.float64 not in (layout.key_type, layout.value_type, *floats), "it is generated up to float32")
    require(isinstance(pool.sizes[1], int), "the number of heads is not fixed")
    require(pool.sizes[0] != 0, "the pool is empty")
    return layout


def _adjacent(op: Lowering, x: Strided) -> Strided:
    """`x`, or a copy of it that is adjacent along the last dimension."""
    return x if x.strides[-1] == 1 else op.define(op.temporary(x.dtype, x.sizes), functools.partial(read, x))


@rule(paged_store)
def _store(op: Lowering, pool: Strided, slots: Strided, keys: Strided, values: Strided, *arguments: Any) -> None:
    """Updates a copy of the pool. `fusion/in_place.py` removes the copy where the pool can be overwritten."""
    layout = _layout(pool, arguments, keys.dtype, values.dtype)
    rows = _adjacent(op, keys), _adjacent(op, values)
    copy = op.define(op.result, functools.partial(read, pool))
    op.steps.append(PagedStore(copy, layout, (op.origin,), slots, *rows))


@rule(paged_gather)
def _gather(op: Lowering, pool: Strided, slots: Strided, dtype: torch.dtype, *arguments: Any) -> None:
    layout = _layout(pool, arguments, dtype)
    rows = op.nth_result(0).whole, op.nth_result(1).whole
    op.steps.append(PagedGather(_adjacent(op, pool), layout, (op.origin,), slots, *rows))


@rule(paged_attention)
def _attention(op: Lowering, query: Strided, pool: Strided, *arguments: Any) -> None:
    texts, tables, mask, starts, stops, bias, sinks, scale, softcap, *rest = arguments
    layout = _layout(pool, tuple(rest), query.dtype)
    tokens, heads, _ = query.sizes
    require(isinstance(heads, int), "the number of heads is not fixed")
    require(0 not in tables.sizes and mask.sizes[1] != MASK_PADDING, "there are no keys")
    op.demand(mask.sizes[1] - MASK_PADDING, "a mask of {} columns lacks its padding", (mask.sizes[1],))
    if bias is not None:
        scores_tokens = tokens if bias.sizes[1] == 1 else bias.sizes[1]
        bias = broadcast(adjacent_floats(op, bias), (heads, scores_tokens, bias.sizes[2]))
    # The parts depend on nothing that varies between calls, since they decide how sums are rounded.
    parts = 1
    while parts < _MOST_PARTS and parts * hint(pool.sizes[1]) < _ENOUGH_TASKS:
        parts *= 2
    if parts == 1 and sinks is None:
        whole = float_result(op, op.result)
        result = split(whole, 1, (heads, 1))
        statistics = None
    else:
        result = op.temporary(torch.float32, (tokens, heads, parts, layout.value_width)).whole
        statistics = op.temporary(torch.float32, (tokens, heads, parts, 2)).whole
    step = PagedAttention(
        pool=_adjacent(op, pool),
        layout=layout,
        origins=(op.origin,),
        result=result,
        statistics=statistics,
        query=adjacent_floats(op, query),
        texts=texts,
        tables=tables,
        mask=_adjacent(op, mask),
        starts=starts,
        stops=stops,
        bias=bias,
        scale=scale,
        softcap=softcap,
    )
    op.steps.append(step)
    if statistics is None:
        copy_result(op, whole)
    else:
        _merge(op, result, statistics, sinks)


def _merge(op: Lowering, sums: Strided, statistics: Strided, sinks: Strided | None) -> None:
    """Defines the result from those of the parts. A sink is one more part, with a total of 1 and sums of 0."""
    parts = range(hint(sums.sizes[2]))

    def merged(at: Point) -> Expr:
        token, head, column = at
        shifts = [read(statistics, [token, head, part, 0]) for part in parts]
        shifts += [] if sinks is None else [read(sinks, [head], torch.float32)]
        largest = functools.reduce(functools.partial(apply, Op.MAXIMUM), shifts)
        factors = [apply(Op.EXP, each - where(largest.eq(-math.inf), 0, largest)) for each in shifts]
        totals = [factors[part] * read(statistics, [token, head, part, 1]) for part in parts]
        total = functools.reduce(Expr.__add__, totals + factors[len(parts) :])
        terms = [factors[part] * read(sums, [token, head, part, column]) for part in parts]
        return functools.reduce(Expr.__add__, terms) * (1 / where(total.eq(0), 1, total))

    op.define(op.result, merged)
