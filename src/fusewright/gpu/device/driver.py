"""Loads and launches binaries through the vendor's driver library, with nothing of Triton in between.

Triton's own launcher is C source, compiled for each signature. This needs no compiler.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_uint, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusewright.gpu.device.binaries import Binary
from fusewright.support.errors import FusewrightError

# Triton gives every kernel two more pointers, for scratch memory that these kernels do not have.
TRAILING_WORDS = (0, 0)
_MOST_WORDS = 4096  # CUDA takes up to 32 KiB of parameters, and fusion makes kernels with over a thousand outputs
_PLAIN_SHARED_BYTES = 48 << 10
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_NON_BLOCKING = 1
_HANDLE = POINTER(c_void_p)
_LAUNCH = (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p)


class _Parameters(threading.local):
    """A thread's memory for the parameters of a launch.

    The driver takes a pointer to each parameter, and has copied them all when a launch returns.
    """

    def __init__(self) -> None:
        self.words = (c_int64 * _MOST_WORDS)()
        start = ctypes.addressof(self.words)
        self.pointers = (c_void_p * _MOST_WORDS)(*range(start, start + ctypes.sizeof(self.words), 8))


_parameters = _Parameters()


@dataclass(frozen=True)
class Launcher:
    """A loaded binary. `start` is the driver's C function that launches it, and `error` explains what that returns."""

    binary: Binary
    function: int
    start: Any
    error: Callable[[int], FusewrightError]

    def __call__(self, programs: int, stream: int, words: Sequence[int]) -> None:
        """Queues the kernel on a stream. `words` has one for each parameter."""
        _parameters.words[: len(words) + len(TRAILING_WORDS)] = [*words, *TRAILING_WORDS]
        threads = self.binary.threads
        shared = self.binary.shared_bytes
        if code := self.start(self.function, programs, 1, 1, threads, 1, 1, shared, stream, _parameters.pointers, None):
            raise self.error(code)


class Driver:
    """Loads binaries and makes streams through HIP. `CudaDriver` overrides what differs in CUDA.

    Code is never unloaded, because a launch in a queue or in a caller's CUDA graph may still refer to it.
    """

    prefix = "hip"
    launch_name = "hipModuleLaunchKernel"
    stream_name = "StreamCreateWithFlags"

    def __init__(self, library: Any) -> None:
        self._library = library
        self._launchers: dict[tuple[Binary, int], Launcher] = {}

    def _function(self, name: str, types: Sequence[Any], result: Any = c_int) -> Any:
        function = self._library[name]
        function.argtypes = types
        function.restype = result
        return function

    def _call(self, name: str, types: Sequence[Any], *arguments: object) -> None:
        if code := self._function(self.prefix + name, types)(*arguments):
            raise self._error(self.prefix + name, code)

    def _error(self, action: str, code: int) -> FusewrightError:
        return FusewrightError(f"{action} failed: {(self._describe(code) or b'unknown').decode()} (GPU error {code})")

    def _describe(self, code: int) -> bytes | None:
        text: bytes | None = self._function("hipGetErrorString", [c_int], c_char_p)(code)
        return text

    def prepare_thread(self, index: int) -> None:
        """Makes the calling thread, whose current device is `index`, ready for other calls."""

    def _allow_shared_bytes(self, function: c_void_p, count: int) -> None:
        pass

    def new_stream(self) -> int:
        """Makes a stream that nothing else has. PyTorch's own come from a small pool."""
        stream = c_void_p()
        self._call(self.stream_name, [_HANDLE, c_uint], byref(stream), _NON_BLOCKING)
        return stream.value or 0

    def launcher(self, binary: Binary, index: int) -> Launcher:
        if (binary, index) not in self._launchers:
            self._launchers[binary, index] = self._load(binary)
        return self._launchers[binary, index]

    def _load(self, binary: Binary) -> Launcher:
        module = c_void_p()
        function = c_void_p()
        self._call("ModuleLoadData", [_HANDLE, c_char_p], byref(module), binary.code)
        self._call("ModuleGetFunction", [_HANDLE, c_void_p, c_char_p], byref(function), module, binary.name.encode())
        self._allow_shared_bytes(function, binary.shared_bytes)
        error = functools.partial(self._error, f"launching {binary.name}")
        return Launcher(binary, function.value or 0, self._function(self.launch_name, _LAUNCH), error)


class CudaDriver(Driver):
    prefix = "cu"
    launch_name = "cuLaunchKernel"
    stream_name = "StreamCreate"

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        self._get_context = self._function("cuCtxGetCurrent", [_HANDLE])

    def _describe(self, code: int) -> bytes | None:
        text = c_char_p()
        self._function("cuGetErrorString", [c_int, POINTER(c_char_p)])(code, byref(text))
        return text.value

    def prepare_thread(self, index: int) -> None:
        """Gives the calling thread the device's primary context, if it has none.

        A thread has no context until it calls CUDA's runtime in earnest, which PyTorch's caches may spare it.
        """
        context = c_void_p()
        device = c_int()
        if self._get_context(byref(context)) or not context.value:
            self._call("Init", [c_uint], 0)
            self._call("DeviceGet", [POINTER(c_int), c_int], byref(device), index)
            self._call("DevicePrimaryCtxRetain", [_HANDLE, c_int], byref(context), device)
            self._call("CtxSetCurrent", [c_void_p], context)

    def _allow_shared_bytes(self, function: c_void_p, count: int) -> None:
        if count > _PLAIN_SHARED_BYTES:
            self._call("FuncSetAttribute", [c_void_p, c_int, c_int], function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, count)


def open_library(backend: str) -> Any:
    name = "libcuda.so.1"
    if backend == "hip":
        # It must be the very copy that PyTorch has loaded, which its wheel may have brought along.
        mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
        name = next((path for path in mapped if "libamdhip64" in path), "libamdhip64.so")
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise FusewrightError(f"cannot open the GPU driver's library: {error}") from error


@functools.cache
def driver_for(backend: str) -> Driver:
    return (CudaDriver if backend == "cuda" else Driver)(open_library(backend))
