"""Runs a job with the search that its settings ask for."""

from typing import Any

import torch

from fusewright.generation.reads import Search
from fusewright.generation.search.beams.search import search_beams
from fusewright.generation.search.job import Job
from fusewright.generation.search.plain import decode
from fusewright.generation.search.results import Generated


def run(job: Job, streamer: Any, generator: torch.Generator | None) -> Search[Generated]:
    return search_beams(job, generator) if job.settings.num_beams > 1 else decode(job, streamer, generator)
