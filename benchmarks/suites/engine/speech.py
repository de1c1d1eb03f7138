"""Whisper beside CTranslate2, on one window of real speech. Its features are extracted ahead."""

import functools
import itertools

import torch

from benchmarks import ctranslate2_peer, real_data
from benchmarks.suites.engine import texts
from fusewright.generation import Generator

CONTENDERS = texts.CONTENDERS
ROUNDS = {"whisper-tiny": 7, "whisper-small": 3}
CASES = {f"{name}-{precision}": (name, precision) for name, precision in itertools.product(ROUNDS, texts.PRECISIONS)}
START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
MAX_LENGTH = 448
SECONDS_PER_CASE = 6


def _transcribe(model, features):
    return model.generate(features, language="en", task="transcribe").tolist()


def _decode(repository, rows):
    return [each.strip() for each in real_data.tokenizer(repository).batch_decode(rows, skip_special_tokens=True)]


@functools.lru_cache(1)
def _prepared(repository):
    """The model, the features of the speech, and the transcript that transformers gives."""
    from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq

    model = AutoModelForSpeechSeq2Seq.from_pretrained(repository, dtype=torch.float32)
    extract = AutoFeatureExtractor.from_pretrained(repository)
    features = extract(real_data.speech(), sampling_rate=real_data.SAMPLE_RATE, return_tensors="pt").input_features
    return model, features, _decode(repository, _transcribe(model, features))


def run(settings, report):
    entrants = settings.entrants(CONTENDERS)
    speedups = {}
    with ctranslate2_peer.Servers() as servers:
        for case in settings.cases(CASES) if texts.OURS in entrants else ():
            name, precision = CASES[case]
            repository = f"openai/{name}"
            model, features, expected = _prepared(repository)
            generator = Generator.compile(model, MAX_LENGTH, quantize=texts.PRECISIONS[precision])
            ours = functools.partial(_transcribe, generator, features)
            peers = servers.transcriptions(repository, precision, features, START) if texts.PEER in entrants else {}
            decode = functools.partial(_decode, repository)
            timing = settings.with_rounds(ROUNDS[name]), SECONDS_PER_CASE
            speedups[case], cells = texts.compare(ours, peers, expected, decode, precision, *timing)
            report.row("Transcribing 25 seconds of speech", case, cells)
    _prepared.cache_clear()
    report.compare("Speech recognition, float32 and int8", "CTranslate2", speedups)
    report.worst_target("Whisper against CTranslate2", speedups, at_least=1.5)
