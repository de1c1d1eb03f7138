"""Makes a graph functional piece by piece, and traces only the first of the pieces that are alike.

What tracing makes of a piece depends only on its calls and on the layout and aliasing of its operands. So a later piece
with the same key gets a copy of the first one's nodes, on its own operands and with example values of its own. The
result is one flat graph, as if it had been traced whole, so fusion still crosses the layers.

Functionalisation must see a write together with every use of that memory. A piece may therefore write only into what it
has made, or into an input of the graph that no other piece reads. If one does otherwise, `CannotStamp` is raised.
"""

import operator
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fusewright.capture.export.layers.cuts import reads_elements
from fusewright.capture.export.layers.keys import SYMBOLIC, call_key, expression_of, is_plain_fake, value_key
from fusewright.ir.program import leaves, map_leaves
from fusewright.lowering.nodes import example_of
from fusewright.lowering.table import aten
from fusewright.support import torch_private
from fusewright.support.torch_private import storage_of

# A functional graph, and the inputs that it writes into.
Functional = tuple[fx.GraphModule, list[int]]
Tracer = Callable[[fx.GraphModule, Sequence[Any]], Functional]


class CannotStamp(Exception):
    """The pieces cannot be traced apart, so the graph must be traced whole."""


@dataclass(frozen=True)
class _Piece:
    """Consecutive calls. `operands` come from outside them, and `results` are used after them."""

    calls: Sequence[fx.Node]
    operands: list[fx.Node]
    results: list[fx.Node]

    @classmethod
    def of(cls, calls: Sequence[fx.Node]) -> "_Piece":
        inside = set(calls)
        used = dict.fromkeys(each for node in calls for each in node.all_input_nodes)
        operands = [each for each in used if each not in inside and each.op != "get_attr"]
        return cls(calls, operands, [node for node in calls if not inside.issuperset(node.users)])

    def key(self, examples: Sequence[Any]) -> Hashable:
        """Equal for pieces that are traced alike. `examples` are the operands' values."""
        numbers = {node: number for number, node in enumerate((*self.operands, *self.calls))}
        calls = tuple(call_key(node, lambda each: numbers.get(each, each.target)) for node in self.calls)
        storages = list(map(storage_of, examples))
        aliasing = tuple(map(storages.index, storages))
        return calls, tuple(map(value_key, examples)), aliasing, tuple(numbers[node] for node in self.results)

    def as_module(self, owner: fx.GraphModule, fixed: dict[fx.Node, Any]) -> fx.GraphModule:
        """A graph of its own, which takes the operands that are not `fixed` numbers."""
        graph = fx.Graph()
        module = torch_private.LazyGraphModule({}, graph)
        copies = {node: fixed[node] if node in fixed else graph.placeholder(node.name) for node in self.operands}
        for node in self.calls:
            for held in (each for each in node.all_input_nodes if each not in copies):
                # A plain attribute, since a buffer would become a further input.
                setattr(module, held.name, operator.attrgetter(str(held.target))(owner))
                copies[held] = graph.create_node("get_attr", held.name)
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in self.results))
        module.recompile()
        return module  # type: ignore[no-any-return]


def stamp(
    module: fx.GraphModule, pieces: Sequence[Sequence[fx.Node]], inputs: Sequence[Any], trace: Tracer
) -> Functional:
    """What `trace(module, inputs)` would give. `pieces` are the module's calls, in order. It is left as it was."""
    placeholders = module.graph.find_nodes(op="placeholder")
    assembly = _Assembly([node.name for node in placeholders], inputs)
    # For each node of the captured graph, one of the functional graph, or a number.
    values: dict[fx.Node, Any] = dict(zip(placeholders, assembly.inputs, strict=True))
    templates: dict[Hashable, Functional] = {}
    for piece in map(_Piece.of, pieces):
        fixed = {node: values[node] for node in piece.operands if not isinstance(values[node], fx.Node)}
        operands = [node for node in piece.operands if node not in fixed]
        examples = [fixed[node] if node in fixed else _passed_example(values[node]) for node in piece.operands]
        key = piece.key(examples)
        is_repeat = key in templates
        if is_repeat:
            traced, written = templates[key]
        else:
            traced, written = trace(piece.as_module(module, fixed), [example_of(values[node]) for node in operands])
            if _can_be_copied(traced):
                templates[key] = traced, written
        for at in written:
            _require_own_input(operands[at], piece)
        results = assembly.append(traced, [values[node] for node in operands], written, is_repeat=is_repeat)
        values.update(zip(piece.results, results, strict=True))
    returned = module.graph.output_node()
    if any(node not in values for node in returned.all_input_nodes):
        raise CannotStamp("the graph returns a constant tensor")
    return assembly.finish(fx.map_arg(returned.args[0], values.__getitem__))


def _passed_example(node: fx.Node) -> Any:
    example = example_of(node)
    if not isinstance(example, torch.SymInt) and not is_plain_fake(example):
        raise CannotStamp(f"{node.name} is more than its layout says")
    return example


def _require_own_input(written: fx.Node, piece: _Piece) -> None:
    readers = set(filter(reads_elements, written.users))
    if written.op != "placeholder" or not readers.issubset(piece.calls):
        raise CannotStamp(f"{written.name} is written in one piece and used in another")


def _can_be_copied(traced: fx.GraphModule) -> bool:
    """Whether new example values can be made for all its nodes. Those within a subgraph cannot."""
    examples = (each for node in traced.graph.nodes for each in leaves(example_of(node)))
    tensors = (each for each in examples if isinstance(each, torch.Tensor))
    is_fake = all(type(each) is torch_private.FakeTensor and torch_private.is_plain(each) for each in tensors)
    return is_fake and not any(traced.children())


class _Assembly:
    """The functional graph, as it is put together from traced pieces."""

    def __init__(self, names: Sequence[str], examples: Sequence[Any]) -> None:
        self._graph = fx.Graph()
        self._attributes: dict[str, Any] = {}
        self._writes: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}  # by input: its new value, and the traced write
        self._results_of_pieces: list[fx.Node] = []
        # Tracing computes each size once, and reads a symbol from an input of the graph.
        self._sizes: dict[Any, fx.Node] = {}
        self._input_sizes: dict[Any, tuple[fx.Node, int]] = {}
        self.inputs = [self._add_input(name, example) for name, example in zip(names, examples, strict=True)]

    def _add_input(self, name: str, example: Any) -> fx.Node:
        node = self._graph.placeholder(name)
        node.meta["val"] = example
        if isinstance(example, torch.SymInt):
            self._sizes.setdefault(expression_of(example), node)
        for dim, size in enumerate(getattr(example, "shape", ())):
            self._input_sizes.setdefault(expression_of(size), (node, dim))
        return node

    def append(
        self, traced: fx.GraphModule, operands: Sequence[fx.Node], written: Sequence[int], *, is_repeat: bool
    ) -> Any:
        """Adds a traced piece's nodes, and gives its results. A repeat gets new example values."""
        placeholders = traced.graph.find_nodes(op="placeholder")
        copies = dict(zip(placeholders, operands, strict=True))
        examples = _repeated_examples(traced.graph, copies) if is_repeat else {}
        targets = {placeholders[at] for at in written}
        for node in traced.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            if "unbacked_bindings" in node.meta:
                raise CannotStamp("what one piece learns of a size from data may matter to another")
            if node.target is aten.copy_.default and node.args[0] in targets:
                targets.remove(node.args[0])
                self._defer_write(node, copies)
            else:
                copies[node] = self._copy(node, traced, copies, examples.get(node, example_of(node)))
        if targets:
            raise CannotStamp("an input is updated by other means than a copy")
        results = fx.map_arg(traced.graph.output_node().args[0], copies.__getitem__)
        self._results_of_pieces += [each for each in leaves(results) if isinstance(each, fx.Node)]
        return results

    def _defer_write(self, write: fx.Node, copies: dict[fx.Node, fx.Node]) -> None:
        """A functional graph writes its inputs last."""
        if write.users:
            raise CannotStamp("a view of an updated input outlives its piece")
        target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
        self._writes[copies[target]] = copies[value], write

    def _copy(self, node: fx.Node, owner: fx.GraphModule, copies: dict[fx.Node, fx.Node], example: Any) -> fx.Node:
        size = expression_of(example) if isinstance(example, SYMBOLIC) else None
        if size in self._sizes:
            return self._sizes[size]
        if node.op == "get_attr":
            name = f"{node.name}_{len(self._attributes)}"
            self._attributes[name] = operator.attrgetter(str(node.target))(owner)
            copy = self._graph.create_node("get_attr", name)
        elif node.target is aten.sym_size.int and size in self._input_sizes:
            copy = self._graph.create_node(node.op, node.target, self._input_sizes[size], name=_stem(node))
        else:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copy = self._graph.create_node(node.op, node.target, args, kwargs, _stem(node))
        copy.meta = node.meta | {"val": example} if "val" in node.meta else dict(node.meta)
        if isinstance(example, torch.SymInt):
            self._sizes[size] = copy
        return copy

    def finish(self, results: Any) -> Functional:
        written = [at for at, node in enumerate(self.inputs) if node in self._writes]
        for target in (self.inputs[at] for at in written):
            value, write = self._writes[target]
            copy = self._graph.create_node(write.op, write.target, (target, value), name=_stem(write))
            copy.meta = write.meta | {"val": example_of(target)}
        self._graph.output(tuple(results))
        self._remove_unused([*self._results_of_pieces, *self._sizes.values()])
        return torch_private.LazyGraphModule(self._attributes, self._graph), written

    def _remove_unused(self, suspects: list[fx.Node]) -> None:
        """Removes what a piece computed only for another, which then needed no more than its shape."""
        removed = set()
        while suspects:
            node = suspects.pop()
            if not node.users and node not in removed and not node.is_impure():
                removed.add(node)
                suspects += node.all_input_nodes
                self._graph.erase_node(node)


def _stem(node: fx.Node) -> str:
    """A node's name without its serial number. Reports show buffers by these names."""
    return re.sub(r"_\d+$", "", node.name)


def _repeated_examples(graph: fx.Graph, operands: dict[fx.Node, fx.Node]) -> dict[fx.Node, Any]:
    """Example values for a copy of a graph: laid out and aliased as its own, but in other memory."""
    owners = {storage_of(example_of(node)): example_of(operand) for node, operand in operands.items()}

    def repeat(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return example
        storage = storage_of(example)
        copy = torch_private.fake_in_other_memory(example, owners.get(storage))
        owners.setdefault(storage, copy)
        return copy

    return {node: map_leaves(repeat, example_of(node)) for node in graph.nodes if node not in operands}
