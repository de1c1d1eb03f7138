"""From a conversation to the tokens of its prompt, as `apply_chat_template` gives them in transformers."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from fusewright.hub.errors import RequestError
from fusewright.hub.text.control_tokens import ControlTokens
from fusewright.hub.text.requests import Json, Message, Tool
from fusewright.hub.text.sandbox import Sandbox, SandboxError
from fusewright.hub.text.tool_formats import Chat, Dialect, learn_dialect, plain_message
from fusewright.hub.text.vocabulary import Vocabulary


class ChatTemplate:
    """`variables` are the special tokens by their roles, such as `bos_token`. `ends` are the tokens that end a turn."""

    def __init__(self, source: str, variables: Mapping[str, Any], vocabulary: Vocabulary, ends: Sequence[int]) -> None:
        self._sandbox = Sandbox()
        self._source = source
        self._variables = variables
        self._control_tokens = ControlTokens(vocabulary, source)
        self._ends = [vocabulary.added[each] for each in ends if each in vocabulary.added]

    def encode(self, messages: Sequence[Message], tools: Sequence[Tool], most: int) -> list[int]:
        """The prompt for the assistant's next turn. One that is far longer than `most` tokens is refused early."""
        if tools or any(each.tool_calls or each.role == "tool" for each in messages):
            inputs = list(self.dialect.inputs(messages, tools))
        else:
            inputs = [[plain_message(each) for each in messages], None]
        return self._control_tokens.encode(lambda given: self._render(*given, prompts=True), inputs, most)

    @functools.cached_property
    def dialect(self) -> Dialect:
        return learn_dialect(self._render, self._ends)

    def close(self) -> None:
        self._sandbox.close()

    def _render(self, messages: Chat, tools: list[Json] | None, *, prompts: bool = False) -> str:
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": prompts}
        try:
            return str(self._sandbox.run("render", self._source, {**self._variables, **given}))
        except SandboxError as error:
            raise RequestError(f"the model's chat template fails on these messages: {error}", "messages") from None
