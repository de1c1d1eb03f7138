"""Compiles the C runtime and links it with a model's code, by the `zig cc` that comes from pip."""

import importlib.util
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from fusewright.standalone.platforms import Platform
from fusewright.support.errors import BuildError

RUNTIME = Path(__file__).with_name("c")
_EVERY_LIBRARY = ("call", "cpu", "errors", "model", "pool", "services", "tensors")
_LANGUAGE_MODELS = ("generate", "sampling")
# The runtime must start on any CPU of its family, if only to say that it needs a newer one.
_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-mcpu=baseline",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-shared",
    "-s",
)


def require_linker() -> None:
    if importlib.util.find_spec("ziglang") is None:
        raise BuildError("building needs a linker, which comes with: pip install 'fusewright[build]'")


def zig_cc(where: Platform, *arguments: str | Path, folder: Path) -> None:
    command = [sys.executable, "-m", "ziglang", "cc", "-target", where.zig_target, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BuildError(f"the linker failed for {where.name}: {done.stderr.strip()}")


def link(library: str, inputs: Sequence[str], where: Platform, folder: Path, *, generates: bool) -> None:
    """The library and the inputs are named within the folder, so that no path of this machine's ends up in it."""
    parts = [*_EVERY_LIBRARY, "windows" if where.system == "windows" else "posix", *(_LANGUAGE_MODELS * generates)]
    own = {
        "linux": [f"-Wl,-soname,{library}", "-Wl,--no-undefined", "-Wl,-z,noexecstack"],
        "macos": [f"-Wl,-install_name,@rpath/{library}"],
        "windows": [],
    }
    sources = [RUNTIME / f"{part}.c" for part in parts]
    zig_cc(where, *_FLAGS, *own[where.system], "-I", RUNTIME, *sources, *inputs, "-o", library, folder=folder)
