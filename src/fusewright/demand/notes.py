"""Says what is skipped, and what stands in the way where padding is not."""

import operator
from collections import Counter
from dataclasses import dataclass

from torch import fx

from fusewright.demand.attention import Tokens
from fusewright.demand.axes import Axes, dims_of, grouped, merged
from fusewright.demand.facts import PRODUCTS
from fusewright.demand.products import product_of
from fusewright.demand.reads import Analysis
from fusewright.demand.regions import Part
from fusewright.demand.rows import Visible
from fusewright.ir.origin import Origin
from fusewright.lowering.nodes import origin_of


@dataclass(frozen=True)
class Skipped:
    """So many matrix products leave out rows, because of the op at `origin`. With `is_masked`, a mask says which."""

    products: int
    is_masked: bool
    origin: Origin


@dataclass(frozen=True)
class PaddingRead:
    """Attention masks some tokens, but the op at `origin` reads them, or with `is_result` returns them."""

    origin: Origin
    is_result: bool


Note = Skipped | PaddingRead


def notes_on(analysis: Analysis, products: dict[fx.Node, Part]) -> tuple[Note, ...]:
    counts = Counter((part.rows.is_masked, origin_of(part.rows.cause)) for part in products.values())
    notes: list[Note] = [Skipped(count, *reason) for reason, count in counts.items()]
    for node in analysis.work:
        if (axes := _padded_queries(analysis, node)) and (found := _reader(analysis, node, axes)):
            return (*notes, found)
    return tuple(notes)


def _padded_queries(analysis: Analysis, node: fx.Node) -> Axes | None:
    """Where the tokens lie in the result of self-attention that has a mask for padding, and yet computes them all."""
    attention = analysis.attentions.fused.get(node)
    softmax = analysis.attentions.softmaxes.get(node)
    visible = attention.visible if attention else softmax and softmax.rows
    if not isinstance(visible, Visible) or visible.stream is None or node in analysis.facts.gradients:
        return None
    by_sequence = [step for step in visible.steps if step.varies[3] and (step.varies[0] or visible.sizes[0] == 1)]
    if not any(step.mask in analysis.facts.from_data for step in by_sequence):
        return None
    if attention is not None:
        queries = analysis.work[node].queries
        return None if queries else attention.axes(analysis.facts.shape(node), Tokens(visible, False))
    assert softmax is not None
    groups = grouped(softmax.axes, (visible.sizes[0], *visible.sizes[2:]))
    is_skipped = any(rows != visible for rows in analysis.work[node].demand.values())
    return None if groups is None or is_skipped else merged(groups[0] + groups[1])


def _reader(analysis: Analysis, node: fx.Node, axes: Axes) -> PaddingRead | None:
    """Follows rows forward, while all of them are read, to the op that combines or returns them."""
    while True:
        readers = (
            user
            for user in node.users
            for read in (analysis.work[user].reads if user in analysis.work else ())
            if read.operand is node
            and all(
                isinstance(rows, Visible) or dims_of(own).isdisjoint(dims_of(axes)) for own, rows in read.region.items()
            )
        )
        if (user := next(readers, None)) is None:
            return None
        if user.op == "output":
            return PaddingRead(
                origin_of(node.all_input_nodes[0] if node.target is operator.getitem else node), is_result=True
            )
        if not (onward := _in_result(analysis, node, user, axes)):
            return PaddingRead(origin_of(user), is_result=False)
        node, axes = user, onward


def _in_result(analysis: Analysis, operand: fx.Node, user: fx.Node, axes: Axes) -> Axes | None:
    if user in analysis.attentions.fused:
        return axes if operand is analysis.attentions.fused[user].query else None
    if user.target in PRODUCTS and (product := product_of(user, analysis.facts)) and operand is product.left.operand:
        in_space = product.left.result_axes(axes)
        return in_space and product.result.operand_axes(in_space)
    flow = analysis.flows.of(user)
    return next((link.result_axes(axes) for link in (flow.links if flow else ()) if link.operand is operand), None)
