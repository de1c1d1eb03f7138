"""Writes the file of weights, which the runtime maps and kernels read where it lies.

    "FWEIGHTS" | a SHA-256 of the parts | padding | the state | each weight

Each part starts on a cache line. Equal contents are stored once.
"""

import hashlib
from collections.abc import Iterable
from typing import BinaryIO

import torch

from fusewright.llvm.builder import CACHE_LINE

_MAGIC = b"FWEIGHTS"


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes from its first element to its last."""
    if not tensor.numel():
        return memoryview(b"")
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided([span], [1]).view(torch.uint8).numpy().data


class WeightsFile:
    """`known_words` has the offset and value of each int64 that says how much of the file a kernel reads."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._whole = file, hashlib.sha256()
        self._offsets: dict[bytes, int] = {}
        self.known_words: dict[int, int] = {}
        self.nbytes = file.write(bytes(CACHE_LINE))

    def append(self, tensor: torch.Tensor) -> int:
        """Returns its offset, which is the end of the file until now."""
        content = memory_of(tensor)
        return self._write(content, hashlib.sha256(content).digest())

    def add(self, tensor: torch.Tensor) -> int:
        """Returns its offset, which may be that of an earlier one."""
        content = memory_of(tensor)
        if (digest := hashlib.sha256(content).digest()) not in self._offsets:
            self._offsets[digest] = self._write(content, digest)
        return self._offsets[digest]

    def add_packed(self, packed: torch.Tensor) -> int:
        offset = self.add(packed)
        self.known_words[offset] = int(packed[:8].view(torch.int64))
        return offset

    def _write(self, content: memoryview, digest: bytes) -> int:
        offset = self.nbytes
        self.nbytes += self._file.write(content) + self._file.write(bytes(-len(content) % CACHE_LINE))
        self._whole.update(digest)
        return offset

    def finish(self, code: Iterable[bytes]) -> bytes:
        """Returns the identity that the library must ask for.

        It covers the library's `code` too. A process that still holds an earlier build's library then refuses this
        file even if the weights are the same, and does not go on with the old model.
        """
        for part in code:
            self._whole.update(hashlib.sha256(part).digest())
        self._file.seek(0)
        self._file.write(_MAGIC + (identity := self._whole.digest()))
        return identity
