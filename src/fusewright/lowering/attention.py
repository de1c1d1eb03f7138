"""Attention, whether it is called by name or written out as matmul, softmax and matmul."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fusewright.ir import arith
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.contraction import Attention
from fusewright.ir.expr import Expr
from fusewright.ir.index import Index
from fusewright.lowering.rules import Lowering, aten, math_type, read, require, require_elements, rule

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.clone.default, aten.alias.default)


def _adjacent_floats(op: Lowering, x: Strided, convert: Callable[[Expr], Expr] | None = None) -> Strided:
    """`x` as float32 that is adjacent along the last dimension. What is broadcast elsewhere stays so."""
    if convert is None and x.dtype == torch.float32 and (x.strides[-1] == 1 or x.sizes[-1] == 1):
        return x
    sizes = [*(1 if stride == 0 else size for size, stride in zip(x.sizes[:-1], x.strides, strict=False)), x.sizes[-1]]
    copy = op.define(op.temporary(torch.float32, sizes), lambda at: convert(read(x, at)) if convert else read(x, at))
    return _broadcast(copy, x.sizes)


def _broadcast(x: Strided, sizes: tuple[Index, ...]) -> Strided:
    own = [0 if size == 1 else stride for size, stride in zip(x.sizes, x.strides, strict=True)]
    return Strided(x.buffer, sizes, (*[0] * (len(sizes) - x.rank), *own), x.offset)


def _split(x: Strided, dim: int, sizes: tuple[Index, ...]) -> Strided:
    strides = [x.strides[dim] * stride for stride in arith.row_major_strides(sizes)]
    return Strided(
        x.buffer,
        (*x.sizes[:dim], *sizes, *x.sizes[dim + 1 :]),
        (*x.strides[:dim], *strides, *x.strides[dim + 1 :]),
        x.offset,
    )


def _float_result(op: Lowering, result: Buffer) -> Strided:
    """Where the kernel writes: the result itself if that is float32 and adjacent along its last dimension."""
    direct = result.dtype == torch.float32 and result.strides[-1] == 1
    return (result if direct else op.temporary(torch.float32, result.sizes)).whole


def _copy_results(op: Lowering, *written: Strided) -> None:
    for number, view in enumerate(written):
        if view.buffer is not op.nth_result(number):
            op.define(op.nth_result(number), functools.partial(read, view))


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def _scaled_dot_product(
    op: Lowering,
    query: Strided,
    key: Strided,
    value: Strided,
    dropout: float,
    is_causal: bool,
    attn_mask: Strided | None,
    scale: float | None,
) -> None:
    require(math_type(query.dtype) == torch.float32, "attention is generated for float32 and half types")
    require(query.dtype == key.dtype == value.dtype and dropout == 0, "mixed dtypes or dropout")
    require_elements(*query.sizes, *key.sizes, *value.sizes)
    (batch, heads, queries, depth), shared = query.sizes, key.sizes[1]
    group = arith.exact_quotient(heads, shared)
    require(group is not None and key.sizes[:3] == value.sizes[:3] and key.sizes[0] == batch, "irregular heads")
    require(scale is not None or isinstance(depth, int), "the scale depends on a symbolic size")
    assert group is not None

    def grouped(x: Strided) -> Strided:
        return _split(x, 1, (shared, group))

    def repeated(x: Strided) -> Strided:
        return _broadcast(_split(_adjacent_floats(op, x), 1, (shared, 1)), (batch, shared, group, *x.sizes[2:]))

    result, logs = (_float_result(op, op.nth_result(number)) for number in range(2))
    scores = (batch, heads, queries, key.sizes[2])
    op.steps.append(
        Attention(
            grouped(result),
            grouped(_adjacent_floats(op, query)),
            repeated(key),
            repeated(value),
            1 / math.sqrt(depth) if scale is None and isinstance(depth, int) else scale or 0.0,
            (op.origin,),
            bias=attn_mask and grouped(_adjacent_floats(op, _broadcast(attn_mask, scores))),
            is_causal=is_causal,
            zeroes_masked_rows=True,
            log_sum_exp=grouped(_split(logs, 2, (queries, 1))),
        )
    )
    _copy_results(op, result, logs)


@dataclass(frozen=True)
class WrittenOut:
    """The parts of `softmax(mask(query @ keys * scale + bias)) @ value`, as graph nodes."""

    softmax: fx.Node
    products: fx.Node
    scale: float = 1.0
    bias: fx.Node | None = None
    mask: fx.Node | None = None
    hides_where: bool = True
    fill: float = 0.0

    @property
    def operands(self) -> list[Any]:
        return [*self.products.args, self.bias, self.mask]


def _shape(node: fx.Node) -> list[str]:
    return [str(size) for size in node.meta["val"].shape]


def _is_private(node: object) -> bool:
    """Whether it is a float32 value with one reader, so that it need not exist."""
    return (
        isinstance(node, fx.Node)
        and len(node.users) == 1
        and getattr(node.meta.get("val"), "dtype", None) == torch.float32
    )


def _through_reshapes(node: Any) -> Any:
    """Looks through ops that keep the order of elements and the last two dimensions."""
    while _is_private(node) and node.target in _RESHAPES:
        source = node.args[0]
        if _shape(source)[-2:] != _shape(node)[-2:] or (
            node.target is aten.expand.default and _shape(source) != _shape(node)
        ):
            break
        node = source
    return node


def _constant(node: Any) -> float | None:
    if isinstance(node, fx.Node) and node.target in (aten.scalar_tensor.default, aten.full.default):
        node = node.args[-1] if not _shape(node) and node.meta["val"].dtype == torch.float32 else None
    return float(node) if isinstance(node, int | float) else None


def match_written_out(node: fx.Node) -> WrittenOut | None:
    """The attention that a `bmm` completes, if nothing else reads its scores."""
    softmax: Any = _through_reshapes(node.args[0]) if node.target is aten.bmm.default else None
    if not _is_private(softmax) or softmax.target not in (aten._softmax.default, aten._safe_softmax.default):
        return None
    shape = _shape(softmax)
    if softmax.args[1] not in (-1, len(shape) - 1):
        return None
    found, scores = WrittenOut(softmax, softmax), softmax.args[0]

    def is_step(*targets: Any) -> bool:
        return _is_private(scores) and scores.target in targets and not scores.kwargs

    if is_step(aten.masked_fill.Scalar) and (fill := _constant(scores.args[2])) is not None:
        found, scores = replace(found, mask=scores.args[1], fill=fill), scores.args[0]
    elif is_step(aten.where.self):
        for side, other in ((1, 2), (2, 1)):
            if (fill := _constant(scores.args[side])) is not None:
                found, scores = (
                    replace(found, mask=scores.args[0], fill=fill, hides_where=side == 1),
                    scores.args[other],
                )
                break
    if is_step(aten.add.Tensor) and isinstance(scores.args[1], fx.Node):
        found, scores = replace(found, bias=scores.args[1]), scores.args[0]
    if is_step(aten.mul.Tensor, aten.div.Tensor) and (factor := _constant(scores.args[1])):
        found, scores = replace(found, scale=factor if scores.target is aten.mul.Tensor else 1 / factor), scores.args[0]
    products = _through_reshapes(scores)
    if not _is_private(products) or products.target is not aten.bmm.default or _shape(scores) != shape:
        return None
    return replace(found, products=products)


def lower_written_out(
    op: Lowering, found: WrittenOut, scores: tuple[Index, ...], value: Strided, *operands: Any
) -> None:
    query, keys, bias, mask = operands
    require(all(each is None or isinstance(each, Strided) for each in operands), "an operand is not a plain tensor")
    require_elements(*query.sizes, *value.sizes)
    result = _float_result(op, op.result)
    views = (result, *(_adjacent_floats(op, each) for each in (query, keys.permute([0, 2, 1]), value)))
    result_view, query, key, value = (_split(view, 0, scores[:-2]) for view in views)
    op.steps.append(
        Attention(
            result_view,
            query,
            key,
            value,
            found.scale,
            (op.origin,),
            bias=bias and _adjacent_floats(op, _broadcast(bias, scores)),
            hidden=mask and _adjacent_floats(op, _broadcast(mask, scores), lambda set_: set_.eq(found.hides_where)),
            fill=found.fill,
            zeroes_masked_rows=found.softmax.target is aten._safe_softmax.default,
        )
    )
    _copy_results(op, result)
