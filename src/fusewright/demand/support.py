"""The forward analysis. A value's *support* is a region outside which it is zero.

It takes zero times anything to be zero. So a NaN or an infinity that would only be multiplied by zero is lost.
"""

import functools
import math
import operator
from typing import Any

from torch import fx

from fusewright.demand import regions
from fusewright.demand.attention import Attention, Attentions, Tokens
from fusewright.demand.axes import Shape, whole
from fusewright.demand.facts import Facts, arguments_of, is_tensor
from fusewright.demand.flows import Flows, Link, is_pointwise, is_view, operands_of, ops
from fusewright.demand.masks import Masks
from fusewright.demand.products import Product, product_of, projected
from fusewright.demand.regions import Region
from fusewright.demand.rows import Graded, Visible, Where, WithEmpty
from fusewright.ir.algebra.index import Index
from fusewright.lowering.table import aten

SUMS = ops("sum.dim_IntList mean.dim")
MASKED_FILLS = ops("masked_fill.Scalar masked_fill.Tensor")
# Each gives zero where its first operand is zero.
_LINEAR_IN_FIRST = SUMS | ops(
    "neg _to_copy gelu_backward silu_backward tanh_backward sigmoid_backward threshold_backward mish_backward "
    "cumsum flip roll index_select"
)
# Each gives zero where all its operands are zero.
_ADDITIVE = ops("add.Tensor sub.Tensor cat stack slice_scatter select_scatter")
_SCATTERS = ops("index_put _unsafe_index_put index_add scatter_add scatter.src")
# A negative number times zero is -0.0. These tell that from 0.0, in the arguments with these numbers.
_SEE_SIGNED_ZEROS = {
    aten.atan2: (0, 1),
    aten.copysign: (1,),
    aten.signbit: (0,),
    aten.div: (1,),
    aten.floor_divide: (1,),
    aten.addcdiv: (2,),
    aten.reciprocal: (0,),
    aten.rsqrt: (0,),
    aten.pow: (0,),
}
_FORGET_SIGNED_ZEROS = ops("abs exp sigmoid cos")


class Supports:
    def __init__(self, facts: Facts, flows: Flows, masks: Masks, attentions: Attentions, tokens: Shape | None) -> None:
        self._facts = facts
        self._flows = flows
        self._masks = masks
        self._attentions = attentions
        self._found: dict[fx.Node, Region] = {} if tokens is None else self._of_given_gradients(*tokens)
        late = [node for node in facts.nodes if node.op == "call_function" and node not in facts.early]
        signed = _with_telling_signs(late)
        for node in late:
            if node in signed:
                continue
            if is_tensor(node) and facts.is_sized(node) and (region := self._find(node)):
                self._found[node] = region

    def _of_given_gradients(self, sequences: Index, length: Index) -> dict[fx.Node, Region]:
        found = []
        for node in self._facts.nodes:
            if node.op == "placeholder" and node in self._facts.gradients and self._facts.has_elements(node):
                shape = self._facts.shape(node)
                if shape[:1] == (sequences * length,):
                    found.append((node, whole(shape, [0])))
                elif shape[:1] == (sequences,) and length in shape[1:]:
                    found.append((node, whole(shape, [0, shape.index(length, 1)])))
        return {node: {axes: Graded(found[0][0], tuple(found))} for node, axes in found}

    def of(self, node: Any) -> Region:
        return self._found.get(node, {}) if isinstance(node, fx.Node) else {}

    def graded_queries(self, backward: Attention) -> Tokens | None:
        """The queries whose results have a gradient."""
        return self._attentions.queries(backward, self.of(backward.saved[0]))

    def selected(self, node: Any, operand: int) -> Region:
        """Where a `where` or a `masked_fill` takes its operand with this number."""
        is_where = node.target is aten.where.self
        mask = node.args[0 if is_where else 1]
        link = self._flows.broadcast_link(mask, self._facts.shape(node))
        found = self._masks.where(mask, node, link, equals=operand == (2 if is_where else 0))
        return {axes: self._attentions.widened(rows, rows) for axes, rows in found.items() if isinstance(rows, Where)}

    def _find(self, node: Any) -> Region:
        op = node.target
        if node in self._attentions.softmaxes:
            return dict([self._attentions.softmaxes[node]])
        if op is operator.getitem and not is_view(node):
            return self._part_of_results(*node.args)
        if op in (aten.mm.default, aten.bmm.default):
            return self._product(node)
        if op in _SCATTERS and self._facts.constant(node.args[0]) == 0:
            along = self._passed(node, node.args[3]) if op in ops("scatter_add scatter.src") else {}
            return regions.intersection(self._masks.indexed(node), along)
        if op is aten.index_put.default and self._facts.constant(node.args[2]) == 0 and not any(node.args[3:]):
            return regions.intersection(self.of(node.args[0]), self._masks.chosen(node, inverted=True))
        if is_view(node):
            flow = self._flows.of(node)
            return flow.links[0].push(self.of(flow.links[0].operand)) if flow else {}
        if op in _LINEAR_IN_FIRST:
            return self._passed(node, node.args[0])
        if op in _ADDITIVE:
            operands = operands_of(node) if op in ops("cat stack") else node.args[:2]
            return self._any_of(node, operands)
        if op is aten.constant_pad_nd.default and arguments_of(node)["value"] == 0:
            return self._passed(node, node.args[0])
        if op in ops("mul.Tensor mul.Scalar"):
            return regions.intersection(self._factor(node, *node.args), self._factor(node, *node.args[::-1]))
        if op in ops("div.Tensor div.Scalar"):
            return self._passed(node, node.args[0]) if self._keeps_zeros(*node.args) and node.args[1] != 0 else {}
        if op is aten.where.self or op in MASKED_FILLS:
            return self._selection(node)
        return {}

    def _passed(self, node: fx.Node, operand: Any) -> Region:
        """The part of the result that an operand's support goes into."""
        flow = self._flows.of(node)
        pushed = [link.push(self.of(operand)) for link in (flow.links if flow else ()) if link.operand is operand]
        return functools.reduce(regions.union, pushed) if pushed else {}

    def _any_of(self, node: fx.Node, operands: Any) -> Region:
        nonzero = [self._passed(node, each) for each in operands if self._facts.constant(each) != 0]
        return functools.reduce(regions.union, nonzero) if nonzero else {}

    def _keeps_zeros(self, operand: Any, factor: Any) -> bool:
        """Whether to count on a factor or a divisor leaving zeros as they are.

        In forward, a model may divide by the length of a sequence that is all padding, and eager then gives NaN.
        """
        return operand in self._facts.gradients or (isinstance(factor, int | float) and math.isfinite(factor))

    def _factor(self, node: fx.Node, factor: Any, other: Any) -> Region:
        if not is_tensor(factor) or self._flows.of(node) is None:
            return {}
        if self._masks.is_factor_mask(factor, node):
            return self._multiplied_by(factor, node, self._flows.broadcast_link(factor, self._facts.shape(node)))
        passed = self._passed(node, factor)
        return {
            axes: rows for axes, rows in passed.items() if isinstance(rows, Visible) or self._keeps_zeros(factor, other)
        }

    def _selection(self, node: Any) -> Region:
        if self._flows.of(node) is None:
            return {}
        numbers = (1, 2) if node.target is aten.where.self else (0, 2)
        nonzero = [number for number in numbers if self._facts.constant(node.args[number]) != 0]
        found = self._any_of(node, [node.args[number] for number in nonzero])
        if len(nonzero) == 1 and not regions.has_pairs(found):
            return regions.intersection(found, self.selected(node, nonzero[0]))
        return found

    def of_operands(self, node: fx.Node, product: Product) -> list[Region]:
        """For each operand, the part of a product's space outside which to count on its being zero.

        In forward, the other may be the NaN weights of a sequence that is all padding, and zeros do not hide those.
        """
        found = []
        for link, other in ((product.left, product.right), (product.right, product.left)):
            support = self._of_operand(link)
            if node not in self._facts.gradients and other.operand not in self._facts.early:
                support = {axes: rows for axes, rows in support.items() if rows.has_empty_sequences}
            found.append(support)
        return found

    def _of_operand(self, link: Link) -> Region:
        """The part of a product's space outside which an operand is zero. That may be a mask, which then pools."""
        operand = link.operand
        if not self._masks.is_usable(operand) or not self._masks.is_from_integers(operand):
            return link.push(self.of(operand))
        return self._multiplied_by(operand, next(iter(operand.users)), link)

    def _multiplied_by(self, mask: fx.Node, reader: fx.Node, link: Link | None) -> Region:
        kept = ((axes, rows) for axes, rows in self._masks.where(mask, reader, link).items() if isinstance(rows, Where))
        return {axes: self._attentions.widened(WithEmpty(reader, rows), rows) for axes, rows in kept}

    def _product(self, node: fx.Node) -> Region:
        if node in self._attentions.fused or (product := product_of(node, self._facts)) is None:
            return {}
        space = regions.intersection(*self.of_operands(node, product))
        return projected(space, product.result, self._attentions)

    def _part_of_results(self, results: fx.Node, number: int) -> Region:
        if results.target is aten.native_dropout.default and number == 0:
            return self._passed(results, results.args[0])
        backward = self._attentions.fused.get(results)
        if backward is None or not backward.saved:
            return {}
        queries = self.graded_queries(backward)
        if number == 0:
            return self._attentions.region(backward, backward.query, queries)
        return self._attentions.region(backward, backward.value, self._attentions.keys(backward, queries))


def _with_telling_signs(nodes: list[Any]) -> set[fx.Node]:
    """The values in which the sign of a zero may show in a result, as in `1 / (x * mask)`."""
    found: set[Any] = set()
    for node in reversed(nodes):
        packet = getattr(node.target, "overloadpacket", None)
        number = node.args[1] if len(node.args) > 1 and isinstance(node.args[1], int | float) else None
        is_even_power = packet is aten.pow and number is not None and number % 2 == 0
        forgets = node.target in _FORGET_SIGNED_ZEROS or is_even_power or (packet in (aten.add, aten.sub) and number)
        if node.target is aten.view.dtype:
            found.add(node.args[0])
        if packet is not aten.pow or not (is_even_power or (number is not None and number >= 0)):
            found.update(node.args[at] for at in _SEE_SIGNED_ZEROS.get(packet, ()) if at < len(node.args))
        if node in found and not forgets and (is_view(node) or is_pointwise(node) or node.target in _ADDITIVE):
            found.update(node.all_input_nodes)
    return found
