"""Writes the host program for a sequence of kernels and calls, as yet without checks, waits, frees or a memory plan."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fusewright.host.cost import cost_of
from fusewright.host.ir import Allocate, CallAten, For, HostProgram, Instruction, Launch, Start, View
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.collective import Marker
from fusewright.ir.handle import KernelHandle
from fusewright.ir.origin import Origin
from fusewright.ir.program import Call, LoopProgram, Value, map_leaves, values_in
from fusewright.ir.steps import AnyKernel, FusedStep
from fusewright.support import torch_private


def build_host(
    program: LoopProgram, steps: Sequence[FusedStep], generate: Callable[[AnyKernel], KernelHandle]
) -> HostProgram:
    builder = _HostBuilder({*program.inputs, *program.constants})
    for step in steps:
        if not isinstance(step, Call):
            builder.launch(step, generate(step))
        elif isinstance(step.function, Marker):
            builder.mark(step)
        elif not builder.absorbs_wait(step):
            builder.call(step)
    outputs = tuple(map_leaves(builder.tensor, output) for output in program.outputs)
    return HostProgram(program.inputs, tuple(builder.instructions), outputs, program.bindings, program.constants)


class _HostBuilder:
    def __init__(self, present: set[Value]) -> None:
        self.instructions: list[Instruction] = []
        self._open_loops: list[tuple[int, list[Instruction]]] = []  # each one's count, and what comes before it
        self._present = present
        self._views: dict[Strided, Opaque] = {}
        self._origins: dict[Origin, Origin] = {}
        self._handles = 0
        self._received: set[Buffer] = set()
        self._awaited: dict[Buffer, Buffer] = {}  # the result of PyTorch's wait, and the buffer that it really is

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
            self._views[leaf] = Opaque(f"view{len(self._views)}")
            self.instructions.append(View(self._views[leaf], leaf))
        return self._views[leaf]

    def launch(self, kernel: AnyKernel, handle: KernelHandle) -> None:
        inputs, outputs = tuple(map(self._real, kernel.inputs)), tuple(map(self._real, kernel.outputs))
        fresh = [output for output in outputs if output not in self._present]
        self._allocate(*inputs, *fresh)
        overwritable = tuple(
            (real, output)
            for output in fresh
            for source, real in zip(kernel.inputs, inputs, strict=True)
            if source.nbytes == output.nbytes and inputs.count(real) == 1 and kernel.may_overwrite(source, output)
        )
        origins = tuple(self._origins.setdefault(origin, origin) for origin in kernel.origins)
        self.instructions.append(
            Launch(handle, inputs, outputs, kernel.symbols, origins, overwritable, cost_of(kernel))
        )

    def mark(self, call: Call) -> None:
        args: Any = call.args
        if call.function is Marker.START:
            collective, sources, updated, splits = args
            targets: list[Any] = [*(view.buffer for view in updated), *values_in(call.results)]
            self._allocate(*targets)
            self._received.update(targets)
            handle, self._handles = Opaque(f"collective{self._handles}"), self._handles + 1
            sent = tuple(map(self._value, sources))
            self.instructions.append(Start(handle, collective, sent, (*targets,), call.origin, (*map(tuple, splits),)))
        elif call.function is Marker.LOOP:
            self._open_loops.append((args[0], self.instructions))
            self.instructions = []
        else:
            count, outer = self._open_loops.pop()
            self.instructions = [*outer, For(count, tuple(self.instructions))]

    def absorbs_wait(self, call: Call) -> bool:
        """Drops PyTorch's wait for a collective that this program started. A later pass places the real one."""
        if not self._received or call.function is not torch_private.functional_collectives.wait_tensor.default:
            return False
        awaited, result = call.args[0], call.results
        if not isinstance(awaited, Strided) or not isinstance(result, Buffer):
            return False
        real = self._real(awaited.buffer)
        if real not in self._received or replace(result.whole, buffer=awaited.buffer) != awaited:
            return False
        self._awaited[result] = real
        return True

    def call(self, call: Call) -> None:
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
