"""Arenas for intermediates. Each belongs to one call in flight, whichever graph that runs."""

import torch

from fusewright.runtime.counters import lock
from fusewright.runtime.pages import reusable_storage


class Arena:
    def __init__(self, nbytes: int) -> None:
        self._storage = reusable_storage(nbytes)
        self.nbytes, self.address = nbytes, self._storage.data_ptr()
        self._typed: dict[torch.dtype, torch.Tensor] = {}

    def as_type(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in self._typed:
            # An inference tensor could not be written by later calls made outside inference mode.
            with torch.inference_mode(False):
                self._typed[dtype] = torch.empty(0, dtype=dtype, device="cpu").set_(self._storage)
        return self._typed[dtype]


_idle: list[Arena] = []
_busy: set[Arena] = set()


def acquire(nbytes: int) -> Arena:
    """The arena released last, which is the warmest, replaced by a larger one if need be."""
    with lock:
        arena = _idle.pop() if _idle else None
        if arena is None or arena.nbytes < nbytes:
            del arena
            arena = Arena(nbytes)
        _busy.add(arena)
        return arena


def release(arena: Arena) -> None:
    with lock:
        _busy.remove(arena)
        _idle.append(arena)


def empty_cache() -> None:
    with lock:
        _idle.clear()


def stats() -> dict[str, int]:
    with lock:
        in_use = sum(arena.nbytes for arena in _busy)
        held = in_use + sum(arena.nbytes for arena in _idle)
        return {"arenas": len(_idle) + len(_busy), "arena_bytes": held, "arena_bytes_in_use": in_use}
