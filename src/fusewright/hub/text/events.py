"""What a task that writes text tells its listener. The last event is always one `Finished`, or one `Failed`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fusewright.hub.text.requests import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


class Logprob(NamedTuple):
    """A token, and how likely the model itself found it: before any penalty, temperature or grammar."""

    token: str
    bytes: bytes  # exact, where `token` cannot show a part of a character
    logprob: float | None  # finite; None only for the first token of an echoed prompt
    top: Sequence["Logprob"] = ()  # the likeliest tokens at this place, in falling order


class ToolCallDelta(NamedTuple):
    """More of call number `call`. Its first delta alone has the `id` and the `name`."""

    call: int
    arguments: str
    id: str | None = None
    name: str | None = None


class Delta(NamedTuple):
    """More of one choice, in whole characters. Its last delta alone has a `finish_reason`, and may have more too."""

    choice: int
    text: str = ""
    logprobs: Sequence[Logprob] = ()
    tool_calls: Sequence[ToolCallDelta] = ()
    finish_reason: FinishReason | None = None


class Segment(NamedTuple):
    """A stretch of speech. The texts of all segments, joined and stripped, are the transcript."""

    start: float  # in seconds
    end: float
    text: str
    tokens: Sequence[int]
    seek: int  # where its window starts, in hundredths of a second
    temperature: float
    avg_logprob: float | None  # this and `no_speech_prob` are found only for a request with timestamps
    compression_ratio: float
    no_speech_prob: float | None  # None from a model that has no token for that


class Finished(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    language: str | None = None  # of audio: its name in English, in lower case
    duration: float | None = None  # of audio, in seconds


class Failed(NamedTuple):
    error: Exception


Event = Delta | Segment | Finished | Failed


@dataclass
class Choice:
    """One whole answer."""

    text: str = ""
    logprobs: list[Logprob] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: FinishReason | None = None


def choices_of(events: Iterable[Event]) -> list[Choice]:
    """Puts the deltas among some events together, in the order of their choices."""
    by_choice: dict[int, list[Delta]] = {}
    for event in events:
        if isinstance(event, Delta):
            by_choice.setdefault(event.choice, []).append(event)
    return [_joined(deltas) for _, deltas in sorted(by_choice.items())]


def _joined(deltas: Sequence[Delta]) -> Choice:
    by_call: dict[int, list[ToolCallDelta]] = {}
    for delta in deltas:
        for part in delta.tool_calls:
            by_call.setdefault(part.call, []).append(part)
    calls = [
        ToolCall(parts[0].id or "", parts[0].name or "", "".join(each.arguments for each in parts))
        for parts in by_call.values()
    ]
    text = "".join(each.text for each in deltas)
    logprobs = [each for delta in deltas for each in delta.logprobs]
    return Choice(text, logprobs, calls, deltas[-1].finish_reason)
