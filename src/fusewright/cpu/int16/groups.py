"""How the depth of a product is cut into groups, and how much room the codes of one take."""

from typing import NamedTuple

from fusewright.cpu.gemm.schedule import depth_blocks
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.routines.contraction import Contraction

TERMS_AT_ONCE = 16
# Longer groups have fewer sums to test and scale. But the error grows as the root of the length: TF32's at 1,100.
GROUP_LENGTHS = (256, 192)


class Group(NamedTuple):
    """The room that one group of one row or column takes. A word is the codes of two terms."""

    words_per_tap: int
    words: int
    in_depth: Index  # how many groups there are


def group_of(taps: Index, depth: Index, kc: int, tc: int | None) -> Group:
    words_per_tap = hint(arith.round_up(kc, TERMS_AT_ONCE)) // 2
    count = arith.ceil_div(depth, kc) * arith.ceil_div(taps, tc or taps)
    return Group(words_per_tap, words_per_tap * (tc or hint(taps)), count)


def groups_in(contraction: Contraction, kc: int, tc: int | None) -> Group:
    return group_of(product(contraction.tap_sizes), contraction.depth, kc, tc)


def frozen_blocks(contraction: Contraction) -> tuple[int, int | None]:
    """KC and TC for a weight that is rounded once. They follow from its shape, so all its products can share it."""
    return depth_blocks(contraction, GROUP_LENGTHS[0])
