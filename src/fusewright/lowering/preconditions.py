"""What eager demands of an op's sizes and integers, where tracing lets it pass.

A demand that is never met leaves the op to ATen, which raises eager's own error. One that depends on the call becomes
a check on the host. Memory is safe without these (`ir/safety/`), but an op that eager refuses would get an answer.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import torch

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.bounds import nonnegative
from fusewright.ir.algebra.index import Index, Symbol, hint, symbols
from fusewright.ir.buffer import Strided
from fusewright.ir.origin import Origin
from fusewright.ir.program import leaves
from fusewright.ir.safety.checks import SizeCheck, all_of, any_of, equal
from fusewright.lowering.table import aten, overloads, replaced, require, slice_range, wrap_dim

Shape = Sequence[Index]
# In the error of a graph that was traced for a rank which this call does not have.
RANK_FROM_DATA = "meets a size that depends on data and is 1"


class Demand(NamedTuple):
    """One condition of eager's, with the fields of a `SizeCheck`."""

    margin: Index
    message: str
    values: tuple[Index, ...] = ()


Demands = Iterator[Demand]
Precondition = TypeVar("Precondition", bound=Callable[..., Demands])
_PRECONDITIONS: dict[Any, Callable[..., Demands]] = {}


def precondition(*ops: Any) -> Callable[[Precondition], Precondition]:
    """Registers `precondition(the first result, *arguments)`, whose arguments come as a rule's do."""

    def register(function: Precondition) -> Precondition:
        _PRECONDITIONS.update(dict.fromkeys(overloads(*ops), function))
        return function

    return register


def checks_for(
    op: Any, result: Strided, args: Sequence[Any], kwargs: dict[str, Any], origin: Origin
) -> list[SizeCheck]:
    """The checks that an op needs at run time. Raises Unsupported if eager refuses it at all sizes."""
    find = _PRECONDITIONS.get(op) or (_broadcasts if torch.Tag.pointwise in op.tags else None)
    checks = []
    for margin, message, values in find(result, *args, **kwargs) if find else ():
        # A view is judged by eager's own metadata, and so needs no second opinion.
        require(op.is_view or not isinstance(margin, int) or margin >= 0, "eager refuses these sizes")
        if not nonnegative(margin):
            checks.append(SizeCheck(margin, message, values, origin))
    return checks


def checks_of_rank(op: Any, args: Sequence[Any], from_data: Set[Symbol], origin: Origin) -> list[SizeCheck]:
    """Tracing takes it that `squeeze` keeps a size from data, and all that follows is traced for that rank."""
    if getattr(op, "overloadpacket", None) is not aten.squeeze:
        return []
    x, *named = args
    sizes = [x.sizes[dim] for dim in leaves(named)] if named and x.rank else x.sizes
    message = f"squeeze {RANK_FROM_DATA}. Name only dimensions that are always 1, as in nonzero().squeeze(1)"
    margins = (-1 - equal(size, 1) for size in sizes if not from_data.isdisjoint(symbols(size)))
    return [SizeCheck(margin, message, (), origin) for margin in margins if not nonnegative(margin)]


def _spelt(shape: Shape) -> str:
    return f"[{', '.join('{}' for _ in shape)}]"


def same_shape(what: str, shape: Shape, wanted: Shape) -> Demand:
    margin = all_of(map(equal, shape, wanted)) if len(shape) == len(wanted) else -1
    return Demand(margin, f"{what} must have shape {_spelt(wanted)}, but has {_spelt(shape)}", (*wanted, *shape))


def expands_to(shape: Shape, wanted: Shape) -> Demand:
    """Demands that a shape broadcasts. A symbolic size does only if it was 1 when traced, as in `Strided.address`."""
    margins = [
        any_of([equal(size, target), *([equal(size, 1)] if hint(size) == 1 else [])])
        for size, target in zip(reversed(shape), reversed(wanted), strict=False)
        if size not in (1, target)
    ]
    extra = [equal(size, 1) for size in shape[: max(len(shape) - len(wanted), 0)]]
    message = f"a tensor of shape {_spelt(shape)} cannot be broadcast to {_spelt(wanted)}"
    return Demand(all_of(margins + extra), message, (*shape, *wanted))


@precondition(aten.copy.default, aten.copy_.default, aten.masked_fill, aten.expand.default, aten._prelu_kernel)
def _broadcasts(result: Strided, *args: object, **kwargs: object) -> Demands:
    return (expands_to(x.sizes, result.sizes) for x in leaves((args, kwargs)) if isinstance(x, Strided))


def _picks(x: Strided, dim: int, index: Index) -> Demand:
    size = x.sizes[dim]
    message = f"index {{}} is out of bounds for dimension {wrap_dim(dim, x.rank)} with size {{}}"
    return Demand(all_of([index + size, size - 1 - index]), message, (index, size))


@precondition(aten.select.int)
def _select(_: Strided, x: Strided, dim: int, index: Index) -> Demands:
    yield _picks(x, dim, index)


@precondition(aten.select_scatter)
def _select_scatter(_: Strided, base: Strided, source: Strided, dim: int, index: Index) -> Demands:
    require(base.rank, "eager refuses a tensor with no dimensions")
    dim = wrap_dim(dim, base.rank)
    yield _picks(base, dim, index)
    yield same_shape("the source", source.sizes, base.sizes[:dim] + base.sizes[dim + 1 :])


@precondition(aten.slice_scatter)
def _slice_scatter(
    _: Strided, base: Strided, source: Strided, dim: int, start: Index | None, end: Index | None, step: Index
) -> Demands:
    require(base.rank, "eager refuses a tensor with no dimensions")
    yield Demand(step - 1, "the step must be positive, but is {}", (step,))
    _first, length = slice_range(base.sizes[dim], start, end, step)
    yield same_shape("the source", source.sizes, replaced(base.sizes, wrap_dim(dim, base.rank), length))


@precondition(aten.diagonal_scatter.default)
def _diagonal_scatter(_: Strided, base: Strided, source: Strided, offset: Index, first: int, second: int) -> Demands:
    dims = [wrap_dim(dim, base.rank) for dim in (first, second)]
    require(dims[0] != dims[1], "eager refuses the dimensions")
    rows = base.sizes[first] + arith.minimum(offset, 0)
    columns = base.sizes[second] - arith.maximum(offset, 0)
    others = [size for dim, size in enumerate(base.sizes) if dim not in dims]
    yield same_shape("the source", source.sizes, [*others, arith.maximum(arith.minimum(rows, columns), 0)])


@precondition(aten.as_strided.default)
def _as_strided(view: Strided, x: Strided, *_: object) -> Demands:
    numbers = (*view.sizes, *view.strides, view.offset)
    yield Demand(all_of(numbers), f"sizes, strides and offset must not be negative, but are {_spelt(numbers)}", numbers)
    end = view.offset + arith.dot([size - 1 for size in view.sizes], view.strides) + 1
    span = x.buffer.span
    margin = any_of([span - end, *(-size for size in view.sizes if not nonnegative(size - 1))])
    yield Demand(margin, "a view that needs {} elements is out of bounds for storage of {}", (end, span))


@precondition(aten.view.default, aten._unsafe_view.default, aten.view_copy.default)
def _view(view: Strided, x: Strided, *_: object) -> Demands:
    message = f"the shape {_spelt(view.sizes)} is invalid for input of size {{}}"
    yield Demand(all_of([*view.sizes, equal(view.numel, x.numel)]), message, (*view.sizes, x.numel))


@precondition(aten.addmm.default, aten.baddbmm.default)
def _addmm(_: Strided, bias: Strided, a: Strided, b: Strided, **__: object) -> Demands:
    yield expands_to(bias.sizes, (*a.sizes[:-1], b.sizes[-1]))


def _each_shaped(wanted: Shape, **tensors: Strided | None) -> Demands:
    return (same_shape(name, x.sizes, wanted) for name, x in tensors.items() if x is not None)


def _not_empty(result: Strided, dims: int) -> Demand:
    sizes = result.sizes[result.rank - dims :]
    return Demand(
        all_of(size - 1 for size in sizes), f"the input is too small: the output would be {_spelt(sizes)}", sizes
    )


def _convolution_operands(x: Strided, weight: Strided, *geometry: Any) -> Demands:
    strides, padding, dilation, transposed, output_padding, groups = geometry
    require(x.rank == weight.rank, "an unbatched input")
    margins = [*padding, *output_padding, *(each - 1 for each in (*strides, *dilation, groups))]
    yield Demand(all_of(margins), "a stride, padding or dilation is too small")
    channels = weight.sizes[0] if transposed else weight.sizes[1] * groups
    yield Demand(equal(x.sizes[1], channels), "the input must have {} channels, but has {}", (channels, x.sizes[1]))
    yield Demand(-arith.mod(weight.sizes[0], groups), "{} filters cannot form {} groups", (weight.sizes[0], groups))


@precondition(aten.convolution.default)
def _convolution(result: Strided, x: Strided, weight: Strided, bias: Strided | None, *geometry: Any) -> Demands:
    yield from _convolution_operands(x, weight, *geometry)
    yield from _each_shaped(result.sizes[1:2], bias=bias)
    yield _not_empty(result, result.rank - 2)


@precondition(aten.convolution_backward.default)
def _convolution_backward(_: Strided, grad: Strided, x: Strided, weight: Strided, __: object, *rest: Any) -> Demands:
    *geometry, _mask = rest
    yield from _convolution_operands(x, weight, *geometry)
    strides, padding, dilation, transposed, output_padding, groups = geometry
    sides = []
    settings = (
        each * (x.rank - 2) if len(each) == 1 else each for each in (strides, padding, dilation, output_padding)
    )
    for size, length, stride, margin, gap, extra in zip(x.sizes[2:], weight.sizes[2:], *settings, strict=False):
        overhang = (length - 1) * gap + 1 - 2 * margin
        sides.append(
            (size - 1) * stride + overhang + extra if transposed else arith.floor_div(size - overhang, stride) + 1
        )
    channels = weight.sizes[1] * groups if transposed else weight.sizes[0]
    yield same_shape("the gradient", grad.sizes, (x.sizes[0], channels, *sides))


@precondition(aten._scaled_dot_product_flash_attention_for_cpu)
def _attention(
    _: Strided, query: Strided, key: Strided, *__: object, attn_mask: Strided | None, **___: object
) -> Demands:
    if attn_mask is not None:
        scores = (*query.sizes[:-1], key.sizes[-2])
        # The kernel broadcasts only a size that is always 1.
        pairs = zip(reversed(attn_mask.sizes), reversed(scores), strict=False)
        require(all(size in (1, wanted) or hint(size) != 1 for size, wanted in pairs), "a size of the mask may be 1")
        yield expands_to(attn_mask.sizes, scores)


@precondition(aten.native_layer_norm, aten._fused_rms_norm)
def _layer_norm(_: Strided, x: Strided, shape: list[Index], *parameters: object) -> Demands:
    require(0 < len(shape) <= x.rank, "eager refuses the normalised shape")
    yield same_shape("the last dimensions of the input", x.sizes[-len(shape) :], shape)
    yield from (same_shape("a weight or bias", each.sizes, shape) for each in parameters if isinstance(each, Strided))


@precondition(
    aten.native_group_norm,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
)
def _per_channel(_: Strided, x: Strided, *parameters: object) -> Demands:
    require(x.rank > 1, "eager refuses an input without channels")
    for each in parameters:
        if isinstance(each, Strided):
            yield same_shape("a weight, bias or statistic", each.sizes, x.sizes[1:2])


@precondition(aten.nll_loss_forward, aten.nll_loss2d_forward)
def _nll_loss(_: Strided, scores: Strided, target: Strided, weight: Strided | None, *__: object) -> Demands:
    if scores.rank > 1:
        yield from _each_shaped(scores.sizes[:1] + scores.sizes[2:], target=target)
        yield from _each_shaped(scores.sizes[1:2], weight=weight)


@precondition(aten.constant_pad_nd)
def _constant_pad(_: Strided, x: Strided, padding: list[Index], *__: object) -> Demands:
    for size, before, after in zip(reversed(x.sizes), padding[::2], padding[1::2], strict=False):
        left = size + arith.minimum(before, 0) + arith.minimum(after, 0)
        yield Demand(left, "the padding ({}, {}) removes more than the size {}", (before, after, size))


@precondition(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def _reflection_pad(_: Strided, x: Strided, padding: list[Index]) -> Demands:
    for number, width in enumerate(padding):
        size = x.sizes[-1 - number // 2]
        yield Demand(size - 1 - width, "the padding {} must be less than the size {}", (width, size))


@precondition(aten.searchsorted.Tensor)
def _search(_: Strided, rows: Strided, keys: Strided, **__: object) -> Demands:
    if rows.rank > 1:
        yield same_shape("the rows of the keys", keys.sizes[:-1], rows.sizes[:-1])
