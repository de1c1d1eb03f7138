"""The signature and ATen graph of a model as JSON. docs/archive.md gives the schema, which later versions must read."""

import dataclasses
import functools
import operator
from typing import Any

import torch
from torch import fx

from fusewright.lowering.nodes import origin_of
from fusewright.program import limits
from fusewright.program.archive.consistency import check_signature, count_leaves, expect
from fusewright.program.archive.operand_checks import check_operands
from fusewright.program.archive.stored_tensors import QUANTISED
from fusewright.program.archive.value_json import decode, encode
from fusewright.program.archive.weight_facts import write_weight_facts
from fusewright.program.model import Model, note_line
from fusewright.program.signature import Dimension, FixedSlot, IntegerSlot, Signature, Slot, Symbols, TensorSlot
from fusewright.program.trees import Tree
from fusewright.quantisation.summary import WeightReport
from fusewright.support import torch_private
from fusewright.support.errors import ArchiveError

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
        "reasons": dict(signature.reasons),
        "results": _write_tree(signature.results),
        "weights": [{"name": name, **_write_slot(slot)} for name, slot in model.weights.slots.items()],
        "weight_facts": write_weight_facts(model.weights.facts),
        "rounded": [dataclasses.asdict(each) for each in model.rounded],
        "specialised": list(model.specialised),
        "graph": write_graph(model.cases[0].graph),
    }


def read_signature(data: Json, *, may_import: bool) -> Signature:
    """Also checks that the graph takes and returns what the signature says. `may_import` is as in a Tree."""
    parameters, leaves = (_items(data, key, limits.LEAVES) for key in ("parameters", "leaves"))
    signature = Signature(
        {each["name"]: _read_tree(each["tree"], may_import) for each in parameters},
        data["positional"],
        list(map(_read_slot, leaves)),
        {name: Dimension(**each) for name, each in data["symbols"].items()},
        data["conditions"],
        _read_tree(data["results"], may_import),
        reasons=data.get("reasons", {}),
    ).with_dim_names(data.get("dim_names", {}))
    if len(signature.parameters) != len(parameters):
        raise ValueError("two parameters have one name")
    check_signature(signature)
    counts = {
        "inputs": (data["graph"]["inputs"], len(leaves) + len(data["weights"])),
        "results": (len(_items(data["graph"], "results", limits.LEAVES)), count_leaves([("", signature.results)])),
    }
    for what, (found, described) in counts.items():
        if found != described:
            raise ValueError(f"the graph has {found} {what}, but {described} are described")
    return signature


def _items(data: Json, key: str, limit: int) -> list[Any]:
    items = expect(data[key], list, key)
    limits.require(len(items), limit, f"the number of {key}")
    return items


def read_weight_slots(data: Json) -> dict[str, TensorSlot]:
    weights = _items(data, "weights", limits.LEAVES)
    slots = {expect(each["name"], str, "a name"): _read_tensor_slot(each) for each in weights}
    if len(slots) != len(weights):
        raise ValueError("two weights have one name")
    for name, slot in slots.items():
        limits.require(len(name), limits.NAME_LENGTH, "the length of a name")
        if slot.device.type == "meta" or any(type(size) is not int for size in slot.sizes):
            raise ValueError(f"the weight {name} must have data, and sizes that are integers")
    return slots


def read_rounded(data: Json) -> list[WeightReport]:
    """Version 1 has none."""
    entries = _items(data, "rounded", limits.LEAVES) if "rounded" in data else []
    kinds = {"name": str, "format": str, "bytes": int, "error": float}
    reports = []
    for entry in entries:
        facts: Json = {key: expect(entry[key], kind, key) for key, kind in kinds.items()}
        reason = entry.get("reason")
        reports.append(WeightReport(**facts, reason=None if reason is None else expect(reason, str, "reason")))
    return reports


def read_specialised(data: Json, signature: Signature) -> list[Symbols]:
    entries = _items(data, "specialised", limits.SPECIALISED) if "specialised" in data else []
    for name, value in (item for each in entries for item in expect(each, dict, "specialised sizes").items()):
        if expect(value, int, "a specialised size") not in signature.dimensions[name]:
            raise ValueError(f"{name} cannot be {value}")
    return entries


def _write_slot(slot: Slot) -> Json:
    if isinstance(slot, TensorSlot):
        dtype = str(slot.dtype).removeprefix("torch.")
        return {"dtype": dtype, "sizes": list(slot.sizes), "order": list(slot.order), "device": str(slot.device)}
    return {"integer": slot.size} if isinstance(slot, IntegerSlot) else {"fixed": encode(slot.value)}


def _read_tensor_slot(data: Json) -> TensorSlot:
    sizes, order = _items(data, "sizes", limits.RANK), expect(data["order"], list, "order")
    if sorted(expect(dim, int, "a dimension") for dim in order) != list(range(len(sizes))):
        raise ValueError(f"{order} is not an order of the dimensions {sizes}")
    if (dtype := expect(decode({"torch": data["dtype"]}), torch.dtype, "dtype")) in QUANTISED:
        raise ValueError(f"a tensor of {dtype} needs a scale")
    return TensorSlot(dtype, sizes, order, torch.device(expect(data["device"], str, "device")))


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


def _read_tree(data: Json | None, may_import: bool) -> Tree:
    if data is None:
        return Tree()
    kind = data["kind"]
    children = [_read_tree(each, may_import) for each in _items(data, "children", limits.LEAVES)]
    keys = expect(decode(data.get("keys", [])), list, "keys")
    if kind not in ("tuple", "list", "dict", "object"):
        raise ValueError(f"there is no tree of kind {kind}")
    if not len(keys) == len(set(keys)) == (len(children) if kind in ("dict", "object") else 0):
        raise ValueError(f"a {kind} of {len(children)} items cannot have the keys {keys}")
    limits.require(max(map(len, map(str, keys)), default=0), limits.NAME_LENGTH, "the length of a key")
    class_name = expect(data.get("class", ""), str, "class")
    return Tree(kind, children, keys, class_name, decode(data.get("context")), may_import=may_import)


def write_graph(module: fx.GraphModule) -> Json:
    """A value is known by its number. The inputs come first, and then each node."""
    inputs = module.graph.find_nodes(op="placeholder")
    body = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    # Loading adds these again.
    body = [node for node in body if node.target is not check_operands]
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
    limits.require(_count_values(data, 0), limits.NODES, "the number of inputs and nodes")
    return _read_graph(data)


def _count_values(data: Json, depth: int) -> int:
    limits.require(depth, limits.SUBGRAPH_DEPTH, "the depth of subgraphs")
    if expect(data["inputs"], int, "inputs") < 0:
        raise ValueError(f"a graph cannot have {data['inputs']} inputs")
    nodes = expect(data["nodes"], list, "nodes")
    inner = sum(_count_values(each["graph"], depth + 1) for each in nodes if "graph" in each)
    return int(data["inputs"]) + len(nodes) + inner


def _read_graph(data: Json) -> fx.GraphModule:
    graph, held = fx.Graph(), dict[str, Any]()
    values = [graph.placeholder(f"input{number}") for number in range(data["inputs"])]

    def earlier_value(part: Json) -> Any:
        if "value" not in part:
            return NotImplemented
        if not 0 <= expect(part["value"], int, "the number of a value") < len(values):
            raise ValueError(f"value {part['value']} is used where only {len(values)} exist")
        return values[part["value"]]

    read = functools.partial(decode, extension=earlier_value)
    for each in data["nodes"]:
        if "call" in each:
            # FX writes keywords into Python source as they are.
            if not all(name.isidentifier() for name in each["kwargs"]):
                raise ValueError(f"{list(each['kwargs'])} are not keywords")
            args = tuple(read(expect(each["args"], list, "args")))
            kwargs = {name: read(value) for name, value in each["kwargs"].items()}
            values.append(graph.call_function(_read_callee(each["call"]), args, kwargs))
            note_line(values[-1], expect(each.get("file", ""), str, "file"), expect(each.get("line", 0), int, "line"))
        else:
            name = f"held{len(held)}"
            held[name] = _read_graph(each["graph"]) if "graph" in each else decode(each["constant"])
            values.append(graph.get_attr(name))
    graph.output(read(data["results"]))
    return fx.GraphModule(held, graph)


def _read_callee(data: Json) -> Any:
    if not callable(callee := decode(data)):
        raise ValueError(f"{callee!r} cannot be called")
    # Under torch.ops lie TorchScript's builtins too, such as those that repeat lists and pad strings.
    if isinstance(callee, torch_private.OpOverload) and not torch_private.has_kernel(callee.name()):
        if not any(isinstance(each.type, torch.TensorType) for each in torch_private.schema(callee).arguments):
            raise ValueError(f"{callee} is not an operator on tensors")
    return callee
