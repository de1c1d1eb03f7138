"""What `generate` returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewright.generation.reads import Logits
from fusewright.generation.search.settings import Settings


@dataclass(frozen=True)
class Generated(Mapping[str, Any]):
    """What `return_dict_in_generate` gives. As in transformers, a field that was not asked for is None and no key."""

    sequences: Tensor
    scores: tuple[Tensor, ...] | None = None  # a tensor for each step, after the processors
    logits: tuple[Tensor, ...] | None = None  # and before them
    sequences_scores: Tensor | None = None  # of beams: each sequence's log-probability, with its length penalty
    beam_indices: Tensor | None = None  # of beams: the row of `scores` that each new token came from

    def __getitem__(self, name: str) -> Any:
        return {each: getattr(self, each) for each in self}[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, value in vars(self).items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Record:
    """Keeps the scores and the logits of each step, if the settings ask for them."""

    def __init__(self, settings: Settings) -> None:
        is_returned = settings.return_dict_in_generate
        self._scores: list[Tensor] | None = [] if is_returned and settings.output_scores else None
        self._logits: list[Tensor] | None = [] if is_returned and settings.output_logits else None
        self.is_kept = self._scores is not None or self._logits is not None

    def add(self, scores: Tensor, logits: Logits) -> None:
        if self._scores is not None:
            self._scores.append(scores)
        if self._logits is not None:
            self._logits.append(torch.from_numpy(logits.copy()))

    @property
    def scores(self) -> tuple[Tensor, ...] | None:
        return None if self._scores is None else tuple(self._scores)

    @property
    def logits(self) -> tuple[Tensor, ...] | None:
        return None if self._logits is None else tuple(self._logits)
