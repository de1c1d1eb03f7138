"""Stands in for the methods of a model of sentence-transformers.

Its `forward` is compiled whole, pooling included. That returns every token's state, which would keep padding from being
skipped. But `encode` and `predict` pass on only part of it, so they say which part, and only that is computed.
"""

import contextlib
import contextvars
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fusewright.hub.in_place.programs import ProgramMethod
from fusewright.hub.in_place.replacement import Arguments, NotCompiledError, Replacement
from fusewright.support import torch_private
from fusewright.support.errors import CaptureError

_TOKENS = "token_embeddings"
_MASK = "attention_mask"
_PROMPT_LENGTH = "prompt_length"
_EXCLUDE_PROMPT = "_exclude_prompt_from_mask"
# What each method takes from the features, unless it is given an `output_value`.
_USUAL_OUTPUTS = {"encode": "sentence_embedding", "predict": "scores"}
_TEXTS = (
    "The harbour was quiet before dawn, and the first boats went out with their lamps still lit.",
    "How long does it take to boil an egg?",
    "Prices rose by 3.2% in March, more slowly than most economists had expected.",
    "A small dog.",
)

# The model whose `encode` or `predict` is running, and the feature that it will read.
_reading: contextvars.ContextVar[tuple[Any, str | None]] = contextvars.ContextVar("reading", default=(None, None))


def _is_own(definition: object) -> bool:
    """Whether a function or class is the library's, so that what it reads is known."""
    return getattr(definition, "__module__", "").startswith("sentence_transformers.")


def _method_of(model: Any) -> str:
    return "predict" if hasattr(type(model), "predict") else "encode"


def replace_encode(model: Any) -> None:
    """Has `encode` or `predict` say what it reads, unless a subclass may read more."""
    name = _method_of(model)
    if name not in vars(model) and all(_is_own(getattr(type(model), each, None)) for each in (name, "_inference")):
        Encode.put_in(model, name)


class Encode(Replacement):
    """`encode` or `predict`, as they were."""

    def output_of(self, args: tuple[Any, ...], kwargs: Arguments) -> str | None:
        """The feature that a call reads, or None if it may read any."""
        if "output_value" in kwargs:
            return kwargs["output_value"]  # type: ignore[no-any-return]
        parameters = self.parameters
        if "output_value" not in parameters:
            return _USUAL_OUTPUTS[self.name]
        given = dict(zip(parameters, args, strict=False))
        return given.get("output_value", parameters["output_value"].default)  # type: ignore[no-any-return]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        token = _reading.set((self.model, self.output_of(args, kwargs)))
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _reading.reset(token)


@dataclass(frozen=True)
class _NewFeatures:
    """Runs a model, and returns the features that it added or replaced. With an `output`, others are left out."""

    output: str | None
    keywords: tuple[tuple[str, Any], ...]

    def __call__(self, model: Any, given: Arguments) -> Arguments:
        features = dict(given)
        with _taking_any_prompt(model, features):
            result = model.forward(features, **dict(self.keywords))
        if result is not features or not features.keys() >= given.keys():
            raise CaptureError("one of its modules does not pass on the features that it was given")
        features.pop(_PROMPT_LENGTH, None)
        new = {name: each for name, each in features.items() if name not in given or each is not given[name]}
        if self.output == _TOKENS:
            real = features[_MASK].bool()[..., None]
            return {name: new[name] for name in new.keys() & {_MASK}} | {_TOKENS: features[_TOKENS].where(real, 0)}
        return new if self.output is None else {self.output: features[self.output]}


@contextlib.contextmanager
def _taking_any_prompt(model: Any, features: Arguments) -> Iterator[None]:
    """Lets pooling leave out a prompt whose length is a tensor. Its own code branches on that, and on the mask."""
    length = features.get(_PROMPT_LENGTH)

    def without_prompt(mask: Tensor, _: int) -> Tensor:
        padding = mask.to(torch.int32).argmax(1, keepdim=True)
        return mask * (torch.arange(mask.size(1), device=mask.device) >= padding + length)

    with contextlib.ExitStack() as patches:
        if isinstance(length, Tensor):
            features[_PROMPT_LENGTH] = 1
            for pooling in _without_prompts(model):
                patches.enter_context(mock.patch.object(pooling, _EXCLUDE_PROMPT, without_prompt))
        yield


def _stages(module: Any) -> Iterator[Any]:
    """The modules that pass features on, in a model and in each of its routes."""
    for child in module.children():
        yield child
        for route in getattr(child, "sub_modules", {}).values():
            yield from _stages(route)


def _without_prompts(model: Any) -> list[Any]:
    return [each for each in _stages(model) if not getattr(each, "include_prompt", True)]


class SentenceForward(ProgramMethod):
    def _answer(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        keywords = dict(kwargs)
        features = args[0] if args else keywords.pop("input", None)
        if len(args) > 1 or not isinstance(features, MutableMapping):
            raise NotCompiledError("it was not given one dict of features")
        reader, output = _reading.get()
        # A hook could read any of them.
        is_known = reader is self.model and not torch_private.has_hooks(self.model)
        function = _NewFeatures(output if is_known else None, self._passed_on(keywords))
        features.update(self.run(function, self._arguments(features)))
        return features

    def compile_ahead(self) -> None:
        model = self.model
        name = _method_of(model)
        encode = vars(model).get(name)
        if isinstance(encode, Encode) and model.supports("text"):
            inputs = [(_TEXTS[1], each) for each in _TEXTS] if name == "predict" else list(_TEXTS)
            features = model.preprocess(inputs)
            moved = {key: each.to(model.device) if isinstance(each, Tensor) else each for key, each in features.items()}
            self.guess(_NewFeatures(encode.output_of((), {}), ()), self._arguments(moved), is_real=True)

    def _has_only_own_stages(self) -> bool:
        return _is_own(type(self.model).forward) and all(_is_own(type(each)) for each in _stages(self.model))

    def _passed_on(self, keywords: Arguments) -> tuple[tuple[str, Any], ...]:
        """The keywords that some module takes. `encode_query` passes a `task` to every model."""
        taken = self.model.get_model_kwargs() if keywords and _is_own(type(self.model).forward) else keywords
        passed = tuple(sorted((name, each) for name, each in keywords.items() if name in taken))
        for name, each in passed:
            if not isinstance(each, bool | int | float | str | None):
                raise NotCompiledError(f"{name} is a {type(each).__name__}")
        return passed

    def _arguments(self, features: MutableMapping[str, Any]) -> Arguments:
        """The features, such that one Program serves every prompt. Of the library's modules, only pooling reads it."""
        arguments = dict(features)
        if self._has_only_own_stages() and isinstance(length := arguments.get(_PROMPT_LENGTH, 0), int):
            arguments.pop(_PROMPT_LENGTH, None)
            if _without_prompts(self.model):
                arguments[_PROMPT_LENGTH] = torch.tensor(length, device=self.model.device)
        return arguments
