"""An arena for one call, from the allocator of any device."""

import torch

from fusewright.runtime.arenas import Arena


class DeviceArena(Arena):
    """One call's memory for intermediates, in a tensor.

    It belongs to no pool of ours. PyTorch's allocator is the pool, and hands a block on only within the stream that had
    it.
    """

    def __init__(self, nbytes: int, device: torch.device | None) -> None:
        self._bytes = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self.nbytes = nbytes
        self.address = self._bytes.data_ptr()
        self._typed = {}

    def tensor(self, dtype: torch.dtype, sizes: tuple[int, ...], strides: tuple[int, ...], start: int) -> torch.Tensor:
        if dtype not in self._typed:
            self._typed[dtype] = self._bytes.view(dtype)
        return self._typed[dtype].as_strided(sizes, strides, start)
