"""Finds attention in each of its forms, and which keys its queries see."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.demand import regions
from fusewright.demand.axes import Axes, Axis, Shape, dims_of, merged, quotient, reshaped, whole
from fusewright.demand.facts import PRODUCTS, Facts, arguments_of, dtype_of, is_tensor
from fusewright.demand.flows import ATTENTIONS, PERMUTES, RESHAPES, Flows, ops
from fusewright.demand.masks import Masks
from fusewright.demand.regions import Part, Region
from fusewright.demand.rows import Closure, Keys, Masking, Rows, Visible
from fusewright.ir.algebra.arith import exact_quotient
from fusewright.ir.algebra.index import product
from fusewright.lowering.rules.attention.dropout import dropout_attention_backward
from fusewright.lowering.rules.attention.written_out import match_written_out
from fusewright.lowering.table import aten, math_type

SOFTMAXES = ops("_softmax _safe_softmax")
# What the backward ops call the gradient, the result and the log-sum-exp.
SAVED = ("grad", "grad_out", "result", "out", "log_sum_exp", "logsumexp")
_BACKWARD = (aten._scaled_dot_product_flash_attention_for_cpu_backward.default, dropout_attention_backward)
# Scores stay far from the largest float through these.
_MODERATE = (
    RESHAPES | PERMUTES | ops("_to_copy expand slice.Tensor gather tanh add.Tensor sub.Tensor mul.Tensor div.Tensor")
)
_DEEPEST_SCORES = 16


class Tokens(NamedTuple):
    """Queries or keys. With `is_shared` the rows are positions that hold for every sequence."""

    rows: Rows
    is_shared: bool


@dataclass(frozen=True)
class Attention:
    """One op, or several written out, of which `inner` has all but the last.

    `saved` has the gradient, the result and the log-sum-exp that a backward op takes. `noise` has the bits of the
    queries and of the keys, and `chance` is that of dropout.
    """

    node: fx.Node
    query: fx.Node
    key: fx.Node
    value: fx.Node
    visible: Visible
    steps: tuple[Masking, ...]
    scale: float
    saved: tuple[fx.Node, ...] = ()
    noise: tuple[fx.Node, ...] = ()
    chance: float = 0.0
    inner: frozenset[fx.Node] = frozenset()

    @property
    def has_ragged_form(self) -> bool:
        return math_type(dtype_of(self.query)) == torch.float32

    def axes(self, shape: Shape, tokens: Tokens, *, is_key: bool = False) -> Axes:
        """Where tokens lie in an operand or a result.

        If it is written out, the first dimension counts sequences and heads, and the keys are transposed.
        """
        dim = 1 if self.inner and not is_key else 2
        sequences = self.visible.sizes[0]
        of_sequences = [] if tokens.is_shared else [Axis(0, quotient(shape[0], sequences), sequences)]
        return merged([*of_sequences, Axis(dim, 1, shape[dim])])


class Attentions:
    def __init__(self, facts: Facts, flows: Flows, masks: Masks) -> None:
        self._facts = facts
        self._flows = flows
        self._masks = masks
        self.fused: dict[fx.Node, Attention] = {}
        for node in facts.nodes:
            if (
                found := self._called(node) if node.target in ATTENTIONS + _BACKWARD else self._written_out(node)
            ) is not None:
                self.fused[node] = found
        self.inner = {node for each in self.fused.values() for node in each.inner}
        # What a softmax outside those sees, and along which axes of its own.
        self.softmaxes: dict[fx.Node, Part] = {}
        for node in facts.nodes:
            if node.target in SOFTMAXES and node not in self.inner and (part := self._softmax(node)):
                self.softmaxes[node] = part
        self._stacks: dict[object, dict[Visible, None]] = defaultdict(dict)
        for visible in (
            *(each.visible for each in self.fused.values()),
            *(each.rows for each in self.softmaxes.values()),
        ):
            if isinstance(visible, Visible) and visible.stream is not None and self._hides_keys(visible):
                self._stacks[_stack_of(visible)][visible] = None

    def region(self, attention: Attention, operand: fx.Node, tokens: Tokens | None, *, is_key: bool = False) -> Region:
        if tokens is None:
            return {}
        return regions.region_of([(attention.axes(self._facts.shape(operand), tokens, is_key=is_key), tokens.rows)])

    def queries(self, attention: Attention, of_result: Region) -> Tokens | None:
        """The fewest queries that give a region of the result, or None for all."""
        found = []
        for axes, rows in of_result.items():
            for is_shared in (True, False):
                onto = attention.axes(self._facts.shape(attention.query), Tokens(rows, is_shared))
                if (alike := regions.recast(rows, axes, onto)) is not None and regions.region_of([(onto, alike)]):
                    found.append(Tokens(alike, is_shared))
                    break
        return min(found, key=lambda tokens: tokens.rows.share, default=None)

    def keys(self, attention: Attention, queries: Tokens | None) -> Tokens | None:
        rows = None
        if queries is not None:
            axes = attention.axes(self._facts.shape(attention.query), queries)
            rows = regions.recast(
                queries.rows,
                axes,
                attention.axes(self._facts.shape(attention.query), queries._replace(is_shared=False)),
            )
        seen = self.seen(attention.visible, rows)
        found = None if seen is None else Tokens(seen, attention.visible.sizes[0] == 1)
        return found if self.region(attention, attention.value, found) else None

    def seen(self, visible: Visible, queries: Rows | None) -> Rows | None:
        """Keys that include all that these queries see, or None for all keys."""
        if not self._hides_keys(visible):
            return None
        is_dynamic = any(step.mask in self._facts.from_data for step in visible.steps)
        if not is_dynamic and (queries is None or not queries.is_masked):
            return None
        if visible.stream is None:
            return Keys(visible.cause, visible, queries)
        layers = tuple(self._stacks[_stack_of(visible)])
        if queries is None or (isinstance(queries, Closure) and queries.layers == layers):
            return queries
        return Closure(visible.cause, layers, queries)

    def _hides_keys(self, visible: Visible) -> bool:
        return visible.is_causal or any(step.varies[3] for step in visible.steps)

    def _called(self, node: fx.Node) -> Attention | None:
        given = arguments_of(node)
        query, key, value = (given[name] for name in ("query", "key", "value"))
        tensors = [each for each in node.all_input_nodes if is_tensor(each)]
        if given.get("dropout_p") or not self._facts.is_sized(node, *tensors):
            return None
        shapes = [self._facts.shape(each) for each in (query, key, value)]
        if any(len(each) != 4 or each[0] != shapes[0][0] for each in shapes) or shapes[1][:3] != shapes[2][:3]:
            return None
        sizes = (*shapes[0][:3], shapes[1][2])
        masks = [mask for name in ("attn_mask", "mask") if (mask := given.get(name)) is not None]
        if (steps := self._steps([Masking(mask, sizes, ()) for mask in masks], sizes)) is None:
            return None
        stream = self._stream(query, key, sizes)
        visible = Visible(node, self._simplified(steps), sizes, stream, given["is_causal"], True, True)
        saved = [given[name] for name in SAVED if name in given]
        noise = [given[name] for name in ("query_bits", "key_bits") if name in given]
        if not isinstance(width := shapes[0][3], int) or not isinstance(given["scale"], float | None):
            return None
        scale = 1 / math.sqrt(width) if given["scale"] is None else given["scale"]
        chance = given.get("chance", 0.0)
        return Attention(node, query, key, value, visible, steps, scale, tuple(saved), tuple(noise), chance)

    def _written_out(self, node: Any) -> Attention | None:
        found = match_written_out(node) if node.target is aten.bmm.default else None
        if found is None or not self._facts.is_sized(node, found.scores, found.query, found.keys, node.args[1]):
            return None
        shape = self._facts.shape(found.scores)
        flat = (self._facts.shape(node)[0], *shape[-2:])
        listed = [Masking(bias, flat if found.is_flat(bias) else shape, ()) for bias in found.biases]
        if (mask := found.mask) is not None:
            listed.append(Masking(mask, flat if found.is_flat(mask) else shape, (), found.fill, found.hides_where))
        sizes = self._sizes_of_scores(shape, listed)
        if (steps := self._steps(listed, sizes)) is None or self._facts.shape(node)[0] != sizes[0] * sizes[1]:
            return None
        zeroes = found.softmax.target is aten._safe_softmax.default
        stream = self._stream(found.query, found.keys, sizes)
        visible = Visible(found.softmax, self._simplified(steps), sizes, stream, False, zeroes, True)
        inner = set()
        waiting = [node.args[0]]
        while waiting:
            each = waiting.pop()
            if each not in self._facts.early and each not in (found.query, found.keys) and is_tensor(each):
                inner.add(each)
                waiting += each.all_input_nodes
        return Attention(
            node, found.query, found.keys, node.args[1], visible, steps, found.scale, inner=frozenset(inner)
        )

    def _softmax(self, node: Any) -> Part | None:
        if node in self._facts.early or not self._facts.is_sized(node) or not (shape := self._facts.shape(node)):
            return None
        dim = node.args[1] % len(shape)
        listed, scores = self._steps_before(node.args[0])
        if not listed or product(shape[dim + 1 :]) != 1:
            return None
        has_queries = dim == len(shape) - 1 > 1
        sizes = self._sizes_of_scores(shape, listed) if has_queries else (product(shape[:dim]), 1, 1, shape[dim])
        axes = reshaped(whole(sizes, (0, 2, 3)), sizes, shape)
        if (steps := self._steps(listed, sizes)) is None or not axes:
            return None
        source: Any = scores
        while source.target not in PRODUCTS and source.target in _MODERATE | ops("mul.Scalar div.Scalar"):
            source = source.args[0]
        stream = self._stream(source.args[-2], source.args[-1], sizes) if source.target in PRODUCTS else None
        zeroes = node.target is aten._safe_softmax.default
        visible = Visible(node, self._simplified(steps), sizes, stream, False, zeroes, self._is_moderate(scores))
        return Part(axes, visible) if self._hides_keys(visible) else None

    def _steps_before(self, scores: Any) -> tuple[list[Masking], fx.Node]:
        """The masks and biases that lead up to a softmax, in order, and the scores that they start from."""
        steps: list[Masking] = []
        is_usable = self._masks.is_usable
        while scores not in self._facts.early and self._flows.of(scores) is not None:
            shape = self._facts.shape(scores)
            step, source = None, scores.args[0]
            if scores.target is aten.add.Tensor and not scores.kwargs and any(map(is_usable, scores.args)):
                bias, source = scores.args if is_usable(scores.args[0]) else scores.args[::-1]
                step = Masking(bias, shape, ())
            elif scores.target in ops("masked_fill.Scalar masked_fill.Tensor"):
                if (fill := self._facts.constant(scores.args[2])) is not None:
                    step = Masking(scores.args[1], shape, (), fill)
            elif scores.target is aten.where.self:
                for side in (1, 2):
                    if (fill := self._facts.constant(scores.args[side])) is not None:
                        step, source = Masking(scores.args[0], shape, (), fill, side == 1), scores.args[3 - side]
            is_widened = scores.target is aten._to_copy.default and dtype_of(scores) == math_type(dtype_of(source))
            is_step = (step is not None and is_usable(step.mask)) or scores.target in RESHAPES or is_widened
            if not is_step or not is_tensor(source) or product(self._facts.shape(source)) != product(shape):
                break
            steps += [step] if step else []
            scores = source
        return steps[::-1], scores

    def _is_moderate(self, node: Any, depth: int = 0) -> bool:
        if not is_tensor(node):
            return isinstance(node, int | float) and math.isfinite(node) and abs(node) < 2**32
        if node.target in (aten.mm.default, aten.addmm.default, aten.bmm.default):
            return True
        if node.target not in _MODERATE | ops("mul.Scalar div.Scalar") or depth > _DEEPEST_SCORES:
            return False
        operands = (
            node.args[:2]
            if self._flows.of(node) and node.target.overloadpacket in (aten.add, aten.sub, aten.mul)
            else node.args[:1]
        )
        return all(self._is_moderate(each, depth + 1) for each in operands)

    def _sizes_of_scores(self, shape: Shape, steps: list[Masking]) -> Shape:
        """Sequences, heads, queries and keys. Where one dimension counts the first two, the masks tell them apart."""
        leading = product(shape[:-2])
        sequences = shape[0] if len(shape) > 3 else leading
        for step in steps if len(shape) == 3 else ():
            own = self._facts.shape(step.mask) if self._masks.is_usable(step.mask) else ()
            first = self._masks.varying(step.mask)[:1] if len(own) == 3 else ()
            if len(step.shape) > 3:
                sequences = step.shape[0]
            elif dims_of(first) == {0} and first[0].end == leading:
                sequences = first[0].size
        heads = exact_quotient(leading, sequences)
        return (leading, 1, *shape[-2:]) if heads is None else (sequences, heads, *shape[-2:])

    def _steps(self, steps: list[Masking], sizes: Shape) -> tuple[Masking, ...] | None:
        """The steps with where each varies. None if one is not early."""
        found = []
        for step in steps:
            link = self._flows.broadcast_link(step.mask, step.shape) if self._masks.is_usable(step.mask) else None
            if link is None or (step.fill is None) != dtype_of(step.mask).is_floating_point:
                return None
            axes = reshaped(link.result_axes(self._masks.varying(step.mask)) or (), step.shape, sizes)
            varies = tuple(size != 1 and (axes is None or dim in dims_of(axes)) for dim, size in enumerate(sizes))
            found.append(step._replace(mask=self._facts.twin(step.mask), varies=varies))
        return tuple(found)

    def _simplified(self, steps: tuple[Masking, ...]) -> tuple[Masking, ...]:
        """The steps with each bias of 0 and minus infinity as the boolean mask that PyTorch made it from."""
        found = []
        for step in steps:
            bias: Any = step.mask
            while bias.target is aten.expand.default:
                bias = bias.args[0]
            values = [self._facts.constant(each) for each in bias.args[1:]] if bias.target is aten.where.self else []
            is_boolean = step.fill is None and values in ([0, -math.inf], [-math.inf, 0])
            mask = self._facts.twin(bias.args[0]) if is_boolean else None
            found.append(step if mask is None else Masking(mask, step.shape, step.varies, -math.inf, values[0] != 0))
        return tuple(found)

    def _stream(self, query: fx.Node, key: fx.Node, sizes: Shape) -> fx.Node | None:
        stream = self._facts.stream(query)
        return stream if stream is self._facts.stream(key) and sizes[2] == sizes[3] else None


def _stack_of(visible: Visible) -> object:
    return visible.stream, visible.sizes[0], visible.sizes[2]
