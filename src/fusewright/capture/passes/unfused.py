"""Graphs that generated code would get wrong. They run as eager runs them, and that is reported."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.autograd import forward_ad

from fusewright.capture.passes.opaque import makes_quantised
from fusewright.capture.passes.unfold import is_written, name_of
from fusewright.capture.tracing.encoder_padding import first_unclear_layer
from fusewright.ir.origin import Origin
from fusewright.lowering.nodes import origin_of
from fusewright.lowering.seeds import replayed_op
from fusewright.runtime.frozen import Runner
from fusewright.support import torch_frames, torch_private
from fusewright.support.errors import CaptureError, FusewrightError
from fusewright.support.trace import Trace

_STREAM_SETTERS = ("set_stream", "_set_stream_by_id")
# These order all work that came before them, but take no tensor that would hold a kernel in its place.
_STREAM_WAITS = ("record_event", "wait_event", "wait_stream")

# Hears what runs unfused, and why.
Reporter = Callable[[Origin, str], None]


def log_unfused(origin: Origin, reason: str) -> None:
    Trace().record_fallback(origin, reason)


class _Obstacle(NamedTuple):
    """One reason not to compile a graph. `run` takes the place of the compiled graph, and is None if nothing can.

    With `misleads_dynamo`, even Dynamo's graph may differ from the function, so the function itself is better.
    """

    origin: Origin
    cause: str
    run: Callable[..., Any] | None
    misleads_dynamo: bool = False


def unfused(module: fx.GraphModule, report: Reporter) -> Callable[..., Any] | None:
    """What runs in place of a graph of Dynamo's that must not be compiled, or None if it may be."""
    if (obstacle := next(_obstacles(module), None)) is None:
        return None
    if obstacle.misleads_dynamo and torch_frames.may_skip_frame():
        report(obstacle.origin, f"{obstacle.cause}, so its function runs in eager")
        raise torch_private.SkipFrame(obstacle.cause)
    if obstacle.run is None:
        raise FusewrightError(
            f"cannot compile {obstacle.origin}: {obstacle.cause}. Without fullgraph=True its function runs in eager"
        )
    report(obstacle.origin, f"{obstacle.cause}, so its whole graph runs unfused")
    return obstacle.run


def _obstacles(module: fx.GraphModule) -> Iterator[_Obstacle]:
    """The reasons not to compile a graph. Those that leave the least choice come first."""
    calls = calls_in(module)
    for node in filter(_changes_stream, calls):
        yield _Obstacle(origin_of(node), "it runs on a stream of its own", None, misleads_dynamo=True)
    if (layer := first_unclear_layer(module)) is not None:
        cause = "tracing does not show whether nn.TransformerEncoder drops the padding (see enable_nested_tensor)"
        yield _Obstacle(origin_of(layer), cause, None, misleads_dynamo=True)
    if torch_private.is_in_dual_level() and calls:
        cause = "forward-mode differentiation is on"
        # Dynamo traces inputs without their tangents.
        if _applies_own_jvp() or any(name_of(node) == "_unpack_dual" for node in calls):
            yield _Obstacle(origin_of(calls[0]), cause, _refusing_duals(module), misleads_dynamo=True)
        yield _Obstacle(origin_of(calls[0]), cause, module.forward)
    for node in filter(makes_quantised, calls):
        yield _Obstacle(origin_of(node), "tracing takes a quantised tensor for a float", None, misleads_dynamo=True)
    for node in filter(_is_sparse_with_gradient, module.graph.output_node().all_input_nodes):
        yield _Obstacle(origin_of(node), "tracing loses the gradient of a sparse result", module.forward)
    for node in filter(_waits_for_stream, calls):
        yield _Obstacle(origin_of(node), "it orders work between streams", module.forward)
    # Functionalisation would put the new values in a new tensor, which is not pinned.
    for node in filter(is_written, filter(_pins_memory, calls)):
        yield _Obstacle(origin_of(node), "it makes pinned memory that is then written", module.forward)


def _is_sparse_with_gradient(node: fx.Node) -> bool:
    example = node.meta.get("example_value")
    is_sparse = isinstance(example, torch.Tensor) and example.layout not in (torch.strided, torch.jagged)
    return is_sparse and node.meta["example_value"].requires_grad


def _pins_memory(node: fx.Node) -> bool:
    return bool(node.kwargs.get("pin_memory")) or name_of(node) == "pin_memory"


def calls_in(module: fx.GraphModule) -> list[fx.Node]:
    """The calls in a graph and in its subgraphs."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes if node.op.startswith("call_")]


def _changes_stream(node: fx.Node) -> bool:
    """Whether a node sets the stream or runs on another. Tracing turns `with stream:` into a note on each node."""
    return "stream" in (node.meta.get("custom") or ()) or name_of(node) in _STREAM_SETTERS


def _waits_for_stream(node: fx.Node) -> bool:
    return name_of(node) in _STREAM_WAITS


def first_jagged(module: fx.GraphModule) -> fx.Node | None:
    """The first call that takes a jagged tensor."""
    for node in calls_in(module):
        if any(getattr(source.meta.get("example_value"), "is_nested", False) for source in node.all_input_nodes):
            return node
    return None


def _subclasses(base: Any) -> Iterator[Any]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)


def _applies_own_jvp() -> bool:
    """Whether Dynamo has traced into the forward of an `autograd.Function` with a `jvp`, which it then ignores."""
    traced = torch_frames.traced_code()
    function = torch.autograd.Function
    forwards = (each.forward for each in _subclasses(function) if each.jvp is not function.jvp)
    # The first is the frame's own code. A forward that eager has called is already within its `apply`.
    return any(getattr(forward, "__code__", None) in traced[1:] for forward in forwards)


def _has_tangents(values: Iterable[object]) -> bool:
    return torch_private.is_in_dual_level() and any(
        isinstance(each, torch.Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in values
    )


def _refusing_duals(module: fx.GraphModule) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        if _has_tangents(inputs):
            raise FusewrightError(
                "Dynamo cannot trace unpack_dual or a custom jvp when an argument has a forward-mode tangent. "
                "Without fullgraph=True the function runs in eager"
            )
        return module.forward(*inputs)

    return run


def keeping_tangents(graph: Callable[[], fx.GraphModule], compiled: Runner, report: Reporter) -> Runner:
    """Wraps a compiled backward so that it runs unfused when a gradient has a forward-mode tangent.

    Dynamo guards what a forward graph is called with. Nothing guards the gradients that come back.
    """
    cause = "a gradient has a forward-mode tangent"
    note = functools.cache(lambda: report(Origin("backward"), f"{cause}, so its whole graph runs unfused"))

    def run(inputs: Sequence[Any]) -> list[Any]:
        if not _has_tangents(inputs):
            return compiled(inputs)
        backward = graph()
        if any(map(replayed_op, calls_in(backward))):
            raise FusewrightError(f"{cause}, but only generated code can redraw the random numbers of this checkpoint")
        note()
        return list(backward(*inputs))

    return run


def refuse_streams(module: fx.GraphModule) -> None:
    """Refuses a graph that uses streams. That is for a Program, which has no eager to leave the graph to."""
    for node in calls_in(module):
        if _changes_stream(node) or _waits_for_stream(node):
            raise CaptureError(
                f"cannot capture {origin_of(node)}: a Program runs on its caller's stream, but the model uses others. "
                'Remove that, or use torch.compile(model, backend="fusewright")'
            )
