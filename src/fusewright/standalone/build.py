"""Writes the files of a built model. Those of an earlier build stay until all the new ones are whole."""

import hashlib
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

from fusewright.capture.export.enumeration import Enumeration
from fusewright.llvm.assemble import object_code
from fusewright.llvm.builder import Function, module_text
from fusewright.program.model import Model
from fusewright.program.plan import VersionPlan
from fusewright.runtime.tuning import Schedules
from fusewright.standalone import checksum, interface, linker, size_checks
from fusewright.standalone.language_model import LanguageModel, c_double
from fusewright.standalone.layout import Layout
from fusewright.standalone.platforms import Platform, Variant, find_platform, variants_of
from fusewright.standalone.reuse import Built, builder_version, built_once
from fusewright.standalone.services import LaunchErrors, Surroundings
from fusewright.standalone.trials import trial_function
from fusewright.standalone.versions import Entry, Version, compile_entry
from fusewright.standalone.weights_file import write_weights
from fusewright.support.errors import BuildError, OptionError
from fusewright.support.progress import with_progress

# Each would hide a library or a function of the system's, such as libm or sem_open, or a module that ours imports.
_TAKEN_NAMES = {"c", "m", "dl", "rt", "pthread", "fw", "sem", "shm", "mq", "iconv", "pidfd"}
_TAKEN_NAMES |= {"numpy", "ctypes", "json", "os", "sys", "collections", "typing"}
_PLAIN_IN_C = frozenset(range(ord(" "), ord("~") + 1)) - {*b'"\\?'}


@dataclass(frozen=True)
class Destination:
    """Where a build goes, for which system and under what name. `of` checks all that before any long work."""

    folder: Path
    where: Platform
    name: str

    @classmethod
    def of(cls, out: str | os.PathLike[str], target: str | None, name: str) -> "Destination":
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise OptionError(f"name must be a letter and then letters, digits or underscores, as in C, not {name!r}")
        if name in _TAKEN_NAMES or keyword.iskeyword(name):
            raise OptionError(
                f"the name {name!r} is taken by the system or by Python; choose another with --name or name="
            )
        where = find_platform(target)
        folder = Path(out)
        if folder.exists() and not folder.is_dir():
            raise BuildError(f"cannot build into {folder}: it is a file")
        linker.require_linker()
        return cls(folder, where, name)

    @property
    def library(self) -> str:
        return self.where.library_file(self.name)


@dataclass(frozen=True)
class Source:
    """What a library is built from. `winners` are the schedules that tuning found."""

    model: Model
    winners: Mapping[str, str]
    threads: int | None
    language_model: LanguageModel | None = None  # for a Generator's step


def build(source: Source, to: Destination) -> None:
    if (elsewhere := next((each for each in source.model.devices if each.type != "cpu"), None)) is not None:
        raise BuildError(f"a built library runs on the CPU, but the program has tensors on {elsewhere}")
    _check_no_neighbour(source.model.files, to)
    variants = variants_of(to.where)
    targets = [(each.target.identity, each.features) for each in variants]
    settings = to.where, to.name, targets, source.threads, source.language_model, sorted(source.winners.items())
    built = built_once(source.model, settings, lambda: _build_library(source, to, variants))
    if built.gap is not None:
        warnings.warn(f"the library will refuse some sizes that the Program accepts: {built.gap}", stacklevel=4)
    _install(built, source.model, to)


def _check_no_neighbour(files: Mapping[str, bytes], to: Destination) -> None:
    """A model's files keep the names that tokenizers look for, so those of two models cannot share a folder."""
    neighbours = [each.stem for each in to.folder.glob("*.weights") if each.stem != to.name]
    for name, content in files.items():
        if neighbours and (to.folder / name).exists() and not _holds(to.folder / name, content):
            raise BuildError(
                f"cannot build into {to.folder}: its {name} may belong to {neighbours[0]}; choose another folder"
            )


def _install(built: Built, model: Model, to: Destination) -> None:
    """Writes the weights, and each other file that is not there as it should be."""
    to.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=to.folder, prefix=".building-") as temporary:
        work = Path(temporary)
        files = {**model.files, **built.files}
        changed = [name for name, content in files.items() if not _holds(to.folder / name, content)]
        for name in changed:
            with open(work / name, "wb", opener=_open_executable if name == to.library else None) as file:
                file.write(files[name])
        weights = f"{to.name}.weights"
        write_weights(work / weights, model, built.binders, built.identity)
        for name in (*changed, weights):
            (work / name).replace(to.folder / name)


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _open_executable(path: str, flags: int) -> int:
    return os.open(path, flags, 0o777)


def _build_library(source: Source, to: Destination, variants: Sequence[Variant]) -> Built:
    """Traces, compiles and links. Nothing that comes of it depends on the values of the weights."""
    versions, gap = _lowered(source, variants[-1])
    if not any(each.multiplies_integers for each in versions):
        variants = [each for each in variants if each.base is None]
    plans = [each.plan for each in versions]
    layout = Layout(source.model, plans)
    facts, objects = _compile(source, versions, variants, layout)
    facts |= _interface(source, plans) | {"name": to.name, "to": to, "source": source}
    module = Path(__file__).with_name("numpy_module.py").read_text(encoding="utf-8")
    texts = {
        f"{to.name}.h": _rendered("model.h", facts),
        f"{to.name}.py": module.replace('NAME = "model"', f'NAME = "{to.name}"'),
        "example.c": _rendered("example.c", facts),
    }
    interface_text = [texts[f"{to.name}.h"], facts["nesting"], repr(facts["arguments"]), repr(source.language_model)]
    identity = _identity(interface_text, versions, layout)
    files = {name: text.encode() for name, text in texts.items()}
    inputs = {f"{name}.o": code for name, code in objects.items()}
    inputs["program.c"] = _rendered("program.c", facts | {"identity": identity}).encode()
    inputs[f"{to.name}.h"] = files[f"{to.name}.h"]
    if source.language_model is not None:
        inputs["language-model.h"] = _rendered("language-model.h", facts).encode()
    files |= linker.link(to.name, inputs, to.where, generates=source.language_model is not None)
    return Built(files, identity, [each.binder() for each in versions], gap)


def _identity(interface_text: Sequence[str], versions: Sequence[Version], layout: Layout) -> bytes:
    """What a library and a file of weights must have in common: all that the code computes, and what each part is.

    A process that still holds the library of another model then refuses the file, even if the weights are the same.
    Schedules are left out, so that another machine can write weights for a library.
    """
    meanings = [list(each.meaning()) for each in versions]
    return hashlib.sha256(repr([builder_version(), interface_text, meanings, layout.parts]).encode()).digest()


def _lowered(source: Source, variant: Variant) -> tuple[list[Version], str | None]:
    """The versions that need no PyTorch, and why some sizes have none.

    It refuses a program that needs PyTorch for sizes like the example's.
    """
    found = Enumeration(source.model)
    schedules = Schedules(source.winners)
    versions = [Version(source.model, each, found.state, variant.target, schedules) for each in found.versions]
    left = {origin: why for each in versions if not each.is_for_empty for origin, why in each.needs_pytorch.items()}
    if left:
        lines = "".join(f"\n  {origin}: {why}" for origin, why in left.items())
        raise BuildError(
            f"cannot build the program, since it leaves {len(left)} op{'s' * (len(left) > 1)} to PyTorch:{lines}"
        )
    gaps = (f"for empty tensors, {origin} is left to PyTorch" for each in versions for origin in each.needs_pytorch)
    return [each for each in versions if not each.needs_pytorch], found.gap or next(gaps, None)


def _compile(
    source: Source, versions: Sequence[Version], variants: Sequence[Variant], layout: Layout
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What `program.c` must know of the code and the weights, and the objects by name."""
    errors = LaunchErrors()
    plainest = variants[-1]
    around = [Surroundings(source.model.signature, places, errors) for places in layout.places]

    def owner(number: int, variant: Variant) -> Variant:
        """The variant whose code serves this one."""
        if versions[number].is_for_empty:
            return plainest
        return variant if versions[number].multiplies_integers else variant.base or variant

    wanted = dict.fromkeys((at, owner(at, variant)) for at in range(len(versions)) for variant in variants)
    entries: dict[tuple[int, Variant], Entry] = {
        (at, variant): compile_entry(versions[at], at, variant, around[at])
        for at, variant in with_progress(list(wanted), "Building")
    }
    objects = {each.name: each.code for each in entries.values()}
    objects[checksum.NAME] = _object_of(checksum.block_checksum(plainest.target), plainest)
    regions = [each.plan.region for each in versions]
    objects[size_checks.NAME] = _object_of(
        size_checks.choose_version(source.model.signature, regions, plainest.target), plainest
    )
    if source.language_model is not None:
        choosing = source.language_model.functions(plainest.target)
        text = module_text(choosing, exported=[each.name for each in choosing])
        objects["fw_choosing"] = object_code(text, plainest.target)
    tables = []
    for variant in variants:
        trial = variant.base and trial_function(f"fw_trial_{variant.identifier}", variant.target)
        if trial:
            objects[trial.name] = _object_of(trial, variant)
        names = [entries[at, owner(at, variant)].name for at in range(len(versions))]
        tables.append({"variant": variant, "trial": trial and trial.name, "entries": names})
    facts = {"variants": tables, "slot_count": max(each.slot_count for each in entries.values()), "errors": errors}
    return facts | {"layout": layout, "checksum": checksum}, objects


def _object_of(function: Function, variant: Variant) -> bytes:
    return object_code(module_text([function], exported=[function.name]), variant.target)


def _interface(source: Source, plans: Sequence[VersionPlan]) -> dict[str, Any]:
    """What the header and `program.c` say of a call."""
    signature = source.model.signature
    general = plans[len(source.model.specialised)]
    updated = [at for each in plans for at in each.mutated]
    arguments = interface.arguments_of(signature, updated)
    encoder = source.language_model and source.language_model.encoder
    return {
        "signature": signature,
        "arguments": arguments,
        "least_shapes": interface.least_shapes(signature),
        "encoder_input": encoder and interface.encoder_input(encoder, arguments),
        "results": interface.results_of(signature, [(each.host, each.names) for each in (general, *plans)]),
        "nesting": interface.nesting_of(signature, general.host),
    }


def c_string(text: str) -> str:
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(byte) if byte in _PLAIN_IN_C else f"\\{byte:03o}" for byte in data) + '"'


def _rendered(template: str, facts: Mapping[str, Any]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader([Path(__file__).with_name("templates"), linker.RUNTIME]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"c_string": c_string, "comment": lambda text: c_string(str(text))[1:-1].replace("*/", "* /")}
    templates.filters["c_double"] = c_double
    templates.globals["dlpack_codes"] = interface.DLPACK_CODES
    return templates.get_template(f"{template}.jinja").render(facts)
