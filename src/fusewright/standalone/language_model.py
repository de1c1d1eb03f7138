"""What a Generator hands down with its step, so that the library can generate. The templates write it out as C."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fusewright.llvm.builder import Function
from fusewright.llvm.target import Target


class Form(enum.Enum):
    """How many numbers a setting has."""

    ONE = enum.auto()
    SEVERAL = enum.auto()
    PHRASES = enum.auto()  # runs of tokens, each followed by FW_END_OF_PHRASE


@dataclass(frozen=True)
class Rule:
    """A setting that a call may name, and the numbers that it may have."""

    name: str
    complaint: str  # the error for any other value, up to where it shows that value
    least: float
    most: float
    is_integer: bool
    form: Form = Form.ONE
    built: Sequence[float] | None = None  # its value unless a call names it; None if it changes no token
    if_none: Sequence[float] = ()


@dataclass(frozen=True)
class Encoder:
    """The source of an encoder-decoder, and how the decoder's text starts."""

    shape: Sequence[int] | None  # of features, or None for tokens
    most_results: int
    vocabulary: int
    start: Sequence[int | None]  # None stands for the likeliest of `languages`
    languages: Sequence[int]
    needs_start: bool  # whether a decoder's prompt that the caller gives must begin as `start` does


@dataclass(frozen=True)
class LanguageModel:
    """Its `repr` enters the key and the identity of a build. `c/generate.h` explains the numbers."""

    max_length: int
    chunk: int
    vocabulary: int
    cache_tensors: int
    state_tensors: int
    rescales_after: int | None
    rereads: bool
    encoder: Encoder | None
    constants: Mapping[str, int | str]  # each becomes a macro, with FW_ before its name
    rules: Sequence[Rule]  # those with a `built` value make up `fw_settings`, in this order
    seed: int | None
    functions: Callable[[Target], Sequence[Function]] = field(repr=False)  # that process scores and choose tokens

    @property
    def settings(self) -> dict[str, Sequence[float]]:
        return {rule.name: rule.built for rule in self.rules if rule.built is not None}


def c_double(number: float) -> str:
    return repr(float(number)) if math.isfinite(number) else "-INFINITY" if number < 0 else "INFINITY"
