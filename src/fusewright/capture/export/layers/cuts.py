"""Finds the runs of a captured graph in which the same calls repeat, and cuts the graph between the repeats.

The cuts only steer: `stamping.py` decides from exact keys which pieces are alike, and checks that each can stand alone.
"""

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx

from fusewright.capture.export.layers.keys import call_key, value_key
from fusewright.program.aliasing import Aliases, aten, packet_of
from fusewright.support import torch_private

# Each piece that is traced has a fixed cost, about that of tracing ten calls.
SHORTEST_PIECE = 16
LEAST_CALLS_SAVED = 48

_READ_ONLY_LAYOUT = frozenset({aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset})


class _Run(NamedTuple):
    """From `start` to `stop`, the calls repeat with this period."""

    start: int
    stop: int
    period: int

    @property
    def saved(self) -> int:
        return ((self.stop - self.start) // self.period - 1) * self.period


def pieces_of(module: fx.GraphModule, inputs: Sequence[Any]) -> list[list[fx.Node]]:
    """The graph's calls in order, cut wherever a repeat starts or ends. Without repeats there is one piece."""
    calls = [node for node in module.graph.nodes if node.op not in ("placeholder", "get_attr", "output")]
    runs = list(_runs(_tokens(module.graph, calls, inputs)))
    if not runs:
        return [calls]
    crossing = _count_spans(_lifetimes(calls), len(calls))
    forbidden = _count_spans(_inseparable(module, calls), len(calls))
    cuts = {0, len(calls)}
    for run in runs:
        starts = range(run.start, run.start + run.period)
        choices = ([at for at in range(start, run.stop + 1, run.period) if not forbidden[at]] for start in starts)
        best = max(choices, key=lambda choice: (len(choice), -sum(crossing[at] for at in choice)))
        if len(best) > 2:
            cuts.update(best)
    return [calls[start:stop] for start, stop in itertools.pairwise(sorted(cuts))]


def reads_elements(node: fx.Node) -> bool:
    """Whether a call looks at more of its operands than their layout."""
    return packet_of(node) not in _READ_ONLY_LAYOUT


def _tokens(graph: fx.Graph, calls: Sequence[fx.Node], inputs: Sequence[Any]) -> list[int]:
    """A number for each call, equal for those that may be alike. Of operands, only inputs have a known layout yet."""
    operands: dict[fx.Node, Hashable] = {node: node.target for node in graph.find_nodes(op="get_attr")}
    operands |= zip(graph.find_nodes(op="placeholder"), map(value_key, inputs), strict=True)
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(call_key(node, operands.get), len(numbers)) for node in calls]


def _runs(tokens: Sequence[int]) -> Iterator[_Run]:
    """The run that saves most, and then in the same way those on either side of it."""
    waiting = [(0, len(tokens))]
    while waiting:
        start, stop = waiting.pop()
        part = tokens[start:stop]
        best = _Run(0, 0, 1)
        for period in _likely_periods(part):
            if len(part) - period > best.saved:
                best = max(best, _longest_run(part, period), key=lambda run: run.saved)
        if best.saved >= LEAST_CALLS_SAVED:
            yield _Run(start + best.start, start + best.stop, best.period)
            waiting += [(start, start + best.start), (start + best.stop, stop)]


def _likely_periods(tokens: Sequence[int]) -> list[int]:
    """The distances from a stretch of calls to the next one like it. A short one is multiplied to make a piece."""
    last_seen: dict[tuple[int, ...], int] = {}
    gaps = set()
    for at in range(len(tokens) - SHORTEST_PIECE + 1):
        stretch = tuple(tokens[at : at + SHORTEST_PIECE])
        if stretch in last_seen:
            gaps.add(at - last_seen[stretch])
        last_seen[stretch] = at
    return sorted({gap * -(-SHORTEST_PIECE // gap) for gap in gaps})


def _longest_run(tokens: Sequence[int], period: int) -> _Run:
    repeats = bytes(map(operator.eq, tokens, tokens[period:]))
    longest = max(repeats.split(b"\0"), key=len)
    start = repeats.find(longest)
    return _Run(start, start + len(longest) + period, period)


def _count_spans(spans: Iterator[tuple[int, int]], calls: int) -> list[int]:
    """For the cut before each call, and that after the last, how many of the spans of calls it would divide."""
    changes = [0] * (calls + 2)
    for first, last in spans:
        changes[first + 1] += 1
        changes[last + 1] -= 1
    return list(itertools.accumulate(changes))


def _lifetimes(calls: Sequence[fx.Node]) -> Iterator[tuple[int, int]]:
    position = {node: at for at, node in enumerate(calls)}
    for node, at in position.items():
        yield at, max((position.get(user, at) for user in node.users), default=at)


def _inseparable(module: fx.GraphModule, calls: Sequence[fx.Node]) -> Iterator[tuple[int, int]]:
    """The spans of calls that must be traced together."""
    position = {node: at for at, node in enumerate(calls)}
    for node, at in position.items():
        if node.target is operator.getitem:  # only single values pass between pieces
            yield position.get(node.all_input_nodes[0], at), at
    if changes_of_mode := [at for node, at in position.items() if not _keeps_modes(node)]:
        yield changes_of_mode[0], changes_of_mode[-1]
    yield from _updates(module, calls)


def _updates(module: fx.GraphModule, calls: Sequence[fx.Node]) -> Iterator[tuple[int, int]]:
    """For memory that is written, the span from its first use to its last write, or for an input's to its last use."""
    aliases = Aliases(module)
    of_inputs = set(map(aliases.group, module.graph.find_nodes(op="placeholder")))
    first: dict[fx.Node, int] = {}
    last: dict[fx.Node, int] = {}
    for at, node in enumerate(calls):
        schema = torch_private.schema(node.target)
        may_write = schema.is_mutable if schema else isinstance(node.target, torch_private.HigherOrderOperator)
        touched = (node, *node.all_input_nodes) if reads_elements(node) else ()
        for group in aliases.written.intersection(map(aliases.group, touched)):
            first.setdefault(group, at)
            if may_write or group in of_inputs:
                last[group] = at
    return ((first[group], at) for group, at in last.items())


def _keeps_modes(node: fx.Node) -> bool:
    """Whether a call is an op or arithmetic on sizes. Any other function may enter a mode, as for autocast or vmap."""
    return (
        isinstance(node.target, torch_private.OpOverload | torch_private.HigherOrderOperator)
        or getattr(node.target, "__module__", None) in ("_operator", "math")
        or getattr(node.target, "__name__", "").startswith("sym_")
    )
