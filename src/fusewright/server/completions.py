"""`/v1/completions`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import Field
from starlette.responses import Response

from fusewright.hub.text.events import Choice, Delta, Logprob
from fusewright.hub.text.requests import CompletionRequest, Json
from fusewright.server.bodies import Texts, each_text, invalid
from fusewright.server.generating import Answer, Count, GenerationBody
from fusewright.server.served import Call


class CompletionBody(GenerationBody):
    prompt: Texts = ""
    max_tokens: Annotated[int, Field(ge=0, lt=2**31)] = 16  # with `echo`, 0 scores the prompt alone
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    best_of: Count | None = None
    suffix: Literal[""] = ""

    def for_task(self) -> CompletionRequest:
        if self.best_of not in (None, self.n):
            raise invalid("best_of", "only a value equal to 'n' is supported")
        sampling = self.sampling(self.max_tokens, self.logprobs)
        return CompletionRequest(each_text(self.prompt), sampling, self.echo, self.answer_schema())


class CompletionAnswer(Answer):
    id_prefix = "cmpl-"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, model: str) -> None:
        super().__init__(body, model)
        self._has_logprobs = body.logprobs is not None
        self._characters = Counter[int]()  # that the tokens of each choice have had so far

    def whole_choice(self, index: int, choice: Choice | Delta) -> Json:
        logprobs = self._logprobs(index, choice.logprobs) if self._has_logprobs else None
        return {"index": index, "text": choice.text, "logprobs": logprobs, "finish_reason": choice.finish_reason}

    def chunk_choices(self, delta: Delta) -> Iterator[Json]:
        yield self.whole_choice(delta.choice, delta)

    def _logprobs(self, index: int, tokens: Sequence[Logprob]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._characters[index])
            self._characters[index] += _characters_begun(token.bytes)
        return {
            "tokens": [each.token for each in tokens],
            "token_logprobs": [each.logprob for each in tokens],
            "top_logprobs": [_likeliest(each) for each in tokens],
            "text_offset": offsets,
        }


def _characters_begun(utf8: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in utf8)


def _likeliest(token: Logprob) -> Json | None:
    """The protocol lists the chosen token too, even where it is not among them."""
    if token.logprob is None:
        return None
    return {each.token: each.logprob for each in (*token.top, token)}


async def complete(call: Call) -> Response:
    body = await call.json(CompletionBody)
    return await CompletionAnswer(body, call.model).respond(lambda: call.task.complete(body.for_task()), call.exchange)
