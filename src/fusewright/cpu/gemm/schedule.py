"""Chooses how a contraction is blocked. The choice is a value, which the emitter only follows."""

from dataclasses import dataclass
from enum import StrEnum

from fusewright.cpu.gemm.inner_loops import LONGEST_SUM
from fusewright.cpu.gemm.microkernels import Tile, tile_for
from fusewright.ir.algebra.index import hint, product
from fusewright.ir.contraction import Contraction
from fusewright.llvm.target import Target

# Up to this many rows, dot products with a live B in place beat transposing it into micro-panels.
MOST_DOT_ROWS = 40
_KC_UNIT = 16
_LARGEST_MC = 768
_MC_WHEN_B_IS_CACHED, _MC_WHEN_B_IS_CACHED_AND_FROZEN = 384, 96
# A transposed A is packed if this many micro-panels of B will read it.
_FEWEST_PANELS_TO_PACK_A = 4
_PACKED_A_BYTES, _SMALLEST_PACKED_MC = 1 << 21, 96


class ThinMethod(StrEnum):
    """How a product of few rows reads B, which is not worth packing for them."""

    FROZEN_PANELS = "frozen panels"  # B is packed already, and is widened in registers
    AXPY = "axpy"  # B is adjacent along its columns
    DOT = "dot products"  # B is adjacent along the depth


@dataclass(frozen=True)
class GemmSchedule:
    """A call with up to `thin_rows` rows takes the `thin` method in place of blocking."""

    tile: Tile
    kc: int
    mc: int
    packs_a: bool
    thin: ThinMethod
    thin_rows: int

    def __str__(self) -> str:
        blocks = f"{self.tile.kernel.name}, MR {self.tile.mr}, NR {self.tile.nr}, KC {self.kc}, MC {self.mc}"
        thin = f"; up to {self.thin_rows} rows by {self.thin}" if self.thin_rows else ""
        return blocks + (", A packed" if self.packs_a else "") + thin


def choose_schedule(contraction: Contraction, target: Target) -> GemmSchedule:
    tile = tile_for(target, contraction.format, contraction.columns)
    packs_a = _packs_a(contraction, tile)
    kc, mc = _kc(contraction, tile, target), _mc(contraction, target, packs_a)
    return GemmSchedule(tile, kc, mc, packs_a, *_thin_method(contraction, tile))


def _kc(contraction: Contraction, tile: Tile, target: Target) -> int:
    """A micro-panel, with all its taps, takes up to a third of the L2 cache. A known depth is cut evenly."""
    line_bytes, taps = tile.nr * contraction.result.dtype.itemsize, hint(product(contraction.tap_sizes))
    longest = max(min(target.l2_bytes // 3 // line_bytes, LONGEST_SUM) // taps, _KC_UNIT)
    if not isinstance(depth := contraction.depth, int):
        return longest
    blocks = -(-depth // longest)
    return min(-(-depth // (blocks * _KC_UNIT)) * _KC_UNIT, depth)


def _mc(contraction: Contraction, target: Target, packs_a: bool) -> int:
    """A short block keeps A in cache from one micro-panel to the next, but each block packs B again."""
    itemsize, mc = contraction.result.dtype.itemsize, _LARGEST_MC
    if hint(contraction.rhs.numel) * itemsize <= target.l2_bytes // 2:
        mc = _MC_WHEN_B_IS_CACHED_AND_FROZEN if contraction.packed else _MC_WHEN_B_IS_CACHED
    if packs_a:
        mc = min(mc, max(_PACKED_A_BYTES // (hint(contraction.depth) * itemsize), _SMALLEST_PACKED_MC))
    return min(mc, contraction.rows) if isinstance(contraction.rows, int) else mc


def _packs_a(contraction: Contraction, tile: Tile) -> bool:
    """A weight's gradient has a transposed A. Read in place, each step of its sum would touch another page."""
    a = contraction.lhs
    is_transposed = a.rank == 3 and a.strides[1] == 1 and hint(a.strides[2]) > 4 * tile.mr
    is_read_often = hint(contraction.columns) >= _FEWEST_PANELS_TO_PACK_A * tile.nr
    return is_transposed and is_read_often and contraction.packed is None


def _thin_method(contraction: Contraction, tile: Tile) -> tuple[ThinMethod, int]:
    a, b = contraction.lhs, contraction.rhs
    if contraction.packed is not None:
        return ThinMethod.FROZEN_PANELS, tile.mr
    if contraction.tap_sizes:
        return ThinMethod.DOT, 0
    if a.strides[-1] == b.strides[-1] == 1:
        return ThinMethod.DOT, MOST_DOT_ROWS
    return (ThinMethod.AXPY, tile.mr) if b.strides[1] == 1 else (ThinMethod.DOT, 0)
