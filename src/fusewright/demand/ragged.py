"""Puts attention on packed rows in the new graph."""

import functools
import math
from typing import NamedTuple

import torch
from torch import fx

from fusewright.demand.attention import Attention, Tokens
from fusewright.demand.axes import Shape, quotient, without
from fusewright.demand.builder import Builder
from fusewright.demand.facts import Facts, dtype_of
from fusewright.demand.forms import Forms
from fusewright.demand.regions import Part
from fusewright.demand.rows import Masking, Strip, Window
from fusewright.ir.algebra.index import Index, product
from fusewright.lowering.rules.attention import ragged_attention, ragged_attention_backward
from fusewright.lowering.table import aten


class Sequences(NamedTuple):
    """Where each sequence starts in the packed rows, the most that one has, and the place that each had in it."""

    offsets: fx.Node
    most: Index
    places: fx.Node


class Ragged:
    def __init__(self, facts: Facts, builder: Builder, forms: Forms) -> None:
        self._facts = facts
        self._builder = builder
        self._forms = forms
        self._marks = forms.marks
        self._sequences = functools.cache(self._find_sequences)
        self._masks = functools.cache(self._find_masks)

    def attend(self, attention: Attention, queries: Tokens | None, keys: Tokens | None) -> list[tuple[Part, fx.Node]]:
        """Each result, packed."""
        build = self._builder
        visible = attention.visible
        sequences, _, query_length, key_length = visible.sizes
        queries = queries or _all_tokens(attention, query_length)
        keys = keys or _all_tokens(attention, key_length)
        query = self._operand(attention, attention.query, queries)
        key = self._operand(attention, attention.key, keys, is_key=True)
        value = self._operand(attention, attention.value, keys)
        bits = [self._operand(attention, *each) for each in zip(attention.noise, (queries, keys), strict=False)]
        of_queries = self._sequences(queries, sequences, query_length)
        of_keys = self._sequences(keys, sequences, key_length)
        # Packing keeps the order of tokens, so where queries are the keys, the later ones are still later.
        stays_causal = visible.is_causal and queries == keys
        masks = self._masks(attention.steps, visible.sizes, of_queries, of_keys, visible.is_causal and not stays_causal)
        scale = attention.scale
        arguments = (
            *(query, key, value, of_queries.offsets, of_keys.offsets, of_queries.most, of_keys.most, *masks),
            *(scale, stays_causal, visible.zeroes_masked_rows, *(bits or (None, None)), attention.chance),
        )
        if attention.saved:
            saved = [self._operand(attention, each, queries) for each in attention.saved]
            layouts = [(build.sizes(each), dtype_of(each)) for each in (query, key, value)]
            grads = build.call_for_several(ragged_attention_backward, (*saved, *arguments), layouts)
            shapes = map(self._facts.shape, (attention.query, attention.key, attention.value))
            return [self._result(attention, *each) for each in zip(grads, shapes, (queries, keys, keys), strict=True)]
        rows = build.sizes(query)[:2]
        width = build.sizes(value)[2]
        layouts = [((*rows, width), dtype_of(query)), (rows, torch.float32)]
        results = build.call_for_several(ragged_attention, arguments, layouts)
        leading = self._facts.shape(attention.query)[:-1]
        return [
            self._result(attention, *each, queries) for each in zip(results, ((*leading, width), leading), strict=True)
        ]

    def _operand(self, attention: Attention, node: fx.Node, tokens: Tokens, *, is_key: bool = False) -> fx.Node:
        """It is `[rows, heads, width]`, or has no width."""
        build = self._builder
        shape = self._facts.shape(node)
        sequences = attention.visible.sizes[0]
        packed = self._forms.packed(node, Part(attention.axes(shape, tokens, is_key=is_key), tokens.rows))
        width = (shape[1 if is_key else 2],) if attention.inner else shape[3:]
        heads = quotient(shape[0], sequences) if attention.inner else shape[1]
        count = build.sizes(packed)[0]
        if not tokens.is_shared:
            return build.reshape(packed, (count, heads, *width))
        by_sequence = build.permute(build.reshape(packed, (count, sequences, heads * product(width))), (1, 0, 2))
        return build.reshape(by_sequence, (sequences * count, heads, *width))

    def _result(self, attention: Attention, rows: fx.Node, shape: Shape, tokens: Tokens) -> tuple[Part, fx.Node]:
        build = self._builder
        part = Part(attention.axes(shape, tokens), tokens.rows)
        (count,) = build.sizes(self._marks.positions(tokens.rows))
        if tokens.is_shared:
            rows = build.reshape(rows, (attention.visible.sizes[0], count, product(build.sizes(rows)[1:])))
            rows = build.in_order(build.permute(rows, (1, 0, 2)))
        return part, build.reshape(rows, (count, *without(shape, part.axes)))

    def _find_sequences(self, tokens: Tokens, sequences: Index, length: Index) -> Sequences:
        build = self._builder
        with build.on_behalf_of(tokens.rows.cause, is_shared=True):
            positions = self._marks.positions(tokens.rows)
            (count,) = build.sizes(positions)
            if tokens.is_shared:
                offsets = build.pointwise(aten.mul.Tensor, build.arange(sequences + 1), count)
                return Sequences(offsets, count, build.reshape(positions, (1, count)))
            flags = build.reshape(self._marks.flags(tokens.rows), (sequences, length))
            counts = build.reshape(build.reduce(aten.sum.dim_IntList, flags, [1], torch.int64), (sequences,))
            ends = build.call(aten.cumsum.default, (counts, 0), (sequences,), torch.int64)
            offsets = build.call(aten.constant_pad_nd.default, (ends, [1, 0]), (sequences + 1,), torch.int64)
            starts = build.reshape(build.slice(offsets, 0, 0, sequences), (sequences, 1))
            slots = build.pointwise(aten.add.Tensor, starts, build.arange(length))
            rows = self._marks.take(positions, build.pointwise(aten.clamp_max.default, slots, count - 1))
            return Sequences(offsets, length, build.pointwise(aten.remainder.Scalar, rows, length))

    def _find_masks(
        self, steps: tuple[Masking, ...], sizes: Shape, queries: Sequences, keys: Sequences, is_causal: bool
    ) -> tuple[fx.Node | None, fx.Node | None, float]:
        """The bias, what is hidden, and its fill, for the packed queries and keys of each sequence."""
        build = self._builder
        with build.on_behalf_of(build.cause, is_shared=True):
            query_places = build.reshape(queries.places, (build.sizes(queries.places)[0], 1, queries.most, 1))
            key_places = build.reshape(keys.places, (build.sizes(keys.places)[0], 1, 1, keys.most))
            masks = [(self._gathered(step, sizes, query_places, key_places), step.fill) for step in steps]
            if is_causal:
                masks.append((build.pointwise(aten.gt.Tensor, key_places, query_places, dtype=torch.bool), -math.inf))
            biases = [build.cast(mask, torch.float32) for mask, fill in masks if fill is None]
            bias = functools.reduce(functools.partial(build.pointwise, aten.add.Tensor), biases) if biases else None
        hidden, fill = next(((mask, fill) for mask, fill in masks if fill is not None), (None, 0.0))
        return bias, hidden, fill

    def _gathered(self, step: Masking, sizes: Shape, query_places: fx.Node, key_places: fx.Node) -> fx.Node:
        build = self._builder
        mask = self._marks.on_scores(step, sizes)
        sequences, heads, queries, _ = build.sizes(mask)
        indices = [
            build.reshape(build.arange(sequences), (sequences, 1, 1, 1)),
            build.reshape(build.arange(heads), (1, heads, 1, 1)),
            query_places if queries != 1 else build.arange(1),
            key_places,
        ]
        every_key = build.expand(mask, (sequences, heads, queries, sizes[3]))
        return build.call(aten.index.Tensor, (every_key, indices), build.broadcast(indices), dtype_of(mask))


def _all_tokens(attention: Attention, length: Index) -> Tokens:
    return Tokens(Strip(attention.node, Window(0, length, 1, length)), True)
