"""Traces a model again wherever a trace took it that a size is not 0 or 1.

A size runs only on a graph that the model's own Python gave for it. Where a further trace gives the graph of an earlier
one, with its sizes put in, the two share a case.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import Dim

from fusewright.capture.export.equivalence import same_graph, same_nesting
from fusewright.capture.export.export import Call, Request, Trace, export
from fusewright.capture.export.failures import capture_error, first_line_of
from fusewright.capture.export.observed.guarded import GuardedTrace, any_holds
from fusewright.capture.export.symbols import (
    arguments_of,
    condition_from,
    sizes_of,
)
from fusewright.ir.algebra.index import Index, Symbol
from fusewright.program import limits
from fusewright.program.regions import Region, typical_sizes, uncovered
from fusewright.program.signature import IntegerSlot, Signature, Slot, TensorSlot, made_up, sizes_in
from fusewright.program.sizes import Condition, Symbols, all_hold, evaluate, names_in
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError

# Their number could otherwise double with each symbol.
MOST_FURTHER_TRACES = limits.CASES - 1
# An example is not worth its memory if a symbol must be larger than this, and than twice its typical value.
_LARGEST_TRACED = 4096
_ADVICE = 'Compile another program with these sizes fixed, or use torch.compile(model, backend="fusewright")'


@dataclass(frozen=True)
class TracedCase:
    """Traces that all gave the graph of the first, which serves the sizes that meet `conditions`."""

    traces: Sequence[Trace]
    conditions: Sequence[Condition]


def trace_cases(first: Trace, signature: Signature, order: Sequence[int]) -> tuple[Signature, list[TracedCase]]:
    """The signature with the sizes that are served, and the cases, of which the example's comes first.

    `signature` has no conditions yet. `order` has, for each of its slots, the leaf's position in the example call.
    """
    search = _Search(first, signature, order)
    search.run()
    return search.narrowed_signature(), search.cases()


class _Search:
    def __init__(self, first: Trace, signature: Signature, order: Sequence[int]) -> None:
        import sympy

        self._request = first.request
        self._slots: list[Slot] = [slot for _, slot in sorted(zip(order, signature.slots, strict=True))]
        # PyTorch's own symbols may be declared positive, and sympy would then decide that they are not 0.
        self._symbols = {
            name: sympy.Symbol(name, integer=True, nonnegative=each.low >= 0 or None)
            for name, each in signature.dimensions.items()
        }
        own = [[torch_private.expression_of(size) for size in sizes_of(each)] for each in arguments_of(first.program)]
        terms = {each: self._symbols[str(each)] for sizes in own for size in sizes for each in size.free_symbols}
        self._sizes = [[size.xreplace(terms) for size in sizes] for sizes in own]
        guarded = GuardedTrace(first, {}, terms)
        guarded.add_guards(self._symbols.values())
        self._signature = self._as_declared(signature, guarded)
        self._groups = [[guarded]]
        self._failures: list[tuple[Symbols, str]] = []
        self._traces_left = MOST_FURTHER_TRACES

    def _as_declared(self, signature: Signature, guarded: GuardedTrace) -> Signature:
        """Export narrows the range of a `Dim.AUTO` to match its guards, which would hide the sizes to be traced."""
        hints = (
            each for each in torch_private.tree_flatten(self._request.dynamic_shapes)[0] if type(each) is type(Dim.AUTO)
        )
        floor = min((each.min or 0 for each in hints), default=0)
        dimensions = dict(signature.dimensions)
        smallest = {name: max(each.low, 1) for name, each in dimensions.items()}
        for name, dimension in signature.dimensions.items():
            below = signature.examples | {name: dimension.low - 1}
            is_narrowed = dimension.low > floor and not all_hold(guarded.conditions, below)
            # Another size may have to be no larger than this one.
            samples = below, smallest | {name: dimension.low - 1}
            if name not in signature.dim_names and is_narrowed and any(map(guarded.fails_only_by_small_sizes, samples)):
                dimensions[name] = replace(dimension, low=floor)
                if any(all_hold(guarded.conditions, below | {name: each}) for each in range(floor, dimension.low)):
                    guarded.conditions.append(condition_from(f"{name} >= {dimension.low}"))
        return replace(signature, dimensions=dimensions)

    @property
    def _traces(self) -> list[GuardedTrace]:
        return [each for group in self._groups for each in group]

    def _is_served(self, symbols: Symbols) -> bool:
        return any(all_hold(each.conditions, symbols) for each in self._traces)

    def run(self) -> None:
        examples = self._signature.examples
        if not self._is_served(examples):
            self._add(self._traced_at(examples))
        tried: list[Symbols] = []
        while (symbols := next((each for each in self._wanted() if each not in tried), None)) is not None:
            tried.append(symbols)
            if self._traces_left <= 0:
                self._failures.append((symbols, f"the limit of {MOST_FURTHER_TRACES} further traces was reached"))
                return
            try:
                self._add(self._traced_at(symbols))
            except CaptureError as error:
                self._failures.append((symbols, f"tracing fails there ({first_line_of(error.__cause__ or error)})"))

    def _wanted(self) -> Iterator[Symbols]:
        typical = typical_sizes(self._signature)
        regions = [Region({}, each.conditions) for each in self._traces]
        samples = list(uncovered(self._signature, regions)) if regions[0].conditions else []
        # There may be too many to trace them all. One size of 1, and all of them at once, are the commonest calls.
        most = max((len(_small(each)) for each in samples), default=0)
        for symbols in sorted(samples, key=lambda each: (0 in each.values(), 1 < len(_small(each)) < most)):
            is_large = any(value > max(_LARGEST_TRACED, 2 * typical[name]) for name, value in symbols.items())
            if not is_large and not self._has_failed(symbols):
                if any(each.fails_only_by_small_sizes(symbols) for each in self._traces):
                    yield symbols

    def _has_failed(self, symbols: Symbols) -> bool:
        """A model that refuses an empty tensor is not asked again with other sizes beside it."""
        small = _small(symbols)
        failed = (_small(each) for each, _ in self._failures)
        return any(each == small or (0 in each.values() and each.items() <= small.items()) for each in failed if each)

    def _traced_at(self, symbols: Symbols) -> GuardedTrace:
        """A trace that is right for these sizes, and for as many others as tracing can tell."""
        fixed = _small(symbols)
        while True:
            self._traces_left -= 1
            try:
                guarded = self._read(export(self._request_at(symbols, fixed)), fixed)
            except CaptureError:
                raise
            except Exception as error:
                raise capture_error(error) from error
            unmet = {name for each in guarded.conditions if not each.holds(symbols) for name in each.names}
            if all_hold(guarded.conditions, symbols):
                return guarded
            if unmet <= fixed.keys():
                raise CaptureError("PyTorch's guards contradict the sizes that it traced")
            fixed |= {name: symbols[name] for name in unmet}

    def _request_at(self, symbols: Symbols, fixed: Collection[str]) -> Request:
        def hint(size: Index) -> Any:
            return Dim.AUTO if names_in(size).difference(fixed) and evaluate(size, symbols) > 1 else Dim.STATIC

        def hints(slot: Slot) -> Any:
            if isinstance(slot, TensorSlot):
                return {dim: hint(size) for dim, size in enumerate(slot.sizes)}
            return hint(slot.size) if isinstance(slot, IntegerSlot) else None

        example = [made_up(slot, symbols, 0) for slot in self._slots]
        shapes = (tuple(map(hints, self._slots)),)
        _, nesting = torch_private.tree_flatten((tuple(self._request.args), dict(self._request.kwargs)))
        nest = functools.partial(self._nested, nesting)
        return replace(self._request, args=example, kwargs={}, dynamic_shapes=shapes, is_exact=True, nest=nest)

    def _nested(self, nesting: Any, leaves: Sequence[Any]) -> Call:
        """The model's arguments. It tells the trace what the first knew: which sizes are equal, and their ranges."""
        known: dict[Index, Any] = {}
        for slot, leaf in zip(self._slots, leaves, strict=True):
            for size, found in zip(
                sizes_in(slot), leaf.shape if isinstance(slot, TensorSlot) else [leaf], strict=False
            ):
                if isinstance(found, torch.SymInt):
                    torch_private.check(found == known.setdefault(size, found))
                    dimension = self._signature.dimensions[size.name] if isinstance(size, Symbol) else None
                    if dimension is not None:
                        torch_private.check(found >= dimension.low)
                    if dimension is not None and dimension.high is not None:
                        torch_private.check(found <= dimension.high)
        args, kwargs = nesting.unflatten(leaves)
        return args, kwargs

    def _read(self, trace: Trace, fixed: Symbols) -> GuardedTrace:
        import sympy

        own = ([torch_private.expression_of(size) for size in sizes_of(each)] for each in arguments_of(trace.program))
        pairs = [pair for sizes in zip(own, self._sizes, strict=True) for pair in zip(*sizes, strict=True)]
        guarded = GuardedTrace(
            trace, dict(fixed), {size: declared for size, declared in reversed(pairs) if size.is_Symbol}
        )
        guarded.conditions += [condition_from(f"{name} == {value}") for name, value in fixed.items()]
        guarded.terms = {symbol: size.xreplace(self._values(fixed)) for symbol, size in guarded.terms.items()}
        for size, declared in pairs:
            if not size.free_symbols <= guarded.terms.keys():
                raise CaptureError("PyTorch derives the sizes from one that no argument has")
            guarded.add(sympy.Eq(declared.xreplace(self._values(fixed)), size.xreplace(guarded.terms)))
        guarded.add_guards(self._symbols.values())
        guarded.conditions = [each for each in dict.fromkeys(guarded.conditions) if not self._is_declared(each)]
        return guarded

    def _is_declared(self, condition: Condition) -> bool:
        """Whether it only repeats a range, as `_nested` gave that to the trace."""
        ranges = self._signature.dimensions.items()
        return any(condition.text in (f"{name} >= {each.low}", f"{name} <= {each.high}") for name, each in ranges)

    def _values(self, fixed: Symbols) -> dict[Any, Any]:
        import sympy

        return {self._symbols[name]: sympy.Integer(value) for name, value in fixed.items()}

    def _add(self, new: GuardedTrace) -> None:
        if not same_nesting(new.trace.findings.results, self._groups[0][0].trace.findings.results):
            raise CaptureError("its results nest in another way")
        values = self._values(new.fixed)

        def translation(guarded: GuardedTrace) -> Any:
            return functools.cache(lambda expression: expression.xreplace(guarded.terms).xreplace(values))

        for group in self._groups:
            try:
                is_same = same_graph(group[0].trace, new.trace, (translation(group[0]), translation(new)))
            except (ArithmeticError, AssertionError, TypeError):  # one of its sizes has no value there
                is_same = False
            if is_same:
                group.append(new)
                return
        self._groups.append([new])

    def cases(self) -> list[TracedCase]:
        examples = self._signature.examples
        groups = sorted(self._groups, key=lambda group: not any(all_hold(each.conditions, examples) for each in group))
        # With one case, the signature's conditions are its own.
        return [
            TracedCase([each.trace for each in group], any_holds(group) if len(groups) > 1 else []) for group in groups
        ]

    def narrowed_signature(self) -> Signature:
        """Refuses the sizes that no case serves, and says why."""
        conditions = []
        for condition in any_holds(self._traces):
            causes = (cause for symbols, cause in self._failures if not condition.holds(symbols))
            if (cause := next(causes, None)) is not None:
                start = f"{condition.reason}, and" if condition.reason else "The model needs another graph, and"
                condition = replace(condition, reason=f"{start} {cause}. {_ADVICE}")
            conditions.append(condition)
        return replace(self._signature, conditions=conditions)


def _small(symbols: Symbols) -> Symbols:
    return {name: value for name, value in symbols.items() if 0 <= value <= 1}
