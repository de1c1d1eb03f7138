"""Compiles a program in order to report on it."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fusewright import pipeline
from fusewright.capture.dynamo.backend import Compiled, capture
from fusewright.capture.passes.unfused import log_unfused
from fusewright.ir.origin import Origin
from fusewright.report.breaks import collecting_graph_breaks
from fusewright.report.collect import report_on
from fusewright.report.report import Fallback, Report
from fusewright.support import torch_private
from fusewright.support.precision import Precision
from fusewright.targets import find_target


def _own_frame(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `fn` from new code. Dynamo keeps its graphs and the sizes it has seen with that, not with `fn`."""

    def explained(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    explained.__code__ = explained.__code__.replace()
    return explained


def explain(fn: Callable[..., Any], /, *args: Any, target: str | None = None, **kwargs: Any) -> Report:
    """Reports on what `torch.compile(fn, backend="fusewright")` makes of one call.

    The call really happens, once, through ATen, so `target` may be a CPU or a GPU that this machine does not have.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function or a module, not {type(fn).__name__}")
    chosen = find_target(target)
    graphs: list[pipeline.Compilation] = []
    unfused: list[Fallback] = []

    def compile_aten(graph: fx.GraphModule, *_: object) -> Compiled:
        graphs.append(pipeline.compile_graph(graph, chosen, precision=Precision.in_force()))
        return Compiled(lambda inputs: graph(*inputs))

    def note_unfused(origin: Origin, reason: str) -> None:
        log_unfused(origin, reason)
        unfused.append(Fallback(origin.op, reason, origin))

    def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return capture(module, example_inputs, compile_aten, note_unfused)

    # Explaining must neither meet Dynamo's limit on recompiles nor, where PyTorch can tell, count towards it.
    isolation = (
        {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
    )
    unlimited = torch_private.dynamo_config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)
    with unlimited, collecting_graph_breaks() as breaks:
        torch.compile(_own_frame(fn), backend=backend, dynamic=False, **isolation)(*args, **kwargs)  # type: ignore[call-overload]
    report = report_on(graphs)
    graphs.clear()
    return replace(report, fallbacks=[*report.fallbacks, *dict.fromkeys(unfused)], graph_breaks=breaks)
