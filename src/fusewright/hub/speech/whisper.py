"""Transcribes with Whisper, a window at a time, in a Generator's running batch."""

import functools
import math
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fusewright.generation.generator import Generator, engine_in, facts_in
from fusewright.generation.reads import Search
from fusewright.generation.search.call import Call, prepare
from fusewright.generation.search.whisper.options import options_from, whisper_facts
from fusewright.generation.search.whisper.transcription import Heard
from fusewright.hub.errors import RequestError, checked_text
from fusewright.hub.speech.audio import decode_audio
from fusewright.hub.speech.features import Spectrogram, spectrogram_settings
from fusewright.hub.speech.recogniser import Eager, compression_ratio, trial_sound
from fusewright.hub.tasks.generating import LEAST_TEMPERATURE, compile_generator, paired_logits
from fusewright.hub.tasks.task import Options, Parts
from fusewright.hub.text.events import Finished, Segment
from fusewright.hub.text.requests import TranscriptionRequest
from fusewright.hub.text.stream import Listener, Stream
from fusewright.hub.text.vocabulary import Detokeniser, Vocabulary
from fusewright.hub.tokenizer import tokenizer_files
from fusewright.support.errors import ArgumentError, CompileError, FusewrightError

_ENGLISH = ("en", "english")
_LONGEST_PROMPT = 10_000  # characters, of which only the last tokens are used anyway
_FEATURES_TOLERANCE = 1e-3
_TRIAL_TEXT = " The sky is blue because air scatters short waves of light."


class Whisper:
    def __init__(self, generator: Generator, files: Mapping[str, bytes], settings: Mapping[str, Any]) -> None:
        self._generator = generator
        self._facts = facts_in(generator)
        self._own = self._facts["whisper"]
        self._spectrogram = Spectrogram(settings, *self._facts["source"]["shape"])
        self._vocabulary = Vocabulary(files)
        self._first_control = int(settings["first_control"])
        # A code's first name is its usual one.
        names = {f"<|{code}|>": name for name, code in reversed(self._own["language_codes"].items())}
        self._languages = {token: names.get(code, code) for code, token in self._own.get("lang_to_id", {}).items()}

    @staticmethod
    def compile_parts(eager: Eager, options: Options) -> Parts:
        model, tokenizer, extractor = eager
        if whisper_facts(model) is None or not hasattr(extractor, "mel_filters"):
            raise FusewrightError(
                f"speech to text takes Whisper and models with a CTC head, and {type(model).__name__} is neither"
            )
        files = tokenizer_files(tokenizer)
        generator = compile_generator(model, model.config.max_target_positions, options)
        # From the end token on, all are controls or timestamps.
        return Parts(generator, files, spectrogram_settings(extractor) | {"first_control": tokenizer.eos_token_id})

    def compare(self, eager: Eager) -> Iterator[tuple[Tensor, Tensor]]:
        sound = trial_sound(self._spectrogram.rate)[: eager.extractor.n_samples]
        features = torch.from_numpy(self._spectrogram(sound))
        (expected,) = eager.extractor(sound, sampling_rate=self._spectrogram.rate, return_tensors="pt").input_features
        if features.shape != expected.shape or not features.allclose(expected, atol=_FEATURES_TOLERANCE):
            raise CompileError(f"{type(eager.extractor).__name__} does not give the spectrogram that Whisper's does")
        text = self._vocabulary.tokenizer.encode(_TRIAL_TEXT).ids[: self._generator.max_length]
        yield paired_logits(self._generator, eager.model, text, features)

    def transcribe(self, request: TranscriptionRequest) -> Stream:
        arguments = self._arguments(request)
        samples = decode_audio(request.audio, self._spectrogram.rate)
        features = torch.from_numpy(self._spectrogram(samples)[None])
        call = prepare(self._facts, features, None, arguments)
        writer = functools.partial(self._write, call, len(samples) / self._spectrogram.rate)
        return Stream(engine_in(self._generator), [writer], len(arguments.get("prompt_ids", ())))

    def close(self) -> None:
        """It has no thread of its own."""

    def _arguments(self, request: TranscriptionRequest) -> dict[str, Any]:
        """Those of `generate`."""
        arguments: dict[str, Any] = {
            "temperature": request.temperature if request.temperature >= LEAST_TEMPERATURE else 0,
            "seed": secrets.randbits(64),
            "max_length": self._generator.max_length,
        }
        if self._own.get("is_multilingual", bool(self._languages)):
            arguments["task"] = "translate" if request.translate else "transcribe"
            arguments["language"] = self._language(request.language)
        elif request.language and request.language.lower() not in _ENGLISH:
            raise RequestError("this model knows only English", "language")
        if request.timestamps:
            # Nothing fails these thresholds, but they have the figures of each segment found.
            thresholds = {"logprob_threshold": -math.inf, "no_speech_threshold": 1.0}
            arguments |= {name: self._own.get(name, value) for name, value in thresholds.items()}
            arguments["return_timestamps"] = True
        if request.prompt and request.prompt.strip():
            arguments["prompt_ids"] = self._prompt(request.prompt)
        return arguments

    def _language(self, language: str | None) -> str | None:
        try:
            options_from(self._facts, None, {"language": language or None}, is_long=False)
        except ArgumentError:
            message = (
                "language must be the code or the English name of one that the model knows, as 'fr' and 'french' are"
            )
            raise RequestError(message, "language") from None
        return language or None

    def _prompt(self, text: str) -> list[int]:
        """As in OpenAI's service, only its last tokens count: those that fill half of the decoder."""
        checked_text(text, "prompt")
        marker = self._own.get("prev_sot_token_id") or self._vocabulary.tokenizer.token_to_id("<|startofprev|>")
        if marker is None:
            raise RequestError("this model takes no prompt", "prompt")
        tokenizer = self._vocabulary.tokenizer
        # Every control and timestamp opens with this, so one that is cut there stays text.
        parts = (" " + text.strip()[-_LONGEST_PROMPT:]).replace("<|", "<|\0").split("\0")
        tokens = [token for each in parts for token in tokenizer.encode(each, add_special_tokens=False).ids]
        return [marker, *tokens[1 - self._generator.max_length // 2 :]]

    def _write(self, call: Call, duration: float, tell: Listener) -> Search[Finished]:
        prompt_tokens = 0
        completion_tokens = 0
        language = _ENGLISH[-1]
        detokeniser = Detokeniser(self._vocabulary)

        def take(heard: Heard) -> None:
            nonlocal prompt_tokens, completion_tokens, language
            window = heard.window
            prompt_tokens += window.offset
            completion_tokens += len(window.text)
            language = next((self._languages[each] for each in window.controls if each in self._languages), language)
            for each in heard.segments:
                tokens = each["tokens"].tolist()
                text = "".join(detokeniser.add(token) for token in tokens if token < self._first_control)
                text += detokeniser.finish()
                start = max(round(float(each["start"]), 2), 0.0)
                # What starts after the end was heard in the padding.
                if text and start < duration:
                    segment = Segment(
                        start=start,
                        end=min(max(round(float(each["end"]), 2), start), duration),
                        text=text,
                        tokens=tokens,
                        seek=heard.frame,
                        temperature=window.temperature,
                        avg_logprob=window.mean_log_probability,
                        compression_ratio=compression_ratio(text),
                        no_speech_prob=window.no_speech_probability,
                    )
                    tell(segment)

        yield from call.search(None, take)
        return Finished(prompt_tokens, completion_tokens, language, duration)
