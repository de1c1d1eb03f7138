"""Emits a contraction with its epilogue: shares its tasks among threads, and picks the method for its rows."""

from collections.abc import Callable

from fusewright.cpu.gemm.blocked import multiply_blocked, multiply_frozen_panels
from fusewright.cpu.gemm.frame import MOST_AXPY_PANELS, GemmFrame
from fusewright.cpu.gemm.rhs_panels import RhsBlock
from fusewright.cpu.gemm.schedule import GemmSchedule, ThinMethod
from fusewright.cpu.gemm.thin import multiply_by_axpy, multiply_by_dots
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index
from fusewright.ir.contraction import ContractionKernel
from fusewright.llvm.builder import Function
from fusewright.llvm.ssa import Value
from fusewright.llvm.target import Target

# With fewer tasks than this for each thread, a count that does not divide evenly leaves threads idle for long.
_TASKS_PER_THREAD = 12

# Emits one task: the whole depth of some columns of B, times the rows of A from the first up to the last.
Method = Callable[[GemmFrame, RhsBlock, Value, Value], None]
# Each with how many micro-panels wide its tasks may be.
_THIN_METHODS: dict[ThinMethod, tuple[Method, int]] = {
    ThinMethod.FROZEN_PANELS: (multiply_frozen_panels, 1),
    ThinMethod.AXPY: (multiply_by_axpy, MOST_AXPY_PANELS),
    ThinMethod.DOT: (multiply_by_dots, 1),
}


def emit_contraction(
    name: str, kernel: ContractionKernel, schedule: GemmSchedule, target: Target
) -> tuple[Function, Index]:
    """The function, and the scratch that each of its threads needs."""
    frame = KernelFrame(name, kernel, target)
    gemm, rows = GemmFrame(frame, kernel, schedule), kernel.contraction.rows
    if less_equal(rows, schedule.thin_rows):
        _each_task(frame, gemm, *_THIN_METHODS[schedule.thin])
    elif less_equal(schedule.thin_rows + 1, rows) or not schedule.thin_rows:
        _each_task(frame, gemm, multiply_blocked, 1)
    else:
        is_thin = frame.values.index(rows) <= schedule.thin_rows
        with frame.builder.when(is_thin):
            _each_task(frame, gemm, *_THIN_METHODS[schedule.thin])
        with frame.builder.when(~is_thin):
            _each_task(frame, gemm, multiply_blocked, 1)
    return frame.finish(), gemm.scratch_bytes


def _ceil_div(dividend: Value, divisor: Value) -> Value:
    return (dividend + divisor - 1) // divisor


def _each_task(frame: KernelFrame, gemm: GemmFrame, method: Method, most_panels: int) -> None:
    """Tasks are numbered by batch, then by block of rows, then by block of columns. A thread takes consecutive ones."""
    builder, index, contraction, tile = frame.builder, frame.values.index, gemm.contraction, gemm.tile
    threads, rows, columns = frame.threads, index(contraction.rows), index(contraction.columns)
    column_blocks, batch = index(arith.ceil_div(contraction.columns, tile.nr)), index(contraction.batch)
    nc = builder.integer(tile.nr)
    if most_panels > 1:
        # As few blocks as give each thread the same number.
        wanted = _ceil_div(column_blocks, threads * most_panels) * threads
        nc = _ceil_div(column_blocks, wanted) * tile.nr
        column_blocks = _ceil_div(columns, nc)
    row_blocks = index(arith.ceil_div(contraction.rows, gemm.schedule.mc))
    tasks = batch * row_blocks * column_blocks
    is_uneven = (tasks < threads * _TASKS_PER_THREAD) & (tasks % threads).ne(0) & (rows >= threads * (2 * tile.mr))
    row_blocks = builder.max(builder.select(is_uneven, _ceil_div(row_blocks, threads) * threads, row_blocks), 1)
    mc = (_ceil_div(rows, row_blocks) + (tile.mr - 1)) // tile.mr * tile.mr
    with builder.loop(*frame.share(batch * row_blocks * column_blocks)) as task:
        column, first = task % column_blocks * nc, task // column_blocks % row_blocks * mc
        width, depth = builder.min(columns - column, nc), index(contraction.depth)
        with builder.when(first < rows):
            block = RhsBlock(task // column_blocks // row_blocks, column, width, builder.integer(0), depth)
            method(gemm, block, first, builder.min(first + mc, rows))
