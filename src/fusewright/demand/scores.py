"""Finds the masks and biases that lead up to a softmax, and describes what it can then see."""

import math
from typing import Any

import torch
from torch import fx

from fusewright.demand.axes import Shape, dims_of, reshaped, whole
from fusewright.demand.facts import PRODUCTS, Facts, dtype_of, is_tensor, with_sources
from fusewright.demand.flows import PERMUTES, RESHAPES, Flows, ops
from fusewright.demand.masks import Masks
from fusewright.demand.peaks import Formula, Peaks, larger
from fusewright.demand.regions import Part
from fusewright.demand.rows import HIDING_PENALTY, UNDERFLOW, Masking, Visible
from fusewright.ir.algebra.arith import exact_quotient
from fusewright.ir.algebra.index import hint, product
from fusewright.lowering.table import aten, math_type

SOFTMAXES = ops("_softmax _safe_softmax")
# Scores stay far from the largest float through these.
_MODERATE_IN_BOTH = ops("add.Tensor sub.Tensor mul.Tensor mul.Scalar")
_MODERATE = (
    _MODERATE_IN_BOTH | RESHAPES | PERMUTES | ops("_to_copy expand slice.Tensor gather tanh div.Tensor div.Scalar")
)
_SCALINGS = ops("mul.Tensor mul.Scalar div.Tensor div.Scalar")
_DEEPEST_SCORES = 16
_LARGEST_MODERATE_FACTOR = 2**32
# With fewer tokens than this, to measure weights in each call would cost more than it saves.
_TOKENS_THAT_REPAY_A_BOUND = 64


class Scores:
    """`peak` bounds the scores of every softmax that `is_bounded`."""

    def __init__(self, facts: Facts, flows: Flows, masks: Masks) -> None:
        self.peaks = Peaks(facts)
        self.peak: Formula = 0.0
        self._facts = facts
        self._flows = flows
        self._masks = masks

    def of_softmax(self, node: Any) -> Part | None:
        """What a softmax sees, and along which axes of its own."""
        if node in self._facts.early or not self._facts.has_elements(node) or not (shape := self._facts.shape(node)):
            return None
        dim = node.args[1] % len(shape)
        listed, scores, scale = self._steps_before(node.args[0])
        if not listed or product(shape[dim + 1 :]) != 1:
            return None
        has_queries = dim == len(shape) - 1 > 1
        sizes = self.sizes(shape, listed) if has_queries else (product(shape[:dim]), 1, 1, shape[dim])
        axes = reshaped(whole(sizes, (0, 2, 3)), sizes, shape)
        if (steps := self.placed(listed, sizes)) is None or not axes:
            return None
        source: Any = scores
        while source.target in _MODERATE and is_tensor(source.args[0]):
            source = source.args[0]
        stream = self.stream(source.args[-2], source.args[-1], sizes) if source.target in PRODUCTS else None
        is_bounded = self.needs_bound(steps, sizes) and self.bounded_by(self.peaks.of(scores, scale))
        visible = Visible(
            node,
            self.simplified(steps),
            sizes,
            stream,
            is_causal=False,
            zeroes_masked_rows=node.target is aten._safe_softmax.default,
            is_moderate=self._is_moderate(scores),
            is_bounded=is_bounded,
        )
        return Part(axes, visible) if visible.hides_keys else None

    def _steps_before(self, scores: Any) -> tuple[list[Masking], fx.Node, float]:
        """The masks and biases that lead up to a softmax, in order, the scores before them, and their scale."""
        steps: list[Masking] = []
        scale = 1.0
        while scores not in self._facts.early and self._flows.of(scores) is not None:
            step, source = self._step(scores)
            factor = self._factor(scores)
            is_step = self._masks.is_usable(step.mask) if step else factor is not None
            if not is_step or not is_tensor(source):
                break
            if product(self._facts.shape(source)) != product(self._facts.shape(scores)):
                break
            steps += [step._replace(factor=step.factor * scale)] if step else []
            scale *= factor or 1
            scores = source
        return steps[::-1], scores, scale

    def _factor(self, node: Any) -> float | None:
        """What a node that only scales or reshapes scores multiplies them by, if that is moderate and positive."""
        is_widened = node.target is aten._to_copy.default and dtype_of(node) == math_type(dtype_of(node.args[0]))
        if node.target in RESHAPES or is_widened:
            return 1
        number = self._facts.constant(node.args[1]) if node.target in _SCALINGS else None
        if number is None or not 1 / _LARGEST_MODERATE_FACTOR < number < _LARGEST_MODERATE_FACTOR:
            return None
        return number if node.target.overloadpacket is aten.mul else 1 / number

    def _step(self, node: Any) -> tuple[Masking | None, Any]:
        """The mask that a node applies, if any, and the scores that it applies it to."""
        shape = self._facts.shape(node)
        if node.target is aten.add.Tensor and not node.kwargs:
            bias, source = node.args if self._masks.is_usable(node.args[0]) else node.args[::-1]
            return Masking(bias, shape), source
        if node.target is aten.sub.Tensor and not node.kwargs:
            return Masking(node.args[1], shape, factor=-1), node.args[0]
        if node.target in ops("masked_fill.Scalar masked_fill.Tensor"):
            if (fill := self._facts.constant(node.args[2])) is not None:
                return Masking(node.args[1], shape, fill), node.args[0]
        for side in (1, 2) if node.target is aten.where.self else ():
            if (fill := self._facts.constant(node.args[side])) is not None:
                return Masking(node.args[0], shape, fill, hides_where=side == 1), node.args[3 - side]
        return None, node.args[0]

    def _is_moderate(self, node: Any, depth: int = 0) -> bool:
        if not is_tensor(node):
            return isinstance(node, int | float) and abs(node) < _LARGEST_MODERATE_FACTOR
        if node.target in ops("mm addmm bmm"):
            return True
        if node.target not in _MODERATE or depth > _DEEPEST_SCORES:
            return False
        operands = node.args[: 2 if node.target in _MODERATE_IN_BOTH else 1]
        return all(self._is_moderate(each, depth + 1) for each in operands)

    def sizes(self, shape: Shape, steps: list[Masking]) -> Shape:
        """Sequences, heads, queries and keys. Where one dimension counts the first two, the masks tell them apart."""
        leading = product(shape[:-2])
        sequences = shape[0] if len(shape) > 3 else leading
        for step in steps if len(shape) == 3 else ():
            is_flat = self._masks.is_usable(step.mask) and len(self._facts.shape(step.mask)) == 3
            first = self._masks.varying(step.mask)[:1] if is_flat else ()
            if len(step.shape) > 3:
                sequences = step.shape[0]
            elif dims_of(first) == {0} and first[0].end == leading:
                sequences = first[0].size
        heads = exact_quotient(leading, sequences)
        return (leading, 1, *shape[-2:]) if heads is None else (sequences, heads, *shape[-2:])

    def placed(self, steps: list[Masking], sizes: Shape) -> tuple[Masking, ...] | None:
        """The steps with where each varies. None if one is not early."""
        found = []
        for step in steps:
            link = self._flows.broadcast_link(step.mask, step.shape) if self._masks.is_usable(step.mask) else None
            if link is None or (step.fill is not None and dtype_of(step.mask) != torch.bool):
                return None
            axes = reshaped(link.result_axes(self._masks.varying(step.mask)) or (), step.shape, sizes)
            varies = tuple(size != 1 and (axes is None or dim in dims_of(axes)) for dim, size in enumerate(sizes))
            found.append(step._replace(mask=self._facts.twin(step.mask), varies=varies))
        return tuple(found)

    def simplified(self, steps: tuple[Masking, ...]) -> tuple[Masking, ...]:
        """The steps with each bias of 0 and minus infinity as the boolean mask that PyTorch made it from."""
        found = []
        for step in steps:
            bias: Any = step.mask
            while bias.target is aten.expand.default:
                bias = bias.args[0]
            values = [self._facts.constant(each) for each in bias.args[1:]] if bias.target is aten.where.self else []
            if step.fill is None and step.factor > 0 and values in ([0, -math.inf], [-math.inf, 0]):
                found.append(
                    Masking(self._facts.twin(bias.args[0]), step.shape, -math.inf, values[0] != 0, step.varies)
                )
            else:
                found.append(step)
        return tuple(found)

    def stream(self, query: fx.Node, key: fx.Node, sizes: Shape) -> fx.Node | None:
        """That of self-attention, or None."""
        stream = self._facts.stream(query)
        return stream if stream is self._facts.stream(key) and sizes[2] == sizes[3] else None

    def needs_bound(self, steps: tuple[Masking, ...], sizes: Shape) -> bool:
        """Whether a mask may have a penalty that hides keys only from scores that are small enough."""
        if not self._facts.has_frozen_inputs and hint(sizes[0] * sizes[3]) < _TOKENS_THAT_REPAY_A_BOUND:
            return False
        for step in steps:
            sources = with_sources(step.mask, lambda _: False) if step.fill is None else []
            numbers = [step.fill, *(self._facts.constant(each) for node in sources for each in node.args)]
            # In half precision the lowest number is such a penalty.
            limit = math.inf if dtype_of(step.mask) == torch.float16 else HIDING_PENALTY
            if any(each is not None and UNDERFLOW < abs(each * step.factor) < limit for each in numbers):
                return True
            is_given = all(node.op == "placeholder" or node.target in RESHAPES | ops("expand") for node in sources)
            if sources and is_given and step.mask in self._facts.from_data:
                return True
        return False

    def bounded_by(self, peak: Formula | None) -> bool:
        if peak is not None:
            self.peak = larger(self.peak, peak)
        return peak is not None
