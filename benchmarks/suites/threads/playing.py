"""Plays timed shares on the lanes of a team, with the waits of `host/emit/team.py`."""

from collections import defaultdict
from typing import NamedTuple

from fusewright.host.emit.member import PLENTY_OF_SHARES
from fusewright.host.emit.reading_ahead import STEPS_AHEAD, most_bytes_ahead
from fusewright.llvm.target import host_target

# A core keeps several misses in flight, so each lane that it watches beyond the first adds this part of a hand-over.
FURTHER_LANE = 1 / 8
# A thread that is still reading ahead sees the end of its wait so many seconds late.
LOADS_IN_FLIGHT = 1.5e-7
_TICK = 1e-9


class Play(NamedTuple):
    """In seconds."""

    elapsed: float
    serial: float  # in which only launches of one share ran, whatever other threads read ahead meanwhile
    waiting: float  # in which no share ran
    busy: float  # of all lanes together, in shares or reading ahead


def _covered(*groups):
    """How long at least one of the periods in these groups lasts."""
    total = reached = 0
    for start, stop in sorted(period for group in groups for period in group):
        total += max(stop - max(start, reached), 0)
        reached = max(reached, stop)
    return total


def _shares_by_lane(step, threads):
    first = step.lane if step.most_shares < threads * PLENTY_OF_SHARES else 0
    return {(first + share) % threads: share for share in range(len(step.seconds))}


class _Team:
    def __init__(self, region, overheads, reads_ahead):
        self._steps = region.steps
        self._overheads = overheads if region.threads > 1 else overheads._replace(share=0, region=0)
        self._steps_ahead = STEPS_AHEAD * reads_ahead
        self._shares = [_shares_by_lane(step, region.threads) for step in region.steps]
        self._free = [0.0] * region.threads
        self._read = defaultdict(float)  # by step and lane, the part of its `bytes_ahead` that has been read

    def _read_ahead(self, number, lane, seconds):
        """Has a lane that waits at a step read weights for at most so long. Gives how long it did."""
        left = seconds
        room = most_bytes_ahead(host_target())
        for following in range(number, min(number + self._steps_ahead, len(self._steps))):
            step = self._steps[following]
            share = self._shares[following].get(lane)
            if share is None or not step.bytes_ahead[share]:
                continue
            before = self._read[following, lane]
            whole = max(step.seconds_ahead[share], _TICK)
            now = max(min(1, before + left / whole, room / step.bytes_ahead[share]), before)
            self._read[following, lane] = now
            left -= (now - before) * whole
            room -= now * step.bytes_ahead[share]
        return seconds - left

    def _duration(self, number, lane):
        step = self._steps[number]
        share = self._shares[number][lane]
        read = self._read[number, lane]
        return self._overheads.share + (1 - read) * step.seconds[share] + read * step.seconds_after[share]

    def play(self):
        hand_over = self._overheads.hand_over
        ends = []  # for each step, when each of its lanes finished
        shared, unshared = [], []
        reading = 0
        for number, step in enumerate(self._steps):
            awaited = sorted(each for earlier in step.awaited for each in ends[earlier].items())
            ends.append({})
            for lane in self._shares[number]:
                start = free = self._free[lane]
                if others := {other: end for other, end in awaited if other != lane}:
                    wait = hand_over * (1 + (len(others) - 1) * FURTHER_LANE)
                    start = max(free, *others.values()) + wait
                    # Half of a hand-over passes before the news arrives, and half in fetching the results.
                    idle = start - wait / 2 - free
                    spent = self._read_ahead(number, lane, idle)
                    reading += spent
                    start += LOADS_IN_FLIGHT * (spent > idle - _TICK)
                self._free[lane] = ends[-1][lane] = start + self._duration(number, lane)
                (shared if len(step.seconds) > 1 else unshared).append((start, self._free[lane]))
        elapsed = max(self._free) + self._overheads.region
        return Play(
            elapsed=elapsed,
            serial=_covered(unshared, shared) - _covered(shared),
            waiting=elapsed - _covered(unshared, shared),
            busy=reading + sum(stop - start for start, stop in shared + unshared),
        )


def play(regions, overheads, *, reads_ahead=True):
    plays = (_Team(each, overheads, reads_ahead).play() for each in regions)
    return Play(*map(sum, zip(*plays, strict=True)))
