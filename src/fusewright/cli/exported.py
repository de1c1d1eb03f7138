"""Reads a file from `torch.export.save`, in a process that has imported none of its model's code."""

import contextlib
import importlib
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch

from fusewright.cli.messages import first_cause
from fusewright.support import torch_private
from fusewright.support.errors import FusewrightError

# The nesting of arguments and results is JSON within JSON, in which each class has a dotted name.
_CLASS = re.compile(rb'\\"type\\": ?\\"([\w.]+)[.:]\w+\\"')
_NAMESPACE = re.compile(rb'"torch\.ops\.(\w+)\.')
_DEFINING_MODULES = {
    "quantized_decomposed": torch_private.PT2E_MODULE,
    "torchao": "torchao",
    "torchvision": "torchvision",
    "transformers": "transformers.integrations.moe",
}


def read_exported(path: Path) -> torch.export.ExportedProgram:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        if not zipfile.is_zipfile(file):
            raise FusewrightError(f"{path} is not a whole file from torch.export.save")
        with zipfile.ZipFile(file) as zipped:
            failed_imports = _import_definitions(zipped)
        file.seek(0)
        with _logged_errors() as logged:
            try:
                return torch.export.load(file)
            except Exception as error:
                # PyTorch logs why the present format failed, tries an older one, and raises only that none fits.
                cause = first_cause(logged[0] if logged else error)
                reasons = "; ".join([f"{type(cause).__name__}: {cause}", *failed_imports])
                raise FusewrightError(f"PyTorch cannot read {path}: {reasons}") from cause


def _import_definitions(zipped: zipfile.ZipFile) -> list[str]:
    """Imports the modules that register the file's classes and operators, and says which of them failed.

    Such a file is trusted in any case, since PyTorch unpickles parts of it.
    """
    modules: set[str] = set()
    for member in zipped.namelist():
        if re.search(r"(^|/)models/[^/]+\.json$", member):
            text = zipped.read(member)
            modules.update(name.decode() for name in _CLASS.findall(text))
            namespaces = {name.decode() for name in _NAMESPACE.findall(text)}
            modules.update(_DEFINING_MODULES[name] for name in namespaces & _DEFINING_MODULES.keys())
    failures = []
    # Importing a package's `__main__` would run it.
    for module in sorted(name for name in modules if "__main__" not in name):
        try:
            importlib.import_module(module)
        except Exception as error:
            failures.append(f"importing {module} failed with {type(error).__name__}: {error}")
    return failures


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[BaseException]]:
    """Collects the exceptions that `torch.export.load` logs, in place of printing their tracebacks."""
    logged: list[BaseException] = []

    def collect(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1] is not None:
            logged.append(record.exc_info[1])
        return False

    log = logging.getLogger(torch.export.__name__)
    log.addFilter(collect)
    try:
        yield logged
    finally:
        log.removeFilter(collect)
