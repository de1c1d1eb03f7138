"""Writes the new graph.

It works out each node's sizes and strides itself. Tracing would be slower, and would assume things of the sizes.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fusewright.demand.axes import Shape
from fusewright.demand.facts import Facts, Layout, dtype_of, is_tensor
from fusewright.ir.algebra.arith import exact_quotient, row_major_strides
from fusewright.ir.algebra.index import Atom, Compound, Index, IndexOp, Symbol, Symbolic, hint, terms, typical
from fusewright.ir.program import map_leaves
from fusewright.lowering.nodes import example_of
from fusewright.lowering.rules.counted.rows import rows_of
from fusewright.lowering.table import aten
from fusewright.support import torch_private

_SIZE_OPS: dict[IndexOp, Callable[..., Any]] = {
    IndexOp.FLOOR_DIV: operator.floordiv,
    IndexOp.MOD: operator.mod,
    IndexOp.MIN: torch.sym_min,
    IndexOp.MAX: torch.sym_max,
}
# Whatever else a node's metadata has describes its own value.
_INHERITED = ("stack_trace", "partitioner_tag", "recompute", "ac_graph_id", "seq_nr", "nn_module_stack")
_CPU = torch.device("cpu")


class Builder:
    """New nodes are made on behalf of `cause`, a node of the old graph, and take its line of source.

    What they compute has the strides that ATen would give it, so the graph is also right when it runs op by op.
    """

    def __init__(self, facts: Facts, fake_mode: Any) -> None:
        self.graph = fx.Graph()
        self.cause: fx.Node = facts.nodes[0]
        self._inherited: Sequence[str] = _INHERITED
        self._facts = facts
        self._fake_mode = fake_mode
        self._made: list[fx.Node] = []
        self._layouts: dict[fx.Node, Layout | None] = {}
        self._sizes: dict[Index, fx.Node] = {}
        self._examples: dict[object, torch.Tensor] = {}
        self._reshaped: dict[fx.Node, fx.Node] = {}
        self.inputs = {node: self.copy(node, lambda each: each) for node in facts.nodes if node.op == "placeholder"}

    @contextlib.contextmanager
    def on_behalf_of(self, cause: fx.Node, *, is_shared: bool = False) -> Iterator[None]:
        """With `is_shared`, the nodes serve the whole graph, so they belong to no checkpoint and not to backward."""
        before = self.cause, self._inherited
        self.cause = cause
        self._inherited = _INHERITED[:1] if is_shared else _INHERITED
        yield
        self.cause, self._inherited = before

    def copy(self, node: fx.Node, operand: Callable[[fx.Node], fx.Node]) -> fx.Node:
        copied = self.graph.node_copy(node, operand)
        self._layouts[copied] = self._facts.layout(node)
        return copied

    def remove_unused(self) -> None:
        for node in reversed(self._made):
            if not node.users:
                self.graph.erase_node(node)

    def layout(self, node: fx.Node) -> Layout:
        layout = self._layouts[node]
        assert layout is not None
        return layout

    def sizes(self, node: fx.Node) -> Shape:
        return self.layout(node).sizes

    def _add(self, op: Any, args: Sequence[Any], named: dict[str, Any], example: Any) -> fx.Node:
        with_sizes: Any = map_leaves(self.size, (tuple(args), named))
        node = self.graph.call_function(op, *with_sizes)
        node.meta = {name: self.cause.meta[name] for name in self._inherited if name in self.cause.meta}
        node.meta["val"] = example
        self._made.append(node)
        return node

    def size(self, index: Any) -> Any:
        """A node for a symbolic size. Any other argument stays as it is."""
        if not isinstance(index, Symbolic):
            return index
        if index not in self._sizes:
            self._sizes[index] = self._atom(index) if isinstance(index, Atom) else self._polynomial(index)
        return self._sizes[index]

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Compound):
            return self._on_sizes(_SIZE_OPS[atom.function], self.size(atom.left), self.size(atom.right))
        assert isinstance(atom, Symbol)
        source, op, dim = self._facts.symbols[atom]
        return self.inputs[source] if op is None else self._on_sizes(op, self.inputs[source], dim)

    def _polynomial(self, index: Index) -> Any:
        products = []
        for monomial, factor in terms(index).items():
            factors = [*map(self.size, monomial), *([] if monomial and factor == 1 else [factor])]
            products.append(functools.reduce(functools.partial(self._on_sizes, operator.mul), factors))
        return functools.reduce(functools.partial(self._on_sizes, operator.add), products)

    def _on_sizes(self, op: Any, *args: Any) -> fx.Node:
        examples = [example_of(each) if isinstance(each, fx.Node) else each for each in args]
        if op in (aten.sym_size.int, aten.sym_stride.int):
            example = (examples[0].shape if op is aten.sym_size.int else examples[0].stride())[args[1]]
        else:
            example = op(*examples)
        node = self._add(op, args, {}, example)
        node.meta = {"val": example}  # forward and backward share it
        return node

    def _numbers(self, indices: Sequence[Index]) -> list[Any]:
        return [each if isinstance(each, int) else example_of(self.size(each)) for each in indices]

    def _example(self, layout: Layout, dtype: torch.dtype) -> Any:
        """Each has memory of its own. With symbolic sizes, to copy one is far quicker than to make one."""
        if (layout, dtype) in self._examples:
            return torch_private.fake_in_other_memory(self._examples[layout, dtype])
        made = torch_private.fake_laid_out(self._fake_mode, dtype, *map(self._numbers, layout))
        return self._examples.setdefault((layout, dtype), made)

    def _example_of_view(self, source: Any, layout: Layout, shift: Index) -> Any:
        key = layout, source.dtype, str(source.storage_offset()), shift
        if key in self._examples:
            return torch_private.fake_in_other_memory(self._examples[key], source)
        sizes, strides, (offset,) = map(self._numbers, (*layout, [shift]))
        made = torch_private.fake_view(source, sizes, strides, source.storage_offset() + offset)
        return self._examples.setdefault(key, made)

    def call(self, op: Any, args: Sequence[Any], sizes: Shape, dtype: torch.dtype, /, **named: Any) -> fx.Node:
        """An op with one contiguous result."""
        return self._laid_out(op, args, named, Layout(sizes, row_major_strides(sizes)), dtype)

    def _laid_out(self, op: Any, args: Any, named: dict[str, Any], layout: Layout, dtype: torch.dtype) -> fx.Node:
        node = self._add(op, args, named, self._example(layout, dtype))
        self._layouts[node] = layout
        return node

    def call_for_several(
        self, op: Any, args: Sequence[Any], results: Sequence[tuple[Shape, torch.dtype]], /, **named: Any
    ) -> list[fx.Node]:
        layouts = [Layout(sizes, row_major_strides(sizes)) for sizes, _ in results]
        examples = tuple(self._example(layout, dtype) for layout, (_, dtype) in zip(layouts, results, strict=True))
        node = self._add(op, args, named, examples)
        parts = [self._add(operator.getitem, (node, number), {}, each) for number, each in enumerate(examples)]
        self._layouts.update(zip(parts, layouts, strict=True))
        return parts

    def rows_of(self, mask: fx.Node) -> fx.Node:
        """The positions at which a vector is set. Their number is a new symbol."""
        with self._fake_mode:
            positions = self._add(rows_of, (mask,), {}, rows_of(example_of(mask)))
        count = Symbol(positions.name, 1, hint(self.sizes(mask)[0]))
        self._sizes[count] = self._on_sizes(aten.sym_size.int, positions, 0)
        self._layouts[positions] = Layout((count,), (1,))
        return positions

    def full(self, sizes: Shape, value: float, dtype: torch.dtype) -> fx.Node:
        return self.call(aten.full.default, (list(sizes), value), sizes, dtype, dtype=dtype, device=_CPU)

    def arange(self, length: Index) -> fx.Node:
        return self.call(aten.arange.default, (length,), (length,), torch.int64, dtype=torch.int64, device=_CPU)

    def pointwise(self, op: Any, *args: Any, dtype: torch.dtype | None = None) -> fx.Node:
        """By default the result has the dtype of the last tensor."""
        tensors = list(filter(is_tensor, args))
        ordered = [self.in_order(each) if is_tensor(each) else each for each in args]
        return self.call(op, ordered, self.broadcast(tensors), dtype or dtype_of(tensors[-1]))

    def broadcast(self, tensors: Sequence[fx.Node]) -> Shape:
        shapes = [self.sizes(each) for each in tensors]
        rank = max(map(len, shapes))
        aligned = [(1,) * (rank - len(each)) + each for each in shapes]
        return tuple(next((size for size in each if size != 1), 1) for each in zip(*aligned, strict=True))

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        if dtype_of(x) == dtype:
            return x
        return self.call(aten._to_copy.default, (self.in_order(x),), self.sizes(x), dtype, dtype=dtype)

    def reduce(self, op: Any, x: fx.Node, dims: Sequence[int], dtype: torch.dtype | None = None) -> fx.Node:
        """The result keeps the dimensions."""
        sizes = tuple(1 if dim in dims else size for dim, size in enumerate(self.sizes(x)))
        return self.call(op, (self.in_order(x), list(dims), True), sizes, dtype or dtype_of(x))

    def in_order(self, x: fx.Node) -> fx.Node:
        """It, or a copy if its strides do not fall from first to last. Ops on it then give contiguous results."""
        steps = [typical(stride) for size, stride in zip(*self.layout(x), strict=True) if size != 1 and stride != 0]
        return x if steps == sorted(steps, reverse=True) else self._contiguous(x)

    def _contiguous(self, x: fx.Node) -> fx.Node:
        return self.call(aten.clone.default, (x,), self.sizes(x), dtype_of(x), memory_format=torch.contiguous_format)

    def with_layout(self, x: fx.Node, layout: Layout) -> fx.Node:
        """A new tensor, with exactly these strides. Views in the old graph count on them."""
        if self.layout(x) == layout:
            return x
        named = {"dtype": dtype_of(x), "device": _CPU}
        empty = self._laid_out(aten.empty_strided.default, list(map(list, layout)), named, layout, dtype_of(x))
        return self._laid_out(aten.copy.default, (empty, x), {}, layout, dtype_of(x))

    def _view(self, op: Any, x: fx.Node, args: Sequence[Any], layout: Layout, shift: Index = 0) -> fx.Node:
        node = self._add(op, (x, *args), {}, self._example_of_view(example_of(x), layout, shift))
        self._layouts[node] = layout
        return node

    def reshape(self, x: fx.Node, sizes: Sequence[Index]) -> fx.Node:
        x = self._reshaped.get(x, x)
        if self.sizes(x) == tuple(sizes):
            return x
        if (strides := _strides_of_view(self.layout(x), sizes)) is None:
            x, strides = self._contiguous(x), row_major_strides(sizes)
        view = self._view(aten.view.default, x, [list(sizes)], Layout(tuple(sizes), strides))
        self._reshaped[view] = x
        return view

    def permute(self, x: fx.Node, order: Sequence[int]) -> fx.Node:
        layout = Layout(*(tuple(each[dim] for dim in order) for each in self.layout(x)))
        moving = [dim for dim in order if self.sizes(x)[dim] != 1]
        if moving == sorted(moving):
            return self.reshape(x, layout.sizes)
        return self._view(aten.permute.default, x, [list(order)], layout)

    def expand(self, x: fx.Node, sizes: Shape) -> fx.Node:
        if self.sizes(x) == sizes:
            return x
        own = [(1, 0)] * (len(sizes) - len(self.sizes(x))) + list(zip(*self.layout(x), strict=True))
        strides = tuple(stride if size == new else 0 for (size, stride), new in zip(own, sizes, strict=True))
        return self._view(aten.expand.default, x, [list(sizes)], Layout(sizes, strides))

    def slice(self, x: fx.Node, dim: int, start: Index, length: Index, step: int = 1) -> fx.Node:
        sizes, strides = map(list, self.layout(x))
        if sizes[dim] == length:
            return x
        shift = start * strides[dim]
        sizes[dim] = length
        strides[dim] *= step
        arguments = dim, start, start + length * step, step
        return self._view(aten.slice.Tensor, x, arguments, Layout(tuple(sizes), tuple(strides)), shift)

    def first_along(self, x: fx.Node, dims: Sequence[int]) -> fx.Node:
        """A view that has only the first element along these dimensions."""
        return functools.reduce(lambda view, dim: self.slice(view, dim, 0, 1), dims, x)


def _strides_of_view(layout: Layout, sizes: Sequence[Index]) -> Shape | None:
    """The strides that give a view these sizes, or None if that takes a copy."""
    runs: list[tuple[Index, Index]] = []
    for size, stride in zip(*layout, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    strides: list[Index] = []
    left: Index = 1
    step: Index = 1
    for size in reversed(sizes):
        if size != 1 and left == 1:
            left, step = runs.pop()
        if (rest := exact_quotient(left, size)) is None:
            return None
        strides.insert(0, step)
        left, step = rest, step * size
    return tuple(strides)
