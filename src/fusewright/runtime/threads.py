"""Runs one kernel on PyTorch's own thread pool; a second spinning pool would fight it."""

import contextlib
import ctypes
import functools
import os
import threading
import time
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from fusewright.llvm.builder import Builder, Function, module_text
from fusewright.llvm.ssa import I8, I32, I64, PTR
from fusewright.llvm.target import host_target
from fusewright.runtime.library import Library, address_in, cached_object

# In the units of Kernel.work. With less than this each, waking threads costs more than it saves.
WORK_PER_THREAD = 1 << 16

# A request is these words followed by the kernel's arguments.
_HEADER = _KERNEL, _SCRATCH, _SCRATCH_BYTES, _THREADS = range(4)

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
    folder = Path(torch.__file__).parent / "lib"
    return ctypes.CDLL(
        str(next(each for each in folder.glob("*torch_cpu.*") if each.suffix in (".so", ".dylib", ".dll")))
    )


def _emit_shares() -> Function:
    """Runs shares `begin` to `end` of a request. `context` holds the request's address and the status."""
    builder = Builder(host_target(), "run_shares", [I64, I64, PTR], None)
    begin, end, context = builder.parameters
    request = builder.load(PTR, context)
    kernel, scratch = (builder.load(PTR, request.advance(I64, word)) for word in (_KERNEL, _SCRATCH))
    scratch_bytes, count = (builder.load(I64, request.advance(I64, word)) for word in (_SCRATCH_BYTES, _THREADS))
    with builder.loop(begin, end) as share:
        own_scratch = scratch.advance(I8, share * scratch_bytes)
        status = builder.call(kernel, I32, request.advance(I64, len(_HEADER)), own_scratch, share, count)
        with builder.when(status.ne(0), rarely=True):
            builder.instruction(I32, f"atomicrmw or {context.advance(I64, 1)}, {status} monotonic")
    return builder.finish()


def _emit_launch() -> Function:
    builder = Builder(host_target(), "launch", [PTR], I32)
    (request,) = builder.parameters
    context, zero, one = builder.stack(I64, 2), builder.integer(0), builder.integer(1)
    builder.store(request, context)
    builder.store(builder.constant(I32, 0), context.advance(I64, 1))
    count = builder.load(I64, request.advance(I64, _THREADS))
    shares = builder.function("run_shares", None, [I64, I64, PTR])
    with builder.when(count > 1):
        builder.call("torch_parallel_for", I32, zero, count, one, shares, context)
    with builder.when(count <= 1):
        builder.call_void(shares, zero, one, context)
    return builder.finish(builder.load(I32, context.advance(I64, 1)))


class _Launcher:
    def __init__(self) -> None:
        code, _ = cached_object(module_text([_emit_shares(), _emit_launch()]), host_target())
        imports = {"torch_parallel_for": address_in(torch_library(), "torch_parallel_for")}
        self._library = Library([code], ["launch"], imports)
        self.launch: Callable[[bytes], int] = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)(self._library["launch"])


# Threads that race to the first launch each get a launcher, so a caller must hold its own while it runs.
_launcher = functools.cache(_Launcher)
# For profiles: the `seconds` that this thread's latest launch took.
last_launch = threading.local()


def launch(kernel: int, arguments: list[int], scratch: int, scratch_bytes: int, count: int) -> int:
    """Runs a kernel on `count` threads, at least one, without the GIL. Returns its status."""
    launcher = _launcher()
    request = array("q", [kernel, scratch, scratch_bytes, max(count, 1), *arguments]).tobytes()
    start = time.perf_counter()
    status = launcher.launch(request)
    last_launch.seconds = time.perf_counter() - start
    return status
