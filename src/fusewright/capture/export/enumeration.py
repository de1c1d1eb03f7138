"""Traces the versions that a model needs for all the sizes that its signature admits, up to a limit."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.capture.export.empty import has_shapes_of, tensor_bytes, with_only_empty_results, without_empty_values
from fusewright.capture.export.export import as_inference
from fusewright.capture.export.retrace import Traced, retrace
from fusewright.ir.algebra.index import Index
from fusewright.program.model import Model
from fusewright.program.regions import typical_sizes, uncovered
from fusewright.program.signature import made_up
from fusewright.program.sizes import Symbols, evaluate
from fusewright.program.unfused import UnfusedRun
from fusewright.program.weights import laid_out
from fusewright.support.errors import CaptureError

# Their number could otherwise double with each symbol.
MOST_FURTHER_TRACES = 8
_MOST_SIZES_TRIED = 64
# A trial stores every tensor, even one that fusion removes. None may be larger than the weights by more than this.
_TRIAL_SLACK_BYTES = 1 << 30


class Enumeration:
    """The versions of a model, starting with those that it asks for, and then the example's.

    `gap` is None, or says why some sizes have none.
    """

    def __init__(self, model: Model, first: Traced | None = None) -> None:
        self._model = model
        self._typical = typical_sizes(model.signature)
        examples = model.signature.examples
        self._example = first or retrace(model, examples)
        self.versions = [*(retrace(model, examples | fixed, fixed) for fixed in model.specialised), self._example]
        self.gap: str | None = None
        self._traces_left = MOST_FURTHER_TRACES
        tried: list[Symbols] = []
        waiting = self._uncovered()
        while (symbols := next((each for each in waiting if each not in tried), None)) is not None:
            if len(tried) == _MOST_SIZES_TRIED:
                self._note_gap(symbols, "the model's sizes have too many special cases")
                break
            tried.append(symbols)
            if (version := (self._for_empty if 0 in symbols.values() else self._for_others)(symbols)) is not None:
                self.versions.append(version)
                waiting = self._uncovered()

    @property
    def state(self) -> list[int]:
        """The inputs that are weights, and that some version updates."""
        return sorted({at for each in self.versions for at in each.mutated if at >= self._model.passed})

    def _uncovered(self) -> Iterator[Symbols]:
        return uncovered(self._model.signature, [each.region for each in self.versions])

    @functools.cached_property
    def _tensor_bytes(self) -> list[Index]:
        return tensor_bytes(self._example)

    def _can_try(self, symbols: Symbols) -> bool:
        weights = self._model.weights.slots.values()
        most = _TRIAL_SLACK_BYTES + sum(each.nbytes for each in weights)
        return all(evaluate(size, symbols) <= most for size in self._tensor_bytes)

    def _trial(self, symbols: Symbols) -> list[object] | None:
        if not self._can_try(symbols):
            return None
        model = self._model
        return _trial_results(model, symbols, [model.inputs[at - model.passed] for at in self.state])

    @functools.cached_property
    def _accepts_made_up_data(self) -> bool:
        return self._trial(self._typical) is not None

    def _for_others(self, symbols: Symbols) -> Traced | None:
        """Sizes that eager refuses are left to the last resort, which raises its very error."""
        is_small = all(value <= self._typical[name] for name, value in symbols.items())
        if is_small and not self._has_given_up and self._trial(symbols) is None and self._accepts_made_up_data:
            return None
        return self._traced(symbols)

    @property
    def _has_given_up(self) -> bool:
        return not self._traces_left and self.gap is not None

    def _for_empty(self, symbols: Symbols) -> Traced | None:
        """Tracing lets through many empty tensors that eager refuses, so a trial decides."""
        filled = {name: value or self._typical[name] for name, value in symbols.items()}
        is_same_case = self._model.case_for(symbols) is self._model.case_for(filled)
        ordinary = next((each for each in self.versions if is_same_case and filled in each.region), None)
        untraced = ordinary and with_only_empty_results(self._model, ordinary, filled, symbols)
        if untraced is None and self._has_given_up:
            return None
        if not self._can_try(symbols):
            self._note_gap(symbols, "trying whether eager accepts them would take too much memory")
        if (results := self._trial(symbols)) is None:
            return None
        if untraced is not None and has_shapes_of(untraced, results):
            return untraced
        if (version := self._traced(symbols)) is None:
            return None
        if not has_shapes_of(version, results):
            self._note_gap(symbols, "PyTorch traces other shapes there than eager gives")
            return None
        return without_empty_values(version)

    def _traced(self, symbols: Symbols) -> Traced | None:
        if not self._traces_left:
            self._note_gap(symbols, f"the limit of {MOST_FURTHER_TRACES} further versions was reached")
            return None
        self._traces_left -= 1
        try:
            return retrace(self._model, symbols, [name for name, value in symbols.items() if value == 1])
        except CaptureError as error:
            self._note_gap(symbols, f"tracing fails there ({type(error.__cause__ or error).__name__})")
            return None

    def _note_gap(self, symbols: Symbols, cause: str) -> None:
        self.gap = self.gap or gap_at(self._model, symbols, cause)


class _Trial(UnfusedRun):
    """On made-up data a loop might never end. One iteration gives the same shapes as any number."""

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if getattr(node.target, "__name__", "") != "while_loop":
            return super().call(node, args, kwargs)
        test, body, carried, others = args
        test(*carried, *others)
        return body(*carried, *others)


def _trial_results(model: Model, symbols: Symbols, state_names: Sequence[str]) -> list[Any] | None:
    """What the graph gives for made-up arguments of these sizes, or None if it refuses them."""
    weights = model.weights
    gpus = [each for each in model.devices if each.type == "cuda"]
    # Zeros are an index into any table and ones are a divisor. A GPU does not survive a bad index.
    for value in (0,) if gpus else (0, 1):
        with as_inference(), torch.random.fork_rng(gpus), warnings.catch_warnings(action="ignore"):
            state = {name: laid_out(weights[name], weights.slots[name]) for name in state_names}
            run = _Trial(model, model.case_for(symbols), state)
            with contextlib.suppress(Exception):
                return run.results([made_up(slot, symbols, value) for slot in model.signature.slots])
    return None


def gap_at(model: Model, symbols: Symbols, cause: str) -> str:
    """Says that these sizes have no version, and why."""
    sizes = ", ".join(f"{model.signature.spelt(name)} = {value}" for name, value in symbols.items())
    return f"no version was compiled for some sizes, such as {sizes}, because {cause}"
