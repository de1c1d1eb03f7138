"""A GPU program with its weights and state bound, as `fusewright.Program` calls it."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

from fusewright.gpu import targets
from fusewright.gpu.coverage import ATTENTION
from fusewright.gpu.device.cuda_graphs import CapturedCall
from fusewright.gpu.device.driver import driver_for
from fusewright.gpu.device.faults import Status
from fusewright.gpu.device.native import NativeGpuProgram
from fusewright.gpu.device.runner import GpuInterpreter
from fusewright.gpu.device.streams import GpuStream, Turns
from fusewright.host.ir import Allocate, CallAten, Deallocate, Instruction, Launch, Owners, View, acquires, uses
from fusewright.ir.algebra.index import evaluate
from fusewright.ir.buffer import Buffer
from fusewright.ir.program import values_in
from fusewright.support.errors import KernelIndexError, KernelZeroDivisionError

# Ops that never wait for the GPU or touch the host's memory. A failed capture can leave PyTorch in a bad state, so any
# other op rules capturing out.
_CAPTURABLE = (
    *("mm", "bmm", "addmm", "baddbmm", "mv", "convolution", "cudnn_batch_norm", "cumsum", "topk", "sort"),
    *("randint", "unbind"),
)


DeviceRunner = Callable[..., list[Any]]
# For each GPU that holds some of a program's state, the order of its calls. All versions share it.
StateTurns = Mapping[torch.device, Turns]


def state_turns(state: Iterable[torch.Tensor]) -> StateTurns:
    return {device: Turns(device) for device in {each.device for each in state} if targets.is_gpu(device)}


def in_turn(run: Callable[[Sequence[Any]], list[Any]], turns: StateTurns) -> DeviceRunner:
    """Wraps `run` so that on the GPU each call comes after the last that used the state.

    Such calls must not overlap on the host.
    """

    def ordered(arguments: Sequence[Any], _: object = None) -> list[Any]:
        for device, order in turns.items():
            if not GpuStream(device).is_capturing:
                order.take()
        return run(arguments)

    return ordered


def bound_runner(
    interpreter: GpuInterpreter,
    native: NativeGpuProgram | None,
    bound: Sequence[Any],
    most_threads: int | None,
    state: Collection[int],
    turns: StateTurns,
) -> DeviceRunner:
    """The function that runs a program with its last inputs bound, as a CUDA graph where that pays.

    It takes the inputs that come before `bound`, and updates those of `bound` at `state`.
    """

    def run(arguments: Sequence[Any], status: Status | None = None) -> list[Any]:
        if native is not None and status is None:
            return native([*arguments, *bound])
        return interpreter([*arguments, *bound], most_threads=most_threads, status=status)

    passed = len(interpreter.program.inputs) - len(bound)
    if os.environ.get("FUSEWRIGHT_CUDA_GRAPHS") != "0" and is_worth_replaying(interpreter, passed):
        inputs = list(map(_zeros, interpreter.program.inputs[:passed]))
        # A first run sets libraries up, which a capture does not allow. It must leave no trace, not even a fault.
        spare = [each.clone() if at in state else each for at, each in enumerate(bound)]
        with _keeping_generators(interpreter), contextlib.suppress(KernelIndexError, KernelZeroDivisionError):
            interpreter([*inputs, *spare], most_threads=most_threads)
        try:
            return _Replay(interpreter, run, inputs, turns)
        except RuntimeError as error:
            warnings.warn(f"the program runs without a CUDA graph, because capturing failed: {error}", stacklevel=1)
    return in_turn(run, turns)


def _keeping_generators(interpreter: GpuInterpreter) -> contextlib.AbstractContextManager[None]:
    """Restores the random generators afterwards, if the program draws from them.

    Others are left alone, since putting one back also undoes what other threads drew meanwhile.
    """
    calls = (each for each in interpreter.program.walk() if isinstance(each, CallAten))
    draws = any(each.origin.op.startswith("aten.randint") for each in calls)
    return torch.random.fork_rng([each for each in interpreter.devices if each.type == "cuda"], enabled=draws)


def _zeros(buffer: Any) -> torch.Tensor:
    """A tensor of zeros for a buffer, which can be written inside inference mode and outside it."""
    sizes, strides = ([evaluate(each, {}) for each in numbers] for numbers in (buffer.sizes, buffer.strides))
    with torch.inference_mode(False):
        return torch.empty_strided(sizes, strides, dtype=buffer.dtype, device=buffer.device).zero_()


def is_worth_replaying(interpreter: GpuInterpreter, passed: int) -> bool:
    """Whether a graph would give the same results, and save more launches than it adds copies."""
    program = interpreter.program
    owner = Owners(interpreter.program)
    if len(interpreter.devices) != 1 or program.bindings:
        return False
    arguments = program.inputs[:passed]
    returned = set(map(owner, values_in(program.outputs)))
    made = {value for each in program.walk() for value in acquires(each)}
    touched = [*arguments, *returned, *(owner(value) for each in program.walk() for value in uses(each))]
    if not all(isinstance(each, Buffer) and each.device in interpreter.devices for each in touched) or returned - made:
        return False
    work = [each for each in program.walk() if not isinstance(each, Allocate | View | Deallocate)]
    return len(work) > passed + len(returned) and all(
        set(arguments).isdisjoint(each.outputs) if isinstance(each, Launch) else _is_capturable(each) for each in work
    )


def _is_capturable(call: Instruction) -> bool:
    if not isinstance(call, CallAten):
        return False
    namespace, _, overload = call.origin.op.partition(".")
    name = overload.partition(".")[0]
    return namespace == "aten" and (name in _CAPTURABLE or name.startswith(ATTENTION)) and not call.bindings


class _Replay:
    """Runs a program as a CUDA graph.

    It captures when it is made, and so never on a request. Calls run one at a time, since they share the graph's
    memory.
    """

    def __init__(
        self, interpreter: GpuInterpreter, run: DeviceRunner, inputs: list[torch.Tensor], turns: StateTurns
    ) -> None:
        (self._device,) = interpreter.devices
        self._run = run
        self._lock = threading.Lock()
        self._turns = turns.get(self._device) or Turns(self._device)
        queue = GpuStream(self._device)
        driver = driver_for(targets.target_of(self._device).backend)
        with queue.selected():
            self._status = Status(interpreter.faulting, queue) if interpreter.faulting else None
            driver.prepare_thread(self._device.index or 0)
            self._captured = CapturedCall(functools.partial(run, status=self._status), inputs, driver.new_stream())

    def __call__(self, arguments: Sequence[Any], _: object = None) -> list[Any]:
        queue = GpuStream(self._device)
        if queue.is_capturing:
            return self._run(arguments)
        with self._lock, queue.selected():
            stream = self._turns.take()
            results = self._captured(arguments, stream)
            if self._status is not None:
                self._status.waits[self._device] = queue.mark()
                if (fault := self._status.settle()) is not None:
                    raise fault
            return results
