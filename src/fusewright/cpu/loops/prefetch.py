"""Adds prefetches of inputs that are too large to be in cache.

Hardware prefetchers stop at every page, and rest while a kernel makes its later passes over a row.
"""

from dataclasses import replace

from fusewright.cpu.loops.tree import AxisLoop, Node, Reduction, Shared, Statements
from fusewright.ir import expr
from fusewright.ir.algebra.index import Index, Var, coefficient, hint
from fusewright.ir.buffer import Buffer
from fusewright.ir.kernel import Kernel
from fusewright.llvm.target import Target

_BYTES_AHEAD = 512


def with_prefetches(body: tuple[Node, ...], kernel: Kernel, target: Target) -> tuple[Node, ...]:
    large = {buffer for buffer in kernel.inputs if hint(buffer.nbytes) > target.l3_bytes // 4}

    def runs(values: list[expr.Expr], axis: Var) -> list[tuple[Buffer, Index]]:
        found = [(buffer, index) for buffer, index in expr.loads(values) if buffer in large]
        return [each for each in found if coefficient(each[1], axis) == 1 and not expr.lookup_values(each[1])]

    # With several passes over a row, the costliest fetches the next row while it computes.
    passes = [stage for stage in kernel.stages if stage.axes]
    costliest, next_row = max(reversed(passes), key=lambda stage: stage.cost, default=None), []
    if len(passes) > 1 and costliest is not None and len(costliest.axes) == 1 and kernel.rows:
        (axis,) = costliest.axes
        for buffer, index in runs([value for stage in passes if stage.axes == (axis,) for value in stage.values], axis):
            step = coefficient(index, kernel.rows[-1])
            if step and hint(axis.extent) * buffer.dtype.itemsize <= target.l2_bytes // 4:
                next_row.append((buffer, index + step))

    def visit(node: Node, lanes: Var | None) -> Node:
        if isinstance(node, AxisLoop | Shared | Reduction):
            lanes = node.axis if isinstance(node, AxisLoop) and node.lanes > 1 else lanes
            return replace(node, body=tuple(visit(child, lanes) for child in node.body))
        if not isinstance(node, Statements) or lanes is None:
            return node
        if next_row and costliest is not None:
            is_costliest = (lanes,) == costliest.axes and node.statements == costliest.statements
            return replace(node, prefetched=tuple(next_row) if is_costliest else ())
        own = runs([statement.value for statement in node.statements], lanes)
        return replace(node, prefetched=tuple((each, at + _BYTES_AHEAD // each.dtype.itemsize) for each, at in own))

    return tuple(visit(node, None) for node in body) if large else body
