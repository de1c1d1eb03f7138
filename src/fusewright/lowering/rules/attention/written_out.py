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
    adjacent_sum,
    broadcast,
    copy_result,
    float_result,
    split,
)
from fusewright.lowering.table import Lowering, aten, require, require_elements

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.clone.default, aten.alias.default)
_PRODUCTS = (aten.mul.Tensor, aten.mul.Scalar)
_QUOTIENTS = (aten.div.Tensor, aten.div.Scalar)
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
_TAKE_A_PENALTY = (*_PRODUCTS, aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten.where.self)
_COARSE = 1e2, 1e12
_STEPS_TO_A_PENALTY = 8
_FLAT_RANK = 3  # that of the operands of `bmm`


@dataclass(frozen=True)
class WrittenOut:
    """The parts of `softmax(mask(query @ keys * scale + sum(biases))) @ value`, as graph nodes.

    The value is the second operand of the `bmm` that was matched. All products have one batch dimension, of size N.
    """

    softmax: fx.Node  # `_softmax`, or `_safe_softmax`, which gives zeros for a fully masked row
    # A step of the form [..., queries, keys], whose first sizes multiply to N. It is the softmax unless that is flat.
    scores: fx.Node
    query: fx.Node  # [N, queries, depth]
    keys: fx.Node  # [N, depth, keys]
    scale: float = 1.0
    biases: tuple[fx.Node, ...] = ()  # each broadcasts to the shape of `scores`, unless it `is_flat`
    mask: fx.Node | None = None  # boolean, and shaped as a bias is
    hides_where: bool = True  # the value of the mask at which a score is replaced
    fill: float = 0.0  # what it is replaced by

    @property
    def operands(self) -> list[Any]:
        return [self.query, self.keys, self.mask, *self.biases]

    def is_flat(self, term: fx.Node) -> bool:
        """Whether a bias or the mask has the one batch dimension N, where `scores` may have several."""
        return _shape(term)[:-2] == _shape(self.query)[:-2]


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


def _is_step(node: Any, *targets: Any) -> bool:
    return _is_private(node) and node.target in targets and not node.kwargs


def match_written_out(node: fx.Node) -> WrittenOut | None:
    """The attention that a `bmm` completes, if nothing else reads its scores."""
    softmax: Any = _through_reshapes(node.args[0]) if node.target is aten.bmm.default else None
    if not _is_private(softmax) or softmax.target not in (aten._softmax.default, aten._safe_softmax.default):
        return None
    if softmax.args[1] not in (-1, len(_shape(softmax)) - 1):
        return None
    found = WrittenOut(softmax, scores=softmax, query=softmax, keys=softmax)
    whole = _match_masked(found, _through_reshapes(softmax.args[0]))
    # The kernel adds the biases to each other first. A row that is all penalised would then be rounded otherwise.
    return None if whole and len(whole.biases) > 1 and any(map(_has_coarse_penalty, whole.biases)) else whole


def _has_coarse_penalty(bias: fx.Node) -> bool:
    """Whether a bias is made with a number such as -10000, which rounds a score coarsely but does not absorb it."""
    level = [bias]
    for _ in range(_STEPS_TO_A_PENALTY):
        numbers = [_constant(each) for node in level if node.target in _TAKE_A_PENALTY for each in node.args]
        if any(number is not None and _COARSE[0] < abs(number) < _COARSE[1] for number in numbers):
            return True
        level = list({source: None for node in level if node.target not in _MATMULS for source in node.all_input_nodes})
    return False


def _match_masked(found: WrittenOut, step: Any) -> WrittenOut | None:
    """This and the next two each take the steps of one kind, from the softmax back towards the first product."""
    if _is_step(step, aten.masked_fill.Scalar) and (fill := _constant(step.args[2])) is not None:
        return _match_before(replace(found, mask=step.args[1], fill=fill), step, step.args[0])
    for side, other in ((1, 2), (2, 1)) if _is_step(step, aten.where.self) else ():
        if (fill := _constant(step.args[side])) is not None:
            masked = replace(found, mask=step.args[0], fill=fill, hides_where=side == 1)
            return _match_before(masked, step, step.args[other])
    return _match_biased(found, step)


def _match_biased(found: WrittenOut, step: Any) -> WrittenOut | None:
    if _is_step(step, aten.add.Tensor):
        for earlier, bias in (step.args, step.args[::-1]):
            is_tensor = isinstance(bias, fx.Node) and isinstance(bias.meta.get("val"), torch.Tensor)
            if is_tensor and (whole := _match_before(replace(found, biases=(bias, *found.biases)), step, earlier)):
                return whole
        return None
    if _is_private(step) and step.target is aten.baddbmm.default:
        bias, query, keys = step.args
        factor, weight = (_constant(step.kwargs.get(name, 1)) for name in ("alpha", "beta"))
        if not factor or weight not in (0, 1):
            return None
        return replace(found, query=query, keys=keys, scale=factor, biases=((bias,) if weight else ()) + found.biases)
    return _match_scaled(found, step)


def _match_scaled(found: WrittenOut, step: Any) -> WrittenOut | None:
    while _is_step(step, *_PRODUCTS, *_QUOTIENTS) and (factor := _constant(step.args[1])):
        found = replace(found, scale=found.scale * factor if step.target in _PRODUCTS else found.scale / factor)
        step = _through_reshapes(step.args[0])
    return replace(found, query=step.args[0], keys=step.args[1]) if _is_step(step, aten.bmm.default) else None


def _match_before(found: WrittenOut, step: fx.Node, earlier: Any) -> WrittenOut | None:
    """Goes on from a step that applies a bias or the mask to the `earlier` scores, which it must not broadcast."""
    if not _is_private(earlier) or _shape(earlier) != _shape(step):
        return None
    if len(_shape(found.scores)) == _FLAT_RANK:
        found = replace(found, scores=step) if len(_shape(step)) > _FLAT_RANK else found
    elif len(_shape(step)) > _FLAT_RANK and _shape(step) != _shape(found.scores):
        return None
    return _match_biased(found, _through_reshapes(earlier))


def lower_written_out(
    op: Lowering, found: WrittenOut, scores: tuple[Index, ...], value: Strided, *operands: Any
) -> None:
    """`scores` are the sizes of `found.scores`, and `operands` the values of `found.operands`."""
    query, keys, mask, *biases = operands
    require(all(each is None or isinstance(each, Strided) for each in operands), "an operand is not a plain tensor")
    require_elements(*query.sizes, *value.sizes)

    def per_score(node: fx.Node, term: Strided) -> Strided:
        if found.is_flat(node):
            return split(broadcast(term, (query.sizes[0], *scores[-2:])), 0, scores[:-2])
        return broadcast(term, scores)

    result = float_result(op, op.result)
    views = (result, *(adjacent_floats(op, each) for each in (query, keys.permute([0, 2, 1]), value)))
    hidden = None
    if found.mask is not None:
        hidden = adjacent_floats(op, per_score(found.mask, mask), lambda set_: set_.eq(found.hides_where))
    result_view, query_view, key_view, value_view = (split(view, 0, scores[:-2]) for view in views)
    op.steps.append(
        Attention(
            result_view,
            query_view,
            key_view,
            value_view,
            found.scale,
            (op.origin,),
            bias=adjacent_sum(op, list(map(per_score, found.biases, biases))) if biases else None,
            hidden=hidden,
            fill=found.fill,
            may_round=op.may_round,
            zeroes_masked_rows=found.softmax.target is aten._safe_softmax.default,
        )
    )
    copy_result(op, result)
