"""Which inputs of a graph are weights, and what the user calls them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.runtime import updates
from fusewright.support import torch_frames, torch_private


class Weight(NamedTuple):
    name: str
    is_parameter: bool


def weights_of(
    module: fx.GraphModule, inputs: Sequence[Any], graph: fx.GraphModule, writes: Sequence[bool]
) -> dict[int, Weight]:
    """An ATen graph's inputs that are parameters or a module's buffers, by position.

    `module` is Dynamo's graph, which takes `inputs`. `writes` says which of its own the ATen graph changes.
    """
    nodes = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    found = {
        at: Weight(torch_frames.dotted_name(node), isinstance(each, torch.nn.Parameter))
        for at, (node, each) in enumerate(nodes)
        if is_weight(node, each)
    }
    sources = map(torch_private.source_position, graph.graph.find_nodes(op="placeholder"))
    return {at: found[source] for at, source in enumerate(sources) if source in found and not writes[at]}


def is_weight(node: fx.Node, example: Any) -> bool:
    """Whether `freeze` covers an input. Any other is read at each call."""
    # FSDP fills its weights anew for each call, and puts their counts of updates back afterwards.
    return _is_held(node, example) and updates.can_be_watched(example) and not torch_frames.is_gathered_by_fsdp(node)


def _is_held(node: fx.Node, example: object) -> bool:
    """Whether an input is a parameter or a module's buffer.

    Of subclasses, only those that hold a quantised weight count, since any other may change in a way of its own.
    """
    is_held = isinstance(example, torch.nn.Parameter) or torch_frames.is_module_buffer(node)
    return is_held and (torch_private.is_plain(example) or torch_private.is_quantised_subclass(example))


def has_live_parameters(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether `freeze` must leave out some parameter because it could not see its updates."""
    nodes = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    parameters = ((node, each) for node, each in nodes if isinstance(each, torch.nn.Parameter))
    return any(_is_held(node, each) and not is_weight(node, each) for node, each in parameters)


def seeing_updates_of_subclasses(
    compiled: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Wraps compiled code so that each call notices updates of the weights that are tensor subclasses.

    The compiled code gets only the tensors inside a subclass, whose counts of updates stay as they are.
    """
    nodes = enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
    positions = [at for at, (node, each) in nodes if is_weight(node, each) and not torch_private.is_plain(each)]
    if not positions:
        return compiled

    def run(*arguments: Any) -> Any:
        updates.note_subclasses([arguments[at] for at in positions])
        return compiled(*arguments)

    return run
