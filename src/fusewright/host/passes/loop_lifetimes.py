"""Moves the allocation of what outlives a loop out of that loop's body."""

from collections.abc import Sequence
from dataclasses import replace

from fusewright.host.ir import Allocate, For, HostProgram, Instruction, Launch, Owners, uses
from fusewright.ir.program import Value, values_in


def hoist_allocations(program: HostProgram) -> HostProgram:
    if not any(isinstance(each, For) for each in program.instructions):
        return program
    owner = Owners(program)
    returned = set(map(owner, values_in(program.outputs)))
    return replace(program, instructions=_hoisted(program.instructions, returned, owner))


def _hoisted(block: Sequence[Instruction], used_after: set[Value], owner: Owners) -> tuple[Instruction, ...]:
    backwards: list[Instruction] = []
    used_later = set(used_after)
    for instruction in reversed(block):
        parts = [instruction]
        if isinstance(instruction, For):
            body = _hoisted(instruction.body, used_later, owner)
            before = [each for each in body if isinstance(each, Allocate) and each.buffer in used_later]
            parts = [*before, For(instruction.count, _sparing_outside([each for each in body if each not in before]))]
        backwards += reversed(parts)
        used_later.update(map(owner, uses(parts[-1])))
    return tuple(reversed(backwards))


def _sparing_outside(body: Sequence[Instruction]) -> tuple[Instruction, ...]:
    """The next iteration reads what comes from outside again, so only the body's own buffers may share a place."""
    own = {each.buffer for each in body if isinstance(each, Allocate)}
    return tuple(
        replace(each, overwritable=tuple(pair for pair in each.overwritable if own.issuperset(pair)))
        if isinstance(each, Launch)
        else each
        for each in body
    )
