"""Groups launches into parallel regions, and lists the steps of each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fusewright.host.emit.steps import Step
from fusewright.host.ir import Allocate, Deallocate, Instruction, Launch, WithinRegion
from fusewright.host.scratch import Scratch
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, hint
from fusewright.ir.buffer import Buffer
from fusewright.ir.handle import FEWEST_SMALL_SHARES, MOST_SPANS, signs_of_runs

# Freeing a tensor needs the GIL. A region ends early rather than hold back this much.
_MOST_BYTES_HELD_BACK = 256 << 10
# Such as a norm's weights. Each share is taken to read all of one that is no larger.
_LARGEST_SMALL_INPUT = 16 << 10


@dataclass(frozen=True)
class InArena:
    offset: Index


@dataclass(frozen=True)
class KernelAddress:
    name: str


@dataclass(frozen=True)
class MostShares:
    """How many shares a launch may have, which depends on the size of its team."""

    in_few_threads: Index
    otherwise: Index

    def among(self, threads: int) -> Index:
        return self.in_few_threads if threads < FEWEST_SMALL_SHARES else self.otherwise


# What a region's threads need from the code around it: an address, a size, or a name for profiles.
Capture: TypeAlias = Buffer | InArena | KernelAddress | MostShares | Index | str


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
        is_movable = isinstance(instruction, WithinRegion)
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
    """For each step of a region, its launch and the sign of its run."""
    return [(each, sign) for each in launches for sign in signs_of_runs(each.kernel.shares_scratch)]


def steps_of(
    launches: Sequence[Launch], offsets: Mapping[Buffer, Index], scratch: Scratch
) -> tuple[list[Step], list[Capture]]:
    """A region's steps, and the captures that they refer to."""
    positions: dict[Capture, int] = {}

    def captured(what: Capture) -> int:
        if isinstance(what, Buffer) and what in offsets:
            what = InArena(offsets[what])
        return positions.setdefault(what, len(positions))

    written = {each for launch in launches for each in launch.outputs}

    def is_small_weight(buffer: Buffer) -> bool:
        is_small = isinstance(buffer.nbytes, int) and buffer.nbytes <= _LARGEST_SMALL_INPUT
        # An empty tensor has no memory, whatever its strides span.
        return is_small and buffer not in written and less_equal(1, buffer.numel)

    steps: list[Step] = []
    last_steps: list[int] = []
    for launch in launches:
        kernel = launch.kernel
        pitch = scratch.pitch(kernel)
        small = [] if kernel.lists_spans else [each for each in launch.inputs if is_small_weight(each)]
        # What lies before the region is done.
        awaited = [last_steps[-distance] for distance in launch.after if distance <= len(last_steps)]
        for sign in signs_of_runs(kernel.shares_scratch):
            operands: list[Capture] = [*launch.inputs, *launch.outputs, *launch.symbols]
            operands += [sign * pitch] if sign else []
            step = Step(
                kernel=captured(KernelAddress(kernel.name)),
                name=captured(f"{kernel.name}_prepare" if sign < 0 else kernel.name),
                shares=captured(MostShares(kernel.threads, kernel.shares)),
                pitch=captured(pitch),
                lane=launch.lane,
                arguments=[*map(captured, operands)],
                awaited=awaited,
                lists_spans=kernel.lists_spans,
                spans=[captured(what) for each in small[:MOST_SPANS] for what in (each, each.nbytes)],
            )
            awaited = [len(steps)]
            steps.append(step)
        last_steps += awaited
    return steps, list(positions)
