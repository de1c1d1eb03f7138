"""The signature and ATen graph of a model as JSON. docs/archive.md gives the schema, which later versions must read."""

import functools
import operator
from typing import Any

import torch
from torch import fx

from fusewright.errors import ArchiveError
from fusewright.lowering.graph import origin_of
from fusewright.serving import formulas
from fusewright.serving.model import Model, note_line
from fusewright.serving.signature import Dimension, FixedSlot, IntegerSlot, Signature, Slot, TensorSlot
from fusewright.serving.trees import Tree
from fusewright.serving.values import decode, encode

Json = dict[str, Any]


def write_model(model: Model) -> Json:
    signature = model.signature
    return {
        "parameters": [{"name": name, "tree": _write_tree(tree)} for name, tree in signature.parameters.items()],
        "positional": signature.positional,
        "leaves": list(map(_write_slot, signature.slots)),
        "symbols": {name: vars(each) for name, each in signature.dimensions.items()},
        "dim_names": dict(signature.dim_names),
        "conditions": list(signature.conditions),
        "results": _write_tree(signature.results),
        "weights": [{"name": name, **_write_slot(slot)} for name, slot in model.weights.slots.items()],
        "graph": write_graph(model.graph),
    }


def read_signature(data: Json) -> Signature:
    for condition in data["conditions"]:
        formulas.parse(condition)
    return Signature(
        {each["name"]: _read_tree(each["tree"]) for each in data["parameters"]},
        data["positional"],
        list(map(_read_slot, data["leaves"])),
        {name: Dimension(**each) for name, each in data["symbols"].items()},
        data["conditions"],
        _read_tree(data["results"]),
    ).with_dim_names(data.get("dim_names", {}))


def read_weight_slots(data: Json) -> dict[str, TensorSlot]:
    return {each["name"]: _read_tensor_slot(each) for each in data["weights"]}


def _write_slot(slot: Slot) -> Json:
    if isinstance(slot, TensorSlot):
        dtype = str(slot.dtype).removeprefix("torch.")
        return {"dtype": dtype, "sizes": list(slot.sizes), "order": list(slot.order), "device": str(slot.device)}
    return {"integer": slot.size} if isinstance(slot, IntegerSlot) else {"fixed": encode(slot.value)}


def _read_tensor_slot(data: Json) -> TensorSlot:
    if sorted(data["order"]) != list(range(len(data["sizes"]))):
        raise ValueError(f"{data['order']} is not an order of the dimensions {data['sizes']}")
    return TensorSlot(decode({"torch": data["dtype"]}), data["sizes"], data["order"], torch.device(data["device"]))


def _read_slot(data: Json) -> Slot:
    if "fixed" in data:
        return FixedSlot(decode(data["fixed"]))
    return IntegerSlot(data["integer"]) if "integer" in data else _read_tensor_slot(data)


def _write_tree(tree: Tree) -> Json | None:
    if tree.kind == "leaf":
        return None
    data: Json = {"kind": tree.kind, "children": list(map(_write_tree, tree.children))}
    if tree.kind in ("dict", "object"):
        data["keys"] = encode(list(tree.keys))
    if tree.kind == "object":
        try:
            data |= {"context": encode(tree.context), "class": tree.class_name}
        except ArchiveError:  # it could not be rebuilt, so it comes back as a dict
            data |= {"context": None, "class": ""}
    return data


def _read_tree(data: Json | None) -> Tree:
    if data is None:
        return Tree()
    children = list(map(_read_tree, data["children"]))
    return Tree(
        data["kind"], children, decode(data.get("keys", [])), data.get("class", ""), decode(data.get("context"))
    )


def write_graph(module: fx.GraphModule) -> Json:
    """A value is known by its number. The inputs come first, and then each node."""
    inputs = module.graph.find_nodes(op="placeholder")
    body = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    numbers = {node: number for number, node in enumerate([*inputs, *body])}
    write = functools.partial(
        encode, extension=lambda x: {"value": numbers[x]} if isinstance(x, fx.Node) else NotImplemented
    )
    nodes: list[Json] = []
    for node in body:
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(module)
            nodes.append(
                {"graph": write_graph(held)} if isinstance(held, fx.GraphModule) else {"constant": encode(held)}
            )
        else:
            origin, kwargs = origin_of(node), {name: write(each) for name, each in node.kwargs.items()}
            line = {"file": origin.file, "line": origin.line} if origin.file else {}
            nodes.append({"call": encode(node.target), "args": write(list(node.args)), "kwargs": kwargs, **line})
    return {"inputs": len(inputs), "nodes": nodes, "results": write(module.graph.output_node().args[0])}


def read_graph(data: Json) -> fx.GraphModule:
    graph, held = fx.Graph(), dict[str, Any]()
    values = [graph.placeholder(f"input{number}") for number in range(data["inputs"])]
    read = functools.partial(decode, extension=lambda x: values[x["value"]] if "value" in x else NotImplemented)
    for each in data["nodes"]:
        if "call" in each:
            # FX writes keywords into Python source as they are.
            if not all(name.isidentifier() for name in each["kwargs"]):
                raise ValueError(f"{list(each['kwargs'])} are not keywords")
            kwargs = {name: read(value) for name, value in each["kwargs"].items()}
            values.append(graph.call_function(decode(each["call"]), tuple(read(each["args"])), kwargs))
            note_line(values[-1], each.get("file", ""), each.get("line", 0))
        else:
            held[name := f"held{len(held)}"] = (
                read_graph(each["graph"]) if "graph" in each else decode(each["constant"])
            )
            values.append(graph.get_attr(name))
    graph.output(read(data["results"]))
    return fx.GraphModule(held, graph)
