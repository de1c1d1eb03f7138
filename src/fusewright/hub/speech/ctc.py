"""Transcribes with a model such as wav2vec 2.0, whose CTC head names a letter or a blank for each frame of sound."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim

from fusewright.generation.reads import Search
from fusewright.hub.errors import RequestError
from fusewright.hub.speech.audio import HIGHEST_RATE, Samples, decode_audio
from fusewright.hub.speech.recogniser import Eager, compression_ratio, trial_sound
from fusewright.hub.tasks.task import Options, Parts
from fusewright.hub.text.events import Finished, Segment
from fusewright.hub.text.requests import TranscriptionRequest
from fusewright.hub.text.stream import Listener, Stream
from fusewright.serving.program import Program, compile
from fusewright.support.errors import FusewrightError

# Attention takes time by the square of the length, so long audio is heard in windows, each with some of its neighbours.
_WINDOW_SECONDS = 30
_MARGIN_SECONDS = 4
_LEAST_SECONDS = 0.125
_PAUSE_SECONDS = 0.4  # between two words, it ends a segment
_LONGEST_SEGMENT_SECONDS = 10


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, samples: Tensor) -> Any:
        return self.model(samples).logits


class _Letter(NamedTuple):
    token: int
    start: int  # its first frame
    stop: int
    logprob: float


class Ctc:
    def __init__(self, program: Program, settings: Mapping[str, Any]) -> None:
        self._program = program
        self._rate = int(settings["rate"])
        self._stride = int(settings["stride"])  # samples to a frame
        self._normalises = bool(settings["normalises"])
        self._letters = [str(each) for each in settings["letters"]]
        if not 0 < self._stride <= self._rate <= HIGHEST_RATE:
            raise ValueError("its rate of samples or of frames is out of range")
        self._worker = _Worker()

    @staticmethod
    def compile_parts(eager: Eager, options: Options) -> Parts:
        model, tokenizer, extractor = eager
        if model.main_input_name != "input_values" or not hasattr(tokenizer, "word_delimiter_token"):
            raise FusewrightError(f"a CTC model must take samples and write letters, unlike {type(model).__name__}")
        rate = extractor.sampling_rate
        letters = tokenizer.convert_ids_to_tokens(list(range(model.config.vocab_size)))
        letters = [each.lower() if tokenizer.do_lower_case else each for each in letters]
        for token in tokenizer.all_special_ids:
            letters[token : token + 1] = [""]
        letters[tokenizer.word_delimiter_token_id] = " "
        settings = {"rate": rate, "stride": model.config.inputs_to_logits_ratio, "normalises": extractor.do_normalize}
        samples = Dim.DYNAMIC(min=int(_LEAST_SECONDS * rate), max=_WINDOW_SECONDS * rate)
        example = torch.from_numpy(trial_sound(rate))[None]
        program = compile(_Logits(model).eval(), (example,), dynamic_shapes=[{1: samples}], **options._asdict())
        return Parts(program, {}, settings | {"letters": letters})

    def compare(self, eager: Eager) -> Iterator[tuple[Tensor, Tensor]]:
        sound = trial_sound(self._rate)[self._rate // 3 :]
        inputs = eager.extractor(sound, sampling_rate=self._rate, return_tensors="pt")
        with torch.no_grad():
            expected = eager.model(inputs.input_values).logits[0]
        yield self._logits(sound), expected

    def transcribe(self, request: TranscriptionRequest) -> Stream:
        for param in ("language", "prompt", "temperature", "translate"):
            if getattr(request, param):
                raise RequestError(f"this model only spells what it hears, so it takes no {param}", param)
        return Stream(self._worker, [functools.partial(self._write, decode_audio(request.audio, self._rate))], 0)

    def close(self) -> None:
        self._worker.close()

    def _logits(self, samples: Samples) -> Tensor:
        if self._normalises:
            samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
        samples = np.pad(samples, (0, max(int(_LEAST_SECONDS * self._rate) - len(samples), 0)))
        logits: Tensor = self._program(torch.from_numpy(samples)[None])[0]
        return logits

    def _write(self, samples: Samples, tell: Listener) -> Search[Finished]:
        margin = _MARGIN_SECONDS * self._rate // self._stride
        window = _WINDOW_SECONDS * self._rate // self._stride
        tokens: list[int] = []
        logprobs: list[float] = []
        for start in itertools.count(0, window - 2 * margin):
            yield ()  # other requests have a turn
            stop = (start + window) * self._stride
            is_last = stop >= len(samples)
            scores = self._logits(samples[start * self._stride : stop]).log_softmax(1)
            likeliest = scores[margin if start else 0 : None if is_last else window - margin].max(1)
            tokens += likeliest.indices.tolist()
            logprobs += likeliest.values.tolist()
            if is_last:
                break
        count = 0
        for letters in self._segments(tokens, logprobs):
            count += len(letters)
            tell(self._segment(letters, len(samples) / self._rate))
        return Finished(0, count, None, len(samples) / self._rate)

    def _segments(self, tokens: list[int], logprobs: list[float]) -> Iterator[list[_Letter]]:
        """Joins the frames that repeat a token, drops the blanks, and cuts the rest between words."""
        per_second = self._rate / self._stride
        segment: list[_Letter] = []
        spaces: list[_Letter] = []
        for token, run in itertools.groupby(range(len(tokens)), tokens.__getitem__):
            frames = list(run)
            letter = _Letter(token, frames[0], frames[-1] + 1, logprobs[frames[0]])
            if self._letters[token] == " ":
                spaces = [letter]
            elif self._letters[token]:
                if spaces and segment:
                    is_pause = letter.start - segment[-1].stop > _PAUSE_SECONDS * per_second
                    if is_pause or letter.start - segment[0].start > _LONGEST_SEGMENT_SECONDS * per_second:
                        yield segment
                        segment = []
                        spaces = [spaces[0]._replace(start=letter.start)]
                    segment += spaces
                segment.append(letter)
                spaces = []
        if segment:
            yield segment

    def _segment(self, letters: list[_Letter], duration: float) -> Segment:
        text = "".join(self._letters[each.token] for each in letters)
        start = min(letters[0].start * self._stride / self._rate, duration)
        end = min(letters[-1].stop * self._stride / self._rate, duration)
        tokens = [each.token for each in letters]
        logprob = sum(each.logprob for each in letters) / len(letters)
        return Segment(start, end, text, tokens, round(start * 100), 0.0, logprob, compression_ratio(text), None)


class _Worker:
    """Runs searches that read nothing on one thread, each up to its next `yield` in turn."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "fusewright")
        self._running: set[object] = set()

    def start(self, search: Search[Any], on_end: Callable[[Any, Exception | None], None]) -> Callable[[], None]:
        is_cancelled = threading.Event()

        def end(result: Any, error: Exception | None) -> None:
            self._running.discard(search)
            on_end(result, error)

        def advance() -> None:
            if is_cancelled.is_set():
                search.close()
                end(None, None)
                return
            try:
                next(search)
                self._executor.submit(advance)
            except StopIteration as stop:
                end(stop.value, None)
            except Exception as error:
                end(None, error)

        self._running.add(search)
        self._executor.submit(advance)
        return is_cancelled.set

    def close(self) -> None:
        """Waits for the searches first, since each turn submits the next."""
        while self._running:
            self._executor.submit(lambda: None).result()
        self._executor.shutdown()
