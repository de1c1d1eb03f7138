"""Stands in for `generate` of a transformers model, with a Generator."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.capture.export.export import present_autocast
from fusewright.generation.generator import Generator, engine_in, facts_in
from fusewright.generation.search.call import facts_of, prepare
from fusewright.generation.search.settings import DEFAULT_NEW_TOKENS, entries_of
from fusewright.hub import sizes
from fusewright.hub.in_place.replacement import Arguments, CompiledMethod, NotCompiledError, wholly_in_eager
from fusewright.support import torch_private
from fusewright.support.errors import ArgumentError
from fusewright.support.precision import Precision

# The cache is in proportion to the longest text, so that starts small and grows when a call needs it to.
_FIRST_LENGTH = 2048
_GROWTH = 4
_LONGEST_UNSTATED = 131072
# A Generator does the work of these methods, as these modules define them.
_SEARCHING = ("generate", "_sample", "_beam_search", "_get_logits_processor", "_get_stopping_criteria")
_KNOWN_SEARCHES = ("transformers.generation.utils", "transformers.models.whisper.generation_whisper")


class Compiled(NamedTuple):
    generator: Generator
    asked_length: int  # it has less room if the model's table of positions is shorter


class Generate(CompiledMethod[Compiled]):
    def _in_eager(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        """Otherwise a step that is given no cache would compile `forward`, and use its quantised weights."""
        with wholly_in_eager(self.model):
            return super()._in_eager(args, kwargs)

    def compile_ahead(self) -> None:
        try:
            self._check_search()
            self._generator(1)
        except NotCompiledError as error:
            self.report(str(error))

    def _answer(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        self._check_search()
        if present_autocast():
            raise NotCompiledError("it is called under autocast")
        arguments = self.by_name(args, kwargs)
        if "seed" in arguments:
            raise NotCompiledError("only a Generator takes a seed")
        self.catch_up()
        try:
            config = entries_of(self.model.generation_config)
            given = arguments.get("generation_config")
            settings = config | ({} if given is None else entries_of(given)) | arguments
            if settings.get("return_dict_in_generate"):
                raise NotCompiledError("return_dict_in_generate asks for transformers' own cache")
            generator = self._generator(_length_of(settings, self.model.config.is_encoder_decoder))
            # Rows beyond the cache only wait their turn, and the config may have changed.
            facts = {**facts_in(generator), **facts_of(self.model), "config": config, "batch_size": sys.maxsize}
            call = prepare(facts, None, arguments.pop("attention_mask", None), arguments)
        except ArgumentError as error:
            raise NotCompiledError(f"a Generator refuses the call: {error}") from error
        with torch.no_grad():
            return engine_in(generator).run(call.search, call.streamer, runs_user_code=call.runs_user_code)

    def _check_search(self) -> None:
        """Raises if the model generates in a way of its own, as one with a tuned prompt does."""
        model = self.model
        if torch_private.has_hooks(model):
            raise NotCompiledError("it has a forward hook")
        if self.previous is not None:
            raise NotCompiledError("its generate had already been replaced")
        for name in _SEARCHING:
            if getattr(type(model), name).__module__ not in _KNOWN_SEARCHES:
                raise NotCompiledError(f"it has its own {name}")
        for name, each in vars(model).items():
            hides_method = callable(each) and hasattr(type(model), name) and name not in ("forward", "generate")
            if hides_method and getattr(each, "__func__", None) is not getattr(type(model), name):
                raise NotCompiledError(f"its {name} has been replaced")

    def _generator(self, needed: int) -> Generator:
        """One with room for so many tokens, or for as many as the model has positions."""
        longest = sizes.most_tokens(self.model) or _LONGEST_UNSTATED
        if needed > longest + DEFAULT_NEW_TOKENS:
            raise NotCompiledError(f"the text could grow beyond {longest} tokens")
        length = _FIRST_LENGTH
        while length < needed:
            length *= _GROWTH
        length = min(length, longest)

        def make(twin: Any) -> Compiled:
            return Compiled(Generator.compile(twin, length, quantize=self.quantize), length)

        def has_room(compiled: Compiled) -> bool:
            return compiled.asked_length >= length or compiled.generator.max_length < compiled.asked_length

        kind = Precision.in_force()
        compiled = self.code.get(kind)
        if compiled is None or not has_room(compiled):
            compiled = self.compile(kind, make, has_room)
        return compiled.generator

    def _load_weights(self, code: Compiled) -> None:
        code.generator.load_state_dict(self.model.state_dict())


def _length_of(settings: Mapping[str, Any], has_encoder: bool) -> int:
    """The most tokens that a call's text or its encoder may have."""
    given = max(_tokens_in(settings.get(name)) for name in ("inputs", "input_ids"))
    if not has_encoder:
        return _grown(given, settings)
    # A start token may be put before the decoder's own.
    return max(given, _grown(1 + _tokens_in(settings.get("decoder_input_ids")), settings))


def _tokens_in(rows: object) -> int:
    return rows.size(1) if isinstance(rows, Tensor) and rows.dim() == 2 else 1


def _grown(prompt: int, settings: Mapping[str, Any]) -> int:
    if isinstance(new := settings.get("max_new_tokens"), int):
        return prompt + new
    if isinstance(whole := settings.get("max_length"), int):
        return max(prompt, whole)
    return prompt + DEFAULT_NEW_TOKENS
