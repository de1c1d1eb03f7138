"""What the analysis knows of each node before it starts."""

import itertools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.demand.axes import Shape
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Compound, Index, Symbol, hint
from fusewright.ir.program import leaves
from fusewright.lowering.nodes import example_of, in_schema_order
from fusewright.lowering.sizes import Sizes
from fusewright.lowering.table import aten
from fusewright.quantisation.operator import dequantize, widen
from fusewright.support import torch_private

PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
# These take only the sizes or the dtype of their first argument. Each has the value that it fills in, if fixed.
FILLS: dict[Any, int | None] = {
    aten.full_like.default: None,
    aten.new_full.default: None,
    aten.new_zeros.default: 0,
    aten.zeros_like.default: 0,
    aten.new_ones.default: 1,
    aten.ones_like.default: 1,
    aten.new_empty.default: 0,
    aten.empty_like.default: 0,
}
_READ_SIZES = (aten.sym_size.int, aten.sym_numel.default, aten._assert_tensor_metadata.default)
_TAKE_LABELS = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default, aten.gather.default)
_COSTLY = (*PRODUCTS, aten.convolution.default, aten._int_mm.default)


class Layout(NamedTuple):
    sizes: Shape
    strides: Shape


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Every argument of an op, by its name in the schema."""
    positional, named = in_schema_order(node.target, node.args, node.kwargs)
    names = (argument.name for argument in torch_private.schema(node.target).arguments)
    return dict(zip(names, positional, strict=False)) | named


def is_tensor(value: object) -> bool:
    return isinstance(value, fx.Node) and isinstance(example_of(value), torch.Tensor)


def dtype_of(node: fx.Node) -> torch.dtype:
    first: Any = next(leaves(example_of(node)))
    dtype: torch.dtype = first.dtype
    return dtype


def fill_of(node: fx.Node) -> float | None:
    """The number that one of `FILLS` gives, or None for any other node."""
    found = arguments_of(node).get("fill_value", FILLS[node.target]) if node.target in FILLS else None
    return found if isinstance(found, int | float) else None


def reads_values(node: fx.Node) -> bool:
    """Whether it reads the elements of its operands, and not only their sizes or dtypes."""
    return node.target not in _READ_SIZES and fill_of(node) is None


def with_sources(node: fx.Node, is_done: Callable[[fx.Node], bool]) -> list[fx.Node]:
    """A node and all whose values it reads, in the graph's order, as far back as those that are done."""
    found = set()
    waiting = [node]
    while waiting:
        each = waiting.pop()
        if each not in found and not is_done(each):
            found.add(each)
            waiting += each.all_input_nodes if reads_values(each) else []
    return sorted(found)


class Facts:
    """A node is *early* if it is cheap and pure, and so is all that it reads. It can then be computed before the rest.

    Only early nodes serve as masks and indices, and they are always computed whole.
    """

    def __init__(self, module: fx.GraphModule, frozen: Collection[int]) -> None:
        self.module = module
        self.has_frozen_inputs = bool(frozen)
        self.nodes: list[fx.Node] = list(module.graph.nodes)
        self.early: set[fx.Node] = set()
        self.from_data: set[fx.Node] = set()
        self.gradients: set[fx.Node] = set()
        # The input that each symbol is read off, and the op that reads it, with its dimension.
        self.symbols: dict[Symbol, tuple[fx.Node, Any, int]] = {}
        self._sizes = Sizes()
        self._equal_sizes: dict[Index, Index] = {}
        self._layouts: dict[fx.Node, Layout | None] = {}
        self._twins: dict[fx.Node, fx.Node] = {}
        self._first_twins: dict[object, fx.Node] = {}
        self._streams: dict[fx.Node, fx.Node] = {}
        self._read_inputs(frozen)
        for node in self.nodes:
            if node.op == "get_attr":
                self.early.add(node)
            elif node.op == "call_function":
                self._read_call(node)

    def _read_inputs(self, frozen: Collection[int]) -> None:
        inputs = self.module.graph.find_nodes(op="placeholder")
        overwritten = {
            node.args[0] for node in self.module.graph.find_nodes(op="call_function", target=aten.copy_.default)
        }
        self.gradients = {node for node in inputs if str(node.target).startswith("tangents")}
        self.early = set(inputs) - overwritten - self.gradients
        self.from_data = {node for number, node in enumerate(inputs) if is_tensor(node) and number not in frozen}
        for node in inputs:
            self._learn(example_of(node), node, None, 0)
        for node in inputs:
            if node not in self.gradients and torch_private.is_plain(example := example_of(node)):
                for op, numbers in ((aten.sym_size.int, example.shape), (aten.sym_stride.int, example.stride())):
                    for dim, number in enumerate(numbers):
                        self._learn(number, node, op, dim)

    def _learn(self, number: object, node: fx.Node, op: Any, dim: int) -> None:
        # The ragged size of a jagged tensor is no number, and no plain tensor has it.
        if not isinstance(number, torch.SymInt) or torch_private.is_nested_int(number):
            return
        if self._sizes.find(number) is None:
            self.symbols[self._sizes.learn(number, is_extent=op is not None)] = node, op, dim

    def _read_call(self, node: fx.Node) -> None:
        operands = node.all_input_nodes if reads_values(node) else []
        for marked in (self.from_data, self.gradients):
            if not marked.isdisjoint(operands):
                marked.add(node)
        late = [each for each in operands if each not in self.early]
        if not late and self._may_be_early(node):
            self.early.add(node)
            arguments = fx.map_arg((node.args, node.kwargs), self.twin)
            self._twins[node] = self._first_twins.setdefault((node.target, repr(arguments)), node)
        elif late:
            self._streams[node] = self.stream(late[0])
        elif node.target in PRODUCTS:
            self._streams[node] = self._before_views(node.args[-2])
        if torch.Tag.pointwise in getattr(node.target, "tags", ()) or node.target in _TAKE_LABELS:
            self._note_equal_sizes(node)

    def _may_be_early(self, node: fx.Node) -> bool:
        example = example_of(node)
        if isinstance(example, int | torch.SymInt):
            return self._sizes.find(example) is not None
        if node.target in (operator.getitem, dequantize, widen):
            return True
        op: Any = node.target
        if getattr(op, "namespace", None) not in ("aten", "prims") or op in _COSTLY:
            return False
        is_pure = torch.Tag.nondeterministic_seeded not in op.tags and not torch_private.schema(op).is_mutable
        first: Any = next(leaves(example), None)
        is_empty = torch_private.is_plain(first) and reads_values(node) and self.index(first.numel()) == 0
        return is_pure and (self.is_sized(node) or is_empty)

    def _before_views(self, node: Any) -> fx.Node:
        while getattr(node.target, "is_view", False) or node.target in (aten.clone.default, aten._unsafe_view.default):
            node = node.args[0]
        return self.twin(node)

    def _note_equal_sizes(self, node: fx.Node) -> None:
        """Operands may agree in a size only by a guard, as do flattened labels, or a table sliced to `min(n, limit)`.

        One formula then stands for both: that of the operand that is not early, or else the shorter.
        """
        operands = sorted(filter(is_tensor, node.all_input_nodes), key=self.early.__contains__)
        sizes = [size for each in operands for size in example_of(each).shape if isinstance(size, torch.SymInt)]
        distinct = {index: size for size in sizes if (index := self.index(size)) is not None}
        for kept, replaced in itertools.combinations(
            sorted(distinct, key=lambda index: isinstance(index, Compound)), 2
        ):
            is_new = kept not in self._equal_sizes and replaced not in self._equal_sizes
            if is_new and hint(kept) == hint(replaced):
                if torch_private.statically_known_true(distinct[kept] == distinct[replaced]):
                    self._equal_sizes[replaced] = kept
                    self._layouts.clear()

    def index(self, number: Any) -> Index | None:
        """An integer argument or size in terms of the inputs' sizes, or None if it comes from data."""
        number = example_of(number) if isinstance(number, fx.Node) else number
        found = self._sizes.find(number) if isinstance(number, int | torch.SymInt) else None
        if found is None or isinstance(found, int) or not self._equal_sizes:
            return found
        found = arith.replace_atoms(found, lambda atom: self._equal_sizes.get(atom, atom))
        return self._equal_sizes.get(found, found)

    def layout_of(self, example: Any) -> Layout | None:
        if not torch_private.is_plain(example) or example.is_complex():
            return None
        sizes, strides = (
            tuple(found for found in map(self.index, each) if found is not None)
            for each in (example.shape, example.stride())
        )
        is_known = len(sizes) == len(strides) == example.dim() and 0 not in sizes
        return Layout(sizes, strides) if is_known else None

    def layout(self, node: fx.Node) -> Layout | None:
        """That of a node's first result. None if a size comes from data or is 0: such a node is left as it is."""
        if node not in self._layouts:
            self._layouts[node] = self.layout_of(next(leaves(example_of(node)), None))
        return self._layouts[node]

    def is_sized(self, *nodes: fx.Node) -> bool:
        return all(self.layout(node) is not None for node in nodes)

    def has_elements(self, *nodes: fx.Node) -> bool:
        """Whether none can be empty. Demand passes through one that can, such as `x[:, 1:]`, but it is not packed."""
        return self.is_sized(*nodes) and all(less_equal(1, size) for node in nodes for size in self.shape(node))

    def shape(self, node: fx.Node) -> Shape:
        layout = self.layout(node)
        assert layout is not None
        return layout.sizes

    def twin(self, node: fx.Node) -> fx.Node:
        """The first node that computes the same as an early one. Each layer of a model makes its own copy of a mask."""
        return self._twins.get(node, node)

    def stream(self, node: fx.Node) -> fx.Node:
        """The input of the stack of layers that a value belongs to, found through first operands."""
        return self._streams.get(node, node)

    def constant(self, value: Any) -> float | None:
        """The number that an argument is, or that fills it."""
        while isinstance(value, fx.Node):
            if value.target is aten.zeros.default:
                return 0
            if value.target in FILLS:
                fill = fill_of(value)
                return fill if fill == 0 or dtype_of(value).is_floating_point else None
            if value.target in (
                aten.expand.default,
                aten.view.default,
                aten.alias.default,
                aten.lift_fresh_copy.default,
            ):
                value = value.args[0]
            elif value.op == "get_attr" and is_tensor(value):
                held = operator.attrgetter(str(value.target))(self.module)
                is_number = type(held) is torch.Tensor and held.dim() == 0 and not held.is_complex()
                with torch_private.disable_current_modes():
                    return held.item() if is_number else None
            elif value.target in (aten.scalar_tensor.default, aten.full.default) and dtype_of(value).is_floating_point:
                value = value.args[-1]
            else:
                return None
        return value if isinstance(value, int | float) else None
