"""Lets a rule learn a size from data: its steps compute an int64, and the host loads it and checks its bounds."""

from collections.abc import Callable
from typing import Any

import torch

from fusewright.ir.algebra.index import Index, Symbol, symbols
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.control import load_integer
from fusewright.ir.expr import Expr
from fusewright.ir.origin import Origin
from fusewright.ir.program import leaves
from fusewright.ir.safety.checks import equal, escaped
from fusewright.lowering.sizes import HINT_WHEN_UNKNOWN, LEAST_HINT_FROM_DATA, Sizes
from fusewright.lowering.table import Lowering, Products, Rule, require

# The rules that are given a `Learning`.
LEARNING_RULES: set[Callable[..., None]] = set()


def learns_size(rule: Rule) -> Rule:
    """Marks a rule whose results have a size that only it can tell."""
    LEARNING_RULES.add(rule)
    return rule


def learn(op: Lowering, count: Strided, *, most: Index | None, least: int = 0, hint: int | None = None) -> Symbol:
    """Gives the int64 in `count` as a size, for the steps that are added from now on.

    The host checks that it lies between `least` and `most`, and memory is planned at `most`.
    """
    require(count.buffer.device.type == "cpu", "a size from data is learnt only on the CPU")
    if hint is None:
        hint = min(most, HINT_WHEN_UNKNOWN) if isinstance(most, int) else HINT_WHEN_UNKNOWN
    symbol = Symbol(f"{count.buffer.name}.value", least, max(hint, LEAST_HINT_FROM_DATA), most)
    op.steps.append(load_integer(symbol, count, op.origin))
    return symbol


def demand_of_data(op: Lowering, holds: Expr, message: str) -> None:
    """Has the call fail before any later step runs, unless a bool that depends on no loop is true."""
    truth = op.define(op.temporary(torch.int64, ()), lambda _: holds)
    op.demand(learn(op, truth, most=None) - 1, escaped(message))


class Learning(Lowering):
    """Collects the steps of an op whose results exist only once `size_results` or `make_results` has been called.

    `sizes` has what it learns, which the graph adopts unless the rule declines.
    """

    def __init__(
        self,
        name: str,
        origin: Origin,
        products: Products,
        example: Any,
        sizes: Sizes,
        make_results: Callable[[Sizes], list[Buffer | None]],
    ) -> None:
        super().__init__(name, origin, [], products)
        self.sizes = sizes.nested()
        self._example: Any = next(leaves(example))
        self._make_results = make_results

    @property
    def device(self) -> Any:
        return self._example.device

    def size_results(
        self,
        count: Strided | Index,
        *,
        most: Index | None = None,
        least: int = 0,
        hint: int | None = None,
        dim: int = 0,
    ) -> Index:
        """Makes the results, given dimension `dim` of the first: an int64 to `learn`, or a size that is known.

        Gives that dimension. Tracing may have found it equal to another size, and that is then checked.
        """
        traced = self._example.shape[dim]
        known = self.sizes.find(traced)
        if isinstance(count, Strided):
            least = max(least, self.sizes.least(traced) or 0) if known is None else least
            count = learn(self, count, most=most, least=least, hint=hint)
        if known is None:
            self.sizes.from_data.update(symbols(count))
            self.sizes.assume(traced, count)
        else:
            self.demand(equal(count, known), "the data gives a size of {}, where the graph needs {}", (count, known))
        self.make_results()
        return count if known is None else known

    def make_results(self) -> None:
        """Makes the results, all of whose sizes are known by now."""
        self.results = self._make_results(self.sizes)
