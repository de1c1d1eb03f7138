"""Tiles kernels and writes them as Triton source."""
