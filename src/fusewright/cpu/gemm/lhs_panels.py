"""MC rows of a transposed A, packed into micro-panels: `[tile][k][MR rows]`."""

from fusewright.cpu.expressions import ExpressionEmitter
from fusewright.cpu.gemm.microkernels import Tile
from fusewright.ir.routines.contraction import Contraction
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import Value

_STEPS_AT_ONCE = 8
_LARGEST_MR = 8


class LhsPanels:
    def __init__(self, values: ExpressionEmitter, contraction: Contraction, tile: Tile, mc: int):
        self._values = values
        self._builder = values.builder
        self._lhs = contraction.lhs
        self._mr = tile.mr
        self._element = tile.vector.element
        itemsize = contraction.lhs.dtype.itemsize
        # The extra line takes what the last store spills, and spreads the tiles over the cache's sets.
        self._pitch = contraction.depth * tile.mr + CACHE_LINE // itemsize
        self.scratch_bytes = self._pitch * -(-mc // tile.mr) * itemsize

    def place_of(self, panels: Value, row: Value) -> Value:
        """The address of the micro-panel that starts with this row."""
        return panels.advance(self._element, row // self._mr * self._values.index(self._pitch))

    def pack(self, source: Value, first: Value, stop: Value, panels: Value) -> None:
        """Packs the rows from `first`, whose address is `source`, up to `stop`. The last tile is padded with zeros."""
        builder = self._builder
        index = self._values.index
        element = self._element
        mr = self._mr
        wide = element.times(_LARGEST_MR)
        depth = index(self._lhs.sizes[-1])
        stride = index(self._lhs.strides[-1])
        with builder.loop(0, depth, _STEPS_AT_ONCE) as start, builder.loop(0, stop - first, mr) as row:
            into = self.place_of(panels, row)
            present = stop - first - row

            def copy(k: Value, mask: Value | None) -> None:
                place = source.advance(element, k * stride + row)
                builder.prefetch(place.advance(element, stride * _STEPS_AT_ONCE))
                builder.store(builder.load(wide, place, mask), into.advance(element, k * mr))

            is_whole = (present >= wide.lanes) & (start + _STEPS_AT_ONCE <= depth)
            with builder.when(is_whole):
                for at in range(_STEPS_AT_ONCE):
                    copy(start + at, None)
                for offset in range(0, _STEPS_AT_ONCE * mr * element.bits // 8, CACHE_LINE):
                    builder.prefetch(into.advance(element, (start + _STEPS_AT_ONCE) * mr), offset)
            with builder.when(~is_whole), builder.loop(start, builder.min(start + _STEPS_AT_ONCE, depth)) as k:
                copy(k, builder.first_lanes(present, wide.lanes))

    def starts(self, panels: Value, number: Value, k: Value, height: int) -> list[Value]:
        """Where each row of a tile has its term `k`. Its next term is MR further on."""
        start = number * self._values.index(self._pitch) + k * self._mr
        return [panels.advance(self._element, start + at) for at in range(height)]
