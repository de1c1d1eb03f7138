"""Writes the host program for a sequence of kernels and calls, as yet without checks, waits, frees or a memory plan."""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fusewright.host.cost import cost_of
from fusewright.host.ir import (
    Allocate,
    Block,
    CallAten,
    Check,
    For,
    HostProgram,
    If,
    Instruction,
    Launch,
    Load,
    Start,
    View,
    While,
)
from fusewright.ir.alike import OnceForAlike
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.control import ControlFlow
from fusewright.ir.handle import KernelHandle
from fusewright.ir.origin import Origin
from fusewright.ir.program import Call, LoopProgram, Marker, Value, map_leaves, values_in
from fusewright.ir.steps import AnyKernel
from fusewright.support import torch_private


def build_host(program: LoopProgram, generate: Callable[[AnyKernel], KernelHandle]) -> HostProgram:
    """Turns a fused program into host instructions, with `generate` making each kernel."""
    builder = _HostBuilder({*program.inputs, *program.constants}, generate)
    builder.add(program.steps)
    outputs = tuple(map_leaves(builder.tensor, output) for output in program.outputs)
    parts = program.inputs, tuple(builder.instructions), outputs, program.bindings, program.constants
    return HostProgram(*parts, checks=program.checks)


class _HostBuilder:
    def __init__(self, present: set[Value], generate: Callable[[AnyKernel], KernelHandle]) -> None:
        self.instructions: list[Instruction] = []
        self._present = present
        self._generate = generate
        self._launches = OnceForAlike()
        self._outside: set[Value] = set()  # in a body, what was there before it
        self._views: dict[Strided, Opaque] = {}
        self._origins: dict[Origin, Origin] = {}
        self._view_numbers = itertools.count()
        self._handle_numbers = itertools.count()
        self._received: set[Buffer] = set()
        self._awaited: dict[Buffer, Buffer] = {}  # the result of PyTorch's wait, and the buffer that it really is

    def add(self, steps: Sequence[Any]) -> None:
        for step in steps:
            if not isinstance(step, Call):
                self._launch(step)
            elif isinstance(step, ControlFlow):
                self._control_flow(step)
            elif step.function is Marker.START:
                self._start(step)
            elif step.function is Marker.LOAD:
                source: Any = step.args[0]
                self.instructions.append(
                    Load(step.bindings[0].symbol, replace(source, buffer=self._real(source.buffer)))
                )
            elif not self._absorbs_wait(step):
                self._call(step)

    def _real(self, buffer: Buffer) -> Buffer:
        return self._awaited.get(buffer, buffer)

    def _allocate(self, *buffers: Buffer) -> None:
        for buffer in buffers:
            if buffer not in self._present:
                self._present.add(buffer)
                self.instructions.append(Allocate(buffer))

    def tensor(self, leaf: object) -> object:
        return self._value(leaf) if isinstance(leaf, Strided) else leaf

    def _value(self, leaf: Strided) -> Value:
        if leaf.buffer in self._awaited:
            leaf = replace(leaf, buffer=self._awaited[leaf.buffer])
        self._allocate(leaf.buffer)  # nothing defines an empty buffer
        if leaf == leaf.buffer.whole:
            return leaf.buffer
        if leaf not in self._views:
            self._views[leaf] = Opaque(f"view{next(self._view_numbers)}")
            self.instructions.append(View(self._views[leaf], leaf))
        return self._views[leaf]

    def _launch(self, kernel: AnyKernel) -> None:
        launch = self._launches.result(kernel, lambda: self._launch_of(kernel))
        inputs = tuple(map(self._real, launch.inputs))
        outputs = tuple(map(self._real, launch.outputs))
        fresh = [output for output in outputs if output not in self._present]
        self._allocate(*inputs, *fresh)
        overwritable = tuple(
            (self._real(source), output)
            for source, output in launch.overwritable
            if output in fresh
            and self._real(source) not in self._outside  # the next iteration reads it again
            and inputs.count(self._real(source)) == 1
        )
        self.instructions.append(replace(launch, inputs=inputs, outputs=outputs, overwritable=overwritable))

    def _launch_of(self, kernel: AnyKernel) -> Launch:
        """A kernel's launch, as far as that follows from the kernel alone."""
        inputs = kernel.inputs
        outputs = kernel.outputs
        overwritable = tuple(
            (source, output)
            for output in outputs
            for source in inputs
            if source.nbytes == output.nbytes and kernel.may_overwrite(source, output)
        )
        origins = tuple(self._origins.setdefault(origin, origin) for origin in kernel.origins)
        return Launch(self._generate(kernel), inputs, outputs, kernel.symbols, origins, overwritable, cost_of(kernel))

    def _start(self, call: Call) -> None:
        args: Any = call.args
        collective, sources, updated, splits = args
        targets: list[Any] = [*(view.buffer for view in updated), *values_in(call.results)]
        self._allocate(*targets)
        self._received.update(targets)
        handle = Opaque(f"collective{next(self._handle_numbers)}")
        sent = tuple(map(self._value, sources))
        self.instructions.append(Start(handle, collective, sent, (*targets,), call.origin, (*map(tuple, splits),)))

    def _control_flow(self, step: ControlFlow) -> None:
        selector: Any
        selector, *_ = map(self.tensor, step.args)
        self._allocate(*(each for each in values_in(step.results) if isinstance(each, Buffer)))
        first, *others = map(self._body, step.bodies)
        if step.function is Marker.FOR:
            self.instructions.append(For(selector, first, step.index))
        else:
            self.instructions.append((While if step.function is Marker.WHILE else If)(selector, first, *others))

    def _body(self, body: LoopProgram) -> Block:
        """Builds a body. It may never run, so nothing that it makes is used after it."""
        inner = copy.copy(self)
        inner.instructions = [Check(body.checks)]
        inner._views = {}
        inner._outside = self._present
        inner._present = set(self._present)
        inner.add(body.steps)
        return tuple(inner.instructions)

    def _absorbs_wait(self, call: Call) -> bool:
        """Drops PyTorch's wait for a collective that this program started. A later pass places the real one."""
        if not self._received or call.function is not torch_private.functional_collectives.wait_tensor.default:
            return False
        awaited = call.args[0]
        result = call.results
        if not isinstance(awaited, Strided) or not isinstance(result, Buffer):
            return False
        real = self._real(awaited.buffer)
        if real not in self._received or replace(result.whole, buffer=awaited.buffer) != awaited:
            return False
        self._awaited[result] = real
        return True

    def _call(self, call: Call) -> None:
        args = tuple(map_leaves(self.tensor, argument) for argument in call.args)
        kwargs = {name: map_leaves(self.tensor, argument) for name, argument in call.kwargs.items()}
        out = call.results if call.writes_into_results and isinstance(call.results, Buffer) else None
        if out is not None:
            self._allocate(out)
        self._present.update(values_in(call.results))
        results = None if out else call.results
        self.instructions.append(
            CallAten(call.function, args, kwargs, call.origin, results, out, call.bindings, call.may_keep_arguments)
        )
