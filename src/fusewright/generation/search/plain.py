"""Greedy decoding and sampling: each row takes one token after another, and never looks back."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch

from fusewright.generation.reads import Continuation, Logits, Search
from fusewright.generation.search.criteria import Criteria
from fusewright.generation.search.job import Job
from fusewright.generation.search.lookup import LONGEST_DRAFT, Lookup
from fusewright.generation.search.results import Generated, Record


class Rows(Protocol):
    """The texts of a job, which choose their own tokens and say when they end."""

    live: list[int]  # the rows that need logits
    length: int

    def extend(self, logits: Sequence[Logits]) -> list[int]:
        """Adds a token to each row, by the logits of the live ones, and gives those tokens."""


def decode(job: Job, streamer: Any, generator: torch.Generator | None) -> Search[Generated]:
    rows = _Rows(job, streamer, generator)
    yield from extend_rows(job, rows)
    return rows.finish()


def extend_rows(job: Job, rows: Rows) -> Search[None]:
    """Brings logits to the rows until none is live."""
    if len(rows.live) == 1 and job.settings.prompt_lookup_num_tokens != 0:
        yield from _with_drafts(job, rows)
    else:
        yield from _in_step(job, rows)


def _in_step(job: Job, rows: Rows) -> Search[None]:
    """Takes one token for each row in each round. A prompt is read once, and forks into its samples."""
    logits = yield job.prompts.reads()
    texts = {row: row // job.settings.num_return_sequences for row in rows.live}
    while True:
        chosen = rows.extend([logits[text][0] for text in texts.values()])
        if not rows.live:
            return
        # Padding need not be a token.
        logits = yield [Continuation(texts[row], (chosen[row] % job.vocabulary,)) for row in rows.live]
        texts = {row: text for text, row in enumerate(rows.live)}


def _with_drafts(job: Job, rows: Rows) -> Search[None]:
    """Decodes a single row. A draft only brings logits early: the tokens are chosen one by one, as without it."""
    (prompt,) = job.prompts.reads()
    (logits,) = yield [prompt]
    shares_words = prompt.source is not None and job.facts["source"].get("vocabulary") == job.vocabulary
    lookup = Lookup(prompt.tokens, prompt.source.inputs.tolist() if prompt.source and shares_words else ())
    most = job.settings.prompt_lookup_num_tokens or LONGEST_DRAFT
    draft: Sequence[int] = ()
    while True:
        read = len(logits) - 1
        for accepted in range(read + 1):
            (token,) = rows.extend([logits[accepted]])
            if not rows.live:
                return
            token %= job.vocabulary
            lookup.add(token)
            if accepted < read and token != draft[accepted]:
                break
        draft = lookup.draft(min(most, job.longest - 1 - rows.length))
        (logits,) = yield [Continuation(0, (token,), draft, accepted)]


class _Rows:
    """The texts of a job, which all have one length. A row that has ended goes on with padding.

    The `live` rows are those that need logits. Processors and random draws are still given all rows, as they are in
    transformers, and one that has left keeps its last logits.
    """

    def __init__(self, job: Job, streamer: Any, generator: torch.Generator | None) -> None:
        settings = job.settings
        count = len(job.prompts.tokens) * settings.num_return_sequences
        self.live = list(range(count))
        self.length = job.prompt_length
        self._tokens = np.empty((count, job.longest), np.int64)
        self._tokens[:, : self.length] = job.prompts.tokens.repeat(settings.num_return_sequences, 0)
        self._ended: set[int] = set()
        self._logits: Logits | None = None
        self._sampler = job.sampler
        self._generator = generator
        self._streamer = streamer
        self._record = Record(settings)
        self._criteria = Criteria(job, self._record)
        self._takes_likeliest = not (job.sampler.changes_scores or settings.do_sample or self._record.is_kept)
        self._padding = next(iter(settings.eos_token_id), 0) if settings.pad_token_id is None else settings.pad_token_id
        # Without any end token, transformers lets a row that has ended go on writing.
        self._pads = bool(settings.eos_token_id) or any(
            hasattr(each, "eos_token_id") for each in job.callbacks.criteria
        )
        if streamer is not None:
            streamer.put(self._so_far())

    def extend(self, logits: Sequence[Logits]) -> list[int]:
        if self._takes_likeliest:
            chosen = [self._padding] * len(self._tokens)
            for row, each in zip(self.live, logits, strict=True):
                chosen[row] = int(each.argmax())
        else:
            chosen = self._choose(logits)
        if self._pads:
            for row in self._ended:
                chosen[row] = self._padding
        self._tokens[:, self.length] = chosen
        self.length += 1
        stops = self._criteria.stops(chosen, self.length, self._tokens)
        if True in stops:
            self._end([row for row, stop in enumerate(stops) if stop])
        if self._streamer is not None:
            self._streamer.put(torch.from_numpy(np.array(chosen, np.int64)))
        return chosen

    def finish(self) -> Generated:
        if self._streamer is not None:
            self._streamer.end()
        return Generated(self._so_far(), self._record.scores, self._record.logits)

    def _choose(self, logits: Sequence[Logits]) -> list[int]:
        if self._logits is None:
            self._logits = np.empty((len(self._tokens), len(logits[0])), np.float32)
        for row, each in zip(self.live, logits, strict=True):
            self._logits[row] = each
        scores = self._sampler.scores(self._tokens[:, : self.length], self._logits)
        self._record.add(scores, self._logits)
        return self._sampler.choose(scores, self._generator)

    def _end(self, rows: Sequence[int]) -> None:
        self._ended.update(rows)
        if len(self._ended) == len(self._tokens):
            self.live = []
        elif self._pads and not self._record.is_kept:
            self.live = [row for row in self.live if row not in self._ended]

    def _so_far(self) -> torch.Tensor:
        return torch.from_numpy(self._tokens[:, : self.length].copy())
