"""The values that a setting may have. Each domain checks a value, and says in words what it allows."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch

from fusewright.support.errors import ArgumentError

LARGEST_INTEGER = 2**63 - 1


class Domain:
    @property
    def wanted(self) -> str:
        """What follows "must be" in an error."""
        raise NotImplementedError

    def checked(self, name: str, value: Any) -> Any:
        """The value as `Settings` holds it. Raises if it is not in the domain."""
        raise NotImplementedError

    def refuse(self, name: str, value: Any) -> NoReturn:
        raise ArgumentError(f"{name} must be {self.wanted}, but got {value!r}")


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value


@dataclass(frozen=True)
class Number(Domain):
    least: float = -math.inf
    most: float = math.inf
    is_integer: bool = False
    excludes_least: bool = False

    @property
    def wanted(self) -> str:
        kind = "an integer" if self.is_integer else "a number"
        relation = "above" if self.excludes_least else "of at least"
        lower = "" if self.least == -math.inf else f" {relation} {self.least}"
        upper = "" if self.most == math.inf else f" and at most {self.most}"
        return kind + lower + upper

    def checked(self, name: str, value: Any) -> Any:
        value = _plain(value)
        kind = numbers.Integral if self.is_integer else numbers.Real
        if isinstance(value, bool) or not isinstance(value, kind):
            self.refuse(name, value)
        number: Any = value
        if not self.least <= number <= self.most or (self.excludes_least and number == self.least):
            self.refuse(name, value)
        if not self.is_integer:
            return float(number)
        if self.most == math.inf and abs(number) > LARGEST_INTEGER:
            raise ArgumentError(f"{name} must fit in 64 bits, but got {value!r}")
        return int(number)


def integers(least: float = -math.inf, most: float = math.inf) -> Number:
    return Number(least, most, is_integer=True)


TOKEN = integers(0)


@dataclass(frozen=True)
class Flag(Domain):
    """True or False, or one of some `words`."""

    words: tuple[str, ...] = ()

    @property
    def wanted(self) -> str:
        return " or ".join(["True", "False", *map(repr, self.words)])

    def checked(self, name: str, value: Any) -> Any:
        value = _plain(value)
        if value not in (True, False, *self.words):
            self.refuse(name, value)
        return value if isinstance(value, str) else bool(value)


class Tokens(Domain):
    """One token or several, held as a tuple."""

    wanted = TOKEN.wanted

    def checked(self, name: str, value: Any) -> Any:
        value = _plain(value)
        several = value if isinstance(value, list | tuple | range) else [value]
        return tuple(TOKEN.checked(name, each) for each in several)


class Phrases(Domain):
    """Several runs of tokens."""

    wanted = "a list of lists of tokens, none of them empty"

    def checked(self, name: str, value: Any) -> Any:
        value = _plain(value)
        if not isinstance(value, list | tuple) or not all(isinstance(each, list | tuple) and each for each in value):
            self.refuse(name, value)
        return tuple(Tokens().checked(f"each token of {name}", each) for each in value)


class Strings(Domain):
    """One string or several, held as a tuple."""

    wanted = "a string or a list of strings, none of them empty"

    def checked(self, name: str, value: Any) -> Any:
        several = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(each, str) and each for each in several):
            self.refuse(name, value)
        return tuple(several)


class Function(Domain):
    wanted = "a function"

    def checked(self, name: str, value: Any) -> Any:
        if not callable(value):
            self.refuse(name, value)
        return value
