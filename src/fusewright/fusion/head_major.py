"""Has a projection store its result head by head, if attention alone reads it.

    as eager has it:   [row] [head] [feature]      a head's keys are short pieces of long rows, which attention copies
    head-major:        [head] [row] [feature]      they are one run, which it reads in place

Only the order within the buffer changes, so every access stays in its bounds. One product may hold Q, K and V.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple, cast

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, variables
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.control import with_steps
from fusewright.ir.kernel import Statement
from fusewright.ir.program import LoopProgram, Value, values_in
from fusewright.ir.routines.attention import Attention
from fusewright.ir.routines.contraction import ContractionKernel, MergedKernel
from fusewright.ir.routines.integer import IntegerConvolution
from fusewright.ir.steps import FusedStep, reads_of, writes_of

_WIDEST_VECTOR = 16  # an epilogue stores whole vectors, each of which must lie in one head


class _Layout(NamedTuple):
    rows: Index
    columns: int
    width: int  # of a head

    def place(self, row: Index, column: Index) -> Index:
        head = arith.floor_div(column, self.width)
        return (head * self.rows + row) * self.width + arith.mod(column, self.width)

    def moved(self, view: Strided) -> Strided | None:
        """The view of the same elements, if each of its other dimensions steps through either rows or heads."""
        if view.sizes[-1] != self.width or view.strides[-1] != 1 or not isinstance(view.offset, int):
            return None
        row, column = divmod(view.offset, self.columns)
        last_column = column
        strides = []
        for size, stride in zip(view.sizes[:-1], view.strides[:-1], strict=True):
            if (rows := arith.exact_quotient(stride, self.columns)) is not None:
                strides.append(self.place(rows, 0))
            elif isinstance(size, int) and isinstance(stride, int) and stride > 0 and stride % self.width == 0:
                strides.append(self.place(0, stride))
                last_column += (size - 1) * stride
            else:
                return None
        if column % self.width or last_column >= self.columns:
            return None
        return Strided(view.buffer, view.sizes, (*strides, 1), self.place(row, column))


def store_head_major(program: LoopProgram) -> LoopProgram:
    """Takes and gives a program whose steps are fused."""
    steps = cast(list[FusedStep], list(program.steps))
    operands = [view for step in steps if isinstance(step, Attention) for view in (step.query, step.key, step.value)]
    widths = {view.buffer: view.sizes[-1] for view in operands if view.strides[-2] != view.sizes[-1]}
    if not widths:
        return program
    seen_outside = {*program.inputs, *values_in(program.outputs)}
    users: dict[Value, list[int]] = defaultdict(list)
    for at, step in enumerate(steps):
        for value in {*reads_of(step), *writes_of(step)}:
            users[value].append(at)
    for buffer, width in widths.items():
        if buffer not in seen_outside and isinstance(width, int) and width % _WIDEST_VECTOR == 0:
            changed = _rearranged([steps[at] for at in users[buffer]], buffer, width)
            for at, step in zip(users[buffer], changed, strict=False):
                steps[at] = step
    return with_steps(program, steps)


def _rearranged(users: list[FusedStep], buffer: Buffer, width: int) -> list[FusedStep]:
    """All the steps that use a buffer, with that stored head-major. None of them, if it cannot be."""
    writer, *readers = users
    if not isinstance(writer, ContractionKernel | MergedKernel) or isinstance(writer, IntegerConvolution):
        return []
    parts = writer.parts if isinstance(writer, MergedKernel) else (writer,)
    stores = [(part, each) for part in parts for each in part.epilogue.statements if each.buffer is buffer]
    is_read = any(buffer in (*part.inputs, *dict(expr.loads(part.epilogue.values))) for part in parts)
    if is_read or len(stores) != 1 or (found := _stored_head_major(*stores[0], width)) is None:
        return []
    kernel, layout = found
    parts = tuple(kernel if part is stores[0][0] else part for part in parts)
    changed: list[FusedStep] = [replace(writer, parts=parts) if isinstance(writer, MergedKernel) else kernel]
    for reader in readers:
        if not isinstance(reader, Attention) or buffer in (*reader.outputs, *dict(expr.loads(reader.expressions))):
            return []
        views = {name: layout.moved(view) for name, view in reader.views.items() if view.buffer is buffer}
        if None in views.values():
            return []
        changed.append(replace(reader, **views))  # type: ignore[arg-type]
    return changed


def _stored_head_major(
    kernel: ContractionKernel, store: Statement, width: int
) -> tuple[ContractionKernel, _Layout] | None:
    """The kernel with this store moved, if it stores whole rows of a matrix product."""
    contraction = kernel.contraction
    columns = contraction.columns
    column = kernel.axes[2]
    if contraction.tap_sizes or not store.is_elementwise or not isinstance(columns, int) or columns % width:
        return None
    row = arith.exact_quotient(store.index - column, columns)
    rows = arith.exact_quotient(store.buffer.numel, columns)
    if row is None or rows is None or column in variables(row) or not store.buffer.is_dense:
        return None
    layout = _Layout(rows, columns, width)
    moved = replace(store, index=layout.place(row, column))
    statements = tuple(moved if each is store else each for each in kernel.epilogue.statements)
    return replace(kernel, epilogue=replace(kernel.epilogue, statements=statements)), layout
