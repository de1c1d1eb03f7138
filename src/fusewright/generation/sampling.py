"""Chooses each next token as transformers does, so that one seed draws the same tokens in both."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusewright.generation.settings import Settings

Processor = Callable[[Tensor, Tensor], Tensor]


class Sampler:
    def __init__(self, settings: Settings, mask: Tensor, processors: Sequence[Processor]) -> None:
        """`mask` is the prompt's."""
        self._settings, self._processors, self._shortest = settings, processors, settings.shortest(mask.shape[1])
        self._padding = mask.argmax(1, keepdim=True)

    def scores(self, tokens: NDArray[np.int64], logits: Tensor) -> Tensor:
        """Leaves the tokens and the logits as they are."""
        settings, scores = self._settings, logits
        if settings.repetition_penalty != 1:
            scores = self._penalised(torch.from_numpy(tokens), scores)
        if tokens.shape[1] < self._shortest:
            scores = scores.clone()
            scores[:, [each for each in settings.eos_token_id if each < scores.shape[1]]] = -math.inf
        for processor in self._processors:
            scores = processor(torch.from_numpy(tokens.copy()), scores.clone() if scores is logits else scores)
        return self._likeliest(scores / settings.temperature) if settings.do_sample else scores

    def choose(self, scores: Tensor) -> list[int]:
        if self._settings.do_sample:
            return torch.multinomial(scores.softmax(-1), 1).squeeze(1).tolist()
        return list(scores.numpy().argmax(1).tolist())  # NumPy's is vectorised

    def _penalised(self, tokens: Tensor, scores: Tensor) -> Tensor:
        """The padding on the left does not count as said."""
        words, penalty = scores.shape[1], self._settings.repetition_penalty
        said = tokens.clamp(max=words).masked_fill(torch.arange(tokens.shape[1], device="cpu") < self._padding, words)
        wider = torch.nn.functional.pad(scores, (0, 1))
        own = wider.gather(1, said)
        return wider.scatter_(1, said, torch.where(own < 0, own * penalty, own / penalty))[:, :words]

    def _likeliest(self, scores: Tensor) -> Tensor:
        """Top-k, and then top-p, which sorts only what top-k has left."""
        top_k, top_p, count = self._settings.top_k, self._settings.top_p, scores.shape[1]
        if 0 < top_k < count:
            is_dropped = scores < scores.topk(top_k).values[:, -1:]
            scores, count = scores.masked_fill(is_dropped, -math.inf), count - int(is_dropped.sum(1).min())
        if top_p < 1:
            rising, words = scores.sort() if count == scores.shape[1] else (x.flip(1) for x in scores.topk(count))
            is_dropped = rising.softmax(-1).cumsum(-1) <= 1 - top_p
            is_dropped[:, -1] = False
            scores = scores.scatter(1, words, rising.masked_fill(is_dropped, -math.inf))
        return scores
