"""Emits a scheduled kernel as one LLVM function.

    i32 kernel(ptr arguments, ptr scratch, i64 thread, i64 threads)

`arguments` holds one 64-bit word for each input, output and symbol, in that order. The result is a
set of `Fault` bits. No pointer is marked `noalias`, because an output may take an input's place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

from fusewright.cpu import dtypes
from fusewright.cpu.expressions import ExpressionEmitter, Lanes
from fusewright.cpu.families import family_of
from fusewright.cpu.loops.accumulate import TERMS_PER_PARTIAL, Accumulator
from fusewright.cpu.loops.interleave import store_interleaved
from fusewright.cpu.loops.tree import (
    AxisLoop,
    Node,
    Prefetch,
    Reduction,
    Schedule,
    Shared,
    Statements,
    Transpose,
    TransposingLoop,
    Variant,
    descendants,
)
from fusewright.cpu.quantised.rounding import round_row
from fusewright.cpu.transpose import emit_transpose
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Var, hint
from fusewright.ir.buffer import Buffer
from fusewright.ir.kernel import Kernel, Statement
from fusewright.ir.routines.contraction import Contraction, ContractionKernel
from fusewright.ir.routines.views import OnViews
from fusewright.ir.steps import AnyKernel
from fusewright.llvm.builder import CACHE_LINE, Builder, Function
from fusewright.llvm.ssa import I8, I32, I64, PTR, U64, Value
from fusewright.llvm.target import Target

KERNEL_PARAMETERS = (PTR, PTR, I64, I64)


class KernelFrame:
    """What every kernel starts from: its arguments, its scratch and its share of the work."""

    def __init__(self, name: str, kernel: AnyKernel, target: Target) -> None:
        self.builder = builder = Builder(target, name, KERNEL_PARAMETERS, I32)
        arguments, self.scratch, self.thread, self.threads = builder.parameters
        self.values = ExpressionEmitter(builder)
        self.locals = frozenset(kernel.locals if isinstance(kernel, Kernel | ContractionKernel) else ())
        buffers = kernel.inputs + kernel.outputs
        for number, buffer in enumerate(buffers):
            self.values.pointers[buffer] = builder.load(PTR, arguments.advance(I64, number))
        for number, symbol in enumerate(kernel.symbols, len(buffers)):
            self.values.known[symbol] = builder.load(I64, arguments.advance(I64, number))
        self._arguments = arguments
        self._argument_count = len(buffers) + len(kernel.symbols)
        self.shares_scratch = False
        self.lists_spans = False
        routine = kernel.contraction if isinstance(kernel, ContractionKernel) else kernel
        if isinstance(routine, Contraction | OnViews) and not less_equal(1, routine.written_elements):
            with builder.when(self.values.index(routine.written_elements) < 1, rarely=True):
                builder.leave(builder.constant(I32, 0))

    def take_sharing_word(self) -> Value:
        """Makes this a kernel that shares its scratch, and gives the further argument that `KernelHandle` describes."""
        self.shares_scratch = True
        return self.builder.load(I64, self._arguments.advance(I64, self._argument_count))

    def share(self, total: Value, threads: Value | None = None) -> tuple[Value, Value]:
        """This thread's run of `range(total)`. The first threads take one more than the others."""
        threads = self.threads if threads is None else threads
        each = (total.to(U64) // threads.to(U64)).to(I64)
        spare = total - each * threads
        start, stop = (each * part + self.builder.min(part, spare) for part in (self.thread, self.thread + 1))
        return start, stop

    def run_block(self, statements: tuple[Statement, ...], streamed: tuple[Statement, ...] = ()) -> None:
        """Emits statements at the current point. Stores that are `streamed` must be aligned, and need a `fence`."""
        _LoopEmitter(self, streamed).body([Statements(statements)])

    def hoist_epilogue(self, kernel: ContractionKernel) -> None:
        """Emits what the epilogue needs of the current columns, for all the rows to come."""
        self.values.hoist(kernel.epilogue.values, (), {*kernel.locals, *kernel.outputs})

    def finish_sum(self, kernel: ContractionKernel, row: Value, total: Value) -> None:
        """Emits the epilogue for one row of the current columns."""
        with self.values.at({kernel.axes[1]: row}):
            self.values.known[expr.load(kernel.total, 0)] = total
            self.run_block(kernel.epilogue.statements)

    def fence(self) -> None:
        """Makes streamed stores visible to other threads, with which they are not otherwise ordered."""
        self.builder.statement("fence seq_cst")

    def finish(self) -> Function:
        return self.builder.finish(self.values.status.value)


def emit_kernel(name: str, kernel: Kernel, variants: Sequence[Variant], target: Target) -> Function:
    frame = KernelFrame(name, kernel, target)
    for variant in variants:
        with nullcontext() if variant.applies == 1 else frame.builder.when(frame.values.index(variant.applies).ne(0)):
            _emit_schedule(frame, variant.schedule)
    return frame.finish()


def _emit_schedule(frame: KernelFrame, schedule: Schedule) -> None:
    frame.locals = schedule.locals
    for local, offset in schedule.scratch.items():
        frame.values.pointers[local] = frame.scratch.advance(I8, frame.values.index(offset))
        frame.values.interleaving[local] = schedule.rows_per_vector
    _LoopEmitter(frame).body(schedule.body)
    if any(isinstance(node, AxisLoop) and node.streamed for node in descendants(schedule.body)):
        frame.fence()


def _always_run(body: Sequence[Node]) -> Iterator[Statement]:
    for node in body:
        if isinstance(node, Statements):
            yield from node.statements
        elif isinstance(node, Reduction) or (isinstance(node, AxisLoop) and less_equal(1, node.axis.extent)):
            yield from _always_run(node.body)


def _written(body: tuple[Node, ...]) -> set[Buffer]:
    nodes = list(descendants(body))
    stored = {statement.buffer for node in nodes if isinstance(node, Statements) for statement in node.statements}
    return stored | {node.tile for node in nodes if isinstance(node, Transpose)}


class _LoopEmitter:
    def __init__(self, frame: KernelFrame, streamed: tuple[Statement, ...] = ()) -> None:
        self._frame = frame
        self._values = frame.values
        self._builder = frame.builder
        self._locals = frame.locals
        self._accumulators: dict[Buffer, Accumulator] = {}
        self._streamed = streamed

    def body(self, body: Sequence[Node]) -> None:
        for node in body:
            match node:
                case Statements():
                    self._block(node)
                case AxisLoop():
                    self._loop(node)
                case Shared():
                    self._shared(node)
                case Reduction():
                    self._reduction(node)
                case Transpose():
                    self._transpose_into_scratch(node)
                case TransposingLoop():
                    self._transposing_loop(node)

    def _block(self, block: Statements) -> None:
        values = self._values
        stores = []
        for each in block.prefetched:
            self._prefetch(each)
        for statement in block.statements:
            if (row := statement.rounded) is not None:
                round_row(values.address(row, 0), values.address(statement.buffer, statement.index), hint(row.numel))
                continue
            value = values.value(statement.value)
            if statement.combine is not None:
                count, mask = (values.lanes.count, values.lanes.mask) if values.lanes else (1, None)
                self._accumulators[statement.buffer].add(value.splat(count), mask)
                continue
            if statement.buffer in self._locals:
                values.known[expr.load(statement.buffer, statement.index)] = value
            if statement.buffer in values.pointers:
                stores.append((statement, value))
        for statement, value in store_interleaved(values, stores):
            values.store(statement.buffer, statement.index, value, streamed=statement in self._streamed)

    def _prefetch(self, prefetch: Prefetch) -> None:
        values = self._values
        lanes = self._values.lanes
        nbytes = (lanes.count if lanes else 1) * prefetch.buffer.dtype.itemsize // prefetch.points_per_element
        with values.scope(lanes and Lanes(lanes.axis, 1, None)) if prefetch.points_per_element > 1 else nullcontext():
            start = values.address(prefetch.buffer, prefetch.index)
        for offset in range(0, nbytes, CACHE_LINE):
            self._builder.prefetch(start, offset, prefetch.level)

    def _reduction(self, reduction: Reduction) -> None:
        rows = self._values.lanes
        is_long = not less_equal(reduction.terms, TERMS_PER_PARTIAL)
        self._accumulators = {
            statement.buffer: Accumulator(
                self._builder,
                statement,
                rows.count if rows else reduction.lanes,
                across_lanes=not rows,
                is_long=is_long,
            )
            for statement in reduction.statements
        }
        with self._values.scope():
            self.body(reduction.body)
        for buffer, accumulator in self._accumulators.items():
            self._values.known[expr.load(buffer, 0)] = accumulator.result()
        self._accumulators = {}

    def _transpose_into_scratch(self, node: Transpose) -> None:
        tile = self._values.pointers[node.tile]

        def store(row: Value, column: Value, line: Value) -> None:
            self._builder.store(line, tile.advance(line.type.element, row * node.pitch + column))

        self._transpose(node, store)

    def _transposing_loop(self, loop: TransposingLoop) -> None:
        builder = self._builder
        values = self._values
        node = loop.transpose
        rows, columns = values.index(node.rows), values.index(node.columns)

        def run(row: Value, column: Value, line: Value) -> None:
            lanes = Lanes(loop.column, line.type.lanes, builder.first_lanes(columns - column, line.type.lanes))
            with builder.when(row < rows), values.at({loop.row: row, loop.column: column}, lanes):
                from_tile = expr.load(node.tile, loop.row * node.pitch + loop.column)
                values.known[from_tile] = dtypes.from_memory(line, node.tile.dtype)
                self.body(loop.body)

        self._transpose(node, run)

    def _transpose(self, node: Transpose, store: Callable[[Value, Value, Value], None]) -> None:
        values = self._values
        element = dtypes.memory_type(node.source.dtype)
        source = values.address(node.source, node.start)
        shape = values.index(node.rows), values.index(node.columns)
        stride = values.index(node.stride)
        prefetches = family_of(self._builder.target).prefetches_transposed_blocks
        emit_transpose(self._builder, element, source, stride, shape, store, prefetches=prefetches)

    def _hoist(self, body: tuple[Node, ...]) -> None:
        statements = [each for each in _always_run(body) if each.rounded is None]
        self._values.hoist((each.value for each in statements), (each.index for each in statements), _written(body))

    def _shared(self, node: Shared) -> None:
        builder = self._builder
        values = self._values
        flat = Var(arith.points(node.axes))
        start, stop = self._frame.share(values.index(flat.extent))
        with builder.when(start < stop):
            self._hoist(node.body)
            with builder.loop(start, stop) as position:
                values.known[flat] = position
                for axis, at in zip(node.axes, arith.unflatten(flat, arith.extents(node.axes)), strict=True):
                    values.known[axis] = values.index(at)
                self.body(node.body)

    def _loop(self, loop: AxisLoop) -> None:
        builder = self._builder
        values = self._values
        extent = values.extent(loop.axis.extent)
        with builder.when(builder.integer(extent) > 0):
            self._hoist(loop.body)
            if loop.lanes == 1:
                self._steps(loop, 0, extent)
                return
            start = self._peel(loop, builder.integer(extent)) if loop.streamed else 0
            stop = ((extent - start) & -loop.lanes) + start
            self._steps(loop, start, stop)
            self._streamed = ()
            if isinstance(stop, int) and isinstance(extent, int):
                self._fixed_tail(loop, stop, extent - stop)
            elif loop.streamed or not arith.is_multiple(loop.axis.extent, loop.lanes):
                self._masked_steps(loop, stop, extent)

    def _point(self, loop: AxisLoop, at: Value, lanes: int, active: Value | int | None = None) -> None:
        mask = None if active is None else self._builder.first_lanes(active, lanes)
        with self._values.scope(Lanes(loop.axis, lanes, mask, active) if loop.lanes > 1 else None):
            self._values.known[loop.axis] = at
            self.body(loop.body)

    def _steps(self, loop: AxisLoop, start: Value | int, stop: Value | int) -> None:
        builder = self._builder
        if isinstance(stop, int) and stop == 0:
            return
        flushed = [each for each in self._accumulators.values() if each.needs_flushing]
        if not flushed or not isinstance(loop.body[0], Statements):
            with builder.loop(start, stop, loop.lanes) as at:
                self._point(loop, at, loop.lanes)
                for accumulator in flushed:
                    accumulator.flush()
            return
        run = TERMS_PER_PARTIAL * loop.lanes
        with builder.loop(start, stop, run) as first:
            with builder.loop(first, builder.min(first + run, stop), loop.lanes) as at:
                self._point(loop, at, loop.lanes)
            for accumulator in flushed:
                accumulator.flush()

    def _fixed_tail(self, loop: AxisLoop, start: int, count: int) -> None:
        lanes = 1 << max(count - 1, 0).bit_length()
        if count == lanes:
            self._point(loop, self._builder.integer(start), lanes)
        elif 0 < count <= self._builder.target.lanes(32):
            self._point(loop, self._builder.integer(start), lanes, count)
        elif count:
            self._masked_steps(loop, start, start + count)

    def _masked_steps(self, loop: AxisLoop, start: Value | int, stop: Value | int) -> None:
        lanes = min(loop.lanes, self._builder.target.lanes(32))
        with self._builder.loop(start, stop, lanes) as at:
            self._point(loop, at, lanes, self._builder.integer(stop) - at)

    def _peel(self, loop: AxisLoop, extent: Value) -> Value:
        """Runs up to the first point whose streamed stores are aligned, and returns that point."""
        builder = self._builder
        values = self._values
        with values.scope():
            values.known[loop.axis] = builder.integer(0)
            addresses = [values.address(each.buffer, each.index).to(I64) for each in loop.streamed]
        sizes = [each.buffer.dtype.itemsize for each in loop.streamed]
        start = (-addresses[0] & (CACHE_LINE - 1)) // sizes[0]
        # Stores that never line up together leave the whole loop to the masked steps.
        for address, size in zip(addresses, sizes, strict=True):
            aligned = ((address + start * size) & (CACHE_LINE - 1)).eq(0)
            start = builder.select(aligned, start, extent)
        start = builder.min(start, extent)
        self._masked_steps(loop, 0, start)
        self._streamed = loop.streamed
        return start
