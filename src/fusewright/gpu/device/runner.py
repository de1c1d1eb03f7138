"""Runs a host program that has buffers on a GPU, on the current stream.

All GPU memory, the arena included, is taken from PyTorch's allocator in each call and given back at its end, so calls
on several streams or threads never share any.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fusewright.gpu import targets
from fusewright.gpu.device.arena import DeviceArena
from fusewright.gpu.device.faults import Status
from fusewright.gpu.device.kernels import GpuKernel
from fusewright.gpu.device.streams import Stream, drain
from fusewright.gpu.placement import arena_device, check_devices
from fusewright.host.ir import Allocate, Deallocate, HostProgram, Instruction, Launch, View, acquires, uses
from fusewright.ir.buffer import Buffer
from fusewright.ir.program import Value
from fusewright.runtime import tensors, threads
from fusewright.runtime.interpreter import CallState, Interpreter, Watcher
from fusewright.support import torch_private


def _conformed_if_as_traced(
    tensor: Any, name: str, dtype: torch.dtype, sizes: tensors.Numbers, strides: tensors.Numbers, device: torch.device
) -> Any:
    """Conforms a tensor to its traced layout, unless it differs in more than strides.

    Tracing misdescribes some side results of GPU libraries, such as attention's seeds. Only ATen reads those.
    """
    is_as_traced = tensor is not None and (tensor.dtype, tensor.shape, tensor.device) == (dtype, sizes, device)
    return tensors.conformed(tensor, name, dtype, sizes, strides, device) if is_as_traced else tensor


class GpuInterpreter(Interpreter):
    """Interprets a host program that launches GPU kernels. `kernels` are the CPU's, for a graph that has both."""

    def __init__(
        self,
        program: HostProgram,
        kernels: Mapping[str, int],
        gpu_kernels: Mapping[str, GpuKernel],
        *,
        trusts_layouts: bool = False,
    ) -> None:
        check_devices(program)
        super().__init__(program, kernels, trusts_layouts=trusts_layouts)
        self.gpu_kernels = gpu_kernels
        self.arena_device = arena_device(program)
        self.uses_arena = False  # of the CPU's pool
        values = (value for each in program.walk() for value in (*uses(each), *acquires(each)))
        self.devices = {each.device for each in values if isinstance(each, Buffer) and targets.is_gpu(each.device)}
        self._addressed = {value for each in program.walk() if isinstance(each, Launch | View) for value in uses(each)}
        seen = {value for each in program.walk() if not isinstance(each, Launch) for value in uses(each)}
        self.dtypes_seen_in_arena = [each.dtype for each in program.arena_buffers() if each in seen]
        launches = [each for each in program.walk() if isinstance(each, Launch) and each.kernel.name in gpu_kernels]
        self.faulting = [each for each in launches if gpu_kernels[each.kernel.name].function.reports_faults]
        self.status_offsets = {id(each): number * torch.int32.itemsize for number, each in enumerate(self.faulting)}
        self.last_faulting = set({each.outputs[0].device: id(each) for each in self.faulting}.values())
        self.idle_statuses: list[Status] = []

    def __call__(
        self,
        arguments: Sequence[object],
        *,
        most_threads: int | None = None,
        watcher: Watcher | None = None,
        status: Status | None = None,
    ) -> list[Any]:
        """Runs the program, and raises the error for any fault of a kernel.

        A `watcher` sees each instruction through to its end. A caller that brings a `status` reads it itself.
        """
        call = GpuCall(self, threads.available(most_threads), watcher, status)
        try:
            results = call.run(arguments, call.perform)
            call.assert_on_device()
        finally:
            call.close()
            fault = call.settle()
        if fault is not None:
            raise fault
        return results

    def conforming(self, buffer: Buffer) -> tensors.Conforming:
        return tensors.conformed if buffer in self._addressed else _conformed_if_as_traced

    def once(self, program: HostProgram) -> Callable[[Sequence[object]], list[Any]]:
        """A function that runs another program of the same kernels.

        It waits for the GPU, so that any stream may read the results.
        """
        other = GpuInterpreter(program, self.kernels, self.gpu_kernels, trusts_layouts=True)

        def run(arguments: Sequence[object]) -> list[Any]:
            results = other(arguments)
            drain(self.devices | other.devices)
            return results

        return run


class GpuCall(CallState):
    """The state of one call: its streams, its arena on the device, and the status that its kernels report to."""

    def __init__(self, owner: GpuInterpreter, most_threads: int, watcher: Watcher | None, given: Status | None) -> None:
        super().__init__(owner, most_threads)
        self._owner = owner
        self._watcher = watcher
        self._given_status = given
        self._streams: dict[torch.device, Stream] = {}
        self._status: Status | None = None
        self._captured_statuses: dict[torch.device, torch.Tensor] = {}
        self._unmarked: dict[torch.device, Stream] = {}

    def perform(self, instruction: Instruction, on_cpu: Callable[[], None], _: CallState) -> None:
        if self._watcher is None:
            self._dispatch(instruction, on_cpu)
        else:
            self._watcher(instruction, lambda: self._dispatch_and_wait(instruction, on_cpu), self)

    def _dispatch_and_wait(self, instruction: Instruction, on_cpu: Callable[[], None]) -> None:
        start = time.perf_counter()
        self._dispatch(instruction, on_cpu)
        if not isinstance(instruction, Allocate | View | Deallocate):
            drain(self._owner.devices)
        if isinstance(instruction, Launch) and instruction.kernel.name in self._owner.gpu_kernels:
            threads.last_launch.seconds = time.perf_counter() - start

    def _dispatch(self, instruction: Instruction, on_cpu: Callable[[], None]) -> None:
        if type(instruction) is Launch and (kernel := self._owner.gpu_kernels.get(instruction.kernel.name)):
            self._launch_on_gpu(instruction, kernel)
        elif type(instruction) is not Allocate:
            on_cpu()
        elif instruction.is_in_arena:
            if self._arena is None:
                self._arena = DeviceArena(self.size(self._owner.program.arena_bytes), self._owner.arena_device)
            on_cpu()
        elif not targets.is_gpu(instruction.buffer.device):
            on_cpu()
        else:
            buffer = instruction.buffer
            layout = self._all(buffer.sizes), self._all(buffer.strides)
            self._objects[buffer] = torch.empty_strided(*layout, dtype=buffer.dtype, device=buffer.device)
            self._held[buffer] = 0
            self._allocations += 1

    def _conform(self, value: Value) -> None:
        if isinstance(value, Buffer):
            layout = value.dtype, self._all(value.sizes), self._all(value.strides), value.device
            self._objects[value] = self._owner.conforming(value)(self._objects[value], value.name, *layout)

    def _stream(self, kernel: GpuKernel) -> Stream:
        if (stream := self._streams.get(kernel.device)) is None:
            stream = kernel.current_stream()
            self._streams[kernel.device] = stream
        return stream

    def _launch_on_gpu(self, instruction: Launch, kernel: GpuKernel) -> None:
        offsets = self._offsets
        objects = self._objects
        stream = self._stream(kernel)
        arena = self._arena.address if self._arena is not None else 0
        addresses = [
            arena + offsets[buffer] if buffer in offsets else tensors.address_of(objects[buffer], buffer.name)
            for buffer in instruction.inputs + instruction.outputs
        ]
        status = self._status_address(instruction, kernel, stream) if kernel.function.reports_faults else 0
        with torch_private.record_function(instruction.kernel.name):
            kernel.launch(stream, addresses, status, tuple(map(self._symbols.__getitem__, instruction.symbols)))
        # Only these kernels are waited for, so the rest of the call overlaps with what the caller does next.
        if self._status is not None and id(instruction) in self._owner.last_faulting:
            self._mark(self._status)

    def _status_address(self, instruction: Launch, kernel: GpuKernel, stream: Stream) -> int:
        owner = self._owner
        if (status := self._given_status) is None:
            if stream.is_capturing:
                return self._captured_status(kernel.device).data_ptr()
            if self._status is None:
                try:
                    self._status = owner.idle_statuses.pop()
                except IndexError:
                    self._status = Status(owner.faulting, stream)
            status = self._status
            self._unmarked[kernel.device] = stream
        return status.address + owner.status_offsets[id(instruction)]

    def _captured_status(self, device: torch.device) -> torch.Tensor:
        """A word on the device, for a caller's own CUDA graph. Each replay clears it."""
        if device not in self._captured_statuses:
            self._captured_statuses[device] = torch.zeros(1, dtype=torch.int32, device=device)
        return self._captured_statuses[device]

    def assert_on_device(self) -> None:
        """Makes a fault in a caller's own CUDA graph end as a bad index does in eager, since no host code runs.

        Any status but 0 is out of range as an index into the word itself, and ATen's kernel asserts.
        """
        for word in self._captured_statuses.values():
            word.index_select(0, word)

    def _mark(self, status: Status) -> None:
        while self._unmarked:
            device, stream = self._unmarked.popitem()
            status.waits[device] = stream.mark()

    def settle(self) -> Exception | None:
        """Waits for the kernels that can fault, and returns the error if one did.

        Even after an exception, no kernel may be left that could write the status.
        """
        if (status := self._status) is None:
            return None
        self._mark(status)
        fault = status.settle()
        self._owner.idle_statuses.append(status)
        return fault

    def close(self) -> None:
        self._arena = None
        super().close()
