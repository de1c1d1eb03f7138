"""Refuses the sizes at which a graph is wrong because tracing took it, without a guard, that a size is not 1.

A `squeeze` in the graph still drops such a size. But whatever asked for its result's shape or rank keeps the traced
answer, and that includes PyTorch's own code, as for `v[..., 0]`. No trace shows who asked, so a trial decides.
"""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fusewright.capture.export.comparison import agreement, graph_accepts
from fusewright.capture.export.symbols import Assumption, checked_condition, formula_of
from fusewright.program import formulas
from fusewright.program.model import Model
from fusewright.program.regions import NO_LIMIT, Region, typical_sizes, uncovered
from fusewright.program.signature import Signature, Symbols, made_up
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError

# Their number could otherwise double with each size.
_MOST_CASES = 32
# A trial is not worth the memory if a symbol must be larger than this, and than twice its example.
_LARGEST_TRIED = 4096

Case = tuple[str, ...]  # the sizes that are 1
Filler = Callable[[torch.Tensor], torch.Tensor]


def with_checked_assumptions(
    model: Model,
    source: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    sequences: Sequence[Sequence[Assumption]],
) -> Model:
    """Each of the `sequences` is in the order in which the model runs."""
    signature, assumed = model.signature, dict[str, Assumption]()
    for size, assumption in (each for sequence in sequences for each in _sizes(sequence, signature)):
        assumed.setdefault(size, assumption)
    if not assumed:
        return model
    trials = _Trials(model, source, signature.flatten(args, kwargs), len(args), list(assumed))
    is_right = {case: all(map(trials.passes, points)) for case, points in _cases(signature, list(assumed)).items()}
    wrong = [case for case in is_right if not is_right[case]]
    # Of all these calls, only the squeeze in place always leaves a condition of its own.
    guarded = {f"{size} != 1": _reason(each) for size, each in assumed.items() if each.name == "squeeze_"}
    reasons = {condition: guarded[condition] for condition in signature.conditions if condition in guarded}
    for case in (each for each in wrong if not any({*other} < {*each} for other in wrong)):
        exceptions = [
            " and ".join(f"{size} {'==' if size in other else '!='} 1" for size in assumed if size not in case)
            for other in is_right
            if is_right[other] and {*case} < {*other}
        ]
        reasons[" or ".join([*(f"{size} != 1" for size in case), *exceptions])] = _reason(assumed[case[0]])
    conditions = list(dict.fromkeys([*signature.conditions, *reasons]))
    return replace(model, signature=replace(signature, conditions=conditions, reasons=reasons))


def warn_of_sizes_from_data(assumptions: Iterable[Assumption], *, stacklevel: int) -> None:
    """No version can be chosen by such a size, and to refuse it would stop the many models that only index by it."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    known = torch_private.statically_known_true
    for each in (each for each in assumptions if each.is_squeeze):
        if any(free_unbacked_symbols(size) and not known(size != 1) for size in each.sizes):
            warnings.warn(
                f"{each.name}{each.place} meets a size that depends on data. A program keeps that dimension even where "
                "it is 1 and eager drops it. Name only dimensions that are always 1, as in nonzero().squeeze(1)",
                stacklevel=stacklevel + 1,
            )
            return


def _reason(assumption: Assumption) -> str:
    effect, what = ("drops a dimension", "shape") if assumption.is_squeeze else ("has another answer", "one")
    return (
        f"There {assumption.name}{assumption.place} {effect}, but the model relies on the {what} that was traced. "
        'Compile another program with these sizes fixed, or use torch.compile(model, backend="fusewright")'
    )


def _sizes(assumptions: Iterable[Assumption], signature: Signature) -> Iterator[tuple[str, Assumption]]:
    """As formulas, but for those that depend on data, which no trial can choose."""
    may_have_moved = False
    for assumption in assumptions:
        # After one squeeze has dropped a dimension, the next may meet any size at the place that it names.
        for size in assumption.shape if may_have_moved else assumption.sizes:
            if isinstance(size, torch.SymInt):
                expression = torch_private.symbolic_parts(size)[0]
                if (names := {*map(str, expression.free_symbols)}) and names <= {*signature.dimensions}:
                    with contextlib.suppress(CaptureError):
                        text = checked_condition(str(formula_of(expression)))
                        yield text if text.isidentifier() else f"({text})", assumption
        may_have_moved |= assumption.is_squeeze and bool(assumption.sizes)


def _outside(signature: Signature, *alternatives: Sequence[str]) -> Iterator[Symbols]:
    """Samples of the signature's sizes that meet none of these lists of conditions."""
    ranges, typical = dict.fromkeys(signature.dimensions, (0, NO_LIMIT)), typical_sizes(signature)
    for symbols in uncovered(signature, [Region(ranges, conditions) for conditions in alternatives]):
        if all(value <= max(_LARGEST_TRIED, 2 * typical[name]) for name, value in symbols.items()):
            yield symbols


def _cases(signature: Signature, sizes: Sequence[str]) -> dict[Case, list[Symbols]]:
    """Two points for each, since at one a size that was traced may equal the true one by chance."""
    shifted, typical = {}, typical_sizes(signature)
    for step, (name, dimension) in enumerate(signature.dimensions.items(), 1):
        values = typical[name] + step, typical[name] - step, typical[name] + 1, typical[name] - 1
        example = next((value for value in values if value > 1 and value in dimension), dimension.example)
        shifted[name] = replace(dimension, example=example)
    cases: dict[Case, list[Symbols]] = {}
    for around in (signature, replace(signature, dimensions=shifted)):
        nearest: dict[Case, Symbols] = {}
        for symbols in _outside(around, [f"{size} != 1" for size in sizes]):
            nearest.setdefault(tuple(size for size in sizes if formulas.evaluate(f"{size} == 1", symbols)), symbols)
        for case, symbols in nearest.items():
            if case and symbols not in cases.setdefault(case, []):
                cases[case].append(symbols)
    return {case: points for case, points in itertools.islice(cases.items(), _MOST_CASES) if points}


class _Trials:
    def __init__(
        self, model: Model, source: Callable[..., Any], example: Sequence[Any], by_position: int, sizes: Sequence[str]
    ) -> None:
        self._model, self._source, self._example, self._by_position = model, source, example, by_position
        self._ordinary = next(_outside(model.signature, *([f"{size} == 1"] for size in sizes)), None)
        self._is_fair = functools.cache(self._agrees_at_ordinary_sizes)
        graphs = (each.graph for each in model.cases[0].graph.modules() if isinstance(each, fx.GraphModule))
        # A loop might never end on values that its author did not expect.
        self._may_make_up = not any("while_loop" in str(node.target) for graph in graphs for node in graph.nodes)

    def passes(self, symbols: Symbols) -> bool:
        """An example of zeros or ones hides many differences, so it is not the only data."""
        has_answered = False
        for filler in (_as_given, _random, _with_zero_indices) if self._may_make_up else (_as_given,):
            if filler is _with_zero_indices and has_answered:
                break
            agrees = self._agrees(symbols, filler)
            if agrees is False and self._is_fair(filler):
                return False
            has_answered |= bool(agrees)
        return True

    def _agrees_at_ordinary_sizes(self, filler: Filler) -> bool:
        """If not, the model takes another path when traced, and a difference says nothing about a size of 1."""
        return self._ordinary is None or self._agrees(self._ordinary, filler) is not False

    def _agrees(self, symbols: Symbols, filler: Filler) -> bool | None:
        """None if both refuse the call."""
        model, leaves = self._model, []
        for slot, given in zip(model.signature.slots, self._example, strict=True):
            leaves.append(leaf := made_up(slot, symbols, 0))
            if isinstance(leaf, torch.Tensor) and leaf.numel() and given.numel():
                leaf.copy_(filler(_tiled(given.detach(), leaf.shape)))
        # What a call wrote into state shows only in the next one.
        calls = [leaves] * (2 if model.cases[0].aliases.written else 1)
        # Under any mode, as when it is traced, attention leaves its fast path, which rounds in another way.
        with torch.overrides.BaseTorchFunctionMode():
            found = agreement(model, self._source, calls, self._by_position)
        if found:
            return all(found)
        return False if graph_accepts(model, leaves) else None


def _tiled(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    part = tuple(map(slice, shape))
    return tensor[part].repeat([-(-size // own) for size, own in zip(shape, tensor.shape, strict=True)])[part]


def _may_be_indices(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _as_given(tensor: torch.Tensor) -> torch.Tensor:
    """Only on the CPU can a process go on after an index that is out of range."""
    return torch.zeros_like(tensor) if _may_be_indices(tensor) and not tensor.is_cpu else tensor


def _random(tensor: torch.Tensor) -> torch.Tensor:
    fractions = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    if not _may_be_indices(tensor):
        return fractions < 0.5 if tensor.dtype == torch.bool else fractions
    return fractions * (tensor.double().max().clamp(min=1) + 1) if tensor.is_cpu else torch.zeros_like(tensor)


def _with_zero_indices(tensor: torch.Tensor) -> torch.Tensor:
    """Others may be out of range where a size is 1."""
    return torch.zeros_like(tensor) if _may_be_indices(tensor) else _random(tensor)
