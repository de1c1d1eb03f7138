"""Places each Wait as late as it can go: before the first instruction that depends on its collective."""

from collections.abc import Sequence
from dataclasses import replace

from fusewright.host.ir import (
    Allocate,
    Control,
    HostProgram,
    Instruction,
    Owners,
    Start,
    View,
    Wait,
    uses,
    with_bodies,
    writes,
)
from fusewright.ir.program import Value


class Hazards:
    """Tells whether an instruction must not run while a collective is in flight."""

    def __init__(self, program: HostProgram) -> None:
        self._owner = Owners(program)
        self._own = {each.buffer for each in program.walk() if isinstance(each, Allocate)}

    def __call__(self, start: Start, instruction: Instruction) -> bool:
        if isinstance(instruction, Control):
            return True
        if isinstance(instruction, View | Wait):
            return False
        is_filled = not self._memory(start.targets).isdisjoint(self._memory(uses(instruction)))
        return is_filled or not self._memory(start.sources).isdisjoint(self._memory(writes(instruction)))

    def _memory(self, values: tuple[Value, ...] | list[Value]) -> set[Value | None]:
        # Tensors from elsewhere may be views of each other, so they count as one.
        return {owner if owner in self._own else None for owner in map(self._owner, values)}


def place_waits(program: HostProgram) -> HostProgram:
    if not any(isinstance(each, Start) for each in program.walk()):
        return program
    return replace(program, instructions=_waiting(program.instructions, Hazards(program)))


def _waiting(block: Sequence[Instruction], conflicts: Hazards) -> tuple[Instruction, ...]:
    in_flight: list[Start] = []
    instructions: list[Instruction] = []
    for each in block:
        if due := [start for start in in_flight if conflicts(start, each)]:
            in_flight = [start for start in in_flight if start not in due]
            # The instruction's own results are allocated after the wait, and may take the place of what was sent.
            at = len(instructions)
            while isinstance(instructions[at - 1], Allocate):
                at -= 1
            instructions[at:at] = map(_wait_for, due)
        instructions.append(with_bodies(each, lambda body: _waiting(body, conflicts)))
        if isinstance(each, Start):
            in_flight.append(each)
    return (*instructions, *map(_wait_for, in_flight))


def _wait_for(start: Start) -> Wait:
    return Wait(start.handle, (*start.sources, *start.targets), start.origin)
