"""Tells whether a model is still the one that was compiled.

Each call asks, so there are two levels. `is_current` only compares identities and marks, at the speed of C. When that
fails a new snapshot is taken, and its `structure` and `weights` say whether anything changed that matters.
"""

import ctypes
import enum
import itertools
import operator
import types
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusewright.support import torch_private

_VALUES = (type(None), bool, int, str, bytes, enum.Enum, torch.dtype, torch.device)
# What PyTorch keeps in each module, apart from its tensors and children.
_OF_PYTORCH = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
# The libraries set these as a model is called or saved, and no `forward` depends on them.
_BOOKKEEPING = frozenset(
    {
        *("_output_capturing_hooks_installed", "_is_hf_initialized", "generation_config", "name_or_path"),
        *("_name_or_path", "architectures", "transformers_version", "dtype", "_commit_hash"),
        *("_prompt_length_mapping", "_method_signature_cache", "_model_card_vars", "_model_card_text", "_model_config"),
        *("prompts", "default_prompt_name", "truncate_dim", "_similarity_fn_name", "_similarity"),
        "_similarity_pairwise",
    }
)
# transformers leaves these hooks behind once it has been asked for attentions. In other calls they do nothing.
_RECORDING_HOOKS = "transformers.utils.output_capturing"
_SAMPLES = 16


class StandIn:
    """An attribute that `optimize` has added, and which is no part of the model."""


class Snapshot:
    """A model at one moment.

    Code for one `structure` serves a model with an equal one, once it has the `weights`. `obstacle` says why no
    compiled code can stand in for the model, if none can.
    """

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self.obstacle: str | None = None
        self._dicts: list[dict[Any, Any]] = []
        self._collections: list[Collection[Any]] = []
        self._numbers: dict[int, int] = {}
        self._root = model
        self._saved = {id(each) for each in model.state_dict(keep_vars=True).values()}
        self._marks: list[_Mark] = []
        self.structure = self._describe(model)
        self.weights = [each.value for each in self._marks]
        # This also keeps alive whatever `structure` knows by its id.
        self._items = self._present_items()

    def is_current(self) -> bool:
        try:
            items = self._present_items()
        except RuntimeError:  # another thread is changing one of the dicts
            return False
        is_same = len(items) == len(self._items) and all(map(operator.is_, items, self._items))
        return is_same and all(map(_Mark.is_current, self._marks))

    def needs_gradients(self) -> bool:
        return any(each.requires_grad for each in self.tensors)

    def _present_items(self) -> list[Any]:
        return list(itertools.chain(*map(dict.values, self._dicts), *self._collections))

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, _VALUES):
            return type(value), value
        if isinstance(value, float):
            return repr(value)  # NaN differs from itself
        if isinstance(value, tuple):
            return tuple(map(self._describe, value))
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
            return self._describe_attributes(value, _BOOKKEEPING)
        return "object", id(value)

    def _describe_container(self, container: dict[Any, Any] | list[Any] | set[Any]) -> Hashable:
        if isinstance(container, dict):
            self._dicts.append(container)
            return tuple((key, self._describe(each)) for key, each in container.items())
        self._collections.append(container)
        parts = map(self._describe, container)
        return frozenset(parts) if isinstance(container, set) else tuple(parts)

    def _describe_attributes(self, owner: object, ignored: Collection[str]) -> Hashable:
        attributes = vars(owner)
        self._dicts.append(attributes)
        names = sorted(name for name, each in attributes.items() if not isinstance(each, StandIn))
        return type(owner), *((name, self._describe(attributes[name])) for name in names if name not in ignored)

    def _describe_module(self, module: nn.Module) -> Hashable:
        tables = torch_private.forward_hooks(module)
        self._dicts += tables
        hooks = (hook for table in tables for hook in table.values())
        # The root's hooks run round its `forward`, compiled or not.
        if module is not self._root and any(getattr(each, "__module__", None) != _RECORDING_HOOKS for each in hooks):
            self.obstacle = self.obstacle or f"a {type(module).__name__} in it has a forward hook"
        if module.training:
            self.obstacle = self.obstacle or "it is in training mode; call eval()"
        return self._describe_attributes(module, _OF_PYTORCH | _BOOKKEEPING)

    def _describe_tensor(self, tensor: Tensor) -> Hashable:
        marks = [_Mark(tensor, each) for each in torch_private.plain_tensors_in(tensor)]
        self.tensors.append(tensor)
        self._marks += marks
        # A state dict does not bring the values of any other.
        values = () if id(tensor) in self._saved else tuple(each.value for each in marks)
        return type(tensor), tensor.dtype, tensor.device, tensor.shape, values


class _Mark:
    """Shows an update of a tensor, or of the subclass that owns it, without reading all of it.

    PyTorch does not count writes through `.data` or NumPy, or a fused optimizer's. So this also keeps all the values
    of a vector, and a few of any larger tensor.
    """

    def __init__(self, owner: Tensor, tensor: Tensor) -> None:
        self._owner = owner
        self._tensor = tensor
        # While it is held, new values cannot come to lie at the same address.
        self._storage = tensor.untyped_storage()
        self._sampled = _sampled_memory(tensor)
        self.value = self._stamp(), self._sampled.tobytes()

    def _stamp(self) -> Hashable:
        stamp = torch_private.contents(self._tensor)
        return stamp if self._owner is self._tensor else (stamp, torch_private.version(self._owner))

    def is_current(self) -> bool:
        # The stamp has the address, so the samples are read only if they are still there.
        return self._stamp() == self.value[0] and self._sampled.tobytes() == self.value[1]


def _sampled_memory(tensor: Tensor) -> Any:
    """A view of some of a tensor's elements. `Tensor.numpy` would stop its storage from being resized."""
    if not (tensor.is_cpu and tensor.numel() and tensor.data_ptr()):
        return np.empty(0)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    memory = (ctypes.c_char * (span * tensor.itemsize)).from_address(tensor.data_ptr())
    elements = np.frombuffer(memory, f"V{tensor.itemsize}")
    # An odd step does not keep to one column.
    return elements if tensor.dim() < 2 else elements[:: (span // _SAMPLES) | 1]
