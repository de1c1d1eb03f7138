"""Adds prefetches of inputs that are too large to be in cache.

Hardware prefetchers stop at every page, and rest while a kernel makes its later passes over a row.
"""

from dataclasses import replace

from fusewright.cpu.families import family_of
from fusewright.cpu.loops.tree import AxisLoop, Node, Prefetch, Reduction, Shared, Statements
from fusewright.cpu.streams import streams_for
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Var, coefficient, hint
from fusewright.ir.buffer import Buffer
from fusewright.ir.kernel import Kernel, Stage
from fusewright.llvm.target import Target

_BYTES_AHEAD_FOR_L2 = 512
_BYTES_AHEAD_FOR_L1 = 2048
_BYTES_AHEAD_IN_A_ROW = 128
_BYTES_BESIDE_A_STRIP = 256
_RUNS_AHEAD = 2
_LINES_OF_A_STRIP_AHEAD = 6


def with_prefetches(body: tuple[Node, ...], kernel: Kernel, target: Target) -> tuple[Node, ...]:
    if all(_fits_in_l2(buffer, target) for buffer in kernel.inputs):
        return body
    next_row = _next_row(kernel, target)
    costliest = _costliest_pass(kernel)

    def visit(node: Node, loops: tuple[AxisLoop, ...]) -> Node:
        if isinstance(node, AxisLoop | Shared | Reduction):
            loops = (*loops, node) if isinstance(node, AxisLoop) else loops
            return replace(node, body=tuple(visit(child, loops) for child in node.body))
        lanes = next((loop.axis for loop in reversed(loops) if loop.lanes > 1), None)
        if not isinstance(node, Statements) or lanes is None:
            return node
        if next_row and costliest is not None:
            is_costliest = (lanes,) == costliest.axes and node.statements == costliest.statements
            return replace(node, prefetched=next_row if is_costliest else ())
        runs = _runs([statement.value for statement in node.statements], lanes, kernel)
        found = (
            _further_on(buffer, index, [loop.axis for loop in loops], lanes, kernel, target) for buffer, index in runs
        )
        return replace(node, prefetched=tuple(filter(None, found)))

    return tuple(visit(node, ()) for node in body)


def along_rows(stage: Stage, column: Var, kernel: Kernel) -> tuple[Prefetch, ...]:
    """Prefetches for a loop that interleaves many rows, which are more streams than the hardware follows."""
    return tuple(
        Prefetch(buffer, index + _BYTES_AHEAD_IN_A_ROW // buffer.dtype.itemsize, level=1)
        for buffer, index in dict.fromkeys(stage.accesses)
        if buffer in kernel.inputs + kernel.outputs
        and coefficient(index, column) == 1
        and not expr.lookup_values(index)
    )


def comes_from_memory(buffer: Buffer, target: Target) -> bool:
    return hint(buffer.nbytes) > target.l3_bytes // 4


def _fits_in_l2(buffer: Buffer, target: Target) -> bool:
    return hint(buffer.nbytes) <= target.l2_bytes // 2 and not comes_from_memory(buffer, target)


def _runs(values: list[expr.Expr], axis: Var, kernel: Kernel) -> list[tuple[Buffer, Index]]:
    """The loads of inputs that are adjacent along an axis."""
    found = [(buffer, index) for buffer, index in expr.loads(values) if buffer in kernel.inputs]
    return [each for each in found if coefficient(each[1], axis) == 1 and not expr.lookup_values(each[1])]


def _costliest_pass(kernel: Kernel) -> Stage | None:
    """The stage with the most work, if the kernel makes several passes over a row."""
    passes = [stage for stage in kernel.stages if stage.axes]
    return max(reversed(passes), key=lambda stage: stage.cost) if len(passes) > 1 else None


def _next_row(kernel: Kernel, target: Target) -> tuple[Prefetch, ...]:
    """Prefetches of the next row, for the costliest pass to make while it computes."""
    costliest = _costliest_pass(kernel)
    if costliest is None or len(costliest.axes) > 1 or not kernel.rows:
        return ()
    (axis,) = costliest.axes
    values = [value for stage in kernel.stages if stage.axes == (axis,) for value in stage.values]
    rows = [
        (buffer, index + step)
        for buffer, index in _runs(values, axis, kernel)
        if (step := coefficient(index, kernel.rows[-1]))
        and comes_from_memory(buffer, target)
        and hint(axis.extent) * buffer.dtype.itemsize <= target.l2_bytes // 4
    ]
    # Each stream takes a prefetch in every iteration of the loop, which must not come to many for one cache line.
    most = max(family_of(target).most_streams * target.vector_bits // 512 // max(len(rows), 1), 1)
    found = []
    for buffer, index in rows:
        streams = min(streams_for(target, hint(axis.extent) * buffer.dtype.itemsize), most)
        start = index - axis + arith.floor_div(axis, streams)
        run = arith.floor_div(axis.extent, streams)
        found += [Prefetch(buffer, start + run * at, level=2, points_per_element=streams) for at in range(streams)]
    return tuple(found)


def _further_on(
    buffer: Buffer, index: Index, loops: list[Var], lanes: Var, kernel: Kernel, target: Target
) -> Prefetch | None:
    """The prefetch that runs ahead of a load, if one pays. `loops` are the axes round it, outermost first."""
    itemsize = buffer.dtype.itemsize
    is_strip = loops[-1] is not lanes
    is_in_memory = comes_from_memory(buffer, target)
    if not family_of(target).prefetches_loads_into_l1:
        return Prefetch(buffer, index + _BYTES_AHEAD_FOR_L2 // itemsize, level=2) if is_in_memory else None
    if is_strip and is_in_memory:
        return Prefetch(buffer, index + _BYTES_BESIDE_A_STRIP // itemsize, level=2)
    if _fits_in_l2(buffer, target):
        return None
    if is_strip:
        step = coefficient(index, loops[-1])
        is_far = step is not None and hint(step) * itemsize >= _BYTES_AHEAD_FOR_L2
        return Prefetch(buffer, index + _LINES_OF_A_STRIP_AHEAD * step, level=1) if is_far and step else None
    if _costliest_pass(kernel) is not None and not is_in_memory:
        return None  # most passes find the row in cache
    # A short run with a gap after it, as in a tile, is followed by that of the next row.
    step = coefficient(index, loops[-2]) if len(loops) > 1 else None
    run = hint(lanes.extent)
    if step and run * itemsize <= _BYTES_AHEAD_FOR_L1 and hint(step) > 2 * run:
        return Prefetch(buffer, index + _RUNS_AHEAD * step, level=1)
    return Prefetch(buffer, index + _BYTES_AHEAD_FOR_L1 // itemsize, level=1)
