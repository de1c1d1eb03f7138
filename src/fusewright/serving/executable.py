"""One version of a model, compiled for a region of sizes."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fusewright import loader
from fusewright.gpu.device.bound import StateTurns, bound_runner, in_turn
from fusewright.host.ir import View, fillable, runs_only_kernels
from fusewright.ir.algebra.index import Symbol
from fusewright.ir.buffer import Buffer, Strided
from fusewright.planning import CompiledVersion
from fusewright.program.model import Model
from fusewright.program.signature import Signature
from fusewright.program.sizes import all_of, symbol, symbols_in
from fusewright.runtime import library
from fusewright.runtime.cpython.accept import Acceptance
from fusewright.runtime.cpython.entries import Form
from fusewright.runtime.interpreter import Watcher
from fusewright.runtime.threads import fork_safe
from fusewright.serving.packed import PackedWeights
from fusewright.serving.second_attempt import may_start_again

State = Mapping[str, torch.Tensor]


class Executable:
    """A version's code, loaded and bound to weights. A program's clones share it, and each binds its own state."""

    def __init__(
        self, model: Model, compiled: CompiledVersion, weights: PackedWeights, *, is_native: bool = True
    ) -> None:
        """Loads a version. Unless it `is_native`, its host program is interpreted, which saves compiling that."""
        plan = compiled.plan
        self.plan = plan
        self.code = compiled.code
        host = plan.host
        self._passed = model.passed
        self.arguments = host.inputs[: self._passed]
        self.mutated_arguments = [at for at in plan.mutated if at < self._passed]
        self._state = {at - self._passed: model.inputs[at - self._passed] for at in plan.mutated if at >= self._passed}
        self.state_names = list(self._state.values())
        views = {each.result: each.source for each in host.walk() if isinstance(each, View)}
        self.results = [views.get(each, each.whole if isinstance(each, Buffer) else each) for each in host.outputs]  # type: ignore[call-overload]
        # Kernels know nothing of autograd and autocast. Anything else must be kept from them.
        self.is_pure = runs_only_kernels(host)
        self.is_pure &= not any(isinstance(each, Strided) and each.buffer in host.inputs for each in self.results)

        self.may_start_again = may_start_again(host)
        acceptance = self._acceptance(model.signature)
        loaded = loader.LoadedProgram(
            host,
            library.kernels_from_object(compiled.code, plan.kernel_names),
            compiled.gpu_kernels,
            trusts_layouts=True,
            may_be_native=is_native,
            passed=self._passed,
            acceptance=acceptance,
        )
        self._loaded = loaded
        self._native = loaded.native
        self.on_gpu = loaded.on_gpu
        self.checks_arguments = loaded.native is not None and acceptance is not None
        self.is_pure &= loaded.on_gpu is None
        self.filled = set(fillable(host).values() if self._native else ())
        self._bound = self._bind(weights)

    def _acceptance(self, signature: Signature) -> Acceptance | None:
        """What native code must check of a call's sizes, or None if a call needs more checking than it can do."""
        plan = self.plan
        bound = {each.symbol.name for each in plan.host.bindings}
        values: dict[Symbol, int | str] = {
            symbol(name): low for name, (low, high) in plan.region.ranges.items() if low == high
        }
        values |= {symbol(name): own for own, name in plan.names.items() if own in bound}
        margin = all_of([signature.size_checks.margin, plan.region.margin])
        is_simple = (
            not (self.mutated_arguments or self.may_start_again)
            and all(isinstance(each, Buffer) for each in self.arguments)
            and all(each.query == "is_contiguous" for each in signature.layout_reads)
            and bound <= plan.names.keys()
            and values.keys() >= {*symbols_in(margin)}
        )
        return Acceptance(margin, values) if is_simple else None

    def with_weights(self, weights: PackedWeights) -> "Executable":
        """The same code, bound to other weights."""
        other = copy.copy(self)
        other._bound = self._bind(weights)
        return other

    def _bind(self, weights: PackedWeights) -> list[Any]:
        bound = self.plan.bind(weights, self._loaded.folder(self.plan.freezing.folding))
        with fork_safe():
            return weights.shared(bound)

    def _with_state(self, state: State) -> list[Any]:
        return [state[self._state[at]] if at in self._state else each for at, each in enumerate(self._bound)]

    def runner(self, state: State, threads: int | None, turns: StateTurns) -> Callable[..., list[Any]]:
        """A function of a list of arguments, laid out as traced, and optionally a tuple of tensors for the results."""
        if self._native is not None:
            return self._native.boxed(self._with_state(state), threads)
        if self.on_gpu is not None:
            native = self._loaded.native_on_gpu
            bound = self._with_state(state)
            return bound_runner(self.on_gpu, native, bound, threads, self._state.keys(), turns)
        interpreter = self._loaded.interpreted()
        bound = self._with_state(state)
        return in_turn(lambda arguments: interpreter([*arguments, *bound], most_threads=threads), turns)

    def checked_runner(
        self, state: State, threads: int | None, form: Form, otherwise: Callable[..., Any]
    ) -> Callable[..., Any]:
        """A builtin that checks its own arguments, and passes a call that does not fit to `otherwise`."""
        assert self._native is not None
        return self._native.positional(self._with_state(state), threads, form, otherwise)

    def interpret(
        self, arguments: Sequence[Any], state: State, threads: int | None, watcher: Watcher | None = None
    ) -> list[Any]:
        return self._loaded.interpreted()([*arguments, *self._with_state(state)], most_threads=threads, watcher=watcher)
