"""Checks a loop program: values exist before they are read, indices use only their own loops, and stay in bounds."""

from fusewright.ir.algebra.index import variables
from fusewright.ir.control import ControlFlow, blocks
from fusewright.ir.ordered import Ordered
from fusewright.ir.printer import Printer
from fusewright.ir.program import Definition, LoopProgram, Value, values_in
from fusewright.ir.safety.accesses import needed_checks
from fusewright.support.errors import VerificationError


def verify_accesses(program: LoopProgram) -> None:
    """Refuses an access that is neither proved nor checked. It runs before fusion, which changes the indices."""
    checked = {check.key for check in program.checks}
    for needed in needed_checks(program):
        if needed.key not in checked:
            margin = Printer().index(needed.margin)
            raise VerificationError(f"neither a proof nor a check shows that {margin} >= 0, in {needed.origin}")


def verify(program: LoopProgram) -> None:
    defined: set[Value] = {*program.inputs, *program.constants}

    def check_reads(values: list[Value], reader: object) -> None:
        for value in values:
            if value not in defined and 0 not in getattr(value, "sizes", ()):
                raise VerificationError(f"{reader} reads {value.name} before it is defined")

    for step in program.steps:
        if isinstance(step, Definition):
            origin = step.origins[0]
            own = {*step.axes, *step.reduced}
            placing = own if isinstance(step, Ordered) else {*step.axes}
            if not step.value.variables <= own or not variables(step.index) <= placing:
                raise VerificationError(f"{origin} uses a loop variable that is not its own")
            if step.value.dtype != step.buffer.dtype and not isinstance(step, Ordered):
                raise VerificationError(f"{origin} stores {step.value.dtype} in a {step.buffer.dtype} buffer")
            if step.is_update != (step.buffer in defined):
                raise VerificationError(f"{origin} must either define {step.buffer.name} or update it")
        elif isinstance(step, ControlFlow):
            inner = (each for body in step.bodies for block in blocks(body) for each in block.steps)
            for each in inner:
                if isinstance(each, Definition) and not each.is_update and each.buffer in defined:
                    raise VerificationError(f"{each.origins[0]} must update {each.buffer.name}, which exists outside")
        check_reads(step.reads, step.origins[0])
        defined.update(step.writes)
    check_reads(values_in(program.outputs), "the result")
