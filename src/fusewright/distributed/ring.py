"""Attention with keys and values passed round a ring. Each block travels while the one before it is computed."""

from collections.abc import Sequence

from fusewright.distributed.machine import POSITION, Machine, T
from fusewright.distributed.plan import Part, Plan, Run
from fusewright.ir.algebra.arith import floor_div


def part_of(machine: Machine[T], part: Part, *tensors: T) -> list[T]:
    if part is Part.ALL:
        return [*tensors]
    half = floor_div(machine.sizes(tensors[0])[POSITION], 2)
    return [machine.narrow(x, POSITION, half if part is Part.TAIL else 0, half) for x in tensors]


def add_all(machine: Machine[T], targets: Sequence[T], sources: Sequence[T]) -> None:
    for target, source in zip(targets, sources, strict=True):
        machine.add(target, source)


def _carried(machine: Machine[T], run: Run, old: list[T], new: list[T]) -> list[T]:
    """Hands what has arrived to the next step. Within a loop, that takes a copy."""
    if run.steps == 1:
        return new
    for target, source in zip(old, new, strict=True):
        machine.assign(target, source)
    return old


def forward(machine: Machine[T], plan: Plan, query: T, key: T, value: T) -> list[T]:
    """This rank's shard of the result, and its log-sum-exp."""
    arrival = machine.start("rotate", [key, value])
    total = machine.attend(query, key, value, plan.is_causal)
    held = arrival()
    for run in plan.runs:
        for _ in machine.repeat(run.steps):
            if run.passes_on:
                arrival = machine.start("rotate", held)
            if run.pairing is not None:
                queries, *totals = part_of(machine, run.pairing.queries, query, *total)
                keys, values = part_of(machine, run.pairing.keys, *held)
                machine.merge(totals, machine.attend(queries, keys, values, False))
            if run.passes_on:
                held = _carried(machine, run, held, arrival())
    return total


def backward(machine: Machine[T], plan: Plan, query: T, key: T, value: T, *saved: T) -> list[T]:
    """The gradients of the query, key and value.

    The sums of a block's gradients follow it one step behind, and a last step brings them home.
    """
    arrival = machine.start("rotate", [key, value])
    grad_query, *sums = machine.attend_backward(query, key, value, saved, plan.is_causal)
    held = arrival()
    for run in plan.runs:
        for _ in machine.repeat(run.steps):
            sums_arrival = machine.start("rotate", sums)
            if run.passes_on:
                arrival = machine.start("rotate", held)
            if run.pairing is not None:
                queries, grad_queries, *rows = part_of(machine, run.pairing.queries, query, grad_query, *saved)
                keys, values = part_of(machine, run.pairing.keys, *held)
                term, *terms = machine.attend_backward(queries, keys, values, rows, False)
                machine.add(grad_queries, term)
            received = sums_arrival()
            if run.pairing is not None:
                add_all(machine, part_of(machine, run.pairing.keys, *received), terms)
            sums = _carried(machine, run, sums, received)
            if run.passes_on:
                held = _carried(machine, run, held, arrival())
    return [grad_query, *machine.start("rotate", sums)()]
