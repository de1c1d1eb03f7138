"""The settings of one call of `generate`: its arguments, over a generation config, over transformers' defaults."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from torch import Tensor

from fusewright.generation.search.domains import (
    TOKEN,
    Domain,
    Flag,
    Function,
    Number,
    Phrases,
    Strings,
    Tokens,
    integers,
)
from fusewright.support.errors import ArgumentError

# What transformers does unless it is told otherwise. Nothing else is supported for these.
ONLY_VALUES: dict[str, float] = {
    **dict.fromkeys(("num_beam_groups", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "diversity_penalty", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("output_attentions", "output_hidden_states", "synced_gpus"), False),
    **dict.fromkeys(("remove_invalid_values", "token_healing"), False),
    "use_cache": True,
}
# In a config, these say how transformers is to do the work, or serve what a Generator never does.
_NO_EFFECT = frozenset(
    {
        *("transformers_version", "_from_model_config", "use_cache", "cache_implementation", "max_cache_len"),
        *("compile_config", "disable_compile", "prefill_chunk_size"),
    }
)
DEFAULT_NEW_TOKENS = 20


def _setting(default: Any, domain: Domain) -> Any:
    return field(default=default, metadata={"domain": domain})


@dataclass(frozen=True)
class Settings:
    """The table of settings, each with its default and its domain. They mean what they do in transformers."""

    # Where a text starts and ends.
    max_new_tokens: int | None = _setting(None, integers(1))
    max_length: int | None = _setting(None, integers(0))
    min_new_tokens: int | None = _setting(None, integers(0))
    min_length: int = _setting(0, integers(0))
    max_time: float = _setting(math.inf, Number(0))
    stop_strings: tuple[str, ...] = _setting((), Strings())
    eos_token_id: tuple[int, ...] = _setting((), Tokens())
    pad_token_id: int | None = _setting(None, integers())
    bos_token_id: int | None = _setting(None, integers())
    decoder_start_token_id: int | None = _setting(None, integers())

    # The search.
    num_beams: int = _setting(1, integers(1))
    num_return_sequences: int = _setting(1, integers(1))
    length_penalty: float = _setting(1.0, Number())
    early_stopping: bool | Literal["never"] = _setting(False, Flag(("never",)))
    prompt_lookup_num_tokens: int | None = _setting(None, integers(0))  # None adapts the length, and 0 drafts nothing

    # Logits processors.
    repetition_penalty: float = _setting(1.0, Number(0, excludes_least=True))
    no_repeat_ngram_size: int = _setting(0, integers(0))
    bad_words_ids: tuple[tuple[int, ...], ...] = _setting((), Phrases())
    prefix_allowed_tokens_fn: Callable[[int, Tensor], Any] | None = _setting(None, Function())  # noqa: RUF009
    forced_bos_token_id: int | None = _setting(None, TOKEN)
    forced_eos_token_id: tuple[int, ...] = _setting((), Tokens())
    suppress_tokens: tuple[int, ...] = _setting((), Tokens())
    begin_suppress_tokens: tuple[int, ...] = _setting((), Tokens())
    renormalize_logits: bool = _setting(False, Flag())

    # Sampling.
    do_sample: bool = _setting(False, Flag())
    seed: int | None = _setting(None, integers(0, 2**64 - 1))  # None draws from torch's default generator
    temperature: float = _setting(1.0, Number(0))
    top_k: int = _setting(50, integers(0))
    top_p: float = _setting(1.0, Number(0, 1))
    min_p: float = _setting(0.0, Number(0, 1))

    # The result.
    return_dict_in_generate: bool = _setting(False, Flag())
    output_scores: bool = _setting(False, Flag())
    output_logits: bool = _setting(False, Flag())

    @property
    def rows_per_prompt(self) -> int:
        """How many texts go on from each prompt: its beams, or its samples."""
        return max(self.num_beams, self.num_return_sequences)

    def asked_length(self, prompt: int, limit: int) -> int:
        """The length at which these settings end a text. Only the default gives way to the `limit`."""
        if self.max_new_tokens is not None:
            return prompt + self.max_new_tokens
        if self.max_length is not None:
            return self.max_length
        return max(min(prompt + DEFAULT_NEW_TOKENS, limit), prompt + 1)

    def longest(self, prompt: int, limit: int, stop_at: int | None) -> int:
        """How many tokens the text may reach. Raises unless they fit the `limit`. `stop_at` replaces the settings."""
        length = self.asked_length(prompt, limit)
        if stop_at is not None:
            # A criterion is first asked after one token.
            length = max(stop_at, prompt + 1)
            asked = f"MaxLengthCriteria({stop_at})"
        elif self.max_new_tokens is not None:
            asked = f"max_new_tokens={self.max_new_tokens}"
        elif self.max_length is not None:
            asked = f"max_length={self.max_length}"
        else:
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


DOMAINS: dict[str, Domain] = {each.name: each.metadata["domain"] for each in fields(Settings)}


def entries_of(config: Any) -> dict[str, Any]:
    """What a `GenerationConfig` sets of that which transformers knows, and which can change a token."""
    if not hasattr(config, "to_dict"):
        raise ArgumentError(f"generation_config must be a GenerationConfig, but got {type(config).__name__}")
    known = vars(type(config)()).keys() - _NO_EFFECT
    return {name: value for name, value in config.to_dict().items() if name in known and value is not None}


def settings_from(defaults: Mapping[str, Any], config: Any, arguments: Mapping[str, Any]) -> Settings:
    given = {**defaults, **({} if config is None else entries_of(config)), **arguments}
    for name, value in given.items():
        is_harmless = value is None or (isinstance(value, numbers.Real) and value == ONLY_VALUES.get(name))
        if name not in DOMAINS and not is_harmless:
            advice = "" if name in arguments else f", which the generation config sets; pass {name}=None to go without"
            shown = f"{name}={value!r}" if isinstance(value, numbers.Real | str) else name
            raise ArgumentError(f"generate does not support {shown}{advice}")
    if "top_k" in given and given["top_k"] is None:
        given["top_k"] = 0
    own = {name: value for name, value in given.items() if name in DOMAINS and value is not None}
    settings = Settings(**{name: DOMAINS[name].checked(name, value) for name, value in own.items()})
    _check_together(settings)
    return settings


def _check_together(settings: Settings) -> None:
    if settings.do_sample and settings.temperature == 0:
        raise ArgumentError("temperature must be above 0 for sampling; for the likeliest tokens, pass do_sample=False")
    is_plain_sampling = settings.do_sample and settings.num_beams == 1
    if settings.num_return_sequences > settings.num_beams and not is_plain_sampling:
        raise ArgumentError(
            f"num_return_sequences={settings.num_return_sequences} needs as many beams, but num_beams is "
            f"{settings.num_beams}; raise num_beams, or pass do_sample=True and num_beams=1"
        )
