"""What a server of a saved model does, importing only the runtime that it uses."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.onnx_runtimes import import_onnxruntime, onnxruntime_call


def import_runtime(contender, model_path, inputs_path, threads):
    """Does the imports, and returns a function that loads the model and gives a ready call."""
    with np.load(inputs_path) as archive:
        arrays = list(archive.values())
    if contender == "onnxruntime":
        import_onnxruntime()
        return partial(onnxruntime_call, model_path, arrays, int(threads))

    import torch

    from fusewright import load

    torch.set_num_threads(int(threads))
    tensors = [torch.from_numpy(array) for array in arrays]
    return lambda: partial(load(model_path), *tensors)


def _status_bytes(field):
    # `getrusage` would not do: its peak is inherited from the parent process.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


def resident_bytes():
    return _status_bytes("VmRSS")


def peak_resident_bytes():
    return _status_bytes("VmHWM")
