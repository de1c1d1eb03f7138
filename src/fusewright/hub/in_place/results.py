"""Takes a model's result apart into what a Program can return, and puts it together again.

Unlike a pytree, this opens the caches of transformers, which are plain objects.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fusewright.support.errors import CaptureError

Builder = Callable[[Iterator[Any]], Any]

_CONSTANTS = (type(None), bool, float, str, type, torch.dtype, torch.device)


def _is_leaf(value: object) -> bool:
    return isinstance(value, torch.Tensor | torch.SymInt) or type(value) is int


def _is_cache(value: object) -> bool:
    return any(each.__module__ == "transformers.cache_utils" for each in type(value).__mro__)


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if _is_cache(value):
        return dict(vars(value))
    raise CaptureError(f"its result holds a {type(value).__name__}")


def leaves_of(result: Any) -> list[Any]:
    """The tensors and integers in a result, in order."""
    if _is_leaf(result):
        return [result]
    if isinstance(result, _CONSTANTS):
        return []
    return [leaf for part in _parts(result).values() for leaf in leaves_of(part)]


def builder_of(result: Any) -> Builder:
    """A function that makes a result like this one from other leaves. It keeps none of this one's."""
    if _is_leaf(result):
        return next
    if isinstance(result, _CONSTANTS):
        return lambda _: result
    builders = {key: builder_of(part) for key, part in _parts(result).items()}
    join = _joiner(result)
    return lambda leaves: join({key: build(leaves) for key, build in builders.items()})


def _joiner(value: Any) -> Callable[[dict[Any, Any]], Any]:
    kind = type(value)
    if kind in (tuple, list):
        return lambda parts: kind(parts.values())
    if isinstance(value, tuple):
        return lambda parts: kind(*parts.values())
    if kind is dict:
        return lambda parts: parts
    if isinstance(value, Mapping):
        return lambda parts: kind(**parts)
    empty = copy.copy(value)
    vars(empty).clear()

    def cache_of(attributes: dict[str, Any]) -> Any:
        cache = copy.copy(empty)
        vars(cache).update(attributes)
        return cache

    return cache_of
