"""The limits of a request, which are tested before any long work."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from fusewright.generation.search.domains import Domain, Number, integers
from fusewright.hub.errors import RequestError, TooLargeError, checked_text, context_error
from fusewright.hub.text.requests import ChatRequest, Json, Message, NamedTool, Sampling
from fusewright.support.errors import ArgumentError

MOST_CHOICES = 128  # of all prompts of a request
MOST_STOPS = 16
LONGEST_STOP = 256
MOST_ALTERNATIVES = 20
MOST_TOOLS = 128
LONGEST_SCHEMAS = 100_000  # characters of JSON, in `response_format` and in all of `tools`
DEEPEST_JSON = 64
# No prompt that fits has more characters than this for each token of the context, but for one of white space.
_MOST_CHARACTERS_PER_TOKEN = 64

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_BIAS = Number(-100, 100)
_DOMAINS = {
    "max_tokens": integers(0),
    "temperature": Number(0, 2),
    "top_p": Number(0, 1),
    "top_k": integers(0),
    "min_p": Number(0, 1),
    "repetition_penalty": Number(0.01, 100),
    "presence_penalty": Number(-2, 2),
    "frequency_penalty": Number(-2, 2),
    "seed": integers(-(2**63), 2**64 - 1),
    "n": integers(1, MOST_CHOICES),
    "logprobs": integers(0, MOST_ALTERNATIVES),
}


def check_value(param: str, value: Any, domain: Domain) -> None:
    try:
        domain.checked(param, value)
    except ArgumentError as error:
        raise RequestError(str(error), param) from None


def check_sampling(sampling: Sampling, words: int) -> None:
    for name, domain in _DOMAINS.items():
        if (value := getattr(sampling, name)) is not None:
            check_value(name, value, domain)
    check_tokens("logit_bias", list(sampling.logit_bias), words)
    for bias in sampling.logit_bias.values():
        check_value("logit_bias", bias, _BIAS)
    stops = sampling.stop
    if isinstance(stops, str) or len(stops) > MOST_STOPS or not all(0 < len(each) <= LONGEST_STOP for each in stops):
        raise RequestError(f"stop must be up to {MOST_STOPS} strings of 1 to {LONGEST_STOP} characters", "stop")


def check_tokens(param: str, tokens: Sequence[int], words: int) -> None:
    if not all(type(each) is int and 0 <= each < words for each in tokens):
        raise RequestError(f"the tokens in {param} must be from 0 to {words - 1}", param)


def check_characters(param: str, texts: Iterable[str], most_tokens: int) -> None:
    if sum(len(checked_text(each, param)) for each in texts) > most_tokens * _MOST_CHARACTERS_PER_TOKEN:
        raise context_error(f"the model takes at most {most_tokens} tokens, and {param} is far longer", param)


def check_schemas(param: str, schemas: Sequence[Json]) -> None:
    _check_depth(param, list(schemas))
    try:
        text = json.dumps(schemas, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        raise RequestError(f"the schema in {param} is not JSON", param) from None
    if len(text) > LONGEST_SCHEMAS:
        raise TooLargeError(f"{param} may have up to {LONGEST_SCHEMAS:,} characters of JSON schema", param)
    checked_text(text, param)


def _check_depth(param: str, value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST_JSON + 2):
        containers = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [each for container in containers for each in container]
    if level:
        raise RequestError(f"JSON in {param} may be nested up to {DEEPEST_JSON} deep", param)


def check_chat(request: ChatRequest, most_tokens: int) -> None:
    messages = request.messages
    if not messages or not all(isinstance(each, Message) for each in messages):
        raise RequestError("messages must hold at least one message, and each must be a Message", "messages")
    if len(messages) + sum(len(each.tool_calls) for each in messages) > most_tokens:
        raise context_error(f"the model takes at most {most_tokens} tokens, and there are more messages", "messages")
    texts = [text for each in messages for text in (each.content, each.name, each.tool_call_id) if text]
    texts += [text for each in messages for call in each.tool_calls for text in (call.id, call.name, call.arguments)]
    check_characters("messages", texts + [each.description or "" for each in request.tools], most_tokens)
    for message in messages:
        _check_message(message)
    _check_tools(request)


def _check_message(message: Message) -> None:
    if message.role not in _ROLES:
        raise RequestError(f"the role of a message must be one of {', '.join(_ROLES)}", "messages")
    for call in message.tool_calls:
        try:
            arguments = json.loads(call.arguments or "{}")
        except (ValueError, RecursionError):
            raise RequestError("the arguments of a tool call in messages are not JSON", "messages") from None
        _check_depth("messages", arguments)


def _check_tools(request: ChatRequest) -> None:
    names = [each.name for each in request.tools]
    if len(names) > MOST_TOOLS:
        raise RequestError(f"tools may have up to {MOST_TOOLS} functions", "tools")
    if len(set(names)) < len(names) or not all(map(_TOOL_NAME.fullmatch, names)):
        raise RequestError("each of tools needs a name of its own, of up to 64 letters, digits, _, . and -", "tools")
    if names:
        check_schemas("tools", [each.parameters or {} for each in request.tools])
    choice = request.tool_choice
    if isinstance(choice, NamedTool):
        if choice.name not in names:
            raise RequestError("tool_choice names a function that tools does not have", "tool_choice")
    elif choice not in ("auto", "none", "required"):
        raise RequestError("tool_choice must be auto, none, required or a function", "tool_choice")
    elif choice == "required" and not names:
        raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
