"""`/v1/audio/transcriptions`."""

import asyncio
import html
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response

from fusewright.hub.text.events import Event, Finished, Segment
from fusewright.hub.text.requests import Json, TranscriptionRequest
from fusewright.server import wire
from fusewright.server.bodies import Body, invalid
from fusewright.server.feed import Feed
from fusewright.server.served import Call

_MOST_FIELDS = 32
_TIMED_FORMATS = ("verbose_json", "srt", "vtt")


class TranscriptionBody(Body):
    model_config = ConfigDict(strict=False)  # a form has only strings

    file: bytes
    language: str | None = None
    prompt: str | None = None
    temperature: Annotated[float, Field(ge=0, le=1)] = 0.0
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment"]] = Field(default_factory=list)
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False

    def for_task(self) -> TranscriptionRequest:
        if self.timestamp_granularities and self.response_format != "verbose_json":
            raise invalid("timestamp_granularities", "it is allowed only when 'response_format' is 'verbose_json'")
        is_timed = self.response_format in _TIMED_FORMATS
        if self.stream and is_timed:
            raise invalid("stream", "it is allowed only when 'response_format' is 'json' or 'text'")
        return TranscriptionRequest(self.file, self.language or None, self.prompt or None, self.temperature, is_timed)


async def _fields(request: Request) -> dict[str, Any]:
    """The fields of a form, in which OpenAI's clients write an item of a list as `name[]`."""
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        raise invalid("file", "it must be uploaded as multipart/form-data")
    fields: dict[str, Any] = {}
    lists: dict[str, list[Any]] = {}
    async with request.form(max_files=1, max_fields=_MOST_FIELDS) as form:
        for name, value in form.multi_items():
            if isinstance(value, UploadFile) != (name == "file"):
                raise invalid("file", "it must be the only upload, and the audio itself; no path or URL is opened")
            if name.endswith("[]"):
                lists.setdefault(name.removesuffix("[]"), []).append(value)
            else:
                fields[name] = await value.read() if isinstance(value, UploadFile) else value
    return fields | lists


class _Transcript:
    """Tells segments as they come, in such a way that the deltas join to the final text."""

    def __init__(self) -> None:
        self._told: list[str] = []
        self._space = ""  # held back, since the text may end here

    def events(self, events: list[Event]) -> bytes:
        text = self._space + "".join(each.text for each in events if isinstance(each, Segment))
        text = text if self._told else text.lstrip()
        delta = text.rstrip()
        self._space = text[len(delta) :]
        told = []
        if delta:
            self._told.append(delta)
            told.append(wire.event({"type": "transcript.text.delta", "delta": delta}))
        if isinstance(finished := events[-1], Finished):
            usage = {
                "type": "tokens",
                "input_tokens": finished.prompt_tokens,
                "output_tokens": finished.completion_tokens,
                "total_tokens": finished.prompt_tokens + finished.completion_tokens,
            }
            told.append(wire.event({"type": "transcript.text.done", "text": "".join(self._told), "usage": usage}))
            told.append(wire.LAST_EVENT)
        return b"".join(told)


def _timestamp(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"


def _cues(segments: Sequence[Segment], point: str) -> list[tuple[str, str]]:
    """The times and the text of each subtitle. A text is one line, since an empty one would end its cue."""
    return [
        (f"{_timestamp(each.start, point)} --> {_timestamp(each.end, point)}", " ".join(each.text.split()))
        for each in segments
        if each.text.strip()
    ]


def _srt(segments: Sequence[Segment]) -> str:
    return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in enumerate(_cues(segments, ","), 1))


def _vtt(segments: Sequence[Segment]) -> str:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(segments, "."))
    return "WEBVTT\n\n" + "".join(cues)


def _whole(response_format: str, segments: Sequence[Segment], finished: Finished) -> Response:
    text = "".join(each.text for each in segments).strip()
    content: Json = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(finished.duration or 0)}}
    match response_format:
        case "text":
            return wire.text_response(text + "\n")
        case "srt":
            return wire.text_response(_srt(segments))
        case "vtt":
            return wire.text_response(_vtt(segments))
        case "verbose_json":
            content = {
                "task": "transcribe",
                "language": finished.language,
                "duration": finished.duration,
                "segments": [{"id": number, **each._asdict()} for number, each in enumerate(segments)],
                **content,
            }
    return wire.json_response(content)


async def transcribe(call: Call) -> Response:
    body = call.checked(TranscriptionBody.from_fields(await _fields(call.request)))
    request = body.for_task()
    recordings = call.request.app.state.recordings
    await recordings.acquire()
    call.exchange.at_end(recordings.release)
    feed = Feed(await asyncio.to_thread(call.task.transcribe, request), call.exchange)
    if body.stream:
        return feed.response(_Transcript().events)
    events, finished = await feed.whole()
    return _whole(body.response_format, [each for each in events if isinstance(each, Segment)], finished)
