"""What can be asked of a task that writes text. The fields are named as in OpenAI's protocol, and mean the same.

A task checks the values, and raises a `RequestError` whose `param` is the protocol's name for the wrong one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = Mapping[str, Any]


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen, and where an answer ends. None leaves a field to the model's generation config."""

    max_tokens: int | None = None  # None goes on until the context is full
    temperature: float | None = None  # 0 takes the likeliest token
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    logprobs: int | None = None  # how many alternatives each token lists; None gives no log-probabilities at all


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: Json | None = None  # a JSON schema
    strict: bool = False


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Message:
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None  # the parts of a list, joined
    name: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None


@dataclass(frozen=True)
class NamedTool:
    """The `tool_choice` that demands a call of this function."""

    name: str


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    sampling: Sampling = field(default_factory=Sampling)
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    schema: Json | None = None  # of the answer; `{"type": "object"}` is the protocol's `json_object`


@dataclass(frozen=True)
class CompletionRequest:
    """Texts to go on from, or for an encoder-decoder to read. Choice `i * n + j` is sample `j` of prompt `i`."""

    prompts: Sequence[str | Sequence[int]]
    sampling: Sampling = field(default_factory=Sampling)
    echo: bool = False  # each choice starts with its prompt, which has log-probabilities too
    schema: Json | None = None


@dataclass(frozen=True)
class TranscriptionRequest:
    audio: bytes  # a whole file
    language: str | None = None  # None detects it
    prompt: str | None = None
    temperature: float = 0.0
    timestamps: bool = False  # whether the segments must follow the speech; otherwise one may span a whole window
    translate: bool = False  # into English
