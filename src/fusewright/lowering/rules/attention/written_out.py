"""Attention that is written out as matmul, softmax and matmul."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fusewright.ir.algebra.index import Index
from fusewright.ir.buffer import Strided
from fusewright.ir.routines.attention import Attention
from fusewright.lowering.rules.attention.operands import (
    adjacent_floats,
    broadcast,
    copy_result,
    float_result,
    split,
)
from fusewright.lowering.table import Lowering, aten, require, require_elements

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.clone.default, aten.alias.default)


@dataclass(frozen=True)
class WrittenOut:
    """The parts of `softmax(mask(query @ keys * scale + sum(biases))) @ value`, as graph nodes.

    `query` and `keys` are the operands of the first `bmm`. Each bias, and the mask, broadcasts to the softmax's shape.
    """

    softmax: fx.Node
    query: fx.Node
    keys: fx.Node
    scale: float = 1.0
    biases: tuple[fx.Node, ...] = ()
    mask: fx.Node | None = None
    hides_where: bool = True
    fill: float = 0.0

    @property
    def operands(self) -> list[Any]:
        return [self.query, self.keys, self.mask, *self.biases]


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
    found, scores = WrittenOut(softmax, softmax, softmax), softmax.args[0]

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
        found, scores = replace(found, biases=(scores.args[1],)), scores.args[0]
    if is_step(aten.mul.Tensor, aten.div.Tensor) and (factor := _constant(scores.args[1])):
        found, scores = replace(found, scale=factor if scores.target is aten.mul.Tensor else 1 / factor), scores.args[0]
    products = _through_reshapes(scores)
    if not _is_private(products) or products.target is not aten.bmm.default or _shape(scores) != shape:
        return None
    return replace(found, query=products.args[0], keys=products.args[1])


def lower_written_out(
    op: Lowering, found: WrittenOut, scores: tuple[Index, ...], value: Strided, *operands: Any
) -> None:
    query, keys, mask, *biases = operands
    bias = biases[0] if biases else None
    require(all(each is None or isinstance(each, Strided) for each in operands), "an operand is not a plain tensor")
    require_elements(*query.sizes, *value.sizes)
    result = float_result(op, op.result)
    views = (result, *(adjacent_floats(op, each) for each in (query, keys.permute([0, 2, 1]), value)))
    result_view, query, key, value = (split(view, 0, scores[:-2]) for view in views)
    op.steps.append(
        Attention(
            result_view,
            query,
            key,
            value,
            found.scale,
            (op.origin,),
            bias=bias and adjacent_floats(op, broadcast(bias, scores)),
            hidden=mask and adjacent_floats(op, broadcast(mask, scores), lambda set_: set_.eq(found.hides_where)),
            fill=found.fill,
            zeroes_masked_rows=found.softmax.target is aten._safe_softmax.default,
        )
    )
    copy_result(op, result)
