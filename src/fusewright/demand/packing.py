"""Writes a graph again, with each op that works row by row running on the packed rows that are needed of it."""

import operator
from collections.abc import Iterable
from typing import Any

from torch import fx

from fusewright.demand import regions
from fusewright.demand.axes import Axes, dims_of, moved
from fusewright.demand.builder import Builder
from fusewright.demand.facts import PRODUCTS, dtype_of, is_tensor
from fusewright.demand.flows import is_view, operands_of
from fusewright.demand.forms import Forms
from fusewright.demand.products import product_of
from fusewright.demand.ragged import Ragged
from fusewright.demand.reads import Analysis, Read, Work
from fusewright.demand.regions import Part, Region
from fusewright.demand.rows import Rows
from fusewright.ir.algebra.index import product
from fusewright.lowering.table import aten


def packed_products(analysis: Analysis) -> dict[fx.Node, Part]:
    """The products that need only some of their rows. No other op saves enough to repay packing."""
    facts = analysis.facts
    found = {}
    for node, work in reversed(analysis.work.items()):
        if (
            node.target not in PRODUCTS
            or node not in facts.from_data
            or not work.computed
            or not product_of(node, facts)
        ):
            continue
        weight = facts.layout(work.reads[1].operand) if facts.has_elements(*node.all_input_nodes) else None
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
        self._forms = Forms(analysis, self._builder)
        self._ragged = Ragged(self._facts, self._builder, self._forms)
        # For each packed op that has several results, those.
        self._results: dict[fx.Node, list[tuple[Part, fx.Node]]] = {}
        # The nodes that may be wrong outside their demand.
        self._inexact: set[fx.Node] = set()

    def run(self) -> fx.Graph:
        for node in self._facts.nodes:
            if node in self._facts.early:
                self._forms.whole(node)
            elif node.op != "placeholder" and node.target is not aten._assert_tensor_metadata.default:
                if (work := self._analysis.work.get(node)) is not None:
                    with self._builder.on_behalf_of(node):
                        self._write(node, work)
        self._builder.remove_unused()
        return self._builder.graph

    def _write(self, node: fx.Node, work: Work) -> None:
        reads_inexact = any(read.operand in self._inexact for read in work.reads)
        waits = is_view(node) and not all(self._forms.is_whole(read.operand) for read in work.reads)
        if not waits and not self._write_packed(node, work, reads_inexact):
            self._write_whole(node, work, reads_inexact)
        if work.demand and (reads_inexact or not self._forms.is_whole(node)):
            self._inexact.add(node)

    def _write_whole(self, node: fx.Node, work: Work, reads_inexact: bool) -> None:
        cleared = {read.number: self._read(read) for read in work.reads if read.cleared and reads_inexact}
        copy = self._builder.copy(node, self._forms.whole)
        for number, operand in cleared.items():
            copy.update_arg(number, operand)
        self._give(node, work.cleared if reads_inexact else {}, copy)

    def _give(self, node: fx.Node, kept: Region, value: fx.Node, part: Part | None = None) -> None:
        """Records a node's value, whole or packed, after setting it to zero outside a region."""
        cleared = self._forms.cleared(value, node, kept, part)
        is_new = part is None and cleared is not value
        self._forms.give(node, self._forms.laid_out_as(node, cleared) if is_new else cleared, part)

    def _read(self, read: Read, part: Part | None = None) -> fx.Node:
        value = self._forms.whole(read.operand) if part is None else self._forms.packed(read.operand, part)
        # Zeros only stand in for values that may be wrong. Any other fill makes up for those of another operand too.
        if read.operand not in self._inexact and read.fill == 0:
            return value
        return self._forms.cleared(value, read.operand, read.cleared, part, read.fill)

    def _write_packed(self, node: Any, work: Work, reads_inexact: bool) -> bool:
        """Writes a node in terms of packed rows, if it has such a form."""
        if node.target is operator.getitem:
            source, number = node.args
            results = [self._results[source][number]] if source in self._results else []
        elif (attention := self._analysis.attentions.fused.get(node)) is not None:
            is_ragged = reads_inexact and attention.has_ragged_form and (work.queries or work.keys)
            results = self._ragged.attend(attention, work.queries, work.keys) if is_ragged else []
        elif node in self._products:
            results = [(self._products[node], self._multiply_rows(node, work, self._products[node]))]
        elif (total := self._multiply_along_rows(node, work) or self._sum_along_rows(node)) is not None:
            self._give(node, work.cleared, self._forms.laid_out_as(node, total))
            return True
        else:
            results = self._row_by_row(node, work)
        if results and is_tensor(node):
            part, packed = results[0]
            self._give(node, work.cleared, packed, part)
        elif results:
            self._results[node] = results
        return bool(results)

    def _choose(self, parts: Iterable[tuple[Axes, Rows]]) -> Part | None:
        """The smallest that some product is packed by."""
        return regions.smallest(Part(axes, rows) for axes, rows in parts if rows in self._sets)

    def _row_by_row(self, node: fx.Node, work: Work) -> list[tuple[Part, fx.Node]]:
        # Scores lie between two products that take them whole.
        is_scores = regions.has_pairs(work.computed) or node in self._analysis.attentions.softmaxes
        if not work.computed or is_scores or is_view(node) or (flow := self._analysis.flows.of(node)) is None:
            return []
        if not self._facts.has_elements(node, *operands_of(node)):
            return []
        part = self._choose((axes, rows) for axes, rows in work.computed.items() if flow.keeps(axes))
        return [] if part is None else [(part, each) for each in self._forms.row_by_row(node, flow, part)]

    def _multiply_rows(self, node: Any, work: Work, part: Part) -> fx.Node:
        build = self._builder
        left = self._read(work.reads[0], part)
        right = self._read(work.reads[1])
        *rows, depth = build.sizes(left)
        *batch, _, columns = build.sizes(right)
        operands = [
            build.reshape(left, (product(rows), depth)),
            build.reshape(build.first_along(right, range(len(batch))), (depth, columns)),
        ]
        op = aten.mm.default
        if node.target is aten.addmm.default:
            op = node.target
            operands.insert(0, self._bias(node, part))
        result = build.call(op, operands, (product(rows), columns), dtype_of(node), **node.kwargs)
        return build.reshape(result, (*rows, columns))

    def _bias(self, node: Any, part: Part) -> fx.Node:
        shape = self._facts.shape(node.args[0])
        if len(shape) < 2 or shape[0] == 1:
            return self._forms.whole(node.args[0])
        packed = self._forms.packed(node.args[0], part)
        return self._builder.reshape(packed, (product(self._builder.sizes(packed)[:-1]), shape[1]))

    def _multiply_along_rows(self, node: fx.Node, work: Work) -> fx.Node | None:
        """A product that sums over rows of which only the packed ones are not zero, as for the gradient of a weight."""
        build = self._builder
        if node.target is not aten.mm.default or len(work.reads) != 2:
            return None
        left, right = work.reads
        part = self._choose((axes, rows) for axes, rows in right.cleared.items() if dims_of(axes) == {0})
        if part is None or (in_left := moved(part.axes, {0: 1})) is None or left.cleared.get(in_left) != part.rows:
            return None
        rows, columns = self._facts.shape(node)
        first = build.permute(self._read(left, Part(in_left, part.rows)), (0, 2, 1))
        depth = product(build.sizes(first)[:2])
        first = build.permute(build.reshape(first, (depth, rows)), (1, 0))
        second = build.reshape(self._read(right, part), (depth, columns))
        return build.call(node.target, (first, second), (rows, columns), dtype_of(node))

    def _sum_along_rows(self, node: fx.Node) -> fx.Node | None:
        """The same for a plain sum, as for the gradient of a bias."""
        build = self._builder
        if node.target is not aten.sum.dim_IntList or (flow := self._analysis.flows.of(node)) is None:
            return None
        (link,) = flow.links
        support = self._analysis.supports.of(link.operand)
        part = self._choose(each for each in support.items() if dims_of(each[0]).isdisjoint(link.dims.values()))
        if part is None:
            return None
        packed = build.cast(self._forms.packed(link.operand, part), dtype_of(node))
        dims = [0, *(dim + len(build.sizes(packed)) for dim in flow.dims["dim"])]
        return build.reshape(build.reduce(node.target, packed, dims), self._facts.shape(node))
