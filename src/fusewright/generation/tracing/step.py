"""Makes the step of `contract.py` out of a model, which it knows only through transformers' interfaces."""

import contextlib
import itertools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from fusewright.generation.contract import LEAST_SIZE, Layout, Sources
from fusewright.generation.tracing import layers
from fusewright.generation.tracing.arguments import Tokens
from fusewright.generation.tracing.attention import PagedAttention, dense_attention, dense_mask, format_of, replacing
from fusewright.generation.tracing.model import LanguageModel
from fusewright.generation.tracing.pools import Pool, PoolFormat
from fusewright.generation.tracing.rescaling import Rescaling
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError
from fusewright.support.options import Quantize


@dataclass(frozen=True)
class Method:
    """One way to run a model in steps."""

    layout: Layout
    chunk: int  # the most tokens in a row of a step
    # Whether the cache shows stand-ins of the whole length, which T5 measures, or new keys, which DeepSeek expands.
    shows_length: bool = True

    @property
    def is_paged(self) -> bool:
        return self.layout is not Layout.SINGLE


class Stepper:
    """A model with a method. Its pools are first those for sources, which alike layers share, and then others."""

    def __init__(self, model: LanguageModel, method: Method, rescaling: Rescaling) -> None:
        self.model = model
        self.method = method
        self.forms = [format_of(each.keys, each.values) for each in model.source_layers]
        self._rescaling = rescaling
        self._own_pools: list[int] = []  # in the order in which the model asks for them
        self._widths: list[int] = []  # how many tensors each pool has

    def find_pools(self, arguments: Sequence[Tensor], source: Sequence[Tensor]) -> None:
        """Runs a step on pools that are made as the model asks for them."""
        tokens, tables, mask, wanted = arguments
        shared = len(self.forms)

        def new_pool(form: PoolFormat) -> Pool:
            number = len(self._own_pools)
            if number >= shared or self.forms[number] != form:
                number = len(self.forms)
                self.forms.append(form)
            self._own_pools.append(number)
            return Pool(form, form.empty(LEAST_SIZE))

        pools = [Pool(each, each.empty(LEAST_SIZE)) for each in self.forms]
        states = [each.clone() for each in self.model.states]
        self._decode(Tokens.of(tokens, tables, mask, source), wanted, pools, new_pool, states, probes=True)
        self.set_quantize(None)

    def set_quantize(self, quantize: Quantize) -> None:
        self.forms = [replace(each, quantize=quantize) for each in self.forms]
        self._widths = [len(each.empty(1)) for each in self.forms]

    def pools(self, cache: Sequence[Tensor]) -> list[Pool]:
        tensors = iter(cache)
        pairs = zip(self.forms, self._widths, strict=True)
        return [Pool(form, list(itertools.islice(tensors, width))) for form, width in pairs]

    def function(self) -> Callable[..., Tensor]:
        def step(
            _: Any,
            tokens: Tensor,
            tables: Tensor,
            mask: Tensor,
            wanted: Tensor,
            cache: Sequence[Tensor],
            states: Sequence[Tensor],
            sources: Sequence[Tensor],
        ) -> Tensor:
            # Export gives each dynamic size a symbol of its own, until it is told that two are equal.
            for alike in ((tables, mask), cache, states, sources[:2], sources[2:4]):
                for each in alike[1:]:
                    torch_private.check(each.shape[0] == alike[0].shape[0])
            if self.method.layout is not Layout.PACKED:
                torch_private.check(tokens.shape[1] <= mask.shape[1])
            torch_private.check(wanted.shape[0] == tokens.shape[0] if states else wanted.shape[0] <= tokens.shape[1])
            pools = self.pools(cache)
            if sources and (given := Sources(*sources)).kept.shape[0] > 1:
                self._encode(given, pools)
            own = (pools[each] for each in self._own_pools)
            return self._decode(Tokens.of(tokens, tables, mask, sources), wanted, pools, lambda _: next(own), states)

        # As a method of the model, it leaves the weights their own names.
        return types.MethodType(step, self.model.module)

    def _encode(self, sources: Sources, pools: Sequence[Pool]) -> None:
        """Stores the keys and values of new sources. Only the decoder knows how to make those, so it reads a token."""
        model = self.model
        if not model.reads_features:
            torch_private.check(sources.inputs.shape[1] == sources.input_mask.shape[1])
        with replacing(dense_attention, dense_mask):
            results = model.encode(sources.inputs, sources.input_mask)
            kept = results.flatten(0, 1)[sources.kept[:, 0]][None]
            pairs = zip(model.source_layers, pools, strict=False)
            storing = [layers.storing_layer(own, pool, sources.kept[:, 1]) for own, pool in pairs]
            cache = cache_utils.EncoderDecoderCache(model.new_cache(), cache_utils.Cache(layers=storing))
            token = torch.zeros(1, 1, dtype=torch.int64)
            source = kept, torch.ones(kept.shape[:2], dtype=torch.bool)
            model.logits(token, token, torch.ones_like(token), cache, source)

    def _decode(
        self,
        tokens: Tokens,
        wanted: Tensor,
        pools: Sequence[Pool],
        next_pool: Callable[[PoolFormat], Pool],
        states: Sequence[Tensor],
        *,
        probes: bool = False,
    ) -> Tensor:
        model = self.model
        method = self.method
        attention = PagedAttention(tokens, next_pool, probes=probes)
        if method.is_paged:
            own = [layers.paged_layer(each, tokens, shows_length=method.shows_length) for each in model.layers]
            functions: Any = attention.attend, attention.make_mask
        else:
            own = [layers.dense_layer(each, tokens, next_pool) for each in model.layers]
            functions = dense_attention, dense_mask
        layers.load_states(own, states, tokens)
        cache, source = self._with_sources(cache_utils.Cache(layers=own), tokens, pools)
        with contextlib.ExitStack() as stack:
            stack.enter_context(replacing(*functions))
            stack.enter_context(self._rescaling.choosing_by(tokens.is_rescaled))
            kept = None if states else wanted
            logits = model.logits(tokens.ids, tokens.positions, self._mask_for_model(tokens), cache, source, kept)
        if method.is_paged and attention.stores < sum(map(layers.has_keys, own)):
            raise CaptureError("it computes attention by itself")
        layers.store_states(own, states, tokens)
        return logits[:, 0] if states else logits[0]

    def _mask_for_model(self, tokens: Tokens) -> Tensor:
        if not any(map(layers.has_keys, self.model.layers)):
            return tokens.new_mask()
        if self.method.layout is Layout.PACKED:
            # No one row is true of all texts. Attention has masks of its own, which hide the padding.
            return torch.ones(1, tokens.own.length, dtype=torch.bool)
        return tokens.whole_mask()

    def _with_sources(self, cache: Any, tokens: Tokens, pools: Sequence[Pool]) -> tuple[Any, Any]:
        """The whole cache, and what stands for the encoder's results and their mask."""
        side = tokens.source
        if side is None:
            return cache, None
        pairs = zip(self.model.source_layers, pools, strict=False)
        stored = [layers.source_layer(own, side, pool, is_paged=self.method.is_paged) for own, pool in pairs]
        # With its keys in the cache, the decoder has no need of them. One that reads them anyway gives NaN.
        width, dtype = self.model.source_results
        results = torch.full((1, 1, width), torch.nan, dtype=dtype).expand(1, side.length, -1)
        return cache_utils.EncoderDecoderCache(cache, cache_utils.Cache(layers=stored)), (results, side.mask[:1])
