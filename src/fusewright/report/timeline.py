"""A host program as plain data: its lines, its steps, and when each buffer holds its place in the arena."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusewright.host.ir import (
    Allocate,
    CallAten,
    Check,
    Control,
    Deallocate,
    HostProgram,
    Instruction,
    Launch,
    Start,
    View,
    Wait,
)
from fusewright.host.passes.memory import peak_live_bytes
from fusewright.host.printer import host_text, instruction_lines
from fusewright.ir.algebra.index import hint
from fusewright.ir.origin import Origin
from fusewright.ir.printer import Printer
from fusewright.ir.program import Value


@dataclass(frozen=True, slots=True)
class Line:
    """A line of the program. One that does work is a step, and steps count from 1."""

    text: str
    is_bookkeeping: bool = False
    step: int | None = None
    kernel: int | None = None
    origins: tuple[Origin, ...] = ()


@dataclass(frozen=True, slots=True)
class Tenancy:
    """A buffer's place in the arena. Step `n` lasts from time `n - 1` to `n`."""

    name: str
    declaration: str
    offset: int
    nbytes: int
    start: float
    stop: float
    replaces: str | None


@dataclass(frozen=True)
class Timeline:
    """The lines of one host program, and the places of its buffers.

    Every number of bytes is for the `typical_sizes` of the symbols.
    """

    lines: tuple[Line, ...]
    tenancies: tuple[Tenancy, ...]
    arena_bytes: int
    peak_live_bytes: int
    typical_sizes: dict[str, int]

    @property
    def text(self) -> str:
        return "\n".join(line.text for line in self.lines)

    @property
    def steps(self) -> list[Line]:
        return [line for line in self.lines if line.step]


def timeline_of(program: HostProgram, kernel_numbers: Mapping[str, int]) -> Timeline:
    *heading, ending = map(Line, host_text(replace(program, instructions=())).split("\n"))
    lines: list[Line] = []
    tenancies: dict[Value, Tenancy] = {}
    stops: dict[Value, float] = {}
    now = 0
    for instruction, text in instruction_lines(program.instructions):
        if isinstance(instruction, Allocate | Deallocate | View | Check | Control):
            lines.append(Line(text, is_bookkeeping=True))
        else:
            now += 1
            kernel = kernel_numbers[instruction.kernel.name] if isinstance(instruction, Launch) else None
            lines.append(Line(text, step=now, kernel=kernel, origins=_origins(instruction)))
        match instruction:
            case Allocate(buffer, offset, replaced) if offset is not None:
                start: float = now
                if replaced:
                    # Both are alive in the launch that writes one over the other, so each gets half of it.
                    start = now + 0.5
                    stops[replaced] = start
                place = hint(offset), hint(buffer.nbytes)
                over = replaced.name if replaced else None
                tenancies[buffer] = Tenancy(buffer.name, Printer().declaration(buffer), *place, start, start, over)
            case Deallocate(value):
                stops.setdefault(value, now)
    return Timeline(
        (*heading, *lines, ending),
        tuple(replace(tenancy, stop=stops.get(buffer, now)) for buffer, tenancy in tenancies.items()),
        hint(program.arena_bytes),
        peak_live_bytes(program),
        {binding.symbol.name: binding.symbol.hint for binding in program.bindings},
    )


def _origins(instruction: Instruction) -> tuple[Origin, ...]:
    if isinstance(instruction, Launch):
        return instruction.origins
    return (instruction.origin,) if isinstance(instruction, CallAten | Start | Wait) else ()
