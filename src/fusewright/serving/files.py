"""Saves and loads programs. The graph and weights are the truth, and machine code only saves time.

                                        its code        its graph and classes
    sealed by this user                 is run          are taken as they are
    the same, but saved from a program
    that was loaded without trust       is run          are checked
    any other                           is not read     are checked

The second row keeps `load` and `save` from making a stranger's graph the user's own. Its code was compiled here.
"""

import contextlib
import io
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch

from fusewright.capture.export.within_limits import contained, try_graphs
from fusewright.llvm.target import Target
from fusewright.planning import CompiledVersion
from fusewright.program.archive import plan_json, seal, stored_model
from fusewright.program.archive.atomic_file import replacing
from fusewright.program.archive.consistency import expect
from fusewright.program.archive.container import GRAPH, Reader, Writer, first_line
from fusewright.program.model import Model
from fusewright.runtime.threads import fork_safe
from fusewright.runtime.tuning import Schedules
from fusewright.serving.instance import tracing
from fusewright.serving.versions import Executables, build
from fusewright.support.errors import ArchiveError, CaptureError, FusewrightError
from fusewright.support.version import compiler_version
from fusewright.targets import AnyTarget

_PLAN = "code/plan.json"
_IS_FOREIGN = "foreign"
# Those that were loaded or saved before. Checking a graph imports much of PyTorch, which a server may never need.
_known_to_load: weakref.WeakSet[Model] = weakref.WeakSet()
# Makes another model of the one that was read. That is then compiled, whatever code is stored.
Rewrite = Callable[[Model], Model]


class Loaded(NamedTuple):
    executables: Executables
    threads: int | None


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
    """Writes a sealed archive. `attachments` are further members, as JSON, by name."""
    try:
        with replacing(Path(path)) as file:
            write(file, executables, threads, attachments, seals=True)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None


def write(
    file: IO[bytes],
    executables: Executables,
    threads: int | None,
    attachments: Mapping[str, object] | None = None,
    *,
    seals: bool,
) -> None:
    model = executables.model
    versions = executables.versions
    with zipfile.ZipFile(file, "w") as zipped, fork_safe():
        writer = Writer(zipped)
        tag = None
        stored_model.write_model(writer, model, None if model in _known_to_load else try_graphs)
        _known_to_load.add(model)
        for name, data in (attachments or {}).items():
            writer.add_json(name, data)
        # A plan that holds something with no form in JSON is made anew on loading.
        with contextlib.suppress(ArchiveError):
            if all(each.on_gpu is None for each in versions):
                plans = [plan_json.write_plan(each.plan) for each in versions]
                writer.add_json(_PLAN, {"versions": plans, "gap": executables.gap.reason})
                for number, each in enumerate(versions):
                    writer.add(_kernels(number), each.code)
                tag = _code_tag(executables.target)
        facts = {"threads": threads, "code": tag, "schedules": executables.winners, _IS_FOREIGN: not model.is_trusted}
        writer.finish(facts, seals=seals)


@contextlib.contextmanager
def opened(path: Any) -> Iterator[Reader]:
    with Path(path).open("rb") as file:
        yield Reader(file, str(path))


def load(reader: Reader, target: AnyTarget, *, recompile: bool, trust: bool, rewrite: Rewrite | None = None) -> Loaded:
    """Reads an archive. With `trust`, nothing is asked of where the archive came from."""
    is_own = trust or seal.is_sealed(reader.manifest)
    is_trusted = trust or (is_own and not reader.manifest.get(_IS_FOREIGN))
    return _load(reader, target, uses_code=is_own and not recompile, is_trusted=is_trusted, rewrite=rewrite)


def load_pickled(content: bytes, target: AnyTarget) -> Loaded:
    """A pickle can run any code, so it needs no seal. A stranger's graph in it stays a stranger's."""
    reader = Reader(io.BytesIO(content), "a pickled program")
    return _load(reader, target, uses_code=True, is_trusted=not reader.manifest.get(_IS_FOREIGN))


def _load(
    reader: Reader, target: AnyTarget, *, uses_code: bool, is_trusted: bool, rewrite: Rewrite | None = None
) -> Loaded:
    with reader.decoding("its manifest"):
        threads = reader.manifest["threads"]
        if threads is not None and (type(threads) is not int or threads < 1):
            raise ValueError(f"threads is {threads!r}")
        winners = expect(reader.manifest.get("schedules", {}), dict, "schedules")
    model = stored_model.read_model(reader, is_trusted=is_trusted)
    if rewrite is not None:
        with reader.decoding(GRAPH), tracing.held:
            model = rewrite(model)
    _known_to_load.add(model)
    if not uses_code or rewrite is not None or reader.code_tag != _code_tag(target):
        with _compiling(reader, model), tracing.held, fork_safe():
            return Loaded(build(model, target, Schedules(winners)), threads)
    stored = reader.read_json(_PLAN)
    with reader.decoding(_PLAN):
        plans = list(map(plan_json.read_plan, stored["versions"]))
        gap = stored["gap"]
        if not plans:
            raise ValueError("it holds no version")
    versions = [CompiledVersion(plan, reader.read(_kernels(number))) for number, plan in enumerate(plans)]
    return Loaded(Executables(model, target, versions, gap, winners), threads)


@contextlib.contextmanager
def _compiling(reader: Reader, model: Model) -> Iterator[None]:
    """Surrounds the compiling of a model that `reader` gave, so that a fault in its graph is laid to the archive."""
    with reader.decoding(GRAPH):
        try_graphs(model)
    try:
        with contained():
            yield
    except Exception as error:
        # The advice in a CaptureError is for someone who has the model's source.
        if isinstance(error, FusewrightError) and not isinstance(error, CaptureError):
            raise
        cause = error.__cause__ if isinstance(error, CaptureError) and error.__cause__ else error
        raise ArchiveError(f"{reader.label} holds a graph that cannot be compiled ({first_line(cause)})") from error


def attachment(reader: Reader, name: str) -> Any:
    """A further member that `save` was given, or None if the archive has none of that name."""
    return reader.read_json(name) if name in reader.manifest["sha256"] else None


def describe(reader: Reader, target: AnyTarget, *, trust: bool) -> dict[str, str]:
    """What `inspect` says of the file, by label."""
    is_sealed = seal.is_sealed(reader.manifest)
    origin = "yours" if is_sealed else "not yours, so its graph is checked unless you trust it"
    if is_sealed and reader.manifest.get(_IS_FOREIGN):
        origin = "yours, on someone else's graph, which is checked unless you trust it"
    code = "none, so loading compiles it"
    if isinstance(tag := reader.manifest["code"], dict):
        differing = [key for key, value in _code_tag(target).items() if tag.get(key) != value]
        if differing or reader.code_tag is None:
            use = f"loading here compiles it anew (other {', '.join(differing) or 'graph'})"
        else:
            use = "it is used here" if is_sealed or trust else "loading compiles it anew unless you trust it"
        code = f"for {tag.get('cpu')}; {use}"
    return {"Format": f"version {reader.manifest['version']}", "Seal": origin, "Machine code": code}
