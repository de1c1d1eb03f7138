"""Makes an engine of a compiled step."""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusewright.generation.contract import FIRST_CACHE_ARGUMENT, Sources
from fusewright.generation.engine.cache import Cache, Entry
from fusewright.generation.engine.engine import Engine
from fusewright.generation.engine.runner import Runner
from fusewright.generation.reads import Logits
from fusewright.ir.algebra.index import Symbol
from fusewright.ir.buffer import Strided
from fusewright.program.sizes import Symbols
from fusewright.runtime.outputs import SMALLEST_POOLED
from fusewright.serving.executable import Executable
from fusewright.serving.instance import Instance


class _RoomForLogits:
    """Memory that is used again, since new pages would cost more than a step.

    The runtime's pool would keep a buffer for each number of rows, and cannot take back one that NumPy has seen.
    """

    def __init__(self) -> None:
        self._idle: list[Logits] = []

    def take(self, shape: tuple[int, ...]) -> Tensor:
        count = math.prod(shape)
        buffer = self._idle.pop() if self._idle else None
        if buffer is None or len(buffer) < count:
            buffer = np.empty(1 << (count - 1).bit_length(), np.float32)
        part = buffer[:count].reshape(shape)
        # The tensor, and so each row of it that a search holds, keeps the part alive.
        weakref.finalize(part, self._idle.append, buffer).atexit = False
        return torch.from_numpy(part)


def _shape_of_logits(executable: Executable, symbols: Symbols) -> tuple[int, ...] | None:
    """None unless its kernels can write them straight into a dense tensor."""
    result = executable.results[0]
    if not isinstance(result, Strided) or 0 not in executable.filled or tuple(result.strides) != (result.sizes[1], 1):
        return None
    rows, words = result.sizes
    count = symbols.get(executable.plan.names.get(rows.name, "")) if isinstance(rows, Symbol) else rows
    return (count, words) if isinstance(count, int) and isinstance(words, int) else None


def engine_of(instance: Instance, facts: Mapping[str, Any]) -> Engine:
    slots: Any = instance.model.signature.slots
    # Where each symbol can be read off the arguments.
    places = {
        size.name: (at, dim)
        for at, slot in enumerate(slots)
        for dim, size in enumerate(slot.sizes)
        if isinstance(size, Symbol)
    }

    room = _RoomForLogits()

    def bind(arguments: list[Tensor]) -> Callable[[], Tensor]:
        symbols = {name: arguments[at].size(dim) for name, (at, dim) in places.items()}
        executable, run = instance.trusted_runner(symbols)
        shape = _shape_of_logits(executable, symbols)
        if shape is None or math.prod(shape) * torch.float32.itemsize < SMALLEST_POOLED:
            return lambda: run(arguments.copy())[0]
        return lambda: run(arguments.copy(), (room.take(shape),))[0]

    blocks = facts["cache_tensors"]
    held = slots[FIRST_CACHE_ARGUMENT:][: blocks + facts["state_tensors"]]
    entries = [Entry(tuple(each.sizes[1:]), each.dtype) for each in held]
    cache = Cache(entries[:blocks], entries[blocks:], facts)
    reads_features = facts["source"] is not None and facts["source"]["kind"] == "features"
    features = Sources(*slots[-len(Sources._fields) :]).inputs.dtype if reads_features else None
    return Engine(Runner(bind, cache, facts, features), facts)
