"""Chooses the axis that a loop's vectors run along, and how many lanes they have.

A vector either lies within a row, along an axis of one stage, or it holds one point of several rows. Each choice is
priced in rough instructions, and the cheapest wins.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from fusewright.cpu.periods import PERIODS, period_of
from fusewright.ir import expr
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Compound, Index, Var, atoms, coefficient, hint, typical, variables
from fusewright.ir.axes import from_position, indices_in
from fusewright.ir.kernel import Kernel, Stage
from fusewright.ir.rewrite import Rewriter
from fusewright.llvm.target import Target

# Instructions for one vector at each stride: a broadcast, a plain access, a reversed one, and every other element.
# Any other stride is a gather or scatter, which costs one for each lane.
ACCESS_COSTS: dict[Index | None, float] = {0: 0.25, 1: 1, -1: 2, 2: 3}
SHORTEST_USEFUL_AXIS = 8
# A body of more instructions than this keeps the pipeline full by itself, and would spill if it were unrolled further.
_COSTLY_BODY = 80


# Gives a size a number, to price a choice with.
Estimate = Callable[[Index], int]


def typical_extent(axis: Var) -> int:
    return max(typical(axis.extent), 1)


def woven(kernel: Kernel) -> Kernel:
    """Joins a last axis of two or four points to the one before, if vectors along that one would scatter their stores.

    Its loads then repeat a short pattern, as `cpu/periods.py` describes.
    """
    rows = kernel.rows
    stages = kernel.stages
    if len(rows) < 2 or rows[-1].extent not in PERIODS or any(stage.axes for stage in stages):
        return kernel
    *outer, before, last = rows
    if variables(before.extent) or typical_extent(before) < SHORTEST_USEFUL_AXIS:
        return kernel
    flat = Var(before.extent * last.extent)
    rewriter = Rewriter(from_position((before, last), flat))
    joined = replace(kernel, rows=(*outer, flat), stages=tuple(stage.rewritten(rewriter) for stage in stages))
    stores = (each.index for stage in joined.stages for each in stage.statements if each.buffer not in kernel.locals)
    uneven = (index for stage in joined.stages for index in indices_in(stage.values) if coefficient(index, flat) != 1)
    periods = (period_of(index, flat) for index in uneven)
    is_plain = all(each is not None and each.step in ACCESS_COSTS for each in periods)
    return joined if is_plain and all(coefficient(index, flat) == 1 for index in stores) else kernel


def vector_row_axis(kernel: Kernel, target: Target, estimate: Estimate) -> Var | None:
    """The row axis to vectorise, or None if each stage does better with an axis of its own."""
    if kernel.rounded:  # a row must lie whole in scratch
        return None
    stages = kernel.stages
    rows = kernel.rows
    cost_per_point = functools.partial(_cost_per_point, kernel, target, estimate)
    # All lanes of a vector must run the same number of inner iterations.
    in_extents = {var for stage in stages for axis in (*rows, *stage.axes) for var in variables(axis.extent)}
    candidates = [row for row in reversed(rows) if row not in in_extents]
    if not any(stage.axes for stage in stages):
        # Stores stay adjacent unless the last axis is too short to fill a vector.
        if candidates and estimate(candidates[0].extent) >= SHORTEST_USEFUL_AXIS:
            return candidates[0]
        return min(candidates, key=lambda axis: cost_per_point(stages[0], axis), default=None)

    def cost_within_row(stage: Stage) -> float:
        """The cost with vectors along the stage's best axis. Each reduction ends by combining its lanes."""
        best = min((cost_per_point(stage, axis) for axis in stage.axes), default=stage.cost)
        reductions = sum(statement.combine is not None for statement in stage.statements)
        return estimate(arith.points(stage.axes)) * best + reductions * target.lanes(32)

    def cost_per_row(axis: Var | None) -> float:
        if axis is None:
            return sum(map(cost_within_row, stages))
        return sum(estimate(arith.points(stage.axes)) * cost_per_point(stage, axis) for stage in stages)

    return min([None, *candidates], key=cost_per_row)


def vector_stage_axis(kernel: Kernel, stage: Stage, target: Target) -> Var:
    """The best of a stage's own axes, and of equal ones the innermost."""
    return min(reversed(stage.axes), key=functools.partial(_cost_per_point, kernel, target, typical, stage))


def lanes_for(axis: Var, stages: Sequence[Stage], target: Target) -> int:
    """How many lanes a vector has. It is several registers wide, which hides latency, as long as those last."""
    register = target.lanes(32)
    lanes = register * (4 if target.registers >= 32 else 2)
    nodes = expr.walk(value for stage in stages for value in stage.values)
    if any(node.dtype.itemsize == 8 and axis in node.variables for node in nodes):
        lanes //= 2
    if max(stage.cost for stage in stages) > _COSTLY_BODY:
        lanes //= 2
    while lanes > register and isinstance(axis.extent, int) and lanes > axis.extent:
        lanes //= 2
    return max(lanes, register)


def _cost_per_point(kernel: Kernel, target: Target, estimate: Estimate, stage: Stage, axis: Var) -> float:
    """Rough instructions with vectors along `axis`. A vector that is partly masked off costs as much as a full one."""
    lanes = target.lanes(32)
    extent = max(estimate(axis.extent), 1)
    accesses = [index for buffer, index in stage.accesses if buffer not in kernel.locals]
    per_vector = stage.cost + sum(ACCESS_COSTS.get(_stride(index, axis), lanes) for index in accesses)
    return per_vector * -(-extent // lanes) / extent


def _stride(index: Index, axis: Var) -> Index | None:
    """The step of an index along an axis, once the axis is cut where the index wraps or is clamped."""
    step = coefficient(index, axis)
    if step is None:
        inner = [atom for atom in atoms(index) if isinstance(atom, Compound) and axis in atom.variables]
        if inner and not expr.lookup_values(index):
            middle = hint(axis.extent) // 2
            here, there = (hint(Rewriter({axis: at}).index(index)) for at in (middle, middle + 1))
            return there - here or 1
    return step
