"""Keeps an answer to a JSON schema, or to the form of tool calls, by llguidance's masks of tokens."""

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusewright.hub.errors import RequestError
from fusewright.hub.extras import require
from fusewright.hub.text.requests import Json, Tool
from fusewright.hub.text.sandbox import Sandbox, SandboxError
from fusewright.hub.text.tool_formats import ID, ID_PATTERN, ToolFormat
from fusewright.hub.text.vocabulary import Vocabulary, any_of

# With free white space, a small model may write nothing else. These replace any options in the schema itself.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LONGEST_ERROR = 300
_PLACE_IN_GRAMMAR = re.compile(r"^at \d+\(\d+\): ")
_PLAIN_KEYWORDS = frozenset({"type", "properties", "required", "title", "description", "$defs", "$schema"})


class Constraint:
    """Follows one answer through a grammar. `param` is the field of the request that the grammar comes from."""

    def __init__(self, matcher: Any, grammars: "Grammars", param: str) -> None:
        self._matcher = matcher
        self._grammars = grammars
        self._param = param
        self._check()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._grammars, self._param)

    def allowed(self) -> NDArray[np.uint8]:
        """For each token, 0 unless it may come next."""
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        return mask

    def add(self, token: int) -> bool:
        """Takes a token that was allowed, and says whether nothing can follow it."""
        self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())

    def after(self, text: str) -> "Constraint | None":
        """A copy that has taken this text, or None if the grammar does not allow it."""
        copy = self.copy()
        tokens = self._grammars.tokens_of(text)
        return copy if copy._matcher.try_consume_tokens(tokens) == len(tokens) else None

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error(), self._param)


class Grammars:
    """Compiles grammars for one model, which has `words` logits and these `ends`."""

    def __init__(self, vocabulary: Vocabulary, words: int, ends: Sequence[int]) -> None:
        self._vocabulary = vocabulary
        self._words = words
        self._ends = ends

    def close(self) -> None:
        if "_sandbox" in vars(self):
            self._sandbox.close()

    def for_schema(self, schema: Json) -> Constraint:
        return self._compiled(f"start: {self._answer_rule(schema)}", "response_format")

    def for_calls(self, tools: Sequence[Tool], form: ToolFormat, *, several: bool, or_else: Json | None) -> Constraint:
        """Calls of any of the tools. With `or_else`, an answer in that schema will do too."""
        more = f"({self._literal(form.separator)} call)*" if several and form.separator is not None else ""
        start = f"start: {self._literal(form.opening)} call {more} {self._literal(form.closing)}"
        heads = (f"{self._literal(each.name + form.middle)} arguments{at}" for at, each in enumerate(tools))
        rules = [start if or_else is None else f"{start} | answer", f"call: {' | '.join(heads)}"]
        rules += [f"arguments{at}: {each}" for at, each in enumerate(self._argument_rules(tools))]
        if or_else is not None:
            rules.append(f"answer: {self._answer_rule(or_else)}")
        return self._compiled("\n".join(rules), "tools")

    def tokens_of(self, text: str) -> list[int]:
        tokenizer = self._tokenizer("tools")
        tokens: list[int] = []
        for part in self._parts(text):
            tokens += [self._special[part]] if part in self._special else tokenizer.greedy_tokenize(part)
        return tokens

    def _answer_rule(self, schema: Json) -> str:
        rule = _rule_of(schema)
        (error,) = self._errors_of([rule], "response_format")
        if error:
            raise _refusal(error, "response_format")
        return rule

    def _argument_rules(self, tools: Sequence[Tool]) -> list[str]:
        """A tool that is not strict gets as much of its schema as can be kept to."""
        rules = [_rule_of(_arguments_of(each), is_lenient=not each.strict) for each in tools]
        for at, error in enumerate(self._errors_of(rules, "tools")):
            if error and tools[at].strict:
                raise _refusal(error, "tools")
            if error:
                rules[at] = _rule_of({"type": "object"})
        return rules

    def _errors_of(self, rules: Sequence[str], param: str) -> list[str]:
        """Compiles each where that can do no harm. Only one that passes may be compiled in this process."""
        self._tokenizer(param)
        try:
            return list(self._sandbox.run("try_grammars", [f"start: {each}" for each in rules]))
        except SandboxError as error:
            raise _refusal(f"it is too complex: {error}", param) from None

    @functools.cached_property
    def _sandbox(self) -> Sandbox:
        """Not the template's, or a slow schema would hold up plain chats."""
        return Sandbox()

    def _literal(self, text: str) -> str:
        """A part of a format in Lark's syntax, where a special token is no text."""
        terms = {name: f"<[{token}]>" for name, token in self._special.items()} | {ID: f"/{ID_PATTERN}/"}
        return " ".join(terms.get(each) or json.dumps(each, ensure_ascii=False) for each in self._parts(text))

    def _parts(self, text: str) -> list[str]:
        return [each for each in self._splitter.split(text) if each]

    @functools.cached_property
    def _splitter(self) -> re.Pattern[str]:
        return re.compile(f"({any_of([ID, *self._special])})")

    @functools.cached_property
    def _special(self) -> dict[str, int]:
        is_special = self._tokenizer("tools").is_special_token
        return {name: token for token, name in self._vocabulary.added.items() if is_special(token)}

    def _compiled(self, grammar: str, param: str) -> Constraint:
        library = _llguidance()
        limits = library.LLParserLimits(verbose_errors=False)
        constraint = Constraint(
            library.LLMatcher(self._tokenizer(param), grammar, log_level=0, limits=limits), self, param
        )
        constraint.allowed()  # the first mask is the slowest, and may show that the grammar is too complex
        return constraint

    def _tokenizer(self, param: str) -> Any:
        try:
            return self._prepared
        except ValueError as error:
            raise RequestError(f"{param} is not supported with this model's tokenizer ({error})", param) from error

    @functools.cached_property
    def _prepared(self) -> Any:
        """It takes a good part of a second, so it waits for the first grammar."""
        tokenizer = self._vocabulary.tokenizer
        if not self._ends:
            raise ValueError("it has no end token")
        words = max(self._words, tokenizer.get_vocab_size())
        return _llguidance().LLTokenizer(tokenizer.to_str(), n_vocab=words, eos_token=list(self._ends))


def _llguidance() -> Any:
    return require("llguidance", "serve")


def _refusal(error: str, param: str) -> RequestError:
    reason = _PLACE_IN_GRAMMAR.sub("", error.partition("\n")[0])[:_LONGEST_ERROR]
    reason = reason.replace("NoExtensionBias", "nothing that the model can write fits it")
    return RequestError(f"cannot keep to the schema in {param}: {reason}", param)


def _rule_of(schema: Json, *, is_lenient: bool = False) -> str:
    return "%json " + json.dumps(
        {**schema, "x-guidance": _SPACING | {"lenient": is_lenient, "coerce_one_of": is_lenient}}
    )


def _arguments_of(tool: Tool) -> Json:
    """A function that lists its arguments takes no others, whatever JSON Schema allows by default."""
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise RequestError(f"the parameters of {tool.name} must be an object", "tools")
    properties: Any = schema.get("properties")
    required = schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(properties, dict) and isinstance(required, list)
    if is_plain and all(isinstance(each, str) and each in properties for each in required):
        schema["additionalProperties"] = False
    return schema
