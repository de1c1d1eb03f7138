"""The host IR: everything that one call does, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from fusewright.ir.algebra.index import Index, Symbol
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.checks import SizeCheck
from fusewright.ir.collective import Collective
from fusewright.ir.handle import KernelHandle
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding, Value, values_in
from fusewright.support import torch_private


@dataclass(frozen=True, slots=True)
class Cost:
    """`effort` is in the units of a kernel's work. `traffic` has the bytes touched of each input and output."""

    effort: Index = 0
    flops: Index = 0
    traffic: tuple[Index, ...] = ()


@dataclass(frozen=True, slots=True)
class Allocate:
    """Gives a buffer memory: in the arena at `offset`, or storage of its own if that is None.

    A buffer that `replaces` another shares its place for the launch in which the other is last read.
    """

    buffer: Buffer
    offset: Index | None = None
    replaces: Buffer | None = None


@dataclass(frozen=True, slots=True)
class Launch:
    """Runs a kernel. `overwritable` pairs an input with an output that could safely take its place."""

    kernel: KernelHandle
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    symbols: tuple[Symbol, ...] = ()
    origins: tuple[Origin, ...] = ()
    overwritable: tuple[tuple[Buffer, Buffer], ...] = ()
    cost: Cost = Cost()


@dataclass(frozen=True, slots=True)
class View:
    """Makes a tensor over a buffer's memory. It lives, and dies, with that buffer."""

    result: Opaque
    source: Strided


@dataclass(frozen=True, slots=True)
class CallAten:
    """Calls ATen or Python. It either writes into `out` or returns `results` in storage of their own."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]
    origin: Origin
    results: object = None
    out: Buffer | None = None
    bindings: tuple[Binding, ...] = ()
    may_keep_arguments: bool = False
    checks: tuple[SizeCheck, ...] = ()  # those that wait for its bindings


@dataclass(frozen=True, slots=True)
class Deallocate:
    value: Value


@dataclass(frozen=True, slots=True)
class Start:
    """Starts a collective that fills `targets` from `sources`, or with no sources, updates them."""

    handle: Opaque
    collective: Collective
    sources: tuple[Value, ...]
    targets: tuple[Value, ...]
    origin: Origin
    splits: tuple[tuple[Index, ...], ...] = ()  # for all-to-all: the rows from each rank, and to each


@dataclass(frozen=True, slots=True)
class Wait:
    """Blocks until a collective is complete. It `keeps` the collective's memory reserved until then."""

    handle: Opaque
    keeps: tuple[Value, ...]
    origin: Origin


@dataclass(frozen=True, slots=True)
class Loop:
    """Runs the instructions up to its `EndLoop` `count` times, which is at least once."""

    count: int


@dataclass(frozen=True, slots=True)
class EndLoop:
    """It `keeps` the values from outside the loop that the next turn will use again."""

    keeps: tuple[Value, ...] = ()


Instruction: TypeAlias = Allocate | Launch | View | CallAten | Deallocate | Start | Wait | Loop | EndLoop


@dataclass(frozen=True)
class HostProgram:
    inputs: tuple[Value, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[object, ...]
    bindings: tuple[Binding, ...] = ()
    constants: dict[Value, object] = field(default_factory=dict)
    arena_bytes: Index = 0
    scratch_bytes: Index = 0  # per thread, after the arena
    owns_inputs: bool = False  # it empties the list that it is called with, and frees each input after its last use
    checks: tuple[SizeCheck, ...] = ()  # tested before any instruction runs


def uses(instruction: Instruction) -> list[Value]:
    match instruction:
        case Launch():
            return [*instruction.inputs, *instruction.outputs]
        case View():
            return [instruction.source.buffer]
        case CallAten():
            return values_in((instruction.args, instruction.kwargs, instruction.out))
        case Start():
            return [*instruction.sources, *instruction.targets]
        case Wait() | EndLoop():
            return [*instruction.keeps]
    return []


def writes(instruction: Instruction) -> list[Value]:
    """Those of its uses that an instruction may change."""
    match instruction:
        case Launch():
            return [*instruction.outputs]
        case Start():
            return [*instruction.targets]
        case CallAten(out=None):
            schema = torch_private.schema(instruction.function)
            return uses(instruction) if schema is None or schema.is_mutable else []
        case CallAten():
            return values_in(instruction.out)
    return []


def unrolled(instructions: Sequence[Instruction]) -> list[Instruction]:
    """The instructions in the order in which they run, without those that mark loops."""
    order: list[Instruction] = []
    begun: list[tuple[int, int]] = []
    for instruction in instructions:
        if isinstance(instruction, Loop):
            begun.append((len(order), instruction.count))
        elif isinstance(instruction, EndLoop):
            start, count = begun.pop()
            order[start:] *= count
        else:
            order.append(instruction)
    return order


def acquires(instruction: Instruction) -> list[Value]:
    """The values that the program owns from here on, and must return or deallocate."""
    if isinstance(instruction, Allocate):
        return [instruction.buffer]
    return values_in(instruction.results) if isinstance(instruction, CallAten) else []


def returns_only_fresh_static_tensors(program: HostProgram) -> bool:
    fresh = {each.buffer for each in program.instructions if isinstance(each, Allocate)}
    has_calls = not all(isinstance(each, Allocate | Launch | View | Deallocate) for each in program.instructions)
    return not program.bindings and not has_calls and fresh.issuperset(values_in(program.outputs))


class Owners:
    """Finds the value whose memory a view uses."""

    def __init__(self, program: HostProgram) -> None:
        self._viewed: dict[Value, Value] = {
            each.result: each.source.buffer for each in program.instructions if isinstance(each, View)
        }

    def __call__(self, value: Value) -> Value:
        return self._viewed.get(value, value)
