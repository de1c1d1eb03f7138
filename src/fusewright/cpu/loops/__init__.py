"""Pointwise and reduction kernels: their schedule, and its emission."""
