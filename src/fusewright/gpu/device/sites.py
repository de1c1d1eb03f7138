"""A place in native host code that launches a GPU kernel, and the plan that it keeps between calls.

A plan is a record of words: the fields below, and then a mask and a value for each parameter. It holds while every
parameter, under its mask, has that value: so for the same sizes, and addresses that are aligned alike.
"""

import ctypes
from array import array
from enum import IntEnum
from typing import NoReturn

from fusewright.gpu.codegen.blocks import UNIT
from fusewright.gpu.device.driver import Launcher
from fusewright.gpu.device.kernels import GpuKernel
from fusewright.host.emit.records import Record
from fusewright.llvm.builder import Builder, Function
from fusewright.llvm.ssa import BOOL, I32, I64, PTR
from fusewright.llvm.target import Target
from fusewright.runtime.threads import profiled


class _Field(IntEnum):
    START = 0  # the driver's function
    FUNCTION = 1
    PROGRAMS = 2
    THREADS = 3
    SHARED_BYTES = 4


class LaunchSite:
    """Holds the plan of one launch for native code. `plan` is read and written only under the GIL, and never moves."""

    def __init__(self, kernel: GpuKernel) -> None:
        function = kernel.function
        self._kernel = kernel
        self._masks = [UNIT - 1 if walks else 0 for walks in function.walks]
        self._masks += [0] * function.reports_faults + [-1] * len(function.symbols)
        # No parameter is 1 under a mask of 0.
        self.plan = bytearray(array("q", [0] * len(_Field) + [0, 1] * len(self._masks)))

    def replan(self, address: int) -> None:
        """Rewrites the plan for the parameters that lie at an address."""
        words = list((ctypes.c_int64 * len(self._masks)).from_address(address))
        launcher, programs = self._kernel.plan(self._kernel.current_stream(), words)
        assert isinstance(launcher, Launcher)
        start = ctypes.c_void_p.from_buffer(launcher.start).value or 0
        binary = launcher.binary
        record = array("q", [start, launcher.function, programs, binary.threads, binary.shared_bytes])
        for word, mask in zip(words, self._masks, strict=True):
            record.extend((mask, word & mask))
        self._error = launcher.error
        self.plan[:] = record.tobytes()

    def fail(self, code: int) -> NoReturn:
        raise self._error(code)


def site_functions(target: Target) -> list[Function]:
    return [_plan_holds(target), _queue_launch(target)]


def _plan_holds(target: Target) -> Function:
    builder = Builder(target, "plan_holds", [PTR, PTR, I64], BOOL)
    plan, words, count = builder.parameters
    expected = Record(Record(plan).place(len(_Field)))
    with builder.loop(0, count) as at, builder.when((Record(words)[at] & expected[at * 2]).ne(expected[at * 2 + 1])):
        builder.leave(builder.constant(BOOL, False))
    return builder.finish(builder.constant(BOOL, True))


def _queue_launch(target: Target) -> Function:
    """Builds the function that launches a kernel by its plan, and gives the driver's error code."""
    builder = Builder(target, "queue_launch", [PTR, PTR, I64, PTR, PTR, BOOL], I32)
    pointer, words, count, stream, name, is_profiled = builder.parameters
    plan = Record(pointer)
    one = builder.constant(I32, 1)
    start = plan.address(_Field.START)
    function = plan.address(_Field.FUNCTION)
    programs, threads, shared = (plan[each].to(I32) for each in (_Field.PROGRAMS, _Field.THREADS, _Field.SHARED_BYTES))
    with builder.when(programs.eq(0)):
        builder.leave(builder.constant(I32, 0))
    places = Record.zeroed(builder, count)
    with builder.loop(0, count) as at:
        places[at] = Record(words).place(at)
    with profiled(name, is_profiled):
        # The driver blocks while its queue is full.
        thread_state = builder.call("PyEval_SaveThread", PTR)
        null = builder.constant(PTR, 0)
        shape = programs, one, one, threads, one, one, shared
        code = builder.call(start, I32, function, *shape, stream, places.pointer, null)
        builder.call_void("PyEval_RestoreThread", thread_state)
    return builder.finish(code)
