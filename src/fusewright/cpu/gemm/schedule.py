"""How a contraction is blocked. A schedule is a value, which `candidates.py` chooses and the emitter only follows."""

from dataclasses import dataclass
from enum import StrEnum

from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.microkernels import Tile
from fusewright.cpu.winograd.algorithms import ALGORITHMS, Algorithm
from fusewright.ir.algebra.index import Index, hint, product, typical
from fusewright.ir.routines.contraction import Contraction
from fusewright.llvm.target import Target

_KC_UNIT = 16
_MOST_TAPS_KEPT_WHOLE = 32


class ThinMethod(StrEnum):
    """How a product of few rows reads B, which is not worth packing for them."""

    FROZEN_PANELS = "frozen panels"  # B is packed already, and is widened in registers
    AXPY = "axpy"  # B is adjacent along its columns
    DOT = "dot products"  # B is adjacent along the depth


@dataclass(frozen=True)
class GemmSchedule:
    """The tile and the blocks of a product.

    A call with up to `thin_rows` rows takes the `thin` method in place of blocking.

    A micro-panel holds KC terms of each of `tc` taps, or of all taps if that is None. If `square` is not 0,
    Winograd's method makes squares of pixels with that side, and MC counts those. With `transforms_in_registers`, the
    transformed weights are never stored.
    With `is_int16`, each micro-panel is a group of rounded terms.
    """

    tile: Tile
    kc: int
    tc: int | None
    mc: int
    packs_a: bool
    thin: ThinMethod
    thin_rows: int
    square: int = 0
    is_int16: bool = False
    transforms_in_registers: bool = False

    @property
    def nr(self) -> int:
        return self.tile.nr

    @property
    def is_winograd(self) -> bool:
        return self.square > 0

    def __str__(self) -> str:
        blocks = f"{self.tile.kernel.name}, MR {self.tile.mr}, NR {self.tile.nr}, KC {self.kc}"
        blocks += f" of {self.tc} taps" if self.tc else ""
        blocks += f", MC {self.mc}" + ", A packed" * self.packs_a + ", Winograd" * self.is_winograd
        blocks += f" {self.square} x {self.square}" * (self.square > 2) + ", in int16" * self.is_int16
        blocks += ", weights transformed in registers" * self.transforms_in_registers
        return blocks + (f"; up to {self.thin_rows} rows by {self.thin}" if self.thin_rows else "")


def depth_blocks(contraction: Contraction, lines: int) -> tuple[int, int | None]:
    """KC and TC for micro-panels of about so many lines."""
    depth = contraction.depth
    taps = product(contraction.tap_sizes)
    # Long runs of a few taps read A best. But a live B is packed fastest with all its taps at once.
    is_kept_whole = contraction.packed is None and hint(taps) <= _MOST_TAPS_KEPT_WHOLE
    if isinstance(taps, int) and (taps == 1 or is_kept_whole or taps * hint(depth) <= lines):
        return even_kc(depth, lines // taps), None
    kc = even_kc(depth, lines if isinstance(depth, int) else min(lines, typical(depth) + _KC_UNIT))
    most_taps = max(lines // kc, 1)
    return kc, -(-taps // -(-taps // most_taps)) if isinstance(taps, int) else most_taps


def even_kc(depth: Index, longest: int) -> int:
    """A KC of at most about `longest`, which cuts a known depth evenly."""
    longest = max(longest, _KC_UNIT)
    if not isinstance(depth, int):
        return longest
    blocks = -(-depth // longest)
    return min(-(-depth // (blocks * _KC_UNIT)) * _KC_UNIT, depth)


def winograd_algorithms(contraction: Contraction) -> list[Algorithm]:
    """The algorithms that suit a 3 x 3 convolution of floats with adjacent channels, by how far its window moves."""
    a = contraction.lhs
    is_float = contraction.result.dtype.is_floating_point and contraction.format.k_step == 1
    if contraction.tap_sizes != (3, 3) or len(contraction.row_sizes) != 3 or not isinstance(contraction.depth, int):
        return []
    if not is_float or a.strides[-1] != 1 or any(axis.dilation != 1 for axis in contraction.border):
        return []
    return [
        each
        for each in ALGORITHMS.values()
        if a.strides[2:4] == tuple(each.stride * gap for gap in a.strides[4:6])
        and all(axis.stride == each.stride for axis in contraction.border)
    ]


def algorithm_of(contraction: Contraction, schedule: GemmSchedule) -> Algorithm:
    return next(each for each in winograd_algorithms(contraction) if each.side == schedule.square)


def may_pack_a(contraction: Contraction) -> bool:
    """Whether A is transposed, as in a weight's gradient. Read in place, each step would touch another page."""
    return contraction.lhs.rank == 3 and contraction.lhs.strides[1] == 1 and contraction.packed is None


def thin_method(contraction: Contraction, tile: Tile, target: Target) -> tuple[ThinMethod, int]:
    a, b = contraction.lhs, contraction.rhs
    if contraction.packed is not None:
        return ThinMethod.FROZEN_PANELS, tile.mr
    if contraction.tap_sizes:
        return ThinMethod.DOT, 0
    if a.strides[-1] == b.strides[-1] == 1:
        family = family_of(target)
        return ThinMethod.DOT, family.most_wide_dot_rows if target.vector_bits == 512 else family.most_dot_rows
    return (ThinMethod.AXPY, tile.mr) if b.strides[1] == 1 else (ThinMethod.DOT, 0)
