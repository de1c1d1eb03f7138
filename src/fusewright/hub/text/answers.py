"""Writes the answers to one prompt. This is all that runs for each token, on the thread that runs the steps.

logits -> Chooser -> token -> Detokeniser -> CallReader -> stop strings -> Delta
"""

import collections
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fusewright.generation.reads import Continuation, Logits, Prompt, Search
from fusewright.generation.search.beams.search import search_beams
from fusewright.generation.search.job import Job, random_generator
from fusewright.generation.search.lookup import LONGEST_DRAFT
from fusewright.generation.search.plain import extend_rows
from fusewright.hub.text.choosing import Chooser
from fusewright.hub.text.events import Delta, Finished, FinishReason, Logprob, ToolCallDelta
from fusewright.hub.text.grammars import Constraint
from fusewright.hub.text.logprobs import logprob_of
from fusewright.hub.text.requests import Sampling
from fusewright.hub.text.stops import Scanner
from fusewright.hub.text.stream import Listener
from fusewright.hub.text.tool_calls import CallReader
from fusewright.hub.text.tool_formats import ToolFormat
from fusewright.hub.text.vocabulary import Detokeniser, Vocabulary


@dataclass(frozen=True)
class Calls:
    """The tool calls that an answer may make."""

    format: ToolFormat
    names: Sequence[str]
    tokens: Collection[int]  # the special ones that the format has
    grammar: Constraint | None  # applies once a call begins; None if the whole answer has a grammar


@dataclass(frozen=True)
class Order:
    """What is to be written for one prompt, checked."""

    job: Job
    sampling: Sampling
    vocabulary: Vocabulary
    prompt: Sequence[int]  # an encoder's tokens, if the model has one
    first_choice: int = 0
    continues: bool = False  # whether the answer goes on from the prompt's text, and so keeps its first space
    echo: bool = False
    typed: str | None = None  # the prompt as it was given, without what the tokenizer adds
    grammar: Constraint | None = None
    calls: Calls | None = None


def write(order: Order, tell: Listener) -> Search[Finished]:
    rows = _Rows(order, tell)
    if order.echo:
        yield from _echo(order, rows.answers)
    if order.sampling.max_tokens == 0:
        for answer in rows.answers:
            answer.finish("length")
    elif order.job.settings.num_beams > 1:
        result = yield from search_beams(order.job, None)
        (answer,) = rows.answers
        for token in result.sequences[0, order.job.prompt_length :].tolist():
            if not answer.is_over:
                answer.add(token, None)
        if not answer.is_over:
            answer.finish("length")
    else:
        yield from extend_rows(order.job, rows)
    return Finished(len(order.prompt), sum(each.length for each in rows.answers))


def _echo(order: Order, answers: Sequence["_Answer"]) -> Search[None]:
    """Begins each answer with the prompt. Its logits come as those of a draft do."""
    prompt = order.prompt
    detokeniser = Detokeniser(order.vocabulary, order.vocabulary.special)
    count = order.sampling.logprobs
    text = []
    entries = []
    pending: collections.deque[Logits | None] = collections.deque([None])
    drafted = 0
    for at, token in enumerate(prompt):
        if count is not None:
            if not pending:
                draft = prompt[at : min(at + LONGEST_DRAFT, len(prompt) - 1)]
                (logits,) = yield [
                    Continuation(0, prompt[at - 1 : at], draft, drafted) if at > 1 else Prompt(prompt[:1])
                ]
                drafted = len(logits) - 1
                pending.extend(logits)
            entries.append(logprob_of(order.vocabulary, token, detokeniser.previous, pending.popleft(), count))
        if at == 0 and _has_added_start(order):
            entries = [each._replace(bytes=b"") for each in entries]  # offsets into the text are counted from these
        else:
            text.append(detokeniser.add(token))
    whole = "".join(text) + detokeniser.finish() if order.typed is None else order.typed
    for answer in answers:
        answer.echo(whole, entries)


def _has_added_start(order: Order) -> bool:
    """Whether the prompt's first token is one that was put before its text."""
    first = order.prompt[0]
    if order.typed is None or first not in order.vocabulary.special:
        return False
    return order.prompt.count(first) > order.typed.count(order.vocabulary.added[first])


class _Rows:
    """The answers, as `extend_rows` takes them."""

    def __init__(self, order: Order, tell: Listener) -> None:
        generator = random_generator(order.job.settings)
        self.answers = [
            _Answer(order, order.first_choice + at, Chooser(order.job, order.sampling, generator), tell)
            for at in range(order.sampling.n)
        ]
        self.live = list(range(order.sampling.n))
        self.length = order.job.prompt_length

    def extend(self, logits: Sequence[Logits]) -> list[int]:
        chosen = [0] * len(self.answers)
        has_ended = False
        for row, each in zip(self.live, logits, strict=True):
            answer = self.answers[row]
            chosen[row] = answer.chooser.choose(each)
            answer.add(chosen[row], each)
            has_ended |= answer.is_over
        self.length += 1
        if has_ended:
            self.live = [row for row in self.live if not self.answers[row].is_over]
        return chosen


class _Answer:
    """One choice, from its tokens to its deltas."""

    def __init__(self, order: Order, number: int, chooser: Chooser, tell: Listener) -> None:
        job = order.job
        calls = order.calls
        self.chooser = chooser
        self.length = 0
        self.is_over = False
        self._order = order
        self._number = number
        self._tell = tell
        self._most = job.longest - job.prompt_length
        self._ends = frozenset(job.settings.eos_token_id)
        self._detokeniser = Detokeniser(order.vocabulary, calls.tokens if calls else ())
        self._stops = Scanner(order.sampling.stop) if order.sampling.stop else None
        self._reader = None
        if calls is not None:
            self._reader = CallReader(calls.format, calls.names, self._begin_calls, at_start=calls.grammar is None)
        if order.continues:
            shown = (each for each in reversed(order.prompt) if each not in order.vocabulary.special)
            self._detokeniser.previous = next(shown, None)
        if order.grammar is not None:
            chooser.constraint = order.grammar.copy()
        # A token's entry waits until some of its bytes have been told, since a stop string may yet take it.
        self._entries: collections.deque[Logprob] = collections.deque()
        self._bytes_without_entry = 0

    def echo(self, text: str, entries: Sequence[Logprob]) -> None:
        self._tell(Delta(self._number, text, entries))

    def add(self, token: int, logits: Logits | None) -> None:
        self.length += 1
        is_last = self.length == self._most
        if token in self._ends:
            self.finish("length" if is_last and self._order.job.settings.forced_eos_token_id else "stop")
            return
        detokeniser = self._detokeniser
        if (count := self._order.sampling.logprobs) is not None and token not in detokeniser.hidden:
            self._entries.append(logprob_of(self._order.vocabulary, token, detokeniser.previous, logits, count))
        is_whole = self.chooser.constraint is not None and self.chooser.constraint.add(token)
        text = detokeniser.add(token)
        if is_whole or is_last:
            self.finish("stop" if is_whole else "length", text)
        elif text:
            self._write(text, None)

    def finish(self, reason: FinishReason, text: str = "") -> None:
        # A character that the limit falls within is left out whole. One that the model itself left open is marked.
        self._write(text if reason == "length" else text + self._detokeniser.finish(), reason)

    def _write(self, text: str, reason: FinishReason | None) -> None:
        calls: Sequence[ToolCallDelta] = ()
        is_all_text = reason is not None
        if (reader := self._reader) is not None:
            text, calls = reader.feed(text)
            text += reader.flush() if is_all_text else ""
            is_all_text |= reader.has_begun
            reason = "tool_calls" if reason == "stop" and reader.calls else reason
        stop = None
        if self._stops is not None:
            text, stop = self._stops.feed(text)
            if stop is not None:
                calls = ()
                reason = "stop"
            elif is_all_text:
                text += self._stops.flush()
        entries: Sequence[Logprob] = ()
        if self._order.sampling.logprobs is not None:
            entries = self._entries_for(text, takes_all=is_all_text and stop is None)
        if text or calls or entries or reason:
            self.is_over = reason is not None
            self._tell(Delta(self._number, text, entries, calls, reason))

    def _entries_for(self, text: str, *, takes_all: bool) -> list[Logprob]:
        self._bytes_without_entry += len(text.encode())
        entries = []
        while self._entries and (takes_all or self._bytes_without_entry > 0):
            entries.append(self._entries.popleft())
            self._bytes_without_entry -= len(entries[-1].bytes)
        return entries

    def _begin_calls(self, text: str) -> bool:
        assert self._order.calls is not None
        if (grammar := self._order.calls.grammar) is not None:
            self.chooser.constraint = grammar.after(text)
        return self.chooser.constraint is not None
