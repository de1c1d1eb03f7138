"""Decides which texts stop, as transformers does: by the settings, and by the caller's stopping criteria."""

import math
import time
from collections.abc import Sequence

import numpy as np
import torch

from fusewright.generation.search.inputs import Tokens
from fusewright.generation.search.job import Job
from fusewright.generation.search.results import Record


class Criteria:
    """All that can stop a text of one job. `max_time` counts from when this is made."""

    def __init__(self, job: Job, record: Record) -> None:
        callbacks = job.callbacks
        settings = job.settings
        self._record = record
        self._given = callbacks.criteria
        self._longest = job.longest
        self._ends = frozenset(() if callbacks.has_criterion("EosTokenCriteria") else settings.eos_token_id)
        self._strings = None if callbacks.has_criterion("StopStringCriteria") else callbacks.stop_strings
        seconds = math.inf if callbacks.has_criterion("MaxTimeCriteria") else settings.max_time
        self._deadline = time.monotonic() + seconds
        self.read_texts = bool(self._given) or self._strings is not None

    def stops(self, latest: Sequence[int], length: int, texts: Tokens | None) -> list[bool]:
        """Whether each text stops, now that it has `length` tokens. Only `read_texts` needs the `texts`."""
        is_last = length >= self._longest or time.monotonic() > self._deadline
        stops = [is_last or each in self._ends for each in latest]
        if texts is None:
            return stops
        if strings := self._strings:
            endings = texts[:, max(length - strings.reach, 0) : length].tolist()
            stops = [stop or strings.is_met(each) for stop, each in zip(stops, endings, strict=True)]
        for criterion in self._given:
            # It gets a copy, which it may keep or change.
            answers = criterion(torch.from_numpy(texts[:, :length].copy()), self._record.scores)
            stops = (stops | np.asarray(answers, bool)).tolist()
        return stops
