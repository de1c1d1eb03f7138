"""Wraps `encode` or `predict` of a model of sentence-transformers, to tell its `forward` what the call needs.

`forward` returns every token's state, which would keep padding from being skipped. But these methods pass on only part
of its result, so they say which part, and only that is computed.
"""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fusewright.hub.in_place.replacement import Arguments, CompiledMethod, Replacement
from fusewright.hub.in_place.snapshot import Snapshot
from fusewright.support import torch_private

# What each method takes from the features, unless it is given an `output_value`.
_USUAL_OUTPUTS = {"encode": "sentence_embedding", "predict": "scores"}
# Each call of those begins with these. They walk over all modules, which takes longer than to encode a sentence.
_PREPARATIONS = ("eval", "_resolve_inference_device")


@dataclass
class Encoding:
    """What is known of the call that is running. None stands for any feature, and for a model that may have changed."""

    model: Any = None
    output: str | None = None
    snapshot: Snapshot | None = None


_running: contextvars.ContextVar[Encoding | None] = contextvars.ContextVar("encoding", default=None)


def encoding_of(model: Any) -> Encoding:
    running = _running.get()
    return running if running is not None and running.model is model else Encoding()


def is_own(definition: object) -> bool:
    """Whether a function or class is the library's, so that what it reads is known."""
    return getattr(definition, "__module__", "").startswith("sentence_transformers.")


def method_of(model: Any) -> str:
    return "predict" if hasattr(type(model), "predict") else "encode"


def replace_encode(model: Any) -> None:
    """Does nothing for a subclass with methods of its own, which may read more."""
    name = method_of(model)
    if name not in vars(model) and all(is_own(getattr(type(model), each, None)) for each in (name, "_inference")):
        Encode.put_in(model, name)
        for each in _PREPARATIONS:
            if hasattr(model, each):
                _Preparation.put_in(model, each)


class Encode(Replacement):
    def output_of(self, args: tuple[Any, ...], kwargs: Arguments) -> str | None:
        """The feature that a call reads, or None if it may read any."""
        if "output_value" not in self.parameters:
            return _USUAL_OUTPUTS[self.name]
        given = dict(zip(self.parameters, args, strict=False)) | kwargs
        output: str | None = given.get("output_value", self.parameters["output_value"].default)
        return output

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = vars(self.model).get("forward")
        # A hook, or whatever has since been put round `forward`, could read any feature and change the model.
        if isinstance(forward, CompiledMethod) and not torch_private.has_hooks(self.model):
            encoding = Encoding(self.model, self.output_of(args, kwargs), forward.snapshot())
        else:
            encoding = Encoding()
        token = _running.set(encoding)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _running.reset(token)


class _Preparation(Replacement):
    """A method that `encode` skips if it had no effect the last time, and the model has not changed since."""

    def __init__(self, model: Any, name: str, previous: Callable[..., Any] | None) -> None:
        super().__init__(model, name, previous)
        self._last_call: tuple[Any, Any] = None, None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        encoding = encoding_of(self.model)
        call = encoding.snapshot, args, kwargs
        last, result = self._last_call
        if call == last:
            return result
        result = self.__wrapped__(*args, **kwargs)
        if encoding.snapshot is not None and encoding.snapshot.is_current():
            self._last_call = call, result
        else:
            encoding.snapshot = None
        return result
