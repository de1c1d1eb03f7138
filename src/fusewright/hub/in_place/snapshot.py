"""Tells whether a model is still the one that was compiled.

Each call asks, so there are two levels. `is_current` only compares identities and marks, at the speed of C. When that
fails a new snapshot is taken, and its `structure` and `weights` say whether anything changed that matters.
"""

import ctypes
import enum
import itertools
import operator
import types
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusewright.hub.in_place import data_writes
from fusewright.support import torch_private

_VALUES = (type(None), bool, int, str, bytes, enum.Enum, torch.dtype, torch.device)
# What PyTorch keeps in each module, apart from its tensors and children.
_OF_PYTORCH = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
# The libraries set these as a model is called or saved, and no `forward` depends on them.
_OF_CONFIGS = {"_name_or_path", "architectures", "transformers_version", "dtype", "_commit_hash"}
_OF_MODULES = {
    *_OF_PYTORCH,
    *("_output_capturing_hooks_installed", "_is_hf_initialized", "generation_config", "name_or_path"),
    *("_prompt_length_mapping", "_method_signature_cache", "_model_card_vars", "_model_card_text", "_model_config"),
    "_previous_max_cache_length",
}
# sentence-transformers reads these before or after its `forward`.
_OF_ROOTS = {
    *_OF_MODULES,
    *("prompts", "default_prompt_name", "truncate_dim", "activation_fn"),
    *("_similarity_fn_name", "_similarity", "_similarity_pairwise"),
}
# transformers leaves these hooks behind once it has been asked for attentions. In other calls they do nothing.
_RECORDING_HOOKS = "transformers.utils.output_capturing"
_LIBRARIES = ("fusewright", "torch", "transformers", "sentence_transformers", "peft")
_SAMPLES = 16


def is_of_library(namespace: dict[str, Any]) -> bool:
    """Whether these globals are a module's that is not the user's own."""
    return namespace.get("__name__", "").partition(".")[0] in _LIBRARIES


class StandIn:
    """An attribute that `optimize` has added, and which is no part of the model."""

    previous: Callable[..., Any] | None  # the attribute that it took the place of


class Snapshot:
    """A model at one moment.

    Code for one `structure` serves a model with an equal one, once it has the `weights`. `hooked` is a module inside it
    that has a forward hook.
    """

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self.hooked: nn.Module | None = None
        self.is_training = False
        self._has_users_function = False
        self._watch = _Watch()
        self._numbers: dict[int, int] = {}
        self._root = model
        self._registered = set(map(id, model.modules()))
        description = self._describe(model)
        # Such a function may reach weights by itself, and compiled code then does not know their names.
        saved = () if self._has_users_function else set(map(id, model.state_dict(keep_vars=True).values()))
        self._weights = _Marks([each for each in self.tensors if id(each) in saved])
        # A state dict does not bring new values for these, so they count as structure.
        self._others = _Marks([each for each in self.tensors if id(each) not in saved])
        self.structure = description, self._others.value
        self.weights = self._weights.value

    def is_current(self) -> bool:
        return self._watch.is_current() and self._weights.is_current() and self._others.is_current()

    def needs_gradients(self) -> bool:
        return any(each.requires_grad for each in self.tensors)

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, _VALUES):
            return type(value).__name__, value
        if isinstance(value, float):
            return repr(value)  # NaN differs from itself
        if isinstance(value, tuple):
            return tuple(map(self._describe, value))
        if isinstance(value, StandIn):
            return self._describe(value.previous)
        if isinstance(value, types.FunctionType):
            self._has_users_function |= not is_of_library(value.__globals__)
        if isinstance(value, types.MethodType):
            return id(value.__func__), id(value.__self__)
        if isinstance(value, Tensor | nn.Module):
            # Their numbers show which are tied.
            if id(value) in self._numbers:
                return self._numbers[id(value)]
            self._numbers[id(value)] = len(self._numbers)
            return self._describe_tensor(value) if isinstance(value, Tensor) else self._describe_module(value)
        if isinstance(value, dict | list | set):
            return self._describe_container(value)
        # Of other objects, only the configs of transformers and of peft are changed in place to change a model.
        if hasattr(type(value), "get_text_config") or hasattr(type(value), "peft_type"):
            return self._describe_attributes(value, _OF_CONFIGS)
        return "object", id(value)  # which no other can take, since the watch holds it

    def _describe_container(self, container: dict[Any, Any] | list[Any] | set[Any]) -> Hashable:
        self._watch.add_container(container)
        if isinstance(container, dict):
            return tuple((key, self._describe(each)) for key, each in container.items())
        parts = map(self._describe, container)
        return frozenset(parts) if isinstance(container, set) else tuple(parts)

    def _describe_attributes(self, owner: object, ignored: Collection[str]) -> Hashable:
        attributes = vars(owner)
        names = sorted(name for name in attributes if name not in ignored)
        self._watch.add_attributes(attributes, names)
        return type(owner), *((name, self._describe(attributes[name])) for name in names)

    def _describe_module(self, module: nn.Module) -> Hashable:
        tables = torch_private.forward_hooks(module)
        for table in tables:
            self._watch.add_container(table)
        self._watch.add_attributes(vars(module), ["training"])
        hooks = (hook for table in tables for hook in table.values())
        # The root's hooks run round its `forward`, compiled or not.
        if module is not self._root and any(getattr(each, "__module__", None) != _RECORDING_HOOKS for each in hooks):
            self.hooked = module
        attributes = self._describe_attributes(module, _OF_ROOTS if module is self._root else _OF_MODULES)
        if id(module) not in self._registered:  # `eval` does not reach it, so it is compiled in the mode that it has
            return attributes, module.training
        self.is_training |= module.training
        return attributes

    def _describe_tensor(self, tensor: Tensor) -> Hashable:
        self.tensors.append(tensor)
        return type(tensor), tensor.dtype, tensor.device, tensor.shape


class _Watch:
    """Shows that a container or an attribute holds another object. It keeps alive those that they held."""

    def __init__(self) -> None:
        self._sized: list[Collection[Any]] = []
        self._sizes: list[int] = []
        self._filled: list[Collection[Any]] = []
        self._items: list[Any] = []
        self._namespaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._attributes: list[Any] = []

    def add_container(self, container: Collection[Any]) -> None:
        self._add_size(container)
        if container:
            items = container.values() if isinstance(container, dict) else container
            self._filled.append(items)
            self._items += items

    def add_attributes(self, namespace: dict[str, Any], names: Sequence[str]) -> None:
        self._add_size(namespace)
        self._namespaces += [namespace] * len(names)
        self._names += names
        self._attributes += [namespace[name] for name in names]

    def _add_size(self, container: Collection[Any]) -> None:
        self._sized.append(container)
        self._sizes.append(len(container))

    def is_current(self) -> bool:
        items = itertools.chain.from_iterable(self._filled)
        attributes = map(operator.getitem, self._namespaces, self._names)
        try:
            return (
                list(map(len, self._sized)) == self._sizes
                and all(map(operator.is_, items, self._items))
                and all(map(operator.is_, attributes, self._attributes))
            )
        except (KeyError, RuntimeError):  # an attribute is gone, or another thread is changing a dict
            return False


class _Marks:
    """Shows an update of some tensors without reading all of them.

    PyTorch does not count writes through `.data` or NumPy, or a fused optimizer's. So this counts a parameter's through
    `.data`, and keeps all the values of a vector and a few of any larger tensor.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._plain = [inner for each in tensors for inner in torch_private.plain_tensors_in(each)]
        subclasses = [each for each in tensors if not torch_private.is_plain(each)]
        self._counted = [each for each in (*self._plain, *subclasses) if not each.is_inference()]
        # While these are held, new values cannot come to lie at the same address.
        self._storages = [each.untyped_storage() for each in self._plain]
        self._sampled = list(map(_sampled_memory, self._plain))
        self._writes = [data_writes.writes_to(each) for each in self._plain if each.dim() > 1]
        self._stamps = self._present_stamps()
        self._samples = self._present_samples()
        self.value = self._stamps, self._samples

    def _present_stamps(self) -> tuple[int, ...]:
        data_writes.settle()
        counts = [each.count for each in self._writes]
        return *map(Tensor.data_ptr, self._plain), *torch_private.versions(self._counted), *counts

    def _present_samples(self) -> tuple[bytes, ...]:
        return tuple(map(np.ndarray.tobytes, self._sampled))

    def is_current(self) -> bool:
        # The stamps have the addresses, so the samples are read only if they are still there.
        return self._present_stamps() == self._stamps and self._present_samples() == self._samples


def _sampled_memory(tensor: Tensor) -> Any:
    """A view of some of a tensor's elements. `Tensor.numpy` would stop its storage from being resized."""
    if not (tensor.is_cpu and tensor.numel() and tensor.data_ptr()):
        return np.empty(0)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (ctypes.c_char * (span * tensor.itemsize)).from_address(tensor.data_ptr())
    elements = np.frombuffer(memoryview(memory), f"u{min(tensor.itemsize, 8)}")
    # An odd step does not keep to one column.
    return elements if tensor.dim() < 2 else elements[:: (span // _SAMPLES) | 1]
