"""Has a graph take rounded weights in place of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from fusewright.capture.quantise.plan import Choice, Part, Plan
from fusewright.quantisation.operator import dequantize, widen
from fusewright.support import torch_private


def further_parts(plan: Plan) -> list[Part]:
    """The scales and factors, in the order in which they follow a graph's own inputs."""
    scales = [(each.position, "scales") for family in plan.families for each in family]
    return scales + [(family[0].position, "factors") for family in plan.families]


def decode_in_graph(graph: fx.Graph, plan: Plan, inputs: Mapping[int, fx.Node], layouts: Mapping[int, Tensor]) -> None:
    """Has the `inputs` at the plan's positions be rounded weights, and adds the further parts. Neither gets an example.

    `layouts` are tensors with the sizes and strides of the weights.
    """
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        further = {part: graph.placeholder(f"{part[1]}{part[0]}") for part in further_parts(plan)}
    leaders = {each.position: family[0].position for family in plan.families for each in family}
    order = {node: number for number, node in enumerate(graph.nodes)}
    for choice in (each for each in plan.choices if each.format):
        at = choice.position
        dtype = choice.use.dtype
        stored = inputs[choice.position]
        users = sorted(stored.users, key=order.__getitem__)
        if not users:  # only the graph for other sizes reads it
            continue
        # Where it is first needed, so that a run op by op holds few decoded weights at once.
        with graph.inserting_before(users[0]):
            if choice.integers is None:
                decoded = graph.call_function(widen, (stored, dtype))
            else:
                parts = stored, further[at, "scales"], further[leaders[at], "factors"]
                views: list[Any] = [layouts[at].shape, layouts[at].stride(), *choice.use.matrix]
                decoded = graph.call_function(dequantize, (*parts, choice.format, dtype, *map(list, views)))
        decoded.meta = {key: users[0].meta[key] for key in ("stack_trace",) if key in users[0].meta}
        for user in users:
            user.replace_input_with(stored, decoded)


def copy_of(graph: fx.Graph) -> fx.Graph:
    """A graph with the same nodes, each with metadata of its own."""
    other = fx.Graph()
    other.output(other.graph_copy(graph, {}))
    return other


def with_rounded_inputs(module: fx.GraphModule, plan: Plan) -> fx.GraphModule:
    """A copy of a traced graph that takes the rounded weights, and after its own inputs, their further parts."""
    graph = copy_of(module.graph)
    inputs = dict(enumerate(graph.find_nodes(op="placeholder")))
    weights = {each.position: inputs[each.position].meta["val"] for each in plan.choices if each.format}
    decode_in_graph(graph, plan, inputs, weights)
    nodes: dict[Part, fx.Node] = {(at, ""): inputs[at] for at in weights}
    nodes |= zip(further_parts(plan), graph.find_nodes(op="placeholder")[len(inputs) :], strict=True)
    by_position = {each.position: each for each in plan.choices}
    for (at, suffix), node in nodes.items():
        with weights[at].fake_mode:
            node.meta["val"] = _example(by_position[at], suffix, weights[at])
    for at, weight in weights.items():
        (decoded,) = inputs[at].users
        decoded.meta["val"] = weight
    return torch_private.LazyGraphModule(module, graph)  # type: ignore[no-any-return]


def _example(choice: Choice, suffix: str, weight: torch.Tensor) -> torch.Tensor:
    if (numbers := choice.integers) is None:
        return weight.new_empty_strided(weight.shape, weight.stride(), dtype=torch.bfloat16)
    dtype, sizes = numbers.parts(choice.use.matrix.sizes)[["", "scales", "factors"].index(suffix)]
    return weight.new_empty(sizes, dtype=dtype)
