"""Places each Deallocate right after the last use of a value or of any view of it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from fusewright.host.ir import Deallocate, HostProgram, Instruction, Owners, acquires, uses, with_bodies
from fusewright.ir.program import Value, values_in


def place_deallocations(program: HostProgram) -> HostProgram:
    owner = Owners(program)
    returned = set(map(owner, values_in(program.outputs)))
    given = program.inputs if program.owns_inputs else ()
    return replace(program, instructions=_freeing(program.instructions, given, returned, owner))


def _freeing(
    block: Sequence[Instruction], given: Sequence[Value], returned: Collection[Value], owner: Owners
) -> tuple[Instruction, ...]:
    """A block with a Deallocate for what it is given and for what it acquires itself."""
    last_use: dict[Value, int] = dict.fromkeys(given, -1)
    for number, instruction in enumerate(block):
        last_use.update(dict.fromkeys(acquires(instruction), number))
        for value in map(owner, uses(instruction)):
            if value in last_use:
                last_use[value] = number
    dying = defaultdict(list)
    for value, number in last_use.items():
        if value not in returned:
            dying[number].append(Deallocate(value))
    instructions: list[Instruction] = [*dying[-1]]
    for number, each in enumerate(block):
        instructions.append(with_bodies(each, lambda body: _freeing(body, (), returned, owner)))
        instructions += dying[number]
    return tuple(instructions)
