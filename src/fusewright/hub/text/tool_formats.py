"""How a model writes tool calls, learnt from its chat template by having that render a few.

    opening NAME middle ARGUMENTS (separator NAME middle ARGUMENTS)* closing

That fits each template that writes the arguments as JSON: those of Hermes and Qwen, Llama, Mistral and Granite.
Any other model is told of the tools in its system message, and writes calls in the format of Hermes.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusewright.hub.errors import RequestError
from fusewright.hub.text.requests import Json, Message, Tool, ToolCall
from fusewright.hub.text.vocabulary import any_of

Chat = list[dict[str, Any]]
Render = Callable[[Chat, list[Json] | None], str]  # with no prompt for the assistant's turn

# Where the parts of a format have a call's id, which the model makes up.
ID = "\0"
ID_PATTERN = "[A-Za-z0-9]{9}"
_MARKER = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_INSTRUCTIONS = """\
You may call one or more of these functions to help the user:
<tools>
{tools}
</tools>

To call a function, write its name and its arguments as JSON between these tags:
<tool_call>
{{"name": "the_function", "arguments": {{"an_argument": "its value"}}}}
</tool_call>"""
_PROBES = [ToolCall(f"call_of_probe_{each}", f"probe_{each}", json.dumps({"probed": each})) for each in "ab"]
_PROBED_TEXT = "probed text"


@dataclass(frozen=True)
class ToolFormat:
    opening: str
    middle: str
    separator: str | None  # None if a turn has only one call
    closing: str

    @property
    def marker(self) -> str | None:
        """What shows that calls begin, wherever it comes. Without one, they can only begin an answer."""
        found = _MARKER.match(self.opening)
        return found[0] if found else None

    def written(self, calls: Sequence[ToolCall]) -> str:
        heads = (f"{each.name}{self.middle}{each.arguments}" for each in calls)
        return self.opening + (self.separator or "").join(heads) + self.closing


HERMES = ToolFormat(
    opening='<tool_call>\n{"name": "',
    middle='", "arguments": ',
    separator='}\n</tool_call>\n<tool_call>\n{"name": "',
    closing="}\n</tool_call>",
)


@dataclass(frozen=True)
class Dialect:
    """What a template must be given, and what its model then writes."""

    format: ToolFormat = HERMES
    knows_tools: bool = False
    takes_system: bool = True
    fills_tools: bool = False  # whether it fails on a tool with no description or no parameters
    shortens_ids: bool = False  # Mistral's templates refuse any but nine letters and digits

    def inputs(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[Chat, list[Json] | None]:
        """The template's `messages` and `tools`."""
        described = [self._described(each) for each in tools]
        if self.knows_tools:
            return [self._as_given(each) for each in messages], described or None
        return self._in_words(messages, described), None

    def id_for(self, given: str) -> str:
        return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9] if self.shortens_ids else given

    def _described(self, tool: Tool) -> Json:
        function: dict[str, Any] = {"name": tool.name}
        if tool.description is not None or self.fills_tools:
            function["description"] = tool.description or ""
        if tool.parameters is not None or self.fills_tools:
            function["parameters"] = tool.parameters or {"type": "object", "properties": {}}
        return {"type": "function", "function": function}

    def _as_given(self, message: Message) -> dict[str, Any]:
        entries = plain_message(message)
        if message.tool_call_id is not None:
            entries["tool_call_id"] = self.id_for(message.tool_call_id)
        if message.tool_calls:
            entries["tool_calls"] = [self._call(each) for each in message.tool_calls]
        return entries

    def _call(self, call: ToolCall) -> Json:
        arguments = json.loads(call.arguments or "{}")
        return {"id": self.id_for(call.id), "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _in_words(self, messages: Sequence[Message], tools: Sequence[Json]) -> Chat:
        chat: Chat = []
        for is_result, group in itertools.groupby(messages, lambda each: each.role == "tool"):
            if is_result:
                results = (f"<tool_response>\n{each.content or ''}\n</tool_response>" for each in group)
                chat.append({"role": "user", "content": "\n".join(results)})
                continue
            for message in group:
                parts = [message.content, message.tool_calls and self.format.written(message.tool_calls)]
                chat.append(plain_message(message) | {"content": "\n".join(each for each in parts if each)})
        if not tools:
            return chat
        instructions = _INSTRUCTIONS.format(tools="\n".join(json.dumps(each, ensure_ascii=False) for each in tools))
        if chat[0]["role"] == "system":
            chat[0]["content"] += f"\n\n{instructions}"
        elif self.takes_system:
            chat.insert(0, {"role": "system", "content": instructions})
        else:
            chat[0]["content"] = f"{instructions}\n\n{chat[0]['content']}"
        return chat


def plain_message(message: Message) -> dict[str, Any]:
    entries = {"role": "system" if message.role == "developer" else message.role, "content": message.content or ""}
    return entries if message.name is None else entries | {"name": message.name}


def learn_dialect(render: Render, end_tokens: Sequence[str]) -> Dialect:
    """`end_tokens` are the texts of the tokens that end an answer."""
    tools = [Tool(each.name) for each in _PROBES]

    def attempt(dialect: Dialect, *answers: Message) -> str:
        try:
            return render(*dialect.inputs([Message("user", "Hello"), *answers], tools))
        except RequestError:
            return ""

    native = Dialect(knows_tools=True, fills_tools=not attempt(Dialect(knows_tools=True)))
    before, is_shown, after = attempt(native, Message("assistant", _PROBED_TEXT)).partition(_PROBED_TEXT)
    before = before.rstrip()
    native = replace(native, shortens_ids=not attempt(native, Message("assistant", tool_calls=_PROBES[:1])))
    turns = []
    for calls in (_PROBES[:1], _PROBES):
        text = attempt(native, Message("assistant", tool_calls=calls))
        turn = text.removeprefix(before).removesuffix(after) if text.startswith(before) else ""
        turn = re.split(any_of(end_tokens), turn)[0].strip()
        turns.append(re.sub(any_of(native.id_for(each.id) for each in calls), ID, turn))
    if is_shown and tools[0].name in before and (found := _format_of(*turns)) is not None:
        return replace(native, format=found)
    return Dialect(takes_system=tools[0].name in attempt(Dialect()))


def _format_of(one_call: str, two_calls: str) -> ToolFormat | None:
    first, second = (rf'{each.name}(.+?)\{{\s*"probed":\s*"\w"\s*\}}' for each in _PROBES)
    if (single := re.fullmatch(f"(.+?){first}(.*)", one_call, re.DOTALL)) is None:
        return None
    opening, middle, closing = single.groups()
    if any(_PROBES[0].name in each for each in single.groups()):
        return None
    # Calls are recognised by how they begin, up to their arguments if there is no marker.
    if ID in opening or (ID in middle and not _MARKER.match(opening)):
        return None
    double = re.fullmatch(f"{re.escape(opening)}{first}(.+?){second}{re.escape(closing)}", two_calls, re.DOTALL)
    is_regular = double is not None and double[1] == double[3] == middle
    return ToolFormat(opening, middle, double[2] if double and is_regular else None, closing)
