"""Calls of a built library and of ONNX Runtime that are set up here, and then repeated by a loop in C."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int64, c_uint32, c_void_p
from enum import IntEnum
from pathlib import Path

import numpy as np

from benchmarks.onnx_runtimes import import_onnxruntime
from fusewright.standalone.linker import zig_cc
from fusewright.standalone.platforms import find_platform

REPEATS = 1000
_LOOP = """
typedef void *word;
int repeat(int (*call)(word, word, word, word, word, word, word, word), word *a, long count) {
  int failed = 0;
  while (count--) failed |= call(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
  return failed;
}
"""
_API_VERSION, _LOG_ERRORS, _FLOAT32 = 17, 3, 1


class OrtApi(IntEnum):
    """Places in ONNX Runtime's table of functions, which never change. Its wheel has no header."""

    GET_ERROR_MESSAGE = 2
    CREATE_ENV = 3
    DISABLE_TELEMETRY_EVENTS = 6
    CREATE_SESSION = 7
    RUN = 9
    CREATE_SESSION_OPTIONS = 10
    SET_INTRA_OP_NUM_THREADS = 24
    CREATE_TENSOR_WITH_DATA = 49
    CREATE_CPU_MEMORY_INFO = 69


def _word(value):
    return value if isinstance(value, int) else ctypes.cast(value, c_void_p).value


def _repeated(folder, function, arguments, results, keep):
    """Makes `REPEATS` calls, and returns the arrays that they write."""
    (folder / "loop.c").write_text(_LOOP)
    if not (folder / "loop.so").exists():
        zig_cc(find_platform(None), "-O2", "-shared", "loop.c", "-o", "loop.so", folder=folder)
    repeat, words = ctypes.CDLL(str(folder / "loop.so")).repeat, (c_void_p * 8)(*map(_word, arguments))

    def call(_alive=(arguments, keep)):
        assert not repeat(c_void_p(_word(function)), words, ctypes.c_long(REPEATS))
        return results

    return call


def library_calls(model, arrays, results, folder):
    """`model` comes from a built library's Python module."""
    arguments, outputs = model._tensors(arrays, model._arguments), model._tensors(results, model._results)
    words = [model._open()._as_parameter_, arguments, len(arguments), outputs, len(outputs)]
    return _repeated(folder, model._library.functions["run_into"], words, results, model)


def onnxruntime_calls(path, arrays, results, folder):
    """On one thread and into results that exist, which is its quickest for a small model."""
    onnxruntime = import_onnxruntime()
    library = ctypes.CDLL(str(next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*"))))
    library.OrtGetApiBase.restype = POINTER(ctypes.CFUNCTYPE(POINTER(c_void_p), c_uint32))
    api = library.OrtGetApiBase()[0](_API_VERSION)

    def call(place, *arguments):
        if status := ctypes.CFUNCTYPE(c_void_p, *[c_void_p] * len(arguments))(api[place])(*arguments):
            raise RuntimeError(ctypes.CFUNCTYPE(c_char_p, c_void_p)(api[OrtApi.GET_ERROR_MESSAGE])(status))

    def make(place, *arguments):
        call(place, *arguments, byref(made := c_void_p()))
        return made

    environment, options = make(OrtApi.CREATE_ENV, _LOG_ERRORS, b"benchmark"), make(OrtApi.CREATE_SESSION_OPTIONS)
    call(OrtApi.DISABLE_TELEMETRY_EVENTS, environment)
    call(OrtApi.SET_INTRA_OP_NUM_THREADS, options, 1)
    session = make(OrtApi.CREATE_SESSION, environment, bytes(path), options)
    memory = make(OrtApi.CREATE_CPU_MEMORY_INFO, 0, 0)

    def value(array):
        assert array.dtype == np.float32
        layout = array.nbytes, (c_int64 * array.ndim)(*array.shape), array.ndim, _FLOAT32
        return make(OrtApi.CREATE_TENSOR_WITH_DATA, memory, array.ctypes.data, *layout)

    def names(entries):
        return (c_char_p * len(entries))(*(each.name.encode() for each in entries))

    described = onnxruntime.InferenceSession(str(path))
    inputs, outputs = ((c_void_p * len(each))(*map(value, each)) for each in (arrays, results))
    words = [session, 0, names(described.get_inputs()), inputs, len(inputs), names(described.get_outputs())]
    return _repeated(folder, api[OrtApi.RUN], [*words, len(outputs), outputs], results, (library, arrays))
