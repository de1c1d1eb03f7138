"""Arenas for intermediates. Each belongs to one call in flight, whichever graph that runs."""

import contextlib
import weakref

import torch

from fusewright.runtime.pages import give_back, reusable_storage


class Arena:
    """One block of memory that holds the intermediates of a call."""

    def __init__(self, nbytes: int) -> None:
        self.storage = reusable_storage(nbytes)
        self.nbytes = nbytes
        self.address = self.storage.data_ptr()
        self._typed: dict[torch.dtype, torch.Tensor] = {}
        _all[id(self)] = self

    def tensor(self, dtype: torch.dtype, sizes: tuple[int, ...], strides: tuple[int, ...], start: int) -> torch.Tensor:
        if dtype not in self._typed:
            # An inference tensor could not be written by later calls made outside inference mode.
            with torch.inference_mode(False):
                self._typed[dtype] = torch.empty(0, dtype=dtype, device="cpu").set_(self.storage)
        return self._typed[dtype].as_strided(sizes, strides, start)


# Each change to this list is atomic, so calls need no lock. Native code appends to it by itself.
idle: list[Arena] = []
_all: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()


def acquire(nbytes: int) -> Arena:
    """Takes an arena of at least `nbytes`: the one released last, which is the warmest, or else a new one."""
    try:
        arena = idle.pop()
    except IndexError:
        return Arena(nbytes)
    if arena.nbytes >= nbytes:
        return arena
    _retire(arena)
    del arena
    return Arena(nbytes)


def release(arena: Arena) -> None:
    idle.append(arena)


def _retire(arena: Arena) -> None:
    """Frees an arena's pages and stops counting it, though a traceback may keep the object."""
    del _all[id(arena)]
    give_back(arena.storage)


def empty_cache() -> None:
    with contextlib.suppress(IndexError):
        while True:
            _retire(idle.pop())


def stats() -> dict[str, int]:
    held = [arena for each in _all.valuerefs() if (arena := each()) is not None]
    unused = set(idle)
    in_use = sum(arena.nbytes for arena in held if arena not in unused)
    return {"arenas": len(held), "arena_bytes": sum(arena.nbytes for arena in held), "arena_bytes_in_use": in_use}
