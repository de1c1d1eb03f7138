"""Capture of ATen graphs from PyTorch programs, and rewrites on them."""
