"""The settings of one call of `generate`: its arguments, over a generation config, over transformers' defaults."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from fusewright.support.errors import ArgumentError

# What transformers does unless it is told otherwise. Nothing else is supported for these.
_ONLY_VALUES: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("length_penalty", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "diversity_penalty"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "min_p"), 0),
    **dict.fromkeys(("early_stopping", "output_attentions", "output_hidden_states", "synced_gpus"), False),
    **dict.fromkeys(("remove_invalid_values", "renormalize_logits", "token_healing"), False),
    "use_cache": True,
}
# In a config, these say how transformers is to do the work, or serve what a Generator never does.
_NO_EFFECT = frozenset(
    {
        *("transformers_version", "_from_model_config", "use_cache", "cache_implementation", "max_cache_len"),
        *("compile_config", "disable_compile", "prefill_chunk_size", "bos_token_id", "decoder_start_token_id"),
    }
)
_DEFAULT_NEW_TOKENS = 20


@dataclass(frozen=True)
class Settings:
    """Each means what it does in transformers' `GenerationConfig`."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    max_time: float = math.inf
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    return_dict_in_generate: bool = False
    output_scores: bool = False
    output_logits: bool = False

    def longest(self, prompt: int, limit: int, stop_at: int | None) -> int:
        """How many tokens the text may reach. Raises unless they fit the `limit`. `stop_at` replaces the settings."""
        if stop_at is not None:
            # A criterion is first asked after one token.
            length = max(stop_at, prompt + 1)
            asked = f"MaxLengthCriteria({stop_at})"
        elif self.max_new_tokens is not None:
            length = prompt + self.max_new_tokens
            asked = f"max_new_tokens={self.max_new_tokens}"
        elif self.max_length is not None:
            length = self.max_length
            asked = f"max_length={self.max_length}"
        else:
            length = max(min(prompt + _DEFAULT_NEW_TOKENS, limit), prompt + 1)
            asked = "one new token"
        if length > limit:
            raise ArgumentError(
                f"a prompt of {prompt} tokens with {asked} needs room for {length}, but the Generator's max_length is "
                f"{limit}; shorten the prompt, lower max_new_tokens, or compile with a larger max_length"
            )
        if length <= prompt:
            raise ArgumentError(f"the prompt has {prompt} tokens, so {asked} leaves room for none; set max_new_tokens")
        return length

    def shortest(self, prompt: int) -> int:
        return self.min_length if self.min_new_tokens is None else prompt + self.min_new_tokens


def entries_of(config: Any) -> dict[str, Any]:
    """What a `GenerationConfig` sets of that which transformers knows, and which can change a token."""
    if not hasattr(config, "to_dict"):
        raise ArgumentError(f"generation_config must be a GenerationConfig, but got {type(config).__name__}")
    known = vars(type(config)()).keys() - _NO_EFFECT
    return {name: value for name, value in config.to_dict().items() if name in known and value is not None}


def settings_from(defaults: Mapping[str, Any], config: Any, arguments: Mapping[str, Any]) -> Settings:
    own = {each.name for each in fields(Settings)}
    given = {**defaults, **({} if config is None else entries_of(config)), **arguments}
    for name, value in given.items():
        is_harmless = value is None or (isinstance(value, numbers.Real) and value == _ONLY_VALUES.get(name))
        if name not in own and not is_harmless:
            advice = "" if name in arguments else f", which the generation config sets; pass {name}=None to go without"
            shown = f"{name}={value!r}" if isinstance(value, numbers.Real | str) else name
            raise ArgumentError(f"generate does not support {shown}{advice}")
    if "top_k" in given and given["top_k"] is None:
        given["top_k"] = 0
    settings = Settings(
        **{name: _checked(name, value) for name, value in given.items() if name in own and value is not None}
    )
    if settings.do_sample and settings.temperature == 0:
        raise ArgumentError("temperature must be above 0 for sampling; for the likeliest tokens, pass do_sample=False")
    return settings


def _checked(name: str, value: Any) -> Any:
    value = value.tolist() if isinstance(value, torch.Tensor) else value
    if name == "eos_token_id":
        return tuple(_number(name, each, int, 0) for each in (value if isinstance(value, list | tuple) else [value]))
    if isinstance(getattr(Settings, name), bool):
        if value not in (True, False):
            raise ArgumentError(f"{name} must be True or False, but got {value!r}")
        return bool(value)
    if isinstance(getattr(Settings, name), float):
        least = math.ulp(0) if name == "repetition_penalty" else 0
        return _number(name, value, float, least, 1 if name == "top_p" else math.inf)
    return _number(name, value, int, {"max_new_tokens": 1, "pad_token_id": -math.inf}.get(name, 0))


def _number(name: str, value: Any, kind: type, least: float, most: float = math.inf) -> Any:
    is_number = isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)
    if not is_number or not least <= value <= most:
        lower = "" if least == -math.inf else " above 0" if 0 < least < 1 else f" of at least {least}"
        upper = "" if most == math.inf else f" and at most {most}"
        raise ArgumentError(
            f"{name} must be {'an integer' if kind is int else 'a number'}{lower}{upper}, but got {value!r}"
        )
    return kind(value)
