"""Copies what export recorded into graphs that can be saved, and traced again, without any of the model's code."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from fusewright.capture.export.default_dtype import spell_out_default_dtype
from fusewright.ir.program import leaves
from fusewright.lowering.nodes import origin_of
from fusewright.lowering.rules.experts import TRANSFORMERS_GROUPED_MM, grouped_mm
from fusewright.lowering.rules.vision.operators import own_operator
from fusewright.program.aliasing import aten
from fusewright.program.model import note_line
from fusewright.support.errors import CaptureError

# For each op with subgraphs: the argument that lists the further operands of the subgraphs in some other arguments.
_FURTHER_OPERANDS = {
    "cond": {3: [1, 2]},
    "while_loop": {3: [0, 1]},
    "scan": {3: [0]},
    "map_impl": {2: [0]},
    "flex_attention": {7: [3], 8: [4]},
}


def bare_graph(
    program: ExportedProgram, arguments: Sequence[fx.Node], weights: Sequence[str], weight_of: Mapping[fx.Node, str]
) -> fx.GraphModule:
    """The graph with its inputs in the order of a Case, and with its updates, if it returned them, made in place."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"argument{number}") for number, node in enumerate(arguments)}
    inputs = {name: graph.placeholder(f"weight{number}") for number, name in enumerate(weights)}
    copies |= {node: inputs[name] for node, name in weight_of.items()}
    returned = _copy_body(program.graph, graph, copies)
    specs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    by_target = {spec.target or node.name: copies.get(node) for node, spec in specs}
    results = []
    for value, spec in zip(returned, program.graph_signature.output_specs, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            results.append(value)
        elif spec.kind.name.endswith("_MUTATION"):
            graph.call_function(aten.copy_.default, (by_target[spec.target], value))
        else:
            raise CaptureError(f"a program is for inference, but this one has a result of kind {spec.kind.name}")
    graph.output(results)
    return _with_subgraphs(graph, program.graph_module)


def inside_autocast(module: fx.GraphModule, dtypes: Mapping[str, torch.dtype]) -> fx.GraphModule:
    """A graph that runs this one in a region of autocast for each kind of device."""
    for kind, dtype in dtypes.items():
        graph = fx.Graph()
        inputs = [graph.placeholder(each.name) for each in module.graph.find_nodes(op="placeholder")]
        region: Any = kind, dtype, True, False, graph.get_attr("body"), *inputs
        results = graph.call_function(torch.ops.higher_order.wrap_with_autocast, region)
        count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
        graph.output([graph.call_function(operator.getitem, (results, at)) for at in range(count)])
        module = fx.GraphModule({"body": module}, graph)
    return module


def _copy_body(source: fx.Graph, graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> Any:
    """Copies the ops, and gives the results. Of what tracing noted, only the user's line is kept."""
    for node in source.nodes:
        if node.op not in ("placeholder", "output"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].target = _without_its_library(node)
            origin = origin_of(node)
            copies[node].meta = {}
            note_line(copies[node], origin.file, origin.line)
            spell_out_default_dtype(node, copies)
    return fx.map_arg(source.output_node().args[0], copies.__getitem__)


def _without_its_library(node: fx.Node) -> Any:
    """A node's target, or Fusewright's own operator in the place of another library's, which a load would need."""
    if str(node.target) == TRANSFORMERS_GROUPED_MM:
        return grouped_mm
    return own_operator(node) or node.target


def _with_subgraphs(graph: fx.Graph, owner: torch.nn.Module) -> fx.GraphModule:
    _index_plainly(graph)
    attributes = {}
    for node in graph.find_nodes(op="get_attr"):
        attribute = operator.attrgetter(node.target)(owner)
        attributes[node.target] = attribute
        if isinstance(attribute, fx.GraphModule):
            inner = fx.Graph()
            copies = {each: inner.placeholder(each.name) for each in attribute.graph.find_nodes(op="placeholder")}
            inner.output(_copy_body(attribute.graph, inner, copies))
            attributes[node.target] = _with_subgraphs(inner, attribute)
    for node in graph.nodes:
        for position, places in _FURTHER_OPERANDS.get(getattr(node.target, "__name__", ""), {}).items():
            nodes = (each for each in leaves([node.args[at] for at in places]) if isinstance(each, fx.Node))
            held = [attributes[str(each.target)] for each in nodes if each.op == "get_attr"]
            _pass_constants(node, position, [each for each in held if isinstance(each, fx.GraphModule)], attributes)
    return fx.GraphModule(attributes, graph)


def _index_plainly(graph: fx.Graph) -> None:
    """Gives the functions of `flex_attention` a plain op for indexing, which is recorded as a Python class."""
    for node in list(graph.nodes):
        if getattr(node.target, "__name__", "") == "flat_apply" and str(node.args[2]).endswith(".ModIndex"):
            descriptions = node.all_input_nodes[:2]
            source, *indices = node.args[3:]
            node.target = torch.ops.aten.index.Tensor
            node.args = (source, indices)
            for each in (each for each in descriptions if not each.users):
                graph.erase_node(each)


def _pass_constants(call: fx.Node, position: int, branches: list[fx.GraphModule], attributes: dict[str, Any]) -> None:
    """Makes the tensors that a branch holds its last operands, or PyTorch could not trace it a second time."""
    for owner in branches:
        for node in owner.graph.find_nodes(op="get_attr"):
            constant = operator.attrgetter(node.target)(owner)
            if isinstance(constant, torch.Tensor):
                name = f"passed{len(attributes)}"
                attributes[name] = constant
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
