"""`/v1/chat/completions`."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import Response

from fusewright.hub.errors import RequestError
from fusewright.hub.text import requests
from fusewright.hub.text.events import Choice, Delta, Logprob, ToolCallDelta
from fusewright.hub.text.requests import Json
from fusewright.server.bodies import Fields, Objects, Some, SomeObjects, invalid
from fusewright.server.generating import Answer, Count, GenerationBody
from fusewright.server.served import Call


class TextPart(Fields):
    type: Literal["text", "refusal"]
    text: str | None = None
    refusal: str | None = None


class CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = None  # OpenAI's client adds it to an answer, which is then sent back


class ToolCall(Fields):
    type: Literal["function"]
    id: str
    function: CalledFunction
    index: int | None = None  # left over from a stream


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Objects[TextPart] | None = None
    name: str | None = None
    tool_calls: Objects[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    refusal: str | None = None
    # An answer has these, and is often sent back as it is. They say nothing that its content does not.
    annotations: list[Any] | None = None
    parsed: Any = None

    def for_task(self, param: str) -> requests.Message:
        content = self._text(param)
        if self.role != "assistant" and (self.tool_calls or self.refusal is not None):
            raise invalid(f"{param}.{'tool_calls' if self.tool_calls else 'refusal'}", "only the assistant has it")
        if content is None and not self.tool_calls:
            raise invalid(f"{param}.content", "it is required of a message that calls no tool")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise invalid(f"{param}.tool_call_id", "it must be given if, and only if, the role is 'tool'")
        calls = [requests.ToolCall(each.id, each.function.name, each.function.arguments) for each in self.tool_calls]
        return requests.Message(self.role, content, self.name, calls, self.tool_call_id)

    def _text(self, param: str) -> str | None:
        if not isinstance(self.content, list):
            return self.refusal if self.content is None else self.content
        texts = []
        for index, part in enumerate(self.content):
            if (text := part.text if part.type == "text" else part.refusal) is None:
                raise invalid(f"{param}.content[{index}].{part.type}", "it is required")
            texts.append(text)
        return "".join(texts)


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: SomeObjects[Tool]


class ToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ChatBody(GenerationBody):
    messages: SomeObjects[Message]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    tools: Objects[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    # These say who is asking, and change no answer.
    metadata: Annotated[dict[str, str], Field(max_length=16)] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    # These may ask only for what happens anyway.
    modalities: Some[Literal["text"]] | None = None
    prompt_cache_retention: Literal["in_memory"] = "in_memory"
    service_tier: Literal["auto", "default"] | None = None
    store: Literal[False] = False
    verbosity: Literal["medium"] = "medium"

    def for_task(self) -> requests.ChatRequest:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it is allowed only when 'logprobs' is true")
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise invalid("max_tokens", "it differs from 'max_completion_tokens'; give only one of them")
        alternatives = (self.top_logprobs or 0) if self.logprobs else None
        functions, choice = self._offered()
        return requests.ChatRequest(
            messages=[each.for_task(f"messages[{index}]") for index, each in enumerate(self.messages)],
            sampling=self.sampling(self.max_completion_tokens or self.max_tokens, alternatives),
            tools=[requests.Tool(each.name, each.description, each.parameters, each.strict) for each in functions],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            schema=self.answer_schema(),
        )

    def _offered(self) -> tuple[list[Function], Literal["auto", "none", "required"] | requests.NamedTool]:
        """The functions that the model may call, and how it is to choose."""
        functions = [each.function for each in self.tools]
        match self.tool_choice:
            case ToolChoice(type="function", function=Function(name=name), allowed_tools=None):
                return functions, requests.NamedTool(name)
            case ToolChoice(type="allowed_tools", function=None, allowed_tools=AllowedTools() as allowed):
                names = {each.function.name for each in allowed.tools}
                if not names <= {each.name for each in functions}:
                    raise invalid("tool_choice.allowed_tools", "it names a function that is not in 'tools'")
                return [each for each in functions if each.name in names], allowed.mode
            case ToolChoice(type=kind):
                raise invalid(f"tool_choice.{kind}", "it must be given, and be the only field beside 'type'")
            case mode:
                return functions, mode


class ChatAnswer(Answer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: str) -> None:
        super().__init__(body, model)
        self._has_logprobs = body.logprobs
        self._opening = {"role": "assistant", "content": None if body.tools else ""}
        self._opened = 0  # how many choices have had it
        if body.service_tier is not None:
            self.frame["service_tier"] = "default"
        if body.metadata is not None and not body.stream:
            self.frame["metadata"] = body.metadata

    def whole_choice(self, index: int, choice: Choice) -> Json:
        message: dict[str, Any] = {"role": "assistant", "content": choice.text, "refusal": None}
        if choice.tool_calls:
            message["content"] = choice.text or None
            message["tool_calls"] = [_call(each.id, each.name, each.arguments) for each in choice.tool_calls]
        logprobs = self._logprobs(choice.logprobs)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish_reason}

    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        # OpenAI's client needs choices to open in their order, whichever has text first.
        while self._opened <= delta.choice:
            yield _change(self._opened, self._opening)
            self._opened += 1
        if delta.text or delta.logprobs:
            yield _change(delta.choice, {"content": delta.text or None}, self._logprobs(delta.logprobs))
        for part in delta.tool_calls:
            yield _change(delta.choice, {"tool_calls": [_call_delta(part)]})
        if delta.finish_reason is not None:
            yield _change(delta.choice, {}, finish_reason=delta.finish_reason)

    def _logprobs(self, tokens: Sequence[Logprob]) -> Json | None:
        if not self._has_logprobs:
            return None
        content = [{**_logprob(each), "top_logprobs": list(map(_logprob, each.top))} for each in tokens]
        return {"content": content, "refusal": None}


def _change(index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}


def _logprob(token: Logprob) -> Json:
    return {"token": token.token, "logprob": token.logprob, "bytes": list(token.bytes)}


def _call(identity: str, name: str | None, arguments: str) -> Json:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_delta(part: ToolCallDelta) -> Json:
    if part.id is None:
        return {"index": part.call, "function": {"arguments": part.arguments}}
    return {"index": part.call, **_call(part.id, part.name, part.arguments)}


async def chat(call: Call) -> Response:
    body = await call.json(ChatBody)
    try:
        return await ChatAnswer(body, call.model).respond(lambda: call.task.chat(body.for_task()), call.exchange)
    except RequestError as error:
        if error.param == "max_tokens" and body.max_tokens is None:
            error.param = "max_completion_tokens"  # the task knows the two as one
        raise
