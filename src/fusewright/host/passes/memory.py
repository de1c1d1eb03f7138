"""Packs intermediates into one arena.

Blocks are stacked using typical sizes. Each offset is then written as the highest end among the
blocks below that are alive at the same time, which holds for every value of the symbols.
"""

import bisect
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from fusewright.host.ir import Allocate, CallAten, Deallocate, HostProgram, Launch, Owners, uses
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, symbols
from fusewright.ir.buffer import Buffer
from fusewright.ir.program import Value

ALIGNMENT = 64


@dataclass(eq=False)
class _Block:
    """One place in the arena, handed from each buffer to the one that overwrites it."""

    size: Index
    start: int
    stop: int
    buffers: list[Buffer]
    neighbours: list["_Block"] = field(default_factory=list)

    @functools.cached_property
    def typical(self) -> int:
        return hint(self.size)


def aligned_bytes(buffer: Buffer) -> Index:
    return arith.round_up(buffer.nbytes, ALIGNMENT)


def plan_memory(program: HostProgram) -> HostProgram:
    blocks = _blocks(program)
    _link_neighbours(blocks)
    orders: list[Callable[[_Block], object]] = [
        lambda block: -block.typical,
        lambda block: -block.typical * (block.stop - block.start),
        lambda block: (-block.typical, -block.start),
        lambda block: block.start,
    ]
    places = min(
        (_stack(sorted(blocks, key=order)) for order in orders),  # type: ignore[arg-type]
        key=lambda places: max((at + block.typical for block, at in places.items()), default=0),
    )
    ends: dict[_Block, Index] = {}
    # A block that lies under another can never have the highest end. Leaving it out keeps the formulas short.
    covered: set[_Block] = set()
    under: dict[_Block, set[_Block]] = {}
    planned: dict[Buffer, Allocate] = {}
    for block in sorted(blocks, key=lambda block: places[block]):
        under[block] = {each for each in block.neighbours if each in ends}
        tops = _uncovered(block, under, places)
        offset = _highest(ends[each] for each in tops)
        ends[block] = offset + block.size
        covered.update(tops)
        for buffer, replaced in zip(block.buffers, [None, *block.buffers], strict=False):
            planned[buffer] = Allocate(buffer, offset, replaced)
    instructions = tuple(
        planned.get(each.buffer, each) if isinstance(each, Allocate) else each for each in program.instructions
    )
    scratch = _highest(each.kernel.scratch_bytes for each in instructions if isinstance(each, Launch))
    arena = _highest(end for block, end in ends.items() if block not in covered)
    return replace(program, instructions=instructions, arena_bytes=arena, scratch_bytes=scratch)


def _uncovered(block: _Block, under: dict[_Block, set[_Block]], places: dict[_Block, int]) -> list[_Block]:
    """The neighbours under a block, but for those that are under another of them."""
    tops: list[_Block] = []
    for each in sorted(block.neighbours, key=lambda each: -places[each]):
        if each in under[block] and not any(each in under[top] for top in tops):
            tops.append(each)
    return tops


def _highest(indices: Iterable[Index]) -> Index:
    return functools.reduce(arith.maximum, sorted(dict.fromkeys(indices), key=lambda index: -hint(index)) or [0])


def _blocks(program: HostProgram) -> list[_Block]:
    owner = Owners(program)
    known = {binding.symbol for binding in program.bindings}
    freed_at: dict[Value, int] = {}
    last_use: dict[Value, int] = {}
    kept: set[Value] = set()
    for number, instruction in enumerate(program.instructions):
        last_use.update(dict.fromkeys(map(owner, uses(instruction)), number))
        if isinstance(instruction, Deallocate):
            freed_at[instruction.value] = number
        elif isinstance(instruction, CallAten) and instruction.may_keep_arguments:
            kept.update(map(owner, uses(instruction)))
    block_of: dict[Buffer, _Block] = {}
    for number, instruction in enumerate(program.instructions):
        if isinstance(instruction, Allocate):
            buffer = instruction.buffer
            if buffer in freed_at and buffer not in kept and symbols(buffer.nbytes) <= known:
                block_of[buffer] = _Block(aligned_bytes(buffer), number, freed_at[buffer], [buffer])
        elif isinstance(instruction, Launch):
            for source, output in instruction.overwritable:
                old, new = block_of.get(source), block_of.get(output)
                if old and new and last_use[source] == number and old.buffers[-1] is source and new.buffers == [output]:
                    old.buffers.append(output)
                    old.stop, block_of[output] = max(old.stop, new.stop), old
    return list(dict.fromkeys(block_of.values()))


def _link_neighbours(blocks: list[_Block]) -> None:
    alive: list[_Block] = []
    for block in sorted(blocks, key=lambda block: block.start):
        del alive[: bisect.bisect_left(alive, block.start, key=lambda other: other.stop)]
        for other in alive:
            other.neighbours.append(block)
            block.neighbours.append(other)
        bisect.insort(alive, block, key=lambda other: other.stop)


def _stack(blocks: list[_Block]) -> dict[_Block, int]:
    """Puts each block in turn in the lowest gap that its neighbours leave."""
    places: dict[_Block, int] = {}
    for block in blocks:
        place = 0
        for start, size in sorted((places[other], other.typical) for other in block.neighbours if other in places):
            if start - place >= block.typical:
                break
            place = max(place, start + size)
        places[block] = place
    return places


def live_bytes(program: HostProgram, size: Callable[[Buffer], Index] = lambda buffer: buffer.nbytes) -> Iterator[Index]:
    """The arena bytes that are alive after each allocation."""
    sizes: dict[Value, Index] = {}
    live: Index = 0
    for instruction in program.instructions:
        if isinstance(instruction, Allocate) and instruction.offset is not None:
            sizes[instruction.buffer] = size(instruction.buffer)
            live += sizes[instruction.buffer] - (sizes.pop(instruction.replaces) if instruction.replaces else 0)
            yield live
        elif isinstance(instruction, Deallocate):
            live -= sizes.pop(instruction.value, 0)


def peak_live_bytes(program: HostProgram) -> int:
    """The most arena bytes alive at once at typical sizes, which no packing can beat."""
    return max(map(hint, live_bytes(program, aligned_bytes)), default=0)
