"""Lays a kernel out in tiles.

Every kernel becomes one axis of rows, and stages that each walk at most one axis within a row. A program takes a block
of rows. It holds an inner axis whole or loops over it, unless that axis too is spread over programs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from fusewright.gpu.coverage import ENOUGH_PROGRAMS, LONGEST_HELD_ROW
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, coefficient, hint, variables
from fusewright.ir.axes import from_position
from fusewright.ir.buffer import Buffer
from fusewright.ir.expr import Expr
from fusewright.ir.kernel import Kernel, Stage, Statement, largest_points
from fusewright.ir.ordered import Ordered, Scan
from fusewright.ir.rewrite import Rewriter

_SHORTEST_TILED_AXIS = 4


@dataclass(frozen=True)
class GpuSchedule:
    """A kernel as one axis of rows and the stages that run within each row.

    A reduction's result is read as `local[row]`. `spilled` locals lie in memory, one row after another.
    """

    row: Var
    stages: tuple[Stage, ...]
    spread: Var | None
    spilled: tuple[Buffer, ...]
    rows_are_adjacent: bool  # whether memory favours many rows in a tile

    @property
    def axes(self) -> list[Var]:
        return _inner_axes(self.stages)

    @property
    def is_ragged(self) -> bool:
        return any(variables(axis.extent) for axis in self.axes)

    def longest(self, axis: Var) -> Index:
        """The most steps that an inner axis takes in any row. For a ragged axis it is an estimate."""
        return largest_points((axis,))


def schedule(kernel: Kernel | Ordered) -> GpuSchedule:
    """Flattens a kernel's loops to rows and inner axes, and decides which axis is spread and which locals spill."""
    if isinstance(kernel, Kernel):
        rows = kernel.rows
        stages = kernel.stages
        locals_ = kernel.locals
    else:
        rows, stages = _as_stage(kernel)
        locals_ = ()
    if not any(stage.axes for stage in stages) and (cut := _transposing_cut(rows, stages)) is not None:
        stages = tuple(replace(stage, axes=rows[cut:]) for stage in stages)
        rows = rows[:cut]
        adjacent = True
    else:
        walking = [stage for stage in stages if stage.axes]
        across = sum(_adjacent_bytes(stage, rows[-1:], locals_) for stage in walking)
        adjacent = across > sum(_adjacent_bytes(stage, stage.axes[-1:], locals_) for stage in walking)
    row, stages = _flattened(rows, stages)
    stages, spilled = _without_locals(row, stages, locals_)
    return GpuSchedule(row, stages, None if spilled else _spread_axis(row, stages), spilled, adjacent)


def _inner_axes(stages: Iterable[Stage]) -> list[Var]:
    return list(dict.fromkeys(axis for stage in stages for axis in stage.axes))


def _as_stage(kernel: Ordered) -> tuple[tuple[Var, ...], tuple[Stage, ...]]:
    statements = (Statement(kernel.buffer, kernel.index, kernel.value, kernel.combine),)
    if isinstance(kernel, Scan):
        return kernel.axes, (Stage(kernel.reduced, statements),)
    stage = Stage((), statements)
    axes_go_last = _adjacent_bytes(stage, kernel.axes[-1:], ()) > 0
    return kernel.reduced + kernel.axes if axes_go_last else kernel.axes + kernel.reduced, (stage,)


def _adjacent_bytes(stage: Stage, axes: Sequence[Var], locals_: Sequence[Buffer]) -> int:
    """The size of the buffers in which one of `axes` steps from an element to its neighbour."""
    return sum(
        hint(buffer.nbytes)
        for buffer, index in stage.accesses
        if buffer not in locals_ and any(coefficient(index, axis) in (1, -1) for axis in axes)
    )


def _transposing_cut(rows: tuple[Var, ...], stages: Sequence[Stage]) -> int | None:
    """Where to cut a pointwise nest so that an access which runs across the last axis ends the first half."""
    if any(each.combine or expr.lookup_values(each.index) for stage in stages for each in stage.statements):
        return None
    cuts = [
        (hint(buffer.nbytes), number)
        for stage in stages
        for buffer, index in stage.accesses
        for number, axis in enumerate(rows[:-1], 1)
        if coefficient(index, axis) == 1
        and rows[-1] in variables(index)
        and coefficient(index, rows[-1]) not in (None, 1, -1)
        and hint(axis.extent) >= _SHORTEST_TILED_AXIS
    ]
    return max(cuts)[1] if cuts else None


def _merged(axes: tuple[Var, ...]) -> tuple[Var, Rewriter]:
    if len(axes) == 1:
        return axes[0], Rewriter()
    flat = Var(arith.points(axes))
    return flat, Rewriter(from_position(axes, flat))


def _flattened(rows: tuple[Var, ...], stages: Sequence[Stage]) -> tuple[Var, tuple[Stage, ...]]:
    row, by_row = _merged(rows)
    merged: dict[tuple[Var, ...], tuple[Var, Rewriter]] = {}
    flat = []
    for stage in (stage.rewritten(by_row) for stage in stages):
        if stage.axes:
            axis, rewriter = merged.setdefault(stage.axes, _merged(stage.axes))
            stage = Stage((axis,), tuple(each.rewritten(rewriter) for each in stage.statements))
        flat.append(stage)
    return row, tuple(flat)


def _without_locals(
    row: Var, stages: Sequence[Stage], locals_: Sequence[Buffer]
) -> tuple[tuple[Stage, ...], tuple[Buffer, ...]]:
    """Replaces a local by its value. That costs nothing in a row that is held, and saves a store in any other.

    A local that is read at another place than it was written is spilled instead, since recomputing has no bound.
    """
    made: dict[Buffer, Statement] = {}
    spilled: dict[Buffer, None] = {}

    def read(buffer: Buffer, index: Index) -> Expr:
        if (source := made.get(buffer)) is None:
            return expr.load(buffer, index)
        if source.combine is not None:
            return expr.load(buffer, row)
        if index == source.index:
            return source.value
        spilled[buffer] = None
        return expr.load(buffer, row * buffer.numel + index)

    def rewritten(statement: Statement) -> Statement:
        statement = statement.rewritten(rewriter)
        if statement.buffer in locals_:
            made[statement.buffer] = statement
        return statement

    def remaining(statements: Iterable[Statement]) -> tuple[Statement, ...]:
        return tuple(
            replace(each, index=row * each.buffer.numel + each.index) if each.buffer in spilled else each
            for each in statements
            if each.buffer not in locals_ or each.buffer in spilled or each.combine is not None
        )

    rewriter = Rewriter(on_load=read)
    bodies = [[rewritten(each) for each in stage.statements] for stage in stages]
    kept = (Stage(stage.axes, remaining(body)) for stage, body in zip(stages, bodies, strict=True))
    return tuple(stage for stage in kept if stage.statements), tuple(spilled)


def _spread_axis(row: Var, stages: Sequence[Stage]) -> Var | None:
    """The inner axis to share among programs, if any.

    Nothing may combine along it. Each of its programs repeats the other stages, so they must be short.
    """
    axes = _inner_axes(stages)
    axis = max(axes, key=lambda axis: hint(axis.extent), default=None)
    along = [each for stage in stages if axis in stage.axes for each in stage.statements]
    if axis is None or variables(axis.extent) or any(each.combine for each in along):
        return None
    others = sum(hint(other.extent) for other in axes if other is not axis)
    leaves_gpu_idle = hint(row.extent) < ENOUGH_PROGRAMS and hint(axis.extent) > LONGEST_HELD_ROW
    return axis if not others or (leaves_gpu_idle and others <= 1024) else None
