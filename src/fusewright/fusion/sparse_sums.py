"""Adds scattered terms straight to a dense tensor, instead of to zeros that are then added to it.

The gradient of an embedding that is tied to the output layer has this form.
"""

from collections import defaultdict
from dataclasses import replace

from fusewright.ir import expr
from fusewright.ir.combine import Combine
from fusewright.ir.ops import Op
from fusewright.ir.ordered import Scatter
from fusewright.ir.program import Definition, LoopProgram, Step, Value, is_pointwise, values_in


def scatter_into_addends(program: LoopProgram) -> LoopProgram:
    steps = program.steps
    if not any(isinstance(step, Scatter) for step in steps):
        return program
    writers: dict[Value, list[int]] = defaultdict(list)
    readers: dict[Value, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        for values, users in ((step.writes, writers), (step.reads, readers)):
            for value in values:
                users[value].append(number)
    changed: dict[int, list[Step]] = {}
    returned = set(values_in(program.outputs))
    for sparse in writers:
        if (
            sparse in returned
            or len(writers[sparse]) != 2
            or len(readers[sparse]) != 1
            or readers[sparse][0] in changed
        ):
            continue
        first, second = writers[sparse]
        (last,) = readers[sparse]
        if last < second or any(second < at <= last for value in steps[second].reads for at in writers.get(value, ())):
            continue
        if first not in changed and (merged := _merged(steps[first], steps[second], steps[last])) is not None:
            changed |= {first: [], second: [], last: merged}
    return replace(program, steps=tuple(new for at, old in enumerate(steps) for new in changed.get(at, [old])))


def _merged(zeros: Step, scatter: Step, total: Step) -> list[Step] | None:
    if not (isinstance(scatter, Scatter) and isinstance(zeros, Definition) and isinstance(total, Definition)):
        return None
    if scatter.combine is not Combine.SUM or zeros.value is not zeros.value.like(0) or not is_pointwise(zeros):
        return None
    if zeros.is_update or not (total.buffer.is_dense and zeros.buffer.is_dense):
        return None
    if not is_pointwise(total) or total.is_update or total.value.op is not Op.ADD:
        return None
    for sparse, dense in (total.value.args, total.value.args[::-1]):
        in_step = sparse is expr.load(scatter.buffer, total.index) and total.buffer.numel == scatter.buffer.numel
        if in_step and all(buffer is not scatter.buffer for buffer, _ in expr.loads([dense])):
            return [replace(total, value=dense), replace(scatter, buffer=total.buffer)]
    return None
