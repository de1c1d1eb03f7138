"""The rounds of beam search, and its result."""

from collections.abc import Sequence

import numpy as np
import torch

from fusewright.generation.reads import Continuation, Search
from fusewright.generation.search.beams.group import Group
from fusewright.generation.search.beams.ranking import JointRanking, Ranking, Texts
from fusewright.generation.search.criteria import Criteria
from fusewright.generation.search.job import Job
from fusewright.generation.search.results import Generated, Record


def search_beams(job: Job, generator: torch.Generator | None) -> Search[Generated]:
    record = Record(job.settings)
    criteria = Criteria(job, record)
    groups = [Group(job, number) for number in range(len(job.prompts.tokens))]
    is_joint = record.is_kept or job.settings.do_sample or job.callbacks.run_with(job.settings)
    texts = Texts(job) if is_joint or job.sampler.changes_scores else None
    live = groups
    logits = yield job.prompts.reads()
    words = logits[0].shape[1]
    ranking = JointRanking(job, words, groups, record, generator) if is_joint else Ranking(job, words)
    for length in range(job.prompt_length + 1, job.longest + 1):
        ranked = ranking.rank(live, logits, texts)
        latest = [each.token for candidates in ranked.values() for each in candidates]
        stops = criteria.stops(latest, length, texts.of_candidates(ranked) if texts and criteria.read_texts else None)
        for at, (group, candidates) in enumerate(ranked.items()):
            count = len(candidates)
            group.advance(candidates, stops[at * count : (at + 1) * count], length - job.prompt_length)
        if all(group.is_done for group in live):
            break
        if texts:
            texts.follow(list(ranked))
        live = [group for group in live if record.is_kept or not group.is_done]
        logits = yield _next_round(live, job.vocabulary)
    return _result(job, groups, record)


def _next_round(live: Sequence[Group], vocabulary: int) -> list[Continuation]:
    """Continues the parent of each beam, and tells each group where its beams are in the round."""
    reads: list[Continuation] = []
    for group in live:
        first = len(reads)
        reads += [Continuation(group.places[each.origin], (each.token % vocabulary,)) for each in group.beams]
        group.places = list(range(first, len(reads)))
    return reads


def _result(job: Job, groups: Sequence[Group], record: Record) -> Generated:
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
