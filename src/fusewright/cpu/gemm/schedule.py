"""Chooses how a contraction is blocked. The choice is a value, which the emitter only follows."""

from dataclasses import dataclass
from enum import StrEnum

from fusewright.cpu.gemm.inner_loops import LONGEST_SUM
from fusewright.cpu.gemm.microkernels import Tile, tile_for
from fusewright.ir.algebra.index import Index, hint, product, typical
from fusewright.ir.routines.contraction import Contraction
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.target import Target

# Up to this many rows, dot products with a live B in place beat transposing it into micro-panels.
MOST_DOT_ROWS = 40
_KC_UNIT = 16
_LARGEST_MC = 768
_MC_WHEN_B_IS_CACHED, _MC_WHEN_B_IS_CACHED_AND_FROZEN = 384, 192
_CACHED_MC = 96
# A transposed A is packed if this many micro-panels of B will read it.
_FEWEST_PANELS_TO_PACK_A = 4
_PACKED_A_BYTES, _SMALLEST_PACKED_MC, _PACKED_MC_WITHOUT_PREFETCH = 3 << 20, 96, 192
# Where each term of A lies in a cache line of its own, no more than this stay cached from one tile to the next.
_MOST_SCATTERED_TERMS = 256
_MOST_TAPS_KEPT_WHOLE = 32
_MOST_ROWS_THAT_WAIT_FOR_B = 64
_PAGE = 4096
_WINOGRAD_MC = 66
# Each is as long as multiplying by so many more terms, columns and rows.
_RESULT_TRANSFORM_COST, _INPUT_TRANSFORM_COST = 10, 8
_WEIGHT_TRANSFORM_COST, _WEIGHT_TRANSFORM_COST_WITHOUT_PREFETCH = 5, 12
_TRANSFORMED_BYTES = 1 << 17


class ThinMethod(StrEnum):
    """How a product of few rows reads B, which is not worth packing for them."""

    FROZEN_PANELS = "frozen panels"  # B is packed already, and is widened in registers
    AXPY = "axpy"  # B is adjacent along its columns
    DOT = "dot products"  # B is adjacent along the depth


@dataclass(frozen=True)
class GemmSchedule:
    """A call with up to `thin_rows` rows takes the `thin` method in place of blocking.

    A micro-panel holds KC terms of each of `tc` taps, or of all taps if that is None. With `is_winograd`, MC counts
    squares of four pixels.
    """

    tile: Tile
    kc: int
    tc: int | None
    mc: int
    packs_a: bool
    thin: ThinMethod
    thin_rows: int
    is_winograd: bool = False

    def __str__(self) -> str:
        blocks = f"{self.tile.kernel.name}, MR {self.tile.mr}, NR {self.tile.nr}, KC {self.kc}"
        blocks += f" of {self.tc} taps" if self.tc else ""
        blocks += f", MC {self.mc}" + ", A packed" * self.packs_a + ", Winograd" * self.is_winograd
        return blocks + (f"; up to {self.thin_rows} rows by {self.thin}" if self.thin_rows else "")


def choose_schedule(contraction: Contraction, target: Target) -> GemmSchedule:
    tile = tile_for(target, contraction.format, contraction.columns)
    if admits_winograd(contraction) and _winograd_wins(contraction, tile, target):
        return winograd_schedule(contraction, tile, target)
    return direct_schedule(contraction, tile, target)


def direct_schedule(
    contraction: Contraction, tile: Tile, target: Target, *, packs_a: bool | None = None
) -> GemmSchedule:
    """A micro-panel takes up to a third of the L2 cache."""
    line_bytes = tile.nr * contraction.result.dtype.itemsize
    lines = min(target.l2_bytes // 3 // line_bytes, LONGEST_SUM)
    if contraction.tap_sizes and hint(contraction.lhs.strides[-1]) * contraction.lhs.dtype.itemsize >= CACHE_LINE:
        lines = min(lines, _MOST_SCATTERED_TERMS)
    packs_a = _packs_a(contraction, tile) if packs_a is None else packs_a
    mc = _mc(contraction, target, packs_a)
    if not target.prefetches_into_l1 and _gains_from_short_panels(contraction, tile, target, mc, packs_a):
        lines = target.l1_bytes // 2 // line_bytes
    return GemmSchedule(tile, *depth_blocks(contraction, lines), mc, packs_a, *_thin_method(contraction, tile))


def _gains_from_short_panels(contraction: Contraction, tile: Tile, target: Target, mc: int, packs_a: bool) -> bool:
    """Micro-panels that stay in the L1 cache need no prefetching. But A, read in short pieces, must then be in L2."""
    a, rows = contraction.lhs, min(mc, typical(contraction.rows))
    if rows * hint(contraction.depth) * a.dtype.itemsize > _room_for_a(target):
        return False
    if packs_a or contraction.packed is None or contraction.tap_sizes:
        return packs_a
    # Rows that lie whole pages apart all fall into one set of the L1 cache, and evict B from it.
    evicts_b = hint(a.strides[-2]) * a.dtype.itemsize % _PAGE == 0
    return rows > tile.mr and (rows <= _MOST_ROWS_THAT_WAIT_FOR_B or not evicts_b)


def _room_for_a(target: Target) -> int:
    return target.l2_bytes * 3 // 4


def depth_blocks(contraction: Contraction, lines: int) -> tuple[int, int | None]:
    """KC and TC for micro-panels of about so many lines."""
    depth, taps = contraction.depth, product(contraction.tap_sizes)
    # Long runs of a few taps read A best. But a live B is packed fastest with all its taps at once.
    is_kept_whole = contraction.packed is None and hint(taps) <= _MOST_TAPS_KEPT_WHOLE
    if isinstance(taps, int) and (is_kept_whole or taps * hint(depth) <= lines):
        return even_kc(depth, lines // taps), None
    kc = even_kc(depth, lines if isinstance(depth, int) else min(lines, typical(depth) + _KC_UNIT))
    most_taps = max(lines // kc, 1)
    return kc, -(-taps // -(-taps // most_taps)) if isinstance(taps, int) else most_taps


def even_kc(depth: Index, longest: int) -> int:
    """A known depth is cut evenly."""
    longest = max(longest, _KC_UNIT)
    if not isinstance(depth, int):
        return longest
    blocks = -(-depth // longest)
    return min(-(-depth // (blocks * _KC_UNIT)) * _KC_UNIT, depth)


def admits_winograd(contraction: Contraction) -> bool:
    """Whether it is a 3 x 3 convolution of floats whose window moves by one pixel, with channels adjacent."""
    a, is_float = contraction.lhs, contraction.result.dtype.is_floating_point
    if contraction.tap_sizes != (3, 3) or len(contraction.row_sizes) != 3 or not isinstance(contraction.depth, int):
        return False
    if any(axis.stride != 1 or axis.dilation != 1 for axis in contraction.border):
        return False
    return is_float and contraction.format.k_step == 1 and a.strides[2:4] == a.strides[4:6] and a.strides[-1] == 1


def _winograd_wins(contraction: Contraction, tile: Tile, target: Target) -> bool:
    """Both forms are priced in rows of the micro-kernel, for one k of one micro-panel."""
    images, height, width = map(typical, contraction.row_sizes)
    squares, depth, columns = (
        images * -(-height // 2) * -(-width // 2),
        hint(contraction.depth),
        hint(contraction.columns),
    )
    transforms = 1 + _RESULT_TRANSFORM_COST / depth + _INPUT_TRANSFORM_COST / columns
    weights = _WEIGHT_TRANSFORM_COST if target.prefetches_into_l1 else _WEIGHT_TRANSFORM_COST_WITHOUT_PREFETCH
    cost = 16 * (max(squares, tile.mr) * transforms + weights)
    return cost < 9 * images * height * width


def winograd_schedule(contraction: Contraction, tile: Tile, target: Target) -> GemmSchedule:
    """The sixteen transformed micro-panels take up to a quarter of the L2 cache."""
    room = min(target.l2_bytes // 4, _TRANSFORMED_BYTES * (1 if target.l2_bytes <= 1 << 20 else 2))
    longest = room // (16 * tile.nr * contraction.result.dtype.itemsize)
    kc = even_kc(contraction.depth, min(longest, LONGEST_SUM))
    return GemmSchedule(tile, kc, None, _WINOGRAD_MC, False, ThinMethod.DOT, 0, is_winograd=True)


def _mc(contraction: Contraction, target: Target, packs_a: bool) -> int:
    """A short block keeps A in cache from one micro-panel to the next, but each block packs B again."""
    itemsize, mc = contraction.result.dtype.itemsize, _LARGEST_MC
    if hint(contraction.rhs.numel) * itemsize <= target.l2_bytes // 2:
        mc = _MC_WHEN_B_IS_CACHED_AND_FROZEN if contraction.packed else _MC_WHEN_B_IS_CACHED
    if contraction.packed is not None:
        mc = _cached_mc(contraction, target) or mc
    if packs_a:
        mc = min(mc, max(_PACKED_A_BYTES // (hint(contraction.depth) * itemsize), _SMALLEST_PACKED_MC))
        mc = mc if target.prefetches_into_l1 else min(mc, _PACKED_MC_WITHOUT_PREFETCH)
    return min(mc, contraction.rows) if isinstance(contraction.rows, int) else mc


def _cached_mc(contraction: Contraction, target: Target) -> int | None:
    """A frozen B costs little to pass again, so a tall A is cut into blocks that stay in the L2 cache."""
    fitting = _room_for_a(target) // (hint(contraction.terms) * contraction.result.dtype.itemsize)
    if not target.prefetches_into_l1:
        is_tall = typical(contraction.rows) >= 4 * _CACHED_MC and not contraction.tap_sizes
        return _CACHED_MC if is_tall and fitting >= _CACHED_MC else None
    # Zen gains only a few percent, and none if B has to be widened or fetched from memory again for each block.
    is_tall, is_cached = hint(contraction.rows) >= 4 * _CACHED_MC, hint(contraction.rhs_bytes) <= target.l3_bytes // 2
    if not is_tall or not is_cached or contraction.rhs.dtype.itemsize < 4:
        return None
    return _CACHED_MC if fitting >= _CACHED_MC else _CACHED_MC // 2


def may_pack_a(contraction: Contraction) -> bool:
    return contraction.lhs.rank == 3 and contraction.lhs.strides[1] == 1 and contraction.packed is None


def _packs_a(contraction: Contraction, tile: Tile) -> bool:
    """A weight's gradient has a transposed A. Read in place, each step of its sum would touch another page."""
    is_read_often = hint(contraction.columns) >= _FEWEST_PANELS_TO_PACK_A * tile.nr
    return may_pack_a(contraction) and hint(contraction.lhs.strides[-1]) > 4 * tile.mr and is_read_often


def _thin_method(contraction: Contraction, tile: Tile) -> tuple[ThinMethod, int]:
    a, b = contraction.lhs, contraction.rhs
    if contraction.packed is not None:
        return ThinMethod.FROZEN_PANELS, tile.mr
    if contraction.tap_sizes:
        return ThinMethod.DOT, 0
    if a.strides[-1] == b.strides[-1] == 1:
        return ThinMethod.DOT, MOST_DOT_ROWS
    return (ThinMethod.AXPY, tile.mr) if b.strides[1] == 1 else (ThinMethod.DOT, 0)
