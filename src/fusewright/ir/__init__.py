"""The loop IR: sizes, scalar expressions, definitions and kernels."""
