"""Replays a call of fixed sizes as a CUDA graph, or on ROCm a HIP graph."""

import gc
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright.support import torch_private

# PyTorch allows one capture at a time.
_capturing = threading.Lock()


class CapturedCall:
    """One call, captured as a graph. That works on memory of its own, so arguments are copied in and results out."""

    def __init__(self, run: Callable[[list[Any]], list[Any]], inputs: list[torch.Tensor], stream_handle: int) -> None:
        """Captures without running anything. `run` must have run on `inputs` in this thread, to set libraries up.

        The stream must be one that nothing else uses, because a library's workspace belongs to a stream.
        """
        self._inputs = inputs
        self._graph = torch.cuda.CUDAGraph()
        current = torch.cuda.current_stream()
        side = torch.cuda.ExternalStream(stream_handle)
        side.wait_stream(current)
        with _capturing, torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(side):
            # Collecting an old graph would spoil this capture.
            collects = gc.isenabled()
            gc.disable()
            try:
                self._results = self._capture(run)
            finally:
                if collects:
                    gc.enable()
        current.wait_stream(side)
        self._streams = {current}
        self._keys = [
            torch_private.storage_id(each.untyped_storage()) if isinstance(each, torch.Tensor) else None
            for each in self._results
        ]
        self._storages = {
            key: each.as_strided((each.untyped_storage().nbytes() // each.itemsize,), (1,), 0)
            for key, each in zip(self._keys, self._results, strict=True)
            if key is not None
        }

    def _capture(self, run: Callable[[list[Any]], list[Any]]) -> list[Any]:
        self._graph.capture_begin(capture_error_mode="thread_local")
        try:
            return run(list(self._inputs))
        finally:
            self._graph.capture_end()

    def __call__(self, arguments: Sequence[torch.Tensor], stream: Any) -> list[Any]:
        """Replays the graph on these arguments. Results that share storage in the graph share their copy."""
        if stream not in self._streams:
            self._streams.add(stream)
            for each in (*self._inputs, *self._storages.values()):
                each.record_stream(stream)
        for own, given in zip(self._inputs, arguments, strict=True):
            own.copy_(given)
        self._graph.replay()
        copies = {key: whole.clone() for key, whole in self._storages.items()}
        return [
            each if key is None else copies[key].as_strided(each.shape, each.stride(), each.storage_offset())
            for key, each in zip(self._keys, self._results, strict=True)
        ]
