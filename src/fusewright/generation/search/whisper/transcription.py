"""Follows each row of audio from window to window, and puts its transcript together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusewright.generation.reads import Prompt, Search, Source
from fusewright.generation.search.inputs import checked_features, checked_mask, start_token
from fusewright.generation.search.job import Callbacks, random_generator
from fusewright.generation.search.results import Generated
from fusewright.generation.search.settings import Settings
from fusewright.generation.search.whisper.options import Options
from fusewright.generation.search.whisper.timestamps import FRAMES_PER_TICK, SECONDS_PER_TICK, segments_of
from fusewright.generation.search.whisper.windows import Window, WindowDecoder
from fusewright.support.errors import ArgumentError

# A text that was sampled at this temperature is too unsure to be given to the next window.
_UNSURE_TEMPERATURE = 0.5


class Audio:
    """The features of a call, checked. They may be any number of frames long."""

    def __init__(self, facts: Mapping[str, Any], features: Any, attention_mask: Any) -> None:
        match facts.get("source"):
            case {"kind": "features", "shape": [mels, int() as frames]} if frames > 0:
                self.window = frames
            case _:
                raise ArgumentError("this Generator has Whisper's config, but its encoder does not take audio features")
        self._features = checked_features(facts, features)
        rows, given_mels, length = self._features.shape
        if given_mels != mels:
            raise ArgumentError(f"input_features must have {mels} mel bins, but has shape {list(features.shape)}")
        self.is_long = length > self.window
        self.lengths = [length] * rows
        # As in transformers, nothing else reads the mask.
        if self.is_long and rows > 1:
            if attention_mask is None:
                raise ArgumentError("a batch of audio longer than a window needs an attention_mask, for its lengths")
            self.lengths = checked_mask("attention_mask", attention_mask, (rows, length)).sum(1).tolist()
        self._first = [self._cut(row, 0, min(length, self.window)) for row in range(rows)]

    def opening(self, row: int) -> Source:
        """The first window of a row, with whatever its padding holds."""
        return self._first[row]

    def source(self, row: int, start: int) -> Source:
        """The window from that frame on. Where it can, it is the opening, which is then encoded only once."""
        stop = min(start + self.window, self.lengths[row])
        is_opening = (start, stop) == (0, min(self._features.shape[2], self.window))
        return self._first[row] if is_opening else self._cut(row, start, stop)

    def _cut(self, row: int, start: int, stop: int) -> Source:
        frames = self._features[row, :, start:stop]
        missing = self.window - (stop - start)
        return Source(torch.nn.functional.pad(frames, (0, missing)) if missing else frames)


@dataclass
class _Track:
    """How far one transcript has come."""

    row: int  # of the audio
    controls: list[int]
    conditions: bool
    history: list[int] | None  # the text so far, as later windows are given it
    frame: int = 0
    segments: list[dict[str, Any]] = field(default_factory=list)


class Heard(NamedTuple):
    """A window that has been decoded."""

    window: Window
    frame: int  # where it starts
    segments: list[dict[str, Any]]


class Transcription:
    """One call of Whisper's `generate`. Raises for what is wrong with it, as far as that is known before it runs."""

    def __init__(
        self, facts: Mapping[str, Any], settings: Settings, options: Options, callbacks: Callbacks, audio: Audio
    ) -> None:
        rows = len(audio.lengths)
        self._settings = settings
        self._options = options
        self._audio = audio
        self._decoder_arguments = facts, settings, options, callbacks
        self._start = start_token(facts, settings)
        self._zero = facts["vocabulary"] + 1 if options.no_timestamps is None else options.no_timestamps + 1
        self._marker = options.previous_marker
        if self._marker is None and len(settings.suppress_tokens) > 1:
            self._marker = settings.suppress_tokens[-2] % facts["vocabulary"]  # where older configs have it
        self._returns_window = settings.return_dict_in_generate and not options.has_timestamps
        if self._returns_window and len(options.temperatures) > 1 and rows * settings.num_return_sequences > 1:
            raise ArgumentError("a batch with several temperatures needs return_timestamps for return_dict_in_generate")
        if isinstance(options.language, tuple) and len(options.language) != rows:
            raise ArgumentError(f"language has {len(options.language)} entries, but input_features has {rows} rows")
        self._languages = options.language if isinstance(options.language, tuple) else [options.language] * rows
        # Any language makes a prompt of the same length.
        track = self._track(0, next(iter(options.detectable), self._languages[0]))
        WindowDecoder(*self._decoder_arguments).check([self._window(track)])

    def search(self, streamer: Any, take: Callable[[Heard], None] | None = None) -> Search[Any]:
        """`take` is handed each window's segments in place of the result, so that long audio holds no more memory."""
        decoder = WindowDecoder(*self._decoder_arguments)
        generator = random_generator(self._settings)
        languages = (yield from self._detect_languages()) if self._options.detectable else self._languages
        copies = range(self._settings.num_return_sequences)
        tracks = [self._track(row, language) for row, language in enumerate(languages) for _ in copies]
        while unfinished := [each for each in tracks if each.frame < self._audio.lengths[each.row]]:
            windows = [self._window(each) for each in unfinished]
            yield from decoder.decode(windows, streamer, generator)
            if self._returns_window:
                return _stacked([each.result for each in windows])
            for track, window in zip(unfinished, windows, strict=True):
                frame = track.frame
                self._advance(track, window, decoder.returns_dicts)
                if take is not None:
                    take(Heard(window, frame, track.segments))
                    track.segments = []
        return self._result(tracks)

    def _detect_languages(self) -> Search[Sequence[int | None]]:
        tokens = list(self._options.detectable)
        logits = yield [Prompt([self._start], None, self._audio.opening(row)) for row in range(len(self._languages))]
        return [tokens[each[0, tokens].argmax()] for each in logits]

    def _track(self, row: int, language: int | None) -> _Track:
        options = self._options
        controls = [self._start, *([] if language is None else [language]), *options.controls]
        track = _Track(row, controls, options.conditions, None)
        if options.prompt and not options.repeats_prompt:
            self._remember(track, options.prompt[options.prompt[0] == options.previous_marker :])
        return track

    def _window(self, track: _Track) -> Window:
        options = self._options
        previous = list(options.prompt)
        if track.conditions and track.history is not None:
            if not (options.prompt and options.repeats_prompt):
                previous = [] if self._marker is None else [self._marker]
            previous += track.history
        return Window(self._audio.source(track.row, track.frame), previous, track.controls)

    def _remember(self, track: _Track, tokens: Sequence[int]) -> None:
        """Adds a segment to the history, which may fill half of the decoder's positions."""
        ends_in_pair = len(tokens) > 2 and tokens[-2] >= self._zero
        history = [*(track.history or ()), *(tokens[:-1] if ends_in_pair else tokens)]
        track.history = history[max(len(history) - (self._options.positions // 2 - 1), 0) :]

    def _advance(self, track: _Track, window: Window, returns_dicts: bool) -> None:
        assert window.result is not None
        frames = min(self._audio.lengths[track.row] - track.frame, self._audio.window)
        segments, covered = ([], frames) if window.is_silent else segments_of(window.text, self._zero, frames)
        seconds = track.frame * SECONDS_PER_TICK / FRAMES_PER_TICK
        for places, start, end in segments:
            first = window.offset + places.start
            stop = window.offset + places.stop
            segment = {
                "start": torch.from_numpy(np.array(seconds + start * SECONDS_PER_TICK)),
                "end": torch.from_numpy(np.array(seconds + end * SECONDS_PER_TICK)),
                "tokens": window.result["sequences"][first:stop],
                "idxs": (first, stop),
                "result": window.result if returns_dicts else window.result["sequences"],
            }
            track.segments.append(segment)
            self._remember(track, window.text[places.start : places.stop])
        track.frame += covered
        track.conditions = self._options.conditions and window.temperature < _UNSURE_TEMPERATURE

    def _result(self, tracks: Sequence[_Track]) -> Tensor | dict[str, Any]:
        texts = [[token for each in track.segments for token in each["tokens"].tolist()] for track in tracks]
        tokens = np.full((len(texts), max(map(len, texts))), self._settings.pad_token_id or 0, np.int64)
        for row, text in enumerate(texts):
            tokens[row, : len(text)] = text
        if self._options.returns_segments or self._settings.return_dict_in_generate:
            return {"sequences": torch.from_numpy(tokens), "segments": [each.segments for each in tracks]}
        return torch.from_numpy(tokens)


def _stacked(rows: Sequence[Any]) -> Generated:
    """Puts the rows of one window's result together again."""
    fields: dict[str, Any] = {}
    for name, first in rows[0].items():
        values = [row[name] for row in rows]
        is_tensor = isinstance(first, Tensor)
        fields[name] = torch.stack(values) if is_tensor else tuple(map(torch.stack, zip(*values, strict=True)))
    return Generated(**fields)
