"""The arguments of `generate` and the entries of a generation config that only Whisper has."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusewright.generation.search.domains import Flag, Number, Tokens, integers
from fusewright.generation.search.inputs import check_known
from fusewright.support.errors import ArgumentError

_THRESHOLDS = ("compression_ratio_threshold", "logprob_threshold", "no_speech_threshold")
# A config may have these, and a call may too.
_ENTRIES = (
    *("language", "task", "is_multilingual", "forced_decoder_ids", "lang_to_id", "task_to_id", "prev_sot_token_id"),
    *("return_timestamps", "no_timestamps_token_id", "max_initial_timestamp_index", "condition_on_prev_tokens"),
    *_THRESHOLDS,
)
_ARGUMENTS = ("prompt_ids", "prompt_condition_type", "temperature", "return_segments")
# Not supported, but a pipeline passes them as False.
_REFUSED = ("return_token_timestamps", "force_unique_generate_call")


def whisper_facts(model: Any) -> dict[str, Any] | None:
    """What `Options` needs of a model, or None unless it generates as Whisper does."""
    entries = _entries_of(model.generation_config)
    # A config that was made from the model's sizes alone has none of the entries.
    is_whisper = (
        "no_timestamps_token_id" in entries or "return_segments" in inspect.signature(model.generate).parameters
    )
    if not (is_whisper and model.config.is_encoder_decoder and hasattr(model.config, "max_target_positions")):
        return None
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    return {
        "forced_decoder_ids": getattr(model.config, "forced_decoder_ids", None),
        **entries,
        "positions": model.config.max_target_positions,
        "language_codes": dict(TO_LANGUAGE_CODE),
    }


@dataclass(frozen=True)
class Options:
    """Whisper's part of one call, checked."""

    positions: int  # how many tokens the decoder has positions for
    language: int | tuple[int, ...] | None  # its token, or one for each row
    detectable: tuple[int, ...]  # the tokens to choose a language from, if it is to be detected
    controls: tuple[int, ...]  # the tokens that follow the language in a prompt
    no_timestamps: int | None  # the token before the first timestamp
    has_timestamps: bool
    latest_first_timestamp: int | None
    prompt: tuple[int, ...]
    repeats_prompt: bool  # whether each window is given the prompt before the text so far
    previous_marker: int | None  # the token that comes before the text so far
    conditions: bool  # whether a window is given the text so far
    temperatures: tuple[float, ...]  # to try in turn; 0 takes the likeliest tokens
    compression_ratio_threshold: float | None
    logprob_threshold: float | None
    no_speech_threshold: float | None
    returns_segments: bool


def options_from(facts: Mapping[str, Any], config: Any, arguments: dict[str, Any], is_long: bool) -> Options:
    """Takes Whisper's own keywords out of `arguments`. `is_long` says that the audio is longer than a window."""
    for name in _REFUSED:
        if arguments.pop(name, None):
            raise ArgumentError(f"generate does not support {name}")
    own = {name: value for name in (*_ENTRIES, *_ARGUMENTS) if (value := arguments.pop(name, None)) is not None}
    given = _Given({**_table("whisper", facts["whisper"]), **_entries_of(config), **own}, facts["vocabulary"])
    if is_long and not Flag().checked("return_timestamps", own.get("return_timestamps", True)):
        raise ArgumentError("audio longer than a window is followed by its timestamps; pass return_timestamps=True")
    has_timestamps = is_long or given.flag("return_timestamps")
    no_timestamps = given.token("no_timestamps_token_id")
    thresholds = {name: given.optional(name, Number()) for name in _THRESHOLDS}
    detects_silence = thresholds["no_speech_threshold"] is not None
    if not no_timestamps and (has_timestamps or detects_silence):
        raise ArgumentError("timestamps and no_speech_threshold need no_timestamps_token_id in the generation config")
    if detects_silence and thresholds["logprob_threshold"] is None:
        raise ArgumentError("no_speech_threshold needs a logprob_threshold as well")
    language, controls = _language_and_task(given)
    controls = [each for each in controls if each != no_timestamps]
    if no_timestamps is not None and not has_timestamps:
        controls.append(no_timestamps)
    return Options(
        positions=integers(1).checked("max_target_positions", given.get("positions")),
        language=language,
        detectable=tuple(sorted(given.tokens_by_name("lang_to_id").values())) if language is None else (),
        controls=tuple(controls),
        no_timestamps=no_timestamps,
        has_timestamps=has_timestamps,
        latest_first_timestamp=given.optional("max_initial_timestamp_index", integers(0)),
        prompt=_prompt(given),
        repeats_prompt=_repeats_prompt(given),
        previous_marker=given.token("prev_sot_token_id"),
        conditions=given.flag("condition_on_prev_tokens"),
        temperatures=_temperatures(given.get("temperature", 0)),
        returns_segments=given.flag("return_segments"),
        **thresholds,
    )


class _Given(dict[str, Any]):
    """The arguments over the config over the facts, with a check for each kind of value."""

    def __init__(self, values: Mapping[str, Any], vocabulary: int) -> None:
        super().__init__({name: value for name, value in values.items() if value is not None})
        self.vocabulary = vocabulary

    def optional(self, name: str, domain: Any) -> Any:
        return domain.checked(name, self[name]) if name in self else None

    def flag(self, name: str) -> bool:
        return bool(self.optional(name, Flag()))

    def known(self, name: str, values: Any) -> tuple[int, ...]:
        tokens: tuple[int, ...] = Tokens().checked(name, values)
        check_known(name, tokens, self.vocabulary)
        return tokens

    def token(self, name: str) -> int | None:
        return self.known(name, [self[name]])[0] if name in self else None

    def tokens_by_name(self, name: str) -> dict[str, int]:
        table = _table(name, self.get(name, {}))
        return dict(zip(table, self.known(name, list(table.values())), strict=True))


def _entries_of(config: Any) -> dict[str, Any]:
    return {name: value for name in _ENTRIES if (value := getattr(config, name, None)) is not None}


def _table(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} must be a dict, but got {type(value).__name__}")
    return value


def _language_and_task(given: _Given) -> tuple[int | tuple[int, ...] | None, list[int]]:
    """The language's token or tokens, if it is known, and the tokens that come after it."""
    language = given.get("language")
    task = given.get("task")
    if language is None and task is None:
        first, *others = _forced(given) or [None]
        return first, [each for each in others if each is not None]
    if "is_multilingual" in given and not given.flag("is_multilingual"):
        raise ArgumentError("this model knows only English, so it takes no language or task")
    tasks = given.tokens_by_name("task_to_id")
    if task is not None and not (isinstance(task, str) and task in tasks):
        raise ArgumentError(f"task must be one of the generation config's {list(tasks)}, but got {task!r}")
    task = task or "transcribe"
    controls = [tasks[task]] if task in tasks else []
    if isinstance(language, list | tuple):
        return tuple(_language_token(given, each) for each in language), controls
    return None if language is None else _language_token(given, language), controls


def _language_token(given: _Given, language: Any) -> int:
    tokens = _table("lang_to_id", given.get("lang_to_id", {}))
    name = language.lower() if isinstance(language, str) else ""
    code = _table("language_codes", given.get("language_codes", {})).get(name, name)
    for each in (name, f"<|{code}|>"):
        if each in tokens:
            return given.known("lang_to_id", [tokens[each]])[0]
    raise ArgumentError(
        f"language must be a name, a code or a token of the generation config's lang_to_id, such as 'french', 'fr' or "
        f"'<|fr|>', but got {language!r}"
    )


def _forced(given: _Given) -> list[int | None]:
    """The tokens after the start token that an older config sets, with None for a language that it leaves open."""
    pairs = given.get("forced_decoder_ids", [])
    is_list = isinstance(pairs, list | tuple) and all(
        isinstance(each, list | tuple) and len(each) == 2 for each in pairs
    )
    if not is_list or [place for place, _ in pairs] != list(range(1, len(pairs) + 1)):
        raise ArgumentError(f"forced_decoder_ids must be pairs of a place, from 1 on, and a token, but got {pairs!r}")
    return [None if token is None else given.known("forced_decoder_ids", [token])[0] for _, token in pairs]


def _prompt(given: _Given) -> tuple[int, ...]:
    prompt = given.get("prompt_ids", [])
    if isinstance(prompt, Tensor) and prompt.dim() != 1:
        raise ArgumentError(f"prompt_ids must have one dimension, but has shape {list(prompt.shape)}")
    return given.known("prompt_ids", prompt)


def _repeats_prompt(given: _Given) -> bool:
    kind = given.get("prompt_condition_type", "first-segment")
    if kind not in ("first-segment", "all-segments"):
        raise ArgumentError(f"prompt_condition_type must be 'first-segment' or 'all-segments', but got {kind!r}")
    if kind == "all-segments" and not given.flag("condition_on_prev_tokens"):
        raise ArgumentError("prompt_condition_type='all-segments' needs condition_on_prev_tokens=True")
    return bool(kind == "all-segments")


def _temperatures(given: Any) -> tuple[float, ...]:
    several = given if isinstance(given, list | tuple) and given else [given]
    return tuple(Number(0).checked("temperature", each) for each in several)
