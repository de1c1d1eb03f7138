"""Makes the lifetimes of a loop's values plain to the passes that read a program as a straight line."""

from dataclasses import replace

from fusewright.host.ir import Allocate, EndLoop, HostProgram, Instruction, Launch, Loop, Owners, uses
from fusewright.ir.program import values_in


def close_loops(program: HostProgram) -> HostProgram:
    """Allocates before a loop what outlives it, and keeps whatever the loop takes from outside until its end."""
    if not any(isinstance(each, Loop) for each in program.instructions):
        return program
    owner, starts = Owners(program), []
    last_use = {owner(value): at for at, each in enumerate(program.instructions) for value in uses(each)}
    last_use.update(dict.fromkeys(map(owner, values_in(program.outputs)), len(program.instructions)))
    instructions: list[Instruction] = list(program.instructions)
    for at, instruction in enumerate(program.instructions):
        if isinstance(instruction, Loop):
            starts.append(at)
        elif isinstance(instruction, EndLoop):
            start = starts.pop()
            loop, *body = instructions[start:at]
            allocated = [each for each in body if isinstance(each, Allocate)]
            hoisted = [each for each in allocated if last_use.get(each.buffer, 0) > at]
            inner = {each.buffer for each in allocated if each not in hoisted}
            outer = dict.fromkeys(value for each in body for value in map(owner, uses(each)) if value not in inner)
            turn = [
                replace(each, overwritable=tuple(pair for pair in each.overwritable if inner.issuperset(pair)))
                if isinstance(each, Launch)
                else each
                for each in body
                if each not in hoisted
            ]
            instructions[start : at + 1] = [*hoisted, loop, *turn, EndLoop((*outer,))]
    return replace(program, instructions=tuple(instructions))
