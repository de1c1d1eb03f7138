"""Runs a kernel on PyTorch's own thread pool; a second spinning pool would fight it."""

import ctypes
import functools
import os
import struct
from collections.abc import Callable
from pathlib import Path

import torch

from fusewright.cpu.assemble import object_code
from fusewright.cpu.builder import Builder, Function, module_text
from fusewright.cpu.target import host_target
from fusewright.cpu.values import I8, I32, I64, PTR
from fusewright.runtime.library import Library

# In the units of Kernel.work. With less than this each, waking threads costs more than it saves.
WORK_PER_THREAD = 1 << 16

# A request is these words followed by the kernel's arguments.
_HEADER = _KERNEL, _SCRATCH, _SCRATCH_BYTES, _THREADS = range(4)

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def available() -> int:
    """How many threads a call may use. The pool hangs in a forked child."""
    return 1 if _forked else torch.get_num_threads()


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


@functools.cache
def _launcher() -> tuple[Callable[[bytes], int], Library]:
    folder = Path(torch.__file__).parent / "lib"
    path = next(each for each in folder.glob("*torch_cpu.*") if each.suffix in (".so", ".dylib", ".dll"))
    parallel_for = ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value or 0
    code = object_code(module_text([_emit_shares(), _emit_launch()]), host_target())
    library = Library(code, ["launch"], {"torch_parallel_for": parallel_for})
    return ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)(library["launch"]), library


def launch(kernel: int, arguments: list[int], scratch: int, scratch_bytes: int, count: int) -> int:
    """Runs a kernel on `count` threads, at least one, without the GIL. Returns its status."""
    layout = f"{len(_HEADER) + len(arguments)}q"
    # Threads that race to the first launch each get a launcher, which only this reference keeps loaded.
    run, _library = _launcher()
    return run(struct.pack(layout, kernel, scratch, scratch_bytes, max(count, 1), *arguments))
