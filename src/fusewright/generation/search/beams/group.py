"""The beams and the hypotheses of one prompt."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusewright.generation.search.job import Job

# The score of a beam that only fills a place. It still ranks above a forbidden token.
_FILLER = np.float32(-1e9)


class Beam(NamedTuple):
    """A text, as its last token and the beam that it went on from. The prompt is a beam with no parent."""

    score: np.float32
    token: int = 0
    origin: int = 0  # its parent's place among the prompt's beams
    parent: "Beam | None" = None

    def path(self) -> list["Beam"]:
        """The beam of each new token, in order."""
        path = []
        beam = self
        while beam.parent is not None:
            path.append(beam)
            beam = beam.parent
        return path[::-1]


class Group:
    """The search that goes on from one prompt."""

    def __init__(self, job: Job, number: int) -> None:
        width = job.settings.num_beams
        self.number = number
        self.rows = range(number * width, (number + 1) * width)  # of the scores and the logits of the whole job
        self.places = [number] * width  # of each beam in the latest round
        self.beams = [Beam(np.float32(0)), *[Beam(_FILLER)] * (width - 1)]
        self.hypotheses = [Beam(_FILLER)] * width  # the best first
        self.is_done = False
        self._job = job

    def advance(self, candidates: Sequence[Beam], stops: Sequence[bool], new_tokens: int) -> None:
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


def _best(beams: Sequence[Beam], count: int) -> list[Beam]:
    return sorted(beams, key=lambda each: -each.score)[:count]
