"""A seeded part of what `python -m random_programs` runs."""

from collections import Counter

import pytest
from long_runs import PASSED, Journal

from random_programs import compare, run
from random_programs.generate import Program
from random_programs.kinds import ARCHIVE, BACKEND, FAMILY, FREEZE, GRADIENTS, PROGRAM, RECOMPILED, Kind, kind_of


@pytest.mark.parametrize("seed", [*range(48), *range(6 * FAMILY - 1, 22 * FAMILY, FAMILY)])
def test_random_program_matches_eager(seed):
    compare.check(Program(seed))


@pytest.mark.parametrize(
    ("kind", "count", "remarks"),
    [
        (Kind(BACKEND, non_finite=True), 16, [compare.NON_FINITE]),
        (Kind(GRADIENTS), 8, [compare.DIFFERENTIATED]),
        (Kind(FREEZE), 8, [compare.WEIGHTS]),
        (Kind(PROGRAM), 8, [compare.WEIGHTS]),
        (Kind(RECOMPILED), 4, []),
        (Kind(ARCHIVE, dynamic=True), 4, [compare.ANSWERED, compare.REFUSED]),
    ],
    ids=lambda each: str(each) if isinstance(each, Kind) else "",
)
def test_route(kind, count, remarks, monkeypatch):
    monkeypatch.setattr(run, "kind_of", lambda seed: kind)
    journal, seeds = Journal(), range(176, 176 + count)
    run.check_seeds(seeds, journal)
    passes = journal.with_status(PASSED)
    assert len(passes) == count, run.summary(seeds, journal)
    assert {*remarks} <= {remark for each in passes.values() for remark in each}


def test_a_long_run_meets_every_kind():
    counts = Counter(map(kind_of, range(50_000)))
    assert len({(kind.route, kind.dynamic) for kind in counts}) == 12
    assert sum(count for kind, count in counts.items() if kind.dynamic) > 1000
