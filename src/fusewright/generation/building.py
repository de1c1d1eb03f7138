"""Describes a Generator to `standalone/`: its step, the rules of its settings, and the code that chooses tokens."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from fusewright.generation import contract
from fusewright.generation.search.domains import TOKEN, Flag, Number, Phrases, Tokens
from fusewright.generation.search.inputs import start_token
from fusewright.generation.search.kernels import drawing, functions, twister, values
from fusewright.generation.search.settings import DEFAULT_NEW_TOKENS, DOMAINS, ONLY_VALUES, Settings, settings_from
from fusewright.generation.search.whisper.options import options_from
from fusewright.standalone.language_model import Encoder, Form, LanguageModel, Rule
from fusewright.support.errors import ArgumentError

# A library has one text at a time and runs no Python. Each of these must be at its default, and has a way out.
_REFUSED = {
    "num_beams": "pass num_beams=1 to decode greedily or sample",
    "num_return_sequences": "pass num_return_sequences=1, and call it once for each",
    "stop_strings": "pass stop_strings=None, and stop from its callback, since it has no tokenizer",
    "prefix_allowed_tokens_fn": "it runs no Python",
}
# A config may set these, since they change no token, but it is an error to ask for them.
_PASSED_OVER = ("max_time", "return_dict_in_generate", "output_scores", "output_logits")
# With one text and no beams, these change nothing.
_NO_EFFECT = ("pad_token_id", "length_penalty", "early_stopping", "prompt_lookup_num_tokens", "renormalize_logits")
# In a call of a library, None leaves each of these as it was built. It turns any other setting off.
_KEPT_BY_NONE = (
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length"),
    *("do_sample", "temperature", "top_p", "repetition_penalty"),
)
_CONSTANTS: dict[str, int | str] = {
    "BLOCK": contract.BLOCK,
    "LEAST_SIZE": contract.LEAST_SIZE,
    "COLUMNS": len(contract.Column),
    **{f"COLUMN_{column.name}": int(column) for column in contract.Column},
    "DEFAULT_NEW_TOKENS": DEFAULT_NEW_TOKENS,
    "STAGES": sum(bit for name, bit in functions.BITS.items() if name in values.NAMES),
    "ROOM_PER_WORD": functions.ROOM_PER_WORD,
    "NOISE_STATE_WORDS": twister.WORDS + 1,
    "NO_DISTRIBUTION": drawing.NO_DISTRIBUTION,
}


def language_model_of(facts: Mapping[str, Any], arguments: Mapping[str, Any]) -> LanguageModel:
    """`arguments` are the settings that were given to `Generator.build`."""
    encoder: Encoder | None
    try:
        if facts.get("whisper") is not None:
            settings, encoder = _for_whisper(facts, dict(arguments))
        else:
            settings = settings_from(facts["config"], None, arguments)
            encoder = _encoder(facts, settings) if facts["source"] else None
        _check_supported(settings, arguments)
    except ArgumentError as error:
        raise ArgumentError(f"{error} (settings are arguments of Generator.build, in Python)") from None
    return LanguageModel(
        max_length=facts["max_length"],
        chunk=facts["chunk"],
        vocabulary=facts["vocabulary"],
        cache_tensors=facts["cache_tensors"],
        state_tensors=facts["state_tensors"],
        rescales_after=facts["rescales_after"],
        rereads=bool(facts["rereads"]),
        encoder=encoder,
        constants=_CONSTANTS,
        rules=_rules(settings),
        # The highest seed means none in C, and only the low half of a seed matters.
        seed=None if settings.seed is None else settings.seed % 2**32,
        functions=functions.functions_for,
    )


def _check_supported(settings: Settings, arguments: Mapping[str, Any]) -> None:
    for name in (*_REFUSED, *(each for each in _PASSED_OVER if each in arguments)):
        value = getattr(settings, name)
        if value != getattr(Settings, name):
            shown = name if callable(value) else f"{name}={value!r}"
            advice = f"; {_REFUSED[name]}" if name in _REFUSED else ""
            raise ArgumentError(f"a built library does not support {shown}{advice}")


def _encoder(facts: Mapping[str, Any], settings: Settings) -> Encoder:
    source = facts["source"]
    start = [start_token(facts, settings)]
    if source["kind"] == "tokens":
        return Encoder(None, source["max_length"], source["vocabulary"], start, (), needs_start=True)
    return Encoder(source["shape"], source["results"], 0, start, (), needs_start=True)


def _for_whisper(facts: Mapping[str, Any], arguments: dict[str, Any]) -> tuple[Settings, Encoder]:
    """Whisper's settings, and the control tokens that its text starts with. Its own `generate` makes both."""
    options = options_from(facts, None, arguments, is_long=False)
    temperature, *fallbacks = options.temperatures
    thresholds = options.compression_ratio_threshold, options.logprob_threshold, options.no_speech_threshold
    refused = {
        "timestamps; pass return_timestamps=False": options.has_timestamps or options.returns_segments,
        "a second try of a window; pass one temperature and no threshold": fallbacks or thresholds != (None,) * 3,
        "prompt_ids; give a call the whole of the decoder's prompt": options.prompt,
    }
    for what, is_asked in refused.items():
        if is_asked:
            raise ArgumentError(f"a built library does not support {what}")
    if isinstance(options.language, tuple):
        raise ArgumentError("a built library hears one input at a time, so it takes one language")
    sampling = {"do_sample": temperature > 0, "temperature": temperature or None}
    settings = settings_from(facts["config"], None, arguments | sampling)
    language = [options.language] if options.detectable or options.language is not None else []
    start = [start_token(facts, settings), *language, *options.controls]
    if settings.max_length is not None:
        settings = dataclasses.replace(settings, max_length=min(settings.max_length + len(start), options.positions))
    encoder = _encoder(facts, settings)
    return settings, dataclasses.replace(encoder, start=start, languages=options.detectable, needs_start=False)


def _rules(settings: Settings) -> list[Rule]:
    """Those of the settings that a library follows come first, in the order that compiled code reads them in."""
    rules = []
    for name in values.NAMES:
        built = values.run_of(getattr(settings, name))
        turned_off = values.run_of(getattr(settings_from({}, None, {name: None}), name))
        rules.append(
            dataclasses.replace(_rule(name), built=built, if_none=built if name in _KEPT_BY_NONE else turned_off)
        )
    rules += [_rule(name) for name in _NO_EFFECT]
    for name, only in {**ONLY_VALUES, "num_beams": 1, "num_return_sequences": 1}.items():
        advice = f" ({_REFUSED[name]})" if name in _REFUSED else ""
        complaint = f"a built library does not support {name} other than {only}{advice}, but got "
        rules.append(Rule(name, complaint, only, only, is_integer=False))
    return rules


def _rule(name: str) -> Rule:
    """A setting's domain, in the terms of the library's checks."""
    domain = DOMAINS[name]
    complaint = f"{name} must be {domain.wanted}, but got "
    if isinstance(domain, Flag):
        return Rule(name, complaint, 0, 1, is_integer=True)
    if isinstance(domain, Number):
        least = math.nextafter(domain.least, math.inf) if domain.excludes_least else domain.least
        return Rule(name, complaint, least, domain.most, domain.is_integer)
    form = {Tokens: Form.SEVERAL, Phrases: Form.PHRASES}[type(domain)]
    return Rule(name, complaint, TOKEN.least, TOKEN.most, is_integer=True, form=form)
