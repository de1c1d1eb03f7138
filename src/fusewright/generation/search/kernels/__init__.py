"""The logits processors and sampling, written once as LLVM functions. A Generator jits them, and a library links them.

Each works on one row of scores, on the calling thread. `functions.py` lists them.
"""
