"""Speech to text, with Whisper or with a model that has a CTC head."""

import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fusewright.generation.generator import Generator
from fusewright.generation.search.domains import Number
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.speech.ctc import Ctc
from fusewright.hub.speech.recogniser import Eager
from fusewright.hub.speech.whisper import Whisper
from fusewright.hub.tasks.task import Options, Parts, Task
from fusewright.hub.text.checks import check_value
from fusewright.hub.text.requests import TranscriptionRequest
from fusewright.hub.text.stream import Stream
from fusewright.hub.tokenizer import processor_files
from fusewright.serving.program import Program

# Decoding the longest audio takes about 400 MB, however small its file is.
_DECODED_AT_ONCE = 4


class Speech(Task[Any]):
    kind = "speech-to-text"
    compiled_class = object  # either kind

    def __init__(self, compiled: Generator | Program) -> None:
        super().__init__(compiled)
        self._decoding = threading.BoundedSemaphore(_DECODED_AT_ONCE)
        is_whisper = isinstance(compiled, Generator)
        self._recogniser = (
            Whisper(self.compiled, self.files, self.settings) if is_whisper else Ctc(self.compiled, self.settings)
        )

    @classmethod
    def load_eager(cls, source: Pretrained) -> Eager:
        # Or wav2vec 2.0 would want a weight for masking, which only training uses and its checkpoints lack.
        source.config.update({"mask_time_prob": 0.0, "mask_feature_prob": 0.0})
        model = source.model("AutoModelForSpeechSeq2Seq" if source.config.is_encoder_decoder else "AutoModelForCTC")
        return Eager(model, source.tokenizer(), source.feature_extractor())

    @classmethod
    def compile_parts(cls, eager: Eager, options: Options) -> Parts:
        parts = (Whisper if eager.model.config.is_encoder_decoder else Ctc).compile_parts(eager, options)
        # The task needs only its settings, but whoever calls a built library must make its features.
        return parts._replace(files={**parts.files, **processor_files(eager.extractor)})

    def compare(self, eager: Eager) -> Iterator[tuple[Tensor, Tensor]]:
        return self._recogniser.compare(eager)

    def transcribe(self, request: TranscriptionRequest) -> Stream:
        """Decodes the audio, and raises what is wrong with the request. The stream's events are its segments."""
        check_value("temperature", request.temperature, Number(0, 1))
        with self._decoding:
            return self._recogniser.transcribe(request)

    def close(self) -> None:
        self._recogniser.close()
