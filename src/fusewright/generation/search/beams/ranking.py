"""Finds the candidates of each prompt's beams."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from fusewright.generation.reads import Logits
from fusewright.generation.search.beams.group import Beam, Group
from fusewright.generation.search.beams.shortlist import Shortlist
from fusewright.generation.search.inputs import Tokens
from fusewright.generation.search.job import Job
from fusewright.generation.search.results import Record

Ranked = dict[Group, list[Beam]]


class Texts:
    """The whole text of each beam of a job, for processors and criteria to read."""

    def __init__(self, job: Job) -> None:
        self._prompt = job.prompt_length
        self._length = job.prompt_length
        self._tokens = np.empty((len(job.prompts.tokens) * job.settings.num_beams, job.longest), np.int64)
        self._tokens[:, : self._length] = job.prompts.tokens.repeat(job.settings.num_beams, 0)

    @property
    def of_beams(self) -> Tokens:
        return self._tokens[:, : self._length]

    def of_candidates(self, ranked: Ranked) -> Tokens:
        pairs = [(group.rows[each.origin], each.token) for group, candidates in ranked.items() for each in candidates]
        rows, tokens = np.array(pairs).T
        return np.hstack([self.of_beams[rows], tokens[:, None]])

    def follow(self, groups: Sequence[Group]) -> None:
        """Takes in the new beams of these groups."""
        rows = [row for group in groups for row in group.rows]
        parents = [group.rows[each.origin] for group in groups for each in group.beams]
        new = slice(self._prompt, self._length)
        self._tokens[rows, new] = self._tokens[parents, new]
        self._tokens[rows, self._length] = [each.token for group in groups for each in group.beams]
        self._length += 1


class Ranking:
    """Ranks the live groups one after another, each while its logits are in the CPU's cache."""

    def __init__(self, job: Job, words: int) -> None:
        self._shortlist = Shortlist(_candidate_count(job, words), words)
        self._log_probabilities = np.empty((job.settings.num_beams, words), np.float32)
        self._samplers = None
        if job.sampler.changes_scores:
            self._samplers = [job.sampler_for(mask[None]) for mask in job.prompts.mask]

    def rank(self, live: Sequence[Group], logits: Sequence[Logits], texts: Texts | None) -> Ranked:
        """`texts` is needed if there are processors."""
        ranked = {}
        for group in live:
            rows = [logits[place][0] for place in group.places]
            if self._samplers and texts:
                for row, out in zip(rows, self._log_probabilities, strict=True):
                    self._shortlist.log_softmax(row, out)
                tokens = texts.of_beams[group.rows.start : group.rows.stop]
                rows = list(self._samplers[group.number].scores(tokens, self._log_probabilities).numpy())
            ranked[group] = _likeliest(self._shortlist, group, rows, are_logits=not self._samplers)
        return ranked


class JointRanking:
    """Ranks all groups at once, as the caller's code, a record of scores and random draws expect.

    A group that has left the rounds goes on with its last logits.
    """

    def __init__(
        self, job: Job, words: int, groups: Sequence[Group], record: Record, generator: torch.Generator | None
    ) -> None:
        self._job = job
        self._groups = groups
        self._record = record
        self._generator = generator
        self._count = _candidate_count(job, words)
        self._shortlist = Shortlist(self._count, words)
        self._log_probabilities = np.empty((groups[-1].rows.stop, words), np.float32)

    def rank(self, live: Sequence[Group], logits: Sequence[Logits], texts: Texts | None) -> Ranked:
        assert texts is not None
        rows = {row: logits[place][0] for group in live for row, place in zip(group.rows, group.places, strict=True)}
        for row, each in rows.items():
            self._shortlist.log_softmax(each, self._log_probabilities[row])
        scores = self._job.sampler.scores(texts.of_beams, self._log_probabilities)
        if self._record.is_kept:
            self._record.add(scores, np.stack(list(rows.values())))
        by_group = scores.numpy().reshape(len(self._groups), -1, scores.shape[1])
        if self._job.settings.do_sample:
            return self._drawn(by_group)
        pairs = zip(self._groups, by_group, strict=True)
        return {group: _likeliest(self._shortlist, group, list(own), are_logits=False) for group, own in pairs}

    def _drawn(self, scores: Logits) -> Ranked:
        so_far = np.array([[[each.score] for each in group.beams] for group in self._groups])
        sums = torch.from_numpy(scores + so_far).flatten(1)
        drawn = torch.multinomial(sums.softmax(-1), self._count, generator=self._generator)
        falling, order = sums.gather(1, drawn).sort(descending=True)
        entries = zip(self._groups, falling.numpy(), drawn.gather(1, order).tolist(), strict=True)
        return {group: _candidates(group, own, places, scores.shape[2]) for group, own, places in entries}


def _candidate_count(job: Job, words: int) -> int:
    """Enough that `num_beams` go on, even if each beam's best tokens are all the end tokens."""
    return job.settings.num_beams * min(1 + max(len(job.settings.eos_token_id), 1), words)


def _likeliest(shortlist: Shortlist, group: Group, rows: Sequence[Logits], are_logits: bool) -> list[Beam]:
    for origin, beam in enumerate(group.beams):
        shortlist.offer(origin, beam.score, rows[origin], are_logits)
    return _candidates(group, *shortlist.take(), len(rows[0]))


def _candidates(group: Group, sums: Iterable[np.float32], places: Sequence[int], words: int) -> list[Beam]:
    pairs = zip(sums, places, strict=True)
    return [Beam(total, place % words, place // words, group.beams[place // words]) for total, place in pairs]
