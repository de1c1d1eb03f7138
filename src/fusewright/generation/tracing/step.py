"""Makes one function of a transformers model, which takes in some tokens and gives the logits of the next.

    step(tokens, positions, mask, cache) -> logits

`mask` covers all tokens so far, these included, so its length says where in the cache these go. `cache` holds the keys
and then the values of each layer, with room for the longest text, and is updated in place.

It knows the model only through transformers' interfaces for caches and for attention.
"""

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils, masking_utils, modeling_utils

from fusewright.generation.tracing.rescaling import first_frequencies, refuse_rescaling
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
# The last chunk is one token, as in decoding.
_TRIAL_TOKENS = 5
_TRIAL_CHUNK = 2
# As a share of the largest logit or key. Far above rounding, and far below what a misplaced key does.
_TRIAL_TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.1}
_TRIAL_TOLERANCE = 2e-3


class _LayerInPlace(cache_utils.DynamicLayer):  # type: ignore[no-untyped-call]
    """Writes to the `places` of tensors that have room, and shows attention only the part that it can see."""

    def __init__(self, keys: Tensor, values: Tensor, places: Tensor, length: Any, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys = keys
        self.values = values
        self.is_initialized = True
        self.is_sliding = window is not None
        self._places = places
        self._length = length
        self._past = length - places.shape[0]
        self._reach = None if window is None else places.shape[0] + window - 1
        self._first = 0 if window is None else torch.sym_max(self._past - window + 1, 0)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        pairs: Any = (self.keys, key_states), (self.values, value_states)
        filled = [held.index_copy_(2, self._places, new)[:, :, : self._length] for held, new in pairs]
        # Counted from the end, the window can be proved to hold a key.
        return tuple(each if self._reach is None else each[:, :, -self._reach :] for each in filled)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length - self._first, self._first

    def get_seq_length(self) -> Any:
        return self._past


class CachedModel:
    """A model with a Generator's cache. It holds `limit` tokens: `max_length`, unless it has fewer positions."""

    def __init__(self, model: Any, max_length: int) -> None:
        if not isinstance(model, modeling_utils.PreTrainedModel) or not model.can_generate():
            raise TypeError(
                f"Generator.compile takes a transformers model that can generate, not {type(model).__name__}"
            )
        if model.config.is_encoder_decoder:
            raise CaptureError(
                f"a Generator is for models with a decoder alone, but {type(model).__name__} has an encoder"
            )
        if model.device.type != "cpu":
            raise CaptureError(f"a Generator runs on the CPU, but the model is on {model.device}")
        refuse_rescaling(model, max_length)
        self._model: Any = model
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in self._parameters else "past_key_values"
        embedding: Any = model.get_input_embeddings()
        self.vocabulary = embedding.weight.shape[0]
        with first_frequencies(model):
            self._layers = self._find_layers()
            self.limit = self._most_positions(max_length)

    def _logits(self, tokens: Tensor, positions: Tensor, mask: Tensor, cache: Any) -> Tensor:
        optional = {"position_ids": positions, "logits_to_keep": 1}
        arguments = {name: each for name, each in optional.items() if name in self._parameters}
        arguments |= {"attention_mask": mask, self._cache_name: cache, "use_cache": cache is not None}
        logits: Tensor = self._model(input_ids=tokens, **arguments, return_dict=True).logits
        return logits[:, -1].float()

    def _one_token(self, position: int) -> Any:
        cache = cache_utils.DynamicCache(config=self._model.config)
        token = torch.zeros(1, 1, dtype=torch.int64)
        self._logits(token, token + position, torch.ones_like(token), cache)
        return cache

    def _find_layers(self) -> list[Any]:
        """The layers of the model's own cache, after one token."""
        name = type(self._model).__name__
        kinds = cache_utils.DynamicCache(config=self._model.config).layers
        if (odd := next((each for each in kinds if type(each) not in _PLAIN_LAYERS), None)) is not None:
            raise CaptureError(f"a Generator caches only keys and values, but {name} needs a {type(odd).__name__}")
        layers = self._one_token(0).layers if self._cache_name in self._parameters else []
        if not layers or not all(each.is_initialized and each.keys.dim() == 4 for each in layers):
            raise CaptureError(
                f"a Generator needs a model that keeps its keys and values in a Cache, as {name} does not"
            )
        return list(layers)

    def _most_positions(self, max_length: int) -> int:
        """The longest text. Learnt positions end with their table, and others go on, as they do in transformers."""
        trained = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or max_length
        try:
            if trained < max_length:
                self._one_token(max_length - 1)
        except (IndexError, RuntimeError):
            return int(trained)
        return max_length

    def empty_cache(self, rows: int, length: int) -> list[Tensor]:
        parts = [each for layer in self._layers for each in (layer.keys, layer.values)]
        return [each.new_zeros(rows, each.shape[1], length, each.shape[3]) for each in parts]

    def step(self) -> Callable[..., Tensor]:
        def step(_: Any, tokens: Tensor, positions: Tensor, mask: Tensor, cache: Sequence[Tensor]) -> Tensor:
            count = tokens.shape[1]
            length = mask.shape[1]
            # Export gives each dynamic size a symbol of its own, until it is told that two are equal.
            for each in (positions, mask, *cache):
                torch_private.check(each.shape[0] == tokens.shape[0])
            torch_private.check(positions.shape[1] == count)
            torch_private.check(count <= length)
            places = torch.arange(count) + (length - count)
            layers: Any = [
                _LayerInPlace(cache[2 * at], cache[2 * at + 1], places, length, getattr(own, "sliding_window", None))
                for at, own in enumerate(self._layers)
            ]
            return self._logits(tokens, positions, mask, cache_utils.Cache(layers=layers))

        # As a method of the model, it leaves the weights their own names.
        return types.MethodType(step, self._model)

    def check_step(self) -> None:
        """Refuses a model that keeps state anywhere but in its cache, which would give wrong tokens with no sign."""
        count = min(_TRIAL_TOKENS, self.limit)
        tokens, positions, mask = self.some_text(1, count)
        step = self.step()
        cache = self.empty_cache(1, count)
        for start in range(0, count, _TRIAL_CHUNK):
            part = slice(start, start + _TRIAL_CHUNK)
            got = step(tokens[:, part], positions[:, part], mask[:, : part.stop], cache)
        wanted = self._logits(tokens, positions, mask, None)
        if self._differs(got, wanted):
            raise CaptureError(
                f"{type(self._model).__name__} gives other logits with a Generator's cache than with none"
            )

    def check_late_position(self) -> None:
        """Refuses a model that rescales its positions in a way of its own, which `refuse_rescaling` cannot know of.

        It moves the last of a few tokens to the last position. That must not change the keys of those before it.
        """
        count = min(_TRIAL_TOKENS, self.limit)
        tokens, positions, mask = self.some_text(1, count)
        near = self.empty_cache(1, count)
        far = self.empty_cache(1, count)
        self.step()(tokens, positions, mask, near)
        positions[0, -1] = self.limit - 1
        self.step()(tokens, positions, mask, far)
        pairs = zip(far, near, strict=True)
        if count > 1 and any(self._differs(got[:, :, :-1], wanted[:, :, :-1]) for got, wanted in pairs):
            raise CaptureError(
                f"{type(self._model).__name__} gives a token other keys in a text of {self.limit} tokens than in one "
                f"of {count}, as when positions rescale with the length, so a Generator cannot cache them; compile "
                "with a smaller max_length, or use torch.compile"
            )

    def some_text(self, rows: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Tokens, positions and a mask. The tokens vary, since padding alone may give logits of 0 whatever is wrong."""
        places = torch.arange(count).repeat(rows, 1)
        return (places * 7 + 3) % self.vocabulary, places % self.limit, torch.ones(rows, count, dtype=torch.bool)

    def _differs(self, got: Tensor, wanted: Tensor) -> bool:
        tolerance = _TRIAL_TOLERANCES.get(self._model.dtype, _TRIAL_TOLERANCE)
        return bool((got - wanted).abs().max() > tolerance * wanted.abs().max())

    @contextlib.contextmanager
    def for_inference(self) -> Iterator[None]:
        """Turns dropout off, and has attention ask nothing about sizes, since each answer would be a guard."""
        modes = {each: each.training for each in self._model.modules()}
        attentions = modeling_utils.ALL_ATTENTION_FUNCTIONS
        masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
        attend = attentions["sdpa"]
        make_mask = masks["sdpa"]

        def attention(
            module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
        ) -> Any:
            is_plain = all(options.get(name) is None for name in ("position_bias", "softcap", "s_aux"))
            if attention_mask is None or module not in modes or not is_plain:
                return attend(module, query, key, value, attention_mask, **options)
            result = torch.nn.functional.scaled_dot_product_attention(
                query, key, value, attention_mask, scale=options.get("scaling"), enable_gqa=True
            )
            return result.transpose(1, 2).contiguous(), None

        def mask(*args: Any, **options: Any) -> Any:
            return make_mask(*args, **options | {"allow_is_causal_skip": False})

        try:
            self._model.eval()
            attentions["sdpa"] = attention
            masks["sdpa"] = mask
            with first_frequencies(self._model):
                yield
        finally:
            attentions["sdpa"] = attend
            masks["sdpa"] = make_mask
            for module, mode in modes.items():
                module.training = mode
