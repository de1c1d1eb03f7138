"""Stands in for `forward` of a model of sentence-transformers, which is compiled whole, pooling included."""

import contextlib
import functools
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fusewright.hub.in_place.encoding import Encode, encoding_of, is_own, method_of
from fusewright.hub.in_place.programs import ProgramMethod
from fusewright.hub.in_place.replacement import Arguments, NotCompiledError
from fusewright.support.errors import CaptureError

_TOKENS = "token_embeddings"
_SENTENCE = "sentence_embedding"
_MASK = "attention_mask"
_PROMPT_LENGTH = "prompt_length"
_TEXTS = (
    "The harbour was quiet before dawn, and the first boats went out with their lamps still lit.",
    "How long does it take to boil an egg?",
    "Prices rose by 3.2% in March, more slowly than most economists had expected.",
    "A small dog.",
)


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
            # `truncate_dim` cuts the sentence's embedding, whatever is asked for.
            others = {name: each for name, each in new.items() if name in (_MASK, _SENTENCE)}
            return others | {_TOKENS: features[_TOKENS].where(real, 0)}
        return new if self.output is None else {self.output: features[self.output]}


@contextlib.contextmanager
def _taking_any_prompt(model: Any, features: Arguments) -> Iterator[None]:
    """Lets pooling leave out a prompt whose length is a tensor. Its own code branches on that, and on the mask."""
    length = features.get(_PROMPT_LENGTH)

    def without_prompt(prompt: Tensor, mask: Tensor, _: int) -> Tensor:
        padding = mask.to(torch.int32).argmax(1, keepdim=True)
        return mask * (torch.arange(mask.size(1), device=mask.device) >= padding + prompt)

    with contextlib.ExitStack() as patches:
        if isinstance(length, Tensor):
            features[_PROMPT_LENGTH] = 1
            exclude = functools.partial(without_prompt, length)
            for pooling in _without_prompts(model):
                patches.enter_context(mock.patch.object(pooling, "_exclude_prompt_from_mask", exclude))
        yield


def _stages(module: Any) -> Iterator[Any]:
    """The modules that pass features on, in a model and in each of its routes."""
    for child in module.children():
        yield child
        for route in dict(child.named_children()).get("sub_modules", {}).values():
            yield from _stages(route)


def _without_prompts(model: Any) -> list[Any]:
    return [each for each in _stages(model) if not vars(each).get("include_prompt", True)]


class SentenceForward(ProgramMethod):
    def _answer(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        keywords = dict(kwargs)
        features = args[0] if args else keywords.pop("input", None)
        if len(args) > 1 or not isinstance(features, MutableMapping):
            raise NotCompiledError("it was not given one dict of features")
        encoding = encoding_of(self.model)
        function = _NewFeatures(encoding.output, self._passed_on(keywords))
        features.update(self.run(function, self._arguments(features), encoding.snapshot))
        return features

    def compile_ahead(self) -> None:
        model = self.model
        name = method_of(model)
        encode = vars(model).get(name)
        if isinstance(encode, Encode) and model.supports("text"):
            inputs = [(_TEXTS[1], each) for each in _TEXTS] if name == "predict" else list(_TEXTS)
            features = model.preprocess(inputs)
            moved = {key: each.to(model.device) if isinstance(each, Tensor) else each for key, each in features.items()}
            self.guess(_NewFeatures(encode.output_of((), {}), ()), self._arguments(moved), is_real=True)

    def _has_only_own_stages(self) -> bool:
        return is_own(type(self.model).forward) and all(is_own(type(each)) for each in _stages(self.model))

    def _passed_on(self, keywords: Arguments) -> tuple[tuple[str, Any], ...]:
        """The keywords that some module takes. `encode_query` passes a `task` to every model."""
        taken = self.model.get_model_kwargs() if keywords and is_own(type(self.model).forward) else keywords
        passed = tuple(sorted((name, each) for name, each in keywords.items() if name in taken))
        for name, each in passed:
            if not isinstance(each, bool | int | float | str | None):
                raise NotCompiledError(f"{name} is a {type(each).__name__}")
        return passed

    def _arguments(self, features: MutableMapping[str, Any]) -> Arguments:
        """The features, such that one Program serves every prompt. Of the library's modules, only pooling reads it."""
        arguments = dict(features)
        leaves_out_prompts = bool(_without_prompts(self.model))
        matters = leaves_out_prompts or _PROMPT_LENGTH in arguments
        if matters and self._has_only_own_stages() and isinstance(length := arguments.get(_PROMPT_LENGTH, 0), int):
            arguments.pop(_PROMPT_LENGTH, None)
            if leaves_out_prompts:
                arguments[_PROMPT_LENGTH] = torch.tensor(length, device=self.model.device)
        return arguments
