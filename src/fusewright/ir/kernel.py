"""A fused kernel, before any target has scheduled it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from fusewright.ir import expr, ops
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbol, Var, symbols
from fusewright.ir.axes import indices_in
from fusewright.ir.buffer import Buffer
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr
from fusewright.ir.origin import Origin
from fusewright.ir.rewrite import Rewriter

_COST_OF_ROUNDING = 20


@dataclass(frozen=True)
class Statement:
    """`buffer[index] = value`, or with `combine`, its reduction over the axes of the stage."""

    buffer: Buffer
    index: Index
    value: Expr
    combine: Combine | None = None

    @property
    def is_elementwise(self) -> bool:
        return self.combine is None and self.buffer.rounding is None

    @property
    def rounded(self) -> Buffer | None:
        """The local that it stores in a rounded buffer: all of it in a loop, or a tile of it in an epilogue."""
        return None if self.buffer.rounding is None else self.value.buffer

    def rewritten(self, rewriter: Rewriter) -> Statement:
        return replace(self, index=rewriter.index(self.index), value=rewriter.expr(self.value))


@dataclass(frozen=True)
class Stage:
    """One pass over a row. At each point, every load of an input precedes every store."""

    axes: tuple[Var, ...]
    statements: tuple[Statement, ...]

    @property
    def values(self) -> list[Expr]:
        return [statement.value for statement in self.statements]

    @property
    def indices(self) -> list[Index]:
        return [*(statement.index for statement in self.statements), *indices_in(self.values)]

    @property
    def roots(self) -> list[Expr]:
        """All that it computes: its values, and the data that places a store or ends a loop."""
        places = [*(each.index for each in self.statements), *arith.extents(self.axes)]
        return [*self.values, *(value for index in places for value in expr.lookup_values(index))]

    @property
    def accesses(self) -> list[tuple[Buffer, Index]]:
        return [*expr.loads(self.values), *((each.buffer, each.index) for each in self.statements)]

    @property
    def cost(self) -> int:
        """Rough instructions per point."""
        return len(self.statements) + sum(ops.cost(node.op) for node in expr.walk(self.values))

    def rewritten(self, rewriter: Rewriter) -> Stage:
        statements = tuple(statement.rewritten(rewriter) for statement in self.statements)
        return Stage(tuple(map(rewriter.var, self.axes)), statements)


@dataclass(frozen=True, eq=False)
class Kernel:
    """`for rows: stages in order`. Rows are independent, and each has its own copy of `locals`."""

    rows: tuple[Var, ...]
    stages: tuple[Stage, ...]
    locals: tuple[Buffer, ...]
    origins: tuple[Origin, ...]
    reports_bad_indices: bool = True  # unless an earlier kernel does. It replaces them by 0 either way.

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        written = dict.fromkeys(each.buffer for stage in self.stages for each in stage.statements)
        return tuple(buffer for buffer in written if buffer not in self.locals)

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        read = dict.fromkeys(buffer for stage in self.stages for buffer, _ in expr.loads(stage.values))
        return tuple(buffer for buffer in read if buffer not in self.locals and buffer not in self.outputs)

    def _indices(self) -> Iterator[Index]:
        yield from arith.extents(self.rows)
        yield from (local.numel for local in self.locals)
        for stage in self.stages:
            yield from (*arith.extents(stage.axes), *stage.indices)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        used = {symbol for index in self._indices() for symbol in symbols(index)}
        return tuple(sorted(used, key=lambda symbol: symbol.rank))

    @property
    def work(self) -> Index:
        """Rough instructions, were it not vectorised."""
        per_row = sum(largest_points(stage.axes) * stage.cost for stage in self.stages)
        return largest_points(self.rows) * (per_row + sum(each.numel for each in self.rounded) * _COST_OF_ROUNDING)

    @property
    def rounded(self) -> list[Buffer]:
        return [each.rounded for stage in self.stages for each in stage.statements if each.rounded is not None]

    def may_overwrite(self, source: Buffer, output: Buffer) -> bool:
        """Whether `output` may lie where `source` does: each element is last read as it is replaced."""
        stores = [
            (number, statement)
            for number, stage in enumerate(self.stages)
            for statement in stage.statements
            if statement.buffer is output
        ]
        if len(stores) != 1 or source.dtype.itemsize != output.dtype.itemsize:
            return False
        ((stored_in, store),) = stores
        return store.is_elementwise and all(
            number <= stored_in and index == store.index
            for number, stage in enumerate(self.stages)
            for buffer, index in expr.loads(stage.values)
            if buffer is source
        )


def largest_points(axes: tuple[Var, ...]) -> Index:
    """How many points a nest has at its first visit, when ragged axes are at their longest."""
    start = Rewriter({var: 0 for axis in axes for var in axis.variables if var is not axis})
    return start.index(arith.points(axes))
