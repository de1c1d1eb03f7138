"""Unroll-and-jam: computes a few neighbouring rows side by side, where they would load the same vectors.

Four neighbouring results of a depthwise filter of 7 taps read 10 pixels and 7 weights, not 28 of each.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fusewright.cpu.loops.prefetch import comes_from_memory
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, typical, variables
from fusewright.ir.buffer import Buffer
from fusewright.ir.kernel import Kernel, Stage
from fusewright.ir.ops import Op
from fusewright.ir.rewrite import Rewriter
from fusewright.llvm.target import Target

# The first that divides the axis is taken. Failing that, a short axis is taken whole, and a long one leaves a rest.
_FACTORS = (7, 8, 6, 5, 4)
_FACTOR_WITH_A_REST = 6
_FEWEST_LOADS = 9
# A kernel that reads each element fewer times than this waits for its inputs, which wide vectors stream best.
_LEAST_REUSE_IN_A_REDUCTION = 3
_LEAST_REUSE_FROM_CACHE = 8
_LEAST_REUSE_FROM_MEMORY = 24
# The largest share of the loads that may be left. A reduction also gains sums that do not wait for each other.
_MOST_KEPT = 0.55
_MOST_KEPT_IN_A_REDUCTION = 0.7
# Beyond this, the copies would take too long to compile.
_COSTLIEST_ROW = 200


class Jammed(NamedTuple):
    side_by_side: Kernel
    rest: Kernel | None  # the rows that are left over, one by one


def jammed(kernel: Kernel, lanes: Var, target: Target) -> Jammed | None:
    """The kernel with several rows side by side, or None unless that saves enough of the loads along `lanes`."""
    if not _may_jam(kernel):
        return None
    loads = _vector_loads(kernel, lanes)
    if loads < _FEWEST_LOADS:
        return None
    elements = sum(typical(buffer.numel) for buffer in kernel.inputs)
    if loads * typical(arith.points(kernel.rows)) < elements * _least_reuse(kernel, target):
        return None
    most_kept = _MOST_KEPT_IN_A_REDUCTION if _reduces(kernel) else _MOST_KEPT
    for axis in reversed(_free_rows(kernel)):
        factor = _factor(axis.extent)
        if axis is not lanes and factor > 1:
            candidate = side_by_side(kernel, axis, factor)
            if _vector_loads(candidate, lanes) <= loads * factor * most_kept:
                return Jammed(candidate, _rest(kernel, axis, factor))
    return None


def gains_from_prefetches(jammed_rows: Kernel, target: Target) -> bool:
    """Whether to prefetch each load of a jammed kernel. It seldom pays: most find a line that a neighbour fetched."""
    return _reduces(jammed_rows) and _reads_memory(jammed_rows, target)


def _reduces(kernel: Kernel) -> bool:
    return any(stage.axes for stage in kernel.stages)


def _reads_memory(kernel: Kernel, target: Target) -> bool:
    return any(comes_from_memory(buffer, target) for buffer in kernel.inputs)


def _least_reuse(kernel: Kernel, target: Target) -> int:
    if _reduces(kernel):
        return _LEAST_REUSE_IN_A_REDUCTION
    return _LEAST_REUSE_FROM_MEMORY if _reads_memory(kernel, target) else _LEAST_REUSE_FROM_CACHE


def _may_jam(kernel: Kernel) -> bool:
    """Whether its rows are short enough to copy, hold their locals in registers, and do not test where they are."""
    return (
        sum(stage.cost for stage in kernel.stages) <= _COSTLIEST_ROW
        and all(local.numel == 1 for local in kernel.locals)
        and not any(node.op is Op.NONNEGATIVE for stage in kernel.stages for node in expr.walk(stage.values))
    )


def _free_rows(kernel: Kernel) -> list[Var]:
    """The row axes that neither are ragged nor make another axis so."""
    axes = [*kernel.rows, *(axis for stage in kernel.stages for axis in stage.axes)]
    in_extents = {var for axis in axes for var in variables(axis.extent)}
    return [row for row in kernel.rows if row not in in_extents and not variables(row.extent)]


def _vector_loads(kernel: Kernel, lanes: Var) -> int:
    """Counts the vectors that one row loads. A load that a stage's loop does not move is made once, ahead of it."""
    return sum(
        typical(arith.points(tuple(axis for axis in stage.axes if axis in variables(index))))
        for stage in kernel.stages
        for buffer, index in expr.loads(stage.values)
        if buffer not in kernel.locals and lanes in variables(index)
    )


def _factor(extent: Index) -> int:
    dividing = (each for each in _FACTORS if arith.is_multiple(extent, each))
    return next(dividing, min(extent, _FACTOR_WITH_A_REST) if isinstance(extent, int) else _FACTOR_WITH_A_REST)


def _with_axis(kernel: Kernel, axis: Var, extent: Index) -> tuple[tuple[Var, ...], Index]:
    """The row axes with a new one in place of `axis`, and the position along it. One point needs no axis."""
    own = () if extent == 1 else (Var(extent),)
    return tuple(each for row in kernel.rows for each in (own if row is axis else (row,))), sum(own)


def side_by_side(kernel: Kernel, axis: Var, factor: int) -> Kernel:
    """The kernel with `factor` neighbouring rows along `axis` in each of its own."""
    rows, block = _with_axis(kernel, axis, arith.floor_div(axis.extent, factor))
    own_locals = [{local: replace(local) for local in kernel.locals} for _ in range(factor)]
    copies = [_moved(kernel, axis, block * factor + number, own) for number, own in enumerate(own_locals)]
    stages = tuple(
        Stage(alike[0].axes, tuple(each for stage in alike for each in stage.statements))
        for alike in zip(*copies, strict=True)
    )
    return replace(kernel, rows=rows, stages=stages, locals=tuple(each for own in own_locals for each in own.values()))


def _rest(kernel: Kernel, axis: Var, factor: int) -> Kernel | None:
    if (count := arith.mod(axis.extent, factor)) == 0:
        return None
    rows, position = _with_axis(kernel, axis, count)
    return replace(kernel, rows=rows, stages=tuple(_moved(kernel, axis, axis.extent - count + position, {})))


def _moved(kernel: Kernel, axis: Var, position: Index, own: dict[Buffer, Buffer]) -> Iterator[Stage]:
    """The stages of the row at `position`, with locals of its `own`."""
    rewriter = Rewriter({axis: position}, lambda buffer, index: expr.load(own.get(buffer, buffer), index))
    for stage in kernel.stages:
        statements = (each.rewritten(rewriter) for each in stage.statements)
        yield Stage(stage.axes, tuple(replace(each, buffer=own.get(each.buffer, each.buffer)) for each in statements))
