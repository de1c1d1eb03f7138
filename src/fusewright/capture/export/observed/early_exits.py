"""Proves that a model's branches for an empty tensor are only shortcuts, so that the graph of the long way will do.

The model is traced again for each set of answers that `emptiness.py` can give it. With those sizes at 0, both graphs
must give the same results and have the same effects. Values are numbered, so that equal numbers mean equal values:
a value is its op and its operands, except that all empty tensors of one shape and dtype are the same.
"""

import functools
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import fx

from fusewright.capture.export.equivalence import contents_of, inputs_of, same_nesting
from fusewright.capture.export.export import Trace, export
from fusewright.capture.export.failures import first_line_of
from fusewright.capture.export.observed.emptiness import AnsweringWatcher
from fusewright.capture.export.squeezes import sizes_from_data
from fusewright.ir.program import leaves, map_leaves
from fusewright.lowering.nodes import origin_of
from fusewright.program.aliasing import Aliases, aten, packet_of, written_by
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError

# Each branch that is independent of the others doubles their number.
MOST_TRACES = 16
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CHECKS_OF_TRACING = (aten._assert_tensor_metadata, aten.sym_constrain_range_for_size)
# Each finds nothing in a first operand that is empty.
_FINDERS = ("nonzero", "nonzero_numpy", "argwhere", "where", "masked_select", "_unique2", "unique_consecutive", "nms")
_TRIED_SIZE = 2


def check_early_exits(trace: Trace) -> None:
    """Refuses a trace unless it is also right wherever the sizes that it took to be filled are empty."""
    pending = [(trace, frozenset[int]())]
    traces = 1
    while pending:
        known, taken = pending.pop()
        answers = known.findings.answers
        for number in range(max(taken, default=-1) + 1, len(answers)):
            place = answers[number].place
            if (traces := traces + 1) > MOST_TRACES:
                _refuse(place, f"its branches of that kind have more than {MOST_TRACES} outcomes")
            watcher = functools.partial(AnsweringWatcher, taken_as_empty=taken | {number})
            try:
                other = export(replace(trace.request, watcher=watcher))
            except Exception as error:
                _refuse(place, f"tracing fails where it is ({first_line_of(error)})")
            if (difference := _difference(trace, other)) is not None:
                _refuse(place, difference)
            pending.append((other, taken | {number}))


def _refuse(place: str, reason: str) -> NoReturn:
    raise CaptureError(
        f"cannot capture the model{place}. It has a data-dependent branch on whether a tensor is empty, and {reason}. "
        "Have the branch give what the other way gives for an empty tensor, or remove it. Otherwise use "
        'torch.compile(model, backend="fusewright"), which takes any program'
    )


def _difference(long_way: Trace, shortcut: Trace) -> str | None:
    """Why the first graph will not do for the data that takes the second's branches, or None if it will."""
    numbers: dict[Hashable, int] = {}
    zeros: set[Any] = set()
    empty = {size for answer in shortcut.findings.answers if answer.is_empty for size in answer.sizes}
    wanted = _Values(shortcut, numbers, zeros, empty)
    found = _Values(long_way, numbers, zeros, set())
    if (refusing := found.first_to_refuse()) is not None:
        return f"the other way has an op that needs an element ({origin_of(refusing)})"
    is_same = (
        same_nesting(long_way.findings.results, shortcut.findings.results)
        and (found.results, found.effects) == (wanted.results, wanted.effects)
        and found.assumptions >= wanted.assumptions
        and set(long_way.findings.lost) >= set(shortcut.findings.lost)
    )
    return None if is_same else "the two ways may give different results"


class _Values:
    """Numbers the values of a graph. A size from data is renamed after the value that it first appears in.

    The graphs that are compared share `numbers`, and `zeros`, the renamed sizes that are 0. `empty` adds to those.
    """

    def __init__(self, trace: Trace, numbers: dict[Hashable, int], zeros: set[Any], empty: set[Any]) -> None:
        self._module = trace.program.graph_module
        self._numbers = numbers
        self._zeros = zeros
        self._empty = empty
        self._aliases = Aliases(self._module)
        self._sizes: dict[Any, Any] = {}
        self._last_write: dict[fx.Node, int] = {}  # for each group of aliases
        self._made: Counter[Hashable] = Counter()
        graph = self._module.graph
        inputs = graph.find_nodes(op="placeholder")
        self._values = {node: self._number(each) for node, each in zip(inputs, inputs_of(trace), strict=True)}
        self.effects: list[object] = []
        self.assumptions: set[object] = {*trace.findings.guards}
        for node in graph.nodes:
            if node.op == "get_attr":
                self._values[node] = self._number(repr(contents_of(self._module, node)))
            elif node.op == "call_function":
                self._values[node] = self._call(node)
        self.results = self._operand(graph.output_node().args[0])
        self.effects += [self._operand(node) for node in inputs if self._aliases.group(node) in self._last_write]

    def _number(self, description: Hashable) -> int:
        return self._numbers.setdefault(description, len(self._numbers))

    def _size(self, size: Any) -> Any:
        return torch_private.expression_of(size).xreplace(self._sizes)

    def _is_empty(self, value: object) -> bool:
        example = value.meta.get("val") if isinstance(value, fx.Node) else None
        return isinstance(example, torch.Tensor) and 0 in map(self._size, example.shape)

    def _operand(self, value: Any) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple(map(self._operand, value))
        if not isinstance(value, fx.Node):
            return repr(value)
        example: Any = value.meta.get("val")
        if isinstance(example, _SYMBOLIC):
            return str(self._size(example))
        if self._is_empty(value):
            return "empty", example.dtype, example.device, *map(self._size, example.shape)
        return self._values[value], self._last_write.get(self._aliases.group(value))

    def _call(self, node: fx.Node) -> int:
        args: Any = node.args
        if node.target is aten.cat.default:
            args = [each for each in args[0] if not self._is_empty(each)], *args[1:], node.meta["val"].dtype
        description: Hashable = str(node.target), self._operand(args), self._operand(sorted(node.kwargs.items()))
        if _is_random(node) or self._aliases.may_be_written(node):  # so it is not the same as an earlier one like it
            self._made[description] += 1
            description = description, self._made[description]
        number = self._number(description)
        self._rename_sizes(node, number)
        for written in written_by(node, self._module):
            if not self._is_empty(written):
                self._last_write[self._aliases.group(written)] = number
        if node.target is aten._assert_scalar.default:
            self.assumptions |= {self._operand(args[0])} - {"True"}
        elif self._has_effect(node):
            self.effects.append(number)
        return number

    def _has_effect(self, node: fx.Node) -> bool:
        """Whether it draws random numbers, or is there without giving anything, as an assertion is."""
        if _is_random(node):
            return not self._is_empty(node)
        return node.meta.get("val") is None and packet_of(node) not in _CHECKS_OF_TRACING

    def _rename_sizes(self, node: fx.Node, number: int) -> None:
        import sympy

        mentioned = {size for each in leaves(node.meta.get("val")) for size in sizes_from_data(each)}
        in_order_made = sorted(mentioned - self._sizes.keys(), key=lambda size: (len(size.name), size.name))
        for position, size in enumerate(in_order_made):
            renamed = sympy.Symbol(f"size{position}_of_{number}", **size.assumptions0)
            if size in self._empty or self._finds_nothing(node):
                self._zeros.add(renamed)
            self._sizes[size] = sympy.S.Zero if renamed in self._zeros else renamed

    def _finds_nothing(self, node: fx.Node) -> bool:
        """Whether the size that an op takes from data can only be 0."""
        args: Any = node.args
        if node.target is aten.index.Tensor:
            return all(map(self._is_empty, (each for each in args[1] if each is not None)))
        if node.target is aten.slice.Tensor:
            return bool(self._size(args[0].meta["val"].shape[args[1] if args[1:] else 0]) == 0)
        return getattr(packet_of(node), "__name__", "") in _FINDERS and self._is_empty(args[0])

    def first_to_refuse(self) -> fx.Node | None:
        """The first assertion that fails at these sizes, or op that fails when it is tried on its empty operand."""
        node: fx.Node
        for node in self._module.graph.nodes:
            if node.target is aten._assert_scalar.default and self._operand(node.args[0]) == "False":
                return node
            # An op of the user's may do anything if it is run.
            may_be_tried = getattr(node.target, "namespace", None) == "aten" and not _is_random(node)
            if may_be_tried and packet_of(node) not in _CHECKS_OF_TRACING:
                if any(map(self._is_empty, node.all_input_nodes)) and not self._runs(node):
                    return node
        return None

    def _runs(self, node: fx.Node) -> bool:
        call: Any = node.target, *map_leaves(self._stand_in, (node.args, node.kwargs))  # type: ignore[misc]
        op, args, kwargs = call
        try:
            op(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):
            return False
        return True

    def _stand_in(self, leaf: object) -> object:
        """An operand for a trial: zeros, with the example's sizes where those do not come from data."""
        example = leaf.meta["val"] if isinstance(leaf, fx.Node) else leaf
        if isinstance(example, torch.Tensor):
            sizes: Any = [self._stand_in(size) for size in example.shape]
            return torch.zeros(sizes, dtype=example.dtype, device=example.device)
        if not isinstance(example, _SYMBOLIC):
            return example
        value = self._size(example)
        shape_env = torch_private.symbolic_parts(example)[1]
        tried = {each: torch_private.example_of_symbol(shape_env, each) or _TRIED_SIZE for each in value.free_symbols}
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(example)](value.xreplace(tried))


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
