"""How ops that work on each row apart carry dimensions from their operands to their result."""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fusewright.demand import regions
from fusewright.demand.axes import Axes, Shape, dims_of, moved, reshaped
from fusewright.demand.facts import Facts, arguments_of, dtype_of, is_tensor
from fusewright.demand.regions import Region
from fusewright.demand.rows import Window
from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import less_equal
from fusewright.ir.algebra.index import Index, product
from fusewright.lowering.nodes import example_of
from fusewright.lowering.rules.attention.dropout import dropout_attention
from fusewright.lowering.table import aten


@functools.cache
def ops(names: str) -> frozenset[Any]:
    """The overloads with these names. One with no dot is the default."""
    return frozenset(operator.attrgetter(name if "." in name else f"{name}.default")(aten) for name in names.split())


RESHAPES = ops("view _unsafe_view alias clone unsqueeze squeeze squeeze.dim squeeze.dims view_copy alias_copy")
PERMUTES = ops("t transpose.int permute")
SLICES = ops("slice.Tensor select.int")
SPLITS = ops("split.Tensor split_with_sizes unsafe_split.Tensor unbind.int")
# They hold no values of their own, so each is made in whichever form a reader wants.
_VIEWS = RESHAPES | PERMUTES | SLICES | SPLITS | ops("expand")
ATTENTIONS = (aten._scaled_dot_product_flash_attention_for_cpu.default, dropout_attention)
LOSSES = ops("nll_loss_forward nll_loss2d_forward")
# Each takes an `index` from data, which must be checked in every row.
INDEXING = ops("gather scatter_add scatter.src scatter.value")

# These lack PyTorch's tag.
_POINTWISE = ops(
    "_to_copy hardswish masked_fill.Tensor rsub.Tensor true_divide.Scalar native_dropout copy _prelu_kernel "
    "mish_backward"
)
# A zero divisor in any row raises.
DIVISIONS = (aten.div, aten.remainder, aten.fmod)
_REDUCTIONS = ops(
    "sum.dim_IntList mean.dim amax amin any.dim any.dims all.dim all.dims argmax argmin max.dim min.dim logsumexp "
    "linalg_vector_norm prod.dim_int var.correction std.correction var_mean.correction std_mean.correction"
)
_ALONG = ops("_softmax _safe_softmax _log_softmax cumsum cumprod sort sort.stable topk flip roll index_select")


@dataclass(frozen=True)
class Link:
    """An operand whose rows become the result's.

    `dims` gives the operand's dimension for each of the result's that it is not broadcast along or combined over.
    """

    operand: fx.Node
    dims: Mapping[int, int]

    def operand_axes(self, axes: Axes) -> Axes | None:
        return moved(axes, self.dims)

    def result_axes(self, axes: Axes) -> Axes | None:
        return moved(axes, {own: dim for dim, own in self.dims.items()})

    def pull(self, region: Region) -> Region:
        """The part of the operand that a region of the result is made from."""
        return regions.mapped(region, self.operand_axes)

    def push(self, region: Region) -> Region:
        """The part of the result that a region of the operand goes into."""
        return regions.mapped(region, self.result_axes)


@dataclass(frozen=True)
class Reshape(Link):
    old: Shape
    new: Shape

    def operand_axes(self, axes: Axes) -> Axes | None:
        return reshaped(axes, self.new, self.old)

    def result_axes(self, axes: Axes) -> Axes | None:
        return reshaped(axes, self.old, self.new)


@dataclass(frozen=True)
class Slice(Link):
    """The result is a slice of the operand, or with `is_placed` the operand is one of the result.

    `dim` counts in the whole, which has `rank`. With `is_dropped` the slice lacks that dimension.
    """

    node: fx.Node
    dim: int
    rank: int
    window: Window
    is_placed: bool
    is_dropped: bool

    def pull(self, region: Region) -> Region:
        return self._to_slice(region) if self.is_placed else self._to_whole(region)

    def push(self, region: Region) -> Region:
        return self._to_whole(region) if self.is_placed else self._to_slice(region)

    def _to_whole(self, region: Region) -> Region:
        if self.is_dropped:
            region = regions.mapped(region, lambda axes: moved(axes, dict(enumerate(_others(self.rank, [self.dim])))))
        return regions.out_of_slice(region, self.dim, self.window, self.node, is_last=self.dim == self.rank - 1)

    def _to_slice(self, region: Region) -> Region:
        region = regions.into_slice(region, self.dim, self.window)
        if self.is_dropped:
            region = regions.mapped(region, lambda axes: moved(axes, _renumbered(_others(self.rank, [self.dim]))))
        return region


@dataclass(frozen=True)
class Flow:
    """`kept` has the dimensions of the result along which rows stay apart. An operand with no link is read whole.

    `dims` replaces the op's arguments that name dimensions. They count from the end, so they suit packed rows too.
    """

    kept: Collection[int]
    links: list[Link]
    dims: dict[str, Any] = field(default_factory=dict)

    def keeps(self, axes: Axes) -> bool:
        return dims_of(axes) <= set(self.kept)


def _others(rank: int, dims: Collection[int]) -> list[int]:
    return [dim for dim in range(rank) if dim not in dims]


def _same(dims: Iterable[int]) -> dict[int, int]:
    return {dim: dim for dim in dims}


def _renumbered(dims: Iterable[int]) -> dict[int, int]:
    return {dim: number for number, dim in enumerate(dims)}


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The tensors that an op takes, but for empty ones that it joins to others, as a cache that is new does."""
    tensors = list(filter(is_tensor, node.all_input_nodes))
    if node.target is not aten.cat.default:
        return tensors
    return [each for each in tensors if not any(isinstance(n, int) and n == 0 for n in example_of(each).shape)]


def is_view(node: Any) -> bool:
    return (node.args[0] if node.target is operator.getitem else node).target in _VIEWS


def is_pointwise(node: fx.Node) -> bool:
    op: Any = node.target
    if op in _POINTWISE:
        return True
    if getattr(op, "namespace", None) not in ("aten", "prims") or torch.Tag.pointwise not in op.tags or op in RESHAPES:
        return False
    return op.overloadpacket not in DIVISIONS or dtype_of(node).is_floating_point


class Flows:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.of: Callable[[fx.Node], Flow | None] = functools.cache(self._find)

    def _find(self, node: fx.Node) -> Flow | None:
        facts = self._facts
        if node.op != "call_function" or not facts.is_sized(node, *operands_of(node)):
            return None
        if node.target is operator.getitem:
            return self._part_of_results(node)
        if (describe := _DESCRIPTIONS.get(node.target)) is not None:
            is_scalar = not facts.shape(operands_of(node)[0]) and node.target not in RESHAPES | ops("expand")
            return None if is_scalar else describe(self, node, arguments_of(node))
        is_expanded_mask = node.target is aten.repeat.default and node in facts.early
        return self.broadcast(node) if is_pointwise(node) or is_expanded_mask else None

    def _part_of_results(self, node: Any) -> Flow | None:
        """All the results of an op agree in the dimensions that it keeps."""
        if node.args[0].target in SPLITS:
            return self._part_of_split(node, *node.args)
        if node.args[0].target in LOSSES:
            rows = range(len(self._facts.shape(node)))
            return Flow(rows, [Link(node.args[0], _same(rows))])
        flow = Flow(range(3), []) if node.args[0].target in ATTENTIONS else self.of(node.args[0])
        return flow and Flow(flow.kept, [Link(node.args[0], _same(flow.kept))])

    def _part_of_split(self, node: fx.Node, split: fx.Node, number: int) -> Flow | None:
        """It is taken as a slice of what was split."""
        given = arguments_of(split)
        if not self._facts.is_sized(given["self"]) or number < 0:
            return None
        dim = given["dim"] % len(self._facts.shape(given["self"]))
        is_unbound = split.target is aten.unbind.int
        start = number if is_unbound else self._facts.index(sum(each.shape[dim] for each in example_of(split)[:number]))
        link = self._slice_link(node, given["self"], dim, start, 1, is_placed=False)
        return Flow(list(link.dims), [link])

    def broadcast_link(self, operand: fx.Node, shape: Shape) -> Link | None:
        own = self._facts.shape(operand)
        added = len(shape) - len(own)
        dims = {dim + added: dim for dim, size in enumerate(own) if size == shape[dim + added]}
        return Link(operand, dims) if all(size == 1 or dim + added in dims for dim, size in enumerate(own)) else None

    def broadcast(self, node: fx.Node, _: object = None) -> Flow | None:
        shape = self._facts.shape(node)
        operands = operands_of(node)
        links = [link for each in operands if (link := self.broadcast_link(each, shape))]
        return Flow(range(len(shape)), links) if len(links) == len(operands) else None

    def _reshape(self, node: fx.Node, given: dict[str, Any]) -> Flow | None:
        old, new = self._facts.shape(given["self"]), self._facts.shape(node)
        return Flow(range(len(new)), [Reshape(given["self"], {}, old, new)]) if product(old) == product(new) else None

    def _permute(self, node: fx.Node, given: dict[str, Any]) -> Flow:
        rank = len(self._facts.shape(node))
        order = [dim % rank for dim in given.get("dims", range(rank))]
        if "dims" not in given:
            first, second = given.get("dim0", 0), given.get("dim1", -1)
            order[first], order[second] = order[second], order[first]
        return Flow(range(rank), [Link(given["self"], dict(enumerate(order)))])

    def _working_dims(self, given: dict[str, Any], rank: int) -> tuple[list[int], dict[str, Any]]:
        """The dimensions that an op works along, and the argument that names them from the end."""
        name = "dim" if "dim" in given else "dims"
        if isinstance(given[name], int):
            return [given[name] % rank], {name: given[name] % rank - rank}
        dims = [dim % rank for dim in given[name] or range(rank)]
        return dims, {name: [dim - rank for dim in dims]}

    def _reduction(self, node: fx.Node, given: dict[str, Any]) -> Flow:
        rank = len(self._facts.shape(given["self"]))
        working, named = self._working_dims(given, rank)
        others = _others(rank, working)
        dims = _same(others) if given.get("keepdim") else dict(enumerate(others))
        return Flow(list(dims), [Link(given["self"], dims)], named)

    def _along(self, node: fx.Node, given: dict[str, Any]) -> Flow | None:
        shape = self._facts.shape(node)
        working, named = self._working_dims(given, len(shape))
        kept = _others(len(shape), working)
        names = ("self", "index", "src") if node.target in INDEXING else ("self",)
        operands = [given[name] for name in names if name in given]
        shapes = list(map(self._facts.shape, operands))
        if any(len(own) != len(shape) or any(own[dim] != shape[dim] for dim in kept) for own in shapes):
            return None
        return Flow(kept, [Link(each, _same(kept)) for each in operands], named)

    def _norm(self, node: fx.Node, given: dict[str, Any]) -> Flow:
        kept = range(len(self._facts.shape(node)) - len(given["normalized_shape"]))
        return Flow(kept, [Link(given["input"], _same(kept))])

    def _slice_link(self, node: fx.Node, operand: fx.Node, dim: int, start: Any, step: Any, *, is_placed: bool) -> Link:
        whole, part = (self._facts.shape(each) for each in ((node, operand) if is_placed else (operand, node)))
        others = _others(len(whole), [dim])
        is_dropped = len(part) < len(whole)
        dims = _same(others) if not is_dropped else _renumbered(others) if is_placed else dict(enumerate(others))
        length = 1 if is_dropped else part[dim]
        if length == whole[dim] and product(whole) == product(part):  # as `x[:, :]` gives
            return Reshape(operand, dims, self._facts.shape(operand), self._facts.shape(node))
        if start is not None and less_equal(start, -1):
            start = arith.maximum(start + whole[dim], 0)
        if start is None or not isinstance(step, int) or not less_equal(0, start):
            return Link(operand, dims)
        window = Window(start, length, step, whole[dim])
        return Slice(operand, dims, node, dim, len(whole), window, is_placed, is_dropped)

    def _start(self, given: dict[str, Any]) -> Index | None:
        return self._facts.index(given.get("start", given.get("index")) or 0)

    def _slice(self, node: fx.Node, given: dict[str, Any]) -> Flow:
        (dim,), named = self._working_dims(given, len(self._facts.shape(given["self"])))
        link = self._slice_link(node, given["self"], dim, self._start(given), given.get("step", 1), is_placed=False)
        return Flow(list(link.dims), [link], named)

    def _slice_scatter(self, node: fx.Node, given: dict[str, Any]) -> Flow:
        rank = len(self._facts.shape(node))
        (dim,), named = self._working_dims(given, rank)
        link = self._slice_link(node, given["src"], dim, self._start(given), given.get("step", 1), is_placed=True)
        return Flow(_others(rank, [dim]), [Link(given["self"], _same(range(rank))), link], named)

    def _join(self, node: fx.Node, given: dict[str, Any]) -> Flow | None:
        shape = self._facts.shape(node)
        (dim,), named = self._working_dims(given, len(shape))
        kept = _others(len(shape), [dim])
        links = []
        start: Index = 0
        for operand in filter(self._facts.is_sized, given["tensors"]):
            own = list(self._facts.shape(operand))
            length = 1 if node.target is aten.stack.default else own.pop(dim)
            if own != [shape[each] for each in kept] or dtype_of(operand) != dtype_of(node):
                return None
            links.append(self._slice_link(node, operand, dim, start, 1, is_placed=True))
            start += length
        return Flow(kept, links, named)

    def _pad(self, node: fx.Node, given: dict[str, Any]) -> Flow:
        rank = len(self._facts.shape(node))
        pads = {rank - 1 - at // 2: tuple(given["pad"][at : at + 2]) for at in range(0, len(given["pad"]), 2)}
        padded = [dim for dim, amounts in pads.items() if amounts != (0, 0)]
        kept = _others(rank, padded)
        if len(padded) == 1 and all(isinstance(each, int) and each >= 0 for each in pads[padded[0]]):
            return Flow(kept, [self._slice_link(node, given["self"], padded[0], pads[padded[0]][0], 1, is_placed=True)])
        return Flow(kept, [Link(given["self"], _same(kept))])


_DESCRIPTIONS: dict[Any, Callable[[Flows, fx.Node, dict[str, Any]], Flow | None]] = {
    op: describe
    for family, describe in (
        (RESHAPES, Flows._reshape),
        (PERMUTES, Flows._permute),
        (SLICES, Flows._slice),
        (_REDUCTIONS, Flows._reduction),
        (_ALONG | INDEXING, Flows._along),
        (ops("expand"), Flows.broadcast),
        (ops("native_layer_norm _fused_rms_norm"), Flows._norm),
        (ops("slice_scatter select_scatter"), Flows._slice_scatter),
        (ops("cat stack"), Flows._join),
        (ops("constant_pad_nd"), Flows._pad),
    )
    for op in family
}
