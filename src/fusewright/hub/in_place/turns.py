"""Keeps optimised models from running in eager while one of them is traced.

PyTorch's flag for tracing is the whole process's. When transformers sees it, it takes other paths and keeps state in
globals, so a call on another thread would spoil both its own answer and the trace. Compiled calls need no turn.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

from fusewright.serving.instance import tracing
from fusewright.support import torch_private

# An eager call may be waiting for the very thread that wants to compile, as through a streamer.
_PATIENCE_SECONDS = 30


class _Turns:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.in_eager: set[int] = set()
        self.compiler: int | None = None


_turns = _Turns()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Turns.__init__(_turns))


def is_watched() -> bool:
    """Whether something on this thread traces or intercepts a model's ops, and so must be shown them."""
    modes = (each for each in torch_private.function_modes() if type(each).__name__ != "DeviceContext")
    is_compiling = _turns.compiler == threading.get_ident() or tracing.is_mine
    is_scripting = torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
    return bool(is_compiling or is_scripting or torch_private.count_dispatch_modes() or any(modes))


@contextlib.contextmanager
def eager_turn() -> Iterator[bool]:
    """Any number of threads may have one. It gives whether this is the thread's outermost."""
    me = threading.get_ident()
    if me in _turns.in_eager:
        yield False
        return
    with _turns.changed:
        _turns.changed.wait_for(lambda: _turns.compiler is None)
        _turns.in_eager.add(me)
    try:
        yield True
    finally:
        with _turns.changed:
            _turns.in_eager.discard(me)
            _turns.changed.notify_all()


@contextlib.contextmanager
def compiling_turn() -> Iterator[bool]:
    """Holds off new eager calls, and gives whether those of other threads have ended."""
    me = threading.get_ident()
    was_in_eager = me in _turns.in_eager
    try:
        with _turns.changed:
            _turns.in_eager.discard(me)
            _turns.changed.notify_all()
            _turns.changed.wait_for(lambda: _turns.compiler is None)
            _turns.compiler = me
            is_alone = _turns.changed.wait_for(lambda: not _turns.in_eager, _PATIENCE_SECONDS)
        yield is_alone
    finally:
        with _turns.changed:
            if _turns.compiler == me:
                _turns.compiler = None
            if was_in_eager:
                _turns.in_eager.add(me)
            _turns.changed.notify_all()
