"""Writes the host program for a sequence of kernels and calls, as yet without frees or a memory plan."""

from collections.abc import Callable, Sequence

from fusewright.host.cost import cost_of
from fusewright.host.ir import Allocate, CallAten, HostProgram, Instruction, KernelHandle, Launch, View
from fusewright.ir.buffer import Buffer, Opaque, Strided
from fusewright.ir.origin import Origin
from fusewright.ir.program import Call, LoopProgram, Value, map_leaves, values_in
from fusewright.ir.steps import AnyKernel, FusedStep


def build_host(
    program: LoopProgram, steps: Sequence[FusedStep], generate: Callable[[AnyKernel], KernelHandle]
) -> HostProgram:
    builder = _HostBuilder({*program.inputs, *program.constants})
    for step in steps:
        if not isinstance(step, Call):
            builder.launch(step, generate(step))
        else:
            builder.call(step)
    outputs = tuple(map_leaves(builder.tensor, output) for output in program.outputs)
    return HostProgram(program.inputs, tuple(builder.instructions), outputs, program.bindings, program.constants)


class _HostBuilder:
    def __init__(self, present: set[Value]) -> None:
        self.instructions: list[Instruction] = []
        self._present = present
        self._views: dict[Strided, Opaque] = {}
        self._origins: dict[Origin, Origin] = {}

    def _allocate(self, *buffers: Buffer) -> None:
        for buffer in buffers:
            if buffer not in self._present:
                self._present.add(buffer)
                self.instructions.append(Allocate(buffer))

    def tensor(self, leaf: object) -> object:
        if not isinstance(leaf, Strided):
            return leaf
        self._allocate(leaf.buffer)  # nothing defines an empty buffer
        if leaf == leaf.buffer.whole:
            return leaf.buffer
        if leaf not in self._views:
            self._views[leaf] = Opaque(f"view{len(self._views)}")
            self.instructions.append(View(self._views[leaf], leaf))
        return self._views[leaf]

    def launch(self, kernel: AnyKernel, handle: KernelHandle) -> None:
        fresh = [output for output in kernel.outputs if output not in self._present]
        self._allocate(*kernel.inputs, *fresh)
        overwritable = tuple(
            (source, output)
            for output in fresh
            for source in kernel.inputs
            if source.nbytes == output.nbytes and kernel.may_overwrite(source, output)
        )
        origins = tuple(self._origins.setdefault(origin, origin) for origin in kernel.origins)
        arguments = kernel.inputs, kernel.outputs, kernel.symbols
        self.instructions.append(Launch(handle, *arguments, origins, overwritable, cost_of(kernel)))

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
