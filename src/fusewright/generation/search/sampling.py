"""Chooses each next token as transformers does, so that one seed draws the same tokens in both."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusewright.generation.search.given import is_of_class
from fusewright.generation.search.settings import Settings

Processor = Callable[[Tensor, Tensor], Tensor]


class Sampler:
    """Chooses the tokens of one call. `mask` is its prompt's, and `processors` are the caller's."""

    def __init__(self, settings: Settings, mask: Tensor, processors: Sequence[Processor]) -> None:
        self._settings = settings
        self._shortest = settings.shortest(mask.shape[1])
        self._padding = mask.argmax(1, keepdim=True)
        self._processors = _merged(self._built_ins(), processors)

    def _built_ins(self) -> dict[str, Processor]:
        """The processors that the settings ask for, in transformers' order and by the names of its classes."""
        settings = self._settings
        built_ins: dict[str, Processor] = {}
        if settings.repetition_penalty != 1:
            built_ins["RepetitionPenaltyLogitsProcessor"] = self._penalised
        # transformers makes both of these for `min_new_tokens`, so it holds unless both are replaced.
        if settings.eos_token_id and self._shortest:
            built_ins["MinLengthLogitsProcessor"] = self._without_early_end
        if settings.eos_token_id and settings.min_new_tokens:
            built_ins["MinNewTokensLengthLogitsProcessor"] = self._without_early_end
        return built_ins

    def scores(self, tokens: NDArray[np.int64], logits: Tensor) -> Tensor:
        """The scores that the next token is chosen by. Leaves the tokens and the logits as they are."""
        scores = logits
        if self._processors:
            # A caller's processor may write into either.
            said = torch.from_numpy(tokens.copy())
            scores = logits.clone()
            for processor in self._processors:
                scores = processor(said, scores)
        # As in transformers, these come after all that a caller gives, and none of them is ever replaced.
        return self._likeliest(scores / self._settings.temperature) if self._settings.do_sample else scores

    def choose(self, scores: Tensor) -> list[int]:
        if self._settings.do_sample:
            return torch.multinomial(scores.softmax(-1), 1).squeeze(1).tolist()
        return list(scores.numpy().argmax(1).tolist())  # NumPy's is vectorised

    def _penalised(self, tokens: Tensor, scores: Tensor) -> Tensor:
        """Applies the repetition penalty. The padding on the left does not count as said."""
        words = scores.shape[1]
        penalty = self._settings.repetition_penalty
        said = tokens.clamp(max=words).masked_fill(torch.arange(tokens.shape[1], device="cpu") < self._padding, words)
        wider = torch.nn.functional.pad(scores, (0, 1))
        own = wider.gather(1, said)
        return wider.scatter_(1, said, torch.where(own < 0, own * penalty, own / penalty))[:, :words]

    def _without_early_end(self, tokens: Tensor, scores: Tensor) -> Tensor:
        if tokens.shape[1] >= self._shortest:
            return scores
        scores = scores.clone()
        scores[:, [each for each in self._settings.eos_token_id if each < scores.shape[1]]] = -math.inf
        return scores

    def _likeliest(self, scores: Tensor) -> Tensor:
        """Top-k, and then top-p, which sorts only what top-k has left."""
        top_k = self._settings.top_k
        top_p = self._settings.top_p
        count = scores.shape[1]
        if 0 < top_k < count:
            is_dropped = scores < scores.topk(top_k).values[:, -1:]
            scores = scores.masked_fill(is_dropped, -math.inf)
            count = count - int(is_dropped.sum(1).min())
        if top_p < 1:
            rising, words = scores.sort() if count == scores.shape[1] else (x.flip(1) for x in scores.topk(count))
            is_dropped = rising.softmax(-1).cumsum(-1) <= 1 - top_p
            is_dropped[:, -1] = False
            scores = scores.scatter(1, words, rising.masked_fill(is_dropped, -math.inf))
        return scores


def _merged(built_ins: Mapping[str, Processor], given: Sequence[Processor]) -> list[Processor]:
    """The first given processor of a built-in's class takes its place. The others follow, each of them once."""
    merged = [next((each for each in given if is_of_class(each, name)), own) for name, own in built_ins.items()]
    for each in given:
        if each not in merged:
            merged.append(each)
    return merged
