"""Decoding audio, and transcripts against those of transformers."""

import struct

import numpy as np
import pytest
import torch
import transformers
from text_models import audio_file, speller, whisper

from fusewright.hub.errors import RequestError, TooLargeError
from fusewright.hub.speech import audio, ctc
from fusewright.hub.speech.audio import decode_audio
from fusewright.hub.speech.features import Spectrogram, spectrogram_settings
from fusewright.hub.tasks import load
from fusewright.hub.text.requests import TranscriptionRequest

RATE = 16_000


def noise(seconds):
    loudness = np.repeat(np.random.default_rng(1).uniform(0, 0.3, int(seconds * 10) + 1), RATE // 10)
    return (np.random.default_rng(0).normal(size=len(loudness)) * loudness)[: int(seconds * RATE)].astype(np.float32)


def transcribed(task, samples, **fields):
    *segments, finished = task.transcribe(TranscriptionRequest(audio_file(samples), **fields))
    return "".join(each.text for each in segments), segments, finished


@pytest.mark.parametrize(
    ("container", "codec", "rate", "channels"),
    [
        ("wav", "pcm_s16le", 44_100, 2),
        ("wav", "pcm_u8", 7_999, 1),
        ("wav", "pcm_s24le", 192_000, 6),
        ("flac", "flac", 96_000, 2),
        ("mp3", "libmp3lame", 22_050, 2),
        ("ogg", "libopus", 48_000, 2),
        ("ogg", "flac", 11_025, 1),
        ("mp4", "aac", 44_100, 2),
        ("webm", "libopus", 48_000, 1),
    ],
)
def test_any_format_gives_the_mean_of_its_channels(container, codec, rate, channels):
    tones = np.zeros((channels, rate))
    tones[-1] = 0.6 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    samples = decode_audio(audio_file(tones, rate, container, codec), RATE)
    assert len(samples) == pytest.approx(RATE, rel=0.06)
    spectrum = np.abs(np.fft.rfft(samples[RATE // 4 :][: RATE // 2])) / (RATE // 4)
    assert 2 * spectrum.argmax() == 440
    assert spectrum.max() == pytest.approx(0.6 / channels, rel=0.06)


def test_a_rate_may_change_within_a_file():
    parts = [audio_file(noise(1), rate, "adts", "aac") for rate in (16_000, 8_000)]
    assert len(decode_audio(b"".join(parts), RATE)) == pytest.approx(3 * RATE, rel=0.15)


def test_a_tag_need_not_be_utf_8():
    content = audio_file(noise(0.1))
    assert b"Lavf" in content
    assert len(decode_audio(content.replace(b"Lavf", b"\xe9\xff\xe9\xff"), RATE)) == RATE // 10


@pytest.mark.parametrize("content", [b"", b"not audio" * 99, b"RIFF\0\0\0\0WAVE", audio_file([0, np.nan, 0])])
def test_what_is_not_sound_is_refused(content):
    with pytest.raises(RequestError) as refusal:
        decode_audio(content, RATE)
    assert refusal.value.param == "file"


def test_a_path_is_not_taken_for_a_file():
    with pytest.raises(RequestError, match="bytes of a file, not str"):
        decode_audio("talk.mp3", 16_000)


def test_a_playlist_opens_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.wav").write_bytes(audio_file(noise(0.1)))
    with pytest.raises(RequestError, match="not audio"):
        decode_audio(b"ffconcat version 1.0\nfile own.wav\n", RATE)


def test_a_damaged_file_is_decoded_or_refused():
    draw = np.random.default_rng(0)
    for container, codec in [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "libmp3lame"), ("ogg", "libopus")]:
        whole = np.frombuffer(audio_file(noise(0.3), RATE, container, codec), np.uint8)
        for _ in range(50):
            content = whole[: draw.integers(100, 2 * len(whole))].copy()
            content[draw.integers(0, draw.choice([80, len(content)]), 2)] = draw.integers(0, 256, 2)
            try:
                assert np.isfinite(decode_audio(content.tobytes(), RATE)).all()
            except RequestError as error:
                assert error.param == "file"


@pytest.mark.parametrize("skipped", ["_frames", "_check_packets"])
def test_long_audio_is_refused_before_it_is_decoded(monkeypatch, skipped):
    """Either test is enough. At one sample a second, the file is small."""
    monkeypatch.setattr(audio, skipped, lambda *_: ())
    header = struct.pack("<4sI4s4sIHHIIHH4sI", b"RIFF", 0, b"WAVE", b"fmt ", 16, 1, 1, 1, 2, 2, 16, b"data", 2**32 - 1)
    with pytest.raises(TooLargeError, match="30 minutes"):
        decode_audio(header + bytes(10**6), RATE)


@pytest.mark.parametrize("seconds", [0.001, 7.3, 30, 41.237])
def test_the_spectrogram_is_that_of_transformers(seconds):
    extractor = transformers.WhisperFeatureExtractor()
    samples = noise(seconds)
    options = {"truncation": False, "padding": "longest"} if seconds > 30 else {}
    (expected,) = extractor(samples, sampling_rate=RATE, **options).input_features
    np.testing.assert_allclose(Spectrogram(spectrogram_settings(extractor), 80, 3000)(samples), expected, atol=1e-4)


@pytest.fixture(scope="module")
def listeners(tmp_path_factory):
    folder = whisper(tmp_path_factory.mktemp("whisper"))
    load(folder).save(folder / "whisper.fw")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    return load(folder / "whisper.fw"), model, transformers.WhisperProcessor.from_pretrained(folder)


@pytest.mark.parametrize("seconds", [1, 3.5])
@pytest.mark.parametrize("fields", [{}, {"language": "fr", "prompt": "a cat", "timestamps": True, "translate": True}])
def test_whisper_transcribes_as_in_transformers(listeners, seconds, fields):
    task, model, processor = listeners
    samples = noise(seconds)
    features = processor(samples, sampling_rate=RATE, truncation=False, return_tensors="pt").input_features
    arguments = {"task": "transcribe", "return_timestamps": seconds > 1}
    if fields:
        prompt = processor.get_prompt_ids("a cat", return_tensors="pt")
        arguments = {"task": "translate", "return_timestamps": True, "language": "fr", "prompt_ids": prompt}
    (expected,) = model.generate(features, return_segments=True, **arguments)["segments"]
    tokens = [token for each in expected if each["start"] < seconds for token in each["tokens"].tolist()]
    text, segments, finished = transcribed(task, samples, **fields)
    assert text == processor.tokenizer.backend_tokenizer.decode([each for each in tokens if each < 256]) != ""
    assert finished.duration == seconds
    assert finished.language in (["french"] if fields else ["english", "french"])
    assert all(0 <= each.start <= each.end <= seconds for each in segments)
    if fields:
        assert all(each.avg_logprob < 0 <= each.no_speech_prob <= 1 for each in segments)


def test_the_files_are_those_of_the_processor(listeners, tmp_path):
    task, _, processor = listeners
    for name, content in task.files.items():
        (tmp_path / name).write_bytes(content)
    stored = transformers.WhisperProcessor.from_pretrained(tmp_path)
    assert stored.feature_extractor.to_dict() == processor.feature_extractor.to_dict()


def test_a_prompt_stays_text_and_only_its_end_counts(listeners):
    task, _, _ = listeners
    for prompt, count in [("<|fr|>", 8), ("<|0.00|>", 10), ("a" * 10**6, 16)]:
        assert task.transcribe(TranscriptionRequest(audio_file(noise(1)), prompt=prompt)).prompt_tokens == count


@pytest.mark.parametrize(("param", "value"), [("language", "klingon"), ("temperature", 1.5), ("prompt", "\ud800")])
def test_a_bad_field_is_named(listeners, param, value):
    with pytest.raises(RequestError) as refusal:
        listeners[0].transcribe(TranscriptionRequest(audio_file(noise(1)), **{param: value}))
    assert refusal.value.param == param


def test_a_ctc_model_spells_as_in_transformers(tmp_path, monkeypatch):
    load(speller(tmp_path)).save(tmp_path / "speller.fw")
    task = load(tmp_path / "speller.fw")
    model = transformers.Wav2Vec2ForCTC.from_pretrained(tmp_path)
    processor = transformers.Wav2Vec2Processor.from_pretrained(tmp_path)
    for seconds in (0.31, 2.57):
        inputs = processor(noise(seconds), sampling_rate=RATE, return_tensors="pt")
        expected = processor.decode(model(**inputs).logits[0].argmax(1))
        assert transcribed(task, noise(seconds))[0].split() == expected.split() != []
    with pytest.raises(RequestError, match="takes no language"):
        transcribed(task, noise(1), language="fr")

    # Long audio is heard in windows. If a frame's letter depends on that frame alone, they must add up to the whole.
    monkeypatch.setattr(ctc.Ctc, "_logits", lambda _, samples: torch.from_numpy(samples).view(-1, 320)[:, :8])
    samples = noise(75)
    letters = [
        task.settings["letters"][each]
        for each in torch.from_numpy(samples).view(-1, 320)[:, :8].argmax(1).unique_consecutive()
    ]
    text, segments, _ = transcribed(task, samples)
    assert text.split() == "".join(letters).split()
    assert len(segments) > 5 and segments[-1].end > 74
    heard = []
    task.transcribe(TranscriptionRequest(audio_file(samples))).start(heard.append)
    task.close()
    assert heard[:-1] == segments
