"""Runs a model's executables on one set of mutable buffers."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch

from fusewright.capture.passes.overlap import mutation_overlaps
from fusewright.gpu.device.bound import StateTurns, state_turns
from fusewright.program.signature import FixedSlot, TensorSlot
from fusewright.program.sizes import Symbols
from fusewright.program.unfused import run_unfused
from fusewright.program.weights import laid_out
from fusewright.runtime.cpython.entries import Form
from fusewright.runtime.tensors import has_strides
from fusewright.runtime.threads import fork_safe
from fusewright.serving.executable import Executable, State
from fusewright.serving.second_attempt import or_else_unfused
from fusewright.serving.versions import Executables
from fusewright.support import torch_private


class Lock:
    """A lock that a forked child finds free, although the thread that held it is not there to release it."""

    _all: ClassVar["weakref.WeakSet[Lock]"] = weakref.WeakSet()

    def __init__(self) -> None:
        self.held = threading.RLock()
        self._all.add(self)

    @property
    def is_mine(self) -> bool:
        """Whether this thread holds it."""
        return bool(self.held._is_owned())  # type: ignore[attr-defined]

    @classmethod
    def renew_all(cls) -> None:
        for lock in cls._all:
            lock.held = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Lock.renew_all)

# Tracing changes settings that the whole process shares.
tracing = Lock()


@contextlib.contextmanager
def plain_inference() -> Iterator[None]:
    with torch.no_grad(), torch_private.DisableAutocast(), fork_safe():
        yield


class Instance:
    """The executables of a program, bound to its mutable buffers. New weights make a new one."""

    def __init__(
        self, executables: Executables, threads: int | None, state: State | None, previous: "Instance | None" = None
    ) -> None:
        """Copies each mutable buffer from `state`, or without that, from the model's weights.

        One that `state` lacks is shared with the `previous` instance, and the calls of both then take turns.
        """
        self.executables = executables
        self.threads = threads
        self.model = executables.model
        self._signature = self.model.signature
        weights = self.model.weights
        self.state: dict[str, torch.Tensor] = {}
        for name in executables.first.state_names:
            if previous is not None and state is not None and name not in state:
                self.state[name] = previous.state[name]
            else:
                self.state[name] = laid_out((weights if state is None else state)[name], weights.slots[name])
        self._lock: Lock = Lock() if previous is None else previous._lock
        self._turns: StateTurns = state_turns(self.state.values()) if previous is None else previous._turns
        # Making a runner for a GPU may run and capture it.
        with plain_inference():
            every = (*executables.versions, executables.last_resort)
            self._runners = {each: each.runner(self.state, threads, self._turns) for each in every}

    def exclusive(self) -> contextlib.AbstractContextManager[Any]:
        """The lock that a call must hold, if calls change state."""
        return self._lock.held if self.state else contextlib.nullcontext()

    def prepare(self, leaves: Sequence[Any]) -> tuple[Executable, list[Any]]:
        """Checks a call, and finds its executable and the arguments for that."""
        signature = self._signature
        symbols = signature.check(leaves)
        arguments = [
            _as_traced(leaf, slot) if isinstance(slot, TensorSlot) else leaf
            for slot, leaf in zip(signature.slots, leaves, strict=True)
            if not isinstance(slot, FixedSlot)
        ]
        return self.executables.find(symbols), [*arguments, *(symbols[name] for name in signature.derived_symbols)]

    def run_leaves(self, *leaves: Any) -> list[Any]:
        return self.run(leaves, *self.prepare(leaves))

    def trusted_runner(self, symbols: Symbols) -> tuple[Executable, Callable[..., list[Any]]]:
        """For calls of these sizes, whose maker sees that each argument is plain, as traced, in range and apart."""
        self._signature.size_checks.check_conditions(symbols)
        executable = self.executables.find(symbols)
        runner = self._runners[executable]
        return executable, self._guarded(runner, is_pure=True) if self.state else runner

    def run(
        self, leaves: Sequence[Any], executable: Executable, arguments: list[Any], *given: tuple[Any, ...]
    ) -> list[Any]:
        runner = self._runners[executable]
        if self._signature.layout_reads and self._signature.other_layouts(leaves):
            # An op would read the strides of the copy that compiled code is given.
            with self.exclusive(), plain_inference():
                return run_unfused(self.model, leaves, self.state)
        if executable.is_pure and not executable.plan.mutated and not executable.may_start_again:
            return runner(arguments, *given)
        passed = [
            leaf for slot, leaf in zip(self._signature.slots, leaves, strict=True) if not isinstance(slot, FixedSlot)
        ]
        with self.exclusive(), plain_inference():
            if executable.mutated_arguments and mutation_overlaps(passed, executable.mutated_arguments):
                # Compiled code reads every input before it writes any, which is wrong for inputs that overlap.
                return run_unfused(self.model, leaves, self.state)
            if executable.may_start_again:
                updated = [*(arguments[at] for at in executable.mutated_arguments), *self.state.values()]
                again = functools.partial(self._runners[self.executables.last_resort], arguments)
                results = or_else_unfused(functools.partial(runner, arguments, *given), again, updated)
            else:
                results = runner(arguments, *given)
            for at in executable.mutated_arguments:
                if arguments[at] is not passed[at]:
                    passed[at].copy_(arguments[at])
                    results = [passed[at] if each is arguments[at] else each for each in results]
                torch.autograd.graph.increment_version(passed[at])
        return results

    @property
    def _is_checked_natively(self) -> bool:
        first = self.executables.first
        return first.checks_arguments and len(first.arguments) == len(self._signature.slots)

    @property
    def is_direct(self) -> bool:
        """Whether native code can take a call that fits the first version, with nothing around it."""
        return self._is_checked_natively and self.executables.first.is_pure and not self.state

    def leaf_runner(self) -> Callable[..., list[Any]]:
        """The fastest function that does what `run_leaves` does."""
        if not self._is_checked_natively:
            return self.run_leaves
        first = self.executables.first
        run = first.checked_runner(self.state, self.threads, Form.LIST, self.run_leaves)
        return run if self.is_direct else self._guarded(run, first.is_pure)

    def _guarded(self, run: Callable[..., list[Any]], is_pure: bool) -> Callable[..., list[Any]]:
        def guarded(*leaves: Any) -> list[Any]:
            with self.exclusive(), contextlib.nullcontext() if is_pure else plain_inference():
                return run(*leaves)

        return guarded


def _as_traced(tensor: torch.Tensor, slot: TensorSlot) -> torch.Tensor:
    is_lazy = tensor.is_neg() or tensor.is_conj() or torch_private.is_zero_tensor(tensor)
    return tensor if has_strides(tensor, slot.strides(tensor.shape)) and not is_lazy else laid_out(tensor, slot)
