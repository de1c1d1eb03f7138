"""Rejects a host program that leaks, frees twice, uses what it freed, overlaps live buffers, or has a race."""

from collections.abc import Sequence

import torch

from fusewright.host.ir import (
    Allocate,
    Block,
    Deallocate,
    HostProgram,
    If,
    Instruction,
    Launch,
    Owners,
    Start,
    View,
    Wait,
    While,
    acquires,
    bodies,
    uses,
)
from fusewright.host.passes.memory import ALIGNMENT
from fusewright.host.passes.ordering import Conflicts, stretches
from fusewright.host.passes.waits import Hazards
from fusewright.host.printer import instruction_text
from fusewright.host.reserve import Reserves
from fusewright.ir.algebra.index import hint
from fusewright.ir.program import Value, values_in
from fusewright.support.errors import VerificationError


def verify(program: HostProgram) -> None:
    _verify_memory(program)
    owner = Owners(program)
    conflicts = Hazards(program)
    nested = [body for each in program.walk() for body in bodies(each)]
    for block in (program.instructions, *nested):
        _verify_collectives(block, owner, conflicts)
    for body in reversed(nested):  # inner ones first
        _verify_body(body)
    races = Conflicts(program)
    for block in (program.instructions, *nested):
        for stretch in stretches(block):
            _verify_order(stretch, races)
    for each in program.walk():
        if isinstance(each, While | If) and (each.flag.dtype != torch.bool or each.flag.numel != 1):
            raise VerificationError(f"the flag {each.flag.name} is not one bool")


def _verify_collectives(block: Sequence[Instruction], owner: Owners, conflicts: Hazards) -> None:
    in_flight: dict[Value, Start] = {}
    for instruction in block:
        if isinstance(instruction, Wait) and in_flight.pop(instruction.handle, None) is None:
            raise VerificationError(f"{instruction.handle.name} is waited for, but is not in flight")
        for start in in_flight.values():
            match instruction:
                case Deallocate(lost) | Allocate(replaces=lost):
                    is_race = any(lost is owner(value) for value in uses(start))
                case _:
                    is_race = conflicts(start, instruction)
            if is_race:
                raise VerificationError(f"{instruction_text(instruction)} comes before the Wait of {start.handle.name}")
        if isinstance(instruction, Start):
            in_flight[instruction.handle] = instruction
    if in_flight:
        raise VerificationError(f"nothing waits for {', '.join(handle.name for handle in in_flight)}")


def _verify_order(launches: Sequence[Launch], races: Conflicts) -> None:
    """Checks that any two launches either follow one another by a chain of waits, or have nothing to race for."""
    followed: list[int] = []  # for each launch, a bit for each that is done when it starts
    for number, launch in enumerate(launches):
        if (
            launch.lane < 0
            or (launch.lane and launch.kernel.shares_scratch)
            or any(distance < 1 for distance in launch.after)
        ):
            raise VerificationError(f"{instruction_text(launch)} cannot start on its lane, or waits for a later launch")
        done = 0
        for awaited in (number - distance for distance in launch.after if distance <= number):
            done |= followed[awaited] | 1 << awaited
        followed.append(done)
        unordered = (1 << number) - 1 - done
        while unordered:
            earlier = unordered.bit_length() - 1
            unordered -= 1 << earlier
            if (memory := races(launches[earlier], launch)) is not None:
                raise VerificationError(
                    f"{instruction_text(launch)} races {instruction_text(launches[earlier])} for {memory}"
                )


def _verify_body(body: Block) -> None:
    """Checks that a body leaves behind what it found, however often it runs."""
    own: set[Value] = set()
    for instruction in body:
        match instruction:
            case Deallocate(lost) | Allocate(replaces=lost) if lost is not None and lost not in own:
                raise VerificationError(f"{lost.name} is lost in a body that did not make it")
            case Deallocate(freed):
                own.remove(freed)
        own.update(acquires(instruction))
    if own:
        raise VerificationError(f"a body leaks {', '.join(sorted(each.name for each in own))}")


def _verify_memory(program: HostProgram) -> None:
    owner = Owners(program)
    reserves = Reserves(program)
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

    for instruction in program.walk():
        for value in uses(instruction):
            check_use(value)
        for value in acquires(instruction):
            if value in live or value in freed or value in borrowed:
                raise VerificationError(f"{value.name} is allocated twice")
            live[value] = (
                _arena_range(program, instruction, live, reserves) if isinstance(instruction, Allocate) else None
            )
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


def _arena_range(
    program: HostProgram, allocate: Allocate, live: dict[Value, range | None], reserves: Reserves
) -> range | None:
    if allocate.offset is None:
        return None
    name = allocate.buffer.name
    start = hint(allocate.offset)
    if (nbytes := reserves(allocate.buffer.nbytes)) is None:
        raise VerificationError(f"{name} lies in the arena, but its size has no bound")
    own = range(start, start + hint(nbytes))
    if start % ALIGNMENT or own.stop > hint(program.arena_bytes):
        raise VerificationError(f"{name} is misaligned or ends beyond the arena")
    for value, other in live.items():
        if own and other and own.start < other.stop and other.start < own.stop:
            if value is not allocate.replaces or own != other:
                raise VerificationError(f"{name} overlaps {value.name}, which is still alive")
    return own
