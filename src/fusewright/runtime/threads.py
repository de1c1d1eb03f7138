"""Runs a kernel on PyTorch's own thread pool; a second spinning pool would fight it."""

import ctypes
import functools
import os
from array import array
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
MOST_TABLE_ARGUMENTS = 1024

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


def _emit_table() -> Function:
    """Launches each record of a table, as `host/table.py` writes it, until one reports a fault."""
    builder = Builder(host_target(), "run_table", [PTR, PTR, I64], I64)
    table, slots, most_threads = builder.parameters
    request, cursor = builder.stack(I64, len(_HEADER) + MOST_TABLE_ARGUMENTS), builder.variable(table.advance(I64, 1))
    with builder.loop(0, builder.load(I64, table)) as number:
        length = builder.load(I64, cursor.value)
        with builder.loop(0, length) as at:
            word, picks = (builder.load(I64, cursor.value.advance(I64, at * 2 + part)) for part in (1, 2))
            for slot in (picks & 0xFFFFFFFF, picks >> 32):
                word += builder.load(I64, slots.advance(I64, slot))
            builder.store(word, request.advance(I64, at))
        cursor.value = cursor.value.advance(I64, length * 2 + 1)
        count = request.advance(I64, _THREADS)  # so far it holds the kernel's work
        builder.store(builder.max(builder.min(builder.load(I64, count) // WORK_PER_THREAD, most_threads), 1), count)
        status = builder.call("launch", I32, request)
        with builder.when(status.ne(0), rarely=True):
            builder.leave(number << 32 | status.to(I64))
    return builder.finish(builder.integer(0))


class _Launcher:
    def __init__(self) -> None:
        folder = Path(torch.__file__).parent / "lib"
        path = next(each for each in folder.glob("*torch_cpu.*") if each.suffix in (".so", ".dylib", ".dll"))
        parallel_for = ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value or 0
        code = object_code(module_text([_emit_shares(), _emit_launch(), _emit_table()]), host_target())
        self._library = Library(code, ["launch", "run_table"], {"torch_parallel_for": parallel_for})
        words, number = ctypes.c_char_p, ctypes.c_int64
        self.launch: Callable[[bytes], int] = ctypes.CFUNCTYPE(ctypes.c_int32, words)(self._library["launch"])
        self.run_table: Callable[..., int] = ctypes.CFUNCTYPE(number, words, words, number)(self._library["run_table"])


# Threads that race to the first launch each get a launcher, so a caller must hold its own while it runs.
_launcher = functools.cache(_Launcher)


def launch(kernel: int, arguments: list[int], scratch: int, scratch_bytes: int, count: int) -> int:
    """Runs a kernel on `count` threads, at least one, without the GIL. Returns its status."""
    launcher = _launcher()
    return launcher.launch(array("q", [kernel, scratch, scratch_bytes, max(count, 1), *arguments]).tobytes())


def run_table(table: bytes, slots: list[int], most_threads: int) -> tuple[int, int]:
    """Runs a table of launches without the GIL. Returns the number of the last one and its status, or zeros."""
    launcher = _launcher()
    return divmod(launcher.run_table(table, array("q", slots).tobytes(), most_threads), 1 << 32)
