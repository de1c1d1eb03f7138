"""Runs a rule once for all the ops that are alike: those of one line of the user's, in each layer of a model."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from fusewright.ir.alike import OnceForAlike
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.program import Step, values_in
from fusewright.ir.routines.quantised import QuantisedMatrix
from fusewright.ir.safety.checks import SizeCheck
from fusewright.lowering.table import Lowering, Products

# What `Products` knows of one buffer.
_Facts = tuple[QuantisedMatrix | None, Strided | None]


class RuleResults:
    """What rules have made of the ops of one graph."""

    def __init__(self) -> None:
        self._by_rule: dict[Callable[..., None], OnceForAlike] = defaultdict(OnceForAlike)

    def apply(self, rule: Callable[..., None], op: Lowering, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Has the effect of `rule(op, *args, **kwargs)`.

        Under `assuming_elements`, only the first of alike ops reports its sizes. The same check covers them all.
        """
        products = op.products
        results = [each for each in op.results if each is not None]

        def run_rule() -> tuple[tuple[Step, ...], tuple[SizeCheck, ...], tuple[_Facts, ...]]:
            rule(op, *args, **kwargs)
            return tuple(op.steps), tuple(op.checks), tuple(_facts_of(each, products) for each in results)

        known = [_facts_of(each, products) for each in values_in((args, kwargs)) if isinstance(each, Buffer)]
        given = args, kwargs, known, op.results, op.seed, op.origin
        steps, checks, learnt = self._by_rule[rule].result(given, run_rule, name=op.name)
        op.steps[:] = steps
        op.checks[:] = checks
        for result, (quantised, widened) in zip(results, learnt, strict=True):
            if quantised is not None:
                products.quantised[result] = quantised
            if widened is not None:
                products.widened[result] = widened


def _facts_of(buffer: Buffer, products: Products) -> _Facts:
    return products.quantised.get(buffer), products.widened.get(buffer)
