"""Attention, whether it is called by name or written out as matmul, softmax and matmul."""

from fusewright.lowering.rules.attention import dropout, paged, scaled  # noqa: F401
from fusewright.lowering.rules.attention.ragged import ragged_attention, ragged_attention_backward

__all__ = ["ragged_attention", "ragged_attention_backward"]
