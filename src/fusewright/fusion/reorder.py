"""Brings together the loops over each parameter in an optimizer's step, so that they become one pass.

A `_foreach` step does one op for all parameters before the next, and every graph writes its inputs only at its end.
"""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fusewright.ir.algebra import arith
from fusewright.ir.buffer import Buffer
from fusewright.ir.program import Definition, LoopProgram, Value, is_pointwise


def gather_updates(program: LoopProgram) -> LoopProgram:
    """Reorders the pointwise definitions that end a program, if several of them are updates."""
    start = len(program.steps)
    while start and is_pointwise(program.steps[start - 1]):
        start -= 1
    tail = [step for step in program.steps[start:] if isinstance(step, Definition)]
    if sum(step.is_update for step in tail) < 2:
        return program
    return replace(program, steps=(*program.steps[:start], *_sorted(tail, _clusters(tail))))


def _clusters(steps: Sequence[Definition]) -> list[int]:
    """For each step, the first of those linked to it by buffers that they all run over. Scalars come before all."""
    leaders = list(range(len(steps)))

    def leader(number: int) -> int:
        while leaders[number] != number:
            number = leaders[number]
        return number

    first_user: dict[Value, int] = {}
    for number, step in enumerate(steps):
        for value in (*step.reads, step.buffer):
            if isinstance(value, Buffer) and value.numel == arith.points(step.axes):
                first, second = sorted(map(leader, (number, first_user.setdefault(value, number))))
                leaders[second] = first
    return [leader(number) if step.axes else -1 for number, step in enumerate(steps)]


def _sorted(steps: Sequence[Definition], ranks: Sequence[int]) -> list[Definition]:
    """In order of rank, as far as what they read and overwrite allows."""
    writer: dict[Value, int] = {}
    readers: dict[Value, list[int]] = defaultdict(list)
    followers: list[list[int]] = [[] for _ in steps]
    waits = []
    for number, step in enumerate(steps):
        needs = {writer[value] for value in (*step.reads, step.buffer) if value in writer} | {*readers[step.buffer]}
        waits.append(len(needs))
        for other in needs:
            followers[other].append(number)
        for value in step.reads:
            readers[value].append(number)
        writer[step.buffer] = number
    ready = sorted((ranks[number], number) for number, count in enumerate(waits) if not count)
    order = []
    while ready:
        _, number = heapq.heappop(ready)
        order.append(steps[number])
        for follower in followers[number]:
            waits[follower] -= 1
            if not waits[follower]:
                heapq.heappush(ready, (ranks[follower], follower))
    return order
