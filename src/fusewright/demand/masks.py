"""Finds the rows that a mask keeps, and those that indices pick."""

import functools
from typing import Any

import torch
from torch import fx

from fusewright.demand.axes import Axes, dims_of, merged, refined, whole
from fusewright.demand.facts import Facts, arguments_of, dtype_of, is_tensor, with_sources
from fusewright.demand.flows import DIVISIONS, PERMUTES, RESHAPES, Flows, Link, is_pointwise, operands_of, ops
from fusewright.demand.regions import Region, region_of
from fusewright.demand.rows import Indexed, Where
from fusewright.ir.algebra.index import product, typical
from fusewright.lowering.table import aten

_REARRANGES = RESHAPES | PERMUTES | ops("expand repeat")
_ARITHMETIC = (aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.where, aten.masked_fill, aten._to_copy)


class Masks:
    def __init__(self, facts: Facts, flows: Flows) -> None:
        self._facts = facts
        self._flows = flows
        self._varying: dict[fx.Node, Axes] = {}
        self._from_integers: set[fx.Node] = set()

    def is_usable(self, node: Any) -> bool:
        return is_tensor(node) and node in self._facts.early and self._facts.is_sized(node)

    def varying(self, node: fx.Node) -> Axes:
        """The axes along which an early node's values may differ. A mask is often expanded, and then copied."""
        for each in with_sources(node, lambda source: source in self._varying or not self.is_usable(source)):
            self._varying[each] = self._find_varying(each)
            if self._is_from_integers(each):
                self._from_integers.add(each)
        return self._varying[node]

    def _find_varying(self, node: fx.Node) -> Axes:
        layout = self._facts.layout(node)
        assert layout is not None
        stored = whole(layout.sizes, (dim for dim, stride in enumerate(layout.strides) if stride != 0))
        flow = self._flows.of(node) if node.target in _REARRANGES or is_pointwise(node) else None
        if getattr(node.target, "overloadpacket", None) in DIVISIONS:
            flow = self._flows.broadcast(node) if self._facts.is_sized(*operands_of(node)) else None
        if flow is None or not all(self.is_usable(link.operand) for link in flow.links):
            return stored
        of_operands = [link.result_axes(self.varying(link.operand)) for link in flow.links]
        every = tuple(dict.fromkeys(axis for axes in of_operands for axis in axes or ()))
        if None in of_operands or (pieces := refined(every, every)) is None:
            return stored
        distinct = set(pieces)
        if refined(pieces, pieces) != pieces:
            return stored
        return merged(sorted(distinct, key=lambda axis: (axis.dim, -typical(axis.step))))

    def where(self, mask: Any, reader: fx.Node, link: Link | None, *, value: float = 0, equals: bool = False) -> Region:
        """Where a mask differs from `value`, or equals it. `link` places it in the tensor that the region is of."""
        if link is None or not self.is_usable(mask) or mask not in self._facts.from_data:
            return {}
        axes = self.varying(mask)
        return region_of([(link.result_axes(axes), self._at_source(Where(reader, mask, axes, value, equals)))])

    def _at_source(self, rows: Where) -> Where:
        """The same rows in terms of the earliest node, so that each use of a mask gives one formula."""
        node: Any = rows.mask
        flow = self._flows.of(node)
        source: Any = node.args[0] if flow and len(flow.links) == 1 else None
        axes = flow.links[0].operand_axes(rows.axes) if flow and source else None
        if axes is not None and self.is_usable(source):
            earlier = functools.partial(Where, rows.cause, source, axes)
            is_truth = rows.value == 0
            if node.target in _REARRANGES or (is_truth and _keeps_zeros(node)):
                return self._at_source(earlier(rows.value, rows.equals))
            if is_truth and node.target in ops("logical_not bitwise_not") and dtype_of(node) == torch.bool:
                return self._at_source(earlier(0, not rows.equals))
            if is_truth and node.target in ops("eq.Scalar ne.Scalar") and isinstance(node.args[1], int):
                return self._at_source(earlier(node.args[1], rows.equals == (node.target is aten.ne.Scalar)))
        return Where(rows.cause, self._facts.twin(node), rows.axes, rows.value, rows.equals)

    def is_factor_mask(self, node: Any, reader: fx.Node) -> bool:
        """Whether a factor is likely to be a mask, and not a weight or a scale. That decides speed alone."""
        if not self.is_usable(node):
            return False
        if self.is_from_integers(node):
            return True
        rank = len(self._facts.shape(reader))
        dims = {dim + rank - len(self._facts.shape(node)) for dim in dims_of(self.varying(node))}
        is_per_token = (rank == 2 and len(dims) == 2) or (bool(dims - {0}) and rank - 1 not in dims)
        while node.target in _REARRANGES or node.target is aten._to_copy.default:
            node = node.args[0]
        return is_per_token and node.op == "placeholder"

    def is_from_integers(self, node: fx.Node) -> bool:
        """Whether an early node is integers or truth values, or simple arithmetic on those."""
        self.varying(node)
        return node in self._from_integers

    def _is_from_integers(self, node: fx.Node) -> bool:
        if not dtype_of(node).is_floating_point:
            return True
        is_simple = node.target in _REARRANGES or getattr(node.target, "overloadpacket", None) in _ARITHMETIC
        is_simple |= node.target is aten.slice.Tensor
        return is_simple and not self._from_integers.isdisjoint(node.all_input_nodes)

    def indexed(self, node: fx.Node) -> Region:
        """The part of its first operand that an op such as `index`, `gather` or `scatter_add` reads or writes."""
        given = arguments_of(node)
        if not self._facts.has_elements(given["self"]):
            return {}
        if "index" in given and node.target not in ops("index_select index_add"):
            return self._gathered(node, given)
        shape = self._facts.shape(given["self"])
        listed = (
            enumerate(given["indices"]) if "indices" in given else [(given["dim"] % max(len(shape), 1), given["index"])]
        )
        indices = {dim: index for dim, index in listed if index is not None}
        if not shape or not all(map(self.is_usable, indices.values())):
            return {}
        if any(dtype_of(index) in (torch.bool, torch.uint8) for index in indices.values()):
            return self.chosen(node)
        if not self._facts.has_elements(*indices.values()):
            return {}
        shapes = [self._facts.shape(index) for index in indices.values()]
        ranks = range(1, max(map(len, shapes)) + 1)
        count = product([max((each[-at] for each in shapes if len(each) >= at), key=typical) for at in ranks])
        sizes = tuple(shape[dim] for dim in indices)
        rows = Indexed(node, tuple(map(self._facts.twin, indices.values())), sizes, count)
        return {} if len(shape) - 1 in indices else region_of([(whole(shape, indices), rows)])

    def chosen(self, node: fx.Node, *, inverted: bool = False) -> Region:
        """For `x[mask]` and its assignment, the part of `x` where the mask is set."""
        given = arguments_of(node)
        *skipped, mask = given["indices"]
        if (
            any(skipped)
            or not self.is_usable(mask)
            or dtype_of(mask) != torch.bool
            or not self._facts.is_sized(given["self"])
        ):
            return {}
        own = self._facts.shape(mask)
        if self._facts.shape(given["self"])[len(skipped) : len(skipped) + len(own)] != own:
            return {}
        link = Link(mask, {dim + len(skipped): dim for dim in range(len(own))})
        return self.where(mask, node, link, equals=inverted)

    def _gathered(self, node: fx.Node, given: dict[str, Any]) -> Region:
        index = given["index"]
        shape = self._facts.shape(given["self"])
        if not self.is_usable(index) or not self._facts.has_elements(index):
            return {}
        if not shape or len(own := self._facts.shape(index)) != len(shape):
            return {}
        dim = given["dim"] % len(shape)
        dims = sorted({dim} | dims_of(self.varying(index)))
        sizes = tuple(size if at in dims else 1 for at, size in enumerate(shape))
        rows = Indexed(node, (self._facts.twin(index),), sizes, product([own[at] for at in dims]), dim)
        return {} if len(shape) - 1 in dims else region_of([(whole(shape, dims), rows)])


def _keeps_zeros(node: Any) -> bool:
    """Whether it is a cast whose result is zero exactly where its operand is."""
    if node.target is not aten._to_copy.default:
        return False
    old, new = dtype_of(node.args[0]), dtype_of(node)
    return torch.bool in (old, new) or old == new or (new.is_floating_point and not old.is_floating_point)
