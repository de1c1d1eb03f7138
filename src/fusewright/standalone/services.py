"""The C runtime as a client of host code's services. `c/services.c` has the functions that are called here.

    void version(fw_call *call)

An error sets the call's status and returns. Memory outside the arena lies in the call's slots, which the runtime frees.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from fusewright.host.emit.program import emit_program
from fusewright.host.emit.records import Record
from fusewright.host.emit.services import Services, ThreadServices
from fusewright.host.emit.team import team_functions
from fusewright.host.ir import CallAten, HostProgram, Launch, Start, View, Wait, fillable
from fusewright.ir.algebra.index import Index, symbols
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.ops import Fault
from fusewright.ir.origin import Origin
from fusewright.ir.program import Binding, values_in
from fusewright.ir.program import Value as HostValue
from fusewright.ir.safety.checks import SizeCheck, escaped
from fusewright.llvm.builder import Builder, Function, Variable
from fusewright.llvm.ssa import F64, I8, I32, I64, PTR, Value
from fusewright.llvm.target import Target
from fusewright.lowering.seeds import is_all_seeds
from fusewright.program.signature import FixedSlot, Signature, TensorSlot
from fusewright.runtime import tensors
from fusewright.standalone.interface import Returned, returned_by
from fusewright.standalone.layout import Places

_PLACEHOLDER = "\x01"
_SCRATCH_SLOT = 0


class CallRecord(IntEnum):
    """The first words of `fw_call`."""

    ADDRESSES = 0
    SHAPES = 1
    SYMBOLS = 2
    PARTS = 3
    STATE = 4
    THREADS = 5


class LaunchErrors:
    """Collects each launch's messages for a bad index and for a division by zero. Equal regions share theirs."""

    def __init__(self) -> None:
        self.messages: list[tuple[str, ...]] = []
        self._starts: dict[tuple[tuple[Origin, ...], ...], int] = {}

    def start_of(self, launches: Sequence[Launch]) -> int:
        if (origins := tuple(each.origins for each in launches)) not in self._starts:
            self._starts[origins] = len(self.messages)
            faults = Fault.BAD_INDEX, Fault.ZERO_DIVISOR
            self.messages += [tuple(str(tensors.fault_error(fault, each)) for fault in faults) for each in origins]
        return self._starts[origins]


@dataclass(frozen=True)
class Surroundings:
    """What a host program is part of."""

    signature: Signature
    places: Places
    errors: LaunchErrors


def emit_version(name: str, program: HostProgram, around: Surroundings, target: Target) -> tuple[list[Function], int]:
    """Emits a version's host code. Returns its functions, and how many slots a call needs."""
    services = _CServices(Builder(target, name, [PTR], None), program, around)
    emit_program(program, services, ())
    return [*team_functions(target, _Pool()), services.finish()], services.slot_count


def pattern_of(message: str, count: int) -> str:
    """A check's message as the runtime takes it, with a mark where each of its values goes."""
    return message.replace(_PLACEHOLDER, "?").format(*_PLACEHOLDER * count)  # some of it is the user's own text


def draws_seeds(instruction: object) -> bool:
    """Whether it is one of the calls of ATen that the runtime stands in for."""
    is_call = isinstance(instruction, CallAten)
    return is_call and any(map(is_all_seeds, values_in((instruction.args, instruction.results))))  # type: ignore[attr-defined]


class _Pool(ThreadServices):
    def parallel_for(self, count: Value, body: Value, context: Value) -> None:
        count.builder.call_void("fw_parallel_for", count, body, context)

    def yield_thread(self, builder: Builder) -> None:
        builder.call_void("fw_yield")


class _CServices(Services):
    def __init__(self, builder: Builder, program: HostProgram, around: Surroundings) -> None:
        super().__init__(builder)
        self._program = program
        self._around = around
        self._call = Record(builder.parameters[0])
        self._arguments = [each for each in around.signature.slots if not isinstance(each, FixedSlot)]
        self._positions = {value: at for at, value in enumerate(program.inputs)}
        self._addresses: dict[HostValue, Variable] = {}
        self._slots: dict[HostValue, int] = {}
        returned = [(at, each) for at, each in enumerate(returned_by(program)) if each is not None]
        self._results = [each for _, each in returned]
        numbers = {at: number for number, (at, _) in enumerate(returned)}
        self._fills = {buffer: numbers[at] for buffer, at in fillable(program).items()}
        self._declared: set[int] = set()

    @property
    def slot_count(self) -> int:
        return len(self._slots) + 1

    def finish(self) -> Function:
        for number in range(len(self._results)):
            if number not in self._declared:
                self._declare(number)
        for number, result in enumerate(self._results):
            strides = self._words(result.strides if isinstance(result, Strided) else ())
            self.builder.call_void("fw_deliver_result", *self._with_call(number), self._data_of(result), strides)
        return self.builder.finish()

    def _data_of(self, result: Returned) -> Value:
        builder = self.builder
        if isinstance(result, Strided):
            return self._address(result.buffer).advance(I8, self.size(result.offset * result.dtype.itemsize))
        is_index = not isinstance(result, bool | float)
        number: Any = result
        value = self.size(number) if is_index else builder.constant(I8 if isinstance(result, bool) else F64, number)
        place = builder.stack(value.type, 1)
        builder.store(value, place)
        return place

    def _with_call(self, *numbers: Value | int) -> list[Value]:
        return [self._call.pointer, *map(self.builder.integer, numbers)]

    def _words(self, indices: Sequence[Index]) -> Value:
        return Record.on_stack(self.builder, [self.size(each) for each in indices]).pointer

    def _unless_null(self, pointer: Value) -> Value:
        with self.builder.when(pointer.to(I64).eq(0), rarely=True):
            self.builder.leave()
        return pointer

    def threads(self) -> Value:
        return self._call[CallRecord.THREADS]

    def is_profiled(self) -> Value:
        return self.builder.integer(0)

    def read(self, binding: Binding) -> Value:
        signature = self._around.signature
        at = self._positions[binding.value]
        if at >= len(self._arguments):
            name = signature.derived_symbols[at - len(self._arguments)]
            return Record(self._call.address(CallRecord.SYMBOLS))[list(signature.dimensions).index(name)]
        slot = self._arguments[at]
        if not isinstance(slot, TensorSlot):
            return self.builder.load(I64, self._address(binding.value))
        shape = Record(Record(self._call.address(CallRecord.SHAPES)).address(at))
        dim, is_stride = tensors.dimension_of(binding)
        dims = slot.order[list(slot.order).index(dim) + 1 :] if is_stride else [dim]
        return functools.reduce(operator.mul, (shape[each] for each in dims), self.builder.integer(1))

    def conform(self, buffer: Buffer) -> None:
        """Emits nothing: the runtime has copied any argument that was not laid out as expected."""

    def admit(self) -> None:
        """Declares the results whose sizes are known, so that a wrong shape is refused before any state changes."""
        known = {binding.symbol for binding in self._program.bindings}
        for number, result in enumerate(self._results):
            if not isinstance(result, Strided) or all(symbols(size) <= known for size in result.sizes):
                self._declare(number)

    def _declare(self, number: int) -> None:
        result = self._results[number]
        sizes = result.sizes if isinstance(result, Strided) else ()
        is_fine = self.builder.call("fw_declare_result", I32, *self._with_call(number, len(sizes)), self._words(sizes))
        with self.builder.when(is_fine.eq(0), rarely=True):
            self.builder.leave()
        self._declared.add(number)

    def allow_interrupt(self) -> None:
        with self.builder.when(self.builder.call("fw_is_interrupted", I32, *self._with_call()).ne(0), rarely=True):
            self.builder.leave()

    def take_arena(self, nbytes: Value) -> Value:
        return self._unless_null(self.builder.call("fw_take_arena", PTR, *self._with_call(nbytes))).to(I64)

    def take_scratch(self, nbytes: Value) -> Value:
        return self._unless_null(self.builder.call("fw_allocate", PTR, *self._with_call(_SCRATCH_SLOT, nbytes)))

    def allocate(self, buffer: Buffer) -> None:
        builder = self.builder
        slot = self._slots.setdefault(buffer, self.slot_count)
        request = builder.integer(slot), self.size(buffer.nbytes)
        if (number := self._fills.get(buffer)) is not None:
            if number not in self._declared:  # its size has come from data
                self._declare(number)
            result: Any = self._results[number]
            made = builder.call("fw_place_result", PTR, *self._with_call(number), self._words(result.strides), *request)
        else:
            made = builder.call("fw_allocate", PTR, *self._with_call(*request))
        self._addresses[buffer] = builder.variable(self._unless_null(made))

    def _address(self, value: HostValue) -> Value:
        if value in self._addresses:
            return self._addresses[value].value
        places = self._around.places
        if value in places.parts:
            return Record(self._call.address(CallRecord.PARTS)).address(places.parts[value])
        if value in places.state:
            return self._call.address(CallRecord.STATE).advance(I8, places.state[value])
        return Record(self._call.address(CallRecord.ADDRESSES)).address(self._positions[value])

    def store_address(self, buffer: Buffer, place: Value) -> None:
        self.builder.store(self._address(buffer).to(I64), place)

    def deallocate(self, value: HostValue) -> None:
        if value in self._slots:
            self.builder.call_void("fw_release", *self._with_call(self._slots[value]))

    def view(self, instruction: View) -> None:
        """Emits nothing: only results are views here, and `finish` reads them from their buffers."""

    def fallback(self, instruction: CallAten) -> None:
        assert draws_seeds(instruction), "a program that needs ATen is refused before this"
        for seed in values_in(instruction.results):
            if isinstance(seed, Buffer) and not is_all_seeds(seed):
                place = self.builder.stack(I64, 1)
                self._addresses[seed] = self.builder.variable(place)
                self.builder.store(self.builder.call("fw_draw_seed", I64, *self._with_call()), place)

    def start(self, instruction: Start) -> None:
        raise AssertionError("a program with collectives is refused before this")

    def wait(self, instruction: Wait) -> None:
        raise AssertionError("a program with collectives is refused before this")

    def _fail(self, pattern: str, values: Sequence[Index]) -> None:
        # What is computed on the way out is not there for the code that goes on.
        known = self.size.known
        self.size.known = dict(self.size.known)
        message = self.builder.string(pattern), self._words(values), self.builder.integer(len(values))
        self.builder.call_void("fw_fail_sizes", *self._with_call(), *message)
        self.builder.leave()
        self.size.known = known

    def fail_overflow(self) -> None:
        self._fail(tensors.OVERFLOW, ())

    def fail_checks(self, checks: Sequence[SizeCheck]) -> None:
        for check in checks:
            with self.builder.when(self.size(check.margin) < 0):
                origin = escaped(str(check.origin))
                self._fail(pattern_of(f"{check.message}, in {origin}", len(check.values)), check.values)

    def fail_launch(self, launches: Sequence[Launch], fault: Value) -> None:
        self.builder.call_void("fw_fail_launch", *self._with_call(self._around.errors.start_of(launches), fault))
        self.builder.leave()
