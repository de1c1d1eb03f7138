"""Attention, whether it is called by name or written out as matmul, softmax and matmul."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fusewright.ir.algebra import arith
from fusewright.ir.algebra.index import Index, hint, product
from fusewright.ir.buffer import Buffer, Strided
from fusewright.ir.combine import Combine
from fusewright.ir.contraction import Attention, AttentionBackward
from fusewright.ir.expr import Expr
from fusewright.lowering.table import Lowering, aten, math_type, read, require, require_elements, rule

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.clone.default, aten.alias.default)
_ENOUGH_TASKS, _FEWEST_KEYS_PER_PART = 8, 256
_GROUP_AFTER_HEAD = (1, 2, 0, 3, 4)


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


def _copy_result(op: Lowering, written: Strided) -> None:
    if written.buffer is not op.result:
        op.define(op.result, functools.partial(read, written))


class _Heads:
    """Puts the operands of a flash attention op in the form `[batch, shared head, head of its group, row, column]`."""

    def __init__(self, op: Lowering, query: Strided, key: Strided, value: Strided, dropout: float) -> None:
        require(math_type(query.dtype) == torch.float32, "attention is generated for float32 and half types")
        require(query.dtype == key.dtype == value.dtype and dropout == 0, "mixed dtypes or dropout")
        require_elements(*query.sizes, *key.sizes, *value.sizes)
        (batch, heads, queries, self._depth), shared = query.sizes, key.sizes[1]
        group = arith.exact_quotient(heads, shared)
        require(group is not None and key.sizes[:3] == value.sizes[:3] and key.sizes[0] == batch, "irregular heads")
        require(key.sizes[3] == self._depth, "queries and keys differ in depth")
        assert group is not None
        self._op, self._scores, self.sizes = op, (batch, heads, queries, key.sizes[2]), (batch, shared, group)

    def scale(self, given: float | None) -> float:
        if given is not None:
            return given
        require(isinstance(self._depth, int), "the scale depends on a symbolic size")
        return 1 / math.sqrt(hint(self._depth))

    def grouped(self, x: Strided) -> Strided:
        return _split(_adjacent_floats(self._op, x), 1, self.sizes[1:])

    def repeated(self, x: Strided) -> Strided:
        return _broadcast(_split(_adjacent_floats(self._op, x), 1, (self.sizes[1], 1)), (*self.sizes, *x.sizes[2:]))

    def per_query(self, x: Strided) -> Strided:
        return self.grouped(_split(x, 2, (x.sizes[2], 1)))

    def bias(self, mask: Strided | None) -> Strided | None:
        require(mask is None or mask.dtype.is_floating_point, "the mask is not additive")
        return mask and self.grouped(_broadcast(mask, self._scores))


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
    heads, result, logs = _Heads(op, query, key, value, dropout), _float_result(op, op.result), op.nth_result(1)
    attention = Attention(
        heads.grouped(result),
        heads.grouped(query),
        heads.repeated(key),
        heads.repeated(value),
        heads.scale(scale),
        (op.origin,),
        bias=heads.bias(attn_mask),
        is_causal=is_causal,
        zeroes_masked_rows=True,
        log_sum_exp=heads.per_query(logs.whole),
    )
    op.steps.append(attention)
    _copy_result(op, result)


def _partial_results(op: Lowering, result: Buffer, parts: Index) -> Strided:
    """Room for `parts` float32 terms of a result, along a new first dimension. A single one may be the result."""
    if parts == 1:
        return _broadcast(_float_result(op, result), (1, *result.sizes))
    order = Strided(result, (parts, *result.sizes), (result.numel, *result.strides[:-1], 0), 0)
    return op.temporary(torch.float32, order.sizes, order).whole


def _add_up(op: Lowering, result: Buffer, terms: Strided) -> None:
    if terms.buffer is not result:
        op.define(result, op.pool(Combine.SUM, terms.dtype, result, terms.sizes[:1], lambda at, n: read(terms, n + at)))


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def _scaled_dot_product_backward(
    op: Lowering,
    grad: Strided,
    query: Strided,
    key: Strided,
    value: Strided,
    result: Strided,
    log_sum_exp: Strided,
    dropout: float,
    is_causal: bool,
    attn_mask: Strided | None,
    scale: float | None,
) -> None:
    heads, wide = _Heads(op, query, key, value, dropout), torch.float32
    require(grad.sizes == result.sizes == (*query.sizes[:3], value.sizes[3]), "the gradient has another shape")
    require(log_sum_exp.sizes == query.sizes[:3], "the log-sum-exp has another shape")
    mean_grad = op.reduce(Combine.SUM, wide, grad, [3], lambda at: read(grad, at, wide) * read(result, at, wide))
    parts = max(min(_ENOUGH_TASKS // hint(product(heads.sizes)), hint(key.sizes[2]) // _FEWEST_KEYS_PER_PART), 1)
    terms = [_partial_results(op, op.nth_result(n), count) for n, count in enumerate([parts, *heads.sizes[2:] * 2])]
    attention = AttentionBackward(
        _split(terms[0], 2, heads.sizes[1:]),
        grad_key=terms[1].permute(_GROUP_AFTER_HEAD),
        grad_value=terms[2].permute(_GROUP_AFTER_HEAD),
        grad=heads.grouped(grad),
        query=heads.grouped(query),
        key=heads.repeated(key),
        value=heads.repeated(value),
        log_sum_exp=heads.per_query(log_sum_exp),
        mean_grad=heads.grouped(mean_grad),
        scale=heads.scale(scale),
        origins=(op.origin,),
        bias=heads.bias(attn_mask),
        is_causal=is_causal,
    )
    op.steps.append(attention)
    for number, each in enumerate(terms):
        _add_up(op, op.nth_result(number), each)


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
    _copy_result(op, result)
