"""Packs intermediates into one arena.

Places are stacked using typical sizes. Each offset is then written as the highest end among the
places below that are alive at the same time, which holds for every value of the symbols. A size from data
counts at its bound.
"""

import bisect
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from fusewright.host.ir import (
    Allocate,
    CallAten,
    Deallocate,
    HostProgram,
    Instruction,
    Launch,
    Owners,
    bodies,
    uses,
    walk,
)
from fusewright.host.reserve import Reserves
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal, nonnegative
from fusewright.ir.algebra.index import Compound, Index, IndexOp, atoms, hint
from fusewright.ir.buffer import Buffer
from fusewright.ir.program import Value

ALIGNMENT = 64


@dataclass(eq=False)
class _Place:
    """One place in the arena, handed from each buffer to the one that overwrites it."""

    size: Index
    start: int
    stop: int
    buffers: list[Buffer]
    neighbours: list["_Place"] = field(default_factory=list)

    @functools.cached_property
    def typical(self) -> int:
        return hint(self.size)


def plan_memory(program: HostProgram) -> HostProgram:
    reserves = Reserves(program)
    places = _places(program, reserves)
    _link_neighbours(places)
    orders: list[Callable[[_Place], object]] = [
        lambda place: -place.typical,
        lambda place: -place.typical * (place.stop - place.start),
        lambda place: (-place.typical, -place.start),
        lambda place: place.start,
    ]
    offsets = min(
        (_stack(sorted(places, key=order)) for order in orders),  # type: ignore[arg-type]
        key=lambda offsets: max((at + place.typical for place, at in offsets.items()), default=0),
    )
    ends: dict[_Place, Index] = {}
    # A place that lies under another can never have the highest end. Leaving it out keeps the formulas short.
    covered: set[_Place] = set()
    under: dict[_Place, set[_Place]] = {}
    planned: dict[Buffer, Allocate] = {}
    for place in sorted(places, key=lambda place: offsets[place]):
        under[place] = {each for each in place.neighbours if each in ends}
        tops = _uncovered(place, under, offsets)
        offset = _highest(ends[each] for each in tops)
        ends[place] = offset + place.size
        covered.update(tops)
        for buffer, replaced in zip(place.buffers, [None, *place.buffers], strict=False):
            planned[buffer] = Allocate(buffer, offset, replaced)
    program = program.mapped(lambda each: planned.get(each.buffer, each) if isinstance(each, Allocate) else each)
    needs = (each.kernel.scratch_bytes for each in program.instructions if isinstance(each, Launch))
    in_bodies = (each.kernel.scratch_bytes for each in _in_bodies(program) if isinstance(each, Launch))
    all_needs = [*needs, *(arith.maximum(each, 0) for each in in_bodies)]
    scratch = _highest(each if (most := reserves(each)) is None else most for each in all_needs)
    arena = _highest(end for place, end in ends.items() if place not in covered)
    return replace(program, arena_bytes=arena, scratch_bytes=scratch)


def _uncovered(place: _Place, under: dict[_Place, set[_Place]], offsets: dict[_Place, int]) -> list[_Place]:
    """The neighbours under a place, but for those that are under another of them."""
    tops: list[_Place] = []
    for each in sorted(place.neighbours, key=lambda each: -offsets[each]):
        if each in under[place] and not any(each in under[top] for top in tops):
            tops.append(each)
    return tops


def _highest(indices: Iterable[Index]) -> Index:
    return functools.reduce(arith.maximum, sorted(dict.fromkeys(indices), key=lambda index: -hint(index)) or [0])


def _in_bodies(program: HostProgram) -> Iterator[Instruction]:
    return (each for outer in program.instructions for body in bodies(outer) for each in walk(body))


def _needs_checks(size: Index) -> bool:
    """Whether it could be negative, or divide by zero, for some sizes."""
    divisions = (IndexOp.FLOOR_DIV, IndexOp.MOD)
    divisors = (each.right for each in atoms(size) if isinstance(each, Compound) and each.function in divisions)
    return not nonnegative(size) or not all(less_equal(1, each) for each in divisors)


def _places(program: HostProgram, reserves: Reserves) -> list[_Place]:
    owner = Owners(program)
    freed_at: dict[Value, int] = {}
    last_use: dict[Value, int] = {}
    # The arena is laid out before a body's checks run, and whether or not they ever do.
    allocated = (each.buffer for each in _in_bodies(program) if isinstance(each, Allocate))
    kept_out: set[Value] = {buffer for buffer in allocated if _needs_checks(reserves(buffer.nbytes) or 0)}
    for number, instruction in enumerate(program.walk()):
        last_use.update(dict.fromkeys(map(owner, uses(instruction)), number))
        if isinstance(instruction, Deallocate):
            freed_at[instruction.value] = number
        elif isinstance(instruction, CallAten) and instruction.may_keep_arguments:
            kept_out.update(map(owner, uses(instruction)))
    place_of: dict[Buffer, _Place] = {}
    for number, instruction in enumerate(program.walk()):
        if isinstance(instruction, Allocate):
            buffer = instruction.buffer
            nbytes = reserves(buffer.nbytes)
            if buffer in freed_at and buffer not in kept_out and nbytes is not None:
                place_of[buffer] = _Place(arith.round_up(nbytes, ALIGNMENT), number, freed_at[buffer], [buffer])
        elif isinstance(instruction, Launch):
            for source, output in instruction.overwritable:
                old, new = place_of.get(source), place_of.get(output)
                if not (old and new and old.size == new.size and last_use[source] == number):
                    continue
                if old.buffers[-1] is source and new.buffers == [output]:
                    old.buffers.append(output)
                    old.stop = max(old.stop, new.stop)
                    place_of[output] = old
    return list(dict.fromkeys(place_of.values()))


def _link_neighbours(places: list[_Place]) -> None:
    alive: list[_Place] = []
    for place in sorted(places, key=lambda place: place.start):
        del alive[: bisect.bisect_left(alive, place.start, key=lambda other: other.stop)]
        for other in alive:
            other.neighbours.append(place)
            place.neighbours.append(other)
        bisect.insort(alive, place, key=lambda other: other.stop)


def _stack(places: list[_Place]) -> dict[_Place, int]:
    """Puts each place in turn in the lowest gap that its neighbours leave."""
    offsets: dict[_Place, int] = {}
    for place in places:
        offset = 0
        for start, size in sorted((offsets[other], other.typical) for other in place.neighbours if other in offsets):
            if start - offset >= place.typical:
                break
            offset = max(offset, start + size)
        offsets[place] = offset
    return offsets


def live_bytes(program: HostProgram, alignment: int = 1) -> Iterator[Index]:
    """The arena bytes that are alive after each allocation."""
    sizes: dict[Value, Index] = {}
    live: Index = 0
    reserves = Reserves(program)
    for instruction in program.walk():
        if isinstance(instruction, Allocate) and instruction.is_in_arena:
            sizes[instruction.buffer] = arith.round_up(reserves.taken_by(instruction), alignment)
            live += sizes[instruction.buffer] - (sizes.pop(instruction.replaces) if instruction.replaces else 0)
            yield live
        elif isinstance(instruction, Deallocate):
            live -= sizes.pop(instruction.value, 0)


def peak_live_bytes(program: HostProgram) -> int:
    """The most arena bytes alive at once at typical sizes, which no packing can beat."""
    return max(map(hint, live_bytes(program, ALIGNMENT)), default=0)
