"""What identifies the compiler that made some machine code."""

import functools
import hashlib
from pathlib import Path

import llvmlite.binding as llvm


@functools.cache
def compiler_version() -> str:
    """A digest of the source, because a release number does not change with each commit that changes the code."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py*")):
        if path.suffix == ".py" or path.parent.name != "__pycache__":
            digest.update(path.read_bytes())
    return f"{digest.hexdigest()[:20]} on LLVM {'.'.join(map(str, llvm.llvm_version_info))}"
