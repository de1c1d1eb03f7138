"""Builds a program into a library with a C interface, which runs without Python, PyTorch or LLVM."""
