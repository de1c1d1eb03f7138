"""The host IR: everything that one call does, in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from fusewright.ir.algebra.index import Index, Symbol
from fusewright.ir.buffer import Buffer, Opaque, Strided, is_dense
from fusewright.ir.collective import Collective
from fusewright.ir.handle import KernelHandle
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding, Value, leaves, values_in
from fusewright.ir.safety.checks import SizeCheck
from fusewright.support import torch_private


@dataclass(frozen=True, slots=True)
class Cost:
    """An estimate of what one launch does.

    `effort` is in the units of a kernel's work. `traffic` has the bytes touched of each input and output.
    """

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

    @property
    def is_in_arena(self) -> bool:
        return self.offset is not None


@dataclass(frozen=True, slots=True)
class Launch:
    """Runs a kernel. `overwritable` pairs an input with an output that could safely take its place.

    It starts `after` the launches that lie so many back, and after any instruction that ends a parallel region. Its
    first share goes to the thread of `lane`, if there are enough.
    """

    kernel: KernelHandle
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    symbols: tuple[Symbol, ...] = ()
    origins: tuple[Origin, ...] = ()
    overwritable: tuple[tuple[Buffer, Buffer], ...] = ()
    cost: Cost = Cost()
    after: tuple[int, ...] = (1,)
    lane: int = 0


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
class Check:
    """Tests what the sizes must satisfy for the rest of a body to run."""

    checks: tuple[SizeCheck, ...]


@dataclass(frozen=True, slots=True)
class Load:
    """Learns a symbol from one int64 in memory."""

    symbol: Symbol
    source: Strided
    checks: tuple[SizeCheck, ...] = ()  # those that wait for it


# A body frees what it allocates and waits for what it starts. It carries a value to the next iteration, or to what
# follows, by writing to a buffer from outside. A flag is a buffer of one bool.


@dataclass(frozen=True, slots=True)
class For:
    """A counted loop: `for index in range(count): body`."""

    count: Index
    body: Block
    index: Symbol | None = None


@dataclass(frozen=True, slots=True)
class While:
    flag: Buffer
    body: Block


@dataclass(frozen=True, slots=True)
class If:
    flag: Buffer
    body: Block
    otherwise: Block = ()


Control: TypeAlias = For | While | If
WithinRegion: TypeAlias = Allocate | Launch | View | Deallocate
Instruction: TypeAlias = WithinRegion | CallAten | Start | Wait | Check | Load | Control
Block: TypeAlias = tuple[Instruction, ...]


@dataclass(frozen=True)
class HostProgram:
    """The instructions of one call, with its inputs, its outputs and the memory that it needs."""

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

    def arena_buffers(self) -> list[Buffer]:
        return [each.buffer for each in self.walk() if isinstance(each, Allocate) and each.is_in_arena]

    def mapped(self, change: Callable[[Instruction], Instruction]) -> HostProgram:
        """The same program with `change` applied to each instruction, at any depth."""

        def visit(block: Block) -> Block:
            return tuple(change(with_bodies(each, visit)) for each in block)

        return replace(self, instructions=visit(self.instructions))


def bodies(instruction: Instruction) -> tuple[Block, ...]:
    if isinstance(instruction, If):
        return instruction.body, instruction.otherwise
    return (instruction.body,) if isinstance(instruction, For | While) else ()


def with_bodies(instruction: Instruction, change: Callable[[Block], Block]) -> Instruction:
    if isinstance(instruction, If):
        return If(instruction.flag, change(instruction.body), change(instruction.otherwise))
    return replace(instruction, body=change(instruction.body)) if isinstance(instruction, For | While) else instruction


def walk(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """Every instruction once, as they are printed: a loop or branch comes before its bodies."""
    for instruction in instructions:
        yield instruction
        for body in bodies(instruction):
            yield from walk(body)


def uses(instruction: Instruction) -> list[Value]:
    """The values that an instruction reads or writes. A loop or branch uses whatever its bodies take from outside."""
    match instruction:
        case Launch():
            return [*instruction.inputs, *instruction.outputs]
        case View() | Load():
            return [instruction.source.buffer]
        case CallAten():
            return values_in((instruction.args, instruction.kwargs, instruction.out))
        case Start():
            return [*instruction.sources, *instruction.targets]
        case Wait():
            return [*instruction.keeps]
        case For(_, body):
            return _taken_from_outside(body)
        case While(flag) | If(flag):
            return [flag, *(value for body in bodies(instruction) for value in _taken_from_outside(body))]
    return []


def _taken_from_outside(body: Block) -> list[Value]:
    own: set[Value] = {each.result for each in body if isinstance(each, View)}
    own.update(value for each in body for value in acquires(each))
    return [*dict.fromkeys(value for each in body for value in uses(each) if value not in own)]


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
        case For() | While() | If():
            return uses(instruction)
    return []


def acquires(instruction: Instruction) -> list[Value]:
    """The values that the program owns from here on, and must return or deallocate."""
    if isinstance(instruction, Allocate):
        return [instruction.buffer]
    return values_in(instruction.results) if isinstance(instruction, CallAten) else []


def learns(instruction: Instruction) -> list[Symbol]:
    """The symbols whose values are known only once this instruction has run."""
    if isinstance(instruction, CallAten):
        return [each.symbol for each in instruction.bindings]
    return [instruction.symbol] if isinstance(instruction, Load) else []


def used_values(program: HostProgram) -> set[Value]:
    return {*(value for each in program.walk() for value in uses(each)), *values_in(program.outputs)}


def runs_only_kernels(program: HostProgram) -> bool:
    return not any(isinstance(each, CallAten | Start | Wait) for each in program.walk())


def returns_only_fresh_static_tensors(program: HostProgram) -> bool:
    fresh = {each.buffer for each in program.walk() if isinstance(each, Allocate)}
    is_static = not program.bindings and not any(map(learns, program.walk()))
    return is_static and runs_only_kernels(program) and fresh.issuperset(values_in(program.outputs))


def fillable(program: HostProgram) -> dict[Buffer, int]:
    """The buffers that a caller may supply for results, each with its result's position.

    They are those that only kernels touch and that are, in some shape, exactly one result.
    """
    owner = Owners(program)
    references = Counter(leaves(program.outputs))
    views = {each.result: each.source for each in program.walk() if isinstance(each, View)}
    references.update(
        value for each in program.walk() if not isinstance(each, Launch | Control) for value in uses(each)
    )
    fresh = {each.buffer for each in program.walk() if isinstance(each, Allocate)}
    found = {}
    for at, result in enumerate(program.outputs):
        buffer = owner(result) if isinstance(result, Buffer | Opaque) else None
        if isinstance(buffer, Buffer) and buffer in fresh:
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
