"""Counts the writes to a parameter through `.data`, which PyTorch does not.

`weight.data[token] = vector` is the usual way to set part of a matrix. To hash every weight in each call would take
longer than the call, so `Parameter.data` is made to note that it was read. Only such a parameter is hashed, and only
for as long as something may still write through what it gave.
"""

import ctypes
import functools
import inspect
import threading
import weakref
import zlib

import torch
from torch import Tensor, nn

from fusewright.support import torch_private

_OWN_DATA = inspect.getattr_static(Tensor, "data")
_lock = threading.RLock()


class Writes:
    """Those of one parameter. `count` is right after `settle`."""

    def __init__(self, parameter: Tensor) -> None:
        self.count = 0
        self._parameter = parameter
        self._checksum: int | None = None  # from when `.data` is read, until what it gave is gone
        self._users = 0

    def expose(self) -> None:
        with _lock:
            if self._checksum is None:
                self._checksum = self._present_checksum()
                self._users = self._present_users()
                _exposed.add(self)

    def settle(self) -> None:
        # Asked first, so that no write can come between the checksum and the end of the watch.
        is_hidden_again = self._present_users() <= self._users
        checksum = self._present_checksum()
        self.count += checksum != self._checksum
        self._checksum = None if is_hidden_again else checksum
        if is_hidden_again:
            _exposed.discard(self)

    def _present_checksum(self) -> int:
        storage = self._parameter.untyped_storage()
        if not storage.data_ptr():
            return 0
        storage = storage.cpu()
        return zlib.crc32((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))

    def _present_users(self) -> int:
        return int(torch_private.storage_use_count(torch_private.storage_id(self._parameter.untyped_storage())))


# By the `id` of a parameter, which its entry keeps alive.
_watched = weakref.WeakValueDictionary[int, Writes]()
_exposed = weakref.WeakSet[Writes]()


def writes_to(parameter: Tensor) -> Writes:
    """Counts from now on, for as long as the result is held."""
    _note_reads_of_data()
    return _watched.setdefault(id(parameter), Writes(parameter))


def settle() -> None:
    """Brings all counts up to date."""
    if _exposed:
        with _lock:
            for each in list(_exposed):
                each.settle()


def _data_of(parameter: Tensor) -> Tensor:
    if not torch.compiler.is_dynamo_compiling() and (writes := _watched.get(id(parameter))) is not None:
        writes.expose()
    data: Tensor = _OWN_DATA.__get__(parameter)
    return data


@functools.cache
def _note_reads_of_data() -> None:
    nn.Parameter.data = property(_data_of, _OWN_DATA.__set__)  # type: ignore[assignment]
