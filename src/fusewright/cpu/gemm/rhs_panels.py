"""B as micro-panels, which the micro-kernel reads line by line.

A live B is packed into scratch as it is needed. A frozen one comes packed. `packing.py` draws the layout of both.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fusewright.cpu import dtypes
from fusewright.cpu.expressions import ExpressionEmitter, Lanes
from fusewright.cpu.families import family_of
from fusewright.cpu.gemm.packing import HEADER_BYTES, STORAGE_TYPES, PackedLayout, narrow_types, shared_columns
from fusewright.cpu.gemm.schedule import GemmSchedule
from fusewright.cpu.transpose import WIDEST_BLOCK, emit_transpose
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, hint, product
from fusewright.ir.routines.contraction import Contraction
from fusewright.ir.routines.operands import Decoded
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.ssa import I8, I64, U64, Value

# How far ahead of its use B is asked into the L1 cache from the L2 cache.
BYTES_AHEAD_IN_CACHE = 1024


@dataclass(frozen=True)
class RhsBlock:
    """A part of B: `width` columns, `depth` values of k and `taps` taps, from the given starts."""

    batch: Value
    column: Value
    width: Value
    k: Value
    depth: Value
    tap: Value | int
    taps: Value | int


@dataclass(frozen=True)
class MicroPanel:
    """Where a micro-panel lies, and in which dtype.

    Its lines are `width` elements apart. If that is less than NR, the next columns are `stride` elements on.
    """

    pointer: Value
    lines_per_tap: Value
    dtype: torch.dtype
    width: int
    stride: Value | int = 0
    codes_of: RhsBlock | None = None  # if it holds codes that are still to be decoded


class TileCount(NamedTuple):
    """Which of the tiles that read a micro-panel this is, how many there are, and how many to expect when compiling."""

    number: Value
    total: Value
    typical: int = 1


@dataclass(frozen=True)
class PrefetchStream:
    """Memory to ask for while computing: a cache line at each of the `starts`, `step` bytes further on for each k."""

    starts: list[Value]
    step: Value

    def prefetch(self, k: Value) -> None:
        for start in self.starts:
            start.builder.prefetch(start, k * self.step, level=2)


class RhsPanels:
    def __init__(self, values: ExpressionEmitter, contraction: Contraction, schedule: GemmSchedule, scratch: Value):
        tile = schedule.tile
        self._schedule = schedule
        self._values = values
        self._builder = values.builder
        self._contraction = contraction
        self._tile = tile
        self._scratch = scratch
        self._dtype = contraction.result.dtype
        if contraction.packed is None:
            values.pointers[contraction.rhs.buffer] = values.pointers[contraction.rhs_memory]
        self._taps = product(contraction.tap_sizes)
        is_shared = contraction.packed is not None and self._builder.target.panel_bytes is not None
        width, multiple = shared_columns(contraction, self._builder.target) if is_shared else (tile.nr, tile.nr)
        self._layout = PackedLayout(contraction.columns, self._taps * contraction.depth, multiple, width)
        self._narrow_types = narrow_types(contraction.rhs.dtype)
        self._lines_per_tap = schedule.kc + WIDEST_BLOCK * self._runs_along_depth  # transposing writes whole blocks
        self._lines_in_scratch = self._lines_per_tap * (schedule.tc or self._taps)
        self.scratch_bytes = self._lines_in_scratch * max(tile.nr, width) * self._dtype.itemsize

    @property
    def _is_split(self) -> bool:
        """Whether a line of the micro-panel lies in several pieces."""
        return self._layout.width < self._tile.nr

    def _in_scratch(self) -> MicroPanel:
        index = self._values.index
        width = self._layout.width
        stride = index(self._lines_in_scratch * width) if self._is_split else 0
        return MicroPanel(self._scratch, index(self._lines_per_tap), self._dtype, width, stride)

    @property
    def _frozen_stride(self) -> Value | int:
        return self._values.index(self._layout.lines * self._layout.width) if self._is_split else 0

    def _line_address(self, panel: MicroPanel, tap: Value, k: Value) -> Value:
        return panel.pointer.advance(dtypes.memory_type(panel.dtype), (tap * panel.lines_per_tap + k) * panel.width)

    def _column_of(self, panel: MicroPanel, line: Value, column: int) -> Value:
        piece, within = divmod(column, panel.width)
        return line.advance(dtypes.memory_type(panel.dtype), panel.stride * piece + within if piece else within)

    def line(self, panel: MicroPanel, tap: Value, k: Value) -> list[Value]:
        stored = dtypes.memory_type(panel.dtype)
        lanes = self._tile.vector.lanes
        start = self._line_address(panel, tap, k)
        places = (self._column_of(panel, start, at) for at in range(0, self._tile.nr, lanes))
        raw = (self._builder.load(stored.times(lanes), each) for each in places)
        if panel.codes_of is None:
            return [dtypes.widened(each, panel.dtype, self._tile.vector) for each in raw]
        return [self._decoded(each, panel.codes_of, tap, at * lanes) for at, each in enumerate(raw)]

    def vector(self, panel: MicroPanel, tap: Value, at: Value) -> Value:
        """Loads one vector from a panel that is `widened`, where `at` is `k * NR + column`."""
        nr = self._tile.nr
        offset = at
        if panel.width != nr:
            column = at & nr - 1
            piece, within = column >> panel.width.bit_length() - 1, column & panel.width - 1
            offset = (at >> nr.bit_length() - 1) * panel.width + piece * panel.stride + within
        start = self._line_address(panel, tap, self._builder.integer(0))
        return self._builder.load(self._tile.vector, start.advance(self._tile.vector.element, offset))

    def _decoded(self, codes: Value, block: RhsBlock, tap: Value, offset: int) -> Value:
        decoding = self._contraction.rhs_format
        assert isinstance(decoding, Decoded)
        point = dict(zip(decoding.axes, (block.batch, tap + block.tap, block.column + offset), strict=True))
        with self._values.at(point, Lanes(decoding.axes[-1], codes.type.lanes, None)):
            self._values.known[decoding.code] = codes
            return self._values.value(decoding.value)

    @property
    def outgrows_l1(self) -> bool:
        """Whether each tile has to fetch the micro-panel anew from the L2 cache."""
        lines = self._schedule.kc * (self._schedule.tc or hint(self._taps))
        return lines * self._tile.nr * self._dtype.itemsize > self._builder.target.l1_bytes // 2

    def prefetch_line(self, panel: MicroPanel, tap: Value, k: Value, bytes_ahead: int) -> None:
        if family_of(self._builder.target).prefetches_panels:
            line = self._line_address(panel, tap, k)
            nr = self._tile.nr
            for column in range(0, nr, min(CACHE_LINE // panel.dtype.itemsize, panel.width)):
                self._builder.prefetch(self._column_of(panel, line, column), bytes_ahead * panel.width // nr)

    def source(self, batch: Value, column: Value, k: Value, tap: Value | None = None) -> Value:
        """The address of an element of a live right-hand side."""
        rhs = self._contraction.rhs
        sizes = self._contraction.tap_sizes
        at = {Var(rhs.sizes[0]): batch, Var(rhs.sizes[1]): column, Var(rhs.sizes[-1]): k}
        at[Var(self._taps)] = tap if tap is not None else self._builder.integer(0)
        batch_axis, column_axis, k_axis, tap_axis = at
        with self._values.at(at):
            index = rhs.address([batch_axis, column_axis, *arith.unflatten(tap_axis, sizes), k_axis])
            return self._values.address(rhs.buffer, index)

    def _stored_type(self) -> Value:
        assert self._contraction.packed is not None
        return self._builder.load(I64, self._values.pointers[self._contraction.packed])

    def _frozen(self, block: RhsBlock, itemsize: Value | int) -> Value:
        packed = self._contraction.packed
        index = self._values.index
        layout = self._layout
        assert packed is not None
        column = block.column
        line = index(self._contraction.depth) * block.tap + block.k
        offset = line * layout.width
        if layout.width > self._tile.nr:
            first = column & -layout.width
            offset += column & layout.width - 1
            column = first
        offset += (block.batch * index(layout.padded_columns) + column) * index(layout.lines)
        return self._values.pointers[packed].advance(I8, offset * itemsize + HEADER_BYTES)

    def frozen_columns(self, first: Value, stop: Value) -> tuple[Value, Value]:
        """Where the panels of the first matrix start and stop that hold these columns."""
        zero = self._builder.integer(0)
        width = self._layout.width
        start, end = (
            self._frozen(RhsBlock(zero, column & -width, zero, zero, zero, 0, 0), self._stored_itemsize())
            for column in (first, stop + (width - 1))
        )
        return start, end

    def _each_frozen(self, block: RhsBlock, dtypes_: list[torch.dtype], emit: Callable[[MicroPanel], None]) -> None:
        for dtype in dtypes_:
            with self._builder.when(self._stored_type().eq(STORAGE_TYPES.index(dtype))):
                start = self._frozen(block, dtype.itemsize)
                codes_of = block if isinstance(self._contraction.rhs_format, Decoded) else None
                lines = self._values.index(self._contraction.depth)
                emit(MicroPanel(start, lines, dtype, self._layout.width, self._frozen_stride, codes_of))

    def as_stored(self, block: RhsBlock) -> MicroPanel:
        """A frozen panel that is known to have the type of the sums."""
        start = self._frozen(block, self._dtype.itemsize)
        lines = self._values.index(self._contraction.depth)
        return MicroPanel(start, lines, self._dtype, self._layout.width, self._frozen_stride)

    def in_place(self, block: RhsBlock, emit: Callable[[MicroPanel], None]) -> None:
        """Emits code for a frozen panel as it is stored, once for each type that it may have."""
        self._each_frozen(block, list(dict.fromkeys([self._contraction.rhs.dtype, *self._narrow_types])), emit)

    def widened(self, block: RhsBlock, is_there: Value | None = None) -> MicroPanel:
        """The panel in the type of the sums, copied to scratch unless it is stored that way.

        `is_there` may say that a frozen one has been copied already.
        """
        builder = self._builder
        scratch = self._in_scratch()
        if self._contraction.packed is None:
            (self._pack_transposing if self._runs_along_depth else self._pack_lines)(block)
            return scratch
        pointer = builder.variable(self._frozen(block, self._dtype.itemsize))
        lines = builder.variable(self._values.index(self._contraction.depth))
        stride = builder.variable(builder.integer(self._frozen_stride))

        def widen(panel: MicroPanel) -> None:
            taps = block.taps if is_there is None else builder.select(is_there, builder.integer(0), block.taps)
            with builder.loop(0, taps) as tap, builder.loop(0, block.depth) as k:
                line = self._line_address(scratch, tap, k)
                for number, vector in enumerate(self.line(panel, tap, k)):
                    builder.store(vector, self._column_of(scratch, line, number * vector.type.lanes))
            pointer.value = scratch.pointer
            lines.value = scratch.lines_per_tap
            stride.value = builder.integer(scratch.stride)

        self._each_frozen(block, self._narrow_types, widen)
        return MicroPanel(pointer.value, lines.value, self._dtype, scratch.width, stride.value)

    @property
    def _runs_along_depth(self) -> bool:
        """Whether each column is one run of memory with k outermost, as in a linear or convolution weight."""
        rhs = self._contraction.rhs
        sizes = (rhs.sizes[-1], *rhs.sizes[2:-1])
        strides = (rhs.strides[-1], *rhs.strides[2:-1])
        expected = arith.row_major_strides(sizes)
        is_one_run = all(size == 1 or got == want for size, got, want in zip(sizes, strides, expected, strict=True))
        return is_one_run and self._schedule.tc is None

    def _pack_transposing(self, block: RhsBlock) -> None:
        rhs = self._contraction.rhs
        scratch = self._in_scratch()
        taps = self._values.index(self._taps)

        def store(row: Value, column: Value, values: Value) -> None:
            tap = (row.to(U64) % taps.to(U64)).to(I64)
            k = (row.to(U64) // taps.to(U64)).to(I64)
            place = self._line_address(scratch, tap, k).advance(self._tile.vector, column)
            self._builder.store(dtypes.widened(values, rhs.dtype, self._tile.vector), place)

        source = self.source(block.batch, block.column, block.k)
        stride = self._values.index(rhs.strides[1])
        shape = (block.depth * taps, block.width)
        emit_transpose(self._builder, dtypes.memory_type(rhs.dtype), source, stride, shape, store)

    def _pack_lines(self, block: RhsBlock) -> None:
        builder = self._builder
        rhs = self._contraction.rhs
        width = self._tile.nr
        stored = dtypes.memory_type(rhs.dtype)
        mask = builder.first_lanes(block.width, width)
        with builder.loop(0, block.taps) as tap, builder.loop(0, block.depth) as k:
            source = self.source(block.batch, block.column, block.k + k, tap + block.tap)
            if rhs.strides[1] != 1:
                source = source.advance(stored, builder.vector(I64, range(width)) * self._values.index(rhs.strides[1]))
            line = builder.load(stored.times(width), source, None if self._is_never_short else mask)
            builder.store(
                dtypes.widened(line, rhs.dtype, self._tile.vector), self._line_address(self._in_scratch(), tap, k)
            )

    @property
    def _is_never_short(self) -> bool:
        return arith.is_multiple(self._contraction.columns, self._tile.nr)

    @property
    def is_frozen_in_one_piece(self) -> bool:
        return self._contraction.packed is not None and not self._is_split

    def _stored_itemsize(self) -> Value:
        itemsize = self._builder.integer(self._contraction.rhs.dtype.itemsize)
        if self._contraction.packed is None or self._contraction.rhs.dtype != torch.float32:
            return itemsize
        return self._builder.select(self._stored_type().eq(STORAGE_TYPES.index(torch.float32)), itemsize, 2)

    def _prefetches_per_iteration(self, tiles: TileCount, steps: int) -> int:
        return -(-self._tile.nr * self._contraction.rhs.dtype.itemsize * steps // (CACHE_LINE * tiles.typical))

    def _share_of(self, start: Value, lines: Value, tiles: TileCount, steps: int) -> PrefetchStream:
        """One tile's share of so many adjacent lines of B."""
        count = self._prefetches_per_iteration(tiles, steps)
        line_bytes = self._stored_itemsize() * self._tile.nr
        step = self._builder.min((line_bytes + tiles.total - 1) // tiles.total, count * CACHE_LINE // steps)
        start = start.advance(I8, tiles.number * lines * step)
        return PrefetchStream([start.advance(I8, step * steps // count * at) for at in range(count)], step)

    def prefetch_next_depth(self, block: RhsBlock, tiles: TileCount, steps: int) -> PrefetchStream:
        """One tile's share of the next KC of one frozen tap. After the last comes the first of the next columns."""
        builder = self._builder
        k = block.k + block.depth
        is_last = k.eq(self._values.index(self._contraction.depth))
        column = builder.select(is_last, block.column + self._tile.nr, block.column)
        following = replace(block, column=column, k=builder.select(is_last, builder.integer(0), k))
        return self._share_of(self._frozen(following, self._stored_itemsize()), block.depth, tiles, steps)

    def prefetch_stream(self, block: RhsBlock, tiles: TileCount, steps: int) -> PrefetchStream:
        """One tile's share of the next micro-panel, or of its source. It is asked once in `steps` values of k."""
        builder = self._builder
        contraction = self._contraction
        nr = self._tile.nr
        itemsize = self._stored_itemsize()
        taps = block.taps
        if contraction.packed is not None:
            ahead = block.depth * taps
            if self._is_split:
                # The next KC lies in several pieces, so all of this micro-panel's share out the one after it.
                done = self._values.index(contraction.depth) * block.tap + block.k * taps
                block = replace(block, k=builder.integer(0), tap=0)
                ahead = self._values.index(self._layout.lines) + done
            elif self._taps != 1 and self._schedule.tc is None:
                # The next KC lies in a piece for each tap, so all of this micro-panel's share out the one after it.
                ahead = self._values.index(self._layout.lines) + block.k * taps - block.k
            start = self._frozen(block, itemsize).advance(I8, ahead * nr * itemsize)
        elif self._runs_along_depth:
            start = self.source(block.batch, block.column + nr, builder.integer(0))
            start = start.advance(I8, block.k * taps * nr * itemsize)
        else:
            # Each k has its NR columns elsewhere. The tiles share out the cache lines of those for a whole iteration.
            start = self.source(block.batch, block.column + nr, block.k, builder.integer(block.tap))
            step = self._values.index(contraction.rhs.strides[-1]) * itemsize
            lines = -(-nr * contraction.rhs.dtype.itemsize // CACHE_LINE)
            count = self._prefetches_per_iteration(tiles, steps)
            shares = [builder.min(tiles.number * count + at, lines * steps - 1) for at in range(count)]
            offsets = [each // lines * step + each % lines * CACHE_LINE for each in shares]
            return PrefetchStream([start.advance(I8, each) for each in offsets], step)
        return self._share_of(start, block.depth * taps, tiles, steps)
