"""CPython as a client of host code's services: every value that is not in the arena is a Python object.

    ptr host_run(ptr bound, ptr slots, ptr call)

It holds the GIL except inside a region of launches, and returns a list of results, or null after an error.
"""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from fusewright.host.emit.program import emit_program
from fusewright.host.emit.records import Record
from fusewright.host.emit.services import Services
from fusewright.host.ir import (
    Allocate,
    Block,
    CallAten,
    Deallocate,
    HostProgram,
    Launch,
    Start,
    View,
    Wait,
    fillable,
)
from fusewright.host.passes.memory import live_bytes
from fusewright.ir.algebra.index import Symbol
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding, map_leaves
from fusewright.ir.program import Value as HostValue
from fusewright.ir.safety.checks import SizeCheck, enforce
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import BOOL, I32, I64, PTR, Value
from fusewright.llvm.target import host_target
from fusewright.runtime import arenas, outputs, tensors
from fusewright.runtime.collectives import InFlight
from fusewright.runtime.cpython.entries import ARENA_SLOT, FIRST_ARGUMENT_SLOT, CallRecord
from fusewright.runtime.cpython.python import PythonObjects
from fusewright.runtime.cpython.support import Support
from fusewright.support import torch_private

RUN = "host_run"
_ITERATIONS_WITH_THE_GIL = 1 << 12
_ADDRESSES = Opaque("addresses")


@dataclass(frozen=True)
class HostCode:
    """The functions of an emitted host program, and in `bound` the objects that they refer to.

    Any inputs that are not passed go in front of `bound` in a call, followed by the bytes of their addresses.
    """

    functions: list[Function]
    bound: list[object]
    slots: int


def _raise_fault(origins: Sequence[Sequence[Origin]], fault: int) -> NoReturn:
    number, status = divmod(fault, 1 << 32)
    raise tensors.fault_error(status, origins[number])


def _enforce(checks: Sequence[SizeCheck], symbols: Sequence[Symbol], *values: int) -> None:
    enforce(checks, dict(zip(symbols, values, strict=True)))


def _integer(number: Any, _: None) -> int:
    return int(number)


class CPythonServices(Services):
    """Implements the services of host code with CPython and PyTorch.

    A call passes the first `passed` inputs. If it `fills`, it may also give tensors to write results into.
    """

    def __init__(self, program: HostProgram, passed: int, support: Support, *, fills: bool) -> None:
        super().__init__(Builder(host_target(), RUN, [PTR, PTR, PTR], PTR))
        bound, slots, call = self.builder.parameters
        self._program = program
        self._passed = passed
        self._support = support
        self._call = Record(call)
        self._python = PythonObjects(self.builder, bound, slots, FIRST_ARGUMENT_SLOT + passed, self.size)
        self._slots = {value: at for at, value in enumerate(program.inputs[:passed], FIRST_ARGUMENT_SLOT)}
        ahead = [*program.inputs[passed:], *([_ADDRESSES] if program.inputs[passed:] else [])]
        self._bound = {value: at for at, value in enumerate([*ahead, *program.constants])}
        self._python.bound += [*(None for _ in ahead), *program.constants.values()]
        self._with_known_address = frozenset(ahead)
        if ahead:
            self._addresses = Record(self.builder.call("PyBytes_AsString", PTR, self._object(_ADDRESSES)))
        self._views: dict[HostValue, list[Opaque]] = {}
        self._sole_results = fillable(program)
        self._filled = self._sole_results if fills else {}
        self._slot_record = Record(slots)
        self._hiding_place = self._python.new_slot()
        self._arena_slot = ARENA_SLOT
        self._in_flight = 0
        self._iterations = self.builder.variable(self.builder.integer(0))

    def emit(self, *, trusts_layouts: bool) -> HostCode:
        untrusted = () if trusts_layouts else self._program.inputs[: self._passed]
        emit_program(self._program, self, untrusted)
        python = self._python
        results = python.build([map_leaves(self._argument, each) for each in self._program.outputs], is_fresh=True)
        self.builder.call_void("Py_IncRef", results)
        return HostCode(
            [self.builder.finish(results)], python.bound[len(self._with_known_address) :], python.slot_count
        )

    def threads(self) -> Value:
        return self._call[CallRecord.THREADS]

    def is_profiled(self) -> Value:
        return self._call[CallRecord.IS_PROFILED]

    def temporaries(self) -> AbstractContextManager[None]:
        return self._python.temporaries()

    def read(self, binding: Binding) -> Value:
        builder = self.builder
        python = self._python
        source = self._object(binding.value)
        if binding.size_of is None and binding.stride_of is None:
            return python.integer_from(_integer, source, None)
        dim, is_stride = tensors.dimension_of(binding)
        operands = source, builder.integer(dim), builder.constant(BOOL, is_stride)
        found = builder.variable(builder.call("dimension", I64, *operands))
        with builder.when(found.value < 0, rarely=True):
            found.value = python.integer_from(tensors.read_dimension, source, (dim, is_stride))
        return found.value

    def conform(self, buffer: Buffer) -> None:
        tensor = self._object(buffer)
        python = self._python
        with self.builder.when(~self._support.fits(tensor, buffer, self.size), rarely=True), python.temporaries():
            layout = buffer.name, buffer.dtype, buffer.sizes, buffer.strides, buffer.device
            self._define(buffer, python.call(self._conforming(buffer), tensor, *layout))

    def _conforming(self, buffer: Buffer) -> tensors.Conforming:
        return tensors.conformed

    def admit(self) -> None:
        self._call[CallRecord.PEAK_BYTES] = self.size.highest(live_bytes(self._program))

    def enter(self, block: Block) -> None:
        allocated = {each.buffer for each in block if isinstance(each, Allocate)}
        freed = [each for each in block if isinstance(each, Deallocate) and each.value in allocated]
        self._call[CallRecord.ALLOCATIONS] += len(allocated)
        self._call[CallRecord.DEALLOCATIONS] += len(freed)

    def allow_interrupt(self) -> None:
        builder = self.builder
        iterations = self._iterations
        iterations.value = iterations.value + 1
        # Small kernels keep the GIL, which other threads need, and so does the main one to hear a signal.
        with builder.when((iterations.value & _ITERATIONS_WITH_THE_GIL - 1).eq(0), rarely=True):
            builder.call_void("PyEval_RestoreThread", builder.call("PyEval_SaveThread", PTR))
        self._python.require(builder.call("PyErr_CheckSignals", I32).eq(0))

    def take_arena(self, nbytes: Value) -> Value:
        python = self._python
        with python.temporaries():
            arena = python.call(arenas.acquire, nbytes)
            python.put(ARENA_SLOT, arena)
            address = python.made_by("PyObject_GetAttr", arena, python.constant("address"))
            return self.builder.call("PyLong_AsLongLong", I64, address)

    def take_scratch(self, nbytes: Value) -> Value:
        place = self.builder.stack(I64, 1)
        self._store_address(self._python.call(outputs.empty, (nbytes,), (1,), torch.uint8, nbytes), "scratch", place)
        return self.builder.load(PTR, place)

    def allocate(self, buffer: Buffer) -> None:
        python = self._python
        layout = (buffer.sizes, buffer.strides, buffer.dtype)
        nbytes = buffer.nbytes
        if isinstance(nbytes, int) and nbytes < outputs.SMALLEST_POOLED:
            make = functools.partial(python.call, torch_private.empty_strided_cpu, *layout)
        else:
            make = functools.partial(python.call, outputs.empty, *layout, nbytes)
        if buffer not in self._filled:
            self._define(buffer, make())
            return
        for index in (*buffer.sizes, *buffer.strides, nbytes):
            self.size(index)  # ahead of the branch
        given = self._given(buffer)
        self._define(buffer, given)
        with self.builder.when(given.eq(python.constant(None))), python.temporaries():
            self._define(buffer, make())

    def store_address(self, buffer: Buffer, place: Value) -> None:
        if buffer in self._with_known_address:
            self.builder.store(self._addresses[self._bound[buffer]], place)
        else:
            self._store_address(self._object(buffer), buffer.name, place)

    def deallocate(self, value: HostValue) -> None:
        for each in (value, *self._views.pop(value, ())):
            if each in self._slots:
                self._python.release(self._slots.pop(each))

    def view(self, instruction: View) -> None:
        source = instruction.source
        if source.buffer in self.offsets:
            made = self._arena_tensor(source)
        else:
            # Nobody else will see the base, so it need not be tracked as one.
            view = torch_private.reinterpret_tensor if source.buffer in self._sole_results else tensors.view_of
            made = self._python.call(view, self._object(source.buffer), source.sizes, source.strides, source.offset)
        self._define(instruction.result, made)
        self._views.setdefault(source.buffer, []).append(instruction.result)

    def fallback(self, instruction: CallAten) -> None:
        args = [map_leaves(self._argument, argument) for argument in instruction.args]
        kwargs = {name: map_leaves(self._argument, argument) for name, argument in instruction.kwargs.items()}
        if instruction.out is not None:
            kwargs["out"] = self._argument(instruction.out)
        self._unpack(instruction.results, self._python.call(instruction.function, *args, keywords=kwargs))

    def start(self, instruction: Start) -> None:
        self._count_in_flight(1)
        operands: Any = map_leaves(self._argument, (instruction.sources, instruction.targets, instruction.splits))
        self._define(instruction.handle, self._python.call(InFlight, instruction.collective, *operands))

    def wait(self, instruction: Wait) -> None:
        self._python.call(InFlight.wait, self._object(instruction.handle))
        self._python.release(self._slots.pop(instruction.handle))
        self._count_in_flight(-1)

    def fail_overflow(self) -> None:
        self.builder.leave(self.builder.call("report_overflow", PTR))

    def fail_checks(self, checks: Sequence[SizeCheck]) -> None:
        symbols = sorted({symbol for check in checks for symbol in check.symbols}, key=lambda symbol: symbol.rank)
        with self._python.temporaries():
            self._python.call(functools.partial(_enforce, checks, symbols), *symbols)

    def fail_launch(self, launches: Sequence[Launch], fault: Value) -> None:
        with self._python.temporaries():
            self._python.call(functools.partial(_raise_fault, [launch.origins for launch in launches]), fault)

    def _object(self, value: HostValue) -> Value:
        if value in self._slots:
            return self._python.in_slot(self._slots[value])
        return self._python.bound_object(self._bound[value])

    def _define(self, value: HostValue, made: Value) -> None:
        if value not in self._slots:
            self._slots[value] = self._python.new_slot()
        self._python.put(self._slots[value], made)

    def _unpack(self, results: Any, returned: Value) -> None:
        if isinstance(results, list | tuple):
            for number, part in enumerate(results):
                self._unpack(part, self._python.made_by("PySequence_GetItem", returned, self.builder.integer(number)))
        elif results is not None:
            self._define(results, returned)

    def _argument(self, leaf: object) -> object:
        if isinstance(leaf, Buffer) and leaf in self.offsets:
            return self._arena_tensor(leaf.whole)
        return self._object(leaf) if isinstance(leaf, Buffer | Opaque) else leaf

    def _arena_tensor(self, view: Strided) -> Value:
        start = self.size(self.offsets[view.buffer]) // view.dtype.itemsize + self.size(view.offset)
        arena = self._python.in_slot(self._arena_slot)
        return self._python.call(arenas.Arena.tensor, arena, view.dtype, view.sizes, view.strides, start)

    def _given(self, buffer: Buffer) -> Value:
        """The caller's tensor for a buffer, or None."""
        given = self.builder.variable(self._python.constant(None))
        with self.builder.when(self._call[CallRecord.GIVEN].ne(0)):
            given.value = Record(self._call.address(CallRecord.GIVEN)).address(self._filled[buffer])
        return given.value

    def _store_address(self, tensor: Value, name: str, place: Value) -> None:
        self._python.require(self.builder.call("address", BOOL, tensor, self._python.constant(name), place))

    def _count_in_flight(self, change: int) -> None:
        """Hides the arena from the entry point while a collective may use it, so that an error cannot hand it on."""
        self._in_flight += change
        slot = self._hiding_place if self._in_flight else ARENA_SLOT
        if slot != self._arena_slot:
            self._slot_record[slot] = self._slot_record[self._arena_slot]
            self._slot_record[self._arena_slot] = 0
            self._arena_slot = slot
