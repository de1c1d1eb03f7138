"""The right-hand side of a contraction, as panels that the micro-kernel reads line by line.

A panel is `[tap][k][column]` for one tile's width of columns. Live operands are packed into scratch
as they are needed. Frozen ones come packed, as `runtime/packing.py` describes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from fusewright.cpu import dtypes
from fusewright.cpu.builder import CACHE_LINE
from fusewright.cpu.expressions import ExpressionEmitter
from fusewright.cpu.microkernel import Tile
from fusewright.cpu.transpose import WIDEST_BLOCK, emit_transpose
from fusewright.cpu.values import I8, I64, U64, Value
from fusewright.ir import arith
from fusewright.ir.contraction import Contraction
from fusewright.ir.index import Index, Var, product
from fusewright.runtime.packing import HEADER_BYTES, STORAGE_TYPES


@dataclass(frozen=True)
class Block:
    """Which part of the right-hand side: `width` columns and `count` values of k, from the given starts."""

    batch: Value
    column: Value
    width: Value
    k: Value
    count: Value


@dataclass(frozen=True)
class Panel:
    pointer: Value
    lines_per_tap: Value
    dtype: torch.dtype


@dataclass(frozen=True)
class Lookahead:
    """Memory to fetch while computing: `start + k * step + number * gap` for a few numbers."""

    start: Value
    step: Value
    gap: Value


class Panels:
    def __init__(self, values: ExpressionEmitter, contraction: Contraction, tile: Tile, scratch: Value, depth: Index):
        self._values, self._builder, self._contraction = values, values.builder, contraction
        self._tile, self._scratch, self._dtype = tile, scratch, contraction.result.dtype
        self._taps = product(contraction.tap_sizes)
        self._lines_per_tap = depth + WIDEST_BLOCK
        self.scratch_bytes = self._lines_per_tap * self._taps * tile.width * self._dtype.itemsize

    def _in_scratch(self) -> Panel:
        return Panel(self._scratch, self._values.index(self._lines_per_tap), self._dtype)

    def _line_address(self, panel: Panel, tap: Value, k: Value) -> Value:
        return panel.pointer.advance(
            dtypes.memory_type(panel.dtype), (tap * panel.lines_per_tap + k) * self._tile.width
        )

    def line(self, panel: Panel, tap: Value, k: Value) -> list[Value]:
        stored, lanes = dtypes.memory_type(panel.dtype), self._tile.vector.lanes
        start = self._line_address(panel, tap, k)
        raw = (
            self._builder.load(stored.times(lanes), start.advance(stored, at))
            for at in range(0, self._tile.width, lanes)
        )
        return [dtypes.from_memory(each, panel.dtype) for each in raw]

    def source(self, batch: Value, column: Value, k: Value, tap: Value | None = None) -> Value:
        """The address of an element of a live right-hand side."""
        rhs, sizes = self._contraction.rhs, self._contraction.tap_sizes
        at = {Var(rhs.sizes[0]): batch, Var(rhs.sizes[1]): column, Var(rhs.sizes[-1]): k}
        at[Var(self._taps)] = tap if tap is not None else self._builder.integer(0)
        batch_axis, column_axis, k_axis, tap_axis = at
        with self._values.at(at):
            index = rhs.address([batch_axis, column_axis, *arith.unflatten(tap_axis, sizes), k_axis])
            return self._values.address(rhs.buffer, index)

    def _stored_type(self) -> Value:
        assert self._contraction.packed is not None
        return self._builder.load(I64, self._values.pointers[self._contraction.packed])

    def _frozen(self, block: Block, itemsize: Value | int) -> Value:
        contraction, index, width = self._contraction, self._values.index, self._tile.width
        assert contraction.packed is not None
        first_column = block.batch * index(arith.round_up(contraction.columns, width)) + block.column
        offset = first_column * index(self._taps * contraction.depth) + block.k * width
        return self._values.pointers[contraction.packed].advance(I8, offset * itemsize + HEADER_BYTES)

    def _each_frozen(self, block: Block, dtypes_: list[torch.dtype], emit: Callable[[Panel], None]) -> None:
        for dtype in dtypes_:
            with self._builder.when(self._stored_type().eq(STORAGE_TYPES.index(dtype))):
                emit(Panel(self._frozen(block, dtype.itemsize), self._values.index(self._contraction.depth), dtype))

    @property
    def _narrow_types(self) -> list[torch.dtype]:
        stored = self._contraction.rhs.dtype
        return [torch.bfloat16, torch.float16] if stored == torch.float32 else [stored] if stored != self._dtype else []

    def in_place(self, block: Block, emit: Callable[[Panel], None]) -> None:
        """Emits code for a frozen panel as it is stored, once for each type that it may have."""
        self._each_frozen(block, list(dict.fromkeys([self._contraction.rhs.dtype, *self._narrow_types])), emit)

    def widened(self, block: Block) -> Panel:
        """The panel in the type of the sums, copied to scratch unless it is stored that way."""
        builder, scratch = self._builder, self._in_scratch()
        if self._contraction.packed is None:
            (self._pack_transposing if self.runs_along_depth else self._pack_lines)(block)
            return scratch
        pointer = builder.variable(self._frozen(block, self._dtype.itemsize))
        lines = builder.variable(self._values.index(self._contraction.depth))

        def widen(panel: Panel) -> None:
            with builder.loop(0, self._values.extent(self._taps)) as tap, builder.loop(0, block.count) as k:
                builder.store(builder.concatenate(self.line(panel, tap, k)), self._line_address(scratch, tap, k))
            pointer.value, lines.value = scratch.pointer, scratch.lines_per_tap

        self._each_frozen(block, self._narrow_types, widen)
        return Panel(pointer.value, lines.value, self._dtype)

    @property
    def runs_along_depth(self) -> bool:
        """Whether each column is one run of memory with k outermost, as in a linear or convolution weight."""
        rhs = self._contraction.rhs
        sizes, strides = ((each[-1], *each[2:-1]) for each in (rhs.sizes, rhs.strides))
        expected = arith.row_major_strides(sizes)
        return all(size == 1 or got == want for size, got, want in zip(sizes, strides, expected, strict=True))

    def _pack_transposing(self, block: Block) -> None:
        rhs, scratch, taps = self._contraction.rhs, self._in_scratch(), self._values.index(self._taps)

        def store(row: Value, column: Value, values: Value) -> None:
            tap, k = ((each(row.to(U64), taps.to(U64))).to(I64) for each in (Value.__mod__, Value.__floordiv__))
            place = self._line_address(scratch, tap, k).advance(self._tile.vector, column)
            self._builder.store(dtypes.from_memory(values, rhs.dtype), place)

        source, stride = self.source(block.batch, block.column, block.k), self._values.index(rhs.strides[1])
        shape = (block.count * taps, block.width)
        emit_transpose(self._builder, dtypes.memory_type(rhs.dtype), source, stride, shape, store)

    def _pack_lines(self, block: Block) -> None:
        builder, rhs, width = self._builder, self._contraction.rhs, self._tile.width
        stored, mask = dtypes.memory_type(rhs.dtype), builder.first_lanes(block.width, width)
        with builder.loop(0, self._values.extent(self._taps)) as tap, builder.loop(0, block.count) as k:
            source = self.source(block.batch, block.column, block.k + k, tap)
            if rhs.strides[1] != 1:
                source = source.advance(stored, builder.vector(I64, range(width)) * self._values.index(rhs.strides[1]))
            line = builder.load(stored.times(width), source, None if self._is_never_short else mask)
            builder.store(dtypes.from_memory(line, rhs.dtype), self._line_address(self._in_scratch(), tap, k))

    @property
    def _is_never_short(self) -> bool:
        return arith.is_multiple(self._contraction.columns, self._tile.width)

    def lookahead(self, block: Block, visit: Value, visits: Value, lines: int) -> Lookahead:
        """The share of the next panel that one of the `visits` passes over this one fetches, `lines` per k."""
        builder, contraction, width = self._builder, self._contraction, self._tile.width
        itemsize, taps = builder.integer(contraction.rhs.dtype.itemsize), self._values.index(self._taps)
        if contraction.packed is not None:
            if self._narrow_types:
                itemsize = builder.select(self._stored_type().eq(STORAGE_TYPES.index(torch.float32)), itemsize, 2)
            start = self._frozen(block, itemsize).advance(I8, block.count * taps * width * itemsize)
        elif self.runs_along_depth:
            start = self.source(block.batch, block.column + width, builder.integer(0))
            start = start.advance(I8, block.k * taps * width * itemsize)
        else:
            start = self.source(block.batch, block.column + width, block.k)
            last = max(width * contraction.rhs.dtype.itemsize - CACHE_LINE, 0)
            start = start.advance(I8, builder.min(visit * (lines * CACHE_LINE), last))
            return Lookahead(
                start, self._values.index(contraction.rhs.strides[-1]) * itemsize, builder.integer(CACHE_LINE)
            )
        step = builder.min((itemsize * width + visits - 1) // visits, lines * CACHE_LINE)
        return Lookahead(start.advance(I8, visit * block.count * taps * step), step, step // lines)

    def fetch_share(self, block: Block, visit: Value, visits: Value) -> None:
        """Asks for that same share at once, and for each line of it only once."""
        builder, line_bytes = self._builder, self._tile.width * self._contraction.rhs.dtype.itemsize
        lines = -(-line_bytes // CACHE_LINE)
        whole = self.lookahead(block, builder.integer(0), builder.integer(1), lines)
        count = block.count * self._values.index(self._taps)
        each = (count + visits - 1) // visits
        with builder.loop(visit * each, builder.min((visit + 1) * each, count)) as k:
            for number in range(lines):
                builder.prefetch(whole.start, k * whole.step + whole.gap * number, level=2)
