"""Has AOTAutograd trace a captured graph into the functional ATen graph that the pipeline compiles."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from torch import fx

from fusewright.capture.export.failures import capture_error, quietly
from fusewright.capture.export.layers.cuts import pieces_of
from fusewright.capture.export.layers.stamping import CannotStamp, Functional, stamp
from fusewright.capture.functional import trace_functional
from fusewright.capture.passes.effects import remove_tokens
from fusewright.runtime.frozen import Runner
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError


def functionalise(module: fx.GraphModule, inputs: Sequence[Any], mode: Any) -> Functional:
    """Gives the functional graph, and the inputs that it writes into. Layers that are alike are traced once.

    `inputs` are fake tensors of `mode`. It uses `module` up.
    """
    from fusewright.capture.export.guards import suppress_harmless_guards  # which imports sympy

    pieces = pieces_of(module, inputs)
    suppress_harmless_guards(module)
    trace = functools.partial(_trace, mode=mode)
    if len(pieces) > 1:
        # If the fault is the model's, the whole graph meets it again.
        with contextlib.suppress(CannotStamp, CaptureError):
            return stamp(module, pieces, inputs, trace)
    module.recompile()
    return trace(module, inputs)


def _trace(module: fx.GraphModule, inputs: Sequence[Any], mode: Any) -> Functional:
    """Traces a whole graph, or one piece of it."""
    found: list[tuple[fx.GraphModule, Any]] = []

    def keep(graph: fx.GraphModule, facts: Any, _: bool) -> Runner:
        found.append((graph, facts))
        return list  # it is never run

    try:
        with torch_private.tracing(torch_private.TracingContext(mode)), quietly():
            trace_functional(module, inputs, keep)
    except Exception as error:
        raise capture_error(error) from error
    ((graph, facts),) = found
    if facts.tokens:
        remove_tokens(graph, len(facts.tokens))
    placeholders = graph.graph.find_nodes(op="placeholder")
    counts = len(placeholders), len(graph.graph.output_node().args[0])  # type: ignore[arg-type]
    if counts != (len(inputs), len(module.graph.output_node().args[0])):  # type: ignore[arg-type]
        raise CaptureError(
            "the model changes the shape of an argument or buffer in place; "
            'remove that, or use torch.compile(model, backend="fusewright")'
        )
    for node, named in zip(placeholders, module.graph.find_nodes(op="placeholder"), strict=True):
        node.name = node.target = named.name
    return graph, [at for at, mutates in enumerate(torch_private.mutates_each_input(facts)) if mutates]
