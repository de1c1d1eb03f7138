"""Compiles the C runtime and links it with a model's code, by the `zig cc` that comes from pip."""

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fusewright.standalone.platforms import Platform
from fusewright.support.errors import BuildError

RUNTIME = Path(__file__).with_name("c")
_EVERY_LIBRARY = ("call", "cpu", "errors", "model", "pool", "services", "tensors", "weights")
_FOR_SYSTEM = {"linux": ("posix", "cgroup"), "macos": ("posix",), "windows": ("windows", "processor_groups")}
_LANGUAGE_MODELS = ("generate", "settings", "step")
# The runtime must start on any CPU of its family, if only to say that it needs a newer one.
_COMPILING = ("-std=gnu11", "-O2", "-mcpu=baseline", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing")
_WINDOWS_C_LIBRARY = ("environment", "heap", "math", "private", "stdio", "string", "utility")


def require_linker() -> None:
    if importlib.util.find_spec("ziglang") is None:
        raise BuildError("building needs a linker, which comes with: pip install ziglang")


def zig_cc(where: Platform, *arguments: str | Path, folder: Path) -> None:
    command = [sys.executable, "-m", "ziglang", "cc", "-target", where.zig_target, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BuildError(f"the linker failed for {where.name}: {done.stderr.strip()}")


def link(name: str, inputs: Mapping[str, bytes], where: Platform, *, generates: bool) -> dict[str, bytes]:
    """Makes a library of the runtime and of objects, sources and headers. All files are given by name."""
    with tempfile.TemporaryDirectory(prefix="fusewright-") as temporary:
        folder = Path(temporary)
        for file, content in inputs.items():
            (folder / file).write_bytes(content)
        code = [file for file in inputs if not file.endswith(".h")]
        return {file: (folder / file).read_bytes() for file in _link_in(folder, name, code, where, generates)}


def _link_in(folder: Path, name: str, inputs: Sequence[str], where: Platform, generates: bool) -> list[str]:
    """Compiles and links, and returns the names of the results. Inputs are relative, so no path enters a library."""
    parts = [*_EVERY_LIBRARY, *_FOR_SYSTEM[where.system], *(_LANGUAGE_MODELS * generates)]
    sources = [*(RUNTIME / f"{part}.c" for part in parts), *(Path(each) for each in inputs if each.endswith(".c"))]

    def compile_source(source: Path) -> None:
        zig_cc(where, "-c", *_COMPILING, "-I", RUNTIME, "-iquote", ".", source, "-o", f"{source.stem}.o", folder=folder)

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_source, sources))
    objects = dict.fromkeys(f"{Path(each).stem}.o" for each in [*parts, *inputs])
    library = where.library_file(name)
    own = {
        # It stays loaded, since its handlers for a fork cannot be taken back.
        "linux": [f"-Wl,-soname,{library}", "-Wl,--no-undefined", "-Wl,-z,noexecstack", "-Wl,-z,nodelete"],
        "macos": [f"-Wl,-install_name,@rpath/{library}"],
        # Zig would take minutes to compile MinGW's own runtime, of which the library needs nothing.
        "windows": [
            *("-nostdlib", "-rtlib=compiler-rt", "-Wl,--entry=fw_on_event", f"-Wl,--out-implib,{name}.lib"),
            *("-lkernel32", *(f"-lapi-ms-win-crt-{each}-l1-1-0" for each in _WINDOWS_C_LIBRARY)),
        ],
    }
    zig_cc(where, "-shared", "-s", "-O2", "-mcpu=baseline", *objects, *own[where.system], "-o", library, folder=folder)
    return [library, f"{name}.lib"] if where.system == "windows" else [library]
