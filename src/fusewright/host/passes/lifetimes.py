"""Places each Deallocate right after the last use of a value or of any view of it."""

from collections import defaultdict
from dataclasses import replace

from fusewright.host.ir import Deallocate, HostProgram, Instruction, Owners, acquires, uses
from fusewright.ir.program import Value, values_in


def place_deallocations(program: HostProgram) -> HostProgram:
    owner = Owners(program)
    last_use: dict[Value, int] = dict.fromkeys(program.inputs if program.owns_inputs else (), -1)
    for number, instruction in enumerate(program.instructions):
        last_use.update(dict.fromkeys(acquires(instruction), number))
        for value in map(owner, uses(instruction)):
            if value in last_use:
                last_use[value] = number
    returned = set(map(owner, values_in(program.outputs)))
    dying = defaultdict(list)
    for value, number in last_use.items():
        if value not in returned:
            dying[number].append(Deallocate(value))
    instructions: list[Instruction] = [*dying[-1]]
    for number, instruction in enumerate(program.instructions):
        instructions += [instruction, *dying[number]]
    return replace(program, instructions=tuple(instructions))
