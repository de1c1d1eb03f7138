"""Runs a model's executables on one set of mutable buffers."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch

from fusewright.capture.passes.overlap import mutation_overlaps
from fusewright.gpu.device.bound import state_turns
from fusewright.program.signature import FixedSlot, Symbols, TensorSlot
from fusewright.program.unfused import run_unfused
from fusewright.program.weights import laid_out
from fusewright.runtime.cpython.entries import Form
from fusewright.runtime.tensors import has_strides
from fusewright.runtime.threads import fork_safe
from fusewright.serving.executable import Executable
from fusewright.serving.versions import Executables
from fusewright.support import torch_private


class Lock:
    """One that a forked child finds free, although the thread that held it is not there to release it."""

    _all: ClassVar["weakref.WeakSet[Lock]"] = weakref.WeakSet()

    def __init__(self) -> None:
        self.held = threading.RLock()
        self._all.add(self)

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
    def __init__(self, executables: Executables, threads: int | None, state: Mapping[str, torch.Tensor] | None) -> None:
        """Without `state`, the mutable buffers start as they were when the model was captured."""
        self.executables, self.threads, self.model = executables, threads, executables.model
        weights, self._signature = self.model.weights, self.model.signature
        start = weights if state is None else state
        self.state = {name: laid_out(start[name], weights.slots[name]) for name in executables.first.state_names}
        self._lock = Lock()
        # Making a runner for a GPU may run and capture it.
        with plain_inference():
            every, turns = (*executables.versions, executables.last_resort), state_turns(self.state.values())
            self._runners = {each: each.runner(self.state, threads, turns) for each in every}

    def exclusive(self) -> contextlib.AbstractContextManager[Any]:
        """Calls that change state take turns."""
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

    def run_trusted(self, leaves: list[Any], symbols: Symbols) -> list[Any]:
        """For a caller that has itself made each argument plain, as traced, in range, and apart from the others."""
        self._signature.check_conditions(symbols)
        with self.exclusive():
            return self._runners[self.executables.find(symbols)](leaves)

    def run(
        self, leaves: Sequence[Any], executable: Executable, arguments: list[Any], *given: tuple[Any, ...]
    ) -> list[Any]:
        runner = self._runners[executable]
        if executable.is_pure and not executable.plan.mutated:
            return runner(arguments, *given)
        passed = [
            leaf for slot, leaf in zip(self._signature.slots, leaves, strict=True) if not isinstance(slot, FixedSlot)
        ]
        with self.exclusive(), plain_inference():
            if executable.mutated_arguments and mutation_overlaps(passed, executable.mutated_arguments):
                # Compiled code reads every input before it writes any, which is wrong for inputs that overlap.
                return run_unfused(self.model, leaves, self.state)
            results = runner(arguments, *given)
            for at in executable.mutated_arguments:
                if arguments[at] is not passed[at]:
                    passed[at].copy_(arguments[at])
                    results = [passed[at] if each is arguments[at] else each for each in results]
                torch.autograd.graph.increment_version(passed[at])
        return results

    def entry(self) -> Callable[..., Any]:
        """What a call of the program is. Where it can be, it is a builtin, and no Python runs for a call that fits."""
        signature, first, run = self._signature, self.executables.first, self.run_leaves
        is_checked = first.checks_arguments and len(first.arguments) == len(signature.slots)
        is_direct = is_checked and first.is_pure and not self.state
        if is_checked:
            run = first.checked_runner(self.state, self.threads, Form.LIST, run)
        if is_checked and not is_direct:
            run = self._guarded(run, first.is_pure)

        def call(*args: Any, **kwargs: Any) -> Any:
            return signature.results.unflatten(iter(run(*signature.flatten(args, kwargs))))

        trees, results = signature.parameters.values(), signature.results
        is_flat = all(each.kind == "leaf" for each in (*trees, *results.children)) and signature.positional == len(
            trees
        )
        form = {"leaf": Form.ONLY_ITEM, "tuple": Form.TUPLE, "list": Form.LIST}.get(results.kind)
        if is_direct and is_flat and form is not None:
            return first.checked_runner(self.state, self.threads, form, call)
        return call

    def _guarded(self, run: Callable[..., list[Any]], is_pure: bool) -> Callable[..., list[Any]]:
        def guarded(*leaves: Any) -> list[Any]:
            with self.exclusive(), contextlib.nullcontext() if is_pure else plain_inference():
                return run(*leaves)

        return guarded


def _as_traced(tensor: torch.Tensor, slot: TensorSlot) -> torch.Tensor:
    is_lazy = tensor.is_neg() or tensor.is_conj() or torch_private.is_zero_tensor(tensor)
    return tensor if has_strides(tensor, slot.strides(tensor.shape)) and not is_lazy else laid_out(tensor, slot)
