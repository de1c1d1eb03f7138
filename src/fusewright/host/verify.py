"""Rejects a host program that leaks, frees twice, uses what it freed, or overlaps live buffers."""

from fusewright.errors import VerificationError
from fusewright.host.ir import Allocate, Deallocate, HostProgram, Launch, Owners, View, acquires, uses
from fusewright.host.plan import ALIGNMENT
from fusewright.ir.index import hint
from fusewright.ir.program import Value, values_in


def verify(program: HostProgram) -> None:
    owner = Owners(program)
    borrowed: set[Value] = {*(() if program.owns_inputs else program.inputs), *program.constants}
    views: set[Value] = set()
    live: dict[Value, range | None] = dict.fromkeys(program.inputs if program.owns_inputs else ())
    freed: set[Value] = set()
    replaced: dict[Value, Value] = {}
    overwritten: dict[Value, Value] = {}

    def check_use(value: Value) -> None:
        if owner(value) in freed:
            raise VerificationError(f"use after free of {value.name}")
        if owner(value) in overwritten:
            raise VerificationError(f"{value.name} is used after {overwritten[owner(value)].name} took its place")
        if value not in live and value not in borrowed and value not in views:
            raise VerificationError(f"{value.name} is used before it exists")

    for instruction in program.instructions:
        for value in uses(instruction):
            check_use(value)
        for value in acquires(instruction):
            if value in live or value in freed or value in borrowed:
                raise VerificationError(f"{value.name} is allocated twice")
            live[value] = _arena_range(program, instruction, live) if isinstance(instruction, Allocate) else None
        if isinstance(instruction, View):
            views.add(instruction.result)
        elif isinstance(instruction, Allocate) and instruction.replaces is not None:
            replaced[instruction.buffer] = instruction.replaces
        elif isinstance(instruction, Launch):
            overwritten.update((replaced[output], output) for output in instruction.outputs if output in replaced)
        elif isinstance(instruction, Deallocate):
            value = instruction.value
            if value in freed:
                raise VerificationError(f"double free of {value.name}")
            if value not in live:
                raise VerificationError(f"{value.name} is freed, but the program does not own it")
            del live[value]
            freed.add(value)
    for value in values_in(program.outputs):
        check_use(value)
        if live.get(owner(value)) is not None:
            raise VerificationError(f"{value.name} escapes the call but lies in the arena")
    if leaked := live.keys() - map(owner, values_in(program.outputs)):
        raise VerificationError(f"leak of {', '.join(sorted(value.name for value in leaked))}")


def _arena_range(program: HostProgram, allocate: Allocate, live: dict[Value, range | None]) -> range | None:
    if allocate.offset is None:
        return None
    name, start = allocate.buffer.name, hint(allocate.offset)
    own = range(start, start + hint(allocate.buffer.nbytes))
    if start % ALIGNMENT or own.stop > hint(program.arena_bytes):
        raise VerificationError(f"{name} is misaligned or ends beyond the arena")
    for value, other in live.items():
        if own and other and own.start < other.stop and other.start < own.stop:
            if value is not allocate.replaces or own != other:
                raise VerificationError(f"{name} overlaps {value.name}, which is still alive")
    return own
