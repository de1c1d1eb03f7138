"""Writes a graph again, with each op that works row by row running on the packed rows that are needed of it."""

import operator
from collections.abc import Iterable
from typing import Any

from torch import fx

from fusewright.demand import regions
from fusewright.demand.axes import Axes, dims_of, without
from fusewright.demand.builder import Builder
from fusewright.demand.facts import FILLS, PRODUCTS, arguments_of, dtype_of, is_tensor, reads_values, with_sources
from fusewright.demand.flows import INDEXING, PERMUTES, Flow, Link, Reshape, Slice, is_view
from fusewright.demand.marks import Marks
from fusewright.demand.ragged import Ragged
from fusewright.demand.reads import Analysis, Read, Work
from fusewright.demand.regions import Part, Region
from fusewright.demand.rows import Rows, are_pairs
from fusewright.ir.algebra.index import product
from fusewright.ir.program import leaves, map_leaves
from fusewright.lowering.nodes import example_of
from fusewright.lowering.table import aten
from fusewright.support import torch_private


def packed_products(analysis: Analysis) -> dict[fx.Node, Part]:
    """The products that need only some of their rows. No other op saves enough to repay packing."""
    facts = analysis.facts
    found = {}
    for node, work in reversed(analysis.work.items()):
        if node.target not in PRODUCTS or node not in facts.from_data or not work.computed or not work.reads:
            continue
        weight = facts.layout(work.reads[1].operand) if len(work.reads) > 1 else None
        if weight is None or node in analysis.attentions.fused or regions.has_pairs(work.computed):
            continue
        is_batched = len(weight.sizes) == 3
        if is_batched and (node.target is not aten.bmm.default or (weight.sizes[0] != 1 and weight.strides[0] != 0)):
            continue
        columns = len(weight.sizes) - 1
        if part := regions.smallest(Part(*each) for each in work.computed.items() if columns not in dims_of(each[0])):
            found[node] = part
    return found


class Packer:
    def __init__(self, analysis: Analysis, products: dict[fx.Node, Part], fake_mode: Any) -> None:
        self._analysis = analysis
        self._facts = analysis.facts
        self._products = products
        self._sets: set[Rows] = {part.rows for part in products.values()}
        self._builder = Builder(self._facts, fake_mode)
        self._marks = Marks(self._builder, self.whole)
        self._ragged = Ragged(self._facts, self._builder, self._marks, self.packed)
        self._whole: dict[fx.Node, fx.Node] = dict(self._builder.inputs)
        self._packed: dict[tuple[fx.Node, Part], fx.Node] = {}
        # The form in which each packed node was computed, and those of the results of an op that has several.
        self._computed: dict[fx.Node, tuple[Part, fx.Node]] = {}
        self._results: dict[fx.Node, list[tuple[Part, fx.Node]]] = {}
        # The nodes that may be wrong outside their demand.
        self._inexact: set[fx.Node] = set()

    def run(self) -> fx.Graph:
        for node in self._facts.nodes:
            if node not in self._whole and node.target is not aten._assert_tensor_metadata.default:
                with self._builder.on_behalf_of(node):
                    self._write(node)
        self._builder.remove_unused()
        return self._builder.graph

    def _write(self, node: fx.Node) -> None:
        work = self._analysis.work.get(node)
        if node in self._facts.early:
            self.whole(node)
        if work is None:
            return
        follows_packing = any(read.operand in self._inexact for read in work.reads)
        waits = is_view(node) and bool(work.demand) and any(read.operand not in self._whole for read in work.reads)
        if not waits and not self._write_packed(node, work, follows_packing):
            self._write_whole(node, work, follows_packing)
        if work.demand and (follows_packing or node not in self._whole):
            self._inexact.add(node)

    def whole(self, node: fx.Node) -> fx.Node:
        """A node as the old graph has it. Early nodes and views are made when they are first wanted."""
        for each in with_sources(node, lambda each: each in self._whole or each in self._computed):
            self._whole[each] = self._copy(each)
        if node not in self._whole:
            part, packed = self._computed[node]
            with self._builder.on_behalf_of(node):
                self._whole[node] = self._as_before(node, self._marks.unpack(packed, part, self._facts.shape(node)))
        return self._whole[node]

    def _copy(self, node: Any) -> fx.Node:
        build = self._builder
        if node in self._facts.early and not reads_values(node) and node.args[0] not in self._facts.early:
            with build.on_behalf_of(node):
                if node.target in FILLS:
                    return self._as_before(
                        node, build.full(self._facts.shape(node), FILLS[node.target], dtype_of(node))
                    )
                size: fx.Node = build.size(self._facts.index(node))
                return size
        return build.copy(node, self.whole)

    def _as_before(self, node: fx.Node, value: fx.Node) -> fx.Node:
        layout = self._facts.layout(node)
        assert layout is not None
        return self._builder.with_layout(value, layout)

    def packed(self, node: fx.Node, part: Part) -> fx.Node:
        if (node, part) not in self._packed:
            with self._builder.on_behalf_of(node if node.op == "call_function" else self._builder.cause):
                found = self._packed_view(node, part) if is_view(node) else None
                self._packed[node, part] = found or self._pack(node, part)
        return self._packed[node, part]

    def _pack(self, node: fx.Node, part: Part) -> fx.Node:
        return self._marks.pack(self.whole(node), part)

    def _packed_view(self, node: fx.Node, part: Part) -> fx.Node | None:
        """The same view of its source's packed form, unless it moves or repeats rows."""
        build = self._builder
        flow = self._analysis.flows.of(node)
        if flow is None or (axes := (link := flow.links[0]).operand_axes(part.axes)) is None:
            return None
        if not isinstance(link, Reshape | Slice) and node.target not in (*PERMUTES, aten.expand.default):
            return None
        source = self.packed(link.operand, Part(axes, part.rows))
        sizes = (build.sizes(source)[0], *without(self._facts.shape(node), part.axes))
        if isinstance(link, Slice):
            source = build.slice(source, link.dim + 1, *link.window[:3])
        elif node.target in PERMUTES:
            source = build.permute(source, [0, *(link.dims[dim] + 1 for dim in range(len(link.dims)))])
        elif not isinstance(link, Reshape):
            source = build.expand(self._with_rank(source, len(sizes)), sizes)
        return build.reshape(source, sizes)

    def _with_rank(self, packed: fx.Node, rank: int) -> fx.Node:
        count, *row = self._builder.sizes(packed)
        return self._builder.reshape(packed, (count, *[1] * (rank - 1 - len(row)), *row))

    def _write_whole(self, node: fx.Node, work: Work, follows_packing: bool) -> None:
        cleared = {read.number: self._read(read, None) for read in work.reads if read.cleared and follows_packing}
        copy = self._builder.copy(node, self.whole)
        for number, operand in cleared.items():
            copy.update_arg(number, operand)
        if follows_packing and work.cleared:
            copy = self._as_before(node, self._cleared(copy, node, work.cleared, None))
        self._whole[node] = copy

    def _read(self, read: Read, part: Part | None) -> fx.Node:
        value = self.whole(read.operand) if part is None else self.packed(read.operand, part)
        if read.operand not in self._inexact:
            return value
        return self._cleared(value, read.operand, read.cleared, part, read.fill)

    def _cleared(self, value: fx.Node, node: fx.Node, region: Region, part: Part | None, fill: float = 0) -> fx.Node:
        """A node's value, whole or packed, with `fill` outside a region."""
        for each in region.items():
            if each != part:
                kept = self._marks.spread(Part(*each), self._facts.shape(node))
                value = self._marks.cleared(value, kept if part is None else self._marks.pack(kept, part), fill)
        return value

    def _write_packed(self, node: Any, work: Work, follows_packing: bool) -> bool:
        """Writes a node in terms of packed rows, if it has such a form."""
        attention = self._analysis.attentions.fused.get(node)
        if attention is not None:
            if not follows_packing or not attention.has_ragged_form or not (work.queries or work.keys):
                return False
            results = self._ragged.attend(attention, work.queries, work.keys)
            if attention.inner:
                self._keep(node, work, *results[0])
            else:
                self._results[node] = results
        elif node.target is operator.getitem and node.args[0] in self._results:
            self._keep(node, work, *self._results[node.args[0]][node.args[1]])
        elif node in self._products:
            self._keep(node, work, self._products[node], self._multiply_rows(node, work, self._products[node]))
        elif (total := self._sum_rows(node, work)) is not None:
            self._whole[node] = self._as_before(node, self._cleared(total, node, work.cleared, None))
        else:
            return self._write_row_by_row(node, work)
        return True

    def _keep(self, node: fx.Node, work: Work, part: Part, packed: fx.Node) -> None:
        packed = self._cleared(packed, node, work.cleared, part)
        self._computed[node] = part, packed
        self._packed[node, part] = packed

    def _choose(self, parts: Iterable[tuple[Axes, Rows]]) -> Part | None:
        return regions.smallest(Part(axes, rows) for axes, rows in parts if rows in self._sets)

    def _write_row_by_row(self, node: Any, work: Work) -> bool:
        is_scores = any(map(are_pairs, work.computed.values())) or node in self._analysis.attentions.softmaxes
        if not work.computed or is_scores or is_view(node) or node.target is operator.getitem:
            return False
        flow = self._analysis.flows.of(node)
        part = self._choose(each for each in work.computed.items() if flow and flow.keeps(each[0]))
        if flow is None or part is None:
            return False
        build = self._builder
        (count,) = build.sizes(self._marks.positions(part.rows))
        links = {link.operand: link for link in flow.links}
        given = arguments_of(node) | flow.dims
        given.pop("memory_format", None)

        def operand(each: Any) -> Any:
            if each not in links:
                return self.whole(each) if isinstance(each, fx.Node) else each
            return build.in_order(self._row_operand(node, flow, links[each], part))

        arguments: Any = {
            name: map_leaves(operand, value)
            for name, value in given.items()
            if name != "index" or node.target not in INDEXING
        }
        if node.target in INDEXING:
            arguments["index"] = self._marks.pack(self._checked_index(node, given), part)
        schema = torch_private.schema(node.target).arguments
        positional = [arguments.pop(each.name) for each in schema if not each.kwarg_only]
        layouts = [
            ((count, *without(self._shape_of(each), part.axes)), each.dtype) for each in leaves(example_of(node))
        ]
        if is_tensor(node):
            self._keep(node, work, part, build.call(node.target, positional, *layouts[0], **arguments))
        else:
            results = build.call_for_several(node.target, positional, layouts, **arguments)
            self._results[node] = [(part, each) for each in results]
        return True

    def _shape_of(self, example: Any) -> Any:
        return tuple(map(self._facts.index, example.shape))

    def _row_operand(self, node: fx.Node, flow: Flow, link: Link, part: Part) -> fx.Node:
        if (axes := link.operand_axes(part.axes)) is not None:
            packed = self.packed(link.operand, Part(axes, part.rows))
            return packed if flow.dims else self._with_rank(packed, len(self._facts.shape(node)) + 1)
        return self._broadcast(link, self._facts.shape(node), part)

    def _broadcast(self, link: Link, shape: Any, part: Part) -> fx.Node:
        """An operand that is the same for some rows, or for all, in a form that broadcasts to the packed result."""
        value = self.whole(link.operand)
        dims = dims_of(part.axes)
        if dims.isdisjoint(link.dims):
            return value
        sizes = tuple(size if dim in dims or dim in link.dims else 1 for dim, size in enumerate(shape))
        return self._marks.pack(self._builder.expand(value, sizes), part)

    def _checked_index(self, node: fx.Node, given: dict[str, Any]) -> fx.Node:
        """The same index, after a lookup that raises if it is bad in any row."""
        build = self._builder
        index = self.whole(given["index"])
        valid = build.arange(self._facts.shape(given["self"])[given["dim"]])
        return build.call(
            aten.gather.default,
            (build.expand(valid, (*build.sizes(index)[:-1], *build.sizes(valid))), -1, index),
            build.sizes(index),
            dtype_of(valid),
        )

    def _multiply_rows(self, node: Any, work: Work, part: Part) -> fx.Node:
        build = self._builder
        left = self._read(work.reads[0], part)
        right = self._read(work.reads[1], None)
        *rows, depth = build.sizes(left)
        columns = build.sizes(right)[-1]
        operands = [
            build.reshape(left, (product(rows), depth)),
            build.reshape(build.first_along(right, range(len(build.sizes(right)) - 2)), (depth, columns)),
        ]
        if node.target is aten.addmm.default:
            link = self._analysis.flows.broadcast_link(node.args[0], self._facts.shape(node))
            bias = self.whole(node.args[0])
            if link is not None and 0 in link.dims:
                bias = self.packed(node.args[0], part)
                bias = build.reshape(bias, (product(rows), build.sizes(bias)[-1]))
            operands.insert(0, bias)
        op = aten.mm.default if len(operands) == 2 else node.target
        result = build.call(op, operands, (product(rows), columns), dtype_of(node), **node.kwargs)
        return build.reshape(result, (*rows, columns))

    def _sum_rows(self, node: Any, work: Work) -> fx.Node | None:
        """A sum over rows of which only the packed ones are not zero, as is the gradient of a weight or a bias."""
        build = self._builder
        if node.target is aten.mm.default and len(work.reads) == 2 and work.reads[0].cleared:
            left, right = work.reads
            part = self._choose(each for each in left.cleared.items() if dims_of(each[0]) == {1})
            in_right = part and Part(tuple(axis._replace(dim=0) for axis in part.axes), part.rows)
            if part is None or in_right is None or right.cleared.get(in_right.axes) != part.rows:
                return None
            rows, columns = self._facts.shape(node)
            factors = [build.permute(self._read(left, part), (0, 2, 1)), self._read(right, in_right)]
            depth = product(build.sizes(factors[0])[:2])
            first, second = (build.reshape(each, (depth, build.sizes(each)[2])) for each in factors)
            return build.call(node.target, (build.permute(first, (1, 0)), second), (rows, columns), dtype_of(node))
        if node.target is aten.sum.dim_IntList and (flow := self._analysis.flows.of(node)) is not None:
            (link,) = flow.links
            support = self._analysis.supports.of(link.operand)
            part = self._choose(each for each in support.items() if dims_of(each[0]).isdisjoint(link.dims.values()))
            if part is None:
                return None
            packed = self.packed(link.operand, part)
            dims = [0, *(dim + len(build.sizes(packed)) for dim in flow.dims["dim"])]
            total = build.reduce(node.target, build.cast(packed, dtype_of(node)), dims)
            return build.reshape(total, self._facts.shape(node))
        return None
