"""Runs a graph on one GPU as native host code, so that a launch costs little more than the driver's own call."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from fusewright.gpu import targets
from fusewright.gpu.device import streams
from fusewright.gpu.device.driver import driver_for
from fusewright.gpu.device.faults import Status
from fusewright.gpu.device.runner import GpuInterpreter
from fusewright.gpu.device.services import GpuServices
from fusewright.host.ir import Allocate, If, Instruction, Launch, Load, While
from fusewright.runtime import library
from fusewright.runtime.cpython.program import NativeProgram, NativeSource
from fusewright.runtime.cpython.support import Support
from fusewright.support import torch_private


def can_be_native(interpreter: GpuInterpreter) -> bool:
    """Whether one real GPU has the arena and every kernel, and the host itself reads no tensor."""

    def suits(instruction: Instruction) -> bool:
        if isinstance(instruction, Launch):
            kernel = interpreter.gpu_kernels.get(instruction.kernel.name)
            return kernel is not None and kernel.target != targets.INTERPRETER
        if isinstance(instruction, Allocate):
            device = instruction.buffer.device
            return device in interpreter.devices or (device.type == "cpu" and not instruction.is_in_arena)
        return not isinstance(instruction, If | While | Load)

    return len(interpreter.devices) == 1 and all(map(suits, interpreter.program.walk()))


class _MarkedStatus(Status):
    """A status with an event of its own to wait for, so that a call makes none."""

    def __init__(self, launches: Sequence[Launch], device: torch.device) -> None:
        super().__init__(launches, streams.GpuStream(device))
        self._device = device
        self._event = streams.new_event(device)

    def mark(self) -> None:
        self._event.record()
        self.waits[self._device] = self._event.synchronize


class NativeGpuProgram:
    """A callable host program in machine code. Under a caller's capture, one that can fault is interpreted."""

    def __init__(self, interpreter: GpuInterpreter, kernels: library.KernelCode, support: Support) -> None:
        program = interpreter.program
        self._interpreter = interpreter
        (self._device,) = interpreter.devices
        code = GpuServices(interpreter, support).emit(trusts_layouts=interpreter.trusts_layouts)
        source = NativeSource.of(program, len(program.inputs), code)
        self._run = NativeProgram.from_source(source, kernels, support).boxed()
        self._index = self._device.index
        self._thread = threading.local()
        self._idle_statuses: list[_MarkedStatus] = []

    def __call__(self, arguments: Sequence[object]) -> list[Any]:
        if torch_private.current_gpu() != self._index:
            with torch.cuda.device(self._device):
                return self(arguments)
        if not hasattr(self._thread, "is_prepared"):
            driver_for(targets.target_of(self._device).backend).prepare_thread(self._index or 0)
            self._thread.is_prepared = True
        stream = torch_private.current_stream_handle(self._index)
        if not self._interpreter.faulting:
            return self._run(arguments, (stream,))
        return self._interpreter(arguments) if streams.is_capturing() else self._run_and_wait(arguments, stream)

    def _run_and_wait(self, arguments: Sequence[object], stream: int) -> list[Any]:
        try:
            status = self._idle_statuses.pop()
        except IndexError:
            status = _MarkedStatus(self._interpreter.faulting, self._device)
        try:
            results = self._run(arguments, (stream, status.address, status.mark))
            if not status.waits:  # the last launch that can fault lies in a loop that had no iterations
                status.mark()
        except BaseException:
            status.mark()  # no kernel may be left that could write the status
            raise
        finally:
            fault = status.settle()
            self._idle_statuses.append(status)
        if fault is not None:
            raise fault
        return results
