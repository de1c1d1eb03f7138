"""Tells whether two traces of a model gave the same graph. If they did, either graph will do for both."""

import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind

from fusewright.capture.export.export import Trace
from fusewright.capture.export.observed.dropping import RESHAPED
from fusewright.program.aliasing import aten, packet_of
from fusewright.program.trees import Tree
from fusewright.support import torch_private

# Each gives its operand as it is if the shape stays. Tracing leaves some such calls out where sizes are static.
_MAY_DO_NOTHING = frozenset({aten.slice, aten.alias, aten.expand, aten.view, aten.reshape})
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Gives a sympy expression of a trace in terms that both traces share.
Translation = Callable[[Any], Any]


def _unchanged(expression: Any) -> Any:
    return expression


def same_graph(
    first: Trace,
    second: Trace,
    translations: tuple[Translation, Translation] = (_unchanged, _unchanged),
    *,
    compares_shapes: bool = True,
    also_ignored: Collection[Any] = (),
) -> bool:
    """Whether both have the same ops on the same operands, and nest their results alike.

    Arithmetic on sizes is compared by its value, which is sound only while shapes are the same.
    """
    steps = [
        list(
            _Steps(translate, _MAY_DO_NOTHING.union(also_ignored), compares_shapes=compares_shapes).of(
                trace.program.graph_module, inputs_of(trace)
            )
        )
        for trace, translate in zip((first, second), translations, strict=True)
    ]
    return steps[0] == steps[1] and same_nesting(first.findings.results, second.findings.results)


def same_nesting(first: Tree, second: Tree) -> bool:
    def outline(tree: Tree) -> object:
        return tree.kind, tree.class_name, list(tree.keys), [outline(each) for each in tree.children]

    return outline(first) == outline(second)


def inputs_of(trace: Trace) -> Iterator[object]:
    """What each input of the graph stands for."""
    program = trace.program
    held = program.state_dict | program.constants
    position = 0
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            yield position
            position += 1
        elif all(packet_of(user) is aten.lift_fresh_copy for user in node.users) and node.users:
            yield _values_of(held[spec.target])
        elif isinstance(tensor := held.get(spec.target), torch.Tensor) and torch_private.has_own_memory(tensor):
            yield tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        else:
            yield spec.target


def contents_of(module: fx.GraphModule, node: fx.Node) -> object:
    """What the constant or the subgraph that a `get_attr` fetches is compared by."""
    return _Steps(_unchanged, (), compares_shapes=True).attribute(module, node)


def _values_of(tensor: Any) -> object:
    """What a literal is compared by, since each trace makes it anew."""
    return tensor.dtype, tensor.device, tensor.shape, repr(tensor.tolist())


def _is_from_sizes(node: fx.Node) -> bool:
    """Whether a number follows from sizes and other numbers, unlike that which `item` reads from a tensor."""
    operands = (each.meta.get("val") for each in node.all_input_nodes)
    return packet_of(node) in (aten.sym_size, aten.sym_numel) or all(isinstance(each, _SYMBOLIC) for each in operands)


class _Steps:
    """Writes a graph as a list that can be compared."""

    def __init__(self, translate: Translation, ignored: Collection[Any], *, compares_shapes: bool) -> None:
        self._translate = translate
        self._ignored = ignored
        self._compares_shapes = compares_shapes

    def of(self, module: fx.GraphModule, inputs: Iterator[object] | None = None) -> Iterator[object]:
        names: dict[fx.Node, object] = {}
        count = 0
        for position, node in enumerate(module.graph.nodes):
            example = node.meta.get("val")
            if node.op == "placeholder":
                names[node] = ("input", position if inputs is None else next(inputs))
                if isinstance(example, int | torch.SymInt) and not isinstance(example, bool):
                    names[node] = self._number(example)
            elif node.op == "get_attr":
                names[node] = self.attribute(module, node)
            elif isinstance(example, _SYMBOLIC) and _is_from_sizes(node):
                names[node] = self._number(example)
            elif self._does_nothing(node):
                names[node] = names[node.all_input_nodes[0]]
            else:
                operands = self._operand((node.args, node.kwargs), names)
                if node.target is aten._assert_scalar.default and operands[0][0] == "True":
                    continue
                yield str(node.target), operands, self._shape(example) if self._compares_shapes else None
                names[node] = ("step", count)
                count += 1

    def attribute(self, module: fx.GraphModule, node: fx.Node) -> object:
        held = operator.attrgetter(str(node.target))(module)
        if isinstance(held, fx.GraphModule):
            return list(self.of(held))
        return _values_of(held) if isinstance(held, torch.Tensor) else repr(held)

    def _operand(self, value: Any, names: dict[fx.Node, object]) -> Any:
        if isinstance(value, fx.Node):
            return names[value]
        if isinstance(value, list | tuple):
            return [self._operand(each, names) for each in value]
        if isinstance(value, dict):
            return {key: self._operand(each, names) for key, each in value.items()}
        return self._number(value) if isinstance(value, _SYMBOLIC) else repr(value)

    def _number(self, number: Any) -> str:
        if not isinstance(number, _SYMBOLIC):
            return repr(number)
        value = self._translate(torch_private.symbolic_parts(number)[0])
        return repr(float(value)) if isinstance(number, torch.SymFloat) and value.is_Number else str(value)

    def _shape(self, example: object) -> list[str] | None:
        return [self._number(size) for size in example.shape] if isinstance(example, torch.Tensor) else None

    def _does_nothing(self, node: fx.Node) -> bool:
        if RESHAPED in node.meta.get("custom", ()) and node.all_input_nodes:
            return True
        if packet_of(node) not in self._ignored or node.target is aten.view.dtype:
            return False
        return self._shape(node.meta.get("val")) == self._shape(node.all_input_nodes[0].meta.get("val"))
