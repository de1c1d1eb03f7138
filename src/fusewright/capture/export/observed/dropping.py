"""Shows a model's Python what it would see if each size from data that it squeezes were 1."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from fusewright.capture.export.observed.state import tensors_in
from fusewright.capture.export.observed.watcher import Watcher, name_of
from fusewright.support import torch_private

# Marks the ops that only find or change the shape that Python sees. A comparison of graphs passes over them.
RESHAPED = "fusewright_reshaped"
# An int selects a view where a tensor selects a copy. Among the ranks, this says that the model could tell.
_SHARES_MEMORY = "shares memory"


def _reshaped(tensor: torch.Tensor, shape: Sequence[Any]) -> torch.Tensor:
    with fx_traceback.annotate({RESHAPED: True}):
        return tensor.new_empty(shape)


class DroppingWatcher(Watcher):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._affected: dict[int, torch.Tensor] = {}  # by id, all that comes of such a squeeze
        self._views: dict[int, tuple[torch.Tensor, int]] = {}  # for each that an int selects, its base and version

    def squeezed(self, result: torch.Tensor, dropped_shape: Sequence[Any]) -> torch.Tensor:
        result = _reshaped(result, dropped_shape)
        self._affected[id(result)] = result
        return result

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not any(id(each) in self._affected for each in tensors_in([args, *kwargs.values()])):
            return super().call(function, args, kwargs)
        for operand in tensors_in([args, *kwargs.values()]):
            base, version = self._views.get(id(operand), (None, None))
            if base is not None and torch_private.version(base) != version:
                self.ranks.append(_SHARES_MEMORY)
        is_indexing = function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
        result = self._index(function, *args) if is_indexing else super().call(function, args, kwargs)
        if args and id(args[0]) in self._views and name_of(function).endswith("_") and result is args[0]:
            self.ranks.append((_SHARES_MEMORY, id(result)))
        self._affected |= {id(each): each for each in tensors_in(result)}
        return result

    def _is_number(self, index: object) -> bool:
        return id(index) in self._affected and isinstance(index, torch.Tensor) and index.dim() == 0

    def _index(self, function: Any, tensor: torch.Tensor, index: Any, *values: Any) -> Any:
        """Python takes an index of no dimensions for an int. So does a run op by op, and it needs no other graph."""
        parts = index if isinstance(index, tuple) else (index,)
        if not any(map(self._is_number, parts)):
            return super().call(function, (tensor, index, *values), {})
        vectors = tuple(_reshaped(each, [1]) if self._is_number(each) else each for each in parts)
        # What `x[index] += y` writes into the view, it then stores anyway.
        self.ranks[:] = [each for each in self.ranks if each not in [(_SHARES_MEMORY, id(value)) for value in values]]
        values = tuple(_reshaped(each, []) if id(each) in self._affected else each for each in values)
        result = super().call(function, (tensor, vectors, *values), {})
        if result is None:
            return None
        with fx_traceback.annotate({RESHAPED: True}):
            selected = tensor[tuple(0 if self._is_number(each) else each for each in parts)]
        view = _reshaped(result, selected.shape)
        self._views[id(view)] = tensor, torch_private.version(tensor)
        return view
