"""Emits a contraction with its epilogue: shares its tasks among threads, and picks the method for its rows."""

from collections.abc import Callable
from typing import NamedTuple

from fusewright.cpu.gemm.blocked import multiply_blocked, multiply_frozen_panels
from fusewright.cpu.gemm.frame import MOST_AXPY_PANELS, GemmFrame
from fusewright.cpu.gemm.rhs_panels import RhsBlock
from fusewright.cpu.gemm.schedule import GemmSchedule, ThinMethod
from fusewright.cpu.gemm.thin import multiply_by_axpy, multiply_by_dots
from fusewright.cpu.gemm.winograd import Winograd
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, product
from fusewright.ir.contraction import ContractionKernel
from fusewright.llvm.builder import Function
from fusewright.llvm.ssa import Value
from fusewright.llvm.target import Target

# Emits one task: the whole depth of some columns of B, times the rows of A from the first up to the last.
Method = Callable[[GemmFrame, RhsBlock, Value, Value], None]
# Each with how many micro-panels wide its tasks may be.
_THIN_METHODS: dict[ThinMethod, tuple[Method, int]] = {
    ThinMethod.FROZEN_PANELS: (multiply_frozen_panels, 1),
    ThinMethod.AXPY: (multiply_by_axpy, MOST_AXPY_PANELS),
    ThinMethod.DOT: (multiply_by_dots, 1),
}


class Emitted(NamedTuple):
    """Each thread needs `scratch_bytes`, and no more than `tiles` of them can have anything to do."""

    function: Function
    scratch_bytes: Index
    tiles: Index


def emit_contraction(name: str, kernel: ContractionKernel, schedule: GemmSchedule, target: Target) -> Emitted:
    frame, contraction = KernelFrame(name, kernel, target), kernel.contraction
    gemm, rows = GemmFrame(frame, kernel, schedule), contraction.rows

    def thin() -> None:
        method, most_panels = _THIN_METHODS[schedule.thin]
        _each_task(frame, gemm, method, rows, schedule.thin_rows, most_panels)

    if schedule.is_winograd:
        winograd = Winograd(gemm)
        rows = winograd.squares
        _each_task(frame, gemm, lambda _, *task: winograd.multiply(*task), rows, schedule.tile.mr)
    elif less_equal(rows, schedule.thin_rows):
        thin()
        rows = 1
    elif less_equal(schedule.thin_rows + 1, rows) or not schedule.thin_rows:
        _each_task(frame, gemm, multiply_blocked, rows, schedule.tile.mr)
    else:
        is_thin = frame.values.index(rows) <= schedule.thin_rows
        with frame.builder.when(is_thin):
            thin()
        with frame.builder.when(~is_thin):
            _each_task(frame, gemm, multiply_blocked, rows, schedule.tile.mr)
    tiles = arith.ceil_div(rows, schedule.tile.mr) * arith.ceil_div(contraction.columns, schedule.tile.nr)
    return Emitted(frame.finish(), gemm.scratch_bytes, contraction.batch * tiles)


def _ceil_div(dividend: Value, divisor: Value) -> Value:
    return (dividend + divisor - 1) // divisor


def _each_task(
    frame: KernelFrame, gemm: GemmFrame, method: Method, rows: Index, tile_rows: int, most_panels: int = 1
) -> None:
    """Each thread takes an equal run of the tiles of C, which are numbered down each block of MC rows, then across:

     0  3  6  9      A task is the part of a thread's run that lies in one column of one block. So a few threads
     1  4  7 10      divide the columns, many divide the rows too, and none has over a tile more than another.
     2  5  8 11
    -----------
    12 14 16 18
    13 15 17 19
    """
    builder, index, contraction, nr = frame.builder, frame.values.index, gemm.contraction, gemm.tile.nr
    columns, across, nc = (
        index(contraction.columns),
        index(arith.ceil_div(contraction.columns, nr)),
        builder.integer(nr),
    )
    if most_panels > 1:
        # As few columns of tiles as give each thread the same number.
        nc = _ceil_div(across, _ceil_div(across, frame.threads * most_panels) * frame.threads) * nr
        across = _ceil_div(columns, nc)
    down = index(arith.ceil_div(rows, tile_rows))
    block_height = _ceil_div(down, index(arith.ceil_div(rows, gemm.schedule.mc)))
    depth, taps = index(contraction.depth), frame.values.extent(product(contraction.tap_sizes))
    start, stop = frame.share(index(contraction.batch) * down * across)
    position = builder.variable(start)
    with builder.when(start < stop), builder.repeat(lambda: position.value < stop):
        batch, in_matrix = position.value // (down * across), position.value % (down * across)
        top = in_matrix // (block_height * across) * block_height
        height, in_block = builder.min(down - top, block_height), in_matrix - top * across
        column, in_column = in_block // height * nc, in_block % height
        count = builder.min(height - in_column, stop - position.value)
        first = (top + in_column) * tile_rows
        block = RhsBlock(batch, column, builder.min(columns - column, nc), builder.integer(0), depth, 0, taps)
        method(gemm, block, first, builder.min(first + count * tile_rows, index(rows)))
        position.value = position.value + count
