"""`fusewright chat`: a conversation in the terminal."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from fusewright.cli.messages import inert
from fusewright.cli.terminal import Kind, Quantize, Threads, Trust, logged_step, step
from fusewright.hub.errors import RequestError
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.tasks.inferring import infer_kind
from fusewright.hub.tasks.registry import is_file, load, task_class
from fusewright.hub.text.events import Delta
from fusewright.hub.text.requests import ChatRequest, CompletionRequest, Message, Sampling
from fusewright.support.errors import FusewrightError

if TYPE_CHECKING:
    from fusewright.hub.tasks.text_generation import TextGeneration
    from fusewright.hub.text.stream import Stream

# Earlier turns are dropped until this share of the context is free for the answer.
_ANSWER_SHARE = 0.25


def chat(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="An archive, a model's name on the Hugging Face hub, or its folder.")
    ],
    system: Annotated[str | None, typer.Option(help="Instructions for the model.", show_default=False)] = None,
    temperature: Annotated[
        float | None,
        typer.Option(help="0 takes the likeliest tokens. Defaults to the model's own.", show_default=False),
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest answer.", show_default=False)] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampled answers repeatable.", show_default=False)] = None,
    kind: Kind = None,
    quantize: Quantize = None,
    threads: Threads = None,
    trust: Trust = False,
) -> None:
    """Talk with a language model. Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D leaves."""
    from fusewright.hub.text.checks import check_sampling

    with step("", spins=False):
        check_sampling(Sampling(max_tokens, temperature, seed=seed), words=0)
        if kind is None and not is_file(model):
            with logged_step(f"Reading {model}", spins=False):
                kind = infer_kind(Pretrained(model))
        if kind is not None:  # before a compile that may take minutes
            _check_can_chat(model, kind)
        task = load(model, kind, quantize=quantize, threads=threads, trust=trust, progress=logged_step)
        _check_can_chat(model, task.kind)
        if system is not None and not task.has_chat_template:
            raise FusewrightError(f"--system needs a chat template, and {model} has none")
    if temperature is None and task.kind == "text-generation" and not task.facts["config"].get("do_sample"):
        temperature = 0
    conversation = Conversation(task, system, Sampling(max_tokens, temperature, seed=seed))
    if not task.has_chat_template:
        _note("This model has no chat template, so each line is a prompt of its own.")
    with contextlib.closing(task), step("", spins=False), contextlib.suppress(BrokenPipeError):
        for line in _typed_lines():
            if line == "/exit":
                break
            if line == "/clear":
                conversation.turns = []
            elif line:
                conversation.answer(line)


def _check_can_chat(model: str, kind: str) -> None:
    if not hasattr(task_class(kind), "chat"):
        raise FusewrightError(f"{model} is a model for {kind}, which cannot chat")


def _typed_lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):  # Windows has none
            import readline  # noqa: F401  # which gives `input` editing and a history
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> " if is_typed else "").strip()
    if is_typed:
        print()


def _note(text: str) -> None:
    typer.echo(f"[{inert(text)}]", err=True)


class Conversation:
    def __init__(self, task: "TextGeneration", system: str | None, sampling: Sampling) -> None:
        self.turns: list[tuple[Message, Message]] = []
        self._task = task
        self._opening = [] if system is None else [Message("system", system)]
        self._sampling = sampling

    def answer(self, line: str) -> None:
        """Shows the answer as it comes. One that is stopped stays in the conversation as far as it got."""
        parts: list[str] = []
        note = None
        try:
            with contextlib.closing(iter(self._stream(line))) as events:
                for event in events:
                    if isinstance(event, Delta):
                        parts.append(event.text)
                        print(inert(event.text), end="", flush=True)
                        note = "The answer has reached its limit." if event.finish_reason == "length" else None
        except KeyboardInterrupt:
            note = "Stopped."
        except RequestError as error:
            _note(str(error))
            return
        print(flush=True)
        if note is not None:
            _note(note)
        self.turns.append((Message("user", line), Message("assistant", "".join(parts))))

    def _stream(self, line: str) -> "Stream":
        """Forgets the earliest turns if the context is too full, but not for a line that is too long by itself."""
        task = self._task
        if not task.has_chat_template:
            return task.complete(CompletionRequest([line], self._sampling))
        most = task.most_prompt_tokens * (1 - _ANSWER_SHARE)
        turns = self.turns
        while True:
            messages = [*self._opening, *(each for turn in turns for each in turn), Message("user", line)]
            try:
                stream = task.chat(ChatRequest(messages, self._sampling))
                if not turns or stream.prompt_tokens <= most:
                    break
            except RequestError as error:
                if not turns or error.code != "context_length_exceeded":
                    raise
            # Each cut has the rest read again, so it is better to make few of them.
            turns = turns[(len(turns) + 1) // 2 :]
        if len(turns) < len(self.turns):
            _note(f"The context is full, so the model forgets all but the last {len(turns)} turns.")
        self.turns = turns
        return stream
