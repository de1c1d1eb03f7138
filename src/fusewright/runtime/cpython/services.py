"""Emits a host program as LLVM functions.

    ptr host_run(ptr bound, ptr slots, ptr call)

It holds the GIL except inside a region of launches, and returns a list of results, or null after an error.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from fusewright.host.emit.parallel import ParallelRegion, emit_region, in_regions
from fusewright.host.emit.records import Record
from fusewright.host.ir import (
    Allocate,
    CallAten,
    Deallocate,
    EndLoop,
    HostProgram,
    Instruction,
    Launch,
    Loop,
    Owners,
    Start,
    View,
    Wait,
    unrolled,
    uses,
)
from fusewright.host.passes.memory import live_bytes
from fusewright.host.scratch import THREADS, Scratch
from fusewright.ir.algebra.index import Index, Symbol
from fusewright.ir.buffer import Buffer, Opaque, Strided, is_dense
from fusewright.ir.checks import SizeCheck, enforce
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding, leaves, map_leaves
from fusewright.ir.program import Value as HostValue
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import BOOL, I64, PTR, Value
from fusewright.llvm.target import host_target
from fusewright.runtime import arenas, outputs, tensors
from fusewright.runtime.collectives import InFlight
from fusewright.runtime.cpython.entries import ARENA_SLOT, FIRST_ARGUMENT_SLOT, CallRecord
from fusewright.runtime.cpython.python import PythonObjects
from fusewright.runtime.cpython.sizes import SizeValues
from fusewright.runtime.cpython.support import Support
from fusewright.support import torch_private

RUN = "host_run"


@dataclass(frozen=True)
class HostCode:
    """`bound` lists the objects that the code refers to. It starts with a gap for the inputs that are not passed."""

    functions: list[Function]
    bound: list[object]
    slots: int


def emit_host(program: HostProgram, passed: int, support: Support, *, trusts_layouts: bool, fills: bool) -> HostCode:
    """A call passes the first `passed` inputs. If it `fills`, it may also give tensors to write results into."""
    return _HostEmitter(program, passed, support).run(trusts_layouts, fillable(program) if fills else {})


def fillable(program: HostProgram) -> dict[Buffer, int]:
    """The buffers that only kernels touch and that are, in some shape, exactly one result: with its position."""
    owner, references = Owners(program), Counter(leaves(program.outputs))
    views = {each.result: each.source for each in program.instructions if isinstance(each, View)}
    references.update(value for each in program.instructions if not isinstance(each, Launch) for value in uses(each))
    fresh = {each.buffer for each in program.instructions if isinstance(each, Allocate)}
    found = {}
    for at, result in enumerate(program.outputs):
        if isinstance(result, Buffer | Opaque) and isinstance(buffer := owner(result), Buffer) and buffer in fresh:
            view = views[result] if isinstance(result, Opaque) else buffer.whole
            is_all = view.numel == buffer.numel and view.offset == 0 and is_dense(view.sizes, view.strides)
            if references[result] == references[buffer] == 1 and is_all and buffer.is_dense:
                found[buffer] = at
    return found


def _raise_fault(origins: Sequence[Sequence[Origin]], fault: int) -> NoReturn:
    number, status = divmod(fault, 1 << 32)
    raise tensors.fault_error(status, origins[number])


def _enforce(checks: Sequence[SizeCheck], symbols: Sequence[Symbol], *values: int) -> None:
    enforce(checks, dict(zip(symbols, values, strict=True)))


def _integer(number: Any, _: None) -> int:
    return int(number)


class _HostEmitter:
    def __init__(self, program: HostProgram, passed: int, support: Support) -> None:
        self._program, self._builder = program, Builder(host_target(), RUN, [PTR, PTR, PTR], PTR)
        bound, slots, call = self._builder.parameters
        self._call, self._size = Record(call), SizeValues(self._builder, support, self._report_overflow)
        self._python = PythonObjects(self._builder, bound, slots, FIRST_ARGUMENT_SLOT + passed, self._size)
        self._slots = {value: at for at, value in enumerate(program.inputs[:passed], FIRST_ARGUMENT_SLOT)}
        self._bound = {value: at for at, value in enumerate([*program.inputs[passed:], *program.constants])}
        self._python.bound += [*(None for _ in program.inputs[passed:]), *program.constants.values()]
        self._offsets: dict[Buffer, Index] = {}
        self._views: dict[HostValue, list[Opaque]] = {}
        self._regions: list[Function] = []
        self._arena = self._after_arena = self._builder.integer(0)
        self._scratch, self._size.known[THREADS] = Scratch(program), self._call[CallRecord.THREADS]
        self._sole_results = fillable(program)
        self._filled: dict[Buffer, int] = {}
        self._slot_words, self._hiding_place = Record(slots), self._python.new_slot()
        self._arena_slot, self._in_flight = ARENA_SLOT, 0

    def run(self, trusts_layouts: bool, filled: dict[Buffer, int]) -> HostCode:
        program, python, self._filled = self._program, self._python, filled
        self._bind(program.bindings)
        self._check(program.checks)
        for value in [] if trusts_layouts else list(self._slots):
            self._conform(value)
        self._take_arena()
        self._steps(in_regions(program))
        results = python.build([map_leaves(self._argument, each) for each in program.outputs], is_fresh=True)
        self._builder.call_void("Py_IncRef", results)
        return HostCode([*self._regions, self._builder.finish(results)], python.bound, python.slot_count)

    def _steps(self, steps: Iterator[ParallelRegion | Instruction]) -> None:
        """Emits steps up to the end of the current loop, or of the program."""
        for step in steps:
            if isinstance(step, EndLoop):
                return
            if isinstance(step, Loop):
                known = dict(self._size.known)
                with self._builder.loop(0, step.count):
                    self._steps(steps)
                self._size.known = known  # LLVM does not know that the body runs at all
            else:
                self._step(step)

    def _step(self, step: ParallelRegion | Instruction) -> None:
        with self._python.temporaries():
            match step:
                case ParallelRegion(before, launches, after):
                    for instruction in before:
                        self._step(instruction)
                    if launches:
                        self._launch(launches)
                    for instruction in after:
                        self._step(instruction)
                case Allocate():
                    self._allocate(step)
                case View():
                    self._view(step)
                case CallAten():
                    self._call_aten(step)
                case Start():
                    self._start(step)
                case Wait():
                    self._wait(step)
                case Deallocate(value):
                    for each in (value, *self._views.pop(value, ())):
                        if each in self._slots:
                            self._python.release(self._slots.pop(each))

    def _object(self, value: HostValue) -> Value:
        if value in self._slots:
            return self._python.in_slot(self._slots[value])
        return self._python.bound_object(self._bound[value])

    def _define(self, value: HostValue, made: Value) -> None:
        if value not in self._slots:
            self._slots[value] = self._python.new_slot()
        self._python.put(self._slots[value], made)

    def _arena_tensor(self, view: Strided) -> Value:
        start = self._size(self._offsets[view.buffer]) // view.dtype.itemsize + self._size(view.offset)
        arena = self._python.in_slot(self._arena_slot)
        return self._python.call(arenas.Arena.tensor, arena, view.dtype, view.sizes, view.strides, start)

    def _argument(self, leaf: object) -> object:
        if isinstance(leaf, Buffer) and leaf in self._offsets:
            return self._arena_tensor(leaf.whole)
        return self._object(leaf) if isinstance(leaf, Buffer | Opaque) else leaf

    def _bind(self, bindings: Sequence[Binding]) -> None:
        builder, python = self._builder, self._python
        for binding in bindings:
            source = self._object(binding.value)
            if binding.size_of is None and binding.stride_of is None:
                self._size.known[binding.symbol] = python.integer_from(_integer, source, None)
                continue
            dim, is_stride = which = tensors.dimension_of(binding)
            operands = source, builder.integer(dim), builder.constant(BOOL, is_stride)
            found = builder.variable(builder.call("dimension", I64, *operands))
            with builder.when(found.value < 0, rarely=True):
                found.value = python.integer_from(tensors.read_dimension, source, which)
            self._size.known[binding.symbol] = found.value

    def _report_overflow(self) -> None:
        self._builder.leave(self._builder.call("report_overflow", PTR))

    def _check(self, checks: Sequence[SizeCheck]) -> None:
        """One branch serves them all. Python finds out which of them failed."""
        if not checks:
            return
        least = functools.reduce(self._builder.min, [self._size(check.margin) for check in checks])
        symbols = sorted({symbol for check in checks for symbol in check.symbols}, key=lambda symbol: symbol.rank)
        with self._builder.when(least < 0, rarely=True), self._python.temporaries():
            self._python.call(functools.partial(_enforce, checks, symbols), *symbols)

    def _conform(self, value: object) -> None:
        if isinstance(value, Buffer):
            tensor, python = self._object(value), self._python
            with self._builder.when(~self._size.fits(tensor, value), rarely=True), python.temporaries():
                layout = value.name, value.dtype, value.sizes, value.strides
                self._define(value, python.call(tensors.conformed, tensor, *layout))

    def _take_arena(self) -> None:
        program, call, python = self._program, self._call, self._python
        order = unrolled(program.instructions)
        allocated = {each.buffer: each.offset for each in order if isinstance(each, Allocate)}
        call[CallRecord.ALLOCATIONS] = sum(isinstance(each, Allocate) for each in order)
        call[CallRecord.DEALLOCATIONS] = sum(isinstance(each, Deallocate) and each.value in allocated for each in order)
        call[CallRecord.PEAK_BYTES] = self._size.highest(live_bytes(program))
        if self._scratch.planned_bytes == 0 and all(offset is None for offset in allocated.values()):
            return
        arena_bytes = self._size(program.arena_bytes)
        with python.temporaries():
            arena = python.call(arenas.acquire, self._size(program.arena_bytes + self._scratch.planned_bytes))
            python.put(ARENA_SLOT, arena)
            address = python.made_by("PyObject_GetAttr", arena, python.constant("address"))
            self._arena = self._builder.call("PyLong_AsLongLong", I64, address)
        self._after_arena = self._arena + arena_bytes

    def _given(self, buffer: Buffer) -> Value:
        """The caller's tensor for a buffer, or None."""
        builder = self._builder
        given = builder.variable(self._python.constant(None))
        with builder.when(self._call[CallRecord.GIVEN].ne(0)):
            given.value = Record(self._call.address(CallRecord.GIVEN)).address(self._filled[buffer])
        return given.value

    def _allocate(self, instruction: Allocate) -> None:
        builder, python, buffer = self._builder, self._python, instruction.buffer
        if instruction.offset is not None:
            self._offsets[buffer] = instruction.offset
            return
        layout, nbytes = (buffer.sizes, buffer.strides, buffer.dtype), buffer.nbytes
        if isinstance(nbytes, int) and nbytes < outputs.SMALLEST_POOLED:
            make = functools.partial(python.call, torch_private.empty_strided_cpu, *layout)
        else:
            make = functools.partial(python.call, outputs.empty, *layout, nbytes)
        if buffer not in self._filled:
            self._define(buffer, make())
            return
        for index in (*buffer.sizes, *buffer.strides, nbytes):
            self._size(index)
        self._define(buffer, given := self._given(buffer))
        with builder.when(given.eq(python.constant(None))), python.temporaries():
            self._define(buffer, make())

    def _view(self, instruction: View) -> None:
        source = instruction.source
        if source.buffer in self._offsets:
            made = self._arena_tensor(source)
        else:
            # Nobody else will see the base, so it need not be tracked as one.
            view = torch_private.reinterpret_tensor if source.buffer in self._sole_results else tensors.view_of
            made = self._python.call(view, self._object(source.buffer), source.sizes, source.strides, source.offset)
        self._define(instruction.result, made)
        self._views.setdefault(source.buffer, []).append(instruction.result)

    def _call_aten(self, instruction: CallAten) -> None:
        args = [map_leaves(self._argument, argument) for argument in instruction.args]
        kwargs = {name: map_leaves(self._argument, argument) for name, argument in instruction.kwargs.items()}
        if instruction.out is not None:
            kwargs["out"] = self._argument(instruction.out)
        self._receive(instruction.results, self._python.call(instruction.function, *args, keywords=kwargs))
        self._bind(instruction.bindings)
        self._check(instruction.checks)
        for value in leaves(instruction.results):
            self._conform(value)

    def _start(self, instruction: Start) -> None:
        self._count_in_flight(1)
        operands: Any = map_leaves(self._argument, (instruction.sources, instruction.targets, instruction.splits))
        self._define(instruction.handle, self._python.call(InFlight, instruction.collective, *operands))

    def _wait(self, instruction: Wait) -> None:
        self._python.call(InFlight.wait, self._object(instruction.handle))
        self._python.release(self._slots.pop(instruction.handle))
        self._count_in_flight(-1)

    def _count_in_flight(self, change: int) -> None:
        """Hides the arena from the entry point while a collective may use it, so that an error cannot hand it on."""
        self._in_flight += change
        slot = self._hiding_place if self._in_flight else ARENA_SLOT
        if slot != self._arena_slot:
            self._slot_words[slot] = self._slot_words[self._arena_slot]
            self._slot_words[self._arena_slot], self._arena_slot = 0, slot

    def _receive(self, results: Any, returned: Value) -> None:
        if isinstance(results, list | tuple):
            for number, part in enumerate(results):
                self._receive(part, self._python.made_by("PySequence_GetItem", returned, self._builder.integer(number)))
        elif results is not None:
            self._define(results, returned)

    def _address(self, tensor: Value, name: str, place: Value) -> None:
        self._python.require(self._builder.call("address", BOOL, tensor, self._python.constant(name), place))

    def _region_scratch(self, launches: Sequence[Launch]) -> Value:
        if self._scratch.is_planned:
            return self._after_arena.to(PTR)
        nbytes, place = self._size(self._scratch.bytes_for(launches)), self._builder.stack(I64, 1)
        self._address(self._python.call(outputs.empty, (nbytes,), (1,), torch.uint8, nbytes), "scratch", place)
        return self._builder.load(PTR, place)

    def _launch(self, launches: Sequence[Launch]) -> None:
        builder, python, call = self._builder, self._python, self._call
        body, wanted = emit_region(f"host_region{len(self._regions)}", launches, self._offsets, self._scratch)
        self._regions.append(body)
        words = Record(builder.stack(I64, max(len(wanted), 1)))
        for number, meaning in enumerate(wanted):
            if isinstance(meaning, Buffer):
                self._address(self._object(meaning), meaning.name, words.place(number))
            else:
                words[number] = self._arena if isinstance(meaning, str) else self._size(meaning)
        fault = builder.call(
            "region",
            I64,
            builder.function(body.name, None, [I64, I64, PTR]),
            words.pointer,
            self._region_scratch(launches),
            call[CallRecord.THREADS],
            call[CallRecord.IS_PROFILED],
            self._size.highest(launch.kernel.work for launch in launches),
            self._size(sum(launch.cost.effort for launch in launches)),
        )
        with builder.when(fault.ne(0), rarely=True), python.temporaries():
            python.call(functools.partial(_raise_fault, [launch.origins for launch in launches]), fault)
