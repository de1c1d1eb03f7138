"""The backward analysis. A value's *demand* is a region outside which no result depends on it.

Outside its demand, a value may hold anything, even NaN. So an op that only multiplies such elements by zero must be
given zeros in their place, and one that is known to be zero there must be set to zero.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx

from fusewright.demand import regions
from fusewright.demand.attention import LOG_SUM_EXP, SAVED, Attention, Attentions, Tokens
from fusewright.demand.axes import Shape
from fusewright.demand.facts import PRODUCTS, Facts, arguments_of, dtype_of, is_tensor, reads_values
from fusewright.demand.flows import INDEXING, LOSSES, Flows, Link, is_view, ops
from fusewright.demand.masks import Masks
from fusewright.demand.products import product_of, projected
from fusewright.demand.regions import Region
from fusewright.demand.scores import Scores
from fusewright.demand.support import MASKED_FILLS, Supports
from fusewright.lowering.table import aten

_READ_AT_INDICES = ops("index.Tensor _unsafe_index.Tensor index_select gather")
_READ_STORAGE = ops("as_strided as_strided_copy as_strided_scatter")


class Read(NamedTuple):
    """The part of an operand that an op depends on. Outside `cleared`, argument `number` must hold `fill`.

    Written-out attention has no such arguments. It is packed whenever one would need clearing.
    """

    operand: fx.Node
    region: Region
    cleared: Region = {}  # noqa: RUF012
    number: int = 0
    fill: float = 0


@dataclass
class Work:
    """What is needed of a node. It is computed in `computed`, and must be set to zero outside `cleared`."""

    demand: Region
    computed: Region
    cleared: Region = field(default_factory=dict)
    reads: list[Read] = field(default_factory=list)
    queries: Tokens | None = None
    keys: Tokens | None = None


class Analysis:
    """`work` has an entry for each node that is not early, in reverse order.

    `tokens` gives the sequences and their length, if backward is to look for those that are given no gradient.
    """

    def __init__(self, facts: Facts, tokens: Shape | None = None) -> None:
        self.facts = facts
        self.flows = Flows(facts)
        self.masks = Masks(facts, self.flows)
        self.scores = Scores(facts, self.flows, self.masks)
        self.attentions = Attentions(facts, self.scores)
        self.supports = Supports(facts, self.flows, self.masks, self.attentions, tokens)
        self.work: dict[fx.Node, Work] = {}
        demands: dict[fx.Node, Region] = {}
        for node in reversed(facts.nodes):
            is_bypassed = is_view(node) and node not in demands
            if node in facts.early or node in self.attentions.inner or is_bypassed:
                continue
            work = self.work[node] = self._work(node, demands.get(node, {}))
            for read in work.reads:
                region = read.region
                if read.operand not in facts.gradients:  # forward cannot know which rows backward will need
                    region = {axes: rows for axes, rows in region.items() if not rows.is_from_gradients}
                demands[read.operand] = regions.union(demands.get(read.operand, region), region)

    def _work(self, node: fx.Node, demand: Region) -> Work:
        work = Work(demand, demand)
        if node in self.attentions.fused:
            self._attend(self.attentions.fused[node], work)
            return work
        if not is_view(node) and node.op == "call_function" and node.all_input_nodes:
            work.computed = regions.intersection(demand, self.supports.of(node))
            work.cleared = {axes: rows for axes, rows in work.computed.items() if demand.get(axes) != rows}
        work.reads = self._reads(node, work) if node.op == "call_function" else []
        if reads_values(node) and not (work.reads and is_view(node)):
            partly_read = {read.operand for read in work.reads}
            work.reads += [Read(each, {}) for each in node.all_input_nodes if each not in partly_read]
        return work

    def _reads(self, node: Any, work: Work) -> list[Read]:
        """An operand that is left out is read whole."""
        op = node.target
        computed = work.computed
        if op in PRODUCTS:
            return self._multiply(node, computed)
        if op in LOSSES:
            return [Read(node.args[0], self._labelled(node, computed))]
        if op in _READ_STORAGE:
            return [Read(each, {}) for each in _with_bases(node.args[0])]
        if op is aten.mv.default and self.facts.is_sized(node, node.args[0]):
            return [Read(node.args[0], computed)]
        if op is aten.masked_select.default and self.facts.is_sized(*node.args):
            is_alike = len(self.facts.shape(node.args[1])) <= len(shape := self.facts.shape(node.args[0]))
            link = self.flows.broadcast_link(node.args[1], shape) if is_alike else None
            return [Read(node.args[0], self.masks.where(node.args[1], node, link))]
        if op is aten.index_put.default and not arguments_of(node)["accumulate"]:
            return [Read(node.args[0], self.masks.chosen(node, inverted=True)), Read(node.args[2], {})]
        flow = self.flows.of(node)
        links = flow.links if flow else []
        reads = [Read(link.operand, projected(computed, link, self.attentions)) for link in links]
        # An index is checked in every row.
        whole_index = [Read(node.args[2], {})] if op in INDEXING else []
        if op in _READ_AT_INDICES:
            along = reads[0].region if reads else {}
            return [Read(node.args[0], regions.intersection(along, self.masks.indexed(node))), *whole_index]
        if node in self.attentions.softmaxes:
            visible = dict([self.attentions.softmaxes[node]])
            work.cleared = {}
            return [Read(node.args[0], regions.intersection(visible, reads[0].region), visible, fill=-math.inf)]
        if flow is not None and (op is aten.where.self or op in MASKED_FILLS):
            return self._select(node, work)
        if op is aten.add.Tensor and len(links) == 2 and not node.kwargs and not regions.has_pairs(computed):
            return self._add(node, links, computed) or reads
        return reads + whole_index

    def _select(self, node: Any, work: Work) -> list[Read]:
        reads = []
        for number, operand in enumerate(node.args):
            if is_tensor(operand) and (link := self.flows.broadcast_link(operand, self.facts.shape(node))):
                is_mask = number == (0 if node.target is aten.where.self else 1)
                # Scores are read where the softmax says, which is the same for all layers.
                selected = {} if is_mask or regions.has_pairs(work.computed) else self.supports.selected(node, number)
                reads.append(Read(operand, link.pull(regions.intersection(work.computed, selected))))
                work.cleared = {axes: rows for axes, rows in work.cleared.items() if selected.get(axes) != rows}
        return reads

    def _add(self, node: Any, links: list[Link], computed: Region) -> list[Read]:
        """Whatever is added to minus infinity is lost, as before a maximum."""
        for number, (addend, bias) in enumerate((links, links[::-1])):
            source = _with_bases(bias.operand)[-1]
            is_selection = source.target in (aten.where.self, *MASKED_FILLS) and source in self.facts.early
            if is_selection and -math.inf in map(self.facts.constant, source.args):
                finite = self.masks.where(bias.operand, node, bias, value=-math.inf)
                region = regions.intersection(computed, finite)
                cleared = {axes: rows for axes, rows in region.items() if computed.get(axes) != rows}
                return [Read(addend.operand, addend.pull(region), addend.pull(cleared), number)]
        return []

    def _labelled(self, node: fx.Node, of_losses: Region) -> Region:
        """The scores whose loss is read, and whose label is not ignored."""
        given = arguments_of(node)
        scores, labels, ignored = given["self"], given["target"], given["ignore_index"]
        if not self.facts.is_sized(scores, labels) or not isinstance(ignored, int) or not dtype_of(labels).is_signed:
            return {}
        shape = self.facts.shape(scores)
        dims = [dim for dim in range(len(shape)) if dim != 1]
        if len(shape) < 2 or self.facts.shape(labels) != tuple(shape[dim] for dim in dims):
            return {}
        link = Link(labels, {dim: own for own, dim in enumerate(dims)})
        return regions.intersection(link.push(of_losses), self.masks.where(labels, node, link, value=ignored))

    def _multiply(self, node: Any, computed: Region) -> list[Read]:
        if (product := product_of(node, self.facts)) is None:
            return []
        space = of_result = product.result.push(computed)
        for support in self.supports.of_operands(node, product):
            space = regions.intersection(space, support)
        reads = []
        for number, link in enumerate((product.left, product.right), len(node.args) - 2):
            region = projected(space, link, self.attentions)
            unread = link.pull(of_result)
            cleared = {axes: rows for axes, rows in region.items() if unread.get(axes) != rows}
            reads.append(Read(link.operand, region, cleared, number))
        if len(node.args) == 3:
            bias = self.flows.broadcast_link(node.args[0], self.facts.shape(node))
            reads.append(Read(node.args[0], bias.pull(computed) if bias else {}))
        return reads

    def _attend(self, attention: Attention, work: Work) -> None:
        found = self.attentions
        work.queries = (
            self.supports.graded_queries(attention) if attention.saved else found.queries(attention, work.demand)
        )
        work.keys = found.keys(attention, work.queries)
        written_out = {"query": attention.query, "key": attention.key, "value": attention.value}
        for number, (name, operand) in enumerate(
            (written_out if attention.inner else arguments_of(attention.node)).items()
        ):
            if name in ("key", "value", "key_bits"):
                region = found.region(attention, operand, work.keys, is_key=name == "key")
                work.reads.append(Read(operand, region, region, number))
            elif name in ("query", "query_bits", *SAVED):
                # Forward, a query affects only its own result.
                region = found.region(attention, operand, work.queries)
                # Backward takes `exp(score - log_sum_exp)`, which for a skipped query must be 0, whatever its score.
                fill = math.inf if name in LOG_SUM_EXP else 0
                work.reads.append(Read(operand, region, region if attention.saved else {}, number, fill))


def _with_bases(view: fx.Node) -> list[fx.Node]:
    """A view, and each that it was taken of, back to the tensor whose storage it is."""
    chain = [view]
    while is_view(chain[-1]) or getattr(chain[-1].target, "is_view", False):
        chain.append(chain[-1].all_input_nodes[0])
    return chain
