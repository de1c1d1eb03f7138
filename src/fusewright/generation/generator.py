"""The public face of text generation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.generation import stored
from fusewright.generation.conversations import MASK, POSITIONS, TOKENS, Conversation, Conversations, Text
from fusewright.generation.search.prompts import checked_text
from fusewright.generation.search.sampling import Processor, Sampler
from fusewright.generation.search.settings import Settings, settings_from
from fusewright.generation.search.stopping import Criterion, Stopping, length_given_in
from fusewright.program.sizes import spelt
from fusewright.report.report import Report
from fusewright.serving import files as archive
from fusewright.serving.instance import Instance, Lock, plain_inference
from fusewright.serving.library import build_library
from fusewright.serving.program import FilePath, Program, check_threads, compile, instance_of, program_in
from fusewright.serving.state_dict import IncompatibleKeys
from fusewright.support.errors import ArchiveError, ArgumentError, OptionError
from fusewright.support.options import Quantize, check_quantize

_FACTS = "generation.json"


@dataclass(frozen=True)
class Generated(Mapping[str, Any]):
    """What `return_dict_in_generate` gives. `scores` and `logits` have a tensor for each step, or are None."""

    sequences: Tensor
    scores: tuple[Tensor, ...] | None
    logits: tuple[Tensor, ...] | None

    def __getitem__(self, name: str) -> Any:
        return {each: getattr(self, each) for each in self}[name]

    def __iter__(self) -> Any:
        return (name for name, value in vars(self).items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def holds_generator(path: FilePath) -> bool:
    with archive.opened(path) as reader:
        return archive.attachment(reader, _FACTS) is not None


class _Current(NamedTuple):
    """One set of weights, and the conversations whose keys and values came from it."""

    program: Program
    instance: Instance
    conversations: Conversations

    @classmethod
    def of(cls, program: Program) -> "_Current":
        instance = instance_of(program)
        slots: Any = instance.model.signature.slots
        return cls(program, instance, Conversations(slots[stored.FIRST_CACHE_ARGUMENT :]))


def recompiled(generator: "Generator", **options: Any) -> "Generator":
    """A Generator whose step has gone through `fusewright.compile` again, with these options."""
    return Generator(compile(generator._program, **options), generator._facts)


class Generator:
    """A language model, compiled for generating text. `Generator.compile` and `Generator.load` make one.

    Any number of threads may generate at once. It keeps the keys and values of its latest few conversations.
    """

    def __init__(self, program: Program, facts: Mapping[str, Any]) -> None:
        self._current = _Current.of(program)
        self._facts = facts
        self._loading = Lock()
        slots: Any = self._instance.model.signature.slots
        # The rows, the new tokens and all tokens, each as a number or the name of a symbol.
        self._sizes = [spelt(size) for size in (*slots[0].sizes, slots[2].sizes[1])]

    @property
    def _program(self) -> Program:
        return self._current.program

    @property
    def _instance(self) -> Instance:
        return self._current.instance

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Replaces the weights, as a Program does, and forgets the conversations that were read with the old ones.

        A `generate` that has begun ends on the old weights.
        """
        with self._loading.held:
            program = self._program.clone()
            keys = program.load_state_dict(state_dict, strict)
            self._current = _Current.of(program)
        return keys

    @classmethod
    def compile(
        cls,
        model: Any,
        max_length: int = 2048,
        batch_size: int = 1,
        quantize: Quantize = None,
        *,
        threads: int | None = None,
    ) -> "Generator":
        """Compiles a decoder-only model of transformers, with a snapshot of its weights and generation config.

        A call may have up to `batch_size` rows, of up to `max_length` tokens with the prompt. `quantize` and `threads`
        are as for `fusewright.compile`.
        """
        for name, count in (("max_length", max_length), ("batch_size", batch_size)):
            if type(count) is not int or count < 1:
                raise OptionError(f"{name} must be a positive integer, not {count!r}")
        check_threads(threads)
        check_quantize(quantize)
        from fusewright.generation.tracing.compiling import compile_step  # which imports transformers

        return cls(*compile_step(model, max_length, batch_size, quantize, threads))

    def save(self, path: FilePath) -> None:
        """Writes an archive, which holds no conversation."""
        instance = self._instance
        archive.save(path, instance.executables, instance.threads, {_FACTS: self._facts})

    def build(self, out: FilePath, target: str | None = None, name: str = "model", **settings: Any) -> None:
        """Writes a library as a Program does, with a C function that generates. `settings` replace the config's."""
        try:
            chosen = settings_from(self._facts["config"], None, settings)
        except ArgumentError as error:
            raise ArgumentError(f"{error} (settings are arguments of Generator.build, in Python)") from None
        for unsupported in ("max_time", "return_dict_in_generate", "output_scores", "output_logits"):
            if unsupported in settings and getattr(chosen, unsupported) != getattr(Settings, unsupported):
                raise ArgumentError(f"a built library does not support {unsupported}")
        build_library(self._instance, out, target, name, {**self._facts, "settings": chosen})

    @classmethod
    def load(
        cls, path: FilePath, recompile: bool = False, *, threads: int | None = None, trust: bool = False
    ) -> "Generator":
        """Loads what `save` wrote, without transformers. The arguments are as for `fusewright.load`."""
        with archive.opened(path) as reader:
            if (facts := archive.attachment(reader, _FACTS)) is None:
                raise ArchiveError(f"{path} holds a Program and no Generator; open it with fusewright.load")
            with reader.decoding(_FACTS):
                stored.check_facts(facts)
            program = program_in(reader, recompile, threads, trust)
            with reader.decoding(_FACTS):
                stored.check_step(instance_of(program), facts)
        return cls(program, facts)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._program, self._facts)

    @property
    def max_length(self) -> int:
        """The most tokens in a row, prompt included. It is less than was asked for if the model has fewer positions."""
        return int(self._facts["max_length"])

    @property
    def batch_size(self) -> int:
        return int(self._facts["batch_size"])

    @property
    def report(self) -> Report:
        """The report of the step that reads a prompt."""
        return self._program.report

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        generation_config: Any = None,
        logits_processor: Iterable[Processor] | None = None,
        stopping_criteria: Iterable[Criterion] | None = None,
        streamer: Any = None,
        **settings: Any,
    ) -> Any:
        """Continues each row of `input_ids`, and returns the whole of each, as `generate` does in transformers.

        A setting that is not supported is an error that names it.
        """
        chosen = settings_from(self._facts["config"], generation_config, settings)
        criteria = list(stopping_criteria or ())
        text = checked_text(input_ids, attention_mask, chosen, self._facts, length_given_in(criteria))
        rows, prompt = input_ids.shape
        if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
            raise ArgumentError(f"streamer must have `put` and `end`, but got {type(streamer).__name__}")
        sampler = Sampler(chosen, torch.from_numpy(text[MASK, :, :prompt]), list(logits_processor or ()))
        current = self._current
        with plain_inference(), current.conversations.continuing(text[..., :prompt]) as conversation:
            stopping = Stopping(chosen, criteria, rows)
            result = self._continue(current.instance, conversation, text, prompt, chosen, sampler, stopping, streamer)
        return result if chosen.return_dict_in_generate else result.sequences

    def _continue(
        self,
        instance: Instance,
        conversation: Conversation,
        text: Text,
        prompt: int,
        settings: Settings,
        sampler: Sampler,
        stopping: Stopping,
        streamer: Any,
    ) -> Generated:
        """Generates the tokens after the prompt. Each step flushes the CPU's caches, so it pays to do little here."""
        tokens = text[TOKENS]
        all_scores, all_logits = (
            tuple[Tensor, ...]() if settings.return_dict_in_generate and is_wanted else None
            for is_wanted in (settings.output_scores, settings.output_logits)
        )
        # A callback gets a copy, since the conversation must stay a true record of its cache.
        if streamer is not None:
            streamer.put(torch.from_numpy(tokens[:, :prompt].copy()))
        for length in range(prompt, text.shape[2]):
            logits = self._read(instance, conversation, text[..., :length])
            scores = sampler.scores(tokens[:, :length], logits)
            all_scores = None if all_scores is None else (*all_scores, scores)
            all_logits = None if all_logits is None else (*all_logits, logits)
            chosen = stopping.padded(sampler.choose(scores))
            tokens[:, length] = chosen
            is_over = stopping.is_over(tokens[:, : length + 1], all_scores)
            if streamer is not None:
                streamer.put(torch.tensor(chosen, device="cpu"))
            if is_over:
                break
        if streamer is not None:
            streamer.end()
        return Generated(torch.from_numpy(tokens[:, : length + 1].copy()), all_scores, all_logits)

    def _read(self, instance: Instance, conversation: Conversation, text: Text) -> Tensor:
        """Takes in the part of the text that the conversation lacks, and gives the logits of the next token."""
        chunk = self._facts["chunk"]
        rows, count, length = self._sizes
        for start in range(conversation.text.shape[2], text.shape[2], chunk):
            known = text[..., : start + chunk]
            # A row that has ended goes on with padding, which need not be a token.
            tokens = known[TOKENS, :, start:] % self._facts["vocabulary"]
            positions = known[POSITIONS, :, start:].copy()
            arguments = [*map(torch.from_numpy, (tokens, positions, known[MASK].astype(bool))), *conversation.cache]
            (logits,) = instance.run_trusted(
                arguments, {rows: len(tokens), count: tokens.shape[1], length: known.shape[2]}
            )
            conversation.text = known
        return logits  # type: ignore[no-any-return]
