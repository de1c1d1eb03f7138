"""Makes a kernel of a group.

Every member is put in terms of one variable for the row and one for the place within it, which
collapses all the loops that can be. They are then split again only where an index divides them.
"""

from dataclasses import dataclass

from fusewright.fusion.group import Group, Member
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var
from fusewright.ir.axes import find_split, from_position, with_split
from fusewright.ir.buffer import Buffer
from fusewright.ir.expr import Expr
from fusewright.ir.kernel import Kernel, Stage, Statement
from fusewright.ir.rewrite import Rewriter


@dataclass(frozen=True)
class _Local:
    """A member's values in the current row."""

    buffer: Buffer
    member: Member
    stage: int


def build_stages(group: Group, escaping: set[Buffer]) -> tuple[tuple[Var, ...], list[Stage], tuple[Buffer, ...]]:
    """The axes over rows, the stages and the locals, with every loop still collapsed."""
    builder = _KernelBuilder(group.rows)
    for buffer, member in group.members.items():
        builder.add(member, buffer in escaping or member.definition.is_update)
    stages = [Stage(axes, tuple(body)) for axes, body in builder.stages]
    return builder.rows, stages, tuple(local.buffer for local in builder.locals.values())


def build_kernel(group: Group, escaping: set[Buffer]) -> Kernel:
    rows, stages, locals_ = build_stages(group, escaping)
    rows, stages = _split_axes(rows, stages)
    return Kernel(rows, tuple(stages), locals_, group.origins)


def _axes(extent: Index) -> tuple[Var, ...]:
    return () if extent == 1 else (Var(extent),)


class _KernelBuilder:
    def __init__(self, rows: Index) -> None:
        self.rows = _axes(rows)
        self.stages: list[tuple[tuple[Var, ...], list[Statement]]] = []
        self.locals: dict[Buffer, _Local] = {}
        self._by_local: dict[Buffer, _Local] = {}
        # Stages of equal length share a variable, so that their indices can be compared.
        self._inner_axes: dict[Index, tuple[Var, ...]] = {}

    def _read_local(self, buffer: Buffer, index: Index) -> Expr:
        if (local := self.locals.get(buffer)) is None:
            return expr.load(buffer, index)
        reduces = local.member.definition.combine is not None
        return expr.load(local.buffer, 0 if reduces else local.member.position_among(local.member.inner_axes, index))

    def add(self, member: Member, escapes: bool) -> None:
        definition = member.definition
        by_row = Rewriter(from_position(member.row_axes, sum(self.rows)), self._read_local)
        inner = tuple(map(by_row.var, member.inner_axes))
        axes = self._inner_axes.setdefault(arith.points(inner), _axes(arith.points(inner)))
        place = sum(axes)
        definition = definition.rewritten(by_row).rewritten(Rewriter(from_position(inner, place)))
        combine = definition.combine if axes else None
        length = 1 if combine else arith.points(axes)
        local = Buffer(f"{definition.buffer.name}.row", definition.buffer.dtype, (length,), (1,))
        statement = Statement(local, 0 if combine else place, definition.value, combine)
        stage = self._place(statement, axes)
        self.locals[definition.buffer] = self._by_local[local] = _Local(local, member, stage)
        if definition.buffer.rounding is not None:  # it takes the whole row at once
            self._place(Statement(definition.buffer, definition.index, expr.load(local, 0)), ())
        elif escapes:
            store = Statement(definition.buffer, definition.index, expr.load(local, statement.index))
            self._place(store, () if combine else axes)

    def _place(self, statement: Statement, axes: tuple[Var, ...]) -> int:
        """Appends a statement to the first stage over `axes` in which all that it reads is ready."""
        earliest = 0
        for buffer, index in expr.loads([statement.value]):
            if (local := self._by_local.get(buffer)) is not None:
                in_step = self.stages[local.stage][0] == axes and index == sum(axes)
                earliest = max(earliest, local.stage if in_step else local.stage + 1)
        for number in range(earliest, len(self.stages)):
            if self.stages[number][0] == axes:
                self.stages[number][1].append(statement)
                return number
        self.stages.append((axes, [statement]))
        return len(self.stages) - 1


def _split_axes(rows: tuple[Var, ...], stages: list[Stage]) -> tuple[tuple[Var, ...], list[Stage]]:
    while True:
        axes = [*rows, *(axis for stage in stages for axis in stage.axes)]
        indices = [*arith.extents(axes), *(index for stage in stages for index in stage.indices)]
        if (split := find_split(axes, indices)) is None:
            return rows, stages
        axis, high, low = split
        rewriter = Rewriter({axis: high * low.extent + low})
        rows = with_split(rows, *split)
        stages = [Stage(with_split(stage.axes, *split), stage.statements).rewritten(rewriter) for stage in stages]
