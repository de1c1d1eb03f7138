"""Stream compaction: numbers the points of a shape at which a predicate holds, in row-major order.

predicate        0 1 1 0 1
running count    0 1 2 2 3
positions        1 2 4          count = 3
"""

import functools
from collections.abc import Callable, Sequence

import torch

from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, product
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.combine import Combine
from fusewright.ir.expr import Expr
from fusewright.ir.ordered import Scan
from fusewright.ir.program import Definition
from fusewright.ir.rewrite import lookup
from fusewright.ir.routines.compaction import BLOCK, Compaction, count_blocks
from fusewright.lowering.learning import Learning, learn
from fusewright.lowering.table import Body, Lowering, Point, read, require


def running_sum(op: Lowering, length: Index, term: Body) -> Strided:
    """A vector of int64 sums, each of the terms up to and including its own."""
    sums = op.temporary(torch.int64, [length])
    if length in (0, 1):
        return op.define(sums, term)
    at = Var(length)
    op.steps.append(Scan(sums, (), at, term([at]).to(torch.int64), (op.origin,), Combine.SUM, (at,)))
    return sums.whole


class Chosen:
    """The chosen points of a shape. `count` is an int64 of rank 0, and at most `most`. What is not read is not run."""

    def __init__(self, op: Lowering, sizes: Sequence[Index], predicate: Body) -> None:
        require(op.device.type == "cpu", "a size from data is learnt only on the CPU")
        self._op = op
        self.most = product(list(sizes))
        self.flags = op.define(op.temporary(torch.bool, sizes), predicate)
        self._flat = Strided(self.flags.buffer, (self.most,), (1,), 0)
        blocks = count_blocks(self.most)
        self._ends = running_sum(op, blocks, functools.partial(read, self._count_each_block(blocks)))
        self.count = Strided(self._ends.buffer, (), (), blocks - 1)

    def _count_each_block(self, blocks: Index) -> Strided:
        op = self._op
        counts = op.temporary(torch.int32, [blocks])
        if blocks == 1:
            return op.reduce_window(counts, Combine.SUM, [self.most], lambda _, at: read(self._flat, at))
        block = Var(blocks)
        within = Var(arith.minimum(self.most - block * BLOCK, BLOCK))
        flag = read(self._flat, [block * BLOCK + within], torch.int32)
        op.steps.append(Definition(counts, (block,), block, flag, (op.origin,), Combine.SUM, (within,)))
        return counts.whole

    @functools.cached_property
    def _running_count(self) -> Strided:
        return running_sum(self._op, self.most, functools.partial(read, self._flat))

    def running_count(self, point: Point) -> Expr:
        """How many points are chosen up to and including this one."""
        return read(self._running_count, [arith.flatten(point, self.flags.sizes)])

    def learn_count(self) -> Index:
        return 0 if self.most == 0 else learn(self._op, self.count, most=self.most)

    def size_results(self, op: Learning, dim: int = 0) -> Index:
        """Makes the op's results, with the count as dimension `dim` of the first."""
        return op.size_results(0 if self.most == 0 else self.count, most=self.most, dim=dim)

    def positions(self, size: Index) -> Strided:
        """The row-major positions of the first `size` chosen points. Those beyond `count` are 0."""
        return self.write_positions(self._op.temporary(torch.int64, [size]))

    def points(self, size: Index) -> Callable[[Index], Point]:
        """Gives the coordinates of the nth chosen point, for `n < size`."""
        positions = self.positions(size)
        return lambda n: arith.unflatten(lookup(read(positions, [n]), self.most, is_own=True), self.flags.sizes)

    def write_positions(self, buffer: Buffer) -> Strided:
        """Fills a dense int64 buffer with `positions`."""
        if 0 in (self.most, buffer.numel):
            return self._op.define(buffer, lambda _: expr.of_index(0))
        vector = Strided(buffer, (buffer.numel,), (1,), 0)
        self._op.steps.append(Compaction(vector, self._flat, self._ends, (self._op.origin,)))
        return buffer.whole
