"""Which products may be multiplied in int16, and what that costs beside floats."""

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.routines.contraction import Contraction
from fusewright.llvm.target import AVX2, Target

# Longer groups have fewer sums to test and scale. But the error grows as the root of the length: TF32's at 1,100.
GROUP_LENGTHS = (256, 192)
TERMS_AT_ONCE = 16
# Rounding B takes about as long as multiplying this many rows by it in int16 saves.
FEWEST_ROWS = 32
# The tests of precision need enough sums to tell chance from structure.
_FEWEST_COLUMNS = 16
_NARROWEST_STRIP = 16


def time_of_a_word(target: Target) -> float | None:
    """How many float multiply-adds last as long as one of two int16 terms, or None if that is no gain.

    Without VNNI it takes a multiply and an add. AVX2 has a port to spare for the add, and AVX-512 has none.
    """
    if target.vector_bits == 512:
        return 1 if "avx512vnni" in target.features else None
    if not target.features >= AVX2:
        return None
    return 1 if "avxvnni" in target.features else 4 / 3


def has_adjacent_terms(contraction: Contraction) -> bool:
    return contraction.lhs.strides[-1] == 1


def rows_at_once(contraction: Contraction, most: int) -> int | None:
    """The width of the strips in which a transposed A can be rounded, if its rows are adjacent in runs of one."""
    *outer, run = contraction.row_sizes
    if contraction.border or contraction.lhs.strides[len(contraction.row_sizes)] != 1:
        return None
    is_one_run = all(size == 1 for size in outer)
    return next((each for each in (most, _NARROWEST_STRIP) if is_one_run or arith.is_multiple(run, each)), None)


def admits_int16(contraction: Contraction, target: Target) -> bool:
    if not contraction.may_round or time_of_a_word(target) is None:
        return False
    if less_equal(contraction.rows + 1, FEWEST_ROWS) or less_equal(contraction.columns + 1, _FEWEST_COLUMNS):
        return False
    return has_adjacent_terms(contraction) or rows_at_once(contraction, _NARROWEST_STRIP) is not None
