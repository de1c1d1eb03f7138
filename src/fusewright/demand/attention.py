"""Finds attention in each of its forms, and which keys its queries see."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from fusewright.demand import regions
from fusewright.demand.axes import Axes, Axis, Shape, merged, quotient
from fusewright.demand.facts import Facts, arguments_of, dtype_of, is_tensor, with_sources
from fusewright.demand.flows import ATTENTIONS
from fusewright.demand.regions import Region
from fusewright.demand.rows import Closure, Keys, Masking, Rows, Visible, Where
from fusewright.demand.scores import SOFTMAXES, Scores
from fusewright.lowering.rules.attention.dropout import dropout_attention_backward
from fusewright.lowering.rules.attention.written_out import match_written_out
from fusewright.lowering.table import aten, math_type

# What the backward ops call the log-sum-exp, and with it the gradient and the result.
LOG_SUM_EXP = ("log_sum_exp", "logsumexp")
SAVED = ("grad", "grad_out", "result", "out", *LOG_SUM_EXP)
_BACKWARD = (aten._scaled_dot_product_flash_attention_for_cpu_backward.default, dropout_attention_backward)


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
    """`fused` has those that run as one kernel. `softmaxes` has what each other softmax sees."""

    def __init__(self, facts: Facts, scores: Scores) -> None:
        self._facts = facts
        self._scores = scores
        self.fused = {node: found for node in facts.nodes if (found := self._called(node) or self._written_out(node))}
        self.inner = {node for each in self.fused.values() for node in each.inner}
        others = (node for node in facts.nodes if node.target in SOFTMAXES and node not in self.inner)
        self.softmaxes = {node: part for node in others if (part := scores.of_softmax(node))}
        self._stacks: dict[object, dict[Visible, None]] = defaultdict(dict)
        every = [each.visible for each in self.fused.values()] + [each.rows for each in self.softmaxes.values()]
        for visible in every:
            if isinstance(visible, Visible) and visible.stream is not None and visible.hides_keys:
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
            shape = self._facts.shape(attention.query)
            of_each_sequence = attention.axes(shape, queries._replace(is_shared=False))
            rows = regions.recast(queries.rows, attention.axes(shape, queries), of_each_sequence)
        seen = self.seen(attention.visible, rows)
        found = None if seen is None else Tokens(seen, attention.visible.sizes[0] == 1)
        return found if self.region(attention, attention.value, found) else None

    def seen(self, visible: Visible, queries: Rows | None) -> Rows | None:
        """Keys that include all that these queries see, or None for all keys."""
        if not visible.hides_keys:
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

    def widened(self, rows: Rows, mask: Where) -> Rows:
        """The rows of a pooling's mask, and what they see if it is also the mask of a stack.

        Those are then likely to be the same rows, and the last layer can share its kernels with the others.
        """
        for stack, sources in self._masks_of_stacks.items():
            layers = tuple(self._stacks[stack])
            if mask.mask in sources and mask.total == layers[0].sizes[0] * layers[0].sizes[2]:
                return Closure(rows.cause, layers, rows)
        return rows

    @functools.cached_property
    def _masks_of_stacks(self) -> dict[object, set[fx.Node]]:
        found: dict[object, set[fx.Node]] = {stack: set() for stack in self._stacks}
        for stack, sources in found.items():
            for step in (step for visible in self._stacks[stack] for step in visible.steps):
                sources.update(with_sources(step.mask, sources.__contains__))
        return found

    def _called(self, node: fx.Node) -> Attention | None:
        if node.target not in ATTENTIONS + _BACKWARD:
            return None
        given = arguments_of(node)
        if given.get("dropout_p") or not self._facts.has_elements(node, *filter(is_tensor, node.all_input_nodes)):
            return None
        query, key, value = (given[name] for name in ("query", "key", "value"))
        shapes = [self._facts.shape(each) for each in (query, key, value)]
        if any(len(each) != 4 or each[0] != shapes[0][0] for each in shapes) or shapes[1][:3] != shapes[2][:3]:
            return None
        sizes = (*shapes[0][:3], shapes[1][2])
        masks = [Masking(mask, sizes) for name in ("attn_mask", "mask") if (mask := given.get(name)) is not None]
        steps = self._scores.placed(masks, sizes)
        if steps is None or not isinstance(width := shapes[0][3], int) or not isinstance(given["scale"], float | None):
            return None
        scale = 1 / math.sqrt(width) if given["scale"] is None else given["scale"]
        visible = self._visible(node, query, key, scale, steps, sizes, is_causal=given["is_causal"], zeroes=True)
        saved = tuple(given[name] for name in SAVED if name in given)
        noise = tuple(given[name] for name in ("query_bits", "key_bits") if name in given)
        return Attention(node, query, key, value, visible, steps, scale, saved, noise, given.get("chance", 0.0))

    def _written_out(self, node: Any) -> Attention | None:
        found = match_written_out(node) if node.target is aten.bmm.default else None
        if found is None or not self._facts.has_elements(node, found.scores, found.query, found.keys, node.args[1]):
            return None
        shape = self._facts.shape(found.scores)
        flat = (self._facts.shape(node)[0], *shape[-2:])
        listed = [Masking(bias, flat if found.is_flat(bias) else shape) for bias in found.biases]
        if (mask := found.mask) is not None:
            listed.append(Masking(mask, flat if found.is_flat(mask) else shape, found.fill, found.hides_where))
        sizes = self._scores.sizes(shape, listed)
        if (steps := self._scores.placed(listed, sizes)) is None or flat[0] != sizes[0] * sizes[1]:
            return None
        operands = found.query, found.keys
        zeroes = found.softmax.target is aten._safe_softmax.default
        visible = self._visible(found.softmax, *operands, found.scale, steps, sizes, is_causal=False, zeroes=zeroes)
        inner = with_sources(node.args[0], lambda each: each in self._facts.early or each in operands)
        return Attention(node, *operands, node.args[1], visible, steps, found.scale, inner=frozenset(inner))

    def _visible(
        self,
        cause: fx.Node,
        query: fx.Node,
        key: fx.Node,
        scale: float,
        steps: tuple[Masking, ...],
        sizes: Shape,
        *,
        is_causal: bool,
        zeroes: bool,
    ) -> Visible:
        scores = self._scores
        is_bounded = scores.needs_bound(steps, sizes) and scores.bounded_by(scores.peaks.of_scores(query, key, scale))
        stream = scores.stream(query, key, sizes)
        kind = {"is_causal": is_causal, "zeroes_masked_rows": zeroes, "is_moderate": True, "is_bounded": is_bounded}
        return Visible(cause, scores.simplified(steps), sizes, stream, **kind)


def _stack_of(visible: Visible) -> object:
    return visible.stream, visible.sizes[0], visible.sizes[2]
