"""Removes the steps whose results nothing reads. A call stays, since it may have effects."""

from dataclasses import replace

from fusewright.ir.program import Call, LoopProgram, Step, Value, values_in
from fusewright.ir.routines.attention import Attention


def remove_dead(program: LoopProgram) -> LoopProgram:
    needed: set[Value] = {*values_in(program.outputs), *program.inputs}
    kept = []
    for step in reversed(program.steps):
        if isinstance(step, Call) or not needed.isdisjoint(step.writes):
            kept.append(_without_unread_results(step, needed))
            needed.update(step.reads)
    return replace(program, steps=tuple(reversed(kept)))


def _without_unread_results(step: Step, needed: set[Value]) -> Step:
    """Only backward reads attention's log-sum-exp. Heads lie side by side in it, so threads fight over its lines."""
    if isinstance(step, Attention) and step.log_sum_exp is not None and step.log_sum_exp.buffer not in needed:
        return replace(step, log_sum_exp=None)
    return step
