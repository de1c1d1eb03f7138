"""Attention with all keys and values gathered at once, while the rank's own block is computed.

It takes fewer steps than the ring, but holds the keys and values of the whole sequence while it runs.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fusewright.distributed.machine import POSITION, Machine, T
from fusewright.distributed.plan import Part, Plan
from fusewright.distributed.ring import add_all, part_of
from fusewright.ir.algebra.arith import floor_div

# Positions go outermost, so that the shards of neighbouring ranks join into one tensor.
_TO_WIRE = (2, 0, 1, 3)
_FROM_WIRE = (1, 2, 0, 3)


class _Span(NamedTuple):
    """Queries that see one piece of the shard of each of some ranks."""

    queries: Part
    piece: int
    ranks: range


def _spans(plan: Plan) -> Iterator[_Span]:
    earlier = range(plan.rank)
    later = range(plan.rank + 1, plan.ranks)
    spans = [_Span(Part.ALL, 0, earlier)]
    if plan.is_halved:
        spans += [_Span(Part.TAIL, 0, later), _Span(Part.TAIL, 1, later)]
    elif not plan.is_causal:
        spans.append(_Span(Part.ALL, 0, later))
    return (span for span in spans if span.ranks)


def _pieces(machine: Machine[T], plan: Plan, key: T, value: T) -> list[T]:
    """The keys and then the values of each piece of a shard, as they are sent."""
    parts = (Part.HEAD, Part.TAIL) if plan.is_halved else (Part.ALL,)
    return [machine.permute(x, _TO_WIRE) for part in parts for x in part_of(machine, part, key, value)]


def _seen(machine: Machine[T], plan: Plan, span: _Span, gathered: Sequence[T]) -> list[T]:
    """The keys and values that a span's queries see, as views of what was gathered."""
    each = floor_div(machine.sizes(gathered[0])[0], plan.ranks)
    pair = (machine.permute(x, _FROM_WIRE) for x in gathered[2 * span.piece :][:2])
    return [machine.narrow(x, POSITION, each * span.ranks.start, each * len(span.ranks)) for x in pair]


def forward(machine: Machine[T], plan: Plan, query: T, key: T, value: T) -> list[T]:
    """This rank's shard of the result, and its log-sum-exp."""
    arrival = machine.start("all_gather", _pieces(machine, plan, key, value))
    total = machine.attend(query, key, value, plan.is_causal)
    gathered = arrival()
    for span in _spans(plan):
        queries, *totals = part_of(machine, span.queries, query, *total)
        keys, values = _seen(machine, plan, span, gathered)
        machine.merge(totals, machine.attend(queries, keys, values, False))
    return total


def backward(machine: Machine[T], plan: Plan, query: T, key: T, value: T, *saved: T) -> list[T]:
    """The gradients of the query, key and value. The terms for other ranks' keys go home in one reduce-scatter."""
    arrival = machine.start("all_gather", _pieces(machine, plan, key, value))
    grad_query, grad_key, grad_value = machine.attend_backward(query, key, value, saved, plan.is_causal)
    gathered = arrival()
    sums = [machine.zeros(x) for x in gathered]
    for span in _spans(plan):
        queries, grad_queries, *rows = part_of(machine, span.queries, query, grad_query, *saved)
        keys, values = _seen(machine, plan, span, gathered)
        terms = machine.attend_backward(queries, keys, values, rows, False)
        add_all(machine, [grad_queries, *_seen(machine, plan, span, sums)], terms)
    add_all(machine, _pieces(machine, plan, grad_key, grad_value), machine.start("reduce_scatter", sums)())
    return [grad_query, grad_key, grad_value]
