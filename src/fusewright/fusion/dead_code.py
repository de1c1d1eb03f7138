"""Removes the steps whose results nothing reads. A call stays, since it may have effects."""

from dataclasses import replace

from fusewright.ir.program import Call, LoopProgram, Value, values_in


def remove_dead(program: LoopProgram) -> LoopProgram:
    needed: set[Value] = {*values_in(program.outputs), *program.inputs}
    kept = []
    for step in reversed(program.steps):
        if isinstance(step, Call) or not needed.isdisjoint(step.writes):
            kept.append(step)
            needed.update(step.reads)
    return replace(program, steps=tuple(reversed(kept)))
