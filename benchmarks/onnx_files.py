"""Converts models for the peers once, and keeps the files in the user's cache folder."""

import hashlib
import inspect
import logging
import tempfile
import warnings
from importlib import metadata
from pathlib import Path

import platformdirs
import torch

EXPORTERS = ("torch", "transformers", "onnx", "onnxscript")


def cached(name, sources, packages, write):
    """The path at which `write(path)` has made a file or a folder, for these `sources` and versions of `packages`."""
    key = repr([sources, [metadata.version(package) for package in packages]])
    cache = platformdirs.user_cache_path("fusewright-benchmarks", ensure_exists=True)
    path = cache / f"{hashlib.sha256(key.encode()).hexdigest()[:12]}-{name}"
    if not path.exists():
        # An interrupted conversion must not leave half a file under the final name.
        with tempfile.TemporaryDirectory(dir=cache) as folder, warnings.catch_warnings(action="ignore"):
            draft = Path(folder) / path.name
            write(draft)
            draft.replace(path)
    return path


def onnx_file(name, model, args, dynamic_shapes=None, *, dynamo=True):
    """Changed weights are not noticed here: they would fail the comparison with eager."""

    def export(path):
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        torch.onnx.export(
            model, args, path, dynamic_shapes=dynamic_shapes, dynamo=dynamo, external_data=False, verbose=False
        )

    sources = [
        inspect.getsource(type(model)),
        [(name, tuple(weight.shape)) for name, weight in model.state_dict().items()],
        [(tuple(arg.shape), arg.dtype) for arg in args],
        dynamic_shapes and [list(dims) for dims in dynamic_shapes],
    ]
    return cached(f"{name}.onnx", sources, EXPORTERS, export)
