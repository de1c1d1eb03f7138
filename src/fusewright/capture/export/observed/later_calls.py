"""Refuses a model whose later calls depend on a change that its graph does not make.

Most such changes are harmless, as when a table is made at the first call, or calls are counted for a log.
"""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch

from fusewright.capture.export.equivalence import same_graph
from fusewright.capture.export.export import Call, Request, Trace, as_inference, export, in_autocast, own_copies
from fusewright.capture.export.observed.state import RANDOM_DRAWS, PythonState, preserved
from fusewright.program.trees import tree_of
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError


def check_random_draws(trace: Trace) -> None:
    if not _never_reads(trace, [RANDOM_DRAWS]):
        raise CaptureError(
            "cannot capture the model: it uses a number from Python's `random` or from NumPy's, and a graph would keep "
            "that one draw. Use torch.rand and its like, or pass the number in as a tensor"
        )


def check_set_up(trace: Trace) -> None:
    """Traces a second call, which must give the same graph. Whatever that changes again must never be read."""
    with contextlib.suppress(Exception):
        second = export(trace.request)
        again = [each.name for each in second.findings.set_up]
        if same_graph(trace, second) and (not again or _never_reads(trace, again)):
            return
    for change in trace.findings.set_up:
        change.holder.put(change.key, change.old)
    _refuse([each.name for each in trace.findings.set_up])


def _never_reads(trace: Trace, names: Collection[str]) -> bool:
    with contextlib.suppress(Exception):
        other = export(replace(trace.request, hidden=names))
        return same_graph(trace, other) and not (RANDOM_DRAWS in names and other.findings.drew_random_numbers)
    return False


def check_later_calls(trace: Trace) -> None:
    """Runs the model with and without what the trace lost. Such runs can only refuse it."""
    request = trace.request
    lost = trace.findings.lost
    example = request.nest(request.args) if request.nest else (request.args, request.kwargs)
    varied = torch_private.tree_map_only(torch.Tensor, _varied, own_copies(example))
    # A loop might never end on values that its author did not expect.
    graphs = (each.graph for each in trace.program.graph_module.modules() if isinstance(each, torch.fx.GraphModule))
    has_loop = any("while_loop" in str(node.target) for graph in graphs for node in graph.nodes)
    calls = [example, example, example if has_loop else varied, example]
    remembering, changing = _run(request, calls, forgets=())
    forgetting, _ = _run(request, calls, forgets=lost)
    if not all(map(_are_equal, remembering, forgetting)):
        _refuse(lost)
    # A few calls say nothing of the hundredth, so a counter or a growing list must be shown never to be read.
    counters = [name for name in lost if name in changing]
    if counters and not _never_reads(trace, counters):
        _refuse(counters)


def _refuse(names: Sequence[str]) -> NoReturn:
    raise CaptureError(
        f"cannot capture the model: it changes {', '.join(names[:4])}, and later calls depend on that. Keep state "
        "in tensors of a fixed shape and dtype that exist before compile (register_buffer), or pass it in and "
        "return it"
    )


def _run(request: Request, calls: Sequence[Call], forgets: Collection[str]) -> tuple[list[list[Any]], set[str]]:
    """The results and arguments after each call, until one fails, and the counters that the second call changed."""
    outcomes: list[list[Any]] = []
    counts: list[dict[str, object]] = []
    # To read the generators of CUDA would start it.
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with (
        as_inference(),
        in_autocast(request.autocast),
        torch.random.fork_rng(devices, device_type="cuda"),
        preserved(request.model) as (state, _),
        contextlib.suppress(Exception),
    ):
        for args, kwargs in map(own_copies, calls):
            with state.running():
                results = request.model(*args, **kwargs)
            leaves: list[Any] = []
            tree_of((results, args, kwargs), leaves)
            outcomes.append([each.clone() if isinstance(each, torch.Tensor) else each for each in leaves])
            counts.append(_counts(state))
            state.undo(forgets)
    first, second = [*counts, {}, {}][:2]
    return outcomes, {name for name, count in second.items() if count != first.get(name)}


def _counts(state: PythonState) -> dict[str, object]:
    """The value of each number that has changed, and the length of each list."""
    counts: dict[str, object] = {}
    for change in state.changes():
        if change.resizes_list:
            counts[change.name] = len(change.holder.owner)
        elif isinstance(change.new, int | float):
            counts[change.name] = change.new
    return counts


def _varied(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.bool:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex():
        return 1 - tensor
    # Only on the CPU can a process go on after an index that is out of range.
    return (tensor - 1).abs() if tensor.is_cpu else tensor // 2


def _are_equal(found: Sequence[Any], expected: Sequence[Any]) -> bool:
    try:
        for first, second in zip(found, expected, strict=True):
            if isinstance(first, torch.Tensor):
                torch.testing.assert_close(first, second, equal_nan=True)
            elif repr(first) != repr(second):
                return False
    except (AssertionError, TypeError, ValueError):
        return False
    return True
