"""The signature and ATen graph of a model as JSON. docs/archive.md gives the schema, which later versions must read."""

import dataclasses
import functools
import inspect
import operator
from typing import Any

import torch
from torch import fx

from fusewright.ir.algebra.index import Index
from fusewright.lowering.nodes import origin_of
from fusewright.program import formulas, limits
from fusewright.program.archive.consistency import check_conditions, check_signature, count_leaves, expect
from fusewright.program.archive.operand_checks import check_operands
from fusewright.program.archive.stored_tensors import QUANTISED
from fusewright.program.archive.value_json import decode, encode
from fusewright.program.archive.weight_facts import write_weight_facts
from fusewright.program.layouts import LayoutRead
from fusewright.program.model import Case, Model, note_line
from fusewright.program.signature import FixedSlot, IntegerSlot, Signature, Slot, TensorSlot, is_plain_default
from fusewright.program.size_checks import Dimension
from fusewright.program.sizes import Condition, Symbols, spelt
from fusewright.program.trees import Tree
from fusewright.quantisation.summary import WeightReport
from fusewright.support import torch_private
from fusewright.support.errors import ArchiveError
from fusewright.support.precision import Precision

Json = dict[str, Any]
_KINDS = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL", "KEYWORD_ONLY", "VAR_KEYWORD")


def write_model(model: Model) -> Json:
    signature = model.signature
    return {
        "parameters": [{"name": name, "tree": _write_tree(tree)} for name, tree in signature.parameters.items()],
        "positional": signature.positional,
        "leaves": list(map(_write_slot, signature.slots)),
        "symbols": {name: vars(each) for name, each in signature.dimensions.items()},
        "dim_names": dict(signature.dim_names),
        "conditions": [each.text for each in signature.conditions],
        "reasons": {each.text: each.reason for each in signature.conditions if each.reason},
        "declared": None if signature.declared is None else _write_declared(signature.declared),
        "ordered_keywords": list(signature.ordered_keywords),
        "layout_reads": [vars(each) for each in signature.layout_reads],
        "results": _write_tree(signature.results),
        "weights": [{"name": name, **_write_slot(slot)} for name, slot in model.weights.slots.items()],
        "weight_facts": write_weight_facts(model.weights.facts),
        "rounded": [dataclasses.asdict(each) for each in model.rounded],
        "specialised": list(model.specialised),
        "precision": model.precision._asdict(),
        "graph": _write_case(model.cases[0]),
        "further_graphs": list(map(_write_case, model.cases[1:])),
    }


def _write_case(case: Case) -> Json:
    return write_graph(case.graph) | {"conditions": [each.text for each in case.conditions]}


def graphs_in(data: Json) -> list[Json]:
    """The graph of each case."""
    return [data["graph"], *_items(data, "further_graphs", limits.CASES - 1)]


def read_conditions(data: Json, signature: Signature) -> list[Condition]:
    """The conditions of one case's graph."""
    conditions = _read_conditions(data, {})
    check_conditions(conditions, signature)
    return conditions


def _read_conditions(data: Json, reasons: Json) -> list[Condition]:
    for reason in reasons.values():
        limits.require(len(expect(reason, str, "a reason")), limits.NAME_LENGTH, "the length of a reason")
    texts = (expect(each, str, "a formula") for each in _items(data, "conditions", limits.CONDITIONS))
    return [formulas.condition(text, reasons.get(text, "")) for text in texts]


def _write_declared(declared: inspect.Signature) -> list[Json]:
    """Annotations are left out, and a default that is no plain value is only said to exist."""
    written = []
    for each in declared.parameters.values():
        default = [encode(each.default)] if is_plain_default(each.default) else []
        written.append(
            {"name": each.name, "kind": each.kind.name} | ({} if each.default is each.empty else {"default": default})
        )
    return written


def _read_declared(data: Json) -> inspect.Signature | None:
    if data["declared"] is None:
        return None
    parameters = []
    for each in _items(data, "declared", limits.LEAVES):
        default = [*decode(each["default"]), ...][0] if "default" in each else inspect.Parameter.empty
        kind: Any = _KINDS.index(each["kind"])
        parameters.append(inspect.Parameter(each["name"], kind, default=default))
    return inspect.Signature(parameters)


def read_signature(data: Json, *, may_import: bool) -> Signature:
    """The signature, once each graph is known to take and return what it says. `may_import` is as in a Tree."""
    parameters, leaves = (_items(data, key, limits.LEAVES) for key in ("parameters", "leaves"))
    signature = Signature(
        {each["name"]: _read_tree(each["tree"], may_import) for each in parameters},
        data["positional"],
        list(map(_read_slot, leaves)),
        {name: Dimension(**each) for name, each in data["symbols"].items()},
        _read_conditions(data, expect(data["reasons"], dict, "reasons")),
        _read_tree(data["results"], may_import),
        declared=_read_declared(data),
        layout_reads=[LayoutRead(**each) for each in _items(data, "layout_reads", limits.LEAVES)],
        ordered_keywords=_items(data, "ordered_keywords", limits.LEAVES),
    ).with_dim_names(data["dim_names"])
    if len(signature.parameters) != len(parameters):
        raise ValueError("two parameters have one name")
    check_signature(signature)
    inputs = len(leaves) + len(data["weights"])
    results = count_leaves([("", signature.results)])
    for graph in graphs_in(data):
        counts = {
            "inputs": (graph["inputs"], inputs),
            "results": (len(_items(graph, "results", limits.LEAVES)), results),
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
    entries = _items(data, "rounded", limits.LEAVES)
    kinds = {"name": str, "format": str, "bytes": int, "error": float}
    reports = []
    for entry in entries:
        facts: Json = {key: expect(entry[key], kind, key) for key, kind in kinds.items()}
        reason = entry["reason"]
        reports.append(WeightReport(**facts, reason=None if reason is None else expect(reason, str, "reason")))
    return reports


def read_specialised(data: Json, signature: Signature) -> list[Symbols]:
    entries = _items(data, "specialised", limits.SPECIALISED)
    for name, value in (item for each in entries for item in expect(each, dict, "specialised sizes").items()):
        if expect(value, int, "a specialised size") not in signature.dimensions[name]:
            raise ValueError(f"{name} cannot be {value}")
    return entries


def read_precision(data: Json) -> Precision:
    allowed = expect(data.get("precision", {}), dict, "precision")
    return Precision(*(expect(allowed.get(name, False), bool, name) for name in Precision._fields))


def _write_size(size: Index) -> int | str:
    return size if isinstance(size, int) else spelt(size)


def _read_size(data: object) -> Index:
    return formulas.size(data if type(data) is int else expect(data, str, "a formula"))


def _write_slot(slot: Slot) -> Json:
    if isinstance(slot, TensorSlot):
        dtype = str(slot.dtype).removeprefix("torch.")
        return {
            "dtype": dtype,
            "sizes": list(map(_write_size, slot.sizes)),
            "order": list(slot.order),
            "device": str(slot.device),
        }
    return {"integer": _write_size(slot.size)} if isinstance(slot, IntegerSlot) else {"fixed": encode(slot.value)}


def _read_tensor_slot(data: Json) -> TensorSlot:
    sizes = _items(data, "sizes", limits.RANK)
    order = expect(data["order"], list, "order")
    if sorted(expect(dim, int, "a dimension") for dim in order) != list(range(len(sizes))):
        raise ValueError(f"{order} is not an order of the dimensions {sizes}")
    if (dtype := expect(decode({"torch": data["dtype"]}), torch.dtype, "dtype")) in QUANTISED:
        raise ValueError(f"a tensor of {dtype} needs a scale")
    return TensorSlot(dtype, list(map(_read_size, sizes)), order, torch.device(expect(data["device"], str, "device")))


def _read_slot(data: Json) -> Slot:
    if "fixed" in data:
        return FixedSlot(decode(data["fixed"]))
    return IntegerSlot(_read_size(data["integer"])) if "integer" in data else _read_tensor_slot(data)


def _write_tree(tree: Tree) -> Json | None:
    if tree.kind == "leaf":
        return None
    data: Json = {"kind": tree.kind, "children": list(map(_write_tree, tree.children))}
    if tree.kind in ("dict", "object"):
        data["keys"] = encode(list(tree.keys))
    if tree.is_ordered:
        data["ordered"] = True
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
    return Tree(
        kind,
        children,
        keys,
        class_name,
        decode(data.get("context")),
        may_import=may_import,
        is_ordered="ordered" in data,
    )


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
            origin = origin_of(node)
            kwargs = {name: write(each) for name, each in node.kwargs.items()}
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
    graph = fx.Graph()
    held = dict[str, Any]()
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
            callee = _read_callee(each["call"])
            if callee is operator.getitem and args and not isinstance(args[0], fx.Node | list | tuple | dict):
                raise ValueError(f"{args[0]!r} cannot be indexed")  # Python would print a warning of its own
            values.append(graph.call_function(callee, args, kwargs))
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
