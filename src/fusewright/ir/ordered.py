"""Definitions whose points must be visited in order. Each is a kernel of its own, with its producers inlined."""

from dataclasses import dataclass

from fusewright.ir import expr, ops
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbol, symbols
from fusewright.ir.axes import indices_in
from fusewright.ir.buffer import Buffer
from fusewright.ir.expr import Expr
from fusewright.ir.program import Definition

# A step that waits for the one before it costs about as much as this many vectorised instructions.
_COST_OF_WAITING = 4


@dataclass(frozen=True, eq=False)
class Ordered(Definition):
    """A definition that walks `reduced` in row-major order, for each point of `axes`. Those touch separate elements.

    `index` uses both sets of axes. `value` is in the dtype of the arithmetic, which may be wider than the buffer's.
    """

    reports_bad_indices: bool = True  # as for a Kernel

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(buffer for buffer, _ in self.loads if buffer is not self.buffer))

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return (self.buffer,)

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        roots = [self.value, *expr.lookup_values(self.index)]
        indices = [self.index, *arith.extents(self.axes + self.reduced), *indices_in(roots)]
        return tuple(sorted({each for index in indices for each in symbols(index)}, key=lambda each: each.rank))

    @property
    def work(self) -> Index:
        """How much there is to share, which is nothing without independent points."""
        cost = _COST_OF_WAITING + sum(ops.cost(node.op) for node in expr.walk([self.value]))
        return arith.points(self.axes + self.reduced) * cost if self.axes else 0

    def may_overwrite(self, source: Buffer, output: Buffer) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Scatter(Ordered):
    """An update at an `index` that comes from data, so that several points of `reduced` may name one element.

    Without `combine` the last of them wins. A point whose index is out of range is reported and writes nothing.
    """

    is_update: bool = True

    @property
    def stored(self) -> Expr:
        """What the element holds after the current point."""
        if self.combine is None:
            return self.value.to(self.buffer.dtype)
        old = expr.load(self.buffer, self.index).to(self.value.dtype)
        return expr.apply(self.combine.op, old, self.value).to(self.buffer.dtype)


@dataclass(frozen=True, eq=False)
class Scan(Ordered):
    """Stores the running `combine` of `value`, the current point included, along its one `reduced` axis."""
