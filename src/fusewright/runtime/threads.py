"""Runs one kernel on PyTorch's own thread pool; a second spinning pool would fight it."""

import contextlib
import ctypes
import functools
import os
import re
import sys
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from fusewright.host.emit.records import Record
from fusewright.host.emit.services import ThreadServices
from fusewright.host.emit.steps import Step, table_bytes
from fusewright.host.emit.team import team_functions
from fusewright.ir.handle import signs_of_runs
from fusewright.llvm.builder import Builder, module_text
from fusewright.llvm.link import Library, address_in
from fusewright.llvm.ssa import I32, PTR, Value
from fusewright.llvm.target import host_target
from fusewright.runtime.library import cached_object

_DECLARED = re.compile(r"^declare \S+ @((?:Py|aoti_|torch_)\w+)\(", re.MULTILINE)
_REGION = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, *[ctypes.c_int64] * 3)
# Below this much work, handing over the GIL costs more than other threads could gain.
_WORK_WORTH_THE_GIL = 1 << 17

# The pool hangs in a forked child. Native code reads this too.
is_forked = ctypes.c_int64(0)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(is_forked, "value", 1))


def available(most: int | None = None) -> int:
    """How many threads a call may use."""
    count = 1 if is_forked.value else torch.get_num_threads()
    return min(count, most or count)


@contextlib.contextmanager
def fork_safe() -> Iterator[None]:
    """Keeps ATen, too, off the pool in a forked child."""
    if not is_forked.value or (count := torch.get_num_threads()) == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)


@functools.cache
def torch_library() -> ctypes.CDLL:
    """PyTorch's CPU library: the copy that `import torch` has loaded."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    in_wheel = Path(torch.__file__).parent / "lib" / name
    # conda keeps it outside the package. The system finds a library that is already loaded by its name alone.
    return ctypes.CDLL(str(in_wheel) if in_wheel.exists() else name)


def c_functions(text: str) -> dict[str, int]:
    """The addresses of the functions of CPython and PyTorch that a module declares."""
    return {
        name: address_in(ctypes.pythonapi if name.startswith("Py") else torch_library(), name)
        for name in _DECLARED.findall(text)
    }


class _TorchThreads(ThreadServices):
    def parallel_for(self, count: Value, body: Value, context: Value) -> None:
        start = count.builder.integer(0)
        grain = count.builder.integer(1)
        count.builder.call("torch_parallel_for", I32, start, count, grain, body, context)

    def yield_thread(self, builder: Builder) -> None:
        builder.call("SwitchToThread" if builder.target.is_windows else "sched_yield", I32)

    @contextlib.contextmanager
    def working(self, work: Value) -> Iterator[None]:
        builder = work.builder
        thread_state = builder.variable(builder.constant(PTR, 0))
        with builder.when(work >= _WORK_WORTH_THE_GIL):
            thread_state.value = builder.call("PyEval_SaveThread", PTR)
        yield
        with builder.when(thread_state.value.ne(0)):
            builder.call_void("PyEval_RestoreThread", thread_state.value)

    def profiled(self, name: Value, is_wanted: Value) -> contextlib.AbstractContextManager[None]:
        return profiled(name, is_wanted)


@contextlib.contextmanager
def profiled(name: Value, is_wanted: Value) -> Iterator[None]:
    """Makes the code inside an event of PyTorch's profiler."""
    builder = name.builder
    event = Record.on_stack(builder, [0])
    null = builder.constant(PTR, 0)
    with builder.when(is_wanted, rarely=True):
        builder.call("aoti_record_function_start", I32, name, null, null, builder.integer(0), event.pointer)
    yield
    with builder.when(event[0].ne(0), rarely=True):
        builder.call("aoti_record_function_end", I32, event.address(0))


@functools.cache
def _table_of_one_step(arguments: int) -> bytes:
    """Its captures are the kernel, the shares, the pitch of scratch and then the arguments."""
    return table_bytes(
        [Step(kernel=0, name=0, shares=1, pitch=2, lane=0, arguments=range(3, 3 + arguments), awaited=())]
    )


class _Launcher:
    """The code that runs a region on a team. Native host programs link to it too."""

    def __init__(self) -> None:
        functions = team_functions(host_target(), _TorchThreads())
        text = module_text(functions)
        code, _ = cached_object(text, host_target())
        self.library = Library([code], [function.name for function in functions], c_functions(text))
        self.region: Callable[..., int] = _REGION(self.library["region"])


# Threads that race to the first launch each get a launcher, so a caller must hold its own while it runs.
launcher = functools.cache(_Launcher)
# For profiles: the `seconds` that this thread's latest launch took.
last_launch = threading.local()


def launch(
    kernel: int, arguments: list[int], scratch: int, scratch_bytes: int, count: int, shares_scratch: bool = False
) -> int:
    """Runs a kernel on `count` threads, at least one, without the GIL. Returns its status."""
    held = launcher()
    count = max(count, 1)
    table = _table_of_one_step(len(arguments) + 1)
    status = 0
    start = time.perf_counter()
    for sign in signs_of_runs(shares_scratch):
        captures = array("q", [kernel, count, scratch_bytes, *arguments, sign * scratch_bytes]).tobytes()
        # ctypes releases the GIL, so the region is told of no work that would be worth doing that for.
        status |= held.region(table, captures, scratch, count, False, 0)
    last_launch.seconds = time.perf_counter() - start
    return status
