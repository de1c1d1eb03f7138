"""The host IR: everything that one call does, in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from fusewright.ir.algebra.index import Index, Symbol
from fusewright.ir.buffer import Buffer, Opaque, Strided, is_dense
from fusewright.ir.checks import SizeCheck
from fusewright.ir.collective import Collective
from fusewright.ir.handle import KernelHandle
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding, Value, leaves, values_in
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
class For:
    """Runs its body `count` times, which is at least once.

    The body frees what it allocates and waits for what it starts. It carries a value from one iteration to the next by
    writing to a buffer from outside.
    """

    count: int
    body: tuple[Instruction, ...]


Instruction: TypeAlias = Allocate | Launch | View | CallAten | Deallocate | Start | Wait | For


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

    def walk(self) -> Iterator[Instruction]:
        return walk(self.instructions)

    def mapped(self, change: Callable[[Instruction], Instruction]) -> HostProgram:
        """With each instruction changed, at any depth. The loops themselves stay."""

        def visit(block: Sequence[Instruction]) -> tuple[Instruction, ...]:
            return tuple(For(each.count, visit(each.body)) if isinstance(each, For) else change(each) for each in block)

        return replace(self, instructions=visit(self.instructions))


def walk(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """Every instruction once, as they are printed: a loop comes before its body."""
    for instruction in instructions:
        yield instruction
        if isinstance(instruction, For):
            yield from walk(instruction.body)


def uses(instruction: Instruction) -> list[Value]:
    """A loop uses whatever its body takes from outside."""
    match instruction:
        case Launch():
            return [*instruction.inputs, *instruction.outputs]
        case View():
            return [instruction.source.buffer]
        case CallAten():
            return values_in((instruction.args, instruction.kwargs, instruction.out))
        case Start():
            return [*instruction.sources, *instruction.targets]
        case Wait():
            return [*instruction.keeps]
        case For(_, body):
            own: set[Value] = {each.result for each in walk(body) if isinstance(each, View)}
            own.update(value for each in walk(body) for value in acquires(each))
            return [*dict.fromkeys(value for each in body for value in uses(each) if value not in own)]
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
        case For():
            return uses(instruction)
    return []


def unrolled(instructions: Sequence[Instruction]) -> list[Instruction]:
    """The instructions in the order in which they run, with each loop's body repeated in its place."""
    order: list[Instruction] = []
    for instruction in instructions:
        order += unrolled(instruction.body) * instruction.count if isinstance(instruction, For) else [instruction]
    return order


def acquires(instruction: Instruction) -> list[Value]:
    """The values that the program owns from here on, and must return or deallocate."""
    if isinstance(instruction, Allocate):
        return [instruction.buffer]
    return values_in(instruction.results) if isinstance(instruction, CallAten) else []


def returns_only_fresh_static_tensors(program: HostProgram) -> bool:
    fresh = {each.buffer for each in program.walk() if isinstance(each, Allocate)}
    has_calls = not all(isinstance(each, Allocate | Launch | View | Deallocate) for each in program.walk())
    return not program.bindings and not has_calls and fresh.issuperset(values_in(program.outputs))


def fillable(program: HostProgram) -> dict[Buffer, int]:
    """The buffers that only kernels touch and that are, in some shape, exactly one result: with its position."""
    owner, references = Owners(program), Counter(leaves(program.outputs))
    views = {each.result: each.source for each in program.walk() if isinstance(each, View)}
    references.update(value for each in program.walk() if not isinstance(each, Launch | For) for value in uses(each))
    fresh = {each.buffer for each in program.walk() if isinstance(each, Allocate)}
    found = {}
    for at, result in enumerate(program.outputs):
        if isinstance(result, Buffer | Opaque) and isinstance(buffer := owner(result), Buffer) and buffer in fresh:
            view = views[result] if isinstance(result, Opaque) else buffer.whole
            is_all = view.numel == buffer.numel and view.offset == 0 and is_dense(view.sizes, view.strides)
            if references[result] == references[buffer] == 1 and is_all and buffer.is_dense:
                found[buffer] = at
    return found


class Owners:
    """Finds the value whose memory a view uses."""

    def __init__(self, program: HostProgram) -> None:
        self._viewed: dict[Value, Value] = {
            each.result: each.source.buffer for each in program.walk() if isinstance(each, View)
        }

    def __call__(self, value: Value) -> Value:
        return self._viewed.get(value, value)
