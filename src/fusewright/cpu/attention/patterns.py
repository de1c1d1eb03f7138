"""Finds what the masks of one packed sequence amount to, once for all its heads.

Once padding is gone, a model's mask most often hides nothing or is just causal. The kernels then need not apply it.
"""

from collections.abc import Callable
from typing import NamedTuple

from fusewright.cpu.expressions import ExpressionEmitter
from fusewright.ir.buffer import Strided
from fusewright.ir.routines.attention import Attention, AttentionBackward
from fusewright.llvm.ssa import BOOL, F32, I32, Value

# Models mask with the lowest float as often as with an infinity. Beside an unmasked score, either has a weight of 0.
_HIDES_FROM = -1e38


class Pattern(NamedTuple):
    """Which scores count. If it `needs_masks`, they say so in addition to `is_causal`."""

    needs_masks: Value
    is_causal: Value


def may_have_pattern(attention: Attention | AttentionBackward) -> bool:
    """Whether looking is worth it. A mask of keys alone costs nothing to apply, and one for each head is not shared."""
    masks = attention.masks.values()
    of_heads = [each for mask in masks for each in zip(mask.sizes[1:-2], mask.strides[1:-2], strict=True)]
    are_shared = all(size == 1 or stride == 0 for size, stride in of_heads)
    return attention.is_packed and are_shared and any(mask.strides[-2] != 0 for mask in masks)


def find_pattern(
    values: ExpressionEmitter, attention: Attention | AttentionBackward, at: Callable[[Strided, Value, Value], Value]
) -> Pattern:
    """`at` gives the address of a row and column of a mask, in the current sequence."""
    builder = values.builder
    vector = F32.times(builder.target.lanes(F32.bits))
    queries, keys = (values.index(each.sizes[-2]) for each in (attention.query, attention.key))
    hides_nothing = builder.variable(builder.constant(BOOL, True))
    is_causal = builder.variable(builder.constant(BOOL, True))
    with builder.loop(0, queries) as query, builder.when(hides_nothing.value | is_causal.value):
        changed, not_causal = (builder.variable(builder.constant(I32.times(vector.lanes), 0)) for _ in range(2))
        with builder.loop(0, keys, vector.lanes) as key:
            present = builder.first_lanes(keys - key, vector.lanes)
            masks = {
                name: builder.load(vector, at(view, query, key), present) for name, view in attention.masks.items()
            }
            term = masks.get("bias", builder.constant(vector, 0))
            is_changed = term.ne(0)
            if "hidden" in masks:
                is_changed |= masks["hidden"].ne(0)
                term = builder.select(masks["hidden"].ne(0), attention.fill, term)
            is_later = ~builder.first_lanes(query + 1 - key, vector.lanes) & present
            is_wrong = builder.select(is_later, ~(term <= _HIDES_FROM), is_changed)
            changed.value = builder.select(is_changed, -1, changed.value)
            not_causal.value = builder.select(is_wrong, -1, not_causal.value)
        hides_nothing.value = hides_nothing.value & ~builder.any(changed.value.ne(0))
        is_causal.value = is_causal.value & ~builder.any(not_causal.value.ne(0))
    return Pattern(
        needs_masks=~(hides_nothing.value | is_causal.value),
        is_causal=(is_causal.value & ~hides_nothing.value) | attention.is_causal,
    )
