"""Symbolic sizes as values of a host function."""

import functools
from collections.abc import Callable, Iterable
from typing import Literal

from fusewright.cpu.indices import emit_function
from fusewright.ir.algebra.index import Compound, Index, terms
from fusewright.llvm.builder import Builder
from fusewright.llvm.ssa import BOOL, Value


class SizeValues:
    """Emits the arithmetic on sizes, checked for overflow.

    Each size is computed once, where it is first asked for. That must not be inside a branch.

    `give_up` emits the way out of the function that is taken when a sum or product overflows.
    """

    def __init__(self, builder: Builder, give_up: Callable[[], None]) -> None:
        self._builder = builder
        self._give_up = give_up
        self._overflows: list[Value] = []
        self.known: dict[Index, Value] = {}

    def __call__(self, index: Index) -> Value:
        value = self._unchecked(index)
        if self._overflows:
            overflowed = functools.reduce(Value.__or__, self._overflows)
            self._overflows = []
            with self._builder.when(overflowed, rarely=True):
                self._give_up()
        return value

    def _unchecked(self, index: Index) -> Value:
        if isinstance(index, int):
            if not -(2**63) <= index < 2**63:
                self._overflows.append(self._builder.constant(BOOL, True))
            return self._builder.integer(index)
        if index not in self.known:
            if isinstance(index, Compound):
                sides = self._unchecked(index.left), self._unchecked(index.right)
                self.known[index] = emit_function(self._builder, index, *sides)
            else:
                self.known[index] = self._polynomial(index)
        return self.known[index]

    def _polynomial(self, index: Index) -> Value:
        products = []
        for monomial, factor in sorted(terms(index).items(), key=lambda term: [atom.rank for atom in term[0]]):
            assert index not in monomial, "a symbol is used before it is bound"
            factors: tuple[Index, ...] = monomial if factor == 1 and monomial else (*monomial, factor)
            products.append(functools.reduce(functools.partial(self._apply, "mul"), map(self._unchecked, factors)))
        return functools.reduce(functools.partial(self._apply, "add"), products)

    def _apply(self, operation: Literal["add", "mul"], left: Value, right: Value) -> Value:
        result, overflowed = self._builder.overflowing(operation, left, right)
        self._overflows.append(overflowed)
        return result

    def highest(self, indices: Iterable[Index]) -> Value:
        distinct = list(dict.fromkeys(indices))
        highest = self._builder.integer(max((each for each in distinct if isinstance(each, int)), default=0))
        for index in distinct:
            if not isinstance(index, int):
                highest = self._builder.max(highest, self(index))
        return highest
