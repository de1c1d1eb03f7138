"""Chooses the tokens of one answer: OpenAI's biases and penalties, a grammar, and then the Generator's own sampler."""

import math

import numpy as np
import torch

from fusewright.generation.reads import Logits
from fusewright.generation.search.job import Job
from fusewright.hub.text.grammars import Constraint
from fusewright.hub.text.requests import Sampling


class Chooser:
    """`constraint` may be set at any token."""

    def __init__(self, job: Job, sampling: Sampling, generator: torch.Generator | None) -> None:
        self.constraint: Constraint | None = None
        self._sampler = job.sampler
        self._words = job.vocabulary
        self._sampling = sampling
        self._generator = generator
        self._takes_likeliest = not (job.sampler.changes_scores or job.settings.do_sample)
        self._text = np.empty((1, job.longest), np.int64)
        self._length = job.prompt_length
        self._text[:, : self._length] = job.prompts.tokens
        self._penalises = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._seen: set[int] = set()
        self._bias: Logits | None = None
        if self._penalises or sampling.logit_bias:
            self._bias = np.zeros(job.vocabulary, np.float32)
            self._bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())

    def choose(self, logits: Logits) -> int:
        logits = logits[: self._words]  # a model may have more logits than tokens that it can read, or fewer
        if self._bias is not None:
            logits = logits + self._bias[: len(logits)]
        if self.constraint is not None:
            logits = np.where(self.constraint.allowed()[: len(logits)], logits, np.float32(-math.inf))
        if self._takes_likeliest:
            token = int(logits.argmax())
        else:
            scores = self._sampler.scores(self._text[:, : self._length], logits[None])
            (token,) = self._sampler.choose(scores, self._generator)
            self._text[0, self._length] = token
            self._length += 1
        if self._penalises:
            self._penalise(token)
        return token

    def _penalise(self, token: int) -> None:
        """Only the answer's own tokens count, and not the prompt's."""
        assert self._bias is not None
        self._bias[token] -= self._sampling.frequency_penalty
        if token not in self._seen:
            self._seen.add(token)
            self._bias[token] -= self._sampling.presence_penalty
