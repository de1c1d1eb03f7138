"""Chooses the algorithm for a plan."""

from collections.abc import Callable, Sequence
from typing import Any

from fusewright.distributed import gather, ring
from fusewright.distributed.machine import HEAD, Machine, T
from fusewright.distributed.plan import Plan
from fusewright.ir.algebra.index import hint

# Backward has about eleven blocks in transit. The ring goes round for a few heads at a time, to keep them small.
# More passes save more, but the backward kernel then splits each head among threads, which costs time.
_MOST_PASSES = 2


def run_exchange(machine: Machine[T], plan: Plan, query: T, key: T, value: T, saved: Sequence[T]) -> list[T]:
    """Runs a sharded attention, forward or backward, by the algorithm that the plan names.

    Forward gives the result and its log-sum-exp. Backward has the result's gradient and those two in `saved`, and gives
    the three gradients.
    """
    if plan.ranks == 1:
        if saved:
            return machine.attend_backward(query, key, value, saved, plan.is_causal)
        return machine.attend(query, key, value, plan.is_causal)
    exchange = ring if plan.exchange == "ring" else gather
    run: Callable[..., list[T]] = exchange.backward if saved else exchange.forward
    passes = _passes(hint(machine.sizes(key)[HEAD])) if exchange is ring else 1
    if passes == 1:
        return run(machine, plan, query, key, value, *saved)
    results = machine.results()
    for iteration in machine.iterations(passes):
        parts = run(machine, plan, *(_heads(machine, x, iteration, passes) for x in (query, key, value, *saved)))
        for result, part in zip(results, parts, strict=True):
            machine.assign(_heads(machine, result, iteration, passes), part)
    return results


def _passes(heads: int) -> int:
    """How many times the ring goes round, each time with a part of the heads.

    Ranks must agree on it, so it cannot depend on a length, which only some may know when they compile.
    """
    return max(count for count in range(1, _MOST_PASSES + 1) if heads % count == 0)


def _heads(machine: Machine[T], x: T, iteration: Any, passes: int) -> T:
    count = hint(machine.sizes(x)[HEAD]) // passes
    return machine.narrow(x, HEAD, iteration * count, count)
