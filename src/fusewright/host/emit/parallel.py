"""Groups launches into parallel regions, and emits what each thread of a region runs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fusewright.cpu.loops.emit import KERNEL_PARAMETERS
from fusewright.host.emit.records import Record
from fusewright.host.emit.team import emit_step, join_team
from fusewright.host.ir import Allocate, Deallocate, HostProgram, Instruction, Launch, View
from fusewright.host.scratch import Scratch
from fusewright.ir.algebra.index import Index, hint
from fusewright.ir.buffer import Buffer
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import I32, I64, PTR, Value
from fusewright.llvm.target import host_target

# Freeing a tensor needs the GIL. A region ends early rather than hold back this much.
_MOST_BYTES_HELD_BACK = 256 << 10
ARENA = "arena"


@dataclass
class ParallelRegion:
    """Launches, with the allocations among them moved `before` and the views and frees `after`."""

    before: list[Instruction] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    after: list[Instruction] = field(default_factory=list)


def in_regions(program: HostProgram) -> Iterator[ParallelRegion | Instruction]:
    region, held_back, in_arena = ParallelRegion(), 0, set()
    for instruction in program.instructions:
        is_movable = isinstance(instruction, Allocate | Launch | View | Deallocate)
        if not is_movable or (held_back >= _MOST_BYTES_HELD_BACK and isinstance(instruction, Allocate | Launch)):
            yield region
            region, held_back = ParallelRegion(), 0
        if isinstance(instruction, Allocate):
            region.before.append(instruction)
            in_arena.update([] if instruction.offset is None else [instruction.buffer])
        elif isinstance(instruction, Launch):
            region.launches.append(instruction)
        elif is_movable:
            region.after.append(instruction)
            if isinstance(instruction, Deallocate) and isinstance(freed := instruction.value, Buffer):
                held_back += 0 if freed in in_arena else hint(freed.nbytes)
        else:
            yield instruction
    yield region


def emit_region(
    name: str, launches: Sequence[Launch], offsets: Mapping[Buffer, Index], scratch: Scratch
) -> tuple[Function, list[Buffer | Index | str]]:
    """The function, and what the words that it is given must hold: addresses of buffers or the arena, and sizes."""
    builder = Builder(host_target(), name, [I64, I64, PTR], None)
    worker, words = join_team(*builder.parameters)
    arguments = Record(builder.stack(I64, max(len(each.inputs + each.outputs + each.symbols) for each in launches)))
    wanted: dict[Buffer | Index | str, int] = {}

    def word(meaning: Buffer | Index | str) -> Value:
        return builder.integer(meaning) if isinstance(meaning, int) else words[wanted.setdefault(meaning, len(wanted))]

    for number, launch in enumerate(launches):
        operands: list[Buffer | Index] = [*launch.inputs, *launch.outputs, *launch.symbols]
        for at, each in enumerate(operands):
            arguments[at] = (
                word(ARENA) + word(offsets[each]) if isinstance(each, Buffer) and each in offsets else word(each)
            )
        kernel = launch.kernel
        address, pitch = builder.function(kernel.name, I32, KERNEL_PARAMETERS), word(scratch.pitch(kernel))
        emit_step(worker, address, arguments.pointer, number, word(kernel.work), pitch, kernel.name)
    return builder.finish(), list(wanted)
