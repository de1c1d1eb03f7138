"""The tensors of the cache, and how a budget of bytes is divided between blocks and recurrent states."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusewright.generation.contract import LEAST_SIZE
from fusewright.generation.engine.memory import Copies
from fusewright.generation.engine.texts import blocks_for
from fusewright.support.errors import AllocationError, OptionError

# By default there is room for so many texts of the greatest length, unless that takes more than so many bytes,
# and always for the rows of one call.
_DEFAULT_TEXTS = 8
_MOST_DEFAULT_BYTES = 4 << 30
# A text's state is kept when it ends, beside that of the text that goes on from it.
_STATES_PER_TEXT = 2
_MOST_STATES = 256
# Each block has a count of holders, so even blocks that hold nothing are not free.
_MOST_BLOCKS = 1 << 24


class Entry(NamedTuple):
    """What one tensor holds for each block, or for each slot of states."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Stacks:
    """Tensors whose first dimension is `count`. Alike ones share memory, so that a copy takes few calls."""

    def __init__(self, entries: Sequence[Entry], count: int) -> None:
        self._bytes = []
        layers = {}
        for entry, number in collections.Counter(entries).items():
            with torch.inference_mode(False):
                stack = torch.empty(number, count, *entry.shape, dtype=entry.dtype, device="cpu")
                layers[entry] = iter(stack)
                self._bytes.append(stack.view(number, count, -1).view(torch.uint8).numpy())
        self.tensors = [next(layers[each]) for each in entries]

    def copy(self, copies: Copies) -> None:
        for source, destination in copies:
            for stack in self._bytes:
                np.copyto(stack[:, destination], stack[:, source])


class Cache:
    """Its memory is allocated at the first step, and is touched only as it fills."""

    def __init__(self, of_blocks: Sequence[Entry], of_states: Sequence[Entry], facts: Mapping[str, Any]) -> None:
        self._of_blocks = of_blocks
        self._of_states = of_states
        block_bytes = sum(each.nbytes for each in of_blocks)
        state_bytes = sum(each.nbytes for each in of_states)
        source = facts["source"] or {}
        # A text that starts within another's block copies that.
        for_one = blocks_for(facts["max_length"]) + 1 + blocks_for(source.get("results") or source.get("max_length", 0))
        least = for_one * block_bytes + _STATES_PER_TEXT * state_bytes
        budget = facts["cache_bytes"]
        if budget is None:
            budget = max(min(_DEFAULT_TEXTS * least, _MOST_DEFAULT_BYTES), facts["batch_size"] * least)
        if budget < least:
            raise OptionError(
                f"cache_bytes is {budget:,}, but one text of {facts['max_length']} tokens needs {least:,}; "
                "give at least that, or a smaller max_length"
            )
        self.states = min(budget // least * _STATES_PER_TEXT, _MOST_STATES) if state_bytes else 0
        left = budget - self.states * state_bytes
        self.blocks = min(left // block_bytes if block_bytes else self.states * for_one, max(_MOST_BLOCKS, for_one))
        assert self.blocks >= LEAST_SIZE
        self.nbytes = self.blocks * block_bytes + self.states * state_bytes

    @functools.cached_property
    def _stacks(self) -> tuple[_Stacks, _Stacks]:
        try:
            return _Stacks(self._of_blocks, self.blocks), _Stacks(self._of_states, self.states)
        except RuntimeError as error:
            raise AllocationError(f"cannot allocate a cache of {self.nbytes:,} bytes; lower cache_bytes") from error

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        """Those of the blocks, and then those of the states."""
        return [tensor for each in self._stacks for tensor in each.tensors]

    def copy(self, blocks: Copies, states: Copies) -> None:
        for stacks, copies in zip(self._stacks, (blocks, states), strict=True):
            stacks.copy(copies)
