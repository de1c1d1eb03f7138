"""Says what is skipped, and what stands in the way where padding is not."""

import operator
from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from torch import fx

from fusewright.demand.attention import Tokens
from fusewright.demand.axes import Axes, Shape, dims_of, grouped, merged
from fusewright.demand.facts import PRODUCTS
from fusewright.demand.products import product_of
from fusewright.demand.reads import Analysis
from fusewright.demand.regions import Part
from fusewright.demand.rows import Rows, Visible
from fusewright.ir.origin import Origin
from fusewright.lowering.nodes import origin_of


class Reason(Enum):
    MASKED = auto()
    UNREAD = auto()
    NO_GRADIENT = auto()


@dataclass(frozen=True)
class Skipped:
    """So many matrix products leave out rows, because of the op at `origin`."""

    products: int
    reason: Reason
    origin: Origin


@dataclass(frozen=True)
class PaddingRead:
    """Attention masks some tokens, but the op at `origin` reads them, or with `is_result` returns them."""

    origin: Origin
    is_result: bool


Note = Skipped | PaddingRead


class Padding(NamedTuple):
    """Self-attention that has a mask for padding, and yet computes all tokens. They lie along `axes` of its result."""

    node: fx.Node
    axes: Axes
    tokens: Shape


def computed_padding(analysis: Analysis) -> Padding | None:
    """The last in the graph."""
    return next(filter(None, (_padding_of(analysis, node) for node in analysis.work)), None)


def notes_on(analysis: Analysis, products: dict[fx.Node, Part], padding: Padding | None) -> tuple[Note, ...]:
    read = padding and _reader(analysis, padding.node, padding.axes)

    def reason_for(rows: Rows) -> tuple[Reason, Origin]:
        if rows.is_from_gradients:
            return Reason.NO_GRADIENT, read.origin if read else origin_of(rows.cause)
        return Reason.MASKED if rows.is_masked else Reason.UNREAD, origin_of(rows.cause)

    counts = Counter(reason_for(part.rows) for part in products.values())
    return *(Skipped(count, *reason) for reason, count in counts.items()), *([read] if read else [])


def _padding_of(analysis: Analysis, node: fx.Node) -> Padding | None:
    attention = analysis.attentions.fused.get(node)
    softmax = analysis.attentions.softmaxes.get(node)
    visible = attention.visible if attention else softmax and softmax.rows
    if not isinstance(visible, Visible) or visible.stream is None or node in analysis.facts.gradients:
        return None
    by_sequence = [step for step in visible.steps if step.varies[3] and (step.varies[0] or visible.sizes[0] == 1)]
    if not any(step.mask in analysis.facts.from_data for step in by_sequence):
        return None
    tokens = visible.sizes[0], visible.sizes[2]
    if attention is not None:
        axes = attention.axes(analysis.facts.shape(node), Tokens(visible, False))
        return None if analysis.work[node].queries else Padding(node, axes, tokens)
    assert softmax is not None
    groups = grouped(softmax.axes, (*tokens, visible.sizes[3]))
    is_skipped = any(rows != visible for rows in analysis.work[node].demand.values())
    return None if groups is None or is_skipped else Padding(node, merged(groups[0] + groups[1]), tokens)


def _reader(analysis: Analysis, node: fx.Node, axes: Axes) -> PaddingRead | None:
    """Follows rows forward, while all of them are read, to the op that combines or returns them."""
    reached = {node: axes}
    for user in analysis.facts.nodes:
        for operand in (each for each in user.all_input_nodes if each in reached):
            if not _reads_all(analysis, user, operand, reached[operand]):
                continue
            if user.op == "output":
                giver = operand.all_input_nodes[0] if operand.target is operator.getitem else operand
                return PaddingRead(origin_of(giver), is_result=True)
            if not (onward := _in_result(analysis, operand, user, reached[operand])):
                return PaddingRead(origin_of(user), is_result=False)
            reached[user] = onward
    return None


def _reads_all(analysis: Analysis, user: fx.Node, operand: fx.Node, axes: Axes) -> bool:
    if user not in analysis.work or user in analysis.facts.gradients:
        return False
    regions = (read.region for read in analysis.work[user].reads if read.operand is operand)
    return any(
        all(isinstance(rows, Visible) or dims_of(own).isdisjoint(dims_of(axes)) for own, rows in region.items())
        for region in regions
    )


def _in_result(analysis: Analysis, operand: fx.Node, user: fx.Node, axes: Axes) -> Axes | None:
    if user in analysis.attentions.fused:
        return axes if operand is analysis.attentions.fused[user].query else None
    if user.target in PRODUCTS and (product := product_of(user, analysis.facts)) and operand is product.left.operand:
        in_space = product.left.result_axes(axes)
        return in_space and product.result.operand_axes(in_space)
    flow = analysis.flows.of(user)
    return next((link.result_axes(axes) for link in (flow.links if flow else ()) if link.operand is operand), None)
