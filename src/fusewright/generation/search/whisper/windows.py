"""Decodes one window of each row, again at a higher temperature for as long as its text looks wrong."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusewright.generation.reads import Prompt, Search, Source
from fusewright.generation.search.decoding import run
from fusewright.generation.search.inputs import Prompts
from fusewright.generation.search.job import Callbacks, Job
from fusewright.generation.search.results import Generated
from fusewright.generation.search.settings import DEFAULT_NEW_TOKENS, Settings
from fusewright.generation.search.whisper.options import Options
from fusewright.generation.search.whisper.timestamps import TimestampRules


@dataclass
class Window:
    """A stretch of one row's audio: first what the decoder is given, and then what it made of that."""

    source: Source
    previous: list[int]  # the part of the prompt before the start token
    controls: list[int]  # and the rest
    text: Sequence[int] = ()  # with neither the prompt nor the end token
    offset: int = 0  # where `text` starts in the result's sequence
    result: Mapping[str, Any] | None = None  # this row's part of what the search returned
    temperature: float = 0.0
    is_silent: bool = False
    # These are found only if a threshold needs them.
    no_speech_probability: float | None = None
    mean_log_probability: float | None = None


class WindowDecoder:
    """Decodes the windows of one call, which it must be given in order."""

    def __init__(self, facts: Mapping[str, Any], settings: Settings, options: Options, callbacks: Callbacks) -> None:
        self._facts = {**facts, "max_length": min(facts["max_length"], options.positions)}
        self._options = options
        self._callbacks = callbacks
        self._settings = replace(settings, num_return_sequences=1)
        if options.logprob_threshold is not None:
            self._settings = replace(self._settings, return_dict_in_generate=True, output_scores=True)
        self._most_length = options.positions
        if settings.max_length is None:
            self._settings = replace(self._settings, max_length=DEFAULT_NEW_TOKENS)
            self._most_length = self._facts["max_length"]
        self.returns_dicts = self._settings.return_dict_in_generate

    def check(self, windows: Sequence[Window]) -> None:
        """Raises if the texts of these windows could outgrow the Generator."""
        prompts = self._prompts(windows)
        self._job(self._with_room_for(prompts), prompts)

    def decode(self, windows: Sequence[Window], streamer: Any, generator: torch.Generator | None) -> Search[None]:
        """Fills in the windows."""
        prompts = self._prompts(windows)
        self._settings = self._with_room_for(prompts)
        yield from self._listen_for_silence(windows)
        pending = list(range(len(windows)))
        for temperature in self._options.temperatures:
            self._settings = replace(self._settings, do_sample=temperature > 0, temperature=temperature or 1.0)
            if temperature:
                # As in transformers, later windows go without beams too.
                self._settings = replace(self._settings, num_beams=1)
            some = Prompts(prompts.tokens[pending], prompts.mask[pending], [prompts.sources[row] for row in pending])
            result = yield from run(self._job(self._settings, some), streamer, generator)
            failed = []
            for at, row in enumerate(pending):
                window = windows[row]
                window.result = _row_of(result, at)
                window.offset = prompts.tokens.shape[1]
                window.temperature = temperature
                if not self._accept(window, window.result):
                    failed.append(row)
            pending = failed
            if not pending:
                return

    def _prompts(self, windows: Sequence[Window]) -> Prompts:
        texts = [each.previous + each.controls for each in windows]
        tokens = np.full((len(texts), max(map(len, texts))), self._settings.pad_token_id or 0, np.int64)
        mask = np.zeros_like(tokens, bool)
        for row, text in enumerate(texts):
            tokens[row, -len(text) :] = text
            mask[row, -len(text) :] = True
        return Prompts(tokens, mask, [each.source for each in windows])

    def _with_room_for(self, prompts: Prompts) -> Settings:
        """transformers raises `max_length` by the prompt of each window, up to the model's positions."""
        prompt = min(prompts.tokens.shape[1], self._options.positions // 2 - 1)
        return replace(self._settings, max_length=min((self._settings.max_length or 0) + prompt, self._most_length))

    def _job(self, settings: Settings, prompts: Prompts) -> Job:
        options = self._options
        length = prompts.tokens.shape[1]
        processors = list(self._callbacks.processors)
        for each in processors:
            if hasattr(each, "set_begin_index"):
                each.set_begin_index(length)
        if options.has_timestamps and options.no_timestamps:
            end = next(iter(settings.eos_token_id), settings.bos_token_id or 0)
            processors.insert(0, TimestampRules(options.no_timestamps, end, options.latest_first_timestamp, length))
        return Job(self._facts, settings, prompts, replace(self._callbacks, processors=processors))

    def _listen_for_silence(self, windows: Sequence[Window]) -> Search[None]:
        """Asks how likely the token for no speech is, right after the start token."""
        if self._options.no_speech_threshold is None or not self._options.no_timestamps:
            return
        no_speech = self._options.no_timestamps - 1
        logits = yield [Prompt(each.previous + each.controls[:1], None, each.source) for each in windows]
        for window, each in zip(windows, logits, strict=True):
            window.no_speech_probability = float(torch.from_numpy(each[0].copy()).softmax(0)[no_speech])

    def _accept(self, window: Window, result: Mapping[str, Any]) -> bool:
        """Takes a window's text out of its result, and says whether it will do."""
        options = self._options
        ends = self._settings.eos_token_id
        padding = next(iter(ends), None) if self._settings.pad_token_id is None else self._settings.pad_token_id
        text = result["sequences"][window.offset :].tolist()
        if text[-1:] == [padding]:
            del text[len(text) - text.count(padding) + (padding in ends) :]
        window.text = text[:-1] if text and text[-1] in ends else text
        is_unsure = False
        if options.logprob_threshold is not None:
            window.mean_log_probability = _mean_log_probability(result["scores"], text, window.temperature)
            is_unsure = window.mean_log_probability < options.logprob_threshold
        if is_unsure and window.no_speech_probability is not None and options.no_speech_threshold is not None:
            window.is_silent = window.no_speech_probability > options.no_speech_threshold
        most = options.compression_ratio_threshold
        repeats = most is not None and _compression_ratio(text, self._facts["vocabulary"]) > most
        return window.is_silent or not (is_unsure or repeats)


def _row_of(result: Generated, row: int) -> dict[str, Any]:
    """One row's part of each field. Its `scores` follow its beam from step to step."""
    fields: dict[str, Any] = {
        name: value[row] if isinstance(value, Tensor) else [each[row] for each in value]
        for name, value in result.items()
    }
    if result.scores is not None and result.beam_indices is not None:
        fields["scores"] = [each[at] for each, at in zip(result.scores, fields["beam_indices"].tolist(), strict=False)]
    return fields


def _mean_log_probability(scores: Sequence[Tensor], text: Sequence[int], temperature: float) -> float:
    pairs = zip(scores, text, strict=False)
    return sum(float((row * (temperature or 1)).log_softmax(0)[token]) for row, token in pairs) / max(len(text), 1)


def _compression_ratio(text: Sequence[int], vocabulary: int) -> float:
    """How much smaller zlib makes the tokens. It is high for a text that is stuck in a loop."""
    width = (vocabulary.bit_length() + 7) // 8
    packed = b"".join((each % vocabulary).to_bytes(width, "little") for each in text)
    return len(packed) / len(zlib.compress(packed))
