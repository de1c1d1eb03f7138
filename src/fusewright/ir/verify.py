"""Checks a loop program: values exist before they are read, and indices use only their own loops."""

from fusewright.errors import VerificationError
from fusewright.ir.index import variables
from fusewright.ir.ordered import Ordered
from fusewright.ir.program import Definition, LoopProgram, Value, values_in


def verify(program: LoopProgram) -> None:
    defined: set[Value] = {*program.inputs, *program.constants}

    def check_reads(values: list[Value], reader: object) -> None:
        for value in values:
            if value not in defined and 0 not in getattr(value, "sizes", ()):
                raise VerificationError(f"{reader} reads {value.name} before it is defined")

    for step in program.steps:
        if isinstance(step, Definition):
            origin, own = step.origins[0], {*step.axes, *step.reduced}
            placing = own if isinstance(step, Ordered) else {*step.axes}
            if not step.value.variables <= own or not variables(step.index) <= placing:
                raise VerificationError(f"{origin} uses a loop variable that is not its own")
            if step.value.dtype != step.buffer.dtype and not isinstance(step, Ordered):
                raise VerificationError(f"{origin} stores {step.value.dtype} in a {step.buffer.dtype} buffer")
            if step.is_update != (step.buffer in defined):
                raise VerificationError(f"{origin} must either define {step.buffer.name} or update it")
        check_reads(step.reads, step.origins[0])
        defined.update(step.writes)
    check_reads(values_in(program.outputs), "the result")
