"""Exports models to ONNX once and keeps the files in the user's cache folder."""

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


def _fingerprint(model, args):
    """Changed weights are not covered: they would fail the comparison with eager."""
    parts = [
        inspect.getsource(type(model)),
        [(name, tuple(weight.shape)) for name, weight in model.state_dict().items()],
        [(tuple(arg.shape), arg.dtype) for arg in args],
        [metadata.version(package) for package in EXPORTERS],
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def onnx_file(name, model, args, *, dynamo=True):
    cache = platformdirs.user_cache_path("fusewright-benchmarks", ensure_exists=True)
    path = cache / f"{name}-{_fingerprint(model, args)}.onnx"
    if not path.exists():
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        # An interrupted export must not leave half a file under the final name.
        with tempfile.TemporaryDirectory(dir=cache) as folder, warnings.catch_warnings(action="ignore"):
            draft = Path(folder) / path.name
            torch.onnx.export(model, args, draft, dynamo=dynamo, external_data=False, verbose=False)
            draft.replace(path)
    return path
