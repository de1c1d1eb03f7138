"""Emits scatters and scans.

Threads share only the independent axes, so every element sees its points in order at any thread count. Lanes run
along the innermost of those axes if the buffer does.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from fusewright.cpu import dtypes, elementwise
from fusewright.cpu.expressions import Lanes
from fusewright.cpu.loops.emit import KernelFrame
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Lookup, Var, atoms, coefficient
from fusewright.ir.axes import indices_in, joined
from fusewright.ir.ordered import Ordered, Scatter
from fusewright.llvm.builder import Function
from fusewright.llvm.ssa import BOOL, U64, Value
from fusewright.llvm.target import Target


def emit_ordered(name: str, kernel: Ordered, target: Target) -> Function:
    # Each axis that is left costs a division for every row.
    indices = [kernel.index, *indices_in([kernel.value, *expr.lookup_values(kernel.index)])]
    axes, joining = joined(kernel.axes, indices)
    return _OrderedEmitter(KernelFrame(name, kernel, target), replace(kernel.rewritten(joining), axes=axes)).run()


class _OrderedEmitter:
    def __init__(self, frame: KernelFrame, kernel: Ordered) -> None:
        self._frame = frame
        self._builder = frame.builder
        self._values = frame.values
        self._kernel = kernel
        regular = arith.replace_atoms(kernel.index, lambda atom: 0 if isinstance(atom, Lookup) else atom)
        has_columns = bool(kernel.axes) and coefficient(regular, kernel.axes[-1]) == 1
        self._rows, self._column = (kernel.axes[:-1], kernel.axes[-1]) if has_columns else (kernel.axes, Var(1))
        self._lanes = 2 * frame.builder.target.lanes(32) if has_columns else 1

    def run(self) -> Function:
        builder = self._builder
        values = self._values
        kernel = self._kernel
        row = Var(arith.points(self._rows))
        columns = values.index(self._column.extent)
        rows = values.index(row.extent)
        # Rows are cut into strips of columns only if there are too few to go round.
        strips = (self._frame.threads - 1) // builder.max(rows, 1) + 1 if self._lanes > 1 else builder.integer(1)
        width = ((columns + strips - 1) // strips + (self._lanes - 1)) & -self._lanes
        with builder.loop(*self._frame.share(rows * strips)) as task, values.at({row: task // strips}):
            for axis, at in zip(self._rows, arith.unflatten(row, arith.extents(self._rows)), strict=True):
                values.known[axis] = values.index(at)
            first = builder.min(task % strips * width, columns)
            strip = first, builder.min(first + width, columns)
            if isinstance(kernel, Scatter):
                self._scatter(kernel, *strip)
            else:
                self._each_vector(*strip, self._scan)
        return self._frame.finish()

    @contextmanager
    def _in_order(self) -> Iterator[None]:
        with ExitStack() as loops:
            for axis in self._kernel.reduced:
                at = loops.enter_context(self._builder.loop(0, self._values.extent(axis.extent)))
                loops.enter_context(self._values.at({axis: at}))
            yield

    def _each_vector(self, first: Value, stop: Value, emit: Callable[[Lanes], None]) -> None:
        builder = self._builder
        count = self._lanes

        def vector(at: Value, mask: Value | None) -> None:
            lanes = Lanes(self._column, count, mask)
            with self._values.at({self._column: at}, lanes):
                emit(lanes)

        whole = first + ((stop - first) & -count)
        with builder.loop(first, whole, count) as at:
            vector(at, None)
        if not arith.is_multiple(self._column.extent, count):
            with builder.when(whole < stop):
                vector(whole, builder.first_lanes(stop - whole, count))

    def _scatter(self, scatter: Scatter, first: Value, stop: Value) -> None:
        with self._builder.when(first < stop), self._in_order():
            self._values.hoist([scatter.value, *expr.lookup_values(scatter.index)], [scatter.index], {scatter.buffer})
            self._each_vector(first, stop, functools.partial(self._store_if_in_range, scatter))

    def _store_if_in_range(self, scatter: Scatter, lanes: Lanes) -> None:
        builder = self._builder
        values = self._values
        valid = builder.constant(BOOL, True)
        for atom in atoms(scatter.index):
            if isinstance(atom, Lookup):
                values.index(atom)  # reports a bad one
                valid &= values.value(atom.value).to(U64) < values.index(atom.bound).to(U64)
        stored = values.value(scatter.stored)
        if valid.type.lanes > 1:
            lanes = replace(lanes, mask=valid if lanes.mask is None else valid & lanes.mask)
        with builder.when(builder.any(valid)), values.scope(lanes):
            values.store(scatter.buffer, scatter.index, stored)

    def _scan(self, lanes: Lanes) -> None:
        values = self._values
        scan = self._kernel
        dtype = self._kernel.value.dtype
        assert scan.combine is not None
        total = self._builder.variable(values.value(scan.combine.identity(dtype)).splat(lanes.count))
        with self._in_order():
            total.value = elementwise.apply(scan.combine.op, [total.value, values.value(scan.value)])
            values.store(scan.buffer, scan.index, dtypes.cast(total.value, dtype, scan.buffer.dtype))
