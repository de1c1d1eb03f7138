"""Plays timed shares on the lanes of a team, with the waits of `host/emit/team.py`."""

from typing import NamedTuple

# A core keeps several misses in flight, so each lane that it watches beyond the first adds this part of a hand-over.
FURTHER_LANE = 1 / 8


class Play(NamedTuple):
    """In seconds."""

    elapsed: float
    serial: float  # in which only launches of one share ran
    waiting: float  # in which nothing ran


def _covered(spans):
    """How long at least one of these spans lasts."""
    total = reached = 0
    for start, stop in sorted(spans):
        total += max(stop - max(start, reached), 0)
        reached = max(reached, stop)
    return total


def _play_region(region, overheads):
    free = [0.0] * region.threads
    ends = []  # for each step, when each of its lanes finished
    spans = {True: [], False: []}  # by whether the launch is shared
    for step in region.steps:
        shares = len(step.seconds)
        first = min(step.lane % region.threads, region.threads - shares)
        awaited = [each for earlier in step.awaited for each in ends[earlier].items()]
        ends.append({})
        for lane, seconds in enumerate(step.seconds, first):
            others = {other: end for other, end in sorted(awaited) if other != lane}
            start = free[lane]
            if others:
                start = max(start, *others.values()) + overheads.hand_over * (1 + (len(others) - 1) * FURTHER_LANE)
            free[lane] = ends[-1][lane] = start + seconds + overheads.share * (region.threads > 1)
            spans[shares > 1].append((start, free[lane]))
    elapsed = max(free) + overheads.region * (region.threads > 1)
    working = _covered(spans[True] + spans[False])
    return Play(elapsed, working - _covered(spans[True]), elapsed - working)


def play(regions, overheads):
    return Play(*map(sum, zip(*(_play_region(each, overheads) for each in regions), strict=True)))
