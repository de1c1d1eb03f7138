"""The sizes that one trace of a model is right for, as conditions on the signature's symbols."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fusewright.capture.export.export import Trace
from fusewright.capture.export.squeezes import assumptions_in
from fusewright.capture.export.symbols import (
    arguments_of,
    condition_from,
    shape_env_of,
    size_from,
    text_of,
)
from fusewright.ir.algebra.index import Index
from fusewright.program.sizes import Condition, Symbols, evaluate
from fusewright.support import torch_private


@dataclass(eq=False)
class GuardedTrace:
    """A trace, in which the `fixed` symbols were static, and the sizes that it is right for.

    `terms` has the signature's expression for each of its symbols. `small_sizes` has, for each condition that rules
    out a size of 1, that size.
    """

    trace: Trace
    fixed: Symbols
    terms: dict[Any, Any]
    conditions: list[Condition] = field(default_factory=list)
    small_sizes: dict[Condition, Index] = field(default_factory=dict)

    def require(self, relation: Any, size: Any = None, reason: str = "") -> None:
        """Adds a sympy relation over the trace's symbols, unless it depends on data."""
        if not relation.free_symbols <= self.terms.keys():
            return
        condition = self.add(relation.xreplace(self.terms), reason)
        if size is not None and size.is_integer:
            self.small_sizes[condition] = size_from(size.xreplace(self.terms))

    def add(self, relation: Any, reason: str = "") -> Condition:
        """Adds a sympy relation over the signature's symbols."""
        condition = condition_from(text_of(relation), reason)
        if condition not in self.conditions and not condition.always_holds:
            self.conditions.append(condition)
        return condition

    def fails_only_by_small_sizes(self, symbols: Symbols) -> bool:
        def is_small(condition: Condition) -> bool:
            size = self.small_sizes.get(condition)
            has_small_size = size is not None and evaluate(size, symbols) <= 1
            small = [name for name in condition.names if symbols[name] <= 1]
            # A relation between sizes, such as `count <= length`, may fail there just as it does at 2.
            is_about_small = len(condition.names) == 1 or condition.holds(symbols | dict.fromkeys(small, 2))
            return has_small_size or (bool(small) and is_about_small)

        return all(is_small(each) for each in self.conditions if not each.holds(symbols))

    def add_guards(self, symbols: Collection[Any]) -> None:
        """Adds all that the trace assumed. `symbols` are the signature's."""
        trace = self.trace
        if (shape_env := shape_env_of(arguments_of(trace.program))) is None:
            return
        # Only the graph shows what the bodies of loops and branches do.
        for each in (*trace.findings.assumptions, *assumptions_in(trace.program.graph_module)):
            if each.holds is None:
                size = shape_env.replace(torch_private.expression_of(each.size))
                if size.free_symbols <= self.terms.keys():
                    self.add(size.xreplace(self.terms) > 0, f"There {each.call} may have another shape")
            elif isinstance(each.holds, torch.SymBool) and not torch_private.statically_known_true(each.holds):
                reason = f"There {each.call} has another answer"
                self.require(
                    shape_env.replace(torch_private.expression_of(each.holds)),
                    torch_private.expression_of(each.size),
                    reason,
                )
        for guard in (*(each.expr for each in shape_env.guards), *trace.findings.suppressed_guards):
            relation = shape_env.replace(guard)
            self.require(relation, _compared_with_one(relation))
        for question in trace.findings.questions:
            if question.shape_env is not shape_env:
                # The body of a loop or branch is traced with symbols of its own, so any size may be the one.
                for size in self.terms.values():
                    self.add(size > int(question.function == "Ne" and question.right == 1))
                continue
            guard = question.guard(lambda each: shape_env.replace(each).xreplace(self.terms))
            if guard.free_symbols <= {*symbols}:
                self.add(guard)
        for symbol in () if trace.request.is_exact else self.terms:
            self.conditions.append(condition_from(f"{symbol} > 1"))


def any_holds(traces: Sequence[GuardedTrace]) -> list[Condition]:
    """Conditions that all hold exactly where those of some trace do."""
    first, *others = traces
    found = []
    for condition in first.conditions:
        alternatives = [each.conditions for each in others if condition not in each.conditions]
        texts = [" and ".join(_operand(each.text) for each in conditions) or "True" for conditions in alternatives]
        found.append(condition_from(" or ".join([condition.text, *texts]), condition.reason))
    return found


def _operand(text: str) -> str:
    return f"({text})" if " or " in text or " if " in text else text


def _compared_with_one(relation: Any) -> Any:
    """The size in a guard such as `n // 2 > 1` or `n - 1 != 1`, or None."""
    if getattr(relation, "is_Relational", False):
        for size, bound in (relation.args, reversed(relation.args)):
            if bound == 1 or (bound == 2 and relation.rel_op in (">=", "<=")):
                return size
    return None
