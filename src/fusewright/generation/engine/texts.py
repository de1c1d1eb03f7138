"""A text that the engine keeps for a search: its tokens, how many of them have been read, and where their keys are."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fusewright.generation.contract import BLOCK

# Its id, its position, whether it is not padding, and whether it is rescaled: all that its keys depend on, besides the
# tokens before it. Named tuples would take a millisecond to make for a long prompt.
Token = tuple[int, int, bool, bool]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


@dataclass(eq=False)
class Encoding:
    """An encoder's results for one source, which the texts that attend to them share."""

    inputs: Any  # only the runner looks at them
    mask: Any  # a boolean for each result
    blocks: list[int] = field(default_factory=list)
    is_done: bool = False
    holders: int = 0


@dataclass(eq=False)
class Text:
    request: Any
    age: int  # of its request. A lower one came earlier, and goes first.
    tokens: list[Token]
    padding: Sequence[int] = ()  # the places of those that are
    source: Encoding | None = None
    draft: Sequence[Token] = ()  # until a step has read it; then the part that it read
    logits: Any = None  # of its last token and its draft, once those are read
    read: int = 0  # the cache holds so many of its tokens and its draft
    is_placed: bool = False  # whether it holds any memory
    blocks: list[int] = field(default_factory=list)
    state: int | None = None
    last_step: int = 0

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.read

    def following(self, ids: Sequence[int], *, is_rescaled: bool) -> list[Token]:
        """These ids as the tokens that come next."""
        start = self.tokens[-1][1] + 1
        return [(each, position, True, is_rescaled) for position, each in enumerate(ids, start)]


def prompt_tokens(ids: Sequence[int], mask: Sequence[bool] | None, *, is_rescaled: bool) -> list[Token]:
    """As in transformers, positions do not count padding, whose own position is 0."""
    if mask is None:
        return list(zip(ids, itertools.count(), itertools.repeat(True), itertools.repeat(is_rescaled)))
    counts = itertools.accumulate(mask)
    return [
        (each, count - 1 if is_real else 0, bool(is_real), is_rescaled)
        for each, count, is_real in zip(ids, counts, mask, strict=True)
    ]
