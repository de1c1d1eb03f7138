"""What a search asks of the engine.

A search is a coroutine. In each *round* it yields the texts that it wants to go on with, and is sent their logits:

    logits = yield [Prompt(tokens)]
    logits = yield [Continuation(0, [choose(logits[0][0])])]

A text of the round before that nothing continues has ended. One that is continued several times forks, as beams do.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Source:
    """One input of an encoder. It is encoded once for as long as some text of each round has this very object."""

    inputs: Tensor  # tokens [length] with no padding at their end, or features of the shape that the encoder takes
    mask: Sequence[bool] | None = None  # of the tokens; False for padding


class Prompt(NamedTuple):
    """A new text. For an encoder-decoder it has the decoder's tokens."""

    tokens: Sequence[int]
    mask: Sequence[bool] | None = None  # False for padding
    source: Source | None = None


class Continuation(NamedTuple):
    """The text that was at place `text` in the round before, with at least one more token.

    A `draft` guesses the tokens after those. The engine reads as much of it as it sees fit, perhaps none. `accepted`
    says how many tokens of the draft of the round before are part of the text.
    """

    text: int
    tokens: Sequence[int]
    draft: Sequence[int] = ()
    accepted: int = 0


Read = Prompt | Continuation
# A row for the token after the text, and one more for the token after each that was read of the draft. Read only.
Logits = NDArray[np.float32]
Result = TypeVar("Result")
Search = Generator[Sequence[Read], Sequence[Logits], Result]
