"""Chooses each next token as transformers does, so that one seed draws the same tokens in both."""

import math
import sys
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusewright.generation.search.given import is_of_class
from fusewright.generation.search.settings import Settings
from fusewright.support.errors import ArgumentError

Processor = Callable[[Tensor, Tensor], Tensor]
Texts = NDArray[np.int64]
Scores = NDArray[np.float32]
_Stage = Callable[[Texts, Scores], None]


class Sampler:
    """Chooses the tokens of one call.

    `mask` is that of the prompts, with a row for each; for an encoder-decoder, those are the decoder's. `processors`
    are the caller's. `limit` is the Generator's `max_length`, which bears on where `forced_eos_token_id` comes.
    """

    def __init__(
        self, settings: Settings, mask: Tensor | Texts, processors: Sequence[Processor], limit: int = sys.maxsize
    ) -> None:
        self._settings = settings
        self._prompt = mask.shape[1]
        self._longest = settings.asked_length(self._prompt, limit)
        self._padding = (np.asarray(mask) != 0).argmax(1)
        built_ins = self._built_ins()
        replacing = {name: next((each for each in processors if is_of_class(each, name)), None) for name in built_ins}
        used = [each for each in replacing.values() if each is not None]
        self._stages = [own if (given := replacing[name]) is None else _stage(given) for name, own in built_ins.items()]
        for each in processors:
            if each not in used:
                used.append(each)
                self._stages.append(_stage(each))
        # As in transformers, these come after all that a caller gives, and none of them is ever replaced.
        if settings.do_sample:
            self._stages.append(self._warp)
        if settings.renormalize_logits:
            self._stages.append(_normalise)

    @property
    def changes_scores(self) -> bool:
        """Whether `scores` can give anything but the logits."""
        return bool(self._stages)

    def scores(self, tokens: Texts, logits: Tensor | Scores) -> Tensor:
        """The scores that the next token of each text is chosen by. Leaves the tokens and the logits as they are.

        There are `Settings.rows_per_prompt` rows for each prompt. Beam search passes log-probabilities.
        """
        scores = np.array(np.asarray(logits), np.float32, order="C")
        for stage in self._stages:
            stage(tokens, scores)
        return torch.from_numpy(scores)

    def choose(self, scores: Tensor | Scores, generator: torch.Generator | None = None) -> list[int]:
        """A token for each row. Sampling draws from the `generator`, or else from torch's default one."""
        if self._settings.do_sample:
            weights = torch.tensor(np.asarray(scores), device="cpu").softmax(-1)
            return torch.multinomial(weights, 1, generator=generator).squeeze(1).tolist()
        return list(np.asarray(scores).argmax(1).tolist())

    def _built_ins(self) -> dict[str, _Stage]:
        """The processors that the settings ask for, in transformers' order and by the names of its classes."""
        settings = self._settings
        ends = settings.eos_token_id
        shortest = settings.shortest(self._prompt)
        begin = self._prompt + (self._prompt == 1 and settings.forced_bos_token_id is not None)
        first = () if settings.forced_bos_token_id is None else (settings.forced_bos_token_id,)
        last = settings.forced_eos_token_id
        not_first = settings.begin_suppress_tokens
        stages: dict[str, tuple[object, _Stage]] = {
            "RepetitionPenaltyLogitsProcessor": (settings.repetition_penalty != 1, self._penalise),
            "NoRepeatNGramLogitsProcessor": (settings.no_repeat_ngram_size, self._ban_repeats),
            "NoBadWordsLogitsProcessor": (settings.bad_words_ids, self._ban_words),
            "MinLengthLogitsProcessor": (ends and shortest, _banning(ends, range(shortest))),
            "MinNewTokensLengthLogitsProcessor": (ends and settings.min_new_tokens, _banning(ends, range(shortest))),
            "PrefixConstrainedLogitsProcessor": (settings.prefix_allowed_tokens_fn is not None, self._constrain),
            "ForcedBOSTokenLogitsProcessor": (first, _forcing(first, 1)),
            "ForcedEOSTokenLogitsProcessor": (last, _forcing(last, self._longest - 1)),
            "SuppressTokensLogitsProcessor": (
                settings.suppress_tokens,
                _banning(settings.suppress_tokens, range(sys.maxsize)),
            ),
            "SuppressTokensAtBeginLogitsProcessor": (not_first, _banning(not_first, range(begin, begin + 1))),
        }
        return {name: stage for name, (is_asked, stage) in stages.items() if is_asked}

    def _penalise(self, tokens: Texts, scores: Scores) -> None:
        penalty = np.float32(self._settings.repetition_penalty)
        for number, (text, row) in enumerate(zip(tokens, scores, strict=True)):
            said = text[self._padding[number * len(self._padding) // len(tokens)] :]
            said = said[(said >= 0) & (said < len(row))]
            row[said] = np.where(row[said] < 0, row[said] * penalty, row[said] / penalty)

    def _ban_repeats(self, tokens: Texts, scores: Scores) -> None:
        size = self._settings.no_repeat_ngram_size
        if tokens.shape[1] < size:
            return
        for text, row in zip(tokens, scores, strict=True):
            windows = np.lib.stride_tricks.sliding_window_view(text, size)
            banned = windows[(windows[:, :-1] == text[len(text) + 1 - size :]).all(1), -1]
            row[banned[(banned >= 0) & (banned < len(row))]] = -math.inf

    def _ban_words(self, tokens: Texts, scores: Scores) -> None:
        for *start, last in self._settings.bad_words_ids:
            if max((*start, last)) >= scores.shape[1]:
                raise ArgumentError(f"bad_words_ids has a token beyond the model's {scores.shape[1]}")
            if len(start) <= tokens.shape[1] and (start or last not in self._settings.eos_token_id):
                scores[(tokens[:, tokens.shape[1] - len(start) :] == start).all(1), last] = -math.inf

    def _constrain(self, tokens: Texts, scores: Scores) -> None:
        """Keeps what `prefix_allowed_tokens_fn` allows. Where a prompt has nothing else left, that wins."""
        allowed_after = self._settings.prefix_allowed_tokens_fn
        assert allowed_after is not None
        group = self._settings.rows_per_prompt
        bias = np.full_like(scores, -math.inf)
        for row, text in enumerate(tokens):
            allowed = np.asarray(allowed_after(row // group, torch.from_numpy(text.copy())))
            if not allowed.size:
                raise ArgumentError(f"prefix_allowed_tokens_fn allows no token for prompt {row // group}")
            bias[row, allowed] = 0
        scores += bias
        for first in range(0, len(scores), group):
            rows = slice(first, first + group)
            if scores[rows].max() == -math.inf:
                scores[rows] = bias[rows]

    def _warp(self, tokens: Texts, scores: Scores) -> None:
        settings = self._settings
        fewest = 1 if settings.num_beams == 1 else max(len(settings.eos_token_id), 1) + 1
        scores /= np.float32(settings.temperature)
        for row in scores:
            if 0 < (top_k := settings.top_k and max(settings.top_k, fewest)) < len(row):
                row[row < np.partition(row, -top_k)[-top_k]] = -math.inf
            if settings.top_p < 1 or settings.min_p:
                left = np.flatnonzero(row > -math.inf)
                rising = left[row[left].argsort(kind="stable")]
                weights = np.exp(row[rising] - row.max(), dtype=np.float64)
                is_dropped = (weights.cumsum() <= (1 - settings.top_p) * weights.sum()) | (weights < settings.min_p)
                row[rising[:-fewest][is_dropped[:-fewest]]] = -math.inf


def _stage(processor: Processor) -> _Stage:
    def stage(tokens: Texts, scores: Scores) -> None:
        scores[:] = processor(torch.from_numpy(tokens.copy()), torch.from_numpy(scores.copy())).numpy(force=True)

    return stage


def _banning(banned: Sequence[int], lengths: range) -> _Stage:
    def stage(tokens: Texts, scores: Scores) -> None:
        if tokens.shape[1] in lengths:
            scores[:, [each for each in banned if each < scores.shape[1]]] = -math.inf

    return stage


def _forcing(forced: Sequence[int], length: int) -> _Stage:
    def stage(tokens: Texts, scores: Scores) -> None:
        if tokens.shape[1] == length:
            scores[:] = -math.inf
            scores[:, list(forced)] = 0

    return stage


def _normalise(tokens: Texts, scores: Scores) -> None:
    scores -= scores.max(1, keepdims=True)
    scores -= np.log(np.exp(scores).sum(1, keepdims=True))
