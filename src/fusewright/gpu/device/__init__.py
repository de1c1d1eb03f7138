"""Binaries, the vendors' drivers, streams and CUDA graphs."""
