"""Gives each value of the old graph in the form that a reader wants: whole, or packed by some set of rows."""

from typing import Any

from torch import fx

from fusewright.demand.axes import Shape, dims_of, without
from fusewright.demand.builder import Builder
from fusewright.demand.facts import arguments_of, dtype_of, fill_of, is_tensor, reads_values, with_sources
from fusewright.demand.flows import INDEXING, PERMUTES, Flow, Link, Reshape, Slice, is_pointwise, is_view
from fusewright.demand.marks import Marks
from fusewright.demand.reads import Analysis
from fusewright.demand.regions import Part, Region
from fusewright.ir.program import leaves, map_leaves
from fusewright.lowering.nodes import example_of
from fusewright.lowering.table import aten
from fusewright.support import torch_private


class Forms:
    """Early nodes and views are made when they are first wanted. Any other is given, in one form, in its turn."""

    def __init__(self, analysis: Analysis, builder: Builder) -> None:
        self.marks = Marks(builder, self.whole, analysis.scores.peak)
        self._facts = analysis.facts
        self._flows = analysis.flows
        self._builder = builder
        self._whole: dict[fx.Node, fx.Node] = dict(builder.inputs)
        self._packed: dict[tuple[fx.Node, Part], fx.Node] = {}
        self._computed_on: dict[fx.Node, Part] = {}

    def is_whole(self, node: fx.Node) -> bool:
        return node in self._whole

    def give(self, node: fx.Node, value: fx.Node, part: Part | None = None) -> None:
        if part is None:
            self._whole[node] = value
        else:
            self._computed_on[node] = part
            self._packed[node, part] = value

    def whole(self, node: fx.Node) -> fx.Node:
        for each in with_sources(node, lambda source: source in self._whole or source in self._computed_on):
            self._whole[each] = self._copy(each)
        if node not in self._whole:
            part = self._computed_on[node]
            with self._builder.on_behalf_of(node):
                unpacked = self.marks.unpack(self._packed[node, part], part, self._facts.shape(node))
                self._whole[node] = self.laid_out_as(node, unpacked)
        return self._whole[node]

    def _copy(self, node: Any) -> fx.Node:
        build = self._builder
        if node not in self._facts.early or reads_values(node) or node.args[0] in self._facts.early:
            return build.copy(node, self.whole)
        # It would unpack a tensor only to learn its sizes.
        with build.on_behalf_of(node):
            if (fill := fill_of(node)) is not None:
                return self.laid_out_as(node, build.full(self._facts.shape(node), fill, dtype_of(node)))
            size: fx.Node = build.size(self._facts.index(node))
            return size

    def laid_out_as(self, node: fx.Node, value: fx.Node) -> fx.Node:
        layout = self._facts.layout(node)
        assert layout is not None
        return self._builder.with_layout(value, layout)

    def cleared(self, value: fx.Node, node: fx.Node, region: Region, part: Part | None, fill: float = 0) -> fx.Node:
        """A node's value, whole or packed, with `fill` outside a region."""
        for each in map(Part._make, region.items()):
            if each != part:
                kept = self.marks.spread(each, self._facts.shape(node))
                value = self.marks.cleared(value, kept if part is None else self.marks.pack(kept, part), fill)
        return value

    def packed(self, node: fx.Node, part: Part) -> fx.Node:
        if (node, part) not in self._packed:
            with self._builder.on_behalf_of(node if node.op == "call_function" else self._builder.cause):
                self._packed[node, part] = self._pack(node, part)
        return self._packed[node, part]

    def _pack(self, node: fx.Node, part: Part) -> fx.Node:
        flow = self._flows.of(node)
        if flow is not None and is_view(node) and (view := self._view_of_packed(node, flow.links[0], part)):
            return view
        if flow is not None and node in self._facts.early and is_pointwise(node):
            # Such as a comparison of each label with each class, which is far larger than its operands.
            if all(self._facts.shape(link.operand) != self._facts.shape(node) for link in flow.links):
                return self.row_by_row(node, flow, part)[0]
        return self.marks.pack(self.whole(node), part)

    def _view_of_packed(self, node: fx.Node, link: Link, part: Part) -> fx.Node | None:
        """The same view of its source's packed form, unless it moves or repeats rows."""
        build = self._builder
        is_known = isinstance(link, Reshape | Slice) or node.target in (*PERMUTES, aten.expand.default)
        if not is_known or (axes := link.operand_axes(part.axes)) is None:
            return None
        view = self.packed(link.operand, Part(axes, part.rows))
        sizes = (build.sizes(view)[0], *without(self._facts.shape(node), part.axes))
        if isinstance(link, Slice):
            view = build.slice(view, link.dim + 1, link.window.start, link.window.length, link.window.step)
        elif node.target in PERMUTES:
            view = build.permute(view, [0, *(link.dims[dim] + 1 for dim in range(len(link.dims)))])
        elif node.target is aten.expand.default:
            view = build.expand(self._with_rank(view, len(sizes)), sizes)
        return build.reshape(view, sizes)

    def _with_rank(self, packed: fx.Node, rank: int) -> fx.Node:
        count, *row = self._builder.sizes(packed)
        return self._builder.reshape(packed, (count, *[1] * (rank - 1 - len(row)), *row))

    def row_by_row(self, node: fx.Node, flow: Flow, part: Part) -> list[fx.Node]:
        """The results of the same op on packed operands."""
        build = self._builder
        given = arguments_of(node) | flow.dims
        given.pop("memory_format", None)
        links = {link.operand: link for link in flow.links}
        if "tensors" in given:
            given["tensors"] = [link.operand for link in flow.links]

        def operand(each: Any) -> Any:
            if not isinstance(each, fx.Node):
                return each
            return build.in_order(self._operand(node, links[each], part)) if each in links else self.whole(each)

        arguments = {name: map_leaves(operand, value) for name, value in given.items()}
        if node.target in INDEXING:
            arguments["index"] = self.marks.pack(self._checked_index(given), part)
        positional = [
            arguments.pop(each.name) for each in torch_private.schema(node.target).arguments if not each.kwarg_only
        ]
        (count,) = build.sizes(self.marks.positions(part.rows))
        examples: list[Any] = list(leaves(example_of(node)))
        results = [((count, *without(self._shape_of(each), part.axes)), each.dtype) for each in examples]
        if is_tensor(node):
            return [build.call(node.target, positional, *results[0], **arguments)]
        return build.call_for_several(node.target, positional, results, **arguments)

    def _shape_of(self, example: Any) -> Shape:
        layout = self._facts.layout_of(example)
        assert layout is not None
        return layout.sizes

    def _operand(self, node: fx.Node, link: Link, part: Part) -> fx.Node:
        shape = self._facts.shape(node)
        if (axes := link.operand_axes(part.axes)) is not None:
            packed = self.packed(link.operand, Part(axes, part.rows))
            return self._with_rank(packed, len(shape) + 1) if is_pointwise(node) else packed
        # It is broadcast along some of the axes, as are positions along a batch, or along all.
        dims = dims_of(part.axes)
        if dims.isdisjoint(link.dims):
            return self.whole(link.operand)
        sizes = tuple(size if dim in dims or dim in link.dims else 1 for dim, size in enumerate(shape))
        return self.marks.pack(self._builder.expand(self.whole(link.operand), sizes), part)

    def _checked_index(self, given: dict[str, Any]) -> fx.Node:
        """The same index, after a lookup that raises if it is bad in any row."""
        build = self._builder
        index = self.whole(given["index"])
        valid = build.arange(self._facts.shape(given["self"])[given["dim"]])
        for_each_row = build.expand(valid, (*build.sizes(index)[:-1], *build.sizes(valid)))
        return build.call(aten.gather.default, (for_each_row, -1, index), build.sizes(index), dtype_of(valid))
