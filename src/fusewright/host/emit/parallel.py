"""Groups launches into parallel regions, and emits what each thread of a region runs."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fusewright.cpu.loops.emit import KERNEL_PARAMETERS
from fusewright.host.emit.records import Record
from fusewright.host.emit.team import emit_step, join_team
from fusewright.host.ir import Allocate, Deallocate, Instruction, Launch, View
from fusewright.host.scratch import Scratch
from fusewright.ir.algebra.index import Index, hint
from fusewright.ir.buffer import Buffer
from fusewright.ir.handle import signs_of_runs
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import I32, I64, PTR, Value
from fusewright.llvm.target import Target

# Freeing a tensor needs the GIL. A region ends early rather than hold back this much.
_MOST_BYTES_HELD_BACK = 256 << 10
ARENA = "arena"
# What a region's threads need from the code around it.
Capture: TypeAlias = Buffer | Index | str


@dataclass
class ParallelRegion:
    """Launches, with the allocations among them moved `before` and the views and frees `after`."""

    before: list[Instruction] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    after: list[Instruction] = field(default_factory=list)


def in_regions(block: Sequence[Instruction]) -> Iterator[ParallelRegion | Instruction]:
    """Cuts a block into parallel regions, and the instructions that must run between them."""
    in_arena = {each.buffer for each in block if isinstance(each, Allocate) and each.is_in_arena}
    region = ParallelRegion()
    held_back = 0
    for instruction in block:
        is_movable = isinstance(instruction, Allocate | Launch | View | Deallocate)
        if not is_movable or (held_back >= _MOST_BYTES_HELD_BACK and isinstance(instruction, Allocate | Launch)):
            yield region
            region = ParallelRegion()
            held_back = 0
        if isinstance(instruction, Allocate):
            region.before.append(instruction)
        elif isinstance(instruction, Launch):
            region.launches.append(instruction)
        elif is_movable:
            region.after.append(instruction)
            freed = instruction.value if isinstance(instruction, Deallocate) else None
            if isinstance(freed, Buffer) and freed not in in_arena:
                held_back += hint(freed.nbytes)
        else:
            yield instruction
    yield region


def runs_of(launches: Sequence[Launch]) -> list[tuple[Launch, int]]:
    """The steps of a region, with a barrier after each: a launch, and the sign of its run."""
    return [(each, sign) for each in launches for sign in signs_of_runs(each.kernel.shares_scratch)]


def emit_region(
    target: Target, name: str, launches: Sequence[Launch], offsets: Mapping[Buffer, Index], scratch: Scratch
) -> tuple[Function, list[Capture]]:
    """Emits the function that each thread of a region runs.

    Also gives the captures that it must be passed, in order: addresses of buffers or of the arena, and sizes.
    """
    builder = Builder(target, name, [I64, I64, PTR], None)
    worker, captures = join_team(*builder.parameters)
    most_words = max(len(each.inputs + each.outputs + each.symbols) for each in launches) + 1
    arguments = Record(builder.stack(I64, most_words))
    positions: dict[Capture, int] = {}

    # Layers repeat the same few values, and loading a model takes as long as writing this text and assembling it.
    place_of = functools.cache(arguments.place)

    @functools.cache
    def captured(what: Capture) -> Value:
        return builder.integer(what) if isinstance(what, int) else captures[positions.setdefault(what, len(positions))]

    @functools.cache
    def in_arena(offset: Index) -> Value:
        return captured(ARENA) + captured(offset)

    for number, (launch, sign) in enumerate(runs_of(launches)):
        operands: list[Buffer | Index] = [*launch.inputs, *launch.outputs, *launch.symbols]
        operands += [sign * scratch.pitch(launch.kernel)] if sign else []
        for at, each in enumerate(operands):
            word = in_arena(offsets[each]) if isinstance(each, Buffer) and each in offsets else captured(each)
            builder.store(word, place_of(at))
        kernel = launch.kernel
        address = builder.function(kernel.name, I32, KERNEL_PARAMETERS)
        pitch = captured(scratch.pitch(kernel))
        emit_step(
            worker,
            address,
            arguments.pointer,
            number,
            captured(kernel.work),
            pitch,
            f"{kernel.name}_prepare" if sign < 0 else kernel.name,
        )
    return builder.finish(), list(positions)
