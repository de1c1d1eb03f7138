"""Chooses the algorithm for a plan."""

from collections.abc import Sequence

from fusewright.distributed import gather, ring
from fusewright.distributed.machine import Machine, T
from fusewright.distributed.plan import Plan


def run_exchange(machine: Machine[T], plan: Plan, query: T, key: T, value: T, saved: Sequence[T]) -> list[T]:
    """The result and its log-sum-exp; or, given the result's gradient and those two, the three gradients."""
    if plan.ranks == 1:
        if saved:
            return machine.attend_backward(query, key, value, saved, plan.is_causal)
        return machine.attend(query, key, value, plan.is_causal)
    exchange = ring if plan.exchange == "ring" else gather
    results: list[T] = (exchange.backward if saved else exchange.forward)(machine, plan, query, key, value, *saved)
    return results
