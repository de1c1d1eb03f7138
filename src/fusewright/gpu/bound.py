"""A GPU program with its weights and state bound, as `fusewright.Program` calls it."""

import functools
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from fusewright.gpu.coverage import ATTENTION
from fusewright.gpu.driver import driver_for
from fusewright.gpu.faults import Status
from fusewright.gpu.runner import GpuInterpreter
from fusewright.gpu.targets import target_of
from fusewright.host.ir import Allocate, CallAten, Deallocate, Instruction, Launch, Owners, View, acquires, uses
from fusewright.ir.buffer import Buffer
from fusewright.ir.program import values_in
from fusewright.runtime.cuda_graphs import CapturedCall, fixed_copies
from fusewright.runtime.streams import GpuStream, Turns

# Ops that never wait for the GPU or touch the host's memory. A failed capture can leave PyTorch in a bad state, so any
# other op rules capturing out.
_CAPTURABLE = (
    *("mm", "bmm", "addmm", "baddbmm", "mv", "convolution", "cudnn_batch_norm", "cumsum", "topk", "sort"),
    *("randint", "unbind"),
)


def bound_runner(
    interpreter: GpuInterpreter, bound: Sequence[Any], most_threads: int | None, *, has_state: bool
) -> Callable[..., list[Any]]:
    """Takes the inputs that come before `bound`. Calls with state must not overlap on the host."""

    def run(arguments: Sequence[Any], status: Status | None = None) -> list[Any]:
        return interpreter([*arguments, *bound], most_threads=most_threads, status=status)

    passed = len(interpreter.program.inputs) - len(bound)
    if os.environ.get("FUSEWRIGHT_CUDA_GRAPHS") != "0" and is_worth_replaying(interpreter, passed):
        return _Replay(interpreter, run)
    orders = {device: Turns(device) for device in interpreter.devices if has_state}

    def in_turn(arguments: Sequence[Any], _: object = None) -> list[Any]:
        for device, turns in orders.items():
            if not GpuStream(device).is_capturing:
                turns.take()
        return run(arguments)

    return in_turn


def is_worth_replaying(interpreter: GpuInterpreter, passed: int) -> bool:
    """Whether a graph would give the same results, and save more launches than it adds copies."""
    program, owner = interpreter.program, Owners(interpreter.program)
    if len(interpreter.devices) != 1 or program.bindings:
        return False
    arguments, returned = program.inputs[:passed], set(map(owner, values_in(program.outputs)))
    made = {value for each in program.instructions for value in acquires(each)}
    touched = [*arguments, *returned, *(owner(value) for each in program.instructions for value in uses(each))]
    if not all(isinstance(each, Buffer) and each.device in interpreter.devices for each in touched) or returned - made:
        return False
    work = [each for each in program.instructions if not isinstance(each, Allocate | View | Deallocate)]
    return len(work) > passed + len(returned) and all(
        set(arguments).isdisjoint(each.outputs) if isinstance(each, Launch) else _is_capturable(each) for each in work
    )


def _is_capturable(call: Instruction) -> bool:
    if not isinstance(call, CallAten):
        return False
    namespace, name, *_ = *call.origin.op.split("."), ""
    return namespace == "aten" and (name in _CAPTURABLE or name.startswith(ATTENTION)) and not call.bindings


class _Replay:
    """The first call runs as usual and is then captured. Calls take turns, since they share the graph's memory."""

    def __init__(self, interpreter: GpuInterpreter, run: Callable[..., list[Any]]) -> None:
        (self._device,) = interpreter.devices
        self._faulting, self._run = interpreter.faulting, run
        self._lock, self._turns = threading.Lock(), Turns(self._device)
        self._captured: CapturedCall | None = None
        self._status: Status | None = None
        self._has_tried = False

    def __call__(self, arguments: Sequence[Any], _: object = None) -> list[Any]:
        queue = GpuStream(self._device)
        if queue.is_capturing:
            return self._run(arguments)
        with self._lock, queue.selected():
            stream = self._turns.take()
            if self._captured is None:
                return self._run(arguments) if self._has_tried else self._first_call(arguments, queue)
            results = self._captured(arguments, stream)
            if self._status is not None:
                self._status.waits[self._device] = queue.mark()
                if (fault := self._status.settle()) is not None:
                    raise fault
            return results

    def _first_call(self, arguments: Sequence[Any], queue: GpuStream) -> list[Any]:
        inputs = fixed_copies(arguments)
        results = self._run(inputs)
        self._has_tried, self._status = True, Status(self._faulting, queue) if self._faulting else None
        try:
            driver = driver_for(target_of(self._device).backend)
            driver.prepare_thread(self._device.index or 0)
            self._captured = CapturedCall(
                functools.partial(self._run, status=self._status), inputs, driver.new_stream()
            )
        except RuntimeError as error:
            warnings.warn(f"the program runs without a CUDA graph, because capturing failed: {error}", stacklevel=1)
        return results
