"""Turns PyTorch programs into functional ATen graphs."""
