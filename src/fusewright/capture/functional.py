"""Traces a graph with AOTAutograd into the functional ATen graphs that the pipeline compiles.

Each front end first runs one pass that only its own graphs need: `tie_equal_sizes` in `dynamo/backend.py`, and
`hide_quantised_tensors` in `export/retrace.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.capture.passes.aliases import view_inputs_directly
from fusewright.capture.passes.decompositions import decompositions
from fusewright.capture.passes.opaque import hide_ragged_sizes
from fusewright.capture.passes.quantised_elsewhere import decompositions_for
from fusewright.capture.passes.saving import partition
from fusewright.capture.passes.unfused import calls_in
from fusewright.capture.tracing.corrections import tracing_as_eager
from fusewright.capture.tracing.overrides import find_overrides
from fusewright.capture.tracing.updates import place_updated_views
from fusewright.runtime.frozen import Runner
from fusewright.support import torch_private

# Takes a forward graph, AOTAutograd's facts about it, and whether it has no backward.
ForwardCompiler = Callable[[fx.GraphModule, Any, bool], Runner]


def trace_functional(
    module: Any,
    inputs: Sequence[Any],
    compile_forward: ForwardCompiler,
    compile_backward: Callable[[fx.GraphModule], Runner] | None = None,
    *,
    is_frozen: bool = False,
) -> Callable[..., Any]:
    """Traces a graph, compiles it, and gives AOTAutograd's wrapper round the result.

    Backward is compiled when it first runs.
    """

    def forward(graph: fx.GraphModule, _: object, *, is_inference: bool = False) -> Runner:
        if (facts := torch_private.forward_facts()) is not None:
            view_inputs_directly(graph.graph, facts)
            # Backward overwrites no saved tensor. AOTAutograd refuses `retain_graph` while it thinks otherwise.
            torch_private.donate_no_buffers(facts)
        hide_ragged_sizes(graph.graph)
        place_updated_views(graph)
        return _boxed(compile_forward(graph, facts, is_inference))

    def backward(graph: fx.GraphModule, _: object) -> Runner:
        assert compile_backward is not None, "it was traced with gradients"
        hide_ragged_sizes(graph.graph)
        place_updated_views(graph)
        return _boxed(compile_backward(graph))

    # Tracing takes some ops apart before functionalisation sees them.
    if (overrides := find_overrides()).names:
        for node in calls_in(module):
            overrides.refuse(node.target)
    with tracing_as_eager():
        wrapper: Callable[..., Any] = torch_private.aot_module_simplified(
            module,
            inputs,
            fw_compiler=forward,
            bw_compiler=torch.compiler.disable(backward),
            inference_compiler=functools.partial(forward, is_inference=True),
            partition_fn=partition,
            decompositions=decompositions() | decompositions_for(module, is_frozen=is_frozen),
            keep_inference_input_mutations=True,
        )
    return wrapper


def _boxed(runner: Runner) -> Runner:
    marked = functools.partial(runner)  # a builtin takes no attributes
    torch_private.mark_boxed(marked)
    return marked
