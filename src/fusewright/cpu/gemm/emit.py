"""Emits a contraction with its epilogue, by the method that suits its rows."""

import functools
from collections.abc import Callable

from fusewright.cpu.gemm.blocked import multiply_blocked, multiply_frozen_panels
from fusewright.cpu.gemm.frame import MOST_AXPY_PANELS, GemmFrame
from fusewright.cpu.gemm.rhs_panels import RhsBlock
from fusewright.cpu.gemm.schedule import GemmSchedule, ThinMethod
from fusewright.cpu.gemm.spans import answer_with_spans, has_large_weights
from fusewright.cpu.gemm.thin import multiply_by_axpy, multiply_by_dots
from fusewright.cpu.gemm.tiles import Emitted
from fusewright.cpu.int16.product import Int16Product
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.cpu.winograd.emit import Winograd
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, hint
from fusewright.ir.routines.contraction import ContractionKernel
from fusewright.llvm.ssa import I8, Value
from fusewright.llvm.target import Target

Method = Callable[[GemmFrame, RhsBlock, Value, Value], None]
# Each with how many micro-panels wide its tasks may be.
_THIN_METHODS: dict[ThinMethod, tuple[Method, int]] = {
    ThinMethod.FROZEN_PANELS: (multiply_frozen_panels, 1),
    ThinMethod.AXPY: (multiply_by_axpy, MOST_AXPY_PANELS),
    ThinMethod.DOT: (multiply_by_dots, 1),
}
_PANELS_THAT_DIVIDE_WELL = 16


def emit_contraction(name: str, kernel: ContractionKernel, schedule: GemmSchedule, target: Target) -> Emitted:
    frame = KernelFrame(name, kernel, target)
    contraction = kernel.contraction
    gemm = GemmFrame(frame, kernel, schedule)
    rows = contraction.rows
    shared_rows = _rows_to_share(gemm)
    _list_spans(frame, gemm, shared_rows)

    def thin() -> None:
        method, most_panels = _THIN_METHODS[schedule.thin]
        gemm.each_task(functools.partial(method, gemm), rows, schedule.thin_rows, schedule.mc, most_panels)

    def blocked() -> None:
        if gemm.packed_a is not None:
            gemm.pack_rows(gemm.packed_a)
        int16 = Int16Product(gemm) if schedule.is_int16 else None

        def task(block: RhsBlock, first: Value, stop: Value) -> None:
            if shared_rows != rows:
                index = frame.values.index
                stop = frame.builder.select(stop.eq(index(shared_rows)), index(rows), stop)
            multiply_blocked(gemm, int16, block, first, stop)

        gemm.each_task(task, shared_rows, schedule.tile.mr, schedule.mc)

    if schedule.is_winograd:
        winograd = Winograd(gemm)
        shared_rows = winograd.squares
        gemm.each_task(winograd.multiply, shared_rows, schedule.tile.mr, schedule.mc)
    elif less_equal(rows, schedule.thin_rows):
        thin()
        shared_rows = 1
    elif less_equal(schedule.thin_rows + 1, rows) or not schedule.thin_rows:
        blocked()
    else:
        is_thin = frame.values.index(rows) <= schedule.thin_rows
        # A thin product prepares nothing.
        prepares = schedule.packs_a or schedule.is_int16
        with frame.builder.when(is_thin & (frame.take_sharing_word() >= 0) if prepares else is_thin):
            thin()
        with frame.builder.when(~is_thin):
            blocked()
    return gemm.finish(shared_rows)


def _rows_to_share(gemm: GemmFrame) -> Index:
    """The rows that are counted into tasks. The last task of a column also takes any beyond those.

    Two tiles of rows take as long as reading a large frozen weight does. As two tasks, each would read it again.
    """
    contraction = gemm.contraction
    schedule = gemm.schedule
    rows = contraction.rows
    mr = schedule.tile.mr
    is_plain = contraction.packed is not None and not (schedule.is_int16 or schedule.packs_a or schedule.is_winograd)
    if not is_plain or not has_large_weights(contraction):
        return rows
    panels = -(-hint(contraction.columns) // schedule.nr)
    # The larger tasks must still divide well between two threads.
    if panels % 2 and panels < _PANELS_THAT_DIVIDE_WELL:
        return rows
    are_few = arith.clamp(2 * mr + 1 - rows, 2)
    return rows - are_few * arith.maximum(rows - mr, 0)


def _list_spans(frame: KernelFrame, gemm: GemmFrame, shared_rows: Index) -> None:
    """Where the weights of some columns lie in one piece: if they are frozen, or are a linear layer's own."""
    contraction = gemm.contraction
    schedule = gemm.schedule
    builder = frame.builder
    index = frame.values.index
    rhs = contraction.rhs

    def frozen(first: Value, stop: Value) -> list[tuple[Value, Value]]:
        return [gemm.b.frozen_columns(first, stop)]

    def live(first: Value, stop: Value) -> list[tuple[Value, Value]]:
        start = gemm.b.source(builder.integer(0), first, builder.integer(0))
        return [(start, start.advance(I8, (stop - first) * index(contraction.depth * rhs.dtype.itemsize)))]

    if schedule.is_winograd or not schedule.thin_rows:
        return
    if contraction.packed is not None:
        # More rows than are thin may read codes of 16 bits in their place.
        most_rows = min(schedule.thin_rows, schedule.mc) if schedule.is_int16 else schedule.mc
        answer_with_spans(frame, contraction, (schedule.tile.mr, schedule.nr), most_rows, frozen, shared_rows)
    elif schedule.thin is ThinMethod.DOT and rhs.strides[1] == contraction.depth:
        answer_with_spans(frame, contraction, (schedule.thin_rows, schedule.nr), schedule.thin_rows, live)
