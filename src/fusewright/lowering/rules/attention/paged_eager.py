"""The operators on a pool in plain PyTorch, for graphs that are not compiled, and the checks of their arguments."""

import math
from typing import Any

import torch
from torch import Tensor

from fusewright.ir.routines.paged import BLOCK, CODE_TYPES, MASK_PADDING, PageLayout, Section

_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Queries are attended to in batches of about so many scores, so that memory does not grow with both lengths.
_SCORES_AT_ONCE = 1 << 22


def _check(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"an operator on a cache in blocks needs {what}")


def _checked_layout(pool: Tensor, arguments: tuple[Any, ...]) -> PageLayout:
    """Arguments may come from an archive. Sizes that vary are left to the call, so that tracing adds no guard."""
    layout = PageLayout(*arguments)
    _check(min(layout.key_width, layout.value_width) > 0, "keys and values of some width")
    _check({layout.key_type, layout.value_type} <= {*_FLOAT_TYPES, *CODE_TYPES}, "floats, int8 or int16 in its pages")
    _check(pool.dtype == torch.uint8 and pool.dim() == 3, "a pool of bytes [block, head, page]")
    _check(pool.shape[1] > 0 and pool.shape[2] == layout.nbytes, f"pages of {layout.nbytes} bytes")
    return layout


def _check_indices(rank: int, *tensors: Tensor) -> None:
    _check(all(each.dtype == torch.int64 and each.dim() == rank for each in tensors), f"int64 indices of rank {rank}")


def _check_rows(rows: Tensor, width: int) -> None:
    _check(rows.dtype in _FLOAT_TYPES and rows.dim() == 3 and rows.shape[2] == width, f"floats [token, head, {width}]")


def store_shape(pool: Tensor, slots: Tensor, keys: Tensor, values: Tensor, *arguments: Any) -> Tensor:
    layout = _checked_layout(pool, arguments)
    _check_indices(1, slots)
    _check_rows(keys, layout.key_width)
    _check_rows(values, layout.value_width)
    _check(keys.shape[1] == values.shape[1] == pool.shape[1], "as many heads as its pool has")
    return pool.new_empty(pool.shape)


def gather_shapes(pool: Tensor, slots: Tensor, dtype: torch.dtype, *arguments: Any) -> tuple[Tensor, Tensor]:
    layout = _checked_layout(pool, arguments)
    _check_indices(1, slots)
    _check(dtype in _FLOAT_TYPES, "to give floats")
    rows = slots.shape[0], pool.shape[1]
    return pool.new_empty(*rows, layout.key_width, dtype=dtype), pool.new_empty(*rows, layout.value_width, dtype=dtype)


def attention_shape(query: Tensor, pool: Tensor, *arguments: Any) -> Tensor:
    texts, tables, mask, starts, stops, bias, sinks, _, softcap, *rest = arguments
    layout = _checked_layout(pool, tuple(rest))
    _check_rows(query, layout.key_width)
    heads = query.shape[1]
    _check(heads > 0 and heads % pool.shape[1] == 0, "as many heads of queries for each head of keys")
    _check_indices(1, texts, starts, stops)
    _check_indices(2, tables)
    _check(mask.dtype == torch.bool and mask.dim() == 2, "a boolean mask [token, place]")
    _check(bias is None or (bias.dim() == 3 and bias.shape[0] in (1, heads)), "a bias [head or 1, token, place]")
    _check(sinks is None or sinks.shape == (heads,), "one sink for each head")
    _check(softcap is None or softcap > 0, "a positive cap")
    return query.new_empty(*query.shape[:2], layout.value_width)


def _elements(pool: Tensor, section: Section) -> Tensor:
    """A view `[block, place, head, width]`."""
    flat = pool[:, :, section.elements : section.stop].view(section.dtype)
    if section.is_transposed:
        return torch.unflatten(flat, 2, (section.width, BLOCK)).permute(0, 3, 1, 2)
    return torch.unflatten(flat, 2, (BLOCK, section.width)).transpose(1, 2)


def _scales(pool: Tensor, section: Section) -> Tensor:
    """A view `[block, place, head, 1]`."""
    return pool[:, :, section.start : section.elements].view(torch.float32).transpose(1, 2)[..., None]


def store(pool: Tensor, slots: Tensor, keys: Tensor, values: Tensor, *arguments: Any) -> Tensor:
    result = store_shape(pool, slots, keys, values, *arguments).copy_(pool)
    _check(len(slots) == len(keys) == len(values), "a slot for each token")
    layout = PageLayout(*arguments)
    last_tokens = {slot: token for token, slot in enumerate(slots.tolist()) if 0 <= slot < len(pool) * BLOCK}
    tokens = torch.tensor([*last_tokens.values()], dtype=torch.int64)
    where = slots[tokens] // BLOCK, slots[tokens] % BLOCK
    for section, rows in ((layout.keys, keys[tokens]), (layout.values, values[tokens])):
        stored = rows
        if section.has_scales:
            largest_code = torch.iinfo(section.dtype).max
            scales = rows.float().abs().amax(2, keepdim=True) / largest_code
            scales = scales.where(scales.isfinite(), math.nan)
            _scales(result, section)[where] = scales
            stored = (rows.float() / scales).where(scales > 0, 0).clamp(-largest_code, largest_code).round()
        _elements(result, section)[where] = stored.to(section.dtype)
    return result


def gather(pool: Tensor, slots: Tensor, dtype: torch.dtype, *arguments: Any) -> tuple[Tensor, Tensor]:
    keys, values = gather_shapes(pool, slots, dtype, *arguments)
    layout = PageLayout(*arguments)
    _check(len(pool) > 0 or len(slots) == 0, "a block to read")
    slots = slots.clamp(0, len(pool) * BLOCK - 1)
    where = slots // BLOCK, slots % BLOCK
    for section, copy in ((layout.keys, keys), (layout.values, values)):
        stored = _elements(pool, section)[where]
        copy.copy_(stored * _scales(pool, section)[where] if section.has_scales else stored)
    return keys, values


def attention(query: Tensor, pool: Tensor, *arguments: Any) -> Tensor:
    result = attention_shape(query, pool, *arguments).zero_()
    texts, tables, mask, starts, stops, bias, sinks, scale, softcap, *layout = arguments
    _check(len(query) == len(texts) == len(mask) == len(starts) == len(stops), "a text and a mask for each query")
    length = mask.shape[1] - MASK_PADDING
    _check(length >= 0, "a padded mask")
    _check(len(query) == 0 or 0 not in (len(pool), *tables.shape), "a block to read")
    dtype = torch.promote_types(query.dtype, torch.float32)
    texts = texts.clamp(0, len(tables) - 1)
    for text in texts.unique().tolist():
        tokens = texts.eq(text).nonzero()[:, 0]
        places = mask[tokens, :length].any(0).nonzero()[:, 0]
        blocks = tables[text, (places // BLOCK).clamp(max=tables.shape[1] - 1)].clamp(0, len(pool) - 1)
        keys, values = gather(pool, blocks * BLOCK + places % BLOCK, dtype, *layout)
        for batch in tokens.split(_SCORES_AT_ONCE // (len(places) * query.shape[1] + 1) + 1) if len(places) else ():
            grouped = query[batch].to(dtype).unflatten(1, (pool.shape[1], -1))
            scores = torch.einsum("thgd,phd->hgtp", grouped, keys).flatten(0, 1) * scale
            if softcap is not None:
                scores = softcap * (scores / softcap).tanh()
            if bias is not None:
                scores = scores + bias.expand(-1, len(query), length)[:, batch[:, None], places].to(dtype)
            visible = mask[batch[:, None], places]
            weights = _softmax(scores.masked_fill(~visible, -math.inf), sinks)
            result[batch] = _weighted(weights, values, visible).to(result.dtype)
    return result


def _softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Of `[head, token, place]`. A row that is all -inf gives zeros."""
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(-1, scores.shape[1], 1)], 2)
    weights = scores.softmax(2).masked_fill(scores.isneginf().all(2, keepdim=True), 0)
    return weights if sinks is None else weights[..., :-1]


def _weighted(weights: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    """The sums `[token, head, width]`. A value that is not finite reaches only the tokens that see it."""
    grouped = weights.unflatten(0, (values.shape[1], -1))
    if values.isfinite().all():
        return torch.einsum("hgtp,phd->thgd", grouped, values).flatten(1, 2)
    rows = (grouped[:, :, at, seen] @ values[seen].transpose(0, 1) for at, seen in enumerate(visible))
    return torch.stack(list(rows)).flatten(1, 2)
