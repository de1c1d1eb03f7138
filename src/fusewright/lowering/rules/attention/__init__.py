"""Attention, whether it is called by name or written out as matmul, softmax and matmul."""

from fusewright.lowering.rules.attention import dropout, scaled  # noqa: F401
