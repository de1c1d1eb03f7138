"""What chat and text completions share: the fields for sampling, and the frame around their choices."""

import abc
import asyncio
import re
import secrets
import time
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from fusewright.hub.text.events import Choice, Delta, Event, Finished, choices_of
from fusewright.hub.text.requests import Json, Sampling
from fusewright.hub.text.stream import Stream
from fusewright.server import wire
from fusewright.server.bodies import Body, Fields, Items, invalid
from fusewright.server.feed import Feed
from fusewright.server.gate import Exchange

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, lt=2**31)]


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    content: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False  # an answer follows its schema either way


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def demanded(self) -> Json | None:
        """The schema that an answer must follow."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise invalid("response_format.json_schema", "it must be given if, and only if, the type is 'json_schema'")
        if self.type == "text":
            return None
        if self.json_schema is None or self.json_schema.content is None:
            return {"type": "object"}
        return self.json_schema.content


class GenerationBody(Body):
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    n: Count = 1
    stop: str | Items[str] = Field(default_factory=list)
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    # These three are not OpenAI's, but other servers of open models have them.
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None

    def sampling(self, max_tokens: int | None, logprobs: int | None) -> Sampling:
        if not all(re.fullmatch(r"[0-9]{1,10}", token) for token in self.logit_bias):
            raise invalid("logit_bias", "each key should be the number of a token")
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=self.seed,
            n=self.n,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            logprobs=logprobs,
        )

    def answer_schema(self) -> Json | None:
        return None if self.response_format is None else self.response_format.demanded()


class Answer(abc.ABC):
    """The answer to one request, whole or as a stream. A subclass gives the form of a choice."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, model: str) -> None:
        if body.stream_options is not None and not body.stream:
            raise invalid("stream_options", "it is allowed only when 'stream' is true")
        self._is_streamed = body.stream
        self._streams_usage = body.stream_options is not None and body.stream_options.include_usage
        self.frame: dict[str, Any] = {
            "id": self.id_prefix + secrets.token_hex(12),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        if self._streams_usage:
            self.frame["usage"] = None

    @abc.abstractmethod
    def whole_choice(self, index: int, choice: Choice) -> Json: ...

    @abc.abstractmethod
    def chunk_choices(self, delta: Delta) -> Iterable[Json]:
        """The choice of each chunk that tells this."""

    async def respond(self, prepare: Callable[[], Stream], exchange: Exchange) -> Response:
        """Work that grows with a prompt or an answer gets a thread, lest it hold up every other client."""
        feed = Feed(await asyncio.to_thread(prepare), exchange)
        if self._is_streamed:
            return feed.response(self._chunks)
        return await asyncio.to_thread(self._whole, *await feed.whole())

    def _whole(self, events: list[Event], finished: Finished) -> Response:
        choices = [self.whole_choice(*each) for each in enumerate(choices_of(events))]
        return wire.json_response({**self.frame, "choices": choices, "usage": _usage(finished)})

    def _chunks(self, events: list[Event]) -> bytes:
        choices = (each for delta in _merged(events) for each in self.chunk_choices(delta))
        chunks = [wire.event({**self.frame, "choices": [each]}) for each in choices]
        if isinstance(finished := events[-1], Finished):
            if self._streams_usage:
                chunks.append(wire.event({**self.frame, "choices": [], "usage": _usage(finished)}))
            chunks.append(wire.LAST_EVENT)
        return b"".join(chunks)


def _merged(events: Iterable[Event]) -> list[Delta]:
    """One delta for each choice, since a chunk costs both sides more than its text does."""
    by_choice: dict[int, list[Delta]] = {}
    for event in events:
        if isinstance(event, Delta):
            by_choice.setdefault(event.choice, []).append(event)
    return [
        Delta(
            choice,
            "".join(each.text for each in deltas),
            [each for delta in deltas for each in delta.logprobs],
            [each for delta in deltas for each in delta.tool_calls],
            deltas[-1].finish_reason,
        )
        for choice, deltas in by_choice.items()
    ]


def _usage(finished: Finished) -> Json:
    return {
        "prompt_tokens": finished.prompt_tokens,
        "completion_tokens": finished.completion_tokens,
        "total_tokens": finished.prompt_tokens + finished.completion_tokens,
    }
