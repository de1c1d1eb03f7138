"""How to read data that comes from memory and is used once.

An Intel core keeps few lines of one stream in flight, and reads a quarter faster from eight. So a long stretch is cut
into runs, which are read interleaved:

    in memory:   | 0 1 2 | 3 4 5 | 6 7 8 | 9 |        read as 0 3 6 1 4 7 2 5 8 9
"""

from fusewright.cpu.families import family_of
from fusewright.llvm.target import Target

# A shorter run ends before the hardware has begun to fetch ahead of it.
_SHORTEST_RUN_BYTES = 4096
# How far ahead of their use lines are asked into the L1 cache, all streams together.
_BYTES_AHEAD_OF_ONE = 2048
_BYTES_AHEAD_OF_ALL = 4096


def streams_for(target: Target, nbytes: int) -> int:
    """Into how many runs to cut so many bytes: a power of two."""
    most = min(family_of(target).most_streams, nbytes // _SHORTEST_RUN_BYTES)
    return 1 << (max(most, 1).bit_length() - 1)


def bytes_ahead_of_each(streams: int) -> int:
    return min(_BYTES_AHEAD_OF_ONE, _BYTES_AHEAD_OF_ALL // streams)
