"""How the host learns of a bad index or a zero divisor, without a device assert and without draining the queue."""

from collections.abc import Callable, Sequence

import torch

from fusewright.gpu.device.streams import Stream
from fusewright.host.ir import Launch
from fusewright.runtime.tensors import fault_error


class Status:
    """A word of host memory for each launch that can fault. Kernels write it only when they do."""

    def __init__(self, launches: Sequence[Launch], stream: Stream) -> None:
        self._launches = launches
        self._tensor = stream.host_words(len(launches))
        self._words = self._tensor.numpy()
        self.address = self._tensor.data_ptr()
        self.waits: dict[torch.device, Callable[[], None]] = {}

    def settle(self) -> Exception | None:
        """Waits for the kernels that may write it, clears it, and returns the error for the first that did."""
        while self.waits:
            self.waits.popitem()[1]()
        if not any(self._words.data):
            return None
        first = int(self._words.nonzero()[0][0])
        error = fault_error(int(self._words[first]), self._launches[first].origins)
        self._words[:] = 0
        return error
