"""Carries regions through a matrix product."""

from typing import NamedTuple

from torch import fx

from fusewright.demand import regions
from fusewright.demand.attention import Attentions
from fusewright.demand.axes import grouped, merged
from fusewright.demand.facts import Facts
from fusewright.demand.flows import Link
from fusewright.demand.regions import Region
from fusewright.demand.rows import Visible, are_pairs

# A product sums over the points of a space with these dimensions.
BATCH, ROW, DEPTH, COLUMN = range(4)


class Product(NamedTuple):
    """Each link places a tensor in the product's space."""

    left: Link
    right: Link
    result: Link


def product_of(node: fx.Node, facts: Facts) -> Product | None:
    left, right = node.args[-2:]
    assert isinstance(left, fx.Node) and isinstance(right, fx.Node)
    if not facts.is_sized(node, *node.all_input_nodes):
        return None
    shapes = [facts.shape(each) for each in (left, right, node)]
    if shapes[0][:-1] != shapes[2][:-1] or shapes[1] != (*shapes[2][:-2], shapes[0][-1], shapes[2][-1]):
        return None
    batch = [BATCH] * (len(shapes[2]) - 2)
    placed = ((left, [ROW, DEPTH]), (right, [DEPTH, COLUMN]), (node, [ROW, COLUMN]))
    return Product(*(Link(each, {dim: own for own, dim in enumerate(batch + dims)}) for each, dims in placed))


def projected(space: Region, onto: Link, attentions: Attentions) -> Region:
    """The part of one of a product's tensors that a region of its space touches.

    Where that tensor has keys but no queries, it is the keys that the region's queries see.
    """
    found = onto.pull(space)
    for axes, visible in space.items():
        if not isinstance(visible, Visible) or not are_pairs(visible) or onto.operand_axes(axes) is not None:
            continue
        if (groups := grouped(axes, (visible.sizes[0], *visible.sizes[2:]))) is None:
            continue
        of_queries, of_keys = (merged(groups[0] + group) for group in groups[1:])
        if (target := onto.operand_axes(of_keys)) is not None:
            alike = (regions.recast(rows, own, of_queries) for own, rows in space.items())
            queries = min(filter(None, alike), key=lambda rows: rows.share, default=None)
            found = regions.intersection(regions.region_of([(target, attentions.seen(visible, queries))]), found)
    return found
