"""The forms of a transcript, from a task that says what it is told to. One test runs a tiny Whisper."""

import io
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from hub import text_models
from server.harness import MODEL, running, wait_until

from fusewright.hub import tasks
from fusewright.hub.text.events import Finished, Segment
from fusewright.hub.text.requests import TranscriptionRequest

PATH = "/v1/audio/transcriptions"
FILE = ("speech.wav", b"\r\n--sound\xff" * 200_000)  # over the size at which a form's file goes to disk
SEGMENTS = [
    Segment(start, end, text, [1, 2], 0, 0.0, -0.5, 1.2, 0.1)
    for start, end, text in [(0.0, 1.5, " One <b>\n\ntwo. "), (2.0, 3.0, " "), (3599.9996, 3661.25, " Three. ")]
]
TEXT = "One <b>\n\ntwo.   Three."


class Scripted:
    kind = "speech-to-text"

    def transcribe(self, request):
        self.request = request
        return self

    def start(self, listener):
        for event in [*SEGMENTS, Finished(4, 6, "english", 3661.25)]:
            listener(event)

    def cancel(self):
        pass


@pytest.fixture(scope="module")
def task():
    return Scripted()


@pytest.fixture(scope="module")
def site(task):
    with running(task) as site:
        yield site


def transcript(site, **fields):
    return site.client.audio.transcriptions.create(**{"model": MODEL, "file": FILE, **fields})


def test_the_fields_reach_the_task(site, task):
    answer = transcript(site, language="de", prompt="Köln", temperature=0.5, chunking_strategy="auto")
    assert task.request == TranscriptionRequest(FILE[1], "de", "Köln", 0.5)
    assert (answer.text, answer.usage.seconds) == (TEXT, 3662)


def test_each_format(site, task):
    assert transcript(site, response_format="text") == TEXT + "\n"
    assert transcript(site, response_format="srt") == (
        "1\n00:00:00,000 --> 00:00:01,500\nOne <b> two.\n\n2\n01:00:00,000 --> 01:01:01,250\nThree.\n\n"
    )
    assert transcript(site, response_format="vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nOne &lt;b&gt; two.\n\n01:00:00.000 --> 01:01:01.250\nThree.\n\n"
    )
    verbose = transcript(site, response_format="verbose_json", timestamp_granularities=["segment"])
    assert task.request.timestamps
    assert (verbose.text, verbose.language, verbose.duration) == (TEXT, "english", 3661.25)
    assert [(each.id, each.end) for each in verbose.segments] == [(0, 1.5), (1, 3.0), (2, 3661.25)]


def test_the_deltas_of_a_stream_join_to_its_text(site):
    *deltas, done = transcript(site, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == TEXT
    assert done.usage.total_tokens == 10


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("timestamp_granularities[0]", {"timestamp_granularities": ["word"], "response_format": "verbose_json"}),
        ("timestamp_granularities", {"timestamp_granularities": ["segment"]}),
        ("response_format", {"response_format": "diarized_json"}),
        ("include", {"include": ["logprobs"]}),
        ("keywords", {"keywords": ["a", "b"]}),
        ("chunking_strategy[type]", {"chunking_strategy": {"type": "server_vad"}}),
        ("temperature", {"temperature": float("nan")}),
        ("stream", {"stream": True, "response_format": "srt"}),
    ],
)
def test_what_cannot_be_honoured_is_named(site, param, fields):
    with pytest.raises(openai.BadRequestError) as raised:
        transcript(site, **fields)
    assert raised.value.param == param


def test_a_recording_waits_undecoded_for_its_turn():
    task = Scripted()
    listeners = []
    task.start = listeners.append
    with running(task, recordings=1) as site, ThreadPoolExecutor() as pool:
        answers = [pool.submit(transcript, site, file=("a.wav", b"a")) for _ in range(2)]
        site.wait_for_places(2)
        wait_until(lambda: listeners)
        assert site.call("/health").status == 200 and len(listeners) == 1
        listeners[0](Finished(0, 0))
        wait_until(lambda: listeners[1:])[0](Finished(0, 0))
        assert [each.result().text for each in answers] == ["", ""]


def test_a_path_is_not_opened_and_a_broken_form_is_refused(site):
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    named = f'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n{__file__}\r\n--x--\r\n'
    for reply in (site.call(PATH, {"file": __file__}), site.call(PATH, named, form), site.call(PATH, "--x--", form)):
        assert (reply.status, reply.error["param"]) == (400, "file")
    for body, headers in [("nonsense", form), (named, {"Content-Type": "multipart/form-data"})]:
        reply = site.call(PATH, body, headers)
        assert reply.status == 400 and reply.error["message"]


def test_whisper_takes_sound_and_refuses_what_is_none(tmp_path):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((2, 2, 44100, 0, "NONE", ""))
        file.writeframes((np.sin(np.arange(4 * 44100) / 40) * 3000).astype("<i2").tobytes())
    task = tasks.load(text_models.whisper(tmp_path))
    events = task.transcribe(TranscriptionRequest(sound.getvalue(), "en", timestamps=True))
    expected = [each.text for each in events if isinstance(each, Segment)]
    with running(task) as site:
        answer = transcript(site, file=("a.wav", sound.getvalue()), language="en", response_format="verbose_json")
        assert ([each.text for each in answer.segments], answer.duration) == (expected, pytest.approx(2, abs=0.01))
        with pytest.raises(openai.BadRequestError) as raised:
            transcript(site)
        assert raised.value.param == "file"
