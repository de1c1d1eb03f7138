"""Tiles a pointwise loop whose loads run across its stores, as in `x + y.T`.

Each tile of such an operand is first transposed into scratch, so that the loop over the tile is all adjacent accesses.
A short loop over cached data takes the lines straight from the registers instead, in one pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.cpu.families import family_of
from fusewright.cpu.loops.partition import cuts, pieces
from fusewright.cpu.loops.prefetch import comes_from_memory
from fusewright.cpu.loops.tree import Transpose
from fusewright.cpu.loops.vectorise import ACCESS_COSTS, SHORTEST_USEFUL_AXIS, typical_extent
from fusewright.cpu.transpose import WIDEST_BLOCK
from fusewright.ir import expr
from fusewright.ir.algebra.index import Index, Var, coefficient, variables
from fusewright.ir.axes import blocks_of
from fusewright.ir.buffer import Buffer
from fusewright.ir.expr import Expr
from fusewright.ir.kernel import Stage
from fusewright.ir.rewrite import Rewriter
from fusewright.llvm.target import Target

# Heights and widths of tiles. From memory, the transposed operand needs longer runs to stream well.
_SMALL_TILE = (16, 64)
_LARGE_TILE = (32, 128)
_UNCACHED_TILE = (128, 256)
_TILE_OF_ONE_PASS = WIDEST_BLOCK, 512
# One pass has a copy of the loop's body for each line of a block.
_COSTLIEST_ONE_PASS = 12
# With shorter axes most blocks of a tile are cut short, and a load for each lane is quicker.
_SHORTEST_AXIS_TO_CUT = 2 * WIDEST_BLOCK


@dataclass(frozen=True)
class Tiling:
    """`for outer: transposes; for row: for column: stage`. The last two `outer` axes count tiles."""

    outer: tuple[Var, ...]
    transposes: tuple[Transpose, ...]
    row: Var
    column: Var
    stage: Stage
    is_one_pass: bool


def find_tiling(axes: tuple[Var, ...], stages: Sequence[Stage], target: Target) -> Tiling | None:
    """Tiles for a loop whose last axis is vectorised, if a load that would be a gather is adjacent along another."""
    if len(stages) > 1 or stages[0].axes or typical_extent(axes[-1]) < SHORTEST_USEFUL_AXIS:
        return None
    gathers = [
        (buffer, index)
        for buffer, index in expr.loads(stages[0].values)
        if coefficient(index, axes[-1]) not in (None, *ACCESS_COSTS) and not expr.lookup_values(index)
    ]
    for axis in reversed(axes[:-1]):
        crossing = [(buffer, index) for buffer, index in gathers if coefficient(index, axis) == 1]
        if crossing and typical_extent(axis) >= SHORTEST_USEFUL_AXIS:
            return _tiling(axes, axis, stages[0], crossing, target)
    return None


def axis_that_hides_tiling(
    axes: tuple[Var, ...], stages: Sequence[Stage], most_pieces: int, target: Target
) -> Var | None:
    """An axis with a piece that can be tiled, as the width has where an image gets a border and is transposed."""
    if len(stages) > 1 or stages[0].axes or any(variables(axis.extent) for axis in axes):
        return None
    long_axes = [axis for axis in axes if typical_extent(axis) >= _SHORTEST_AXIS_TO_CUT]
    for axis in reversed(long_axes) if len(long_axes) > 1 and axes[-1] in long_axes else ():
        places = cuts(axis, stages, most_pieces)
        for own, rewriter in pieces(axis, places) if places else ():
            tiled = (*long_axes[:-1], *own) if axis is axes[-1] else (*own, axes[-1])
            if own and find_tiling(tiled, [stage.rewritten(rewriter) for stage in stages], target):
                return axis
    return None


def _suits_one_pass(transposed: list[Buffer], stage: Stage, target: Target) -> bool:
    """Whether to transpose in registers. The stores are then masked, which needs AVX-512 and cannot be streamed."""
    if not (target.has_avx512 and family_of(target).transposes_in_registers) or stage.cost > _COSTLIEST_ONE_PASS:
        return False
    return len(transposed) == 1 and not any(comes_from_memory(buffer, target) for buffer, _ in stage.accesses)


def _tile_sizes(transposed: list[Buffer], target: Target) -> tuple[int, int]:
    if comes_from_memory(transposed[0], target):
        return _UNCACHED_TILE
    height, width = _LARGE_TILE
    tile_bytes = height * (width + WIDEST_BLOCK) * sum(each.dtype.itemsize for each in transposed)
    return _LARGE_TILE if tile_bytes <= target.l1_bytes // 2 else _SMALL_TILE


def _tiling(
    axes: tuple[Var, ...], rows: Var, stage: Stage, crossing: list[tuple[Buffer, Index]], target: Target
) -> Tiling:
    columns = axes[-1]
    transposed = [buffer for buffer, _ in crossing]
    is_one_pass = _suits_one_pass(transposed, stage, target)
    height, width = _TILE_OF_ONE_PASS if is_one_pass else _tile_sizes(transposed, target)
    row_block, row = blocks_of(rows.extent, height)
    column_block, column = blocks_of(columns.extent, width)
    corner = Rewriter({rows: row_block * height, columns: column_block * width})
    # A pitch that is not a power of two spreads a tile's columns over the cache's sets.
    pitch = width + WIDEST_BLOCK
    transposes: dict[tuple[Buffer, Index], Transpose] = {}
    for buffer, index in crossing:
        tile = Buffer(f"{buffer.name}.tile", buffer.dtype, (height * pitch,), (1,))
        start = corner.index(index)
        stride = coefficient(index, columns) or 0
        transposes[buffer, index] = Transpose(tile, pitch, buffer, start, stride, row.extent, column.extent)

    def from_tile(buffer: Buffer, index: Index) -> Expr:
        found = transposes.get((buffer, index))
        return expr.load(found.tile, row * pitch + column) if found else expr.load(buffer, index)

    inside = Rewriter({rows: row_block * height + row, columns: column_block * width + column})
    stage = stage.rewritten(Rewriter(on_load=from_tile)).rewritten(inside)
    outer = (*(each for each in axes[:-1] if each is not rows), row_block, column_block)
    return Tiling(outer, tuple(transposes.values()), row, column, stage, is_one_pass)
