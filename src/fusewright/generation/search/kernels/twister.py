"""MT19937 (Matsumoto and Nishimura, 1998), a vector at a time. It gives the bits that torch's CPU generator does.

A state is `WORDS` words of 32 bits, and one more that says how many of those have been used.
"""

from fusewright.generation.search.kernels.rows import LANES
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import I64, PTR, U32, U64, Value
from fusewright.llvm.target import Target

WORDS = 624
_MIDDLE = 397
_MATRIX = 0x9908B0DF
_TOP_BIT = 0x80000000
_SEED_FACTOR = 1812433253


def seed(target: Target) -> Function:
    """`void fw_seed_noise(u32 *state, u64 seed)` is `torch.manual_seed`, which also uses only the low half."""
    builder = Builder(target, "fw_seed_noise", [PTR, U64], None)
    state, number = builder.parameters
    word = builder.variable(number.to(U32))
    with builder.loop(0, WORDS) as at:
        builder.store(word.value, state.advance(U32, at))
        word.value = (word.value ^ (word.value >> 30)) * _SEED_FACTOR + (at + 1).to(U32)
    builder.store(builder.constant(U32, WORDS), state.advance(U32, WORDS))
    return builder.finish()


def fill(target: Target) -> Function:
    """`void fw_fill_noise(u32 *state, i64 *noise, i64 count)` draws `count` numbers of 64 bits."""
    builder = Builder(target, "fw_fill_noise", [PTR, PTR, I64], None)
    state, noise, count = builder.parameters
    used = builder.variable(builder.load(U32, state.advance(U32, WORDS)).to(I64))
    filled = builder.variable(builder.integer(0))
    with builder.repeat(lambda: filled.value < 2 * count):
        with builder.when(used.value >= WORDS):
            _twist(state)
            used.value = builder.integer(0)
        taken = builder.min(WORDS - used.value, 2 * count - filled.value)
        source = state.advance(U32, used.value)
        into = noise.advance(U32, filled.value)
        for start, stop, lanes in _parts(taken):
            with builder.loop(start, stop, lanes) as at:
                words = builder.load(U32.times(lanes), source.advance(U32, at))
                builder.store(_tempered(words), into.advance(U32, at))
        used.value = used.value + taken
        filled.value = filled.value + taken
    builder.store(used.value.to(U32), state.advance(U32, WORDS))
    # Of two words in a row, the first is the high half.
    for start, stop, lanes in _parts(count):
        with builder.loop(start, stop, lanes) as at:
            pairs = builder.load(U64.times(lanes), noise.advance(U64, at))
            builder.store((pairs << 32) | (pairs >> 32), noise.advance(U64, at))
    return builder.finish()


def _parts(count: Value) -> list[tuple[Value | int, Value, int]]:
    """The start, stop and lanes of a loop over whole vectors, and of one over the rest."""
    whole = count & -LANES
    return [(0, whole, LANES), (whole, count, 1)]


def _twist(state: Value) -> None:
    """Makes the next words in place. Each comes of itself, its neighbour and the word `_MIDDLE` further round."""
    builder = state.builder

    def renew(start: int, stop: int, lanes: int, to_neighbour: int, to_far: int) -> None:
        with builder.loop(start, stop, lanes) as at:
            own, neighbour, far = (
                builder.load(U32.times(lanes), state.advance(U32, at + offset)) for offset in (0, to_neighbour, to_far)
            )
            mixed = (own & _TOP_BIT) | (neighbour & (_TOP_BIT - 1))
            builder.store(far ^ (mixed >> 1) ^ (-(mixed & 1) & _MATRIX), state.advance(U32, at))

    for start, stop, to_far in ((0, WORDS - _MIDDLE, _MIDDLE), (WORDS - _MIDDLE, WORDS - 1, _MIDDLE - WORDS)):
        whole = stop - (stop - start) % LANES
        renew(start, whole, LANES, 1, to_far)
        renew(whole, stop, 1, 1, to_far)
    renew(WORDS - 1, WORDS, 1, 1 - WORDS, _MIDDLE - WORDS)


def _tempered(words: Value) -> Value:
    words = words ^ (words >> 11)
    words = words ^ ((words << 7) & 0x9D2C5680)
    words = words ^ ((words << 15) & 0xEFC60000)
    return words ^ (words >> 18)
