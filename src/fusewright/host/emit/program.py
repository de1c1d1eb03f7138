"""Emits a host program as LLVM: its checks, its places in the arena, its launches and its control flow.

Everything else is a request to the runtime, through the table in `services.py`.
"""

import functools
from collections.abc import Sequence

from fusewright.cpu.loops.emit import KERNEL_PARAMETERS
from fusewright.host.emit.parallel import (
    Capture,
    InArena,
    KernelAddress,
    MostShares,
    ParallelRegion,
    in_regions,
    runs_of,
    steps_of,
)
from fusewright.host.emit.records import Record
from fusewright.host.emit.services import DeviceServices, Services
from fusewright.host.emit.steps import table_bytes
from fusewright.host.ir import (
    Allocate,
    Block,
    CallAten,
    Check,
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
)
from fusewright.host.scratch import THREADS, Scratch
from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Buffer
from fusewright.ir.handle import FEWEST_SMALL_SHARES
from fusewright.ir.program import Binding, leaves
from fusewright.ir.safety.checks import SizeCheck
from fusewright.llvm.ssa import I8, I32, I64, PTR, Value


def emit_program(program: HostProgram, services: Services, untrusted: Sequence[object]) -> None:
    """Continues the function that `services` has begun.

    `untrusted` are the inputs whose layouts nothing has checked.
    """
    _HostEmitter(program, services).run(untrusted)


class _HostEmitter:
    def __init__(self, program: HostProgram, services: Services) -> None:
        self._program = program
        self._services = services
        self._builder = services.builder
        self._size = services.size
        self._arena = self._builder.integer(0)
        self._after_arena = self._builder.integer(0)
        self._scratch = Scratch(program)
        self._size.known[THREADS] = services.threads()

    def run(self, untrusted: Sequence[object]) -> None:
        program = self._program
        self._receive(untrusted, program.bindings, program.checks)
        self._services.admit()
        if program.arena_buffers() or self._scratch.planned_bytes != 0:
            self._arena = self._services.take_arena(self._size(program.arena_bytes + self._scratch.planned_bytes))
            self._after_arena = self._arena + self._size(program.arena_bytes)
        self._block(program.instructions)

    def _receive(self, values: object, bindings: Sequence[Binding], checks: Sequence[SizeCheck]) -> None:
        """Takes in arguments, or a fallback's results: first their sizes, then the checks on those, then layouts."""
        for binding in bindings:
            self._size.known[binding.symbol] = self._services.read(binding)
        self._check(checks)
        for value in leaves(values):
            if isinstance(value, Buffer):
                self._services.conform(value)

    def _check(self, checks: Sequence[SizeCheck]) -> None:
        if checks:
            least = functools.reduce(self._builder.min, [self._size(check.margin) for check in checks])
            with self._builder.when(least < 0, rarely=True):
                self._services.fail_checks(checks)

    def _block(self, block: Block) -> None:
        self._services.enter(block)
        for step in in_regions(block):
            self._step(step)

    def _body(self, body: Block, given: dict[Index, Value] | None = None) -> None:
        """Emits the body of a loop or branch. It may not run, so the sizes and views that it makes end with it."""
        known = self._size.known
        self._size.known = known | (given or {})
        self._block(body)
        for view in (each for each in body if isinstance(each, View)):
            self._services.deallocate(view.result)
        self._size.known = known

    def _address(self, buffer: Buffer) -> Value:
        if buffer in self._services.offsets:
            return (self._arena + self._size(self._services.offsets[buffer])).to(PTR)
        place = self._builder.stack(I64, 1)
        self._services.store_address(buffer, place)
        return self._builder.load(PTR, place)

    def _is_set(self, flag: Buffer) -> Value:
        return self._builder.load(I8, self._address(flag)).ne(0)

    def _step(self, step: ParallelRegion | Instruction) -> None:
        builder = self._builder
        services = self._services
        with services.temporaries():
            match step:
                case ParallelRegion(before, launches, after):
                    for instruction in before:
                        self._step(instruction)
                    if isinstance(services, DeviceServices):
                        for launch in launches:
                            services.queue(launch, [self._address(each) for each in launch.inputs + launch.outputs])
                    elif launches:
                        self._launch(launches)
                    for instruction in after:
                        self._step(instruction)
                case For(count, body, index):
                    with builder.loop(0, count if isinstance(count, int) else self._size(count)) as iteration:
                        services.allow_interrupt()
                        self._body(body, None if index is None else {index: iteration})
                case While(flag, body):
                    with builder.when(self._is_set(flag)), builder.repeat(lambda: self._is_set(flag)):
                        services.allow_interrupt()
                        self._body(body)
                case If(flag, body, otherwise):
                    is_set = self._is_set(flag)
                    with builder.when(is_set):
                        self._body(body)
                    with builder.when(~is_set):
                        self._body(otherwise)
                case Check(checks):
                    self._check(checks)
                case Load(symbol, source, checks):
                    place = self._address(source.buffer).advance(I64, self._size(source.offset))
                    self._size.known[symbol] = builder.load(I64, place)
                    self._check(checks)
                case Allocate(buffer, offset) if offset is not None:
                    services.offsets[buffer] = offset
                case Allocate(buffer):
                    services.allocate(buffer)
                case Deallocate(value):
                    services.deallocate(value)
                case View():
                    services.view(step)
                case CallAten():
                    services.fallback(step)
                    self._receive(step.results, step.bindings, step.checks)
                case Start():
                    services.start(step)
                case Wait():
                    services.wait(step)

    def _launch(self, launches: Sequence[Launch]) -> None:
        builder = self._builder
        services = self._services
        kernels = dict.fromkeys(launch.kernel for launch in launches)
        threads = builder.min(self._size.highest(kernel.threads for kernel in kernels), services.threads())
        steps, wanted = steps_of(launches, services.offsets, self._scratch)
        captures = Record(builder.stack(I64, len(wanted)))
        for number, what in enumerate(wanted):
            if isinstance(what, Buffer):
                services.store_address(what, captures.place(number))
            else:
                captures[number] = self._captured(what, threads)
        if self._scratch.is_planned:
            scratch = self._after_arena.to(PTR)
        else:
            scratch = services.take_scratch(self._size(self._scratch.bytes_for(launches)))
        table = builder.data(table_bytes(steps))
        work = self._size(sum(launch.cost.effort for launch in launches))
        fault = builder.call("region", I64, table, captures.pointer, scratch, threads, services.is_profiled(), work)
        with builder.when(fault.ne(0), rarely=True):
            services.fail_launch([launch for launch, _ in runs_of(launches)], fault)

    def _captured(self, what: Capture, threads: Value) -> Value:
        match what:
            case InArena(offset):
                return self._arena + self._size(offset)
            case KernelAddress(name):
                return self._builder.function(name, I32, KERNEL_PARAMETERS)
            case MostShares(in_few_threads, otherwise):
                are_few = threads < FEWEST_SMALL_SHARES
                return self._builder.select(are_few, self._size(in_few_threads), self._size(otherwise))
            case str():
                return self._builder.string(what)
        assert not isinstance(what, Buffer)
        return self._size(what)
