"""The way in: checks the arguments of `generate`, and makes of them a search for the engine to run."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusewright.generation.reads import Search
from fusewright.generation.search.decoding import run
from fusewright.generation.search.inputs import decoder_prompts, main_input, sources_of, started_prompts
from fusewright.generation.search.job import Callbacks, Job, random_generator
from fusewright.generation.search.settings import Settings, settings_from
from fusewright.generation.search.stop_strings import StopStrings
from fusewright.generation.search.whisper.options import options_from, whisper_facts
from fusewright.generation.search.whisper.transcription import Audio, Transcription
from fusewright.support.errors import ArgumentError


@dataclass(frozen=True)
class Call:
    """A call of `generate` whose arguments are good."""

    # Takes what stands in for the streamer, or None, and Whisper's takes more. Its result is that of `generate`.
    search: Callable[..., Search[Any]]
    streamer: Any
    # Whether the search may be slow or raise, and so must be advanced on the caller's thread.
    runs_user_code: bool


def facts_of(model: Any) -> dict[str, Any]:
    """What searches need to know of a model beyond its generation config, as JSON."""
    whisper = whisper_facts(model)
    return {} if whisper is None else {"whisper": whisper}


def prepare(
    facts: Mapping[str, Any], inputs: Tensor | None, attention_mask: Tensor | None, arguments: dict[str, Any]
) -> Call:
    """Raises ArgumentError for whatever is wrong with a call. `arguments` are the other keywords of `generate`."""
    arguments = dict(arguments)
    inputs = main_input(facts, inputs, arguments)
    if facts.get("whisper") is not None:
        return _transcription(facts, Audio(facts, inputs, attention_mask), arguments)
    names = ("decoder_input_ids", "decoder_attention_mask") if facts.get("source") else ()
    decoder_inputs = [arguments.pop(name, None) for name in names]
    settings, callbacks, streamer = _shared_arguments(facts, arguments)
    if facts.get("source"):
        prompts = started_prompts(facts, settings, sources_of(facts, settings, inputs, attention_mask), *decoder_inputs)
    else:
        prompts = decoder_prompts(facts, settings, inputs, attention_mask)
    job = Job(facts, settings, prompts, callbacks)
    return Call(functools.partial(_search, job), streamer, callbacks.run_with(settings))


def _transcription(facts: Mapping[str, Any], audio: Audio, arguments: dict[str, Any]) -> Call:
    options = options_from(facts, arguments.get("generation_config"), arguments, audio.is_long)
    # Whisper samples if it is given a temperature, whatever `do_sample` and the config say.
    sampling = {"do_sample": any(options.temperatures), "temperature": None}
    settings, callbacks, streamer = _shared_arguments(facts, arguments | sampling)
    transcription = Transcription(facts, settings, options, callbacks, audio)
    # A prompt that grows with the text so far may leave too little room, which shows only then.
    may_raise = options.conditions and audio.is_long
    return Call(transcription.search, streamer, may_raise or callbacks.run_with(settings))


def _shared_arguments(facts: Mapping[str, Any], arguments: dict[str, Any]) -> tuple[Settings, Callbacks, Any]:
    """Reads the arguments that every kind of model has: the settings, the callbacks and the streamer."""
    config = arguments.pop("generation_config", None)
    streamer = arguments.pop("streamer", None)
    tokenizer = arguments.pop("tokenizer", None)
    processors = _functions("logits_processor", arguments)
    criteria = _functions("stopping_criteria", arguments)
    settings = settings_from(facts["config"], config, arguments)
    _check_streamer(streamer, settings)
    strings = StopStrings(settings.stop_strings, tokenizer) if settings.stop_strings else None
    return settings, Callbacks(processors, criteria, strings), streamer


def _search(job: Job, streamer: Any) -> Search[Any]:
    result = yield from run(job, streamer, random_generator(job.settings))
    return result if job.settings.return_dict_in_generate else result.sequences


def _functions(name: str, arguments: dict[str, Any]) -> list[Any]:
    """Takes an argument that is a list of functions out of the others."""
    given = arguments.pop(name, None)
    if given is None:
        return []
    functions = list(given) if isinstance(given, Iterable) else None
    if functions is None or not all(map(callable, functions)):
        raise ArgumentError(f"{name} must be a list of functions, but got {given!r}")
    return functions


def _check_streamer(streamer: Any, settings: Settings) -> None:
    if streamer is None:
        return
    if not (hasattr(streamer, "put") and hasattr(streamer, "end")):
        raise ArgumentError(f"streamer must have `put` and `end`, but got {type(streamer).__name__}")
    if settings.num_beams > 1:
        raise ArgumentError(
            "a streamer cannot follow beam search, which knows no token until it ends; pass num_beams=1"
        )
