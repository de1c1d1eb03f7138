"""Runs a host program one instruction at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from fusewright.host.ir import (
    Allocate,
    Block,
    CallAten,
    Check,
    Control,
    Deallocate,
    For,
    HostProgram,
    If,
    Instruction,
    Launch,
    Load,
    Start,
    View,
    Wait,
    While,
    learns,
)
from fusewright.host.reserve import Reserves
from fusewright.host.scratch import THREADS, Scratch
from fusewright.ir.algebra.index import Index, Symbol, Symbolic, evaluate
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.program import Binding, Value, leaves, map_leaves
from fusewright.ir.safety.checks import SizeCheck, enforce
from fusewright.runtime import arenas, outputs, tensors, threads
from fusewright.runtime.collectives import InFlight
from fusewright.runtime.counters import count_call
from fusewright.support import torch_private
from fusewright.support.errors import SizeError

# Runs an instruction by calling its second argument, and may time it.
Watcher = Callable[[Instruction, Callable[[], None], "CallState"], None]


def _read_binding(binding: Binding, found: Any) -> int:
    is_integer = binding.size_of is None and binding.stride_of is None
    return int(found) if is_integer else tensors.read_dimension(found, tensors.dimension_of(binding))


def _fitting(size: int) -> int:
    if not -(2**63) <= size < 2**63:
        raise SizeError(tensors.OVERFLOW)
    return size


class Interpreter:
    """A callable host program. `kernels` gives each kernel's address, and keeps its code loaded."""

    def __init__(self, program: HostProgram, kernels: Mapping[str, int], *, trusts_layouts: bool = False) -> None:
        self.program = program
        self.kernels = kernels
        self.trusts_layouts = trusts_layouts
        # Worked out once, because a call must not spend its time on index algebra.
        self.is_flat = not any(isinstance(each, Control) for each in program.instructions)
        reserves = Reserves(program)
        allocations = (each for each in program.walk() if isinstance(each, Allocate))
        self.nbytes = {each.buffer: reserves.taken_by(each) for each in allocations}
        self.learns_sizes = not self.is_flat or any(map(learns, program.walk()))
        scratch = Scratch(program)
        launches = [each for each in program.walk() if isinstance(each, Launch)]
        self.scratch_bytes = scratch.planned_bytes
        self.pitches = {each.kernel.name: scratch.pitch(each.kernel) for each in launches}
        self.most_threads = {(each.kernel.name, each.symbols): each.kernel.threads for each in launches}
        self.uses_arena = self.scratch_bytes != 0 or bool(program.arena_buffers())
        self.last_sizes: tuple[dict[Symbol, int], dict[Index, int]] = ({}, {})

    def __call__(
        self, arguments: Sequence[object], *, most_threads: int | None = None, watcher: Watcher | None = None
    ) -> list[Any]:
        call = CallState(self, threads.available(most_threads))
        try:
            return call.run(arguments, watcher)
        finally:
            call.close()


class CallState:
    """The state of one call in flight."""

    def __init__(self, interpreter: Interpreter, most_threads: int) -> None:
        self._interpreter = interpreter
        self._objects: dict[Value, Any] = {}
        self._offsets: dict[Value, int] = {}
        self._views: dict[Value, set[Value]] = {}
        self._in_flight: set[Value] = set()
        self._symbols: dict[Symbol, int] = {}
        self._sizes: dict[Index, int] = {}
        self._arena: arenas.Arena | None = None
        self._scratch: int | None = None
        self._threads = most_threads
        self._held: dict[Value, int] = {}
        self._allocations = 0
        self._deallocations = 0
        self._live_bytes = 0
        self._peak_bytes = 0

    def run(self, arguments: Sequence[object], watcher: Watcher | None) -> list[Any]:
        interpreter = self._interpreter
        program = interpreter.program
        objects = self._objects
        objects.update(zip(program.inputs, arguments, strict=True))
        objects.update(program.constants)
        if program.owns_inputs and isinstance(arguments, list):
            arguments.clear()
        if program.bindings:
            self._bind(program.bindings)
            last_symbols, last_sizes = interpreter.last_sizes
            if last_symbols == self._symbols:
                self._sizes = last_sizes
            elif not interpreter.learns_sizes:
                interpreter.last_sizes = self._symbols, self._sizes
        self._check(program.checks)
        if not interpreter.trusts_layouts:
            for value in program.inputs:
                self._conform(value)
        if interpreter.uses_arena:
            arena_bytes = self.size(program.arena_bytes)
            scratch_bytes = evaluate(interpreter.scratch_bytes, self._symbols | {THREADS: self._threads})
            self._arena = arenas.acquire(_fitting(arena_bytes + scratch_bytes))
            self._scratch = self._arena.address + arena_bytes if scratch_bytes else None
        for instruction in program.instructions if interpreter.is_flat else self._in_order(program.instructions):
            if watcher is None:
                _HANDLERS[type(instruction)](self, instruction)
            else:
                watcher(instruction, functools.partial(_HANDLERS[type(instruction)], self, instruction), self)
        results = [
            objects[each] if type(each) is Buffer else map_leaves(self.argument, each) for each in program.outputs
        ]
        self._held.clear()
        return results

    def _in_order(self, block: Block) -> Iterator[Instruction]:
        """Follows loops and branches. Each instruction must have run before the next is asked for."""
        for instruction in block:
            match instruction:
                case For(count, body, index):
                    for iteration in range(self.size(count)):
                        if index is not None:
                            self._symbols[index] = iteration
                            self._sizes = {}
                        yield from self._in_order(body)
                case While(flag, body):
                    while self.argument(flag):
                        yield from self._in_order(body)
                case If(flag, body, otherwise):
                    yield from self._in_order(body if self.argument(flag) else otherwise)
                case Check(checks):
                    self._check(checks)
                case _:
                    yield instruction

    def close(self) -> None:
        """Frees what an exception left behind. Its traceback may keep this object alive."""
        for value in list(self._held):
            self.deallocate(Deallocate(value))
        self._objects.clear()
        # A collective in flight may still use the arena. Its tensors keep the memory until it is done.
        if self._arena is not None and not self._in_flight:
            arenas.release(self._arena)
        self._arena = None
        count_call(self._allocations, self._deallocations, self._peak_bytes)

    def size(self, index: Index) -> int:
        if type(index) is int:
            return index
        if index not in self._sizes:
            self._sizes[index] = _fitting(evaluate(index, self._symbols))
        return self._sizes[index]

    def _check(self, checks: tuple[SizeCheck, ...]) -> None:
        if any(self.size(check.margin) < 0 for check in checks):
            enforce(checks, self._symbols)

    def _all(self, indices: tuple[Index, ...]) -> Any:
        return tuple(map(self.size, indices)) if self._symbols else indices

    def _bind(self, bindings: tuple[Binding, ...]) -> None:
        for binding in bindings:
            if binding.symbol in self._symbols:  # by an earlier iteration of a loop
                self._sizes = {}
            self._symbols[binding.symbol] = _read_binding(binding, self._objects[binding.value])

    def _conform(self, value: Value) -> None:
        if isinstance(value, Buffer):
            layout = value.dtype, self._all(value.sizes), self._all(value.strides)
            self._objects[value] = tensors.conformed(self._objects[value], value.name, *layout)

    def _arena_tensor(self, view: Strided) -> torch.Tensor:
        assert self._arena is not None
        start = self._offsets[view.buffer] // view.dtype.itemsize + self.size(view.offset)
        return self._arena.tensor(view.dtype, self._all(view.sizes), self._all(view.strides), start)

    def argument(self, leaf: object) -> object:
        if isinstance(leaf, Buffer) and leaf in self._offsets:
            return self._arena_tensor(leaf.whole)
        if isinstance(leaf, Buffer | Opaque):
            return self._objects[leaf]
        return self.size(leaf) if isinstance(leaf, Symbolic) else leaf

    def allocate(self, instruction: Allocate) -> None:
        buffer = instruction.buffer
        nbytes = self.size(self._interpreter.nbytes[buffer])
        if instruction.offset is None:
            self._objects[buffer] = outputs.empty(
                self._all(buffer.sizes), self._all(buffer.strides), buffer.dtype, nbytes
            )
            nbytes = 0
        else:
            self._offsets[buffer] = self.size(instruction.offset)
            if instruction.replaces is not None:
                self._live_bytes -= self._held[instruction.replaces]
                self._held[instruction.replaces] = 0
            self._live_bytes += nbytes
            self._peak_bytes = max(self._peak_bytes, self._live_bytes)
        self._held[buffer] = nbytes
        self._allocations += 1

    def deallocate(self, instruction: Deallocate) -> None:
        value = instruction.value
        if value in self._held:
            self._live_bytes -= self._held.pop(value)
            self._deallocations += 1
        if self._offsets.pop(value, None) is None:
            del self._objects[value]
        for view in self._views.pop(value, ()):
            del self._objects[view]

    def view(self, instruction: View) -> None:
        source = instruction.source
        if source.buffer in self._offsets:
            tensor = self._arena_tensor(source)
        else:
            layout = self._all(source.sizes), self._all(source.strides), self.size(source.offset)
            tensor = tensors.view_of(self._objects[source.buffer], *layout)
        self._objects[instruction.result] = tensor
        self._views.setdefault(source.buffer, set()).add(instruction.result)

    def launch(self, instruction: Launch) -> None:
        offsets = self._offsets
        objects = self._objects
        kernel = instruction.kernel
        arena = self._arena.address if self._arena is not None else 0
        words = [
            arena + offsets[buffer] if buffer in offsets else tensors.address_of(objects[buffer], buffer.name)
            for buffer in instruction.inputs + instruction.outputs
        ]
        words += map(self._symbols.__getitem__, instruction.symbols)
        shares = min(self._threads, self.size(self._interpreter.most_threads[kernel.name, instruction.symbols]))
        scratch = self._scratch or 0
        pitch = self.size(self._interpreter.pitches[kernel.name])
        if self._scratch is None and pitch:
            extra = torch.empty(_fitting(pitch * shares), dtype=torch.uint8, device="cpu")
            scratch = extra.data_ptr()
        with torch_private.record_function(kernel.name):
            address = self._interpreter.kernels[kernel.name]
            status = threads.launch(address, words, scratch, pitch, shares, kernel.shares_scratch)
        if status:
            raise tensors.fault_error(status, instruction.origins)

    def call_aten(self, instruction: CallAten) -> None:
        args = [map_leaves(self.argument, argument) for argument in instruction.args]
        kwargs = {name: map_leaves(self.argument, argument) for name, argument in instruction.kwargs.items()}
        if instruction.out is not None:
            instruction.function(*args, **kwargs, out=self.argument(instruction.out))
            return
        self._receive(instruction.results, instruction.function(*args, **kwargs))
        self._bind(instruction.bindings)
        self._check(instruction.checks)
        for value in leaves(instruction.results):
            if isinstance(value, Buffer):
                self._conform(value)

    def load(self, instruction: Load) -> None:
        source: Any = instruction.source
        tensor: Any = self.argument(source.buffer)
        self._symbols[instruction.symbol] = int(tensors.view_of(tensor, (), (), self.size(source.offset)))
        self._sizes = {}
        self._check(instruction.checks)

    def start(self, instruction: Start) -> None:
        self._in_flight.add(instruction.handle)
        operands: Any = map_leaves(self.argument, (instruction.sources, instruction.targets, instruction.splits))
        self._objects[instruction.handle] = InFlight(instruction.collective, *operands)

    def wait(self, instruction: Wait) -> None:
        self._objects.pop(instruction.handle).wait()
        self._in_flight.remove(instruction.handle)

    def _receive(self, results: Any, returned: Any) -> None:
        if isinstance(results, list | tuple):
            for part, found in zip(results, returned, strict=True):
                self._receive(part, found)
        elif results is not None:
            self._objects[results] = returned


_HANDLERS: dict[type, Callable[[CallState, Any], None]] = {
    Allocate: CallState.allocate,
    Launch: CallState.launch,
    View: CallState.view,
    CallAten: CallState.call_aten,
    Deallocate: CallState.deallocate,
    Load: CallState.load,
    Start: CallState.start,
    Wait: CallState.wait,
}
