"""Tells whether a copy may be dropped without losing alignment.

ATen may rely on a fresh tensor being aligned, as attention on a GPU does, and programs clone in order to get one.
"""

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Buffer

_ALIGNMENT = 16


def keeps_alignment(buffer: Buffer, offset: Index) -> bool:
    """Whether an element lies as well aligned as the start of its buffer."""
    return arith.is_multiple(offset * buffer.dtype.itemsize, _ALIGNMENT)
