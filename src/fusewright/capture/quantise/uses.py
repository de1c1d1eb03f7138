"""Finds the weights that an ATen graph multiplies or looks up, and how each is a matrix."""

import math
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.ir.buffer import is_dense
from fusewright.ir.routines.integer import MOST_TERMS
from fusewright.ir.routines.quantised import GROUP
from fusewright.lowering.rules.experts import GROUPED_PRODUCTS
from fusewright.lowering.rules.recurrent import recurrence
from fusewright.lowering.table import aten

# Where the two matrices are among the arguments.
_PRODUCTS = {
    aten.mm.default: 0,
    aten.bmm.default: 0,
    aten.mv.default: 0,
    aten.addmm.default: 1,
    aten.baddbmm.default: 1,
}
_MOVES = (aten.cat, aten.stack, aten._to_copy, aten._unsafe_view, aten.constant_pad_nd, aten.index, aten.index_select)
# With fewer channels, a convolution's groups would be mostly padding.
_FEWEST_CHANNELS = 2 * GROUP // 3


class Matrix(NamedTuple):
    """A view `[rows, *taps, depth]` that holds each element of a weight once."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]


class Operand(NamedTuple):
    """What a weight multiplies, and the dimension of it that is summed."""

    node: fx.Node
    dim: int


class Read(NamedTuple):
    """A node's argument `view` that may be a weight. `dims` are in the order of a matrix's, or none to flatten it."""

    node: fx.Node
    view: fx.Node
    dims: list[int]
    operand: Operand | None


@dataclass
class Use:
    """How a graph uses a weight of that `dtype`.

    `earlier_weights` are the positions of those that its first layer's inputs come from. If the values of a float
    argument reach that layer, they are only the weights on the shortest such path.
    """

    matrix: Matrix
    dtype: torch.dtype
    earlier_weights: frozenset[int] = frozenset()
    reads: list[Read] = field(default_factory=list)
    operands: list[Operand] = field(default_factory=list)
    is_looked_up: bool = False
    is_centred_later: bool = False  # whether a later op may subtract an offset that all rows of its results share


def find_uses(graph: fx.Graph, positions: Collection[int], arguments: Collection[int] = ()) -> dict[int, Use]:
    """The uses of the inputs at those positions. If two ops see one as different matrices, the first product's counts.

    `arguments` are the positions of the inputs that the caller passes.
    """
    inputs = graph.find_nodes(op="placeholder")
    position_of = {inputs[at]: at for at in positions if _is_plain_float(inputs[at].meta.get("val"))}
    reads: list[tuple[int, Read, frozenset[int]]] = []
    weights_behind: dict[fx.Node, frozenset[int]] = {}
    # For each value that still has the units and offsets of a float argument, the weights that it has passed through.
    from_argument = {inputs[at]: frozenset[int]() for at in arguments if _is_float(inputs[at].meta.get("val"))}
    for node in graph.nodes:
        paths = (from_argument[each] for each in node.all_input_nodes if each in from_argument)
        shortest = min(paths, key=len, default=None)
        if shortest is not None and _keeps_units(node):
            from_argument[node] = shortest
        behind = [weights_behind[each] for each in node.all_input_nodes]
        earlier = behind[0] if len(behind) == 1 else frozenset[int]().union(*behind)
        weights_behind[node] = earlier
        for read in weights_read_by(node):
            if (at := position_of.get(_viewed(read.view))) is not None:
                reads.append((at, read, earlier if shortest is None else shortest))
                if shortest is not None:
                    from_argument[node] = shortest | {at}
                weights_behind[node] |= {at}
    centred = set[int]().union(*(behind for node, behind in weights_behind.items() if _may_centre(node)))
    uses: dict[int, Use] = {}
    for at, read, earlier in sorted(reads, key=lambda each: each[1].node.target is aten.embedding.default):
        weight = inputs[at].meta["val"]
        matrix = as_matrix(read.view.meta["val"], read.dims, weight.numel())
        use = uses.setdefault(
            at, Use(matrix or in_memory_order(weight), weight.dtype, earlier, is_centred_later=at in centred)
        )
        use.reads.append(read)
        use.is_looked_up |= read.node.target is aten.embedding.default
        if read.operand is not None and use.matrix == matrix:
            use.operands.append(read.operand)
    return dict(sorted(uses.items()))


def _is_float(example: object) -> bool:
    return isinstance(example, torch.Tensor) and example.is_floating_point()


def _keeps_units(node: fx.Node) -> bool:
    """Whether it only moves its operands, or works on each element alone. A norm or attention sets units of its own."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_move = node.target is operator.getitem or getattr(node.target, "overloadpacket", None) in _MOVES
    return is_pointwise or is_move or bool(getattr(node.target, "is_view", False))


def _may_centre(node: fx.Node) -> bool:
    name = str(node.target)
    return node.target is aten.sub.Tensor or any(norm in name for norm in ("batch_norm", "group_norm"))


def _is_plain_float(example: Any) -> bool:
    if not isinstance(example, torch.Tensor) or example.layout != torch.strided or example.is_nested:
        return False
    is_static = all(type(each) is int for each in (*example.shape, *example.stride()))
    is_float = example.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    return is_static and is_float and example.numel() > 0 and is_dense(example.shape, example.stride())


def _viewed(node: fx.Node) -> fx.Node:
    while getattr(node.target, "is_view", False) or node.target in (operator.getitem, aten._unsafe_view.default):
        assert isinstance(node.args[0], fx.Node)
        node = node.args[0]
    return node


def may_read_weights(op: Any) -> bool:
    """Whether `weights_read_by` finds any in a call of this op."""
    others = (recurrence, aten.embedding.default, aten.convolution.default)
    return op in _PRODUCTS or op in others or str(op) in GROUPED_PRODUCTS


def weights_read_by(node: fx.Node) -> list[Read]:
    """The arguments of a node that it would multiply or look up, if they were weights."""
    return [Read(node, *each) for each in _views_read_by(node)]


def _views_read_by(node: fx.Node) -> Iterator[tuple[fx.Node, list[int], Operand | None]]:
    """The `view`, `dims` and `operand` of each `Read`."""
    args: Any = node.args
    if (first := _PRODUCTS.get(node.target)) is not None:
        left, right = args[first : first + 2]
        yield left, [-2, -1], Operand(right, -1 if node.target is aten.mv.default else -2)
        if node.target is not aten.mv.default:
            yield right, [-1, -2], Operand(left, -1)
    elif node.target is recurrence:
        yield from ((weight, [0, 1], Operand(args[1], -1)) for weight in args[3])
        # What these multiply is in no node, so nothing is learnt of it.
        yield from ((weight, [0, 1], None) for weight in (*args[4], *args[7]))
    elif str(node.target) in GROUPED_PRODUCTS:
        yield args[1], [-1, -2], Operand(args[0], -1)
    elif node.target is aten.embedding.default:
        yield args[0], [0, 1], None
    elif node.target is aten.convolution.default:
        shape = args[1].meta["val"].shape
        is_transposed = args[6]
        groups = args[8]
        if not all(type(size) is int for size in shape):
            return
        taps = [dim for dim in range(2, len(shape)) if shape[dim] != 1]
        if is_transposed or groups != 1 or (taps and shape[1] < _FEWEST_CHANNELS):
            yield args[1], [], None
        else:
            yield args[1], [0, *taps, 1], Operand(args[0], 1)


def as_matrix(view: torch.Tensor, dims: list[int], elements: int) -> Matrix | None:
    """The matrix of a weight, if this view is all or some of its rows, as one of Q, K and V is of a joint weight."""
    sizes, strides = ([each[dim] for dim in dims or [0]] for each in (view.shape, view.stride()))
    if not all(type(each) is int and each > 0 for each in (*sizes, *strides)):
        return None
    if not dims:
        sizes, strides = [sizes[0], elements // sizes[0]], [strides[0], 1]
    sizes[0] = elements // math.prod(sizes[1:])
    return Matrix(tuple(sizes), tuple(strides)) if math.prod(sizes) == elements and is_dense(sizes, strides) else None


def as_filters(use: Use) -> Matrix | None:
    """The weight as `[groups, filters, channels, *taps]`, if only float32 convolutions read it, whole and alike."""
    found = set()
    for read in use.reads:
        args: Any = read.node.args
        if read.node.target is not aten.convolution.default or args[6] or read.view.op != "placeholder":
            return None
        weight = read.view.meta["val"]
        per_group = len(weight) // args[8]
        found.add(Matrix((args[8], per_group, *weight.shape[1:]), (per_group * weight.stride(0), *weight.stride())))
    if len(found) != 1 or use.dtype != torch.float32:
        return None
    (matrix,) = found
    return matrix if math.prod(matrix.sizes[2:]) <= MOST_TERMS else None


def in_memory_order(weight: torch.Tensor) -> Matrix:
    """A matrix in the order of memory, for a weight that is stored as codes although no kernel can read those."""
    depth = max(size for size, stride in zip((*weight.shape, 1), (*weight.stride(), 1), strict=True) if stride == 1)
    return Matrix((weight.numel() // depth, depth), (depth, 1))
