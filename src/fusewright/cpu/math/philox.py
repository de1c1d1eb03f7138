"""Philox 2x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3")."""

from fusewright.llvm.ssa import I64, U64, Value

_ROUNDS = 10
_MULTIPLIER = 0xD256D193
_KEY_STEP = 0x9E3779B9
_LOW_WORD = 0xFFFFFFFF


def random_bits(seed: Value, counter: Value) -> Value:
    """64 random bits for a counter. The seed's low word is the key, and its high word moves the counter.

    Words stay in 64-bit lanes, whose upper halves are ignored, because that is where vector units multiply them.
    """
    key = seed.to(U64)
    counter = counter.to(U64)
    first, second = counter, (counter >> 32) + (key >> 32)
    for _ in range(_ROUNDS):
        product = (first & _LOW_WORD) * _MULTIPLIER
        first = (product >> 32) ^ key ^ second
        second = product
        key = key + _KEY_STEP
    return ((first & _LOW_WORD) | (second << 32)).to(I64)
