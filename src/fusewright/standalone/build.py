"""Writes the files of a built model. Those of an earlier build stay until all the new ones are whole."""

import keyword
import os
import re
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from fusewright.capture.export.retrace import Traced
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import module_text
from fusewright.program.model import Model
from fusewright.runtime.tuning import Schedules
from fusewright.standalone import interface, linker
from fusewright.standalone.platforms import Platform, Variant, find_platform, variants_of
from fusewright.standalone.services import LaunchErrors, Surroundings
from fusewright.standalone.size_checks import SizeChecks, c_string
from fusewright.standalone.trials import trial_function
from fusewright.standalone.versions import Entry, Version, WeightPlacer, compile_entry
from fusewright.standalone.weights_file import WeightsFile
from fusewright.support.errors import BuildError, OptionError
from fusewright.support.progress import with_progress

# Each would hide a library or a function of the system's, such as libm or sem_open, or a module that ours imports.
_TAKEN_NAMES = {"c", "m", "dl", "rt", "pthread", "fw", "sem", "shm", "mq", "iconv", "pidfd"}
_TAKEN_NAMES |= {"numpy", "ctypes", "json", "os", "sys", "collections", "typing"}


@dataclass(frozen=True)
class Destination:
    """Checked before any long work."""

    folder: Path
    where: Platform
    name: str

    @classmethod
    def of(cls, out: str | os.PathLike[str], target: str | None, name: str) -> "Destination":
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise OptionError(f"name must be a letter and then letters, digits or underscores, as in C, not {name!r}")
        if name in _TAKEN_NAMES or keyword.iskeyword(name):
            raise OptionError(f"the name {name!r} is taken by the system or by Python; choose another")
        where, folder = find_platform(target), Path(out)
        if folder.exists() and not folder.is_dir():
            raise BuildError(f"cannot build into {folder}: it is a file")
        linker.require_linker()
        return cls(folder, where, name)

    @property
    def library(self) -> str:
        return self.where.library_file(self.name)


@dataclass(frozen=True)
class Source:
    """What a Program is built from. The fields are as in `capture/export/enumeration.py` and `serving/versions.py`.

    `language_model` has the fields of `fw_language_model`, for a Generator's program.
    """

    model: Model
    versions: Sequence[Traced]
    state: Sequence[int]
    gap: str | None
    winners: Mapping[str, str]
    threads: int | None
    language_model: Mapping[str, Any] | None = None


def build(source: Source, to: Destination) -> None:
    variants = variants_of(to.where)
    versions = _lowered(source, variants[-1])
    if not any(each.multiplies_integers for each in versions):
        variants = [each for each in variants if each.base is None]
    to.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=to.folder, prefix=".building-") as temporary:
        work = Path(temporary)
        with (work / f"{to.name}.weights").open("wb") as file:
            weights = WeightsFile(file)
            facts, objects = _compile(source, versions, variants, weights)
            facts |= _interface(source, versions) | {"name": to.name, "to": to, "source": source}
            description = _rendered("program.c", facts | {"identity": b""})
            facts["identity"] = weights.finish([description.encode(), *objects.values()])
        for name, code in objects.items():
            (work / f"{name}.o").write_bytes(code)
        _write_sources(work, facts, to.name)
        inputs = ["program.c", *(f"{name}.o" for name in objects)]
        linked = linker.link(to.name, inputs, to.where, work, generates=source.language_model is not None)
        for name in (*linked, "example.c", *(f"{to.name}.{suffix}" for suffix in ("h", "py", "weights"))):
            (work / name).replace(to.folder / name)


def _lowered(source: Source, variant: Variant) -> list[Version]:
    """Refuses a program that needs PyTorch for sizes like the example's. For odd sizes, only those are refused."""
    model, schedules = source.model, Schedules(source.winners)
    if (elsewhere := next((each for each in model.devices if each.type != "cpu"), None)) is not None:
        raise BuildError(f"a built library runs on the CPU, but the program has tensors on {elsewhere}")
    versions = [Version(model, each, source.state, variant.target, schedules) for each in source.versions]
    left = {origin: why for each in versions if not _is_for_empty(each) for origin, why in each.needs_pytorch.items()}
    if left:
        lines = "".join(f"\n  {origin}: {why}" for origin, why in left.items())
        raise BuildError(
            f"cannot build the program, since it leaves {len(left)} op{'s' * (len(left) > 1)} to PyTorch:{lines}"
        )
    gaps = [source.gap] if source.gap else []
    gaps += [f"for empty tensors, {origin} is left to PyTorch" for each in versions for origin in each.needs_pytorch]
    if gaps:
        warnings.warn(f"the library will refuse some sizes that the Program accepts: {gaps[0]}", stacklevel=5)
    return [each for each in versions if not each.needs_pytorch]


def _is_for_empty(version: Version) -> bool:
    return (0, 0) in version.traced.region.ranges.values()


def _compile(
    source: Source, versions: Sequence[Version], variants: Sequence[Variant], file: WeightsFile
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What `program.c` must know of the code and the weights, and the objects by name."""
    placer, errors = WeightPlacer(source.model, source.state, file), LaunchErrors()
    signature, plainest = source.model.signature, variants[-1]
    around = [Surroundings(signature, placer.places_for(each, plainest.target), errors) for each in versions]

    def owner(number: int, variant: Variant) -> Variant:
        """The variant whose code serves this one."""
        if _is_for_empty(versions[number]):
            return plainest
        return variant if versions[number].multiplies_integers else variant.base or variant

    wanted = dict.fromkeys((at, owner(at, variant)) for at in range(len(versions)) for variant in variants)
    entries: dict[tuple[int, Variant], Entry] = {
        (at, variant): compile_entry(versions[at], at, variant, around[at])
        for at, variant in with_progress(list(wanted), "Building")
    }
    objects = {each.name: each.code for each in entries.values()}
    tables = []
    for variant in variants:
        trial = variant.base and trial_function(f"fw_trial_{variant.identifier}", variant.target)
        if trial:
            objects[trial.name] = object_code(module_text([trial], exported=[trial.name]), variant.target)
        names = [entries[at, owner(at, variant)].name for at in range(len(versions))]
        tables.append({"variant": variant, "trial": trial and trial.name, "entries": names})
    facts = {"variants": tables, "slot_count": max(each.slot_count for each in entries.values()), "errors": errors}
    return facts | {"weights": file, "placer": placer}, objects


def _interface(source: Source, versions: Sequence[Version]) -> dict[str, Any]:
    model, signature = source.model, source.model.signature
    general = versions[len(model.specialised)]
    updated = [at for each in versions for at in each.traced.mutated]
    return {
        "signature": signature,
        "arguments": interface.arguments_of(signature, updated),
        "results": interface.results_of(signature, [(each.host, each.traced.names) for each in (general, *versions)]),
        "nesting": interface.nesting_of(signature, general.host),
        "size_checks": SizeChecks(signature, [each.traced.region for each in versions]),
    }


def _rendered(template: str, facts: Mapping[str, Any]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(__file__).with_name("templates"), linker.RUNTIME]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"c_string": c_string, "comment": lambda text: c_string(str(text))[1:-1].replace("*/", "* /")}
    templates.globals["dlpack_codes"] = interface.DLPACK_CODES
    return templates.get_template(f"{template}.jinja").render(facts)


def _write_sources(folder: Path, facts: Mapping[str, Any], name: str) -> None:
    for file, template in (("program.c", "program.c"), (f"{name}.h", "model.h"), ("example.c", "example.c")):
        (folder / file).write_text(_rendered(template, facts), encoding="utf-8")
    module = Path(__file__).with_name("numpy_module.py").read_text(encoding="utf-8")
    (folder / f"{name}.py").write_text(module.replace('NAME = "model"', f'NAME = "{name}"'), encoding="utf-8")
