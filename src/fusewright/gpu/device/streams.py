"""All that a call asks of PyTorch's GPU runtime. ROCm builds answer to `torch.cuda` too."""

import contextlib
import statistics
from collections.abc import Callable, Iterable

import torch

_TIMED_RUNS = 7
# Clearing this empties the GPU's cache, and keeps the GPU busy while the launch behind it is issued.
_FLUSH_BYTES = 128 << 20


class Stream:
    """A device's current stream, as one call finds it. This base stands for the CPU, where nothing is queued."""

    handle = 0

    @property
    def is_capturing(self) -> bool:
        return False

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """Makes its device the current one."""
        return contextlib.nullcontext()

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for what has been queued so far."""
        return lambda: None

    def host_words(self, count: int) -> torch.Tensor:
        """Zeroed host memory that kernels can write."""
        return torch.zeros(count, dtype=torch.int32, device="cpu")


class GpuStream(Stream):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_current = torch.cuda.current_device() == device.index
        self._stream = torch.cuda.current_stream(device)
        self.handle = self._stream.cuda_stream

    @property
    def is_capturing(self) -> bool:
        with self.selected():
            return is_capturing()

    def selected(self) -> contextlib.AbstractContextManager[object]:
        return super().selected() if self._is_current else torch.cuda.device(self._device)

    def mark(self) -> Callable[[], None]:
        wait: Callable[[], None] = self._stream.record_event().synchronize
        return wait

    def host_words(self, count: int) -> torch.Tensor:
        return super().host_words(count).pin_memory()

    def device_name(self) -> str:
        return torch.cuda.get_device_name(self._device)

    def seconds(self, launch: Callable[[], None]) -> float:
        """The median time that the GPU spends on a launch whose data is not in its cache."""
        flushed = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=self._device)
        spans = []
        for _ in range(_TIMED_RUNS):
            flushed.zero_()
            start = self._stream.record_event(torch.cuda.Event(enable_timing=True))
            launch()
            spans.append((start, self._stream.record_event(torch.cuda.Event(enable_timing=True))))
        self._stream.synchronize()
        return float(statistics.median(start.elapsed_time(stop) for start, stop in spans)) / 1000


def is_capturing() -> bool:
    """Whether the current device's current stream is being captured into a graph."""
    return torch.cuda.is_current_stream_capturing()


def new_event(device: torch.device) -> torch.Event:
    """An event whose `record()` marks the current device's current stream."""
    return torch.Event(device)


def drain(devices: Iterable[torch.device]) -> None:
    """Waits for what is queued on the current streams of these devices."""
    for device in devices:
        torch.cuda.current_stream(device).synchronize()


class Turns:
    """Orders the calls that share some memory, whichever streams they come on. They must not overlap on the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last = torch.cuda.current_stream(device)

    def take(self) -> torch.cuda.Stream:
        """Returns the current stream, which first waits for that of the previous call."""
        stream = torch.cuda.current_stream(self._device)
        if stream != self._last:
            stream.wait_stream(self._last)
            self._last = stream
        return stream


def without_autocast() -> contextlib.AbstractContextManager[object]:
    """Disables autocast on the GPU, if it is on. Disabling it where there is no GPU would warn."""
    return torch.autocast("cuda", enabled=False) if torch.is_autocast_enabled("cuda") else contextlib.nullcontext()
