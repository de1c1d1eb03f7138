"""Decides when each row has ended, as transformers does: by the settings, and by the caller's stopping criteria."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusewright.generation.search.given import is_of_class
from fusewright.generation.search.settings import Settings

Criterion = Callable[[Tensor, Any], Any]


def length_given_in(criteria: Sequence[Any]) -> int | None:
    """The length at which a given `MaxLengthCriteria` stops. It replaces that of the settings."""
    return min((each.max_length for each in criteria if is_of_class(each, "MaxLengthCriteria")), default=None)


class Stopping:
    """Follows the rows of one call. A given criterion of a built-in's class replaces that built-in."""

    def __init__(self, settings: Settings, criteria: Sequence[Criterion], rows: int) -> None:
        def is_replaced(name: str) -> bool:
            return any(is_of_class(each, name) for each in criteria)

        self._criteria = criteria
        self._is_done = [False] * rows
        self._ends = () if is_replaced("EosTokenCriteria") else settings.eos_token_id
        self._deadline = math.inf if is_replaced("MaxTimeCriteria") else time.monotonic() + settings.max_time
        self._padding = next(iter(settings.eos_token_id), 0) if settings.pad_token_id is None else settings.pad_token_id
        # Without any end token, transformers lets a row that is done go on writing.
        self._pads = bool(settings.eos_token_id) or any(hasattr(each, "eos_token_id") for each in criteria)

    def padded(self, chosen: list[int]) -> list[int]:
        """The next token of each row, with padding for those that have ended."""
        if not self._pads:
            return chosen
        return [self._padding if done else each for each, done in zip(chosen, self._is_done, strict=True)]

    def is_over(self, tokens: NDArray[np.int64], scores: tuple[Tensor, ...] | None) -> bool:
        """Takes note of the text after a step, and says whether the call is to end."""
        latest = tokens[:, -1].tolist()
        self._is_done = [done or each in self._ends for each, done in zip(latest, self._is_done, strict=True)]
        for criterion in self._criteria:
            # It gets a copy, since the conversation must stay a true record of its cache.
            stops = np.asarray(criterion(torch.from_numpy(tokens.copy()), scores), bool)
            self._is_done = (self._is_done | stops).tolist()
        return all(self._is_done) or time.monotonic() > self._deadline
