"""MC rows of a transposed A, packed into micro-panels: `[tile][k][MR rows]`."""

from fusewright.cpu.expressions import ExpressionEmitter
from fusewright.cpu.gemm.microkernels import Tile
from fusewright.ir.algebra import arith
from fusewright.ir.contraction import Contraction
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import I64, Value

_STEPS_AT_ONCE = 8
_LARGEST_MR = 8


class LhsPanels:
    """A thread keeps its block for as long as its tasks use the same one."""

    def __init__(self, values: ExpressionEmitter, contraction: Contraction, tile: Tile, scratch: Value, mc: int):
        self._values, self._builder, self._lhs = values, values.builder, contraction.lhs
        self._mr, self._element, self._scratch = tile.mr, tile.vector.element, scratch
        itemsize = contraction.lhs.dtype.itemsize
        # The extra line takes what the last store spills, and spreads the tiles over the cache's sets.
        self._pitch = contraction.depth * tile.mr + CACHE_LINE // itemsize
        self.scratch_bytes = arith.round_up(self._pitch * -(-mc // tile.mr) * itemsize, CACHE_LINE)
        self._held = [self._builder.variable(self._builder.integer(-1)) for _ in range(2)]

    def pack(self, source: Value, first: Value, stop: Value) -> None:
        """`source` is the address of row `first`. The last tile is padded with zeros."""
        builder, index, element, mr = self._builder, self._values.index, self._element, self._mr
        wanted, wide = (source.to(I64), first), element.times(_LARGEST_MR)
        with builder.when(self._held[0].value.ne(wanted[0]) | self._held[1].value.ne(wanted[1])):
            self._held[0].value, self._held[1].value = wanted
            depth, stride, pitch = index(self._lhs.sizes[-1]), index(self._lhs.strides[-1]), index(self._pitch)
            with builder.loop(0, depth, _STEPS_AT_ONCE) as start, builder.loop(0, stop - first, mr) as row:
                into, present = self._scratch.advance(element, row // mr * pitch), stop - first - row
                mask = builder.first_lanes(present, wide.lanes)
                with builder.loop(start, builder.min(start + _STEPS_AT_ONCE, depth)) as k:
                    place = source.advance(element, k * stride + row)
                    builder.prefetch(place.advance(element, stride * _STEPS_AT_ONCE), level=2)
                    builder.store(builder.load(wide, place, mask), into.advance(element, k * mr))

    def starts(self, number: Value, k: Value, height: int) -> list[Value]:
        """Where each row of a tile has its term `k`. Its next term is MR further on."""
        start = number * self._values.index(self._pitch) + k * self._mr
        return [self._scratch.advance(self._element, start + at) for at in range(height)]
