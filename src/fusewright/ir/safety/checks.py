"""Conditions on sizes that the host tests before it runs the kernels that rely on them."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, Symbol, evaluate, symbols
from fusewright.ir.origin import Origin
from fusewright.support.errors import SizeError


@dataclass(frozen=True, slots=True)
class SizeCheck:
    """Passes if `margin >= 0`. Otherwise the call raises `message`, with `values` in the place of its braces."""

    margin: Index
    message: str
    values: tuple[Index, ...]
    origin: Origin

    @property
    def symbols(self) -> set[Symbol]:
        return symbols(self.margin).union(*map(symbols, self.values))

    @property
    def key(self) -> tuple[Index, frozenset[Symbol]]:
        """Equal for checks that can stand in for each other. One that waits for another symbol may come too late."""
        return self.margin, frozenset(self.symbols)


def escaped(text: str) -> str:
    """Text for a check's message, whose own braces are then no places for values."""
    return text.replace("{", "{{").replace("}", "}}")


def all_of(margins: Iterable[Index]) -> Index:
    """A margin that passes if each of these does."""
    return functools.reduce(arith.minimum, list(margins) or [0])


def any_of(margins: Iterable[Index]) -> Index:
    return functools.reduce(arith.maximum, margins)


def equal(left: Index, right: Index) -> Index:
    """A margin that passes if the two are equal."""
    return all_of([left - right, right - left])


def enforce(checks: Sequence[SizeCheck], known: dict[Symbol, int]) -> None:
    """Raises the error of the first check that fails."""
    for check in checks:
        if evaluate(check.margin, known) < 0:
            values = (evaluate(value, known) for value in check.values)
            raise SizeError(f"{check.message.format(*values)}, in {check.origin}")
