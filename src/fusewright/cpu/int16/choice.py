"""Which products may be multiplied in int16, and what that costs beside floats."""

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import RoundedOnce
from fusewright.llvm.target import AVX2, Target

# Rounding B takes about as long as multiplying this many rows by it in int16 saves.
_FEWEST_ROWS = 32
# Up to a tile of rows, a frozen weight is read once as it is stored, and the tests would have few sums to go by.
_FEWEST_ROWS_IF_ROUNDED_ONCE = 9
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


def fewest_rows(contraction: Contraction) -> int:
    return _FEWEST_ROWS_IF_ROUNDED_ONCE if isinstance(contraction.rhs_format, RoundedOnce) else _FEWEST_ROWS


def admits_int16(contraction: Contraction, target: Target) -> bool:
    if not contraction.may_round or time_of_a_word(target) is None:
        return False
    has_few_rows = less_equal(contraction.rows + 1, fewest_rows(contraction))
    if has_few_rows or less_equal(contraction.columns + 1, _FEWEST_COLUMNS):
        return False
    return has_adjacent_terms(contraction) or rows_at_once(contraction, _NARROWEST_STRIP) is not None
