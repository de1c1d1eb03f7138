"""The checksum of a file of weights. It is generated code, so the writer and the library run the very same function.

A file's checksum is the sum of those of its blocks, so threads can share the work. Within a block, each of 64 lanes
takes every 64th word through the round of xxHash32, and the lanes then go through the round of xxHash64. A round is
one-to-one in each operand, so any change within one word always changes the sum. Other damage passes by chance alone,
at worst once in 2^32. It is no defence against someone who means harm.
"""

import ctypes
from typing import BinaryIO

from fusewright.llvm.builder import Builder, Function, module_text
from fusewright.llvm.ssa import I64, PTR, U8, U32, U64, Value
from fusewright.llvm.target import Target, host_target
from fusewright.runtime import library

NAME = "fw_block_checksum"
# A huge page, which the system may map and let go of as one.
BLOCK_BYTES = 2 << 20
# Enough lanes that no multiply waits for the one before it.
_LANES = 64
STRIPE_BYTES = 4 * _LANES
# xxHash's two primes and its rotation, for each width.
_ROUNDS = {32: (0x9E3779B1, 0x85EBCA77, 13), 64: (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 31)}


def _round(state: Value, word: Value) -> Value:
    outer, inner, rotation = _ROUNDS[state.type.bits]
    mixed = state + word * inner
    return state.builder.intrinsic("fshl", mixed, mixed, rotation) * outer


def block_checksum(target: Target) -> Function:
    """Emits `uint64_t fw_block_checksum(const char *block, int64_t nbytes, int64_t number)`, for whole stripes."""
    builder = Builder(target, NAME, [PTR, I64, I64], U64)
    block, nbytes, number = builder.parameters
    stripe = U32.times(_LANES)
    lanes = builder.variable(builder.vector(U32, range(1, _LANES + 1)))
    with builder.loop(0, nbytes, STRIPE_BYTES) as offset:
        lanes.value = _round(lanes.value, builder.load(stripe, block.advance(U8, offset)))
    ends = builder.stack(U32, _LANES)
    builder.store(lanes.value, ends)
    total = builder.variable(_round(nbytes.to(U64), number.to(U64)))
    with builder.loop(0, _LANES) as lane:
        total.value = _round(total.value, builder.load(U32, ends.advance(U32, lane)).to(U64))
    return builder.finish(total.value)


def checksum_of(file: BinaryIO) -> int:
    """The checksum of the rest of a file, which is whole stripes. `c/weights.c` takes the same sum."""
    code, _ = library.cached_object(module_text([block_checksum(host_target())]), host_target())
    loaded = library.load(library.kernels_from_object(code, [NAME]))
    function = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)(loaded[NAME])
    total = 0
    for number, block in enumerate(iter(lambda: file.read(BLOCK_BYTES), b"")):
        assert len(block) % STRIPE_BYTES == 0
        total += function(block, len(block), number)
    return total % 2**64
