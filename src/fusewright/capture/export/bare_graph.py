"""Copies what export recorded into graphs that can be saved, and traced again, without any of the model's code."""

import operator
from typing import Any

import torch
from torch import fx

from fusewright.ir.program import leaves
from fusewright.lowering.nodes import origin_of
from fusewright.lowering.rules.experts import TRANSFORMERS_GROUPED_MM, grouped_mm
from fusewright.program.model import note_line
from fusewright.support import torch_private

# For each op with subgraphs: the argument that lists the further operands of the subgraphs in some other arguments.
_FURTHER_OPERANDS = {
    "cond": {3: [1, 2]},
    "while_loop": {3: [0, 1]},
    "scan": {3: [0]},
    "map_impl": {2: [0]},
    "flex_attention": {7: [3], 8: [4]},
}


def copy_body(source: fx.Graph, graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> Any:
    """Of what tracing noted, only the user's line is kept."""
    for node in source.nodes:
        if node.op not in ("placeholder", "output"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if str(node.target) == TRANSFORMERS_GROUPED_MM:
                copies[node].target = grouped_mm
            origin = origin_of(node)
            copies[node].meta = {}
            _name_dtype(copies[node], node.meta.get("val"))
            note_line(copies[node], origin.file, origin.line)
    return fx.map_arg(source.output_node().args[0], copies.__getitem__)


def _name_dtype(node: fx.Node, example: object) -> None:
    """The process that loads an archive may have another default dtype."""
    if isinstance(node.target, torch_private.OpOverload) and isinstance(example, torch.Tensor):
        arguments = torch_private.schema(node.target).arguments
        takes_dtype = any(each.name == "dtype" and each.kwarg_only for each in arguments)
        if takes_dtype and not any("Tensor" in str(each.type) for each in arguments):
            node.update_kwarg("dtype", example.dtype)


def with_subgraphs(graph: fx.Graph, owner: torch.nn.Module) -> fx.GraphModule:
    _index_plainly(graph)
    attributes = {}
    for node in graph.find_nodes(op="get_attr"):
        attributes[node.target] = attribute = operator.attrgetter(node.target)(owner)
        if isinstance(attribute, fx.GraphModule):
            inner = fx.Graph()
            copies = {each: inner.placeholder(each.name) for each in attribute.graph.find_nodes(op="placeholder")}
            inner.output(copy_body(attribute.graph, inner, copies))
            attributes[node.target] = with_subgraphs(inner, attribute)
    for node in graph.nodes:
        for position, places in _FURTHER_OPERANDS.get(getattr(node.target, "__name__", ""), {}).items():
            nodes = (each for each in leaves([node.args[at] for at in places]) if isinstance(each, fx.Node))
            held = [attributes[str(each.target)] for each in nodes if each.op == "get_attr"]
            _pass_constants(node, position, [each for each in held if isinstance(each, fx.GraphModule)], attributes)
    return fx.GraphModule(attributes, graph)


def _index_plainly(graph: fx.Graph) -> None:
    """In the functions of `flex_attention`, indexing is recorded as a call of a Python class."""
    for node in list(graph.nodes):
        if getattr(node.target, "__name__", "") == "flat_apply" and str(node.args[2]).endswith(".ModIndex"):
            descriptions, (source, *indices) = node.all_input_nodes[:2], node.args[3:]
            node.target, node.args = torch.ops.aten.index.Tensor, (source, indices)
            for each in (each for each in descriptions if not each.users):
                graph.erase_node(each)


def _pass_constants(call: fx.Node, position: int, branches: list[fx.GraphModule], attributes: dict[str, Any]) -> None:
    """PyTorch cannot trace a branch that holds a tensor a second time, so those become its last operands."""
    for owner in branches:
        for node in owner.graph.find_nodes(op="get_attr"):
            if isinstance(constant := operator.attrgetter(node.target)(owner), torch.Tensor):
                attributes[name := f"passed{len(attributes)}"] = constant
                with call.graph.inserting_before(call):
                    call.update_arg(position, (*call.args[position], call.graph.get_attr(name)))  # type: ignore[misc]
                inputs = {branch: _last_input(branch.graph, name) for branch in branches}
                node.replace_all_uses_with(inputs[owner])
                owner.graph.erase_node(node)
    for branch in branches:
        branch.recompile()


def _last_input(graph: fx.Graph, name: str) -> fx.Node:
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        return graph.placeholder(name)
