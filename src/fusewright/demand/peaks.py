"""Bounds the scores of attention from the weights, without computing them.

A penalty such as -10000 hides a key only if no score can make up for it, and the scores of padding are not computed.
"""

import math
import operator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from fusewright.demand.builder import Builder
from fusewright.demand.facts import Facts, arguments_of, is_tensor
from fusewright.demand.flows import ATTENTIONS, RESHAPES, is_view, ops
from fusewright.lowering.table import aten

_DEEPEST = 48
_NO_LARGER = ops("_to_copy neg relu gelu silu")


class Measured:
    """The largest norm of an early node along a dimension, or with None its largest magnitude."""

    def __init__(self, node: fx.Node, dim: int | None) -> None:
        self.node = node
        self.dim = dim


class Combined:
    def __init__(self, op: Any, left: "Formula", right: "Formula") -> None:
        self.op = op
        self.operands = left, right


Formula: TypeAlias = float | Measured | Combined


class Bound(NamedTuple):
    """Limits on the magnitude of a value's elements, and on the norm of each vector along its last dimension."""

    peak: Formula
    norm: Formula | None = None


def _sum(left: Formula, right: Formula) -> Formula:
    return Combined(aten.add.Tensor, left, right)


def _product(left: Formula, right: Formula) -> Formula:
    return Combined(aten.mul.Tensor, left, right)


def larger(left: Formula, right: Formula) -> Formula:
    return Combined(aten.maximum.default, left, right)


class Peaks:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._bounds: dict[fx.Node, Bound | None] = {}

    def of_scores(self, query: fx.Node, key: fx.Node, scale: float) -> Formula | None:
        width = self._facts.shape(query)[-1]
        first, second = self._bound(query, 0), self._bound(key, 0)
        if first is None or second is None or not isinstance(width, int):
            return None
        return _product(_product(first.peak, second.peak), abs(scale) * width)

    def of(self, node: fx.Node, scale: float) -> Formula | None:
        bound = self._bound(node, 0)
        return None if bound is None else _product(bound.peak, scale)

    def _bound(self, value: Any, depth: int) -> Bound | None:
        if not isinstance(value, fx.Node):
            return Bound(abs(float(value))) if isinstance(value, int | float) else None
        if depth > _DEEPEST or not is_tensor(value) or not self._facts.has_elements(value):
            return None
        if value not in self._bounds:
            is_early = value in self._facts.early
            self._bounds[value] = self._measured(value) if is_early else self._derived(value, depth + 1)
        return self._bounds[value]

    def _measured(self, node: fx.Node) -> Bound:
        return Bound(Measured(node, None), Measured(node, -1) if self._facts.shape(node) else None)

    def _width(self, node: fx.Node) -> int | None:
        last = self._facts.shape(node)[-1:]
        return last[0] if last and isinstance(last[0], int) else None

    def _norm(self, value: Any, bound: Bound, width: int) -> Formula:
        """Of the value as it is broadcast to this width."""
        if bound.norm is not None and self._width(value) == width:
            return bound.norm
        return _product(bound.peak, math.sqrt(width))

    def _derived(self, node: Any, depth: int) -> Bound | None:
        op = node.target
        if node.op != "call_function" or not node.args:
            return None
        source = node.args[0]
        if op is operator.getitem:
            return self._first_result(source, depth) if node.args[1] == 0 or is_view(node) else None
        if is_view(node) or op in _NO_LARGER:
            bound = self._bound(source, depth)
            keeps_rows = op in RESHAPES | _NO_LARGER and self._width(node) == self._width(source) is not None
            return bound if bound is None or keeps_rows else Bound(bound.peak)
        if op in ops("tanh sigmoid"):
            return Bound(1.0)
        if (width := self._width(node)) is not None and self._is_normalised(node):
            return Bound(math.sqrt(width), math.sqrt(width))
        if op in ops("mm addmm bmm") and not node.kwargs:
            return self._multiplied(node, depth)
        if op in ops("div.Tensor div.Scalar") and (divisor := self._facts.constant(node.args[1])):
            return self._combined(node, _product, [source, 1 / divisor], depth)
        if op in ops("add.Tensor sub.Tensor cat stack") and not node.kwargs:
            joined = self._combined(node, _sum, source if isinstance(source, list) else node.args, depth)
            return joined if joined is None or not isinstance(source, list) else Bound(joined.peak)
        return self._combined(node, _product, node.args, depth) if op in ops("mul.Tensor mul.Scalar") else None

    def _combined(self, node: fx.Node, combine: Any, operands: Any, depth: int) -> Bound | None:
        # The factor that is computed sets the norm, and a weight only scales it.
        ordered = sorted(operands, key=lambda each: not is_tensor(each) or each in self._facts.early)
        bounds = [bound for each in ordered if (bound := self._bound(each, depth)) is not None]
        if len(bounds) < len(ordered):
            return None
        width = self._width(node) or 0
        peak = bounds[0].peak
        norm = self._norm(ordered[0], bounds[0], width)
        for each, bound in zip(ordered[1:], bounds[1:], strict=True):
            peak = combine(peak, bound.peak)
            norm = combine(norm, self._norm(each, bound, width) if combine is _sum else bound.peak)
        return Bound(peak, norm if width else None)

    def _multiplied(self, node: Any, depth: int) -> Bound | None:
        *bias, left, right = node.args
        if node.target is aten.bmm.default and _is_softmax(left):
            values = self._bound(right, depth)
            return values and Bound(values.peak)
        bounds = [bound for each in (left, right, *bias) if (bound := self._bound(each, depth)) is not None]
        if len(bounds) < len(node.args) or (width := self._width(left)) is None:
            return None
        columns = Measured(right, -2) if right in self._facts.early else _product(bounds[1].peak, math.sqrt(width))
        peak = _product(self._norm(left, bounds[0], width), columns)
        return Bound(_sum(peak, bounds[2].peak) if bias else peak)

    def _first_result(self, node: Any, depth: int) -> Bound | None:
        if node.target in ops("native_layer_norm _fused_rms_norm"):
            given = arguments_of(node)
            if len(given["normalized_shape"]) != 1 or (width := self._width(node)) is None:
                return None
            found = Bound(math.sqrt(width), math.sqrt(width))
            if given["weight"] is not None and (weight := self._bound(given["weight"], depth)):
                found = Bound(*[_product(found.peak, weight.peak)] * 2)
            if given.get("bias") is not None and (bias := self._bound(given["bias"], depth)):
                found = Bound(_sum(found.peak, bias.peak), _sum(found.peak, self._norm(given["bias"], bias, width)))
            return found if all(each in self._facts.early for each in node.all_input_nodes[1:]) else None
        if node.target is aten.native_dropout.default and isinstance(chance := node.args[1], float) and chance < 1:
            return self._combined(node, _product, [node.args[0], 1 / (1 - chance)], depth)
        if node.target is ATTENTIONS[0] or is_view(node):
            bound = self._bound(node.args[0 if is_view(node) else 2], depth)
            return bound and Bound(bound.peak)
        return None

    def _is_normalised(self, node: Any) -> bool:
        """Whether it is rows divided by their root mean square, as a norm that is written out gives."""
        if node.target not in ops("mul.Tensor div.Tensor") or not all(map(is_tensor, node.args)):
            return False
        rows, scale = node.args
        is_inverse = node.target is aten.mul.Tensor
        if scale.target is operator.getitem:
            norm, number = scale.args
            mean = rows.args[1] if rows.target is aten.sub.Tensor and rows.args[0] is norm.args[0] else None
            is_of_norm = norm.target is aten.native_layer_norm.default and len(norm.args[1]) == 1
            return is_inverse and is_of_norm and number == 2 and getattr(mean, "args", None) == (norm, 1)
        scale = _without_epsilon(scale) if not is_inverse else scale
        if scale.target is aten.std.correction and not is_inverse:
            return _is_deviation(rows, scale)
        if scale.target is not (aten.rsqrt.default if is_inverse else aten.sqrt.default):
            return False
        spread = _without_epsilon(scale.args[0])
        if spread.target is aten.var.correction:
            return _is_deviation(rows, spread)
        squares: Any = spread.args[0] if spread.target is aten.mean.dim and _is_per_row(spread) else None
        return squares is not None and squares.target is aten.pow.Tensor_Scalar and squares.args == (rows, 2)


def _is_softmax(node: Any) -> bool:
    while node.target in RESHAPES or node.target is aten.expand.default:
        if node.meta["val"].dim() < 1 or str(node.meta["val"].shape[-1:]) != str(node.args[0].meta["val"].shape[-1:]):
            return False
        node = node.args[0]
    return node.target in ops("_softmax _safe_softmax") and node.args[1] in (-1, node.meta["val"].dim() - 1)


def _without_epsilon(node: Any) -> Any:
    is_added = node.target is aten.add.Tensor and isinstance(node.args[1], float) and not node.kwargs
    return node.args[0] if is_added and node.args[1] >= 0 else node


def _is_per_row(reduction: Any) -> bool:
    given = arguments_of(reduction)
    return bool(given["keepdim"]) and list(given["dim"] or ()) in ([-1], [reduction.meta["val"].dim() - 1])


def _is_deviation(rows: Any, spread: Any) -> bool:
    """Whether the rows are `x - x.mean(-1)`, where `spread` is the variance or the standard deviation of `x`."""
    if rows.target is not aten.sub.Tensor or rows.kwargs or getattr(rows.args[1], "target", None) is not aten.mean.dim:
        return False
    x, mean = rows.args
    is_plain = arguments_of(spread)["correction"] in (None, 0, 1)
    return is_plain and x is mean.args[0] is spread.args[0] and _is_per_row(mean) and _is_per_row(spread)


def evaluate(formula: Formula, build: Builder, early: Any, done: dict[Formula, fx.Node]) -> fx.Node:
    """A formula as a float64 scalar in the new graph. `early` gives the copy of an early node there."""
    if isinstance(formula, int | float):
        return build.full((), formula, torch.float64)
    if formula not in done:
        if isinstance(formula, Combined):
            done[formula] = build.pointwise(
                formula.op, *(evaluate(each, build, early, done) for each in formula.operands)
            )
        else:
            done[formula] = _measure(build, build.cast(early(formula.node), torch.float32), formula.dim)
    return done[formula]


def _measure(build: Builder, x: fx.Node, dim: int | None) -> fx.Node:
    rank = len(build.sizes(x))
    if dim is None:
        magnitudes = build.pointwise(aten.abs.default, x)
    else:
        squares = build.reduce(aten.sum.dim_IntList, build.pointwise(aten.mul.Tensor, x, x), [rank + dim])
        magnitudes = build.pointwise(aten.sqrt.default, squares)
    return build.cast(build.reshape(build.reduce(aten.amax.default, magnitudes, range(rank)), ()), torch.float64)
