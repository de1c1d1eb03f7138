"""Saves and loads programs. The graph and weights are the truth, and machine code only saves time."""

import contextlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

from fusewright.llvm.target import Target
from fusewright.runtime.threads import fork_safe
from fusewright.runtime.tuning import Schedules
from fusewright.serving.archive import plan_json, stored_model
from fusewright.serving.archive.atomic_file import replacing
from fusewright.serving.archive.consistency import expect
from fusewright.serving.archive.container import Reader, Writer
from fusewright.serving.executable import CompiledVersion
from fusewright.serving.instance import tracing
from fusewright.serving.versions import Executables, build
from fusewright.support.errors import ArchiveError
from fusewright.support.version import compiler_version
from fusewright.targets import AnyTarget

_PLAN = "code/plan.json"


def _kernels(version: int) -> str:
    return f"code/kernels{version or ''}.o"


def _code_tag(target: AnyTarget) -> dict[str, Any]:
    """Stored code is used only where all of this is the same. None is stored for Triton, which has the disk cache."""
    if not isinstance(target, Target):
        return {"target": target.name}
    machine = {"triple": target.triple, "cpu": target.cpu, "features": sorted(target.features)}
    return {"compiler": compiler_version(), "torch": str(torch.__version__), **machine}


def save(
    path: Any, executables: Executables, threads: int | None, attachments: Mapping[str, object] | None = None
) -> None:
    """`attachments` are further members, as JSON, by name."""
    try:
        with replacing(Path(path)) as file:
            write(file, executables, threads, attachments)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None


def write(
    file: IO[bytes],
    executables: Executables,
    threads: int | None,
    attachments: Mapping[str, object] | None = None,
    *,
    with_code: bool = True,
) -> None:
    model, versions = executables.model, executables.versions
    with zipfile.ZipFile(file, "w") as zipped, fork_safe():
        writer, tag = Writer(zipped), None
        stored_model.write_model(writer, model)
        for name, data in (attachments or {}).items():
            writer.add_json(name, data)
        # A plan that holds something with no form in JSON is made anew on loading.
        with contextlib.suppress(ArchiveError):
            if with_code and all(each.on_gpu is None for each in versions):
                plans = [plan_json.write_plan(each.plan) for each in versions]
                writer.add_json(_PLAN, {"versions": plans, "gap": executables.gap.reason})
                for number, each in enumerate(versions):
                    writer.add(_kernels(number), each.code)
                tag = _code_tag(executables.target)
        writer.finish({"threads": threads, "code": tag, "schedules": executables.winners})


def load(path: Any, target: AnyTarget, *, recompile: bool) -> tuple[Executables, int | None]:
    with Path(path).open("rb") as file:
        return read(file, str(path), target, recompile=recompile)


def read(file: IO[bytes], label: str, target: AnyTarget, *, recompile: bool) -> tuple[Executables, int | None]:
    reader = Reader(file, label)
    with reader.decoding("its manifest"):
        threads, tag = reader.manifest["threads"], reader.manifest["code"]
        if threads is not None and (type(threads) is not int or threads < 1):
            raise ValueError(f"threads is {threads!r}")
        winners = expect(reader.manifest.get("schedules", {}), dict, "schedules")
    model = stored_model.read_model(reader)
    if recompile or tag != _code_tag(target):
        with stored_model.compiling(reader, model), tracing.held, fork_safe():
            return build(model, target, Schedules(winners)), threads
    stored = reader.read_json(_PLAN)
    with reader.decoding(_PLAN):
        plans, gap = list(map(plan_json.read_plan, stored["versions"])), stored["gap"]
        if not plans:
            raise ValueError("it holds no version")
    versions = [CompiledVersion(plan, reader.read(_kernels(number))) for number, plan in enumerate(plans)]
    return Executables(model, target, versions, gap, winners), threads


def attachment(path: Any, name: str) -> Any:
    """None if the archive has none of that name."""
    with Path(path).open("rb") as file:
        reader = Reader(file, str(path))
        return reader.read_json(name) if name in reader.manifest["sha256"] else None


def describe(path: Path, target: AnyTarget) -> dict[str, str]:
    with path.open("rb") as file:
        manifest = Reader(file, str(path)).manifest
    code = "none, so loading compiles it"
    if isinstance(tag := manifest["code"], dict):
        differing = [key for key, value in _code_tag(target).items() if tag.get(key) != value]
        use = f"loading here compiles it anew (other {', '.join(differing)})" if differing else "it is used here"
        code = f"for {tag.get('cpu')}; {use}"
    return {"Format": f"version {manifest['version']}", "Machine code": code}
