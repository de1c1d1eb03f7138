"""A script that compiles one small kernel for a GPU, and fails if Triton cannot. `toolchain.py` runs it.

    python trial_kernel.py BACKEND ARCHITECTURE WARP_SIZE

It imports nothing of Fusewright or PyTorch, so that it starts quickly.
"""

import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice


def trial(values: tl.tensor, total: tl.tensor) -> None:
    """A kernel that needs what generated ones do: the vendor's math library, a sum across a warp, and an atomic."""
    row = tl.load(values + tl.arange(0, 256))
    tl.atomic_add(total, tl.sum(libdevice.tanh(row)), sem="relaxed")


if __name__ == "__main__":
    backend, architecture, warp_size = sys.argv[1:]
    target = GPUTarget(backend, int(architecture) if backend == "cuda" else architecture, int(warp_size))
    triton.compile(ASTSource(triton.JITFunction(trial), {"values": "*fp32", "total": "*fp32"}), target)
