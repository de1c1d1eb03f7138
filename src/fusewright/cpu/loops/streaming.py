"""Stores too large to stay in cache skip it, which saves reading each line before writing it."""

from collections.abc import Collection, Sequence

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Var, coefficient, hint
from fusewright.ir.buffer import Buffer
from fusewright.ir.kernel import Statement
from fusewright.llvm.builder import CACHE_LINE
from fusewright.llvm.target import Target


def large_stores(
    statements: Sequence[Statement], outputs: Collection[Buffer], axis: Var, target: Target
) -> tuple[Statement, ...]:
    """The stores that are worth streaming, with vectors along `axis`."""
    read = {buffer for buffer, _ in expr.loads(statement.value for statement in statements)}
    return tuple(
        statement
        for statement in statements
        if target.is_x86
        and statement.buffer in outputs
        and statement.buffer not in read
        and hint(statement.buffer.nbytes) >= target.l3_bytes // 2
        and coefficient(statement.index, axis) == 1
    )


def elements_per_line(store: Statement) -> int:
    return CACHE_LINE // store.buffer.dtype.itemsize


def starts_on_lines(store: Statement, axis: Var) -> bool:
    """Whether each run along the axis starts a cache line, provided that the buffer does."""
    return arith.is_multiple(store.index - axis, elements_per_line(store))
