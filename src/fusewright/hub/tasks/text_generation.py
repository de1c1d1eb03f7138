"""Chat and text completion, with a language model."""

import functools
import secrets
from collections.abc import Iterator, Sequence, Sized
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fusewright.generation.generator import Generator, engine_in, facts_in
from fusewright.generation.search.domains import Tokens
from fusewright.generation.search.inputs import Prompts, decoder_prompts
from fusewright.generation.search.job import Callbacks, Job
from fusewright.generation.search.settings import Settings, settings_from
from fusewright.hub.errors import RequestError, context_error
from fusewright.hub.pretrained import Pretrained
from fusewright.hub.sizes import most_tokens
from fusewright.hub.tasks.generating import LEAST_TEMPERATURE, compile_generator, paired_logits
from fusewright.hub.tasks.task import Options, Parts, Task
from fusewright.hub.text import checks
from fusewright.hub.text.answers import Calls, Order, write
from fusewright.hub.text.grammars import Constraint, Grammars
from fusewright.hub.text.requests import ChatRequest, CompletionRequest, Json, NamedTool, Sampling
from fusewright.hub.text.stream import Stream
from fusewright.hub.text.templates import ChatTemplate
from fusewright.hub.text.vocabulary import Vocabulary
from fusewright.hub.tokenizer import CHAT_TEMPLATE, tokenizer_files
from fusewright.support.errors import CompileError

LONGEST_CONTEXT = 32_768
_CONTEXT_IF_UNSTATED = 2048
# What a config may set that bans tokens, and could leave a grammar none.
_BANS = (
    *("min_length", "min_new_tokens", "no_repeat_ngram_size", "bad_words_ids", "forced_bos_token_id"),
    *("forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"),
)
TRIAL_TEXTS = (
    "The sky is blue because air scatters short waves of light more than it does long ones.",
    "Paris is the capital of France. In 2020, about 2,100,000 people lived there, and many more came to visit it.",
)


class Eager(NamedTuple):
    model: Any
    tokenizer: Any


class TextGeneration(Task[Generator]):
    """`chat` and `complete` check a request and raise what is wrong with it. Their stream does the work."""

    kind = "text-generation"
    compiled_class = Generator
    auto_class: ClassVar[str] = "AutoModelForCausalLM"

    def __init__(self, compiled: Generator) -> None:
        super().__init__(compiled)
        self.facts = facts_in(compiled)
        self.vocabulary = Vocabulary(self.files)
        self.has_chat_template = CHAT_TEMPLATE in self.files
        self._ends: Sequence[int] = Tokens().checked("end_tokens", self.settings["end_tokens"])
        checks.check_tokens("end_tokens", self._ends, self.facts["vocabulary"])
        self._stop_strings = [each for each in settings_from(self.facts["config"], None, {}).stop_strings if each]
        self._grammars = Grammars(self.vocabulary, self.facts["vocabulary"], self._ends)
        self._template = None
        if (source := self._template_source()) is not None:
            self._template = ChatTemplate(source, dict(self.settings["special_tokens"]), self.vocabulary, self._ends)

    @classmethod
    def load_eager(cls, source: Pretrained) -> Eager:
        return Eager(source.model(cls.auto_class), source.tokenizer())

    @classmethod
    def compile_parts(cls, eager: Eager, options: Options) -> Parts:
        model, tokenizer = eager
        files = tokenizer_files(tokenizer)
        generator = compile_generator(model, min(most_tokens(model) or _CONTEXT_IF_UNSTATED, LONGEST_CONTEXT), options)
        facts = facts_in(generator)
        ends = [*settings_from(facts["config"], None, {}).eos_token_id]
        # The config of a chat model is often that of its base model, which knows no end of a turn.
        if tokenizer.eos_token_id is not None and (CHAT_TEMPLATE in files or not ends):
            ends.append(tokenizer.eos_token_id)
        known = [each for each in dict.fromkeys(ends) if each < facts["vocabulary"]]
        return Parts(generator, files, {"end_tokens": known, "special_tokens": dict(tokenizer.special_tokens_map)})

    def compare(self, eager: Eager) -> Iterator[tuple[Tensor, Tensor]]:
        for text in TRIAL_TEXTS:
            yield paired_logits(self.compiled, eager.model, self._trial_tokens(eager, text))

    def close(self) -> None:
        self._grammars.close()
        if self._template is not None:
            self._template.close()

    @property
    def most_prompt_tokens(self) -> int:
        return self.compiled.max_length - 1

    def chat(self, request: ChatRequest) -> Stream:
        """The assistant's next message."""
        if self._template is None:
            raise RequestError(f"{self.name} has no chat template, so it can only complete a text", "messages")
        sampling = self._sampling_of(request)
        checks.check_chat(request, self.most_prompt_tokens)
        if sampling.max_tokens == 0:
            raise RequestError("max_tokens must be at least 1", "max_tokens")
        tools = () if request.tool_choice == "none" else request.tools
        prompt = self._template.encode(request.messages, tools, self.most_prompt_tokens)
        job = self._job(prompt, sampling, "messages", has_grammar=bool(tools) or request.schema is not None)
        grammar = self._grammar_of(request.schema)
        order = Order(job, sampling, self.vocabulary, prompt, grammar=grammar)
        return self._stream([self._with_tools(order, request) if tools else order])

    def complete(self, request: CompletionRequest) -> Stream:
        """What comes after each prompt. A special token that is typed in one is that token."""
        sampling = self._sampling_of(request)
        if isinstance(request.prompts, str) or not all(isinstance(each, Sized) for each in request.prompts):
            raise RequestError("prompts must be a list, of texts or of lists of tokens", "prompt")
        if not 0 < len(request.prompts) * sampling.n <= checks.MOST_CHOICES:
            raise RequestError(f"the number of prompts times n must be from 1 to {checks.MOST_CHOICES}", "prompt")
        prompts = [self._prompt_tokens(each) for each in request.prompts]
        jobs = [self._job(each, sampling, "prompt", has_grammar=request.schema is not None) for each in prompts]
        grammar = self._grammar_of(request.schema)
        orders = [
            Order(
                job,
                sampling,
                self.vocabulary,
                prompt,
                first_choice=at * sampling.n,
                continues=self.facts["source"] is None,
                echo=request.echo,
                typed=given if isinstance(given, str) else None,
                grammar=grammar,
            )
            for at, (job, prompt, given) in enumerate(zip(jobs, prompts, request.prompts, strict=True))
        ]
        return self._stream(orders)

    def _sampling_of(self, request: ChatRequest | CompletionRequest) -> Sampling:
        """The config's stop strings hold where a request has none, unless they could cut its JSON short."""
        sampling = request.sampling
        checks.check_sampling(sampling, self.facts["vocabulary"])
        return sampling if sampling.stop or request.schema is not None else replace(sampling, stop=self._stop_strings)

    def _template_source(self) -> str | None:
        return self.files[CHAT_TEMPLATE].decode() if self.has_chat_template else None

    def _trial_tokens(self, eager: Eager, text: str) -> list[int]:
        tokens = self._prompt_tokens(text, self.most_prompt_tokens + len(text))
        if tokens != eager.tokenizer(text)["input_ids"]:
            raise CompileError(f"the files of {type(eager.tokenizer).__name__} do not give the tokens that it does")
        return tokens[: self.most_prompt_tokens]

    def _prompt_tokens(self, prompt: str | Sequence[int], most: int | None = None) -> list[int]:
        most = most or self.most_prompt_tokens
        if not isinstance(prompt, str):
            return list(prompt)
        checks.check_characters("prompt", [prompt], most)
        tokens: list[int] = self.vocabulary.encode(prompt, most, "prompt", adds_special=True).ids
        start = self.facts["config"].get("bos_token_id")
        return tokens if tokens or start is None else [start]

    def _job(self, prompt: Sequence[int], sampling: Sampling, param: str, *, has_grammar: bool) -> Job:
        if not prompt:
            raise RequestError(f"{param} has no tokens", param)
        if len(prompt) > self.most_prompt_tokens:
            message = f"the model takes at most {self.most_prompt_tokens} tokens, and {param} has {len(prompt)}"
            raise context_error(message, param)
        checks.check_tokens(param, prompt, (self.facts["source"] or self.facts)["vocabulary"])
        arguments = self._search_arguments(sampling, has_grammar=has_grammar)
        settings = settings_from(self.facts["config"], None, arguments)
        prompts = self._prompts(settings, torch.tensor([prompt]))
        start = prompts.tokens.shape[1]
        room = self.compiled.max_length - start
        if sampling.max_tokens is not None and sampling.max_tokens > room:
            raise context_error(
                f"the model's context has {self.compiled.max_length} tokens, so after the {start} of its prompt "
                f"max_tokens may be up to {room}, but it is {sampling.max_tokens}",
                "max_tokens",
            )
        length = sampling.max_tokens or self._default_length(settings, room)
        settings = replace(settings, max_new_tokens=length, num_return_sequences=sampling.n)
        return Job(self.facts, settings, prompts, Callbacks())

    def _search_arguments(self, sampling: Sampling, *, has_grammar: bool) -> dict[str, Any]:
        """The arguments of `generate` that mean what the request does. As in the protocol, it samples by default."""
        config = self.facts["config"]
        given = {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k", "min_p")}
        given["repetition_penalty"] = sampling.repetition_penalty
        arguments = {"temperature": config.get("temperature", 1.0), "top_k": config.get("top_k", 0)}
        arguments |= {name: value for name, value in given.items() if value is not None}
        arguments |= dict.fromkeys(_BANS if has_grammar else ())
        return arguments | {
            "do_sample": arguments["temperature"] >= LEAST_TEMPERATURE,
            "seed": secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64,
            "eos_token_id": self._ends,
            "num_beams": 1,
            "num_return_sequences": 1,
        }

    def _prompts(self, settings: Settings, tokens: Tensor) -> Prompts:
        return decoder_prompts(self.facts, settings, tokens, torch.ones_like(tokens))

    def _default_length(self, settings: Settings, room: int) -> int:
        return room

    def _grammar_of(self, schema: Json | None) -> Constraint | None:
        if schema is None:
            return None
        checks.check_schemas("response_format", [schema])
        return self._grammars.for_schema(schema)

    def _with_tools(self, order: Order, request: ChatRequest) -> Order:
        assert self._template is not None
        form = self._template.dialect.format
        choice = request.tool_choice
        is_named = isinstance(choice, NamedTool)
        tools = [each for each in request.tools if not is_named or choice == NamedTool(each.name)]
        or_else = request.schema if choice == "auto" else None
        if or_else is not None and form.marker is None:
            message = "this model's tool calls look like JSON answers, so with tools it takes no response_format"
            raise RequestError(message, "response_format")
        several = request.parallel_tool_calls and not is_named
        grammar = self._grammars.for_calls(tools, form, several=several, or_else=or_else)
        written = "".join((form.opening, form.middle, form.separator or "", form.closing))
        tokens = [each for each in self.vocabulary.special if self.vocabulary.added[each] in written]
        names = [each.name for each in tools]
        if choice == "auto" and or_else is None:
            return replace(order, calls=Calls(form, names, tokens, grammar))
        return replace(order, grammar=grammar, calls=Calls(form, names, tokens, None))

    def _stream(self, orders: Sequence[Order]) -> Stream:
        writers = [functools.partial(write, each) for each in orders]
        return Stream(engine_in(self.compiled), writers, sum(len(each.prompt) for each in orders))
