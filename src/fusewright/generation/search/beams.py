"""Beam search and beam sampling, with the results of transformers.

At each step a prompt's beams, each with each next token, are ranked by their sums of log-probabilities. Of the best few
*candidates*, one that stops and is among the first `num_beams` is a finished *hypothesis*, and the best of the others
are the next beams. Scores are float32 and are rounded where transformers rounds them, so that the ranks are the same.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fusewright.generation.reads import Continuation, Logits, Search
from fusewright.generation.search.criteria import Criteria
from fusewright.generation.search.inputs import Tokens
from fusewright.generation.search.job import Job
from fusewright.generation.search.results import Generated, Record

# The score of a beam that only fills a place. It still ranks above a forbidden token.
_FILLER = np.float32(-1e9)


class _Beam(NamedTuple):
    """A text, as its last token and the beam that it went on from. The prompt is a beam with no parent."""

    score: np.float32
    token: int = 0
    origin: int = 0  # its parent's place among the prompt's beams
    parent: "_Beam | None" = None

    def path(self) -> list["_Beam"]:
        """The beam of each new token, in order."""
        path = []
        beam = self
        while beam.parent is not None:
            path.append(beam)
            beam = beam.parent
        return path[::-1]


class _Group:
    """The search that goes on from one prompt."""

    def __init__(self, job: Job, number: int) -> None:
        width = job.settings.num_beams
        self.rows = range(number * width, (number + 1) * width)  # of the scores and the logits of the whole job
        self.texts = [number] * width  # each beam's place in the latest round
        self.beams = [_Beam(np.float32(0)), *[_Beam(_FILLER)] * (width - 1)]
        self.hypotheses = [_Beam(_FILLER)] * width  # the best first
        self.is_done = False
        self._job = job

    def advance(self, candidates: Sequence[_Beam], stops: Sequence[bool], new_tokens: int) -> None:
        """Takes the next beams and hypotheses from the candidates, which come best first."""
        width = len(self.beams)
        self.beams = list(candidates[:width])
        if True in stops:
            pairs = list(zip(candidates, stops, strict=True))
            self.beams = _best(
                [each._replace(score=each.score + _FILLER) if stop else each for each, stop in pairs], width
            )
            if not self.is_done:
                finished = [each for each, stop in pairs[:width] if stop]
                scored = [each._replace(score=self._penalised(each.score, new_tokens)) for each in finished]
                self.hypotheses = _best(self.hypotheses + scored, width)
        self.is_done = self.is_done or all(stops) or not self._may_improve(new_tokens)

    def _may_improve(self, new_tokens: int) -> bool:
        settings = self._job.settings
        worst = self.hypotheses[-1]
        if settings.early_stopping is True and worst.parent is not None:
            return False
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            new_tokens = settings.asked_length(self._job.prompt_length, self._job.facts["max_length"])
            new_tokens = max(new_tokens - self._job.prompt_length, 1)
        return bool(self._penalised(self.beams[0].score, new_tokens) > worst.score)

    def _penalised(self, score: np.float32, new_tokens: int) -> np.float32:
        return score / np.float32(new_tokens**self._job.settings.length_penalty)


def search_beams(job: Job, generator: torch.Generator | None) -> Search[Generated]:
    record = Record(job.settings)
    criteria = Criteria(job, record)
    groups = [_Group(job, number) for number in range(len(job.prompts.tokens))]
    is_bare = not (job.sampler.changes_scores or record.is_kept or criteria.read_texts)
    ranking = _Ranking(job) if is_bare else _ProcessedRanking(job, groups, record, generator)
    live = groups
    logits = yield job.prompts.reads()
    for length in range(job.prompt_length + 1, job.longest + 1):
        ranked = ranking.candidates(live, logits)
        latest = [each.token for candidates in ranked.values() for each in candidates]
        stops = criteria.stops(latest, length, ranking.texts_of(ranked) if criteria.read_texts else None)
        for at, (group, candidates) in enumerate(ranked.items()):
            count = len(candidates)
            group.advance(candidates, stops[at * count : (at + 1) * count], length - job.prompt_length)
        if all(group.is_done for group in live):
            break
        ranking.follow()
        live = [group for group in live if record.is_kept or not group.is_done]
        reads: list[Continuation] = []
        for group in live:
            first = len(reads)
            reads += [Continuation(group.texts[each.origin], (each.token % job.vocabulary,)) for each in group.beams]
            group.texts = list(range(first, len(reads)))
        logits = yield reads
    return _result(job, groups, record)


class _Ranking:
    """Finds the candidates of each group from its logits alone, while those are in the CPU's cache."""

    def __init__(self, job: Job) -> None:
        self._job = job
        # Enough that `num_beams` go on, even if each beam's best tokens are all the end tokens.
        self._count = job.settings.num_beams * (1 + max(len(job.settings.eos_token_id), 1))
        self._space: Logits | None = None

    def candidates(self, live: Sequence[_Group], logits: Sequence[Logits]) -> dict[_Group, list[_Beam]]:
        if self._space is None:
            self._space = np.empty((self._job.settings.num_beams, logits[0].shape[1]), np.float32)
        ranked = {}
        for group in live:
            _log_softmax([logits[text][0] for text in group.texts], self._space)
            ranked[group] = _likeliest(group.beams, self._space, self._count)
        return ranked

    def texts_of(self, ranked: dict[_Group, list[_Beam]]) -> Tokens | None:
        """The whole text of each candidate, if this ranking keeps texts."""
        return None

    def follow(self) -> None:
        """Takes note of the groups' new beams."""


class _ProcessedRanking(_Ranking):
    """Ranks all groups at once, as processors, criteria and random draws expect. One that has left keeps its logits."""

    def __init__(self, job: Job, groups: Sequence[_Group], record: Record, generator: torch.Generator | None) -> None:
        super().__init__(job)
        self._groups = groups
        self._record = record
        self._generator = generator
        self._length = job.prompt_length
        self._tokens = np.empty((groups[-1].rows.stop, job.longest), np.int64)
        self._tokens[:, : self._length] = job.prompts.tokens.repeat(job.settings.num_beams, 0)

    def candidates(self, live: Sequence[_Group], logits: Sequence[Logits]) -> dict[_Group, list[_Beam]]:
        if self._space is None:
            self._space = np.empty((len(self._tokens), logits[0].shape[1]), np.float32)
        rows = []
        for group in live:
            rows += [logits[text][0] for text in group.texts]
            _log_softmax(rows[-len(group.rows) :], self._space[group.rows.start : group.rows.stop])
        scores = self._job.sampler.scores(self._tokens[:, : self._length], self._space)
        if self._record.is_kept:
            self._record.add(scores.clone(), np.stack(rows))
        by_group = scores.numpy().reshape(len(self._groups), -1, scores.shape[1])
        if self._job.settings.do_sample:
            return self._drawn(by_group)
        return {group: _likeliest(group.beams, by_group[at], self._count) for at, group in enumerate(self._groups)}

    def texts_of(self, ranked: dict[_Group, list[_Beam]]) -> Tokens:
        pairs = [(group.rows[each.origin], each.token) for group, candidates in ranked.items() for each in candidates]
        rows, tokens = np.array(pairs).T
        return np.hstack([self._tokens[rows, : self._length], tokens[:, None]])

    def follow(self) -> None:
        rows = [group.rows[each.origin] for group in self._groups for each in group.beams]
        new = slice(self._job.prompt_length, self._length)
        self._tokens[:, new] = self._tokens[rows, new]
        self._tokens[:, self._length] = [each.token for group in self._groups for each in group.beams]
        self._length += 1

    def _drawn(self, scores: Logits) -> dict[_Group, list[_Beam]]:
        words = scores.shape[2]
        scores += np.array([[[each.score] for each in group.beams] for group in self._groups])
        totals = torch.from_numpy(scores).flatten(1)
        drawn = torch.multinomial(totals.softmax(-1), self._count, generator=self._generator)
        falling, order = totals.gather(1, drawn).sort(descending=True)
        ranked = {}
        for group, sums, places in zip(self._groups, falling.numpy(), drawn.gather(1, order).tolist(), strict=True):
            pairs = zip(sums, places, strict=True)
            ranked[group] = [_Beam(total, at % words, at // words, group.beams[at // words]) for total, at in pairs]
        return ranked


def _log_softmax(rows: Sequence[Logits], out: Logits) -> None:
    """Goes row by row, since torch would wake its threads for several, and they would slow the next step."""
    for row, result in zip(rows, out, strict=True):
        result[:] = row  # torch takes no array that is read-only
        tensor = torch.from_numpy(result)
        torch.log_softmax(tensor, 0, out=tensor)


def _likeliest(beams: Sequence[_Beam], scores: Logits, count: int) -> list[_Beam]:
    """The best `count` continuations of the beams, best first. Overwrites the `scores`.

    It merges the beams' best tokens, and finds each only when it is needed: an argmax is 20 times as fast as a top-k.
    """

    def best_left(origin: int) -> tuple[np.float32, int, int]:
        row = scores[origin]
        token = int(row.argmax())
        loss = -(beams[origin].score + row[token])
        row[token] = -math.inf
        return loss, origin, token

    heap = sorted(map(best_left, range(len(beams))))
    candidates = []
    while True:
        loss, origin, token = heap[0]
        candidates.append(_Beam(-loss, token, origin, beams[origin]))
        if len(candidates) == count:
            return candidates
        heapq.heapreplace(heap, best_left(origin))


def _best(beams: Sequence[_Beam], count: int) -> list[_Beam]:
    return sorted(beams, key=lambda each: -each.score)[:count]


def _result(job: Job, groups: Sequence[_Group], record: Record) -> Generated:
    settings = job.settings
    returned = [(group, each) for group in groups for each in group.hypotheses[: settings.num_return_sequences]]
    paths = [hypothesis.path() for _, hypothesis in returned]
    shape = len(paths), max(map(len, paths))
    # transformers takes a padding token of 0 for none.
    padding = (settings.pad_token_id or settings.eos_token_id[0]) if settings.eos_token_id else -1
    tokens = np.full(shape, padding, np.int64)
    origins = np.full(shape, -1, np.int32)
    for row, ((group, _), path) in enumerate(zip(returned, paths, strict=True)):
        tokens[row, : len(path)] = [each.token for each in path]
        origins[row, : len(path)] = [group.rows[each.origin] for each in path]
    sequences = np.hstack([job.prompts.tokens.repeat(settings.num_return_sequences, 0), tokens])
    sums = torch.from_numpy(np.array([each.score for _, each in returned])) if settings.output_scores else None
    return Generated(torch.from_numpy(sequences), record.scores, record.logits, sums, torch.from_numpy(origins))
