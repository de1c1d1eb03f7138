"""What every method of multiplying floats or words shares: micro-panels of B, and the blocks of the depth."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from fusewright.cpu.families import FAMILIES, family_of
from fusewright.cpu.gemm.border import ZeroPixel
from fusewright.cpu.gemm.lhs_panels import LhsPanels
from fusewright.cpu.gemm.prepared_rows import RowRun
from fusewright.cpu.gemm.rhs_panels import RhsBlock, RhsPanels
from fusewright.cpu.gemm.schedule import GemmSchedule
from fusewright.cpu.gemm.tiles import TileFrame
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Var, hint, product
from fusewright.ir.routines.contraction import ContractionKernel
from fusewright.llvm.builder import CACHE_LINE, Variable
from fusewright.llvm.ssa import Value

# How many micro-panels wide a task of the axpy method may be. It keeps MR rows of sums for each.
MOST_AXPY_PANELS = 16
_MOST_DOT_ROWS = max(each.most_dot_rows for each in FAMILIES.values())
# As a share of the product. It pays for compiling a micro-kernel once more.
_LEAST_SAVING = 0.05


class GemmFrame(TileFrame):
    """The state that a product's methods share.

    Scratch holds B's micro-panel, then the sums, then a pixel of zeros or A's micro-panels, if either is needed.
    """

    def __init__(self, frame: KernelFrame, kernel: ContractionKernel, schedule: GemmSchedule) -> None:
        contraction = kernel.contraction
        tile = schedule.tile
        super().__init__(frame, kernel, tile.vector, tile.mr, tile.nr)
        self.schedule = schedule
        self.tile = tile
        self.sum_dtype = contraction.result.dtype
        self.splits_depth = schedule.tc is not None or not less_equal(contraction.depth, schedule.kc)
        steps = family_of(self.builder.target).unrolled_steps
        self.has_whole_iterations = all(arith.is_multiple(each, steps) for each in (contraction.depth, schedule.kc))
        self.b = RhsPanels(self.values, contraction, schedule, frame.scratch)
        self.scratch_bytes = arith.round_up(self.b.scratch_bytes, CACHE_LINE)
        rows_of_sums = max(schedule.mc if self.splits_depth else 0, _MOST_DOT_ROWS, MOST_AXPY_PANELS * tile.mr)
        self.sums = self.reserve((rows_of_sums + 2 * tile.mr) * tile.nr)
        self.zero_pixel = None
        if contraction.border:
            room = self.reserve(hint(contraction.depth))
            self.zero_pixel = ZeroPixel(self.values, contraction, tile.vector, room)
        self.packed_a = LhsPanels(self.values, contraction, tile, schedule.mc) if schedule.packs_a else None

    def pack_rows(self, packed_a: LhsPanels) -> None:
        def pack(run: RowRun, panels: Value) -> None:
            packed_a.pack(self.a(run.batch, run.first, self.builder.integer(0)), run.first, run.stop, panels)

        self.prepare_rows(self.reserve_bytes(packed_a.scratch_bytes), packed_a.place_of, pack)

    def rows_of_a(self, block: RhsBlock, rows: Sequence[Value]) -> Callable[[Value], list[Value]]:
        """A function from a tap to where each of these rows has the block's first term."""
        contraction = self.contraction
        zero_pixel = self.zero_pixel
        starts = [self.a(block.batch, row, block.k) for row in rows]
        corners = [] if zero_pixel is None else [zero_pixel.window_corner(row) for row in rows]
        tap_axis = Var(product(contraction.tap_sizes))
        tap_strides = contraction.lhs.strides[1 + len(contraction.row_sizes) : -1]

        def rows_at(tap: Value) -> list[Value]:
            with self.values.at({tap_axis: tap}):
                offset = self.values.index(arith.dot(arith.unflatten(tap_axis, contraction.tap_sizes), tap_strides))
            addresses = [start.advance(self.element, offset) for start in starts]
            if zero_pixel is None:
                return addresses
            within = zero_pixel.within_window(tap)
            places = (list(map(Value.__add__, corner, within)) for corner in corners)
            return list(map(zero_pixel.unless_inside, addresses, places))

        return rows_at

    def whole_depth(self, batch: Value) -> RhsBlock:
        """All the terms of a matrix of the batch, for work on A, which has no columns."""
        zero = self.builder.integer(0)
        taps = self.values.extent(product(self.contraction.tap_sizes))
        return RhsBlock(batch, zero, zero, zero, self.values.index(self.contraction.depth), 0, taps)

    @contextmanager
    def each_depth_block(self, whole: RhsBlock) -> Iterator[RhsBlock]:
        """The micro-panels that make up a task's part of B."""
        builder = self.builder
        kc = self.schedule.kc
        tc = self.schedule.tc
        with (
            builder.loop(0, whole.taps, tc) if tc else nullcontext(0) as tap,
            builder.loop(0, self.values.extent(self.contraction.depth), kc) as k,
        ):
            taps = builder.min(builder.integer(whole.taps) - tap, tc) if tc else whole.taps
            yield replace(whole, k=k, depth=builder.min(whole.depth - k, kc), tap=tap, taps=taps)

    def store_sums(self, block: RhsBlock, sums: list[list[Variable]], out: Value) -> None:
        """Stores rows NR apart, or adds them to what the blocks before this one left there."""
        builder = self.builder
        is_first = (block.k + block.tap).eq(0)
        placed = [
            (total.value, out.advance(self.element, row * self.tile.nr + number * self.tile.vector.lanes))
            for row, vectors in enumerate(sums)
            for number, total in enumerate(vectors)
        ]
        if self.splits_depth:
            with builder.when(~is_first):
                for total, place in placed:
                    builder.store(total + builder.load(self.tile.vector, place), place)
        with builder.when(is_first):
            for total, place in placed:
                builder.store(total, place)

    def each_width(self, block: RhsBlock, emit: Callable[[int], None]) -> None:
        """Emits a tile of each number of vectors. The last micro-panel gets a narrower one if that saves enough."""
        columns = self.contraction.columns
        tile = self.tile
        last = -(-(columns % tile.nr) // tile.vector.lanes) if isinstance(columns, int) else 0
        if not last or (tile.vectors - last) * tile.vector.lanes < hint(columns) * _LEAST_SAVING:
            emit(tile.vectors)
            return
        if hint(columns) > tile.nr:
            with self.builder.when(block.width.eq(tile.nr)):
                emit(tile.vectors)
        with self.builder.when(block.width < tile.nr):
            emit(last)
