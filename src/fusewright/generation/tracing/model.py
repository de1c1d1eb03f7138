"""Calls a model of transformers as its own `generate` would, and learns what it keeps in its cache."""

import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils, modeling_utils

from fusewright.generation.contract import LEAST_SIZE
from fusewright.generation.tracing import layers
from fusewright.support.errors import CaptureError

_NAMES_OF_CACHES = ("cache", "past_key_values", "cache_params")
_TRIAL_SOURCE = 3  # tokens


class LanguageModel:
    """A model that generates, or a `PeftModel` of one. `module` is what was given, and names the weights."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.base: Any = _without_adapters(module)
        base = self.base
        if not isinstance(base, modeling_utils.PreTrainedModel) or not base.can_generate():
            raise TypeError(
                f"Generator.compile takes a transformers model that can generate, not {type(module).__name__}"
            )
        if base.device.type != "cpu":
            raise CaptureError(f"a Generator runs on the CPU, but the model is on {base.device}")
        self.name = type(base).__name__
        self.has_encoder = bool(base.config.is_encoder_decoder)
        self._parameters = inspect.signature(base.forward).parameters
        self._prefix = "decoder_" if self.has_encoder else ""
        self.takes_positions = f"{self._prefix}position_ids" in self._parameters
        self.cache_name = next((each for each in _NAMES_OF_CACHES if each in self._parameters), "")
        decoder = self.base.get_decoder() if self.has_encoder else base
        self.vocabulary = _rows_of_embedding(decoder) or base.config.get_text_config(decoder=True).vocab_size
        self._encoded: Any = None
        self.layers: list[Any] = []
        self.source_layers: list[Any] = []
        self.source_results = 0, base.dtype  # their width and dtype

    def learn_cache(self, max_length: int) -> None:
        """Reads one token, and keeps the layers of the cache that the model filled."""
        if not self.cache_name:
            raise CaptureError(f"a Generator needs a model that keeps its past in a Cache, but {self.name} takes none")
        own = self.new_cache()
        if odd := {type(each).__name__ for each in own.layers} - layers.KNOWN_CLASSES:
            raise CaptureError(
                f"a Generator caches keys, values and recurrent states, but {self.name} needs a {min(odd)}"
            )
        cache: Any = own
        inputs = self.some_source(_TRIAL_SOURCE) if self.has_encoder else None
        if self.has_encoder:
            cache = cache_utils.EncoderDecoderCache(own, cache_utils.DynamicCache())
            self.source_layers = cache.cross_attention_cache.layers
        token = torch.zeros(1, 1, dtype=torch.int64)
        try:
            source = None if inputs is None else self.encode_all(inputs)
            self.logits(token, token, torch.ones_like(token), cache, source)
        except Exception as error:
            raise CaptureError(
                f"a Generator needs a model that keeps its past in a DynamicCache, but {self.name} fails with one: "
                f"{type(error).__name__}: {error}"
            ) from error
        if source is not None:
            self.source_results = source[0].shape[2], source[0].dtype
        self.layers = own.layers
        for kind, states, key in layers.places_of_states(self.layers):
            if kind == "compressed_states":
                states[key] = states[key].new_zeros(1, max_length + LEAST_SIZE, *states[key].shape[2:])
        held = [each.keys for each in (*self.layers, *self.source_layers) if layers.has_keys(each)]
        if not (held or self.states) or any(each.dim() != 4 for each in held):
            raise CaptureError(f"a Generator needs a model that keeps its past in a Cache, as {self.name} does not")

    def new_cache(self) -> Any:
        return cache_utils.DynamicCache(config=self.base.config)

    @property
    def states(self) -> list[Tensor]:
        """Those of its convolutions and recurrences, for one row."""
        return [held[key] for _, held, key in layers.places_of_states(self.layers)]

    @property
    def kinds_of_states(self) -> list[str]:
        return [kind for kind, _, _ in layers.places_of_states(self.layers)]

    @property
    def reads_features(self) -> bool:
        return bool(self.base.main_input_name != "input_ids")

    def some_source(self, length: int) -> Tensor:
        """An input of the encoder: so many tokens, or features of the only size that it takes."""
        if not self.reads_features:
            return (torch.arange(length)[None] * 5 + 4) % self.source_vocabulary
        config = self.base.config
        encoder = self.base.get_encoder()
        strides = [each.stride[0] for each in encoder.modules() if isinstance(each, torch.nn.Conv1d)]
        if not (hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions")):
            raise CaptureError(
                f"a Generator encodes tokens, or a window of features as Whisper's, but {self.name} takes "
                f"{self.base.main_input_name} of another kind"
            )
        shape = (1, config.num_mel_bins, config.max_source_positions * int(torch.tensor(strides).prod()))
        return torch.randn(shape, generator=torch.Generator().manual_seed(length)).to(self.base.dtype)

    @property
    def source_vocabulary(self) -> int:
        return int(_rows_of_embedding(self.base.get_encoder()) or _rows_of_embedding(self.base))

    def encode(self, inputs: Tensor, mask: Tensor) -> Tensor:
        arguments = {self.base.main_input_name: inputs, "attention_mask": None if self.reads_features else mask.long()}
        encoded = self.base.get_encoder()(**arguments, return_dict=True)
        if self._encoded is None:
            self._encoded = type(encoded)
        results: Tensor = encoded[0]
        return results

    def encode_all(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The results for an input with no padding, and their mask."""
        results = self.encode(inputs, torch.ones_like(inputs, dtype=torch.bool))
        return results, torch.ones(results.shape[:2], dtype=torch.bool)

    def logits(
        self,
        ids: Tensor,
        positions: Tensor,
        mask: Tensor,
        cache: Any,
        source: tuple[Tensor, Tensor] | None,
        kept: Tensor | None = None,
    ) -> Tensor:
        """`[rows, kept, word]`, for these of the new tokens or for the last. `source` is results and their mask."""
        prefix = self._prefix
        arguments: dict[Any, Any] = {f"{prefix}input_ids": ids, self.cache_name: cache, "use_cache": cache is not None}
        optional = {f"{prefix}attention_mask": mask.long(), f"{prefix}position_ids": positions}
        arguments |= {name: each for name, each in optional.items() if name in self._parameters}
        if source is not None:
            arguments["encoder_outputs"] = self._encoded(last_hidden_state=source[0])
            arguments["attention_mask"] = None if self.reads_features else source[1].long()
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = 1 if kept is None else kept
            return self.module(**arguments, return_dict=True).logits.float()  # type: ignore[no-any-return]
        with self._output_layer_keeping(kept) as calls:
            logits: Tensor = self.module(**arguments, return_dict=True).logits
        return (logits if calls else _kept(logits, kept)).float()

    @contextlib.contextmanager
    def _output_layer_keeping(self, kept: Tensor | None) -> Iterator[list[None]]:
        """Does for a model what `logits_to_keep` would. The list gets an entry if it has worked."""
        calls: list[None] = []

        def keep(_: Any, args: Any) -> Any:
            if len(args) != 1 or args[0].dim() != 3:
                return None
            calls.append(None)
            return (_kept(args[0], kept),)

        layer = self.base.get_output_embeddings()
        with layer.register_forward_pre_hook(keep) if isinstance(layer, torch.nn.Module) else contextlib.nullcontext():
            yield calls

    @contextlib.contextmanager
    def without_dropout(self) -> Iterator[None]:
        modes = {each: each.training for each in self.module.modules()}
        try:
            self.module.eval()
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


def _kept(hidden: Tensor, kept: Tensor | None) -> Tensor:
    return hidden[:, -1:] if kept is None else hidden[:, kept]


def _rows_of_embedding(module: Any) -> int:
    with contextlib.suppress(AttributeError, NotImplementedError):
        return int(module.get_input_embeddings().weight.shape[0])
    return 0


def _without_adapters(module: Any) -> Any:
    """The model inside a `PeftModel`, whose layers have the adapters in them."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(module, peft.PeftModel):
        return module
    config = module.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise CaptureError(
            f"a Generator takes adapters that change layers, as LoRA does, but this {type(config).__name__} adds to "
            "the prompt or looks for tokens in it; use torch.compile"
        )
    return module.get_base_model()


def first_set(config: Any, names: Sequence[str], default: int) -> int:
    """The first of these entries that a config has, since architectures have several names for one size."""
    return next(filter(None, (getattr(config, each, None) for each in names)), default)
