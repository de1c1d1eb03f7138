"""Finds whether a model relies on the rank of what `squeeze` makes of a size from data."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from torch import fx

from fusewright.capture.export.equivalence import same_graph
from fusewright.capture.export.export import Trace, export
from fusewright.capture.export.observed.dropping import DroppingWatcher
from fusewright.capture.export.squeezes import check_sizes_from_data, remove_checks


def settle_ranks_from_data(traces: Sequence[Trace]) -> None:
    """Leaves a check in the graph that these traces share for each such squeeze, unless it is right at any rank."""
    module = traces[0].program.graph_module
    if not any(map(_relies_on_rank, traces)):
        remove_checks(module)
    # What the body of a loop or branch asks is not seen.
    for node in module.graph.find_nodes(op="get_attr"):
        body = getattr(module, node.target, None)
        if isinstance(body, fx.GraphModule) and not any("wrap_with" in str(user.target) for user in node.users):
            check_sizes_from_data(body)


def _relies_on_rank(trace: Trace) -> bool:
    """Whether the model gives another graph with those dimensions dropped, or is told another rank."""
    if not trace.findings.squeezes_data:
        return False
    with contextlib.suppress(Exception):
        dropped = export(replace(trace.request, watcher=DroppingWatcher))
        return dropped.findings.ranks != trace.findings.ranks or not same_graph(trace, dropped, compares_shapes=False)
    return True
